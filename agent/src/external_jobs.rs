//! Measures external jobs without interfering with them: Slurm's jobs, and the login processes of a
//! reservation's users.
//!
//! Each external job gets a watcher, which is a supervisor that only observes, and a [`UsageMeter`]
//! in the agent for its samples. Slurm's jobs are found from their cgroups without a collector,
//! which later says who owns them. When a job ends, a collector asks for what its watchers
//! recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anthill_executor::attempt::attempt_dir::{AttemptDir, SupervisorCommand, WATCHERS_DIR};
use anthill_executor::supervisor::fork_server::ForkServer;
use anthill_executor::usage::login_processes::LoginProcesses;
use anthill_executor::usage::slurm_cgroups::{CgroupMounts, UnknownLayout, slurm_layout};
use anthill_executor::usage::usage_meter::WatchSpec;
use anthill_profiler::process::tree;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::job::{Outcome, Usage};
use anthill_protocol::{AttemptId, JobId, Name};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::metering::Metering;

pub(crate) use anthill_executor::usage::usage_meter::ProcessSet;

pub(crate) const DISCOVERY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a job's results are kept after its last watcher ended, if no collector asks for them.
/// The job's samples are unaffected.
const UNCLAIMED_RETENTION: SignedDuration = SignedDuration::from_hours(3 * 24);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const LAYOUT_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How often a watcher is told that its Slurm job is still running. This must be well under the
/// hour for which an idle watcher waits.
const CONFIRMATION_INTERVAL: Duration = Duration::from_secs(600);

struct WatcherHandle {
    dir: AttemptDir,
    spec: WatchSpec,
    has_ended: bool,
    confirmed_at: Option<Instant>,
}

/// All watchers on this node. Slurm does not tell a node the attempt number, so each job's watchers
/// are numbered locally.
pub(crate) struct Watchers {
    agent_dir: PathBuf,
    node: Name,
    supervisor_cgroups: Vec<PathBuf>,
    all: Mutex<BTreeMap<AttemptId, WatcherHandle>>,
    /// When Slurm's cgroup layout was last checked, and what was wrong with it.
    layout_check: Mutex<Option<(Instant, Option<UnknownLayout>)>>,
}

fn of_job(job: JobId) -> std::ops::RangeInclusive<AttemptId> {
    AttemptId { job, number: 0 }..=AttemptId { job, number: u32::MAX }
}

impl WatcherHandle {
    fn new(dir: AttemptDir, spec: WatchSpec) -> Self {
        Self { dir, spec, has_ended: false, confirmed_at: None }
    }

    /// Keeps one watcher on a job through any gap between its steps, so that it has one profile.
    fn confirm_job_is_running(&mut self, now: Instant) {
        if self.confirmed_at.is_none_or(|at| now >= at + CONFIRMATION_INTERVAL) {
            self.confirmed_at = Some(now);
            self.dir.send_command(SupervisorCommand::KeepWatching);
        }
    }

    fn ended_long_ago(&self) -> bool {
        if !self.has_ended {
            return false;
        }
        let changed = self.dir.0.metadata().and_then(|found| found.modified()).ok();
        let changed = changed.and_then(|at| Timestamp::try_from(at).ok());
        changed.is_none_or(|at| Timestamp::now().duration_since(at) > UNCLAIMED_RETENTION)
    }

    fn check_for_exit(&mut self, key: AttemptId, metering: &Mutex<Metering>) {
        if self.dir.connect_to_supervisor().is_none() {
            self.end(key, metering);
        }
    }

    fn end(&mut self, key: AttemptId, metering: &Mutex<Metering>) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let mut outcome = self.dir.outcome();
        let mut unknown = Usage::default();
        let usage = outcome.as_mut().map_or(&mut unknown, |outcome| &mut outcome.usage);
        metering.lock().end(key, &self.dir, usage);
        // If this save fails, only the energy is lost.
        let _ = outcome
            .filter(|end| end.usage.energy_joules.is_some())
            .map(|end| self.dir.save_outcome(&end));
    }
}

