//! Bounds the memory that answers hold until their callers have read them.
//!
//! An answer's size is known only once it has been computed. So a user computes only a few bulk
//! answers at a time, and each large answer is then charged to their budget until it has been sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::request::{Answer, Refusal, Request};
use crate::{codec, link};

/// An answer up to this size is not charged, so a user at their limit can still see and act on jobs.
pub const FREE_BYTES: usize = 64 << 10;
/// Enough for two of the largest queries.
const BYTES_PER_USER: usize = 96 << 20;
const BYTES_IN_ALL: usize = 512 << 20;
const TURNS_PER_USER: usize = 2;
/// How long a bulk answer waits for earlier ones to be read.
const WAIT_FOR_BUDGET: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OverBudget {
    #[error(
        "one user's answers may hold {} MiB until they are read; read or close your earlier ones",
        BYTES_PER_USER >> 20
    )]
    User,
    #[error("unread answers hold this daemon's limit of {} MiB; try again", BYTES_IN_ALL >> 20)]
    Everyone,
}

struct UserBudget {
    turns: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

pub struct AnswerBudget {
    users: Mutex<BTreeMap<String, Arc<UserBudget>>>,
    bytes: Arc<Semaphore>,
}

/// Permission to compute one answer, which must then be charged.
pub struct Admission {
    user: Arc<UserBudget>,
    everyones_bytes: Arc<Semaphore>,
    turn: Option<OwnedSemaphorePermit>,
}

/// Gives its bytes back when it is dropped.
pub struct Charge {
    _held: Option<(Arc<UserBudget>, [OwnedSemaphorePermit; 2])>,
}

impl Default for AnswerBudget {
    fn default() -> Self {
        Self { users: Mutex::default(), bytes: Semaphore::new(BYTES_IN_ALL).into() }
    }
}

impl AnswerBudget {
    /// Waits for one of the user's turns if the answer `is_bulk`.
    pub async fn admit(&self, user: &str, is_bulk: bool) -> Admission {
        let user = self.budget_of(user);
        let turn = if is_bulk { user.turns.clone().acquire_owned().await.ok() } else { None };
        Admission { user, everyones_bytes: self.bytes.clone(), turn }
    }

    fn budget_of(&self, user: &str) -> Arc<UserBudget> {
        let mut users = self.users.lock();
        if let Some(budget) = users.get(user) {
            return budget.clone();
        }
        users.retain(|_, budget| Arc::strong_count(budget) > 1);
        let budget = Arc::new(UserBudget {
            turns: Semaphore::new(TURNS_PER_USER).into(),
            bytes: Semaphore::new(BYTES_PER_USER).into(),
        });
        users.insert(user.into(), budget.clone());
        budget
    }

