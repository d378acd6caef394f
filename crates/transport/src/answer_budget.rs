//! Limits the memory held by answers that their callers have not read yet.
//!
//! An answer's size is known only after it has been computed. Each user may therefore compute only
//! a few bulk answers at a time, and each large answer is charged to that user's budget until it
//! has been sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::request::{Answer, AnswerSize, ApiError};
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::link;

/// An answer up to this size is not charged, so a user at their limit can still see and act on jobs.
pub const FREE_BYTES: usize = 64 << 10;
/// Enough for two of the largest queries.
const BYTES_PER_USER: usize = 96 << 20;
const TOTAL_BYTES: usize = 512 << 20;
const BULK_SLOTS_PER_USER: usize = 2;
/// How long a bulk answer waits for earlier answers to be read and free their bytes.
const BUDGET_WAIT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OverBudget {
    #[error(
        "one user's unread responses may use at most {} MiB; read or close your earlier ones",
        BYTES_PER_USER >> 20
    )]
    User,
    #[error("unread responses have reached this daemon's limit of {} MiB; try again", TOTAL_BYTES >> 20)]
    Total,
}

struct UserBudget {
    slots: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// Tracks the bytes of unread answers, for each user and in total.
pub struct AnswerBudget {
    users: Mutex<BTreeMap<String, Arc<UserBudget>>>,
    bytes: Arc<Semaphore>,
}

/// Permission to compute one answer. Call [`Admission::charge`] once the answer's size is known.
pub struct Admission {
    user: Arc<UserBudget>,
    total_bytes: Arc<Semaphore>,
    slot: Option<OwnedSemaphorePermit>,
}

/// Bytes taken from the budget, which are returned on drop.
pub struct Charge {
    _held: Option<(Arc<UserBudget>, [OwnedSemaphorePermit; 2])>,
}

impl Default for AnswerBudget {
    fn default() -> Self {
        Self { users: Mutex::default(), bytes: Semaphore::new(TOTAL_BYTES).into() }
    }
}

impl AnswerBudget {
    /// Admits one answer for `user`. A bulk answer first waits for one of the user's concurrency
    /// slots.
    pub async fn admit(&self, user: &str, is_bulk: bool) -> Admission {
        let user = self.budget_of(user);
        let slot = if is_bulk { user.slots.clone().acquire_owned().await.ok() } else { None };
        Admission { user, total_bytes: self.bytes.clone(), slot }
    }

    fn budget_of(&self, user: &str) -> Arc<UserBudget> {
        let mut users = self.users.lock();
        if let Some(budget) = users.get(user) {
            return budget.clone();
        }
        users.retain(|_, budget| Arc::strong_count(budget) > 1);
        let budget = Arc::new(UserBudget {
            slots: Semaphore::new(BULK_SLOTS_PER_USER).into(),
            bytes: Semaphore::new(BYTES_PER_USER).into(),
        });
        users.insert(user.into(), budget.clone());
        budget
    }

    /// Computes `answer`, charges it to the user's budget and writes it to `stream`. Gives up if
    /// the reader takes longer than `write_deadline`.
    pub async fn send(
        &self,
        user: &str,
        size: AnswerSize,
        answer: impl Future<Output = Answer>,
        stream: &mut (impl AsyncWrite + Unpin),
        write_deadline: Duration,
    ) -> Result<(), crate::error::LinkError> {
        let admission = self.admit(user, size == AnswerSize::Bulk).await;
        let mut encoded = codec::encode(&answer.await);
        let charged_bytes = if size == AnswerSize::Exempt { 0 } else { encoded.len() };
        let charge = admission.charge(charged_bytes).await;
        if let Err(over) = &charge {
            encoded = codec::encode(&Answer::Err(ApiError::NotNow(over.to_string())));
        }
        let sent = timeout(write_deadline, link::send_encoded(stream, encoded)).await;
        sent.unwrap_or(Err(crate::error::LinkError::Closed))
    }
}

impl Admission {
    /// Charges `bytes` to the budget and releases the concurrency slot. An answer larger than a
    /// user's whole budget takes all of that budget.
    pub async fn charge(self, bytes: usize) -> Result<Charge, OverBudget> {
        if bytes <= FREE_BYTES {
            return Ok(Charge { _held: None });
        }
        let bytes = bytes.min(BYTES_PER_USER) as u32;
        // An answer that waits here is in memory without being charged. Only the slots limit how
        // many such answers there are, so an answer that has no slot must not wait.
        let max_wait = if self.slot.is_some() { BUDGET_WAIT_TIMEOUT } else { Duration::ZERO };
        let take = async |budget: &Arc<Semaphore>| {
            let wanted = budget.clone().acquire_many_owned(bytes);
            timeout(max_wait, tokio::task::unconstrained(wanted)).await.ok()?.ok()
        };
        let own = take(&self.user.bytes).await.ok_or(OverBudget::User)?;
        let shared = take(&self.total_bytes).await.ok_or(OverBudget::Total)?;
        Ok(Charge { _held: Some((self.user, [own, shared])) })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::Instant;

    use super::*;
    use anthill_protocol::rpc::request::Response;

    async fn charge(budget: &AnswerBudget, user: &str, bytes: usize) -> Result<Charge, OverBudget> {
        budget.admit(user, true).await.charge(bytes).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_user_at_their_limit_gets_small_answers_and_does_not_block_others() {
        let budget = AnswerBudget::default();
        let held = charge(&budget, "a", BYTES_PER_USER).await.unwrap();
        assert!(charge(&budget, "a", FREE_BYTES).await.is_ok());
        assert!(charge(&budget, "b", 2 * BYTES_PER_USER).await.is_ok());
        assert_eq!(charge(&budget, "a", FREE_BYTES + 1).await.err(), Some(OverBudget::User));
        let (waiting, ()) = tokio::join!(charge(&budget, "a", BYTES_PER_USER), async move {
            tokio::time::sleep(BUDGET_WAIT_TIMEOUT / 2).await;
            drop(held);
        });
        assert!(waiting.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn all_users_together_have_a_limit() {
        let budget = AnswerBudget::default();
        let mut held = Vec::new();
        for user in 0..8 {
            held.push(charge(&budget, &user.to_string(), TOTAL_BYTES / 8).await.unwrap());
        }
        assert_eq!(charge(&budget, "late", 1 << 20).await.err(), Some(OverBudget::Total));
    }

    #[tokio::test]
    async fn a_third_bulk_answer_waits_for_a_slot_and_a_list_does_not() {
        let budget = AnswerBudget::default();
        let slots = [budget.admit("a", true).await, budget.admit("a", true).await];
        assert!(budget.admit("a", true).now_or_never().is_none());
        assert!(budget.admit("a", false).now_or_never().is_some());
        assert!(budget.admit("b", true).now_or_never().is_some());
        drop(slots);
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
            assert_eq!(refusal, ApiError::NotNow(OverBudget::User.to_string()));
            assert!(ask(AnswerSize::Exempt, true).await.unwrap().is_ok());
        });
        assert_eq!(since.elapsed().as_secs(), 10);
        assert!(ask(AnswerSize::Bulk, true).await.unwrap().is_ok());
    }
}
