//! The network of a group that has one member, and so nobody to call.

use std::io;

use openraft::error::{InstallSnapshotError, RPCError, RaftError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetwork, RaftNetworkFactory};

use super::{MemberId, Types};

type Call<T, E = openraft::error::Infallible> =
    Result<T, RPCError<MemberId, EmptyNode, RaftError<MemberId, E>>>;

pub(super) struct NoPeers;

fn nobody() -> Unreachable {
    Unreachable::new(&io::Error::other("this group has one member"))
}

impl RaftNetworkFactory<Types> for NoPeers {
    type Network = Self;

    async fn new_client(&mut self, _: MemberId, _: &EmptyNode) -> Self {
        Self
    }
}

impl RaftNetwork<Types> for NoPeers {
    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Call<AppendEntriesResponse<MemberId>> {
        Err(nobody().into())
    }

    async fn install_snapshot(
        &mut self,
        _: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Call<InstallSnapshotResponse<MemberId>, InstallSnapshotError> {
        Err(nobody().into())
    }

    async fn vote(
        &mut self,
        _: VoteRequest<MemberId>,
        _: RPCOption,
    ) -> Call<VoteResponse<MemberId>> {
        Err(nobody().into())
    }
}
