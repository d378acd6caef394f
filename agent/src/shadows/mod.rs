//! Measures processes that we did not start, and never touches them: Slurm's jobs, and the people
//! of a reservation.
//!
//! Each gets a shadow, which is a keeper that only watches, and a `gauge` in the agent for its
//! samples. Slurm's jobs are found by their cgroups, with no collector's help, and one later says
//! whose they are. At the end, a collector asks for what the shadows saw.

mod gauge;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anthill_protocol::disk::{self, At};
use anthill_protocol::job::{Outcome, Usage};
use anthill_protocol::{AttemptId, JobId, Name};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::gauge::{Gauge, Quarry};
use crate::attempt_dir::{AttemptDir, Nudge};
use crate::containment::tree;
use crate::keeper::nursery::Nursery;
use crate::metering::Metering;
use crate::sampler;
use crate::slurm::{Layout, slurm_layout};
use crate::tenancy::Crowd;

pub(crate) const FOLDER: &str = "shadows";
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(500);
/// What no collector has asked for so long after a job's last shadow ended is dropped. The job's
/// samples remain.
const UNCLAIMED: SignedDuration = SignedDuration::from_hours(3 * 24);
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const JUDGE_EVERY: Duration = Duration::from_secs(30);

/// A shadow's brief.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Vigil {
    pub(crate) quarry: Quarry,
    /// By both clocks. For one of Slurm's jobs, that of its oldest process.
    pub(crate) started_at: Timestamp,
    pub(crate) start_ms: i64,
    pub(crate) shelter: Vec<PathBuf>,
}

struct Shadow {
    dir: AttemptDir,
    vigil: Vigil,
    has_ended: bool,
}

/// Slurm does not tell a node which attempt it is, so shadows are numbered in our own way.
pub(crate) struct Shadows {
    agent_dir: PathBuf,
    node: Name,
    shelter: Vec<PathBuf>,
    all: Mutex<BTreeMap<AttemptId, Shadow>>,
    /// When the layout was last judged, and what was wrong with it.
    verdict: Mutex<Option<(Instant, Option<String>)>>,
}

fn of_job(job: JobId) -> std::ops::RangeInclusive<AttemptId> {
    AttemptId { job, number: 0 }..=AttemptId { job, number: u32::MAX }
}

impl Shadow {
    fn ended_long_ago(&self) -> bool {
        if !self.has_ended {
            return false;
        }
        let changed = self.dir.0.metadata().and_then(|found| found.modified()).ok();
        let changed = changed.and_then(|at| Timestamp::try_from(at).ok());
        changed.is_none_or(|at| Timestamp::now().duration_since(at) > UNCLAIMED)
    }

    fn notice_end(&mut self, key: AttemptId, metering: &Mutex<Metering>) {
        if self.dir.reach_keeper().is_none() {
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
        // Only its energy would be lost.
        let _ = outcome
            .filter(|end| end.usage.energy_joules.is_some())
            .map(|end| self.dir.save_outcome(&end));
    }
}

impl Shadows {
    pub(crate) fn adopt(agent_dir: &Path, node: Name, shelter: Vec<PathBuf>) -> Self {
        let mut all = BTreeMap::new();
        for (key, dir) in AttemptDir::list_in(&agent_dir.join(FOLDER)) {
            match dir.read_brief() {
                Ok(vigil) => drop(all.insert(key, Shadow { dir, vigil, has_ended: false })),
                Err(_) => drop(dir.remove()),
            }
        }
        let (agent_dir, verdict) = (agent_dir.into(), Mutex::default());
        Self { agent_dir, node, shelter, all: Mutex::new(all), verdict }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.all.lock().is_empty()
    }

