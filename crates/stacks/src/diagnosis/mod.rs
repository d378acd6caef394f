//! Condenses a profile into the few figures from which findings are made.
//!
//! This module only measures. The thresholds are in the findings' scripts, which read a
//! [`Diagnosis`] as their variable `stacks`. Names appear only in a [`Place`] or a `path`, so that
//! [`Diagnosis::without_names`] can remove them all.
//!
//! - `totals` sums the profile by stack, file and thread.
//! - `places` names the function that some stacks have in common.
//! - `ranks`, `team`, `python`, `files`, `stall` and `growth` each measure one kind of fault.

mod files;
mod growth;
mod places;
mod python;
mod ranks;
mod stall;
mod team;
#[cfg(test)]
mod tests;
mod totals;

use std::collections::BTreeMap;

use anthill_protocol::job::stacks::{Activity, WallTime};
use serde::{Deserialize, Serialize};

pub use self::growth::Growth;
use self::places::{Place, Places};
use self::totals::Totals;
use crate::profile::StackProfile;

/// Functions in which a server waits for its next request. A client with an event loop waits for its
/// answers in some of them too.
const SERVING_FUNCTIONS: [&str; 7] = [
    "epoll_wait",
    "epoll_pwait",
    "epoll_pwait2",
    "accept",
    "accept4",
    "serve_forever",
    "run_forever",
];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    /// Each activity's share of the wall time, as the job's page shows it.
    shares: BTreeMap<Activity, f64>,
    /// Where each activity took the most time.
    places: BTreeMap<Activity, Place>,
    longest_wait_path: Option<String>,
    wait: Option<Wait>,
    ranks: Option<ranks::RankBalance>,
    team: Option<team::Team>,
    python: Option<python::Interpreted>,
    small_io: Option<files::SmallIo>,
    opens: Option<files::Opens>,
    stall: Option<stall::Stall>,
    #[serde(skip)]
    sites: Vec<growth::Site>,
}

/// The kind of wait that took the most wall time.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Wait {
    activity: Activity,
    seconds: f64,
    /// Whether most of the wait was in an event loop or for a connection, as in an idle server.
    is_serving: bool,
    place: Option<Place>,
}

fn longest_wait(places: &Places, totals: &Totals) -> Option<Wait> {
    use Activity::{Network, Processes, Sleep, Storage, Threads};
    let waits = [Network, Processes, Sleep, Storage, Threads].map(|it| (it, totals.wall_time[it]));
    let (activity, seconds) = largest(waits)?;
    let stacks = totals.stacks(activity);
    let serving = places.profile.innermost(|frame| SERVING_FUNCTIONS.contains(&&*frame.name));
    let is_serving = sum_where(stacks, |stack| serving[stack] != 0) > 0.5 * seconds;
    Some(Wait { activity, seconds, is_serving, place: places.place(stacks) })
}

/// Returns the item with the largest amount, if that amount is positive. A tie goes to the last
/// item.
fn largest<T>(items: impl IntoIterator<Item = (T, f64)>) -> Option<(T, f64)> {
    items.into_iter().filter(|item| item.1 > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))
}

/// Adds up the amounts of equal keys.
fn sum_by_key<K: Ord>(items: impl IntoIterator<Item = (K, f64)>) -> BTreeMap<K, f64> {
    let mut sums = BTreeMap::new();
    for (key, amount) in items {
        *sums.entry(key).or_default() += amount;
    }
    sums
}

fn sum_where(stacks: &[(u32, f64)], is_wanted: impl Fn(usize) -> bool) -> f64 {
    stacks.iter().filter(|(stack, _)| is_wanted(*stack as usize)).map(|(_, time)| time).sum()
}

impl StackProfile {
    /// Computes the figures for findings. Pass the `wall_time` of the whole job's report, so that
    /// the figures agree with that report.
    pub fn diagnose(&self, wall_time: WallTime) -> Diagnosis {
        let places = Places::new(self);
        let totals = Totals::new(self, wall_time);
        let all = || Activity::ALL.into_iter();
        Diagnosis {
            shares: all().map(|it| (it, totals.share(wall_time[it]))).collect(),
            places: all().filter_map(|it| Some((it, places.place(totals.stacks(it))?))).collect(),
            longest_wait_path: files::longest_wait_path(self, &totals),
            wait: longest_wait(&places, &totals),
            ranks: ranks::balance(&places, &totals),
            team: team::busiest(&places, &totals),
            python: python::interpreted(&places, &totals),
            small_io: files::small_io(&places, &totals),
            opens: files::opens(&places, &totals),
            stall: stall::last(&places),
            sites: growth::sites(&places, &totals),
        }
    }
}

impl Diagnosis {
    /// The same figures, for a viewer who may not read the names of functions and files.
    pub fn without_names(&self) -> Self {
        Self {
            shares: self.shares.clone(),
            places: BTreeMap::new(),
            longest_wait_path: None,
            wait: self.wait.clone().map(|it| Wait { place: None, ..it }),
            ranks: self.ranks.clone().map(ranks::RankBalance::without_names),
            team: self.team.clone().map(team::Team::without_names),
            python: self.python.clone().map(python::Interpreted::without_names),
            small_io: self.small_io.clone().map(files::SmallIo::without_names),
            opens: self.opens.clone().map(files::Opens::without_names),
            stall: self.stall.clone().map(stall::Stall::without_names),
            sites: Vec::new(),
        }
    }
}
