//! The identities of jobs, machines and users.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum BadId {
    #[error("{0:?} is not a job id; ids are numbers such as 12")]
    Job(String),
    #[error("{0:?} is not a machine's name; names are 1 to 63 letters, digits and hyphens")]
    Name(String),
    #[error("{0:?} is not an address; write a host, host:7070, 10.0.0.1:7070 or [fd00::1]:7070")]
    Address(String),
    #[error("{0:?} is not a list of up to 100,000 hosts, such as node[01-64],login")]
    Hosts(String),
}

/// A string on the wire and in JSON, which leaves room for the tasks of an array.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct JobId(pub u64);

impl FromStr for JobId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        text.trim().parse().map(Self).map_err(|_| BadId::Job(text.to_owned()))
    }
}

/// The name of a node, a collector or a cluster: one DNS label, so that a certificate can hold it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let name = text.trim().to_ascii_lowercase();
        let valid = (1..=63).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && name.trim_matches('-') == name;
        if valid { Ok(Self(name)) } else { Err(BadId::Name(text.to_owned())) }
    }
}

macro_rules! written_as_text {
    ($($id:ty),*) => {$(
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl From<$id> for String {
            fn from(id: $id) -> String {
                id.to_string()
            }
        }

        impl TryFrom<String> for $id {
            type Error = BadId;

            fn try_from(text: String) -> Result<Self, BadId> {
                text.parse()
            }
        }
    )*};
}
written_as_text!(JobId, Name);

/// One run of a job. It starts at most once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    pub number: u32,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.number)
    }
}

impl FromStr for AttemptId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let bad = || BadId::Job(text.to_owned());
        let (job, number) = text.split_once('.').ok_or_else(bad)?;
        Ok(Self { job: job.parse()?, number: number.parse().map_err(|_| bad())? })
    }
}

/// Where a decision stands. A recovery starts a new epoch, which outranks every older index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    pub epoch: u64,
    pub index: u64,
}

/// Tells apart incarnations, requests and disks. Unique, but not secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RandomId(pub u64);

impl RandomId {
    pub fn generate() -> Self {
        // The standard hasher is keyed by the kernel's generator. Seeding from the clock would
        // repeat on nodes that boot one image at one time.
        use std::hash::{BuildHasher, RandomState};
        Self(RandomState::new().hash_one(()))
    }
}

impl fmt::Display for RandomId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A user, as the node that took the request knows them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
}
