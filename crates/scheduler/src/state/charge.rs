//! What an ended attempt was charged, for as long as that may still be corrected.

use std::collections::BTreeMap;

use anthill_protocol::JobId;
use serde::{Deserialize, Serialize};

use super::accounting::AssociationId;
use super::ledger::ClosedCharge;

/// A job, and an attempt's index in `JobRecord::all_attempts`.
pub type EndedAttempt = (JobId, usize);

pub(crate) type UnsettledCharges = BTreeMap<EndedAttempt, Charge>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Charge {
    pub(crate) association: AssociationId,
    pub(crate) cpus: u64,
    /// What a lost attempt cost its account's budget, if that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) budget: Option<ClosedCharge>,
    pub(crate) started_at_ms: i64,
    /// The length that the attempt is currently charged for, without its suspensions.
    pub(crate) charged_ms: i64,
    /// The length that the attempt was first charged for, which no correction exceeds.
    pub(crate) held_ms: i64,
}

/// How long a lost attempt really ran, according to history.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settlement {
    pub attempt: EndedAttempt,
    pub ran_ms: i64,
    /// Whether the attempt's nodes have delivered all their samples, or are no longer awaited.
    pub is_final: bool,
}
