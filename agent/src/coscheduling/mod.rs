//! Makes jobs that share CPUs take turns, so that a parallel job's ranks run at the same time.
//!
//! One thread decides, either by `explicit` slices of the `cluster_clock` or by the `implicit` rule
//! over the jobs' `traffic`. It only sends commands: each job's supervisor does the freezing, and
//! for no longer than a lease. Changing CPU weights instead would not work, since a spinning rank
//! uses whatever time it is given.

mod cluster_clock;
mod explicit;
mod implicit;
#[cfg(test)]
mod simulation;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anthill_executor::attempt::attempt_dir::{AttemptDir, PAUSE_LEASE, SupervisorCommand};
use anthill_executor::os::scheduling;
use anthill_profiler::process::tree;
use anthill_protocol::AttemptId;
use anthill_protocol::job::launch::Launch;
use anthill_protocol::job::time_sharing::{Coscheduling, TimeShareSlot};
use parking_lot::Mutex;

use cluster_clock::ClusterClock;
use implicit::Arbiter;
use traffic::{JobSockets, SockDiag};

/// How often to recheck which jobs are suspended and which sockets they have.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// A job that uses less than this fraction of one CPU while allowed to run is idle, and other jobs
/// do not wait for it.
const IDLE_SHARE: f64 = 0.1;
/// The shortest run time over which idleness is judged, since CPU time comes in ticks of 10 ms.
const MIN_ACTIVITY_WINDOW: Duration = Duration::from_millis(80);

#[derive(Default)]
pub(crate) struct Coscheduler {
    /// The coscheduled jobs, and whether the scheduling thread is running.
    members: Mutex<(BTreeMap<AttemptId, CoscheduledJob>, bool)>,
    clock: ClusterClock,
}

struct CoscheduledJob {
    dir: AttemptDir,
    time_sharing: TimeShareSlot,
    slots: BTreeSet<u32>,
    supervisor: Option<i32>,
    sockets: JobSockets,
    /// When the job was last told to pause, unless it has been resumed since.
    paused_at: Option<Instant>,
    cpu_activity: CpuActivity,
}

/// Tracks whether a job uses the time that it is given.
struct CpuActivity {
    is_busy: bool,
    cpu_usec: u64,
    given: Duration,
    counted_at: Instant,
}

/// A group of jobs that are linked, directly or indirectly, by shared CPUs.
struct SharingGroup {
    attempts: Vec<AttemptId>,
    arbiter: Arbiter,
}

impl CoscheduledJob {
    /// Refreshes the job's sockets and CPU use. Returns whether the job wants its CPUs.
    fn review(&mut self) -> bool {
        self.supervisor =
            self.supervisor.or_else(|| Some(self.dir.start_record().ok()??.supervisor));
        let processes = self.supervisor.map_or(Vec::new(), tree::descendants);
        if self.time_sharing.terms.coscheduling == Coscheduling::Implicit {
            self.sockets.find(&processes);
        }
        let CpuActivity { is_busy, cpu_usec, given, .. } = &mut self.cpu_activity;
        if *given >= MIN_ACTIVITY_WINDOW {
            let before = std::mem::replace(cpu_usec, tree::cpu_usec_of(&processes));
            *is_busy = cpu_usec.abs_diff(before) as f64
                > IDLE_SHARE * std::mem::take(given).as_micros() as f64;
        }
        *is_busy && !self.dir.desired_state().is_suspended && self.dir.eviction_notice().is_none()
    }

    fn set_paused(&mut self, is_paused: bool) {
        let passed = std::mem::replace(&mut self.cpu_activity.counted_at, Instant::now()).elapsed();
        self.cpu_activity.given += if self.paused_at.is_none() { passed } else { Duration::ZERO };
        let is_due = self.paused_at.is_none_or(|since| since.elapsed() > PAUSE_LEASE / 4);
        if is_paused && is_due {
            self.dir.send_command(SupervisorCommand::Pause);
            self.paused_at = Some(Instant::now());
        } else if !is_paused && self.paused_at.take().is_some() {
            self.dir.send_command(SupervisorCommand::Resume);
        }
    }
}

impl Coscheduler {
    pub(crate) fn add_job(self: &Arc<Self>, launch: &Launch, dir: &AttemptDir) {
        let is_ours =
            |time_sharing: &TimeShareSlot| time_sharing.terms.coscheduling != Coscheduling::None;
        let Some(time_sharing) = launch.time_share.clone().filter(is_ours) else { return };
        if time_sharing.terms.coscheduling == Coscheduling::Explicit {
            self.clock.request_sync();
        }
        let slots = launch.cpu_slots.iter().cloned().flatten().collect();
        // An earlier agent may have left the job paused.
        let dir = dir.clone();
        let sockets = JobSockets::default();
        let paused_at = Instant::now().checked_sub(PAUSE_LEASE);
        let cpu_activity = CpuActivity {
            is_busy: true,
            cpu_usec: 0,
            given: Duration::ZERO,
            counted_at: Instant::now(),
        };
        let (members, is_running) = &mut *self.members.lock();
        members.insert(
            launch.attempt(),
            CoscheduledJob {
                dir,
                time_sharing,
                slots,
                supervisor: None,
                sockets,
                paused_at,
                cpu_activity,
            },
        );
        if !std::mem::replace(is_running, true) {
            let coscheduler = self.clone();
            thread::spawn(move || coscheduler.run());
        }
    }

