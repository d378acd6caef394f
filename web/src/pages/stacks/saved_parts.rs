//! Chooses the parts of a job that a saved report can show on their own.

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{Clock, RankRow, StackReport, StackSelection, TreeSize};
use anthill_protocol::units::format_duration;
use jiff::{SignedDuration, Timestamp};

use crate::pages::selection::Selection;

/// The most ranks that a saved report has stacks for. Each adds two trees to the file, and a
/// comparison with each other rank.
pub(super) const MAX_SAVED_RANKS: usize = 8;
const MAX_SAVED_THREADS: usize = 8;
const MAX_SAVED_PHASES: usize = 8;
/// The run is cut into this many equal periods, in turn.
const DIVISIONS: [i32; 3] = [2, 4, 8];
/// Stacks are recorded once a second, so a shorter period would show nothing new.
const MIN_PERIOD: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Period {
    from: Timestamp,
    to: Timestamp,
    pub(super) label: String,
}

impl Period {
    /// The period's value in its menu, from which `assets/selection.js` reads its ends.
    pub(super) fn value(&self) -> String {
        format!("{}_{}", self.from.as_millisecond(), self.to.as_millisecond())
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Part {
    Whole,
    Rank(u32),
    Thread(u32),
    Period(Period),
}

impl Part {
    /// Returns the key that `assets/selection.js` makes from the menus' values.
    pub(super) fn key(&self, clock: Clock) -> String {
        match self {
            Self::Whole => format!("clock={clock}"),
            Self::Rank(rank) => format!("clock={clock},rank={rank}"),
            Self::Thread(thread) => format!("clock={clock},thread={thread}"),
            Self::Period(period) => format!("clock={clock},period={}", period.value()),
        }
    }

    pub(super) fn query(&self, clock: Clock) -> StackSelection {
        let whole = StackSelection { clock, tree: TreeSize::Pruned, ..StackSelection::default() };
        match *self {
            Self::Whole => whole,
            Self::Rank(rank) => StackSelection { rank: Some(rank), ..whole },
            Self::Thread(thread) => StackSelection { thread: Some(thread), ..whole },
            Self::Period(Period { from, to, .. }) => {
                StackSelection { from: Some(from), to: Some(to), ..whole }
            }
        }
    }

    /// The selection that would show the same part on a served page.
    pub(super) fn selection(&self) -> Selection {
        let StackSelection { rank, thread, from, to, .. } = self.query(Clock::Cpu);
        let [from, to] = [from, to].map(|at| at.map(|at| at.to_string()));
        Selection { rank, thread, from, to, ..Selection::default() }
    }
}

/// Returns the ranks to save. If there are too many, these are the ranks that spent the least and
/// the most time in MPI. Ties, as in a job without MPI, are decided by the time spent computing.
pub(super) fn saved_ranks(rows: &[RankRow]) -> Vec<u32> {
    let mut rows = Vec::from_iter(rows);
    if rows.len() > MAX_SAVED_RANKS {
        let times = |row: &RankRow| row.totals.wall_time;
        rows.sort_by(|a, b| {
            let by_mpi = times(a).mpi_seconds.total_cmp(&times(b).mpi_seconds);
            by_mpi.then(times(b).computing_seconds.total_cmp(&times(a).computing_seconds))
        });
        rows.drain(MAX_SAVED_RANKS / 2..rows.len() - MAX_SAVED_RANKS / 2);
    }
    let mut ranks: Vec<u32> = rows.iter().map(|row| row.rank).collect();
    ranks.sort_unstable();
    ranks
}

/// Returns the threads that used the most CPU time, in order of their numbers. A job with only one
/// thread has none to choose from.
fn saved_threads(whole: &StackReport) -> Vec<u32> {
    let mut rows = Vec::from_iter(&whole.threads);
    rows.sort_by(|a, b| b.totals.cpu_seconds.total_cmp(&a.totals.cpu_seconds));
    let mut threads = Vec::new();
    for thread in rows.iter().filter_map(|row| row.thread) {
        if threads.len() < MAX_SAVED_THREADS && !threads.contains(&thread) {
            threads.push(thread);
        }
    }
    threads.sort_unstable();
    if threads.len() > 1 { threads } else { Vec::new() }
}

/// Returns the longest marked phases, and then the run's halves, quarters and eighths.
fn saved_periods(whole: &StackReport) -> Vec<Period> {
    let mut phases = Vec::from_iter(&whole.phases);
    phases.sort_by_key(|phase| phase.from.duration_since(phase.to));
    phases.truncate(MAX_SAVED_PHASES);
    phases.sort_by_key(|phase| phase.from);
    let mut periods = Vec::from_iter(phases.into_iter().map(|phase| Period {
        from: phase.from,
        to: phase.to,
        label: labels::phase(phase),
    }));
    let Some((start, end)) = whole.from.zip(whole.to) else { return periods };
    for count in DIVISIONS {
        let length = end.duration_since(start) / count;
        for index in (0..count).filter(|_| length >= MIN_PERIOD) {
            let offsets = [index, index + 1].map(|index| length * index);
            let [from, to] = offsets.map(|offset| start.checked_add(offset).unwrap_or(end));
            let [first, last] = offsets.map(|offset| format_duration(offset.as_secs_f64()));
            let label = format!("{} of {count}: {first} to {last}", index + 1);
            periods.push(Period { from, to, label });
        }
    }
    periods
}

/// Returns the threads and periods to save, with the least wanted last.
pub(super) fn threads_and_periods(whole: &StackReport) -> Vec<Part> {
    let threads = saved_threads(whole).into_iter().map(Part::Thread);
    threads.chain(saved_periods(whole).into_iter().map(Part::Period)).collect()
}

#[cfg(test)]
mod tests {
    use anthill_protocol::api::stacks::{PhaseRow, ThreadRow, TimeTotals};

    use super::*;

    fn at(ms: i64) -> Timestamp {
        Timestamp::from_millisecond(ms).unwrap()
    }

    #[test]
    fn up_to_eight_ranks_are_all_saved_and_of_more_those_that_differ_most() {
        let saved = |count: u32| {
            let rows = (0..count).map(|rank| {
                let mut totals = TimeTotals::default();
                totals.wall_time.mpi_seconds = f64::from(rank * 2 % count);
                RankRow { rank, node: "n1".parse().unwrap(), totals }
            });
            saved_ranks(&rows.collect::<Vec<_>>())
        };
        assert_eq!(saved(8), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(saved(9), [0, 1, 3, 4, 5, 6, 7, 8]);
    }

    #[test]
    fn the_eight_busiest_threads_and_longest_phases_are_saved() {
        for (count, first) in [(8, 0), (9, 1)] {
            let threads = (0..count).map(|number| ThreadRow {
                command: "app".into(),
                thread: Some(number),
                name: "app".into(),
                is_working: true,
                totals: TimeTotals { cpu_seconds: number.into(), ..TimeTotals::default() },
            });
            let phases = (0..i64::from(count)).map(|number| PhaseRow {
                label: Some(number.to_string()),
                from: at(number * number),
                to: at((number + 1) * (number + 1)),
                totals: TimeTotals::default(),
            });
            let whole = StackReport {
                threads: threads.collect(),
                phases: phases.collect(),
                ..StackReport::default()
            };
            assert_eq!(saved_threads(&whole), Vec::from_iter(first..count));
            let labels = saved_periods(&whole).into_iter().map(|period| period.label);
            assert!(labels.eq((first..count).map(|number| number.to_string())));
        }
    }

    #[test]
    fn a_run_is_cut_into_periods_of_at_least_a_second() {
        let periods = |ms| {
            let whole =
                StackReport { from: Some(at(0)), to: Some(at(ms)), ..StackReport::default() };
            saved_periods(&whole)
        };
        assert_eq!([1999, 2000, 7999, 8000].map(|ms| periods(ms).len()), [0, 2, 6, 14]);
        assert_eq!(periods(8000)[5].value(), "6000_8000");
    }
}
