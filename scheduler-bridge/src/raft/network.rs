//! Raft's calls between collectors, and the few of ours that go with them.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{CallError, Mesh, Service, has_room};
use anthill_protocol::{Name, codec};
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

use super::leader::Errand;
use super::{Decisions, MemberId, Types};

const RETRY_EVERY: Duration = Duration::from_millis(100);

type Answered<T, E = Infallible> = Result<T, RPCError<MemberId, BasicNode, RaftError<MemberId, E>>>;
type Appended = Answered<AppendEntriesResponse<MemberId>>;

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// For that member, and not for a later one of the same name.
    Raft(MemberId, Message),
    Lead(Errand),
    Applied,
    Settings,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<MemberId>),
    /// openraft's own request would put each byte of the snapshot in a list.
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
    call: &Call,
) -> Result<T, CallError> {
    let answer = mesh.call(peer, Service::Decisions, codec::encode(call).into()).await?;
    codec::decode(&answer).map_err(|error| CallError::Failed(error.to_string()))
}

impl Decisions {
    /// Answers a call to [`Service::Decisions`].
    pub(crate) async fn answer(&self, call: &[u8]) -> Result<Vec<u8>, String> {
        Ok(match codec::decode(call).map_err(|error| error.to_string())? {
            Call::Raft(member, _) if member != self.member => {
                return Err("that member is gone".into());
            }
            Call::Raft(..) if !has_room(&self.dir, 0) => return Err("its disk is full".into()),
            Call::Raft(_, Message::Append(request)) => {
                codec::encode(&self.raft.append_entries(request).await)
            }
            Call::Raft(_, Message::Vote(request)) => codec::encode(&self.raft.vote(request).await),
            Call::Raft(_, Message::Snapshot { vote, meta, offset, data, done }) => {
                let request =
                    InstallSnapshotRequest { vote, meta, offset, data: data.into(), done };
                codec::encode(&self.raft.install_snapshot(request).await)
            }
            Call::Lead(errand) => codec::encode(&self.lead(errand).await),
            Call::Applied => codec::encode(&self.applied()),
            Call::Settings => codec::encode(&self.mesh.settings()),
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

/// Where a batch of entries begins, and under which leader.
type Start = (Vote<MemberId>, Option<LogId<MemberId>>);

pub(super) struct Peer {
    target: Target,
    /// A batch that is on its way, with its last entry.
    sending: Option<(Start, Option<LogId<MemberId>>, JoinSet<Appended>)>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, member: MemberId, node: &BasicNode) -> Peer {
        Peer {
            target: Target { mesh: self.0.clone(), member, name: node.addr.clone() },
            sending: None,
        }
    }
}

impl Target {
    async fn send<T, E>(self, message: Message) -> Answered<T, E>
    where
        T: DeserializeOwned,
        E: std::error::Error + DeserializeOwned,
    {
        let name = self.name.parse().map_err(|error| Unreachable::new(&error))?;
        let answer =
            call::<Result<T, _>>(&self.mesh, &name, &Call::Raft(self.member, message)).await;
        let answer = answer.map_err(|error| Unreachable::new(&error))?;
        answer.map_err(|error| match error {
            RaftError::Fatal(fatal) => Unreachable::new(&fatal).into(),
            refused => RemoteError::new(self.member, refused).into(),
        })
    }

    /// Sends heartbeats until the member answers one. A member that is dead, has been replaced or
    /// has a full disk answers none.
    async fn wait_until_it_answers(&self, vote: Vote<MemberId>) {
        loop {
            let heartbeat = AppendEntriesRequest {
                vote,
                prev_log_id: None,
                entries: Vec::new(),
                leader_commit: None,
            };
            let answer: Appended = self.clone().send(Message::Append(heartbeat)).await;
            if answer.is_ok() {
                return;
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }
}

impl RaftNetwork<Types> for Peer {
    /// openraft gives up on this call after one heartbeat and tries again, so a large batch, or a
    /// slow disk, would never get through. The batch goes on, and the retry waits for it.
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Appended {
        let Some(last) = request.entries.last().map(|entry| entry.log_id) else {
            return self.target.clone().send(Message::Append(request)).await;
        };
        let start = (request.vote, request.prev_log_id);
        self.sending.take_if(|(earlier, end, _)| *earlier != start || *end > Some(last));
        let (_, end, task) = self.sending.get_or_insert_with(|| {
            let send = self.target.clone().send(Message::Append(request));
            (start, Some(last), JoinSet::from_iter([send]))
        });
        let (answer, end) = (task.join_next().await.and_then(Result::ok), *end);
        self.sending = None;
        match answer.ok_or_else(|| Unreachable::new(&std::io::Error::other("stopping")))?? {
            AppendEntriesResponse::Success if end < Some(last) => {
                Ok(AppendEntriesResponse::PartialSuccess(end))
            }
            answer => Ok(answer),
        }
    }

    /// After each failure, openraft loads the snapshot file again, on the task that applies
    /// decisions. So an unreachable member's failure is reported only once that member is back.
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
    ) -> Answered<InstallSnapshotResponse<MemberId>, InstallSnapshotError> {
        self.target
            .clone()
            .send(Message::Snapshot { vote, meta, offset, data: data.into(), done })
            .await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<MemberId>,
        _: RPCOption,
    ) -> Answered<VoteResponse<MemberId>> {
        self.target.clone().send(Message::Vote(request)).await
    }

    /// A call to a peer that is out of reach costs nothing, since it is never sent.
    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_EVERY))
    }
}