    pub(crate) fn remove_job(&self, attempt: AttemptId) {
        self.members.lock().0.remove(&attempt);
    }

    pub(crate) fn resume_all(&self) {
        for one in std::mem::take(&mut self.members.lock().0).values_mut() {
            one.set_paused(false);
        }
    }

    fn run(&self) {
        let mut sharing_groups = Vec::new();
        let mut known = Vec::new();
        let probe = SockDiag::open();
        let mut review_at = Instant::now();
        loop {
            let mut guard = self.members.lock();
            let (members, is_running) = &mut *guard;
            if members.is_empty() {
                *is_running = false;
                return;
            }
            if Instant::now() >= review_at || !members.keys().eq(&known) {
                known = members.keys().copied().collect();
                review_at = Instant::now() + REVIEW_INTERVAL;
                // Regroup at normal priority, since the jobs' own behaviour decides how long
                // regrouping takes.
                scheduling::set_low_latency(false);
                sharing_groups = regroup(members, &sharing_groups);
                scheduling::set_low_latency(true);
            }
            let pauses = sharing_groups
                .iter_mut()
                .map(|group| self.schedule_group(group, members, probe.as_ref()));
            let pause = pauses.fold(REVIEW_INTERVAL, Duration::min);
            drop(guard);
            thread::sleep(pause);
        }
    }

    /// Pauses and resumes the jobs of one group. Returns the time until the next decision.
    fn schedule_group(
        &self,
        SharingGroup { attempts, arbiter }: &mut SharingGroup,
        members: &mut BTreeMap<AttemptId, CoscheduledJob>,
        probe: Option<&SockDiag>,
    ) -> Duration {
        let terms = members[&attempts[0]].time_sharing.terms;
        let (order, pause) = if terms.coscheduling == Coscheduling::Explicit {
            let rows: Vec<u32> = attempts.iter().map(|id| members[id].time_sharing.row).collect();
            explicit::order(&terms, &rows, self.clock.cluster_time())
        } else {
            let mut activity = Vec::new();
            for id in &*attempts {
                activity.extend(members.get_mut(id).map(|one| one.sockets.read(probe)));
            }
            let order = arbiter.step(cluster_clock::boot_time().as_secs_f64() * 1000.0, &activity);
            (order, Duration::from_secs_f64(arbiter.poll_ms() / 1000.0))
        };
        // A job of lower priority still runs if it needs no CPU that is already taken.
        let mut taken = BTreeSet::new();
        let mut running = Vec::new();
        for id in order.into_iter().map(|place| attempts[place]) {
            if members[&id].slots.is_disjoint(&taken) {
                taken.extend(&members[&id].slots);
                running.push(id);
            }
        }
        arbiter.alongside =
            running.iter().skip(1).filter_map(|id| attempts.binary_search(id).ok()).collect();
        for id in attempts.iter().filter(|id| !running.contains(id)).chain(&running) {
            members.entry(*id).and_modify(|one| one.set_paused(!running.contains(id)));
        }
        pause
    }
}

fn regroup(
    members: &mut BTreeMap<AttemptId, CoscheduledJob>,
    before: &[SharingGroup],
) -> Vec<SharingGroup> {
    let mut groups: Vec<(BTreeSet<AttemptId>, BTreeSet<u32>)> = Vec::new();
    for (&id, member) in members.iter_mut() {
        if !member.review() {
            member.set_paused(false);
            continue;
        }
        let mut own = (BTreeSet::from([id]), member.slots.clone());
        for (attempts, slots) in
            groups.extract_if(.., |(_, slots)| !slots.is_disjoint(&member.slots))
        {
            own.0.extend(attempts);
            own.1.extend(slots);
        }
        groups.push(own);
    }
    let sharing_groups = groups.into_iter().map(|(attempts, _)| {
        let attempts: Vec<AttemptId> = attempts.into_iter().collect();
        let rows: BTreeSet<u32> = attempts.iter().map(|id| members[id].time_sharing.row).collect();
        let mut arbiter =
            Arbiter::new(&members[&attempts[0]].time_sharing.terms, attempts.len(), rows.len());
        if let Some(former) =
            before.iter().find(|group| group.attempts.iter().any(|id| attempts.contains(id)))
        {
            arbiter.inherit_from(
                &former.arbiter,
                attempts.iter().map(|id| former.attempts.binary_search(id).ok()),
            );
        }
        SharingGroup { attempts, arbiter }
    });
    sharing_groups.collect()
}
