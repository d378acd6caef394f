//! What a node is told of an attempt, and what it tells back.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::job::{Outcome, Program, Share};
use crate::pattern::Blanks;
use crate::resources::{Resources, Signal};
use crate::rota::Rota;
use crate::settings::RevokedTokens;
use crate::{Address, AttemptId, Revision, User};

/// All that a node needs to run its share of one attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub user: User,
    pub name: String,
    pub resources: Arc<Resources>,
    pub program: Arc<Program>,
    pub layout: Layout,
    /// Whether an earlier attempt has run, so that the log is to be added to.
    pub has_run: bool,
    /// Which of the layout's shares is this node's.
    pub share: usize,
    /// Places in the node's own list of the CPUs that it offers.
    pub cpu_slots: Vec<Range<u32>>,
    /// Places in its list of GPUs.
    pub gpu_slots: Vec<u32>,
    #[serde(default)]
    pub rota: Option<Rota>,
}

impl Launch {
    pub fn attempt(&self) -> AttemptId {
        self.layout.attempt
    }

    /// For the files of its script.
    pub fn blanks(&self) -> Blanks<'_> {
        Blanks {
            slurm: self.resources.slurm.as_deref(),
            name: &self.name,
            user: &self.user.name,
            node: Some((&self.own_share().node, self.share)),
            ..Blanks::of(self.attempt().job)
        }
    }

    pub fn own_share(&self) -> &Share {
        &self.layout.shares[self.share]
    }
}

/// Where an attempt runs, which is all that a step needs to know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub attempt: AttemptId,
    pub cpus_per_task: u32,
    pub shares: Vec<Share>,
    /// Of each share's porter, once all are ready.
    pub addresses: Vec<Address>,
    /// Opens those porters and nothing else. An attempt without one has no porters.
    pub credential: Option<Bytes>,
}

/// What may change while an attempt runs. The whole is sent each time, so it is safe to repeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Steering {
    /// The decision that last changed it.
    pub revision: Revision,
    /// An attempt with porters begins when it has these.
    pub addresses: Vec<Address>,
    pub is_suspended: bool,
    /// The latest few, each with its decision, so that none is delivered twice.
    pub signals: Vec<(Revision, Signal)>,
    /// Whether it is suspended because the owner of one of its nodes needs that.
    #[serde(default)]
    pub is_recalled: bool,
    /// For an attempt with porters. A collector adds this from the settings as it sends the order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_tokens: Option<Box<RevokedTokens>>,
}

/// How far a node has got with an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    Launched,
    /// Its prolog has run, and its porter has this TCP port.
    Ready(u16),
    Ended(Outcome),
}

impl Progress {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }
}
