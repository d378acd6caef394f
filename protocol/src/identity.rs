//! Who a certificate says that its holder is.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Name, Revision};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Collector,
    /// A managed node, which may vouch for its users.
    Node,
    /// A node whose owner may be root, and whose word on a user counts for nothing.
    Workstation,
    /// The holder of an invitation, who can only ask to be enrolled.
    Guest,
    /// One attempt of a job, whose steps can reach its own porters and nothing else.
    Job,
}

impl Role {
    pub fn is_a_machines(self) -> bool {
        !matches!(self, Self::Guest | Self::Job)
    }

    pub fn from_label(label: &str) -> Option<Self> {
        let all = [Self::Collector, Self::Node, Self::Workstation, Self::Guest, Self::Job];
        all.into_iter().find(|role| role.to_string().eq_ignore_ascii_case(label))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Collector => "collector",
            Self::Node => "node",
            Self::Workstation => "workstation",
            Self::Guest => "guest",
            Self::Job => "job",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub cluster: Name,
    pub role: Role,
    pub machine: Name,
    /// The decision that enrolled or invited it. It lasts through renewals, so a revocation
    /// covers them all, and enrolling the name again shuts out its former holder.
    pub enrolment: Revision,
}
