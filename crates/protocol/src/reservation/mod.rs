//! Reservations: requests to make and change them, and how users see them.

pub mod active;

use std::collections::BTreeSet;
use std::fmt;

use jiff::civil::{DateTime, Weekday};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::rules::Enforcement;
use crate::ids::schema::Rfc3339;
use crate::ids::{JobId, Name, User, hosts};
use crate::units::{UnitError, format_count, format_size, parse_zone};
use active::Violation;

pub const MAX_OCCURRENCES: usize = 400;

/// The resources that a reservation asks for, and on which nodes. With no CPUs, memory or GPUs
/// given, it takes whole nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReservationResources {
    /// The number of nodes. The default is all of `on`, or one if that is empty.
    pub nodes: Option<u32>,
    /// The nodes to choose from. Empty means any.
    pub on: BTreeSet<Name>,
    pub features: BTreeSet<String>,
    /// CPUs, memory and GPUs are per node. Memory defaults to an amount proportional to the CPUs.
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpus: Option<u32>,
    /// Whether a reservation of memory or GPUs takes all of each node's CPUs when `cpus` is not
    /// given. Otherwise it takes one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_cpus: bool,
}

impl ReservationResources {
    /// Normalises `all_cpus`, which is cleared if `cpus` is given or whole nodes are reserved. A
    /// request that only says "no GPUs" keeps the default of all CPUs.
    pub fn settle_cpus(&mut self) {
        let only_declines_gpus = (self.memory_bytes, self.gpus) == (None, Some(0));
        self.all_cpus =
            (self.all_cpus || only_declines_gpus) && self.cpus.is_none() && !self.is_whole_nodes();
    }

    pub fn is_whole_nodes(&self) -> bool {
        (self.cpus, self.memory_bytes, self.gpus) == (None, None, None)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReservationRequest {
    pub name: String,
    /// The start and end of each occurrence. All occurrences get the same nodes.
    pub periods: Vec<(Timestamp, Timestamp)>,
    pub extent: ReservationResources,
    /// The users who may use the reservation, besides its holder.
    pub users: BTreeSet<String>,
    /// An account whose members may also use the reservation.
    pub group: Option<String>,
    /// Keeps everyone off the nodes, which default to all nodes. Only admins may ask for this.
    pub is_maintenance: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cadence {
    Daily,
    Weekdays,
    Weekly,
    Fortnightly,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Repeat {
    pub every: Cadence,
    /// The number of occurrences. Either this or `until` is required.
    pub times: Option<u32>,
    /// No occurrence starts after this time.
    #[schemars(with = "Option<Rfc3339>")]
    pub until: Option<Timestamp>,
    /// The time zone in which the reservation repeats, such as `Europe/Berlin`. The default is the
    /// machine's.
    pub zone: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum RepeatError {
    #[error("a repeating reservation needs a number of occurrences or a last day")]
    Endless,
    #[error(transparent)]
    Zone(#[from] UnitError),
    #[error("a reservation may repeat at most {MAX_OCCURRENCES} times")]
    TooMany,
    #[error(
        "a daylight-saving change skips or repeats {}, so choose another time",
        .0.strftime("%F %R")
    )]
    ClockChange(DateTime),
}

impl Repeat {
    /// Expands the first period into all occurrences. Each has the same local start and end time as
    /// the first, even if a clock change alters its length.
    pub fn periods(
        &self,
        first: (Timestamp, Timestamp),
    ) -> Result<Vec<(Timestamp, Timestamp)>, RepeatError> {
        if self.times.is_none() && self.until.is_none() {
            return Err(RepeatError::Endless);
        }
        let zone = parse_zone(self.zone.as_deref())?;
        let from = zone.to_datetime(first.0);
        let until = zone.to_datetime(first.1);
        let step = match self.every {
            Cadence::Daily | Cadence::Weekdays => 1,
            Cadence::Weekly => 7,
            Cadence::Fortnightly => 14,
        };
        let mut periods = Vec::new();
        for days in (0..).step_by(step) {
            let [from, until] = [from, until].map(|at| at.saturating_add(Span::new().days(days)));
            let is_past_end = |end| from > zone.to_datetime(end);
            if self.times == Some(periods.len() as u32) || self.until.is_some_and(is_past_end) {
                break;
            }
            let is_weekend = matches!(from.weekday(), Weekday::Saturday | Weekday::Sunday);
            if self.every == Cadence::Weekdays && is_weekend {
                continue;
            }
            if periods.len() == MAX_OCCURRENCES {
                return Err(RepeatError::TooMany);
            }
            let instant = |at| {
                zone.to_ambiguous_timestamp(at)
                    .unambiguous()
                    .map_err(|_| RepeatError::ClockChange(at))
            };
            periods.push(if days == 0 { first } else { (instant(from)?, instant(until)?) });
        }
        Ok(periods)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReservationUpdate {
    /// Gives the reservation up. With `onward`, its later occurrences are released too.
    Release {
        onward: bool,
    },
    HandOver {
        to: User,
        onward: bool,
    },
    /// Moves the end by this many seconds.
    Stretch(i64),
    /// Moves the reservation. A new start alone keeps its length. If `on` is empty, it keeps its
    /// nodes where possible.
    Move {
        from: Option<Timestamp>,
        until: Option<Timestamp>,
        on: BTreeSet<Name>,
    },
}

/// The resources that a reservation holds on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeAllocation {
    pub node: Name,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub gpus: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReservationState {
    Booked,
    Active,
    Ended,
    Released,
}

impl ReservationState {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Ended | Self::Released)
    }
}

impl fmt::Display for ReservationState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Booked => "booked",
            Self::Active => "active",
            Self::Ended => "ended",
            Self::Released => "released",
        })
    }
}

