//! What agents and collectors say to each other.
//!
//! An agent keeps one connection, to one collector. It begins each stream with an [`Opening`],
//! which says what follows. A stream that the collector begins has one inquiry and its answer.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::alert::{Bulletin, Intervention, Reactions};
use crate::dossier::Dossier;
use crate::launch::{Launch, Progress, Steering};
use crate::node::{Digest, Inventory};
use crate::request::Request;
use crate::sample::{ChunkId, Frame};
use crate::settings::Roster;
use crate::tenancy::Tenancy;
use crate::{AttemptId, Name, User};

/// The largest message that is not an answer: room for the largest job.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Opening {
    /// A [`Standing`] comes back, and another whenever it changes.
    Standing,
    /// [`Upload`]s follow, and [`Receipt`]s come back.
    Samples,
    /// [`Report`]s follow, and [`Order`]s come back.
    Control(Box<Hello>),
    /// One answer comes back.
    Request(Box<Relayed>),
    /// A fresh certificate for this key comes back.
    Renew {
        public_key: Bytes,
    },
    /// Both come from the reactions that the agent runs. An empty answer comes back.
    Alerts(Bulletin),
    Intervene(Intervention),
    /// The answer to [`Request::Clock`] comes back, from the collector whose clock all go by.
    Clock,
}

/// What an agent needs to know to choose a collector.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub roster: Roster,
    pub certificate_lifetime_seconds: u64,
    pub stores_samples: bool,
    pub has_quorum: bool,
    /// Those that agents run.
    #[serde(default)]
    pub reactions: Reactions,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Upload {
    pub frame: Frame,
    /// Only with the newest frame, never with a backlog.
    pub digest: Option<Digest>,
}

/// Both acknowledgements in one message, since each message wakes the agent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receipt {
    /// So many of the stream's frames are on this collector's disk. If this stops rising, the
    /// agent moves to another.
    pub received: u64,
    pub safe: Vec<Safe>,
}

/// So many frames of the chunk are on two collectors' disks, and the spool may let them go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
pub struct Report {
    pub attempt: AttemptId,
    pub progress: Progress,
    /// With an end.
    pub dossier: Option<Box<Dossier>>,
}

/// Each is safe to repeat.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Launch(Box<Launch>),
    Steer(AttemptId, Steering),
    Stop(AttemptId),
    /// Slurm runs this, and here is whose it is.
    Follow(Box<Launch>),
    /// A reservation has begun, or has changed.
    Watch(Box<Tenancy>),
    /// One of those two has ended, so what it used is to be reported. With the next attempt's start.
    Settle(AttemptId, Option<Timestamp>),
    /// The attempt's end is committed, so it will never be launched again.
    Forget(AttemptId),
}

/// What the command line puts to a daemon's socket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Asked {
    pub request: Request,
    /// The one that must answer, if any.
    pub collector: Option<Name>,
    /// An API token, which counts in place of the machine's word on who is asking.
    pub token: Option<String>,
}

/// A request from a local user, for whom the machine vouches.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Relayed {
    pub user: User,
    pub asked: Asked,
}
