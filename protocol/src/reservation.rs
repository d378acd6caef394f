//! Reservations, as they are asked for and as users see them.

use std::collections::BTreeSet;
use std::fmt;

use jiff::civil::Weekday;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::rules::Enforcement;
use crate::tenancy::Trespass;
use crate::units::{format_count, format_size, parse_zone};
use crate::{JobId, Name, Rfc3339, User, hosts};

pub const MAX_OCCURRENCES: usize = 400;

/// How much, and on which nodes. With no CPUs, memory or GPUs, it takes whole nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// By default all of `on`, or else one.
    pub nodes: Option<u32>,
    /// Empty means any.
    pub on: BTreeSet<Name>,
    pub features: BTreeSet<String>,
    /// These three are on each node. Memory is by default in proportion to the CPUs.
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpus: Option<u32>,
}

impl Extent {
    pub fn is_whole(&self) -> bool {
        (self.cpus, self.memory_bytes, self.gpus) == (None, None, None)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wish {
    pub name: String,
    /// The start and the end of each occurrence. All get the same nodes.
    pub periods: Vec<(Timestamp, Timestamp)>,
    pub extent: Extent,
    /// Who may use it besides the holder.
    pub users: BTreeSet<String>,
    /// An account, whose members may too.
    pub group: Option<String>,
    /// Keeps everyone off the nodes, which are by default all. Only admins may ask for this.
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

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Repeat {
    pub every: Cadence,
    /// How many occurrences there are. This or `until` is required.
    pub times: Option<u32>,
    /// None starts after this.
    #[schemars(with = "Option<Rfc3339>")]
    pub until: Option<Timestamp>,
    /// Whose clock the repeats keep to, such as `Europe/Berlin`. By default, the machine's.
    pub zone: Option<String>,
}

impl Repeat {
    /// Each starts and ends at the same time on the clock as the first, whatever its length then.
    pub fn periods(
        &self,
        first: (Timestamp, Timestamp),
    ) -> Result<Vec<(Timestamp, Timestamp)>, String> {
        if self.times.is_none() && self.until.is_none() {
            return Err("say how many times it repeats, or until when".into());
        }
        let zone = parse_zone(self.zone.as_deref()).map_err(|error| error.to_string())?;
        let (from, until) = (zone.to_datetime(first.0), zone.to_datetime(first.1));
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
                return Err(format!("a reservation may repeat at most {MAX_OCCURRENCES} times"));
            }
            let instant = |at| {
                zone.to_ambiguous_timestamp(at).unambiguous().map_err(|_| {
                    format!("the clocks change at {}, so choose another time", at.strftime("%F %R"))
                })
            };
            periods.push(if days == 0 { first } else { (instant(from)?, instant(until)?) });
        }
        Ok(periods)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rebooking {
    /// Each of these two also takes the later occurrences, if `onward`.
    Release {
        onward: bool,
    },
    HandOver {
        to: User,
        onward: bool,
    },
    /// Moves its end by so many seconds.
    Stretch(i64),
    /// A new start alone keeps its length. With no nodes, it keeps its own if it can.
    Move {
        from: Option<Timestamp>,
        until: Option<Timestamp>,
        on: BTreeSet<Name>,
    },
}

/// What a reservation has of one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Berth {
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

/// One person's trespass on one node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Intrusion {
    pub kind: Trespass,
    pub user: String,
    pub node: Name,
    #[schemars(with = "Rfc3339")]
    pub since: Timestamp,
    /// To within a minute.
    #[schemars(with = "Rfc3339")]
    pub last_seen_at: Timestamp,
    /// These two are the most that was noted.
    pub cpu_cores: f64,
    pub memory_bytes: u64,
    pub measure: Enforcement,
}

impl fmt::Display for Intrusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, node, cpu_cores, .. } = self;
        let deed = match self.kind {
            Trespass::Intrusion => "intruded",
            Trespass::Overstay => "overstayed",
        };
        let measure = match self.measure {
            Enforcement::Tell => "told",
            Enforcement::Confine => "confined",
            Enforcement::Stop => "stopped",
        };
        let memory = format_size(self.memory_bytes);
        write!(
            f,
            "{user} {deed} on {node} with {cpu_cores:.1} CPUs and {memory}, and was {measure}"
        )
    }
}

