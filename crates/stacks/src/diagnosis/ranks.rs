//! Compares the ranks' main threads, to find a rank for which the others wait.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{Activity, WallTime};
use serde::{Deserialize, Serialize};

use super::largest;
use super::places::{Place, Places};
use super::totals::{ThreadTime, Totals};

/// A main thread's wait for other threads or processes counts as work if the rank's other threads
/// computed for at least this share of the wait.
const MIN_DELEGATED_SHARE: f64 = 0.25;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RankBalance {
    count: usize,
    /// The rank that computed longest, and where it computed longer than the median rank.
    busiest_rank: u32,
    busiest_place: Option<Place>,
    latest: Option<LateRank>,
}

/// The rank that was blocked longest outside MPI, with the other ranks' medians for comparison.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct LateRank {
    rank: u32,
    node: Name,
    /// The kind of wait that took the most time.
    activity: Activity,
    blocked_seconds: f64,
    mpi_seconds: f64,
    others_blocked_seconds: f64,
    others_mpi_seconds: f64,
    place: Option<Place>,
}

impl RankBalance {
    pub(super) fn without_names(self) -> Self {
        let latest = self.latest.map(|it| LateRank { place: None, ..it });
        Self { busiest_place: None, latest, ..self }
    }
}

struct Rank<'a> {
    number: u32,
    /// The main thread of the rank's program, once for each step.
    main: Vec<&'a ThreadTime<'a>>,
    /// The time that all of the rank's threads spent computing.
    computing_seconds: f64,
    mpi_seconds: f64,
    /// The main thread's waits outside MPI, during which the rank did no work.
    blocked: WallTime,
}

impl<'a> Rank<'a> {
    fn new(number: u32, threads: &[&'a ThreadTime<'a>]) -> Option<Self> {
        let mains = || threads.iter().copied().filter(|thread| thread.key.thread == 0);
        // A rank may also have a wrapper script and helper commands, so take its program to be the
        // command whose main thread worked most.
        let work = |thread: &ThreadTime| thread.in_mpi_seconds + thread.time.computing_seconds;
        let program = mains().max_by(|a, b| work(a).total_cmp(&work(b)))?;
        let main = Vec::from_iter(mains().filter(|it| it.key.command == program.key.command));
        let mut time = WallTime::default();
        main.iter().for_each(|thread| time += thread.time);
        let computing_seconds: f64 = threads.iter().map(|it| it.time.computing_seconds).sum();
        let delegated = computing_seconds - time.computing_seconds;
        let mut blocked = WallTime::default();
        for activity in [Activity::Storage, Activity::Network, Activity::Sleep] {
            blocked[activity] = time[activity];
        }
        for activity in [Activity::Threads, Activity::Processes] {
            if delegated < MIN_DELEGATED_SHARE * time[activity] {
                blocked[activity] = time[activity];
            }
        }
        let mpi_seconds = main.iter().map(|thread| thread.in_mpi_seconds).sum();
        Some(Self { number, main, computing_seconds, mpi_seconds, blocked })
    }

    /// Where this rank spent more time in an activity than `other` did.
    fn excess_place(&self, other: &Self, activity: Activity, places: &Places) -> Option<Place> {
        let mut stacks = Vec::new();
        for (rank, sign) in [(self, 1.0), (other, -1.0)] {
            let own = rank.main.iter().flat_map(|thread| thread.stacks(places.profile, activity));
            stacks.extend(own.map(|(stack, seconds)| (stack, sign * seconds)));
        }
        places.place(&stacks)
    }
}

/// Returns the rank with the largest `amount`, and the median rank among the others.
fn extreme<'r, 'a>(
    ranks: &'r [Rank<'a>],
    amount: fn(&Rank) -> f64,
) -> Option<(&'r Rank<'a>, &'r Rank<'a>)> {
    let mut sorted = Vec::from_iter(ranks);
    sorted.sort_by(|a, b| amount(a).total_cmp(&amount(b)));
    let most = sorted.pop()?;
    Some((most, *sorted.get(sorted.len() / 2)?))
}

fn latest(ranks: &[Rank], places: &Places) -> Option<LateRank> {
    let (late, typical) = extreme(ranks, |rank| rank.blocked.total())?;
    let (activity, _) = largest(Activity::ALL.map(|activity| (activity, late.blocked[activity])))?;
    let others = ranks.iter().filter(|rank| rank.number != late.number);
    let mut in_mpi = Vec::from_iter(others.map(|rank| rank.mpi_seconds));
    in_mpi.sort_by(f64::total_cmp);
    Some(LateRank {
        rank: late.number,
        node: places.profile.nodes[late.main.first()?.node].name.clone(),
        activity,
        blocked_seconds: late.blocked.total(),
        mpi_seconds: late.mpi_seconds,
        others_blocked_seconds: typical.blocked.total(),
        others_mpi_seconds: *in_mpi.get(in_mpi.len() / 2)?,
        place: late.excess_place(typical, activity, places),
    })
}

pub(super) fn balance(places: &Places, totals: &Totals) -> Option<RankBalance> {
    let mut threads = BTreeMap::<u32, Vec<&ThreadTime>>::new();
    for thread in &totals.threads {
        if let Some(rank) = thread.key.rank {
            threads.entry(rank).or_default().push(thread);
        }
    }
    let ranks = Vec::from_iter(threads.iter().filter_map(|(&rank, own)| Rank::new(rank, own)));
    let (busiest, typical) = extreme(&ranks, |rank| rank.computing_seconds)?;
    Some(RankBalance {
        count: ranks.len(),
        busiest_rank: busiest.number,
        busiest_place: busiest.excess_place(typical, Activity::Computing, places),
        latest: latest(&ranks, places),
    })
}
