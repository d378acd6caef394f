//! Sends commands to the current leader, retrying across elections, or explains why that is not
//! possible.

use std::time::Duration;

use anthill_protocol::Revision;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::disk::has_free_space;
use anthill_protocol::rpc::request::ApiError;
use anthill_scheduler::Event;
use anthill_transport::mesh::CallError;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::Instrument;

use super::Consensus;
use super::network::{self, ConsensusRpc};
use crate::state::{Command, CommandResult, Proposal};

/// How long to wait while no majority is reachable, which is long enough for links to come up.
const NO_MAJORITY_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long to wait for a leader, which is long enough for a few elections.
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
const REFRESH_TIMEOUT: Duration = Duration::from_millis(500);
/// The most proposals handed to Raft at once.
///
/// Raft processes its queue in order, with an fsync for each entry, and cannot cancel any. Behind
/// thousands, the leader would lose its lease, and callers would time out and add theirs again. The
/// rest therefore wait outside Raft, where a caller that gives up leaves no work behind.
pub(super) const MAX_CONCURRENT_PROPOSALS: usize = 16;

/// A command for the leader to commit. With `None`, the leader only returns its commit index.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LeaderRequest(Option<(Command, Option<AdminAction>)>);

#[derive(Serialize, Deserialize)]
pub(super) enum LeaderResponse {
    /// The request succeeded, and this log index covers it.
    Done(CommandResult, u64),
    NotProposed,
    /// The command is in a log, and a later leader may still commit it.
    #[serde(rename = "Unsure")]
    Indeterminate,
}

impl Consensus {
    pub(super) async fn handle_as_leader(
        &self,
        LeaderRequest(request): LeaderRequest,
    ) -> LeaderResponse {
        let may_lead = || self.leading_since().is_some() && has_free_space(&self.dir, 0);
        if !may_lead() {
            return LeaderResponse::NotProposed;
        }
        let _permit = self.proposal_permits.acquire().await;
        // Check again, since the wait for a permit may have been long.
        if !may_lead() {
            return LeaderResponse::NotProposed;
        }
        // Confirm with a majority first. Otherwise a rejected command could stay in the log and be
        // committed long after its caller got an error.
        let Ok((read, _)) = self.raft.get_read_log_id().await else {
            return LeaderResponse::NotProposed;
        };
        let Some((command, action)) = request else {
            return LeaderResponse::Done(Ok(Default::default()), read.map_or(0, |id| id.index));
        };
        match self.raft.client_write(Proposal { at: Timestamp::now(), command, action }).await {
            Ok(written) => LeaderResponse::Done(written.data, written.log_id.index),
            Err(_) => LeaderResponse::Indeterminate,
        }
    }

    /// Sends a request to the leader, with retries. This is safe because every command is
    /// idempotent.
    async fn send_to_leader(
        &self,
        request: LeaderRequest,
    ) -> Result<(CommandResult, u64), ApiError> {
        let since = Instant::now();
        let mut leaders = self.leaders();
        let mut is_indeterminate = false;
        loop {
            if let Some(leader) = self.leader() {
                let response = async {
                    if leader == *self.mesh.own_name() {
                        return Ok(self.handle_as_leader(request.clone()).await);
                    }
                    let rpc = ConsensusRpc::Propose(request.clone());
                    network::call(&self.mesh, &leader, &rpc).await
                };
                let deposed = async {
                    drop(leaders.wait_for(|now| now.as_ref() != Some(&leader)).await);
                    // The old leader's answer may be on its way, and is better than reporting an
                    // unknown result.
                    sleep(REFRESH_TIMEOUT).await;
                };
                let response = tokio::select! {
                    response = timeout_at(since + COMMIT_TIMEOUT, response) => response.unwrap_or(Ok(LeaderResponse::Indeterminate)),
                    () = deposed => Ok(LeaderResponse::Indeterminate),
                };
                match response {
                    Ok(LeaderResponse::Done(reply, index)) => return Ok((reply, index)),
                    Ok(LeaderResponse::NotProposed) | Err(CallError::Unreachable(_)) => {}
                    Ok(LeaderResponse::Indeterminate) | Err(_) => is_indeterminate = true,
                }
                tracing::debug!(%leader, is_indeterminate, "the leader did not confirm a request");
            }
            let may_come = self.leader().is_some() || self.reaches_majority();
            if since.elapsed() > if may_come { LEADER_TIMEOUT } else { NO_MAJORITY_TIMEOUT } {
                let why = self.why_no_quorum();
                return Err(if is_indeterminate {
                    ApiError::Unavailable(why)
                } else {
                    ApiError::NotNow(why)
                });
            }
            let _ = timeout(RETRY_INTERVAL, leaders.changed()).await;
        }
    }

    /// Waits until this collector has applied `index`, and returns whether it did so in time.
    async fn wait_until_applied(&self, index: u64, max_wait: Duration) -> bool {
        let mut changes = self.changes();
        let reached =
            changes.wait_for(|applied| applied.is_some_and(|applied| applied.index >= index));
        timeout(max_wait, reached).await.is_ok()
    }

    /// Commits a command. Returns once it is on disk at a majority, and normally once it is applied
    /// locally too.
    pub async fn propose(&self, command: Command, action: Option<AdminAction>) -> CommandResult {
        let span = tracing::debug_span!("proposal", kind = %command.kind());
        let request = LeaderRequest(Some((command, action)));
        let (reply, index) = self.send_to_leader(request).instrument(span.clone()).await?;
        span.in_scope(|| tracing::debug!(index, is_rejected = reply.is_err(), "committed"));
        if !self.wait_until_applied(index, NO_MAJORITY_TIMEOUT).await {
            tracing::warn!(index, "this collector's copy of the queue is out of date");
        }
        reply
    }

    pub async fn commit(&self, event: Event) -> CommandResult {
        self.propose(Command::Queue(event), None).await
    }

    /// Returns once this collector has applied everything that was committed before the call.
    pub async fn catch_up(&self) -> Result<(), ApiError> {
        let (_, index) = self.send_to_leader(LeaderRequest(None)).await?;
        self.await_index(index, LEADER_TIMEOUT).await
    }

    pub(super) async fn await_index(&self, index: u64, max_wait: Duration) -> Result<(), ApiError> {
        if self.wait_until_applied(index, max_wait).await {
            return Ok(());
        }
        let name = self.mesh.own_name();
        Err(ApiError::NotNow(format!("{name} is still catching up with the queue")))
    }

    /// Briefly tries to catch up with the leader, so that a change made through one collector shows
    /// at once on another.
    pub async fn refresh(&self) {
        let Some(leader) = self.leader().filter(|leader| leader != self.mesh.own_name()) else {
            return;
        };
        let refresh = async {
            let applied =
                network::call::<Option<Revision>>(&self.mesh, &leader, &ConsensusRpc::Applied)
                    .await;
            if let Ok(Some(Revision { index, .. })) = applied {
                self.wait_until_applied(index, REFRESH_TIMEOUT).await;
            }
        };
        let _ = timeout(REFRESH_TIMEOUT, refresh).await;
    }
}