/// One user's violation of a reservation on one node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ViolationRecord {
    pub kind: Violation,
    pub user: String,
    pub node: Name,
    #[schemars(with = "Rfc3339")]
    pub since: Timestamp,
    /// When the violation was last seen, to within a minute.
    #[schemars(with = "Rfc3339")]
    pub last_seen_at: Timestamp,
    /// This and `memory_bytes` are the peaks that were observed.
    pub cpu_cores: f64,
    pub memory_bytes: u64,
    pub measure: Enforcement,
}

impl fmt::Display for ViolationRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, node, cpu_cores, .. } = self;
        let verb = match self.kind {
            Violation::Intrusion => "intruded",
            Violation::Overstay => "overstayed",
        };
        let measure = match self.measure {
            Enforcement::Tell => "told",
            Enforcement::Confine => "confined",
            Enforcement::Stop => "stopped",
        };
        let memory = format_size(self.memory_bytes);
        write!(
            f,
            "{user} {verb} on {node} with {cpu_cores:.1} CPUs and {memory}, and was {measure}"
        )
    }
}

/// A job or reservation that conflicted with maintenance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Displaced {
    pub id: JobId,
    pub user: String,
    pub outcome: Displacement,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Displacement {
    /// A job is preempted if it is still running when the maintenance begins.
    Preempted,
    /// A reservation now ends when the maintenance begins.
    Shortened,
    /// A reservation now begins when the maintenance ends.
    Postponed,
    Released,
}

impl fmt::Display for Displacement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Preempted => "preempted if it is still running",
            Self::Shortened => "shortened",
            Self::Postponed => "postponed",
            Self::Released => "released",
        })
    }
}

impl fmt::Display for Displaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, user, outcome } = self;
        write!(f, "{} {id} of {user} is {outcome}", id.noun())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservationView {
    pub id: JobId,
    /// For a repeating reservation, the id of its first occurrence.
    pub series: Option<JobId>,
    pub name: String,
    pub holder: String,
    /// The user who booked the reservation and handed it over. It counts as that user's until the
    /// new holder accepts it.
    #[serde(default)]
    pub handed_over_by: Option<String>,
    /// The users who may use it besides the holder, including the members of the account `group`.
    pub users: BTreeSet<String>,
    pub group: Option<String>,
    pub state: ReservationState,
    /// Why the reservation was released, or how maintenance changed it.
    pub reason: Option<String>,
    #[schemars(with = "Rfc3339")]
    pub from: Timestamp,
    #[schemars(with = "Rfc3339")]
    pub until: Timestamp,
    pub whole_nodes: bool,
    pub maintenance: bool,
    pub allocation: Vec<NodeAllocation>,
    /// Whether a job has run in the reservation, or its users have been active on its nodes.
    pub used: bool,
    pub intrusions: Vec<ViolationRecord>,
    /// For maintenance, the jobs and reservations that it displaced. Only admins see this.
    #[serde(default)]
    pub displaced: Vec<Displaced>,
    /// How many times the reservation has been changed.
    pub sequence: u32,
    #[schemars(with = "Rfc3339")]
    pub changed_at: Timestamp,
    /// The URL of the reservation's profile, for users who may see it.
    pub url: Option<String>,
    /// The jobs that releasing the reservation would affect. They are given only when one
    /// reservation is asked for, and only to users who may see its profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jobs: Option<ReservationJobs>,
}

