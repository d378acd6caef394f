//! Stands in for a node's supervisors, and records every job that they start and how long it runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_agent::{HeldAttempts, JobRunner};
use anthill_protocol::AttemptId;
use anthill_protocol::job::attempt_profile::{AgentQuery, AgentReply, AttemptProfile};
use anthill_protocol::job::launch::{DesiredState, Launch, Progress};
use anthill_protocol::job::steps::{StepLog, StepRecord, StepStart};
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::rpc::message::Order;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;

/// The name of the job that runs until it is told to finish.
pub(crate) const LONG_JOB: &str = "long";

/// The exit code of a job's step. Every job runs one step in each of its whole seconds.
pub(crate) fn step_exit_code(number: u64) -> i32 {
    (number % 3) as i32
}

struct FakeJob {
    name: String,
    is_first_node: bool,
    /// False until a job on several nodes has been told to begin.
    has_begun: bool,
    limit_seconds: Option<u64>,
    ticks: u64,
    last_tick: u64,
}

impl FakeJob {
    /// The whole seconds that the job has run. Its first tick came less than a second after its start.
    fn seconds(&self) -> u64 {
        self.ticks.saturating_sub(1)
    }

    fn attempt_profile(&self) -> AttemptProfile {
        let records = (0..self.seconds()).filter(|_| self.is_first_node).map(|number| StepRecord {
            start: StepStart { number, name: self.name.clone(), ..StepStart::default() },
            state: if step_exit_code(number) == 0 { JobState::Completed } else { JobState::Failed },
            exit_code: Some(step_exit_code(number)),
            reason: None,
            started_at: Timestamp::UNIX_EPOCH,
            ended_at: Some(Timestamp::UNIX_EPOCH),
            elapsed_seconds: 1.0,
        });
        let steps = StepLog { records: records.collect(), ..StepLog::default() };
        AttemptProfile { steps, ..AttemptProfile::default() }
    }
}

#[derive(Default)]
pub(crate) struct FakeSupervisors {
    held: watch::Sender<HeldAttempts>,
    running: Mutex<BTreeMap<AttemptId, FakeJob>>,
    ended: Mutex<BTreeMap<AttemptId, FakeJob>>,
    /// The job's name for each start on a job's first node, including any repeats.
    pub(crate) starts: Mutex<Vec<String>>,
    /// How long each job that has ended on its first node ran, by the job's name.
    pub(crate) seconds_run: Mutex<BTreeMap<String, u64>>,
}

impl FakeSupervisors {
    fn launch(&self, launch: &Launch) {
        let is_first_node = launch.share == 0;
        let has_begun = launch.layout.shares.len() == 1;
        let progress = if has_begun { Progress::Launched } else { Progress::Ready(1) };
        self.held.send_modify(|held| _ = held.insert(launch.attempt(), progress));
        let job = FakeJob {
            name: launch.name.clone(),
            is_first_node,
            has_begun,
            limit_seconds: launch.resources.time_seconds,
            ticks: 0,
            last_tick: if launch.name == LONG_JOB { u64::MAX } else { fastrand::u64(1..5) },
        };
        self.running.lock().insert(launch.attempt(), job);
        self.starts.lock().extend(is_first_node.then(|| launch.name.clone()));
    }

    fn steer(&self, attempt: AttemptId, state: &DesiredState) {
        if let Some(job) = self.running.lock().get_mut(&attempt) {
            job.has_begun |= !state.addresses.is_empty();
            job.limit_seconds = state.time_limit.map_or(job.limit_seconds, |limit| limit.seconds);
        }
    }

    fn end(&self, attempt: AttemptId, state: JobState) {
        let mut outcome = Outcome::unmeasured(state, "", Timestamp::now());
        if let Some(job) = self.running.lock().remove(&attempt) {
            outcome.started_at =
                Some(outcome.ended_at - SignedDuration::from_secs(job.seconds() as i64));
            outcome.has_attempt_profile = true;
            self.seconds_run
                .lock()
                .extend(job.is_first_node.then(|| (job.name.clone(), job.seconds())));
            self.ended.lock().insert(attempt, job);
        }
        self.held.send_modify(|held| {
            if !held.get(&attempt).is_some_and(Progress::has_ended) {
                held.insert(attempt, Progress::Ended(outcome));
            }
        });
    }

    /// Advances the jobs by one second. Jobs keep running whether or not their agent is.
    pub(crate) fn tick(&self) {
        let mut done = Vec::new();
        for (&attempt, job) in self.running.lock().iter_mut().filter(|(_, job)| job.has_begun) {
            job.ticks += 1;
            done.extend((job.ticks >= job.last_tick).then_some(attempt));
        }
        for attempt in done {
            self.end(attempt, JobState::Completed);
        }
    }

    /// Returns the long job's time limit, if the job is running on this node.
    pub(crate) fn limit_of_long_job(&self) -> Option<Option<u64>> {
        let running = self.running.lock();
        running
            .values()
            .find(|job| job.name == LONG_JOB && job.has_begun)
            .map(|job| job.limit_seconds)
    }

    pub(crate) fn finish_long_job(&self) {
        for job in self.running.lock().values_mut().filter(|job| job.name == LONG_JOB) {
            job.last_tick = 0;
        }
    }

    pub(crate) fn lose_disk(&self) {
        self.running.lock().clear();
        self.ended.lock().clear();
        self.held.send_replace(HeldAttempts::new());
    }
}

impl JobRunner for FakeSupervisors {
    fn held(&self) -> watch::Receiver<HeldAttempts> {
        self.held.subscribe()
    }

    fn answer_query(&self, query: AgentQuery) -> AgentReply {
        let AgentQuery::AttemptProfile { attempt, .. } = query else {
            return AgentReply::AttemptProfile(None);
        };
        let profile = [&self.running, &self.ended]
            .into_iter()
            .find_map(|jobs| jobs.lock().get(&attempt).map(FakeJob::attempt_profile));
        AgentReply::AttemptProfile(profile.map(Box::new))
    }

    fn final_stack_profile(&self, _: AttemptId) -> Option<bytes::Bytes> {
        None
    }

    fn handle_order(self: Arc<Self>, order: Order) {
        match order {
            Order::Launch(launch) if self.held.borrow().contains_key(&launch.attempt()) => {}
            Order::Launch(launch) => self.launch(&launch),
            Order::Steer(attempt, state) => self.steer(attempt, &state),
            Order::Follow(_) | Order::Watch(_) | Order::Settle(..) => {}
            Order::Stop(attempt) => self.end(attempt, JobState::Cancelled),
            Order::Forget(attempt) if self.running.lock().contains_key(&attempt) => {
                self.end(attempt, JobState::Cancelled);
            }
            Order::Forget(attempt) => {
                self.ended.lock().remove(&attempt);
                self.held.send_modify(|held| _ = held.remove(&attempt));
            }
        }
    }
}
