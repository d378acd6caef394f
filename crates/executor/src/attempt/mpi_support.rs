//! The choice of how a step's ranks may find each other.

use std::str::FromStr;

use anthill_protocol::job::attempt_profile::MpiFamily;
use serde::{Deserialize, Serialize};

/// The start-up protocols that a step offers to its ranks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MpiSupport {
    None,
    /// Only PMI-1, which is all that a launcher of release 0.1 offers.
    #[default]
    Pmi,
    /// PMIx as well as PMI-1.
    Pmix,
}

#[derive(Debug, thiserror::Error)]
#[error("the kinds of MPI support are none, pmi2 and pmix")]
pub struct UnknownMpiSupport;

impl MpiSupport {
    pub fn serves(self, family: MpiFamily) -> bool {
        match family {
            MpiFamily::Mpich => self != Self::None,
            MpiFamily::OpenMpi => self == Self::Pmix,
        }
    }
}

impl FromStr for MpiSupport {
    type Err = UnknownMpiSupport;

    /// Takes the names of Slurm's plugins, of which `pmix` may carry a version, as in `pmix_v5`.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "none" => Ok(Self::None),
            "pmi" | "pmi1" | "pmi2" => Ok(Self::Pmi),
            "pmix" => Ok(Self::Pmix),
            _ => match name.strip_prefix("pmix_v").map(str::parse::<u8>) {
                Some(Ok(_)) => Ok(Self::Pmix),
                _ => Err(UnknownMpiSupport),
            },
        }
    }
}