    /// Computes `answer` and sends it on a link within the user's budget, and gives up on a
    /// reader that takes longer than `write_deadline`.
    pub async fn send(
        &self,
        user: &str,
        size: AnswerSize,
        answer: impl Future<Output = Answer>,
        stream: &mut (impl AsyncWrite + Unpin),
        write_deadline: Duration,
    ) -> Result<(), link::LinkError> {
        let admission = self.admit(user, size == AnswerSize::Bulk).await;
        let mut encoded = codec::encode(&answer.await);
        let charged_bytes = if size == AnswerSize::Exempt { 0 } else { encoded.len() };
        let charge = admission.charge(charged_bytes).await;
        if let Err(over) = &charge {
            encoded = codec::encode(&Answer::Err(Refusal::NotNow(over.to_string())));
        }
        let sent = timeout(write_deadline, link::send_encoded(stream, encoded)).await;
        sent.unwrap_or(Err(link::LinkError::Closed))
    }
}

impl Admission {
    /// Ends the turn. An answer that is larger than a whole budget takes all of it.
    pub async fn charge(self, bytes: usize) -> Result<Charge, OverBudget> {
        if bytes <= FREE_BYTES {
            return Ok(Charge { _held: None });
        }
        let bytes = bytes.min(BYTES_PER_USER) as u32;
        // Only a turn bounds how many uncharged answers are held, so only one with a turn may wait.
        let patience = if self.turn.is_some() { WAIT_FOR_BUDGET } else { Duration::ZERO };
        let take = async |budget: &Arc<Semaphore>| {
            let wanted = budget.clone().acquire_many_owned(bytes);
            timeout(patience, tokio::task::unconstrained(wanted)).await.ok()?.ok()
        };
        let own = take(&self.user.bytes).await.ok_or(OverBudget::User)?;
        let shared = take(&self.everyones_bytes).await.ok_or(OverBudget::Everyone)?;
        Ok(Charge { _held: Some((self.user, [own, shared])) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AnswerSize {
    /// The answer is small, or tells of a change. Refusing that would say that nothing was done.
    Exempt,
    /// A list, which is charged.
    List,
    /// Up to millions of values, so it also takes a turn.
    Bulk,
}

impl Request {
    pub fn answer_size(&self) -> AnswerSize {
        match self {
            Self::Query(_)
            | Self::Profile(..)
            | Self::Usage(_)
            | Self::Exposition
            | Self::Replay(_) => AnswerSize::Bulk,
            Self::Status
            | Self::Nodes
            | Self::Jobs(_)
            | Self::Job(_)
            | Self::Queue(_)
            | Self::ArrayTasks(_)
            | Self::Script(_)
            | Self::Alerts(_)
            | Self::Reservations(_)
            | Self::Frameworks
            | Self::Rules
            | Self::AdminLog(_) => AnswerSize::List,
            _ => AnswerSize::Exempt,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::Instant;

    use super::*;
    use crate::request::Response;

    async fn charge(budget: &AnswerBudget, user: &str, bytes: usize) -> Result<Charge, OverBudget> {
        budget.admit(user, true).await.charge(bytes).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_user_at_their_limit_gets_small_answers_and_costs_nobody_else() {
        let budget = AnswerBudget::default();
        let held = charge(&budget, "a", BYTES_PER_USER).await.unwrap();
        assert!(charge(&budget, "a", FREE_BYTES).await.is_ok());
        assert!(charge(&budget, "b", 2 * BYTES_PER_USER).await.is_ok());
        assert_eq!(charge(&budget, "a", FREE_BYTES + 1).await.err(), Some(OverBudget::User));
        let (waiting, ()) = tokio::join!(charge(&budget, "a", BYTES_PER_USER), async move {
            tokio::time::sleep(WAIT_FOR_BUDGET / 2).await;
            drop(held);
        });
        assert!(waiting.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn all_users_together_have_a_limit() {
        let budget = AnswerBudget::default();
        let mut held = Vec::new();
        for user in 0..8 {
            held.push(charge(&budget, &user.to_string(), BYTES_IN_ALL / 8).await.unwrap());
        }
        assert_eq!(charge(&budget, "late", 1 << 20).await.err(), Some(OverBudget::Everyone));
    }

    #[tokio::test]
    async fn a_third_bulk_answer_waits_for_a_turn_and_a_list_does_not() {
        let budget = AnswerBudget::default();
        let turns = [budget.admit("a", true).await, budget.admit("a", true).await];
        assert!(budget.admit("a", true).now_or_never().is_none());
        assert!(budget.admit("a", false).now_or_never().is_some());
        assert!(budget.admit("b", true).now_or_never().is_some());
        drop(turns);
        assert!(budget.admit("a", true).now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn an_unread_answer_on_a_link_holds_its_budget_until_the_deadline() {
        let budget = AnswerBudget::default();
        let deadline = Duration::from_secs(10);
        let _held = charge(&budget, "a", BYTES_PER_USER - (3 << 20)).await.unwrap();
        let ask = async |size, is_read: bool| {
            let (mut ours, mut theirs) = tokio::io::duplex(4096);
            let answer = async { Ok(Response::Text("x".repeat(2 << 20))) };
            let read = async {
                if !is_read {
                    return None;
                }
                Some(link::receive::<Answer>(&mut theirs, usize::MAX).await.unwrap())
            };
            tokio::join!(budget.send("a", size, answer, &mut ours, deadline), read).1
        };
        let since = Instant::now();
        tokio::join!(ask(AnswerSize::Bulk, false), async {
            tokio::time::sleep(deadline / 2).await;
            let refusal = ask(AnswerSize::List, true).await.unwrap().unwrap_err();
            assert_eq!(refusal, Refusal::NotNow(OverBudget::User.to_string()));
            assert!(ask(AnswerSize::Exempt, true).await.unwrap().is_ok());
        });
        assert_eq!(since.elapsed().as_secs(), 10);
        assert!(ask(AnswerSize::Bulk, true).await.unwrap().is_ok());
    }
}