    /// Notices the shadows that have ended, and gives theirs to reservations and, if Slurm is
    /// followed, to its new jobs. `crowds` has all that we have been told of, with whom to measure.
    pub(crate) fn tend(
        &self,
        follows: bool,
        crowds: BTreeMap<JobId, Option<Crowd>>,
        nursery: &Nursery,
        metering: &Mutex<Metering>,
    ) {
        let found = if follows { Layout::mounted().jobs(self.node.as_str()) } else { [].into() };
        let mut all = self.all.lock();
        // A job's totals are the sum over its shadows, so one that ended early must wait for the rest.
        let mut current: BTreeSet<JobId> = metering.lock().followed().collect();
        current.extend(crowds.keys());
        for (&key, shadow) in all.iter_mut() {
            shadow.notice_end(key, metering);
            let is_wanted = match (&shadow.vigil.quarry, crowds.get(&key.job)) {
                (Quarry::Slurms(_), _) => follows,
                (Quarry::People(own), Some(now)) => {
                    now.as_ref().is_some_and(|now| now.uids == own.uids)
                }
                (Quarry::People(own), None) => Timestamp::now() < own.until,
            };
            if !is_wanted {
                shadow.dir.nudge(Nudge::Stop);
            }
            if !shadow.ended_long_ago() {
                current.insert(key.job);
            }
        }
        all.retain(|key, shadow| {
            let is_awaited = current.contains(&key.job) && (follows || key.job.is_reservation());
            is_awaited || !shadow.has_ended || shadow.dir.remove().is_err()
        });
        let people =
            crowds.into_iter().filter_map(|(id, crowd)| Some((id, Quarry::People(crowd?))));
        for (job, quarry) in
            found.into_iter().map(|(id, it)| (id, Quarry::Slurms(it))).chain(people)
        {
            let last = all.range(of_job(job)).next_back();
            if last.is_some_and(|(_, shadow)| !shadow.has_ended) {
                continue;
            }
            let key = AttemptId { job, number: last.map_or(0, |(key, _)| key.number + 1) };
            match self.start(key, quarry, nursery) {
                Ok(shadow) => all.extend(shadow.map(|shadow| (key, shadow))),
                Err(error) => tracing::debug!(%job, %error, "cannot start a shadow"),
            }
        }
        metering.lock().shadow(
            all.iter()
                .filter(|(_, one)| !one.has_ended)
                .map(|(&key, one)| (key, &one.dir, &one.vigil)),
        );
        let has_unseen =
            metering.lock().followed().any(|job| all.range(of_job(job)).next().is_none());
        drop(all);
        self.judge(follows && has_unseen);
    }

    fn start(
        &self,
        key: AttemptId,
        quarry: Quarry,
        nursery: &Nursery,
    ) -> disk::Result<Option<Shadow>> {
        let start_ms = match quarry.quarters().map(|_| quarry.processes().into_iter().next()) {
            Some(Some(oldest)) => tree::start_ms(&oldest),
            Some(None) => return Ok(None),
            None => sampler::clock_ms(),
        };
        let age = SignedDuration::from_millis((sampler::clock_ms() - start_ms).max(0));
        let started_at = Timestamp::now().checked_sub(age).unwrap_or_else(|_| Timestamp::now());
        let vigil = Vigil { quarry, started_at, start_ms, shelter: self.shelter.clone() };
        let folder = self.agent_dir.join(FOLDER);
        disk::create_dir(&folder, 0o700)?;
        let dir = AttemptDir(folder.join(key.to_string()));
        dir.remove()?;
        nursery.start_keeper(&self.agent_dir, &dir, dir.create(&vigil)?).at(&dir.0)?;
        Ok(Some(Shadow { dir, vigil, has_ended: false }))
    }

    /// That looks at every process, so it is done seldom, and only while some job has gone unseen.
    fn judge(&self, is_in_doubt: bool) {
        if self.verdict.lock().as_ref().is_some_and(|(at, _)| at.elapsed() < JUDGE_EVERY) {
            return;
        }
        let judge = || (Instant::now(), slurm_layout(self.node.as_str()).err());
        let verdict = is_in_doubt.then(judge);
        *self.verdict.lock() = verdict;
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.verdict.lock().as_ref()?.1.clone()
    }

