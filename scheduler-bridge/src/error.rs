//! Why a collector cannot start or has stopped, and what an admin can do about it.

use std::convert::Infallible;

use anthill_collector::HistoryError;
use anthill_consensus::raft::ConsensusError;
use anthill_protocol::Name;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::encoding::disk::FileError;
use anthill_transport::error::LinkError;

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{cause}; {remedy}")]
    Damaged { cause: String, remedy: Remedy },
    #[error(transparent)]
    Consensus(#[from] ConsensusError),
    #[error("{0} has been removed from the cluster, and needs a new invitation to come back")]
    Removed(Name),
    #[error("{0}")]
    Backup(String),
}

/// Lets a loop that never ends run among those that can fail.
impl From<Infallible> for BridgeError {
    fn from(never: Infallible) -> Self {
        match never {}
    }
}

/// What an admin can do about a damaged file that the collector cannot replace by itself.
#[derive(Debug, thiserror::Error)]
pub enum Remedy {
    #[error(
        "if it is damaged, move the directory data/raft away, and the queue is copied from the \
         other collectors; if they have no quorum without this one, see `anthill recover`"
    )]
    CopyQueue,
    #[error(
        "no other collector has the queue, with its partitions, accounts, limits and reservations; \
         `anthill recover --yes --without-queue` keeps what can be read and says what is lost, or \
         use `anthill restore`"
    )]
    SalvageQueue,
    #[error(
        "use another surviving collector, or add --without-queue to continue with what can be \
         read"
    )]
    ChooseSurvivor,
    #[error(
        "if it is damaged, move that file away and join again with `anthill invite --replace`; with \
         no other collector, use `anthill restore`"
    )]
    Rejoin,
}

impl Remedy {
    /// Returns the remedy for a Raft directory that cannot be opened.
    pub(crate) fn for_queue(settings: &Settings) -> Self {
        if settings.collectors.len() > 1 { Self::CopyQueue } else { Self::SalvageQueue }
    }

    pub(crate) fn into_error(self, cause: impl ToString) -> BridgeError {
        BridgeError::Damaged { cause: cause.to_string(), remedy: self }
    }
}
