//! The RPCs between collectors: Raft's own, and those for proposals, the applied index and the
//! settings.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::has_free_space;
use anthill_transport::mesh::{CallError, Mesh, Service};
use bytes::Bytes;
use openraft::error::{
    Fatal, Infallible, InstallSnapshotError, RPCError, RaftError, RemoteError, ReplicationClosed,
    StreamingError, Unreachable,
};
use openraft::network::snapshot_transport::{Chunked, SnapshotTransport};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, LogId, RaftNetwork, RaftNetworkFactory, Snapshot, SnapshotMeta, Vote};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::Consensus;
use super::proposal::LeaderRequest;
use crate::storage::{MemberId, Types};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

type RpcResult<T, E = Infallible> =
    Result<T, RPCError<MemberId, BasicNode, RaftError<MemberId, E>>>;
type AppendResult = RpcResult<AppendEntriesResponse<MemberId>>;

#[derive(Serialize, Deserialize)]
pub(super) enum ConsensusRpc {
    /// A Raft message for this member id, so that a later member with the same name rejects it.
    Raft(MemberId, RaftMessage),
    #[serde(rename = "Lead")]
    Propose(LeaderRequest),
    Applied,
    Settings,
}

#[derive(Serialize, Deserialize)]
pub(super) enum RaftMessage {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<MemberId>),
    /// A snapshot chunk. openraft's own request type would encode each byte as a list element.
    Snapshot {
        vote: Vote<MemberId>,
        meta: SnapshotMeta<MemberId, BasicNode>,
        offset: u64,
        data: Bytes,
        done: bool,
    },
}

pub(super) async fn call<T: DeserializeOwned>(
    mesh: &Mesh,
    peer: &Name,
    call: &ConsensusRpc,
) -> Result<T, CallError> {
    let answer = mesh.call(peer, Service::Consensus, codec::encode(call).into()).await?;
    codec::decode(&answer).map_err(CallError::failed)
}

/// Why this collector could not answer a peer's call.
#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    #[error(transparent)]
    Malformed(#[from] codec::DecodeError),
    #[error("that Raft member no longer exists")]
    FormerMember,
    #[error("its disk is full")]
    DiskFull,
}

impl Consensus {
    /// Answers a call to [`Service::Consensus`].
    pub async fn answer(&self, call: &[u8]) -> Result<Vec<u8>, RpcError> {
        Ok(match codec::decode(call)? {
            ConsensusRpc::Raft(member, _) if member != self.member => {
                return Err(RpcError::FormerMember);
            }
            ConsensusRpc::Raft(..) if !has_free_space(&self.dir, 0) => {
                return Err(RpcError::DiskFull);
            }
            ConsensusRpc::Raft(_, RaftMessage::Append(request)) => {
                codec::encode(&self.raft.append_entries(request).await)
            }
            ConsensusRpc::Raft(_, RaftMessage::Vote(request)) => {
                tracing::debug!(vote = %request.vote, "a candidate asks for this member's vote");
                codec::encode(&self.raft.vote(request).await)
            }
            ConsensusRpc::Raft(_, RaftMessage::Snapshot { vote, meta, offset, data, done }) => {
                let request =
                    InstallSnapshotRequest { vote, meta, offset, data: data.into(), done };
                codec::encode(&self.raft.install_snapshot(request).await)
            }
            ConsensusRpc::Propose(leader_request) => {
                codec::encode(&self.handle_as_leader(leader_request).await)
            }
            ConsensusRpc::Applied => codec::encode(&self.applied()),
            ConsensusRpc::Settings => codec::encode(&self.mesh.settings()),
        })
    }
}

pub(super) struct Network(pub(super) Arc<Mesh>);

#[derive(Clone)]
struct Target {
    mesh: Arc<Mesh>,
    member: MemberId,
    name: String,
}

/// Identifies a batch of entries by its leader's vote and the entry that precedes it.
type BatchStart = (Vote<MemberId>, Option<LogId<MemberId>>);