    /// That of the job's newest shadow.
    pub(crate) fn dir_of(&self, job: JobId) -> Option<AttemptDir> {
        self.all.lock().range(of_job(job)).next_back().map(|(_, shadow)| shadow.dir.clone())
    }

    /// Ends the job's shadows that began before its next attempt did, and leaves what they saw
    /// in `place`, as a keeper would have.
    pub(crate) fn settle(
        &self,
        (job, next_start): (JobId, Option<Timestamp>),
        place: &AttemptDir,
        metering: &Mutex<Metering>,
    ) -> Option<Outcome> {
        let is_meant = |one: &Shadow| next_start.is_none_or(|next| one.vigil.started_at < next);
        let dirs: Vec<AttemptDir> = {
            let all = self.all.lock();
            let meant = all.range(of_job(job)).filter(|(_, one)| is_meant(one));
            meant.map(|(_, one)| one.dir.clone()).collect()
        };
        dirs.iter().for_each(|dir| dir.nudge(Nudge::Stop));
        let since = Instant::now();
        while dirs.iter().any(|dir| dir.reach_keeper().is_some()) && since.elapsed() < STOP_PATIENCE
        {
            std::thread::sleep(Duration::from_millis(10));
        }
        let (mut all, mut sum) = (self.all.lock(), None::<Outcome>);
        for (key, mut shadow) in all.extract_if(of_job(job), |_, one| is_meant(one)) {
            shadow.end(key, metering);
            if let Some(mut end) = shadow.dir.outcome() {
                if let Some(earlier) = sum.take() {
                    (end.started_at, end.usage) =
                        (earlier.started_at, earlier.usage.plus(end.usage));
                }
                end.has_dossier &=
                    place.remove().is_ok() && fs::rename(&shadow.dir.0, &place.0).is_ok();
                sum = Some(end);
            }
            let _ = shadow.dir.remove();
        }
        sum.inspect(|sum| drop(place.save_outcome(sum)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::SystemTime;

    use super::*;

    const RESERVATION: JobId = JobId::reservation(1);

    /// Makes a shadow's folder, last changed `age` ago. The shadow lives while the file is open.
    fn shadow(agent_dir: &Path, number: u32, age: SignedDuration) -> (AttemptDir, File) {
        let key = AttemptId { job: RESERVATION, number };
        let dir = AttemptDir(agent_dir.join(FOLDER).join(key.to_string()));
        let vigil = Vigil {
            quarry: Quarry::People(Crowd::default()),
            started_at: Timestamp::UNIX_EPOCH,
            start_ms: 0,
            shelter: Vec::new(),
        };
        fs::create_dir_all(agent_dir.join(FOLDER)).unwrap();
        let control = dir.create(&vigil).unwrap();
        File::open(&dir.0).unwrap().set_modified(SystemTime::now() - age.unsigned_abs()).unwrap();
        (dir, control)
    }

    #[test]
    fn what_a_shadow_saw_is_kept_until_three_days_after_its_job_is_over() {
        let minute = SignedDuration::from_mins(1);
        for (case, age, is_booked, has_successor, is_kept) in [
            ("recent", UNCLAIMED - minute, false, false, true),
            ("old", UNCLAIMED + minute, false, false, false),
            ("old, of a reservation that goes on", UNCLAIMED + minute, true, false, true),
            ("old, beside a newer one", UNCLAIMED + minute, false, true, true),
        ] {
            let agent = tempfile::tempdir().unwrap();
            let (dir, control) = shadow(agent.path(), 0, age);
            drop(control);
            // A child that another test has forked holds the FIFO until it calls `exec`.
            while dir.reach_keeper().is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _successor = has_successor.then(|| shadow(agent.path(), 1, age));
            let shadows = Shadows::adopt(agent.path(), "n".parse().unwrap(), Vec::new());
            let crowds = BTreeMap::from_iter(is_booked.then_some((RESERVATION, None)));
            shadows.tend(false, crowds, &Nursery::default(), &Mutex::default());
            assert_eq!(dir.0.exists(), is_kept, "{case}");
        }
    }
}
