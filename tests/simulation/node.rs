//! Stands in for a node's keepers, and keeps a ledger of all that they ever start.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_agent::{Held, Jobs};
use anthill_protocol::AttemptId;
use anthill_protocol::dossier::{Inquiry, Testimony};
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::launch::Progress;
use anthill_protocol::message::Order;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Keepers {
    held: watch::Sender<Held>,
    seconds_left: Mutex<BTreeMap<AttemptId, u32>>,
    /// The name of each job, each time that it was started.
    pub(crate) starts: Mutex<Vec<String>>,
}

impl Keepers {
    fn end(&self, attempt: AttemptId, state: JobState) {
        self.seconds_left.lock().remove(&attempt);
        let outcome = Outcome::unmeasured(state, "", Timestamp::now());
        self.held.send_modify(|held| {
            if !held.get(&attempt).is_some_and(Progress::has_ended) {
                held.insert(attempt, Progress::Ended(outcome));
            }
        });
    }

    /// Jobs go on whether or not their agent does.
    pub(crate) fn let_a_second_pass(&self) {
        let mut running = self.seconds_left.lock();
        running.values_mut().for_each(|left| *left -= 1);
        let done: Vec<AttemptId> =
            running.iter().filter(|(_, left)| **left == 0).map(|(id, _)| *id).collect();
        drop(running);
        done.into_iter().for_each(|attempt| self.end(attempt, JobState::Completed));
    }

    pub(crate) fn lose_disk(&self) {
        self.seconds_left.lock().clear();
        self.held.send_replace(Held::new());
    }
}

impl Jobs for Keepers {
    fn held(&self) -> watch::Receiver<Held> {
        self.held.subscribe()
    }

    fn testify(&self, _: Inquiry) -> Testimony {
        Testimony::Dossier(None)
    }

    fn obey(self: Arc<Self>, order: Order) {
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