pub(super) struct PeerClient {
    target: Target,
    /// The batch in flight, with its last entry.
    sending: Option<(BatchStart, Option<LogId<MemberId>>, JoinSet<AppendResult>)>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = PeerClient;

    async fn new_client(&mut self, member: MemberId, node: &BasicNode) -> PeerClient {
        PeerClient {
            target: Target { mesh: self.0.clone(), member, name: node.addr.clone() },
            sending: None,
        }
    }
}

impl Target {
    async fn send<T, E>(self, message: RaftMessage) -> RpcResult<T, E>
    where
        T: DeserializeOwned,
        E: std::error::Error + DeserializeOwned,
    {
        let name = self.name.parse().map_err(|error| Unreachable::new(&error))?;
        let answer =
            call::<Result<T, _>>(&self.mesh, &name, &ConsensusRpc::Raft(self.member, message))
                .await;
        let answer = answer.map_err(|error| Unreachable::new(&error))?;
        answer.map_err(|error| match error {
            RaftError::Fatal(fatal) => Unreachable::new(&fatal).into(),
            refused => RemoteError::new(self.member, refused).into(),
        })
    }

    /// Sends heartbeats until the member answers. A member that is dead, has been replaced or has a
    /// full disk does not.
    async fn wait_until_it_answers(&self, vote: Vote<MemberId>) {
        loop {
            let heartbeat = AppendEntriesRequest {
                vote,
                prev_log_id: None,
                entries: Vec::new(),
                leader_commit: None,
            };
            let answer: AppendResult = self.clone().send(RaftMessage::Append(heartbeat)).await;
            if answer.is_ok() {
                return;
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}

impl RaftNetwork<Types> for PeerClient {
    /// Sends a batch in a background task that a retry can rejoin. openraft abandons this call
    /// after one heartbeat interval and retries, so a large batch or a slow disk would otherwise
    /// never get through.
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> AppendResult {
        let Some(last) = request.entries.last().map(|entry| entry.log_id) else {
            return self.target.clone().send(RaftMessage::Append(request)).await;
        };
        let start = (request.vote, request.prev_log_id);
        self.sending.take_if(|(earlier, end, _)| *earlier != start || *end > Some(last));
        let (_, end, task) = self.sending.get_or_insert_with(|| {
            let send = self.target.clone().send(RaftMessage::Append(request));
            (start, Some(last), JoinSet::from_iter([send]))
        });
        let answer = task.join_next().await.and_then(Result::ok);
        let end = *end;
        self.sending = None;
        match answer.ok_or_else(|| Unreachable::new(&std::io::Error::other("stopping")))?? {
            AppendEntriesResponse::Success if end < Some(last) => {
                Ok(AppendEntriesResponse::PartialSuccess(end))
            }
            answer => Ok(answer),
        }
    }

    /// Sends a snapshot. If the member is unreachable, the failure is reported only once it is
    /// back. Otherwise openraft would reload the snapshot file twice a second, on the task that
    /// applies entries.
    async fn full_snapshot(
        &mut self,
        vote: Vote<MemberId>,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<MemberId>, StreamingError<Types, Fatal<MemberId>>> {
        let transfer = async {
            let sent = Chunked::send_snapshot(self, vote, snapshot, pending(), option).await;
            if matches!(sent, Err(StreamingError::Unreachable(_))) {
                self.target.wait_until_it_answers(vote).await;
            }
            sent
        };
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = transfer => sent,
        }
    }

    async fn install_snapshot(
        &mut self,
        InstallSnapshotRequest { vote, meta, offset, data, done }: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<InstallSnapshotResponse<MemberId>, InstallSnapshotError> {
        self.target
            .clone()
            .send(RaftMessage::Snapshot { vote, meta, offset, data: data.into(), done })
            .await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<MemberId>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<MemberId>> {
        self.target.clone().send(RaftMessage::Vote(request)).await
    }

    /// Retries at a fixed interval. A call to an unreachable peer costs nothing, since it is never
    /// sent.
    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_INTERVAL))
    }
}
