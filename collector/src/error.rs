//! The error of every operation on history.

use anthill_protocol::encoding::disk::FileError;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::mesh::CallError;

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the catalog failed: {0}")]
    Catalog(#[from] sled::Error),
    #[error("the catalog is damaged, and will be rebuilt if its directory is deleted: {0}")]
    CatalogValue(#[from] anthill_protocol::encoding::codec::DecodeError),
    #[error("{0}")]
    Full(String),
    #[error("the files of samples kept changing while they were read; try again")]
    Changing,
    #[error("the query's time ran out")]
    OutOfTime,
    #[error("one node has too many samples of those series; select fewer, or a shorter range")]
    TooManySamples,
    #[error(transparent)]
    Peer(#[from] CallError),
}

impl From<HistoryError> for ApiError {
    fn from(error: HistoryError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub(crate) type Result<T, E = HistoryError> = std::result::Result<T, E>;