/// The unfinished jobs in a reservation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReservationJobs {
    pub running: BTreeSet<JobId>,
    /// How many jobs have yet to start.
    pub waiting: usize,
}

impl ReservationView {
    pub fn nodes(&self) -> String {
        hosts::fold(self.allocation.iter().map(|allocation| &allocation.node))
    }

    /// Describes the resources held on each node.
    pub fn describe_size(&self) -> String {
        match self.allocation.first().filter(|_| !self.whole_nodes) {
            None => "whole".into(),
            Some(&NodeAllocation { cpus, memory_bytes, gpus, .. }) => {
                let gpus = (gpus > 0).then(|| format_count(gpus, "GPU"));
                let parts = [format_count(cpus, "CPU"), format_size(memory_bytes)];
                parts.into_iter().chain(gpus).collect::<Vec<_>>().join(", ")
            }
        }
    }

    pub fn is_for(&self, user: &str) -> bool {
        self.holder == user || self.users.contains(user)
    }

    /// Describes the holder and the users who share the reservation.
    pub fn describe_users(&self) -> String {
        let others: Vec<&str> = self.users.iter().map(String::as_str).collect();
        match (&self.group, others.len()) {
            (_, 0) => self.holder.clone(),
            (Some(group), _) => format!("{} with {group}", self.holder),
            (None, 1..=3) => format!("{} with {}", self.holder, others.join(", ")),
            (None, count) => format!("{} with {count} others", self.holder),
        }
    }
}

/// Why a period cannot be booked, with start times that would work.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Conflict {
    pub node: Name,
    /// The conflicting reservation or running job.
    pub with: JobId,
    /// The holder, if the conflict is with a reservation.
    pub holder: Option<String>,
    pub maintenance: bool,
    #[schemars(with = "Option<Rfc3339>")]
    pub from: Option<Timestamp>,
    /// When the conflicting reservation or job ends. Absent for a job that has no time limit or is
    /// suspended.
    #[schemars(with = "Option<Rfc3339>")]
    pub until: Option<Timestamp>,
    /// The nearest times at which the same request would be accepted. For a repeating reservation,
    /// each is a start for its first occurrence at which the whole series is free.
    #[schemars(with = "Vec<Rfc3339>")]
    pub free_from: Vec<Timestamp>,
}

/// Formats a time in this machine's time zone, omitting the seconds if they are zero.
pub fn format_local_time(at: Timestamp) -> String {
    let at = at.to_zoned_datetime(TimeZone::system());
    at.strftime(if at.second() == 0 { "%F %R %Z" } else { "%F %T %Z" }).to_string()
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, with, holder, .. } = self;
        match (holder, self.from.map(format_local_time), self.until.map(format_local_time)) {
            (Some(holder), Some(from), Some(until)) => {
                let purpose = if self.maintenance { " for maintenance" } else { "" };
                write!(f, "{holder} has booked {node}{purpose} from {from} to {until} ({with})")
            }
            (.., Some(until)) => write!(f, "job {with} may run on {node} until {until}"),
            _ => write!(
                f,
                "job {with} on {node} has no time limit, so wait for it to end, or cancel it"
            ),
        }?;
        let free: Vec<String> = self.free_from.iter().copied().map(format_local_time).collect();
        match free.is_empty() {
            true => Ok(()),
            false => write!(f, "; the nearest free slots start at {}", free.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(every: Cadence, first: &str, times: u32) -> Result<Vec<String>, RepeatError> {
        let from: Timestamp = first.parse().unwrap();
        let zone = Some("CET-1CEST,M3.5.0,M10.5.0/3".into());
        let repeat = Repeat { every, times: Some(times), until: None, zone };
        let periods = repeat.periods((from, from + jiff::SignedDuration::from_mins(30)))?;
        Ok(periods.iter().map(|(from, _)| from.strftime("%a %d %R").to_string()).collect())
    }

    #[test]
    fn repeats_keep_their_local_time_when_the_clocks_change() {
        assert_eq!(
            starts(Cadence::Weekdays, "2027-03-25T14:00+01", 3).unwrap(),
            ["Thu 25 13:00", "Fri 26 13:00", "Mon 29 12:00"]
        );
        assert_eq!(
            starts(Cadence::Weekly, "2027-10-26T14:00+02", 2).unwrap(),
            ["Tue 26 12:00", "Tue 02 13:00"]
        );
        let skipped = starts(Cadence::Daily, "2027-03-27T02:15+01", 2).unwrap_err().to_string();
        assert!(skipped.contains("2027-03-28 02:15"), "{skipped}");
        assert!(starts(Cadence::Daily, "2027-03-27T12:00+01", 401).is_err());
    }
}