impl Watchers {
    pub(crate) fn adopt(agent_dir: &Path, node: Name, supervisor_cgroups: Vec<PathBuf>) -> Self {
        let mut all = BTreeMap::new();
        for (key, dir) in AttemptDir::list_in(&agent_dir.join(WATCHERS_DIR)) {
            match dir.read_spec() {
                Ok(spec) => drop(all.insert(key, WatcherHandle::new(dir, spec))),
                Err(_) => drop(dir.remove()),
            }
        }
        let agent_dir = agent_dir.into();
        let layout_check = Mutex::default();
        Self { agent_dir, node, supervisor_cgroups, all: Mutex::new(all), layout_check }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.all.lock().is_empty()
    }

    /// Notices watchers that have exited, and starts watchers for reservations and, if `follows` is
    /// set, for new Slurm jobs. `logins` has every known reservation, with the processes to measure
    /// for it, if any.
    pub(crate) fn reconcile(
        &self,
        follows: bool,
        logins: BTreeMap<JobId, Option<LoginProcesses>>,
        fork_server: &ForkServer,
        metering: &Mutex<Metering>,
    ) {
        let found =
            if follows { CgroupMounts::mounted().jobs(self.node.as_str()) } else { [].into() };
        let mut all = self.all.lock();
        let announced: BTreeSet<JobId> = metering.lock().announced_slurm_jobs().collect();
        // A job's totals are the sum over its watchers, so keep a watcher that ended early until
        // the job's other watchers have ended.
        let mut current = announced.clone();
        current.extend(logins.keys());
        for (&key, watcher) in all.iter_mut() {
            watcher.check_for_exit(key, metering);
            let is_wanted = match (&watcher.spec.process_set, logins.get(&key.job)) {
                (ProcessSet::SlurmJob(_), _) => follows,
                (ProcessSet::Logins(own), Some(now)) => {
                    now.as_ref().is_some_and(|now| now.uids == own.uids)
                }
                (ProcessSet::Logins(own), None) => Timestamp::now() < own.until,
            };
            if !is_wanted {
                watcher.dir.send_command(SupervisorCommand::Stop);
            } else if announced.contains(&key.job) {
                watcher.confirm_job_is_running(Instant::now());
            }
            if !watcher.ended_long_ago() {
                current.insert(key.job);
            }
        }
        all.retain(|key, watcher| {
            let is_awaited = current.contains(&key.job) && (follows || key.job.is_reservation());
            is_awaited || !watcher.has_ended || watcher.dir.remove().is_err()
        });
        let people = logins
            .into_iter()
            .filter_map(|(id, login_processes)| Some((id, ProcessSet::Logins(login_processes?))));
        for (job, process_set) in
            found.into_iter().map(|(id, it)| (id, ProcessSet::SlurmJob(it))).chain(people)
        {
            let last = all.range(of_job(job)).next_back();
            if last.is_some_and(|(_, watcher)| !watcher.has_ended) {
                continue;
            }
            let key = AttemptId { job, number: last.map_or(0, |(key, _)| key.number + 1) };
            match self.start(key, process_set, fork_server) {
                Ok(watcher) => all.extend(watcher.map(|watcher| (key, watcher))),
                Err(error) => tracing::debug!(%job, %error, "cannot start a watcher"),
            }
        }
        metering.lock().add_external_jobs(
            all.iter()
                .filter(|(_, one)| !one.has_ended)
                .map(|(&key, one)| (key, &one.dir, &one.spec)),
        );
        let has_unseen = metering
            .lock()
            .announced_slurm_jobs()
            .any(|job| all.range(of_job(job)).next().is_none());
        drop(all);
        self.check_layout(follows && has_unseen);
    }

