//! What a node is sent to run an attempt, and the progress that it reports back.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::pattern::PatternVars;
use super::resources::{Resources, Signal};
use super::time_sharing::TimeShareSlot;
use super::{NodeShare, Outcome, Program};
use crate::ids::address::Address;
use crate::ids::token::RevokedTokens;
use crate::ids::{AttemptId, Revision, User};

/// Everything that a node needs to run its share of one attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub user: User,
    pub name: String,
    pub resources: Arc<Resources>,
    pub program: Arc<Program>,
    pub layout: Layout,
    /// Whether an earlier attempt has run. If so, this attempt appends to the job's log.
    pub has_run: bool,
    /// The index of this node's share in `layout.shares`.
    pub share: usize,
    /// Indexes into the node's own list of the CPUs that it offers.
    pub cpu_slots: Vec<Range<u32>>,
    /// Indexes into the node's list of GPUs.
    pub gpu_slots: Vec<u32>,
    #[serde(rename = "rota")]
    pub time_share: Option<TimeShareSlot>,
}

impl Launch {
    pub fn attempt(&self) -> AttemptId {
        self.layout.attempt
    }

    /// The variables for the file name patterns of the job's script.
    pub fn pattern_vars(&self) -> PatternVars<'_> {
        PatternVars {
            slurm: self.resources.slurm.as_deref(),
            name: &self.name,
            user: &self.user.name,
            node: Some((&self.own_share().node, self.share)),
            ..PatternVars::for_job(self.attempt().job)
        }
    }

    pub fn own_share(&self) -> &NodeShare {
        &self.layout.shares[self.share]
    }
}

/// Where an attempt runs. A step needs nothing else to launch its tasks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub attempt: AttemptId,
    pub cpus_per_task: u32,
    pub shares: Vec<NodeShare>,
    /// The address of each share's step daemon, filled in once all are ready.
    pub addresses: Vec<Address>,
    /// A credential that only this attempt's step daemons accept. An attempt without one has no
    /// step daemons.
    pub credential: Option<Bytes>,
}

/// The settings that can change while an attempt runs. The whole state is sent each time, so
/// resending it is safe.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DesiredState {
    /// The revision of the command that last changed this state.
    pub revision: Revision,
    /// The step daemons' addresses. An attempt that has step daemons begins once it receives them.
    pub addresses: Vec<Address>,
    pub is_suspended: bool,
    /// The most recent signals, each with its command's revision so that none is delivered twice.
    pub signals: Vec<(Revision, Signal)>,
    /// Whether the attempt is suspended because the owner of one of its nodes needs that machine.
    #[serde(rename = "is_recalled")]
    pub is_suspended_for_owner: bool,
    /// The time limit, if it has changed since the attempt began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<TimeLimit>,
    /// The revoked tokens of the job's user, which the attempt's step daemons must refuse. A
    /// collector copies them from the settings as it sends the order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_tokens: Option<Box<RevokedTokens>>,
}

/// A time limit that replaces the one in an attempt's launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeLimit {
    /// `None` lifts the limit.
    pub seconds: Option<u64>,
}

/// How far a node has got with an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "an attempt has only one of these at a time")]
pub enum Progress {
    Launched,
    /// The prolog has run, and the step daemon is listening on this TCP port.
    Ready(u16),
    Ended(Outcome),
}

impl Progress {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }
}

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
