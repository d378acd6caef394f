//! The identities of jobs, machines and users.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum BadId {
    #[error(
        "{0:?} is not a job id; ids are numbers such as 12, 12_3 for an array's task, or r12 for a reservation"
    )]
    Job(String),
    #[error("{0:?} is not a reservation's id, such as r12")]
    Reservation(String),
    #[error("{0:?} is not a machine's name; names are 1 to 63 letters, digits and hyphens")]
    Name(String),
    #[error("{0:?} is not an address; write a host, host:7070, 10.0.0.1:7070 or [fd00::1]:7070")]
    Address(String),
    #[error("{0:?} is not a list of up to 100,000 hosts, such as node[01-64],login")]
    Hosts(String),
}

/// `12`, or `12_3` for a task of array 12. A string on the wire and in JSON.
///
/// A reservation has samples and a profile as a job does, so it has one of these too: `r12`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct JobId(u64);

impl JobId {
    pub const MAX_INDEX: u32 = 999_999;
    pub const LAST: Self = Self(u64::MAX);
    /// The low bits hold the index plus one, so an array's tasks sort just after it.
    const INDEX_BITS: u32 = 20;
    /// No queue gets this far, so numbers from here on can stand for tasks.
    const PLAIN_TASKS: u64 = 1_000_000_000_000;

    /// Reservations are numbered from here, so they sort after every job.
    const RESERVATIONS: u64 = 1 << 43;

    pub const fn new(number: u64) -> Self {
        Self(number << Self::INDEX_BITS)
    }

    pub const fn reservation(number: u64) -> Self {
        Self::new(Self::RESERVATIONS + number)
    }

    pub fn is_reservation(self) -> bool {
        self.number() >= Self::RESERVATIONS
    }

    /// Where only a reservation can be meant, its `r` may be left out.
    pub fn parse_reservation(text: &str) -> Result<Self, BadId> {
        let number = text.trim().strip_prefix(['r', 'R']).unwrap_or(text.trim());
        let number = number.parse().ok().filter(|&number| number < Self::PLAIN_TASKS);
        number.map(Self::reservation).ok_or_else(|| BadId::Reservation(text.to_owned()))
    }

    /// `job` or `reservation`.
    pub fn noun(self) -> &'static str {
        if self.is_reservation() { "reservation" } else { "job" }
    }

    pub fn number(self) -> u64 {
        self.0 >> Self::INDEX_BITS
    }

    pub fn index(self) -> Option<u32> {
        ((self.0 % (1 << Self::INDEX_BITS)) as u32).checked_sub(1)
    }

    pub fn task(self, index: u32) -> Self {
        Self(self.submission().0 + u64::from(index.min(Self::MAX_INDEX)) + 1)
    }

    /// The array that it is a task of, or else itself.
    pub fn submission(self) -> Self {
        Self::new(self.number())
    }

    /// For programs that need a job's id to be a number. It can be read back.
    pub fn plain_number(self) -> u64 {
        let task = |index| Self::PLAIN_TASKS + self.number() * 1_000_000 + u64::from(index);
        self.index().map_or(self.number(), task)
    }

    /// A number that sorts as the id does.
    pub fn key(self) -> u64 {
        self.0
    }

    pub fn from_key(key: u64) -> Self {
        Self(key)
    }
}

impl FromStr for JobId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let read = || {
            if text.trim().starts_with(['r', 'R']) {
                return Self::parse_reservation(text).ok();
            }
            let mut parts = text.trim().splitn(2, '_');
            let number: u64 = parts.next()?.parse().ok()?;
            let index = match (number.checked_sub(Self::PLAIN_TASKS), parts.next()) {
                (None, None) => return Some(Self::new(number)),
                (None, Some(index)) => index,
                (Some(task), None) if task / 1_000_000 < Self::PLAIN_TASKS => {
                    return Some(Self::new(task / 1_000_000).task((task % 1_000_000) as u32));
                }
                (Some(_), _) => return None,
            };
            Some(Self::new(number).task(index.parse().ok().filter(|&n| n <= Self::MAX_INDEX)?))
        };
        read().ok_or_else(|| BadId::Job(text.to_owned()))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index() {
            Some(index) => write!(f, "{}_{index}", self.number()),
            None if self.is_reservation() => write!(f, "r{}", self.number() - Self::RESERVATIONS),
            None => self.number().fmt(f),
        }
    }
}

/// The name of a node, a collector or a cluster: one DNS label, so that a certificate can hold it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Serialize for Name {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

/// As people count: `n9` comes before `n10`.
impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        fn key(Name(name): &Name) -> (&[u8], usize, &[u8]) {
            let stem = name.bytes().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |at| at + 1);
            let (stem, number) = name.as_bytes().split_at(stem);
            (stem, number.len(), number)
        }
        // Names of one length that differ only in their numbers, as most do, sort as their bytes.
        let (a, b) = (self.0.as_bytes(), other.0.as_bytes());
        let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
        if a.len() == b.len() && a[same..].iter().chain(&b[same..]).all(u8::is_ascii_digit) {
            return a.get(same).cmp(&b.get(same));
        }
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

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
        if valid { Ok(Self(name.into())) } else { Err(BadId::Name(text.to_owned())) }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! written_as_text {
    ($($id:ty),*) => {$(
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
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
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

impl User {
    /// The uid of someone who is known only by name.
    pub const UNKNOWN_UID: u32 = u32::MAX;
    /// The uid on an imported job whose user had no account when it was imported.
    pub const NO_ACCOUNT_UID: u32 = u32::MAX - 1;

    /// One whose uid is not known, and who can therefore run nothing.
    pub fn named(name: String) -> Self {
        Self { name, uid: Self::UNKNOWN_UID }
    }

    /// Whether something recorded for `owner` belongs to this user. A name can be given to a new
    /// person, so the uid must match too.
    pub fn owns(&self, owner: &User) -> bool {
        self.name == owner.name && Self::uid_matches(self.uid, owner.uid)
    }

    /// For two uids under one name. A record that has no uid can only go by the name.
    pub fn uid_matches(uid: u32, owner_uid: u32) -> bool {
        match owner_uid {
            Self::UNKNOWN_UID => true,
            Self::NO_ACCOUNT_UID => uid == Self::UNKNOWN_UID,
            _ => uid == owner_uid,
        }
    }
}
