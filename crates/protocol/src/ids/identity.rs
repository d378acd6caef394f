//! The identity and role that a certificate gives its holder.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, Revision};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Collector,
    /// A managed node, which is trusted to identify its users.
    Node,
    /// A node whose owner may be root, and which is therefore not trusted to identify users.
    Workstation,
    /// The holder of an invitation, who can only ask to be enrolled.
    Guest,
    /// One attempt of a job. Its steps can reach only that attempt's step daemons.
    Job,
}

impl Role {
    pub fn is_machine(self) -> bool {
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
    /// The revision of the command that enrolled or invited the certificate's holder. A renewed
    /// certificate keeps this value, so one revocation covers all renewals. Enrolling the same name
    /// again gives a new value, which locks out the former holder.
    pub enrolment: Revision,
}
