//! What a node is told of a reservation that has begun, and whom it finds there.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::launch::Launch;
use crate::rules::Enforcement;
use crate::{JobId, reservation};

/// In one digest.
pub const MAX_PRESENCES: usize = 16;
/// For so long after its end, a holder who is still at work is overstaying.
pub const OVERSTAY_SECONDS: i64 = 3600;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tenancy {
    /// Of the record that its profile has. Nothing is launched.
    pub launch: Launch,
    /// The holder, and all who share it.
    pub users: BTreeSet<String>,
    /// The uid that each of `users` must have. Those who are missing here go by name alone.
    #[serde(default)]
    pub uids: BTreeMap<String, u32>,
    pub berth: reservation::Berth,
    pub from: Timestamp,
    pub until: Timestamp,
    /// False if another of its nodes has the same processes, which are counted there.
    pub is_measured: bool,
    pub enforcement: Enforcement,
    pub warning_seconds: u64,
    pub reminder_seconds: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trespass {
    /// Using what another has booked.
    Intrusion,
    /// Going on after one's own reservation has ended.
    Overstay,
}

/// Someone who is at work on a node, outside any job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub reservation: JobId,
    pub user: String,
    /// None for one who has every right to be.
    pub trespass: Option<Trespass>,
    pub cpu_cores: f32,
    pub memory_bytes: u64,
    /// The furthest that the node has gone with them.
    pub measure: Enforcement,
}
