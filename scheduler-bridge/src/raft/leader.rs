//! Takes a decision to whoever leads, through elections, or says why it cannot.

use std::time::Duration;

use anthill_collector::{CallError, has_room};
use anthill_protocol::Revision;
use anthill_protocol::request::Refusal;
use anthill_protocol::settings::AdminAction;
use anthill_scheduler::Event;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Decisions;
use super::network::{self, Call};
use crate::state::{Decision, Proposal, Reply};

/// Long enough for links to come up.
const PATIENCE_WITHOUT_MAJORITY: Duration = Duration::from_millis(2500);
/// Long enough for a few elections.
const PATIENCE: Duration = Duration::from_secs(10);
const DISK_PATIENCE: Duration = Duration::from_secs(30);
const RETRY_EVERY: Duration = Duration::from_millis(50);
const REFRESH_PATIENCE: Duration = Duration::from_millis(500);
/// Raft takes its work in order, with an fsync for each decision, and cannot take any back. Behind
/// thousands, the leader's mandate would lapse, and callers would give up and add theirs again. So
/// all but so many wait outside it, where one that gives up leaves no work behind.
pub(super) const ERRANDS_AT_ONCE: usize = 16;

/// A decision for the leader to commit. With none, it only tells how far the log is committed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Errand(Option<(Decision, Option<AdminAction>)>);

#[derive(Serialize, Deserialize)]
pub(super) enum Led {
    /// With the index that covers it.
    Done(Reply, u64),
    NotProposed,
    /// It is in a log, and a later leader may yet commit it.
    Unsure,
}

impl Decisions {
    pub(super) async fn lead(&self, Errand(errand): Errand) -> Led {
        let may_lead = || self.leading_since().is_some() && has_room(&self.dir, 0);
        if !may_lead() {
            return Led::NotProposed;
        }
        let _turn = self.errands.acquire().await;
        // The wait for a turn may have been long.
        if !may_lead() {
            return Led::NotProposed;
        }
        // Asking a majority first keeps a refused decision from lying in the log, to be committed
        // long after its caller was told no.
        let Ok((read, _)) = self.raft.get_read_log_id().await else { return Led::NotProposed };
        let Some((decision, action)) = errand else {
            return Led::Done(Ok(Default::default()), read.map_or(0, |id| id.index));
        };
        match self.raft.client_write(Proposal { at: Timestamp::now(), decision, action }).await {
            Ok(written) => Led::Done(written.data, written.log_id.index),
            Err(_) => Led::Unsure,
        }
    }

    /// Every decision is safe to propose twice.
    async fn send_to_leader(&self, errand: Errand) -> Result<(Reply, u64), Refusal> {
        let (since, mut leaders, mut is_unsure) = (Instant::now(), self.leaders(), false);
        loop {
            if let Some(leader) = self.leader() {
                let led = async {
                    match leader == *self.mesh.us() {
                        true => Ok(self.lead(errand.clone()).await),
                        false => {
                            network::call(&self.mesh, &leader, &Call::Lead(errand.clone())).await
                        }
                    }
                };
                let deposed = async {
                    drop(leaders.wait_for(|now| now.as_ref() != Some(&leader)).await);
                    // Its answer may be on the way, and is worth more than our guess.
                    sleep(REFRESH_PATIENCE).await;
                };
                let led = tokio::select! {
                    led = timeout_at(since + DISK_PATIENCE, led) => led.unwrap_or(Ok(Led::Unsure)),
                    () = deposed => Ok(Led::Unsure),
                };
                match led {
                    Ok(Led::Done(reply, index)) => return Ok((reply, index)),
                    Ok(Led::NotProposed) | Err(CallError::Unreachable(_)) => {}
                    Ok(Led::Unsure) | Err(_) => is_unsure = true,
                }
            }
            let may_come = self.leader().is_some() || self.reaches_majority();
            if since.elapsed() > if may_come { PATIENCE } else { PATIENCE_WITHOUT_MAJORITY } {
                let why = self.why_no_quorum();
                return Err(if is_unsure {
                    Refusal::Unavailable(why)
                } else {
                    Refusal::NotNow(why)
                });
            }
            let _ = timeout(RETRY_EVERY, leaders.changed()).await;
        }
    }

    /// Whether our copy has reached `index` in time.
    async fn reaches(&self, index: u64, patience: Duration) -> bool {
        let mut changes = self.changes();
        let reached =
            changes.wait_for(|applied| applied.is_some_and(|applied| applied.index >= index));
        timeout(patience, reached).await.is_ok()
    }

    /// Returns once the decision is on disk at a majority, and as a rule, in our copy.
    pub(crate) async fn decide(&self, decision: Decision, action: Option<AdminAction>) -> Reply {
        let (reply, index) = self.send_to_leader(Errand(Some((decision, action)))).await?;
        if !self.reaches(index, PATIENCE_WITHOUT_MAJORITY).await {
            tracing::warn!(index, "this collector's copy of the queue is behind");
        }
        reply
    }

    pub(crate) async fn commit(&self, event: Event) -> Reply {
        self.decide(Decision::Queue(event), None).await
    }

    /// Returns once our copy has all that was committed before the call.
    pub(crate) async fn catch_up(&self) -> Result<(), Refusal> {
        let (_, index) = self.send_to_leader(Errand(None)).await?;
        self.await_index(index, PATIENCE).await
    }

    pub(super) async fn await_index(&self, index: u64, patience: Duration) -> Result<(), Refusal> {
        let behind =
            || Refusal::NotNow(format!("{} is still catching up with the queue", self.mesh.us()));
        self.reaches(index, patience).await.then_some(()).ok_or_else(behind)
    }

    /// Tries briefly for the same, so that what one collector took, another shows at once.
    pub(crate) async fn refresh(&self) {
        let Some(leader) = self.leader().filter(|leader| leader != self.mesh.us()) else { return };
        let refresh = async {
            let applied =
                network::call::<Option<Revision>>(&self.mesh, &leader, &Call::Applied).await;
            if let Ok(Some(Revision { index, .. })) = applied {
                self.reaches(index, REFRESH_PATIENCE).await;
            }
        };
        let _ = timeout(REFRESH_PATIENCE, refresh).await;
    }
}