    fn start(
        &self,
        key: AttemptId,
        process_set: ProcessSet,
        fork_server: &ForkServer,
    ) -> disk::Result<Option<WatcherHandle>> {
        let start_ms =
            match process_set.slurm_cgroups().map(|_| process_set.processes().into_iter().next()) {
                Some(Some(oldest)) => tree::start_ms(&oldest),
                Some(None) => return Ok(None),
                None => anthill_executor::os::clock::boot_time_ms(),
            };
        let age = SignedDuration::from_millis(
            (anthill_executor::os::clock::boot_time_ms() - start_ms).max(0),
        );
        let started_at = Timestamp::now().checked_sub(age).unwrap_or_else(|_| Timestamp::now());
        let spec = WatchSpec {
            process_set,
            started_at,
            start_ms,
            node: Some(self.node.clone()),
            supervisor_cgroups: self.supervisor_cgroups.clone(),
        };
        let parent = self.agent_dir.join(WATCHERS_DIR);
        disk::create_dir(&parent, 0o700)?;
        let dir = AttemptDir(parent.join(key.to_string()));
        dir.remove()?;
        fork_server.start_supervisor(&self.agent_dir, &dir, dir.create(&spec)?).at(&dir.0)?;
        Ok(Some(WatcherHandle::new(dir, spec)))
    }

    /// Checks that Slurm names its cgroups in a way that Anthill knows. The check reads every
    /// process, so it runs rarely. It runs only while `is_in_doubt`, which means that a collector
    /// has reported a job on this node that cannot be found.
    fn check_layout(&self, is_in_doubt: bool) {
        if self
            .layout_check
            .lock()
            .as_ref()
            .is_some_and(|(at, _)| at.elapsed() < LAYOUT_CHECK_INTERVAL)
        {
            return;
        }
        let check = || (Instant::now(), slurm_layout(self.node.as_str()).err());
        let layout_check = is_in_doubt.then(check);
        *self.layout_check.lock() = layout_check;
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.layout_check.lock().as_ref()?.1.as_ref().map(ToString::to_string)
    }

    /// The directory of the job's newest watcher.
    pub(crate) fn dir_of(&self, job: JobId) -> Option<AttemptDir> {
        self.all.lock().range(of_job(job)).next_back().map(|(_, watcher)| watcher.dir.clone())
    }

