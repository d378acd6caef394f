//! What agents and collectors say to each other.
//!
//! On a history link, each stream carries [`Upload`]s one way and [`Safe`]s the other. On a control
//! link, the first stream carries a [`Hello`] and then [`Ended`]s one way and [`Order`]s the other;
//! every later stream carries one [`Relayed`] request and its answer.

use serde::{Deserialize, Serialize};

use crate::job::{Launch, Outcome};
use crate::node::{Digest, Inventory};
use crate::request::Request;
use crate::sample::{ChunkId, Frame};
use crate::{AttemptId, User};

/// The largest message that is not an answer: room for the largest job.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Upload {
    pub frame: Frame,
    /// Only with the newest frame, never with a backlog.
    pub digest: Option<Digest>,
}

/// So many frames of the chunk are on a collector's disk, and the spool may let them go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Safe {
    pub chunk: ChunkId,
    pub frames: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub inventory: Inventory,
    /// The attempts that the agent remembers, running or ended.
    pub held: Vec<AttemptId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ended {
    pub attempt: AttemptId,
    pub outcome: Outcome,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The sender's Raft term. An agent refuses one below the highest that it has seen.
    pub term: u64,
    pub action: Action,
}

/// Each is safe to repeat.
#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Launch(Box<Launch>),
    Stop(AttemptId),
    /// The attempt's end is committed, so it will never be launched again.
    Forget(AttemptId),
}

/// A request from a local user, for whom the agent vouches.
#[derive(Debug, Serialize, Deserialize)]
pub struct Relayed {
    pub user: User,
    pub request: Request,
}
