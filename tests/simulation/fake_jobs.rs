//! Stands in for a node's supervisors, and records every job that they start.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_agent::{HeldAttempts, JobRunner};
use anthill_protocol::AttemptId;
use anthill_protocol::job::attempt_profile::{AgentQuery, AgentReply};
use anthill_protocol::job::launch::Progress;
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::rpc::message::Order;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct FakeSupervisors {
    held: watch::Sender<HeldAttempts>,
    seconds_left: Mutex<BTreeMap<AttemptId, u32>>,
    /// The job's name for each start, including any repeats.
    pub(crate) starts: Mutex<Vec<String>>,
}

impl FakeSupervisors {
    fn end(&self, attempt: AttemptId, state: JobState) {
        self.seconds_left.lock().remove(&attempt);
        let outcome = Outcome::unmeasured(state, "", Timestamp::now());
        self.held.send_modify(|held| {
            if !held.get(&attempt).is_some_and(Progress::has_ended) {
                held.insert(attempt, Progress::Ended(outcome));
            }
        });
    }

    /// Advances the jobs by one second. Jobs keep running whether or not their agent is.
    pub(crate) fn tick(&self) {
        let mut running = self.seconds_left.lock();
        for left in running.values_mut() {
            *left -= 1;
        }
        let done: Vec<AttemptId> =
            running.iter().filter(|(_, left)| **left == 0).map(|(id, _)| *id).collect();
        drop(running);
        for attempt in done {
            self.end(attempt, JobState::Completed);
        }
    }

    pub(crate) fn lose_disk(&self) {
        self.seconds_left.lock().clear();
        self.held.send_replace(HeldAttempts::new());
    }
}

impl JobRunner for FakeSupervisors {
    fn held(&self) -> watch::Receiver<HeldAttempts> {
        self.held.subscribe()
    }

    fn answer_query(&self, _: AgentQuery) -> AgentReply {
        AgentReply::AttemptProfile(None)
    }

    fn final_stack_profile(&self, _: AttemptId) -> Option<bytes::Bytes> {
        None
    }

    fn handle_order(self: Arc<Self>, order: Order) {
        match order {
            Order::Launch(launch) if self.held.borrow().contains_key(&launch.attempt()) => {}
            Order::Launch(launch) => {
                self.held.send_modify(|held| _ = held.insert(launch.attempt(), Progress::Launched));
                self.seconds_left.lock().insert(launch.attempt(), fastrand::u32(1..5));
                self.starts.lock().push(launch.name);
            }
            Order::Steer(..) | Order::Follow(_) | Order::Watch(_) | Order::Settle(..) => {}
            Order::Stop(attempt) => self.end(attempt, JobState::Cancelled),
            Order::Forget(attempt) if self.seconds_left.lock().contains_key(&attempt) => {
                self.end(attempt, JobState::Cancelled);
            }
            Order::Forget(attempt) => self.held.send_modify(|held| _ = held.remove(&attempt)),
        }
    }
}
