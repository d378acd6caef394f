//! What a node is sent about an active reservation, and what it reports about the users that it
//! finds there.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::rules::Enforcement;
use crate::ids::JobId;
use crate::job::launch::Launch;

/// The most [`Presence`]s that a node reports in one digest.
pub const MAX_PRESENCES: usize = 16;
/// For this long after a reservation ends, a holder who is still active counts as overstaying.
pub const OVERSTAY_SECONDS: i64 = 3600;

/// A reservation that has begun, as one of its nodes sees it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ActiveReservation {
    /// Identifies the job record that holds the reservation's profile. The type is the same as for
    /// a job, but no process is launched.
    pub launch: Launch,
    /// The holder, and all users who share the reservation.
    pub users: BTreeSet<String>,
    /// The uid that each of `users` must have. A user with no entry is matched by name alone.
    #[serde(default)]
    pub uids: BTreeMap<String, u32>,
    #[serde(rename = "berth")]
    pub allocation: super::NodeAllocation,
    pub from: Timestamp,
    pub until: Timestamp,
    /// False if another of the reservation's nodes sees the same processes, which are counted there
    /// instead.
    pub is_measured: bool,
    pub enforcement: Enforcement,
    pub warning_seconds: u64,
    pub reminder_seconds: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Violation {
    /// Using resources that another user has reserved.
    Intrusion,
    /// Continuing to run after one's own reservation has ended.
    Overstay,
}

/// A user who has active processes on a node outside any job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub reservation: JobId,
    pub user: String,
    /// How the user is violating a reservation, or `None` if the user is entitled to be there.
    #[serde(rename = "trespass")]
    pub violation: Option<Violation>,
    pub cpu_cores: f32,
    pub memory_bytes: u64,
    /// The strongest sanction that the node has applied to the user.
    #[serde(rename = "measure")]
    pub sanction: Enforcement,
}