/// A job or a reservation that was in the way of maintenance.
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
    /// For one that repeats, the first occurrence.
    pub series: Option<JobId>,
    pub name: String,
    pub holder: String,
    /// Who may use it besides, with the members of the account `group`.
    pub users: BTreeSet<String>,
    pub group: Option<String>,
    pub state: ReservationState,
    /// Why it was released, or what maintenance has done to it.
    pub reason: Option<String>,
    #[schemars(with = "Rfc3339")]
    pub from: Timestamp,
    #[schemars(with = "Rfc3339")]
    pub until: Timestamp,
    pub whole_nodes: bool,
    pub maintenance: bool,
    pub allocation: Vec<Berth>,
    /// Whether a job has run in it, or its people have been at work.
    pub used: bool,
    pub intrusions: Vec<Intrusion>,
    /// What was in the way of maintenance. Only admins see this.
    #[serde(default)]
    pub displaced: Vec<Displaced>,
    /// How often it has been changed.
    pub sequence: u32,
    #[schemars(with = "Rfc3339")]
    pub changed_at: Timestamp,
    /// Of its profile, for those who may see that.
    pub url: Option<String>,
}

impl ReservationView {
    pub fn nodes(&self) -> String {
        hosts::fold(self.allocation.iter().map(|berth| &berth.node))
    }

    /// What it has of each node, in words.
    pub fn size(&self) -> String {
        match self.allocation.first().filter(|_| !self.whole_nodes) {
            None => "whole".into(),
            Some(&Berth { cpus, memory_bytes, gpus, .. }) => {
                let gpus = (gpus > 0).then(|| format_count(gpus, "GPU"));
                let parts = [format_count(cpus, "CPU"), format_size(memory_bytes)];
                parts.into_iter().chain(gpus).collect::<Vec<_>>().join(", ")
            }
        }
    }

    pub fn is_for(&self, user: &str) -> bool {
        self.holder == user || self.users.contains(user)
    }

    /// The holder, with those who share it.
    pub fn people(&self) -> String {
        let others: Vec<&str> = self.users.iter().map(String::as_str).collect();
        match (&self.group, others.len()) {
            (_, 0) => self.holder.clone(),
            (Some(group), _) => format!("{} with {group}", self.holder),
            (None, 1..=3) => format!("{} with {}", self.holder, others.join(", ")),
            (None, count) => format!("{} with {count} others", self.holder),
        }
    }
}

/// Why a period cannot be booked, and which could.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Clash {
    pub node: Name,
    /// The reservation or the running job that is in the way.
    pub with: JobId,
    /// Of a reservation.
    pub holder: Option<String>,
    pub maintenance: bool,
    #[schemars(with = "Option<Rfc3339>")]
    pub from: Option<Timestamp>,
    /// None for a job that has no time limit, or is suspended.
    #[schemars(with = "Option<Rfc3339>")]
    pub until: Option<Timestamp>,
    /// The nearest times at which the same could start.
    #[schemars(with = "Vec<Rfc3339>")]
    pub free_from: Vec<Timestamp>,
}

/// In this machine's zone, with seconds only if it has any.
pub fn clock_time(at: Timestamp) -> String {
    let at = at.to_zoned_datetime(TimeZone::system());
    at.strftime(if at.second() == 0 { "%F %R %Z" } else { "%F %T %Z" }).to_string()
}

impl fmt::Display for Clash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, with, holder, .. } = self;
        match (holder, self.from.map(clock_time), self.until.map(clock_time)) {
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
        let free: Vec<String> = self.free_from.iter().copied().map(clock_time).collect();
        match free.is_empty() {
            true => Ok(()),
            false => write!(f, "; the nearest free slots start at {}", free.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(every: Cadence, first: &str, times: u32) -> Result<Vec<String>, String> {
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
        let skipped = starts(Cadence::Daily, "2027-03-27T02:15+01", 2).unwrap_err();
        assert!(skipped.contains("2027-03-28 02:15"), "{skipped}");
        assert!(starts(Cadence::Daily, "2027-03-27T12:00+01", 401).is_err());
    }
}
