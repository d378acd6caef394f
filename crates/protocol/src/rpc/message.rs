//! The messages between agents and collectors.
//!
//! An agent keeps one connection, to one collector. Each stream that the agent opens starts with a
//! [`StreamHeader`], which says what follows. A stream that the collector opens carries one query
//! and its reply.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::request::Request;
use crate::alert::{AlertReport, Reactions, Remediation};
use crate::config::settings::Roster;
use crate::ids::{AttemptId, Name, User};
use crate::job::attempt_profile::AttemptProfile;
use crate::job::clock_step::ClockStep;
use crate::job::launch::{DesiredState, Launch, Progress};
use crate::job::steps::StepLog;
use crate::node::{Digest, Inventory};
use crate::reservation::active::ActiveReservation;
use crate::telemetry::sample::{ChunkId, Frame};

/// The size limit for any message except an answer. The largest job fits within it.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const MAX_ANSWER_BYTES: usize = 256 << 20;

/// The first message on a stream that an agent opens.
#[derive(Debug, Serialize, Deserialize)]
pub enum StreamHeader {
    /// The collector replies with its [`CollectorHealth`], and again whenever that changes.
    #[serde(rename = "Standing")]
    CollectorHealth,
    /// The agent sends [`Upload`]s, and the collector replies with [`Ack`]s.
    Samples,
    /// The agent sends [`AttemptReport`]s, and the collector sends [`Order`]s.
    Control(Box<Hello>),
    /// A user's request, which gets one answer.
    Request(Box<RelayedRequest>),
    /// The collector replies with a new certificate for this key.
    Renew {
        public_key: Bytes,
    },
    /// The alerts that the agent's own reactions have raised. The reply is empty.
    Alerts(AlertReport),
    Intervene(Remediation),
    /// A running attempt's encoded stack profile so far. The reply is empty, and comes once the
    /// profile is safe.
    Checkpoint {
        attempt: AttemptId,
        profile: Bytes,
    },
    /// A running attempt's steps so far, from its first node. The reply is as for `Checkpoint`.
    StepCheckpoint {
        attempt: AttemptId,
        steps: Box<StepLog>,
    },
    /// The reply is the answer to [`Request::Clock`] from the collector that is the cluster's time
    /// reference.
    Clock,
}

/// What an agent needs to know to choose a collector.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CollectorHealth {
    pub roster: Roster,
    pub certificate_lifetime_seconds: u64,
    pub stores_samples: bool,
    pub has_quorum: bool,
    /// The reactions that run on agents.
    pub reactions: Reactions,
    /// The certificate of the cluster's authority, if that has ever been replaced. An agent that
    /// trusts another one renews its certificate, and from then on trusts only this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<Bytes>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Upload {
    pub frame: Frame,
    /// The node's live state. It is sent only with the newest frame, never with a backlog.
    pub digest: Option<Digest>,
}

/// A collector's acknowledgement of the frames that it has received, and of those that have become
/// safe. One message carries both, because each message wakes the agent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ack {
    /// How many of the stream's frames are on this collector's disk. If this stops rising, the
    /// agent fails over to another collector.
    pub received: u64,
    pub safe: Vec<SafeFrames>,
}

/// How many frames of a chunk are on two collectors' disks, so that the spool may drop them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SafeFrames {
    pub chunk: ChunkId,
    pub frames: u32,
}

/// The first message on an agent's control stream.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub inventory: Inventory,
    /// The attempts that the agent remembers, running or ended.
    pub held: Vec<AttemptId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AttemptReport {
    pub attempt: AttemptId,
    pub progress: Progress,
    /// The attempt's profile, which is sent once the attempt has ended.
    #[serde(rename = "dossier")]
    pub attempt_profile: Option<Box<AttemptProfile>>,
    /// The final encoded stack profile, which is also sent when the attempt has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stack_profile: Option<Bytes>,
    /// All the node's clock steps since the attempt began, if there has been a new one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clock_steps: Vec<ClockStep>,
}

/// A command from a collector to an agent. Every order is idempotent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Launch(Box<Launch>),
    Steer(AttemptId, DesiredState),
    Stop(AttemptId),
    /// Watch this attempt, which Slurm runs. The launch identifies its job and user.
    Follow(Box<Launch>),
    /// Watch a reservation that has begun or changed.
    Watch(Box<ActiveReservation>),
    /// Tells the agent to report the usage of an attempt that it was told to `Follow` or `Watch`,
    /// because the attempt has ended. The time is the start of the job's next attempt, if any.
    Settle(AttemptId, Option<Timestamp>),
    /// The attempt's end is committed, so it will never be launched again.
    Forget(AttemptId),
}

/// A request that the command line sends to a daemon's Unix socket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClientRequest {
    pub request: Request,
    /// The collector that must answer, if the user chose one.
    pub collector: Option<Name>,
    /// An API token. If present, it identifies the user instead of the machine doing so.
    pub token: Option<String>,
}

/// A request from a local user, relayed by the machine that authenticated them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayedRequest {
    pub user: User,
    pub asked: ClientRequest,
}
