//! The messages between a node's PMIx server and the step launcher. A `call` is the server's number
//! for a request that waits for a [`PmixReply::Done`].

use std::fs::File;
use std::io::{self, Read};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What a node needs to offer PMIx to its ranks. The step's layout grows with its nodes, and so is
/// sent only to a server that has started.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::step) struct PmixOffer {
    pub(in crate::step) namespace: String,
    pub(in crate::step) node: String,
}

impl PmixOffer {
    /// Makes a name for a step's ranks. The name is also their password, because libpmix listens on
    /// TCP and trusts whatever user id a caller claims.
    pub(in crate::step) fn new_namespace() -> io::Result<String> {
        let mut secret = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut secret)?;
        Ok(format!("anthill-{:032x}", u128::from_ne_bytes(secret)))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::step) enum PmixRequest {
    /// Asks for [`PmixReply::Layout`].
    Started,
    Failed(String),
    Connected {
        rank: u32,
    },
    /// The rank waits for the answer, so that the launcher hears of this before the rank's exit.
    Finalized {
        call: usize,
        rank: u32,
    },
    Abort {
        rank: u32,
        exit_code: i32,
    },
    /// Brings one node's data to a fence. No `ranks` means every rank.
    Fence {
        call: usize,
        ranks: Vec<u32>,
        data: Bytes,
    },
    /// Asks for the data of a rank on another node, which PMIx calls a direct modex.
    Fetch {
        call: usize,
        rank: u32,
    },
    /// Answers [`PmixReply::Export`].
    Exported {
        token: usize,
        data: Option<Bytes>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::step) enum PmixReply {
    /// Each node's name and number of ranks, and the index of the server's own node.
    Layout {
        nodes: Vec<(String, u32)>,
        node: usize,
    },
    /// A piece of the data for the next `Done`. All of a fence's data may not fit in one message.
    Data(Bytes),
    Done {
        call: usize,
        is_found: bool,
    },
    Export {
        token: usize,
        rank: u32,
    },
}

/// A message from a server to its gateway.
#[derive(Serialize, Deserialize)]
pub(super) enum FromServer {
    /// libpmix now accepts ranks at this address.
    Ready(std::net::SocketAddr),
    Request(PmixRequest),
}
