//! Identifiers of jobs, attempts, machines and users.

pub(crate) mod address;
pub mod hosts;
pub(crate) mod identity;
pub(crate) mod schema;
pub(crate) mod token;

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum ParseIdError {
    #[error(
        "{0:?} is not a job id; ids are numbers such as 12, 12_3 for an array's task, or r12 for a reservation"
    )]
    Job(String),
    #[error("{0:?} is not a step's id; write the job's id and the step's number, such as 12.3")]
    Step(String),
    #[error("{0:?} is not a reservation's id, such as r12")]
    Reservation(String),
    #[error("{0:?} is not a machine's name; names are 1 to 63 letters, digits and hyphens")]
    Name(String),
    #[error("{0:?} is not an address; write a host, host:7070, 10.0.0.1:7070 or [fd00::1]:7070")]
    Address(String),
    #[error("{0:?} is not a list of up to 100,000 hosts, such as node[01-64],login")]
    Hosts(String),
}

/// A job id: `12`, or `12_3` for a task of array 12. It is a string on the wire and in JSON.
///
/// A reservation has samples and a profile like a job, so it has a `JobId` too: `r12`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct JobId(u64);

impl JobId {
    pub const MAX_INDEX: u32 = 999_999;
    pub const LAST: Self = Self(u64::MAX);
    /// The number of low bits that hold a task's array index. They store the index plus one, so an
    /// array's tasks sort just after the array itself.
    const INDEX_BITS: u32 = 20;
    /// The first of the numbers that [`JobId::to_numeric`] gives to array tasks. No queue's own job
    /// numbers ever get this high.
    const NUMERIC_TASK_BASE: u64 = 1_000_000_000_000;

    /// Reservations are numbered from here, so they sort after every job.
    const RESERVATION_BASE: u64 = 1 << 43;

    pub const fn new(number: u64) -> Self {
        Self(number << Self::INDEX_BITS)
    }

    pub const fn reservation(number: u64) -> Self {
        Self::new(Self::RESERVATION_BASE + number)
    }

    pub fn is_reservation(self) -> bool {
        self.number() >= Self::RESERVATION_BASE
    }

    /// Parses a reservation's id, in which the leading `r` is optional.
    pub fn parse_reservation(text: &str) -> Result<Self, ParseIdError> {
        let number = text.trim().strip_prefix(['r', 'R']).unwrap_or(text.trim());
        let number = number.parse().ok().filter(|&number| number < Self::NUMERIC_TASK_BASE);
        number.map(Self::reservation).ok_or_else(|| ParseIdError::Reservation(text.to_owned()))
    }

    /// Returns `job` or `reservation`, for use in messages.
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

    /// The id of the array that this task belongs to. Any other id is returned unchanged.
    pub fn submission(self) -> Self {
        Self::new(self.number())
    }

    /// Encodes the id as a single number, for programs that require a numeric job id. The number
    /// parses back to the same id.
    pub fn to_numeric(self) -> u64 {
        let task = |index| Self::NUMERIC_TASK_BASE + self.number() * 1_000_000 + u64::from(index);
        self.index().map_or(self.number(), task)
    }

    /// A number with the same sort order as the id.
    pub fn key(self) -> u64 {
        self.0
    }

    pub fn from_key(key: u64) -> Self {
        Self(key)
    }
}

impl FromStr for JobId {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let read = || {
            if text.trim().starts_with(['r', 'R']) {
                return Self::parse_reservation(text).ok();
            }
            let mut parts = text.trim().splitn(2, '_');
            let number: u64 = parts.next()?.parse().ok()?;
            let index = match (number.checked_sub(Self::NUMERIC_TASK_BASE), parts.next()) {
                (None, None) => return Some(Self::new(number)),
                (None, Some(index)) => index,
                (Some(task), None) if task / 1_000_000 < Self::NUMERIC_TASK_BASE => {
                    return Some(Self::new(task / 1_000_000).task((task % 1_000_000) as u32));
                }
                (Some(_), _) => return None,
            };
            Some(Self::new(number).task(index.parse().ok().filter(|&n| n <= Self::MAX_INDEX)?))
        };
        read().ok_or_else(|| ParseIdError::Job(text.to_owned()))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index() {
            Some(index) => write!(f, "{}_{index}", self.number()),
            None if self.is_reservation() => {
                write!(f, "r{}", self.number() - Self::RESERVATION_BASE)
            }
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

/// Natural order: `n9` comes before `n10`.
impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        fn key(Name(name): &Name) -> (&[u8], usize, &[u8]) {
            let stem = name.bytes().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |at| at + 1);
            let (stem, number) = name.as_bytes().split_at(stem);
            (stem, number.len(), number)
        }
        // Fast path: most names have equal lengths and differ only in their trailing digits, so
        // they compare bytewise.
        let a = self.0.as_bytes();
        let b = other.0.as_bytes();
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
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let name = text.trim().to_ascii_lowercase();
        let valid = (1..=63).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && name.trim_matches('-') == name;
        if valid { Ok(Self(name.into())) } else { Err(ParseIdError::Name(text.to_owned())) }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Implements the conversions that `#[serde(into = "String", try_from = "String")]` calls, through a
/// type's `Display` and `FromStr`.
macro_rules! written_as_text {
    ($($id:ty),*) => {$(
        impl From<$id> for String {
            fn from(id: $id) -> String {
                id.to_string()
            }
        }

        impl TryFrom<String> for $id {
            type Error = <Self as std::str::FromStr>::Err;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
    )*};
}
pub(crate) use written_as_text;

written_as_text!(JobId, Name);

/// Identifies one run of a job. An attempt starts at most once.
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
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let bad = || ParseIdError::Job(text.to_owned());
        let (job, number) = text.split_once('.').ok_or_else(bad)?;
        Ok(Self { job: job.parse()?, number: number.parse().map_err(|_| bad())? })
    }
}

/// A position in the consensus log. A disaster recovery starts a new epoch, which sorts after every
/// index of older epochs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    pub epoch: u64,
    pub index: u64,
}

/// A random id for incarnations, requests and disks. It is unique, but not secret.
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

/// A user, as identified by the node that accepted the request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
}

impl User {
    /// The uid of a user who is known only by name.
    pub const UNKNOWN_UID: u32 = u32::MAX;
    /// The uid on an imported job whose user had no account when it was imported.
    pub const NO_ACCOUNT_UID: u32 = u32::MAX - 1;

    /// A user whose uid is unknown, and who therefore cannot run jobs.
    pub fn named(name: String) -> Self {
        Self { name, uid: Self::UNKNOWN_UID }
    }

    /// Whether something recorded for `owner` belongs to this user. A name can be reassigned to a
    /// new user, so the uid must match too.
    pub fn owns(&self, owner: &User) -> bool {
        self.name == owner.name && Self::uid_matches(self.uid, owner.uid)
    }

    /// Compares the uids of two users with the same name. A record without a uid matches by name
    /// alone.
    pub fn uid_matches(uid: u32, owner_uid: u32) -> bool {
        match owner_uid {
            Self::UNKNOWN_UID => true,
            Self::NO_ACCOUNT_UID => uid == Self::UNKNOWN_UID,
            _ => uid == owner_uid,
        }
    }
}
