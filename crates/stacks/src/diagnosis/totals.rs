//! Sums a profile over the whole run, in one pass over its rows.

use std::collections::BTreeMap;

use anthill_protocol::job::stacks::{Activity, CodeKind, WallTime};
use rustc_hash::FxHashMap;

use crate::file_io::FileIo;
use crate::profile::{NO_PATH, Row, StackProfile, ThreadKey, seconds};

/// One thread's own time.
pub(super) struct ThreadTime<'a> {
    /// An index into the profile's nodes.
    pub node: usize,
    /// An index into that node's threads.
    pub index: u32,
    pub key: &'a ThreadKey,
    pub time: WallTime,
    /// The time in MPI, including waits for a CPU there.
    pub in_mpi_seconds: f64,
}

/// The waits for one path, and the I/O on it.
#[derive(Default)]
pub(super) struct PathUse {
    pub io: FileIo,
    /// The index of each stack that waited for the path, with its seconds of the job's wall time.
    pub stacks: Vec<(u32, f64)>,
    pub wait_seconds: f64,
}

pub(super) struct Totals<'a> {
    pub wall_time: WallTime,
    /// Each stack's index, with its seconds of the job's wall time. An activity's seconds add up to
    /// its wall time.
    stacks: BTreeMap<Activity, Vec<(u32, f64)>>,
    pub paths: BTreeMap<u32, PathUse>,
    pub threads: Vec<ThreadTime<'a>>,
}

impl<'a> Totals<'a> {
    pub(super) fn new(profile: &'a StackProfile, wall_time: WallTime) -> Self {
        let mut weights = FxHashMap::<(Activity, u32, u32), f64>::default();
        let mut sums = WallTime::default();
        let mut paths = BTreeMap::<u32, PathUse>::new();
        let mut threads = Vec::new();
        for (node, own) in profile.nodes.iter().enumerate() {
            let first = threads.len();
            threads.extend((0..).zip(&own.threads).map(|(index, key)| ThreadTime {
                node,
                index,
                key,
                time: WallTime::default(),
                in_mpi_seconds: 0.0,
            }));
            for row in own.intervals.iter().flat_map(|interval| &interval.rows) {
                let activity = row.state.activity;
                let micros = row.micros();
                let thread = &mut threads[first + row.thread as usize];
                thread.time[activity] += seconds(micros);
                thread.in_mpi_seconds += seconds_in_mpi(profile, row);
                sums[activity] += seconds(row.node_micros);
                let scale = seconds(row.node_micros) / micros.max(1) as f64;
                for cell in row.cells.iter().filter(|_| scale > 0.0) {
                    *weights.entry((activity, cell.stack, cell.path)).or_default() +=
                        scale * cell.micros as f64;
                }
            }
            for entry in own.io.iter().filter(|entry| entry.path != NO_PATH) {
                paths.entry(entry.path).or_default().io += entry.io;
            }
        }
        let mut weights = Vec::from_iter(weights);
        weights.sort_unstable_by_key(|&(key, _)| key);
        let mut stacks = BTreeMap::<Activity, Vec<(u32, f64)>>::new();
        for ((activity, stack, path), weight) in weights {
            let part = weight / sums[activity] * wall_time[activity];
            stacks.entry(activity).or_default().push((stack, part));
            if activity == Activity::Storage && path != NO_PATH {
                let used = paths.entry(path).or_default();
                used.stacks.push((stack, part));
                used.wait_seconds += part;
            }
        }
        Self { wall_time, stacks, paths, threads }
    }

    pub(super) fn stacks(&self, activity: Activity) -> &[(u32, f64)] {
        self.stacks.get(&activity).map_or(&[], Vec::as_slice)
    }

    /// Some wall time as a share of the run.
    pub(super) fn share(&self, seconds: f64) -> f64 {
        seconds / self.wall_time.total().max(f64::MIN_POSITIVE)
    }
}

fn seconds_in_mpi(profile: &StackProfile, row: &Row) -> f64 {
    match row.state.activity {
        Activity::Mpi => seconds(row.micros()),
        Activity::CpuWait => {
            let cells = row.cells.iter();
            let spinning = cells.filter(|cell| profile.leaf(cell.stack).code == CodeKind::Mpi);
            spinning.map(|cell| seconds(cell.micros)).sum()
        }
        _ => 0.0,
    }
}

impl ThreadTime<'_> {
    /// The thread's stacks in one activity, each with its seconds. A stack may appear many times.
    pub(super) fn stacks(
        &self,
        profile: &StackProfile,
        activity: Activity,
    ) -> impl Iterator<Item = (u32, f64)> {
        let rows = profile.nodes[self.node].intervals.iter().flat_map(|interval| {
            let first = interval.rows.partition_point(|row| row.thread < self.index);
            interval.rows[first..].iter().take_while(|row| row.thread == self.index)
        });
        let cells =
            rows.filter(move |row| row.state.activity == activity).flat_map(|row| &row.cells);
        cells.map(|cell| (cell.stack, seconds(cell.micros)))
    }
}