    /// Stops the watchers of a job's attempt that has ended, and leaves their combined results in
    /// the attempt's directory, `place`, as a supervisor would have. A watcher that started at or
    /// after `next_start` belongs to the job's next attempt, and keeps running.
    pub(crate) fn finalize(
        &self,
        (job, next_start): (JobId, Option<Timestamp>),
        place: &AttemptDir,
        metering: &Mutex<Metering>,
    ) -> Option<Outcome> {
        let is_in_attempt =
            |one: &WatcherHandle| next_start.is_none_or(|next| one.spec.started_at < next);
        let dirs: Vec<AttemptDir> = {
            let all = self.all.lock();
            let meant = all.range(of_job(job)).filter(|(_, one)| is_in_attempt(one));
            meant.map(|(_, one)| one.dir.clone()).collect()
        };
        for dir in dirs.iter() {
            dir.send_command(SupervisorCommand::Stop);
        }
        let since = Instant::now();
        while dirs.iter().any(|dir| dir.connect_to_supervisor().is_some())
            && since.elapsed() < STOP_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        let mut all = self.all.lock();
        // Keep only the stack profile that covers the longest time. Merging the profiles would mean
        // decoding the user's data, which root must not do. A collector tells the user which period
        // the kept profile covers.
        let meant = all.range(of_job(job)).map(|(_, one)| one).filter(|one| is_in_attempt(one));
        let longest = meant.max_by_key(|one| {
            one.dir.stack_profile_saved_at().map(|at| at.duration_since(one.spec.started_at))
        });
        let stack_profile = longest.and_then(|one| one.dir.stack_profile());
        let mut sum = None::<Outcome>;
        for (key, mut watcher) in all.extract_if(of_job(job), |_, one| is_in_attempt(one)) {
            watcher.end(key, metering);
            if let Some(mut end) = watcher.dir.outcome() {
                if let Some(earlier) = sum.take() {
                    end.started_at = earlier.started_at;
                    end.usage = earlier.usage.plus(end.usage);
                }
                end.has_attempt_profile &=
                    place.remove().is_ok() && fs::rename(&watcher.dir.0, &place.0).is_ok();
                sum = Some(end);
            }
            let _ = watcher.dir.remove();
        }
        if let Some(stack_profile) = stack_profile {
            let _ = place.save_stack_profile(&stack_profile);
        }
        sum.inspect(|sum| drop(place.save_outcome(sum)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::SystemTime;

    use anthill_protocol::job::JobState;

    use super::*;

    const RESERVATION: JobId = JobId::reservation(1);

    /// Creates a watcher's directory, last modified `age` ago. The watcher counts as alive while
    /// the returned file is open.
    fn watcher(agent_dir: &Path, number: u32, age: SignedDuration) -> (AttemptDir, File) {
        let key = AttemptId { job: RESERVATION, number };
        let dir = AttemptDir(agent_dir.join(WATCHERS_DIR).join(key.to_string()));
        let spec = WatchSpec {
            process_set: ProcessSet::Logins(LoginProcesses::default()),
            started_at: Timestamp::UNIX_EPOCH,
            start_ms: 0,
            node: None,
            supervisor_cgroups: Vec::new(),
        };
        fs::create_dir_all(agent_dir.join(WATCHERS_DIR)).unwrap();
        let control = dir.create(&spec).unwrap();
        File::open(&dir.0).unwrap().set_modified(SystemTime::now() - age.unsigned_abs()).unwrap();
        (dir, control)
    }

    #[test]
    fn watcher_results_are_kept_until_three_days_after_the_job_ends() {
        let minute = SignedDuration::from_mins(1);
        for (case, age, is_booked, has_successor, is_kept) in [
            ("recent", UNCLAIMED_RETENTION - minute, false, false, true),
            ("old", UNCLAIMED_RETENTION + minute, false, false, false),
            ("old, of a reservation that goes on", UNCLAIMED_RETENTION + minute, true, false, true),
            ("old, beside a newer one", UNCLAIMED_RETENTION + minute, false, true, true),
        ] {
            let agent = tempfile::tempdir().unwrap();
            let (dir, control) = watcher(agent.path(), 0, age);
            drop(control);
            // A child that another test has forked holds the FIFO until it calls `exec`.
            while dir.connect_to_supervisor().is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _successor = has_successor.then(|| watcher(agent.path(), 1, age));
            let watchers = Watchers::adopt(agent.path(), "n".parse().unwrap(), Vec::new());
            let logins = BTreeMap::from_iter(is_booked.then_some((RESERVATION, None)));
            watchers.reconcile(false, logins, &ForkServer::default(), &Mutex::default());
            assert_eq!(dir.0.exists(), is_kept, "{case}");
        }
    }

    #[test]
    fn a_watcher_is_told_every_ten_minutes_that_its_job_is_running() {
        let agent = tempfile::tempdir().unwrap();
        let (dir, control) = watcher(agent.path(), 0, SignedDuration::ZERO);
        let mut handle = WatcherHandle::new(dir.clone(), dir.read_spec().unwrap());
        let start = Instant::now();
        for seconds in [0, 599, 600] {
            handle.confirm_job_is_running(start + Duration::from_secs(seconds));
        }
        let mut commands = [0; 8];
        let count = std::io::Read::read(&mut &control, &mut commands).unwrap();
        assert_eq!(commands[..count], [SupervisorCommand::KeepWatching as u8; 2]);
    }

    #[test]
    fn the_longest_stack_profile_of_a_jobs_watchers_is_kept() {
        for lengths in [[100_u8, 10], [10, 100]] {
            let agent = tempfile::tempdir().unwrap();
            for (number, seconds) in (0..).zip(lengths) {
                let (dir, _) = watcher(agent.path(), number, SignedDuration::ZERO);
                dir.save_stack_profile(&[seconds]).unwrap();
                let saved_at = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into());
                File::open(dir.0.join("stacks")).unwrap().set_modified(saved_at).unwrap();
                let outcome = Outcome::unmeasured(JobState::Completed, "", Timestamp::now());
                dir.save_outcome(&outcome).unwrap();
            }
            let watchers = Watchers::adopt(agent.path(), "n".parse().unwrap(), Vec::new());
            let place = AttemptDir(agent.path().join("place"));
            watchers.finalize((RESERVATION, None), &place, &Mutex::default()).unwrap();
            assert_eq!(place.stack_profile(), Some(vec![100]));
        }
    }
}
