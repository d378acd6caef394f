//! Produces the series that node_exporter has by default, under its names and labels, so that
//! dashboards that were written for it keep working.
//!
//! The sensors that read a file every second for Anthill's own metrics write node_exporter's series
//! from the same reading. The other sources are read by the functions in this module, less often
//! and in the background. All of them write through a [`GroupWriter`].

mod clock;
mod cpus;
mod devices;
mod fabrics;
mod group_writer;
mod hwmon;
pub(super) mod interfaces;
mod network_stack;
pub(super) mod nfs;
mod parse;
pub(super) mod storage;
mod system;
#[cfg(test)]
mod tests;
mod zfs;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric::{EXPORTER_INTERVAL_SECONDS, EXPORTER_PREFIX};
use anthill_protocol::telemetry::sample::{MAX_SAMPLE_SERIES, Sample};
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::Sensor;
use super::background::BackgroundSensor;
pub(super) use group_writer::GroupWriter;

const COUNTER_ROUNDS: u64 = EXPORTER_INTERVAL_SECONDS as u64;
/// Rounds between readings of the state of devices, each of which takes many small files.
const STATE_ROUNDS: u64 = 15;
/// Rounds between readings of the machine's description, such as its hardware and its release.
const INVENTORY_ROUNDS: u64 = 60;
/// The most of node_exporter's series that a node has. A node with 256 CPUs has about 8,000.
const MAX_EXPORTED_SERIES: usize = 10_000;

/// Reads one source under a directory that holds `proc` and `sys`.
type Source = fn(&Path, &mut GroupWriter);

/// Sources that are read one after another, on one thread.
struct Sources {
    root: PathBuf,
    sources: &'static [Source],
    exported: GroupWriter,
}

impl Sensor for Sources {
    fn read(&mut self, _: &mut Sample) {
        for source in self.sources {
            source(&self.root, &mut self.exported);
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}

/// The background sensors, in the order in which their series are kept if a node has too many. A
/// source whose driver may hang shares its thread only with sources of the same kind.
pub(super) fn sensors(root: &Path, hardware: &Path) -> Vec<BackgroundSensor> {
    let sensor = |root: &Path, rounds, sources: &'static [Source]| {
        let sources = Sources { root: root.into(), sources, exported: GroupWriter::default() };
        BackgroundSensor::new(sources, rounds)
    };
    vec![
        sensor(root, INVENTORY_ROUNDS, &[system::identity, clock::settings, storage::disk_info]),
        sensor(
            root,
            COUNTER_ROUNDS,
            &[network_stack::counters, system::tables, clock::timex, nfs::server, storage::xfs],
        ),
        sensor(root, STATE_ROUNDS, &[interfaces::state, network_stack::tables]),
        sensor(hardware, INVENTORY_ROUNDS, &[devices::inventory, cpus::isolated]),
        sensor(hardware, COUNTER_ROUNDS, &[fabrics::infiniband, fabrics::fibre_channel]),
        sensor(hardware, STATE_ROUNDS, &[hwmon::read, devices::state]),
        sensor(root, COUNTER_ROUNDS, &[storage::raid, storage::btrfs, storage::tapes, zfs::read]),
        sensor(hardware, STATE_ROUNDS, &[cpus::frequencies_and_throttles]),
        sensor(root, COUNTER_ROUNDS, &[cpus::softnet]),
        sensor(root, COUNTER_ROUNDS, &[cpus::schedstat]),
    ]
}

/// Cuts `groups` down to what may be sent with `sample`, and returns how many series did not fit.
///
/// A site may still run node_exporter as an added sensor. Its metrics then replace those of the
/// same name, or Prometheus would see each series twice.
pub(crate) fn fit(groups: &mut Vec<SeriesGroup>, sample: &Sample) -> usize {
    let added = sample.values.iter().filter(|(key, _)| key.is_external());
    let names = added.map(|(key, _)| &*key.metric);
    let taken: HashSet<&str> = names.filter(|name| name.starts_with(EXPORTER_PREFIX)).collect();
    if !taken.is_empty() {
        for group in groups.iter_mut() {
            let kept = || group.iter().filter(|(key, _)| !taken.contains(&*key.metric));
            if kept().count() < group.keys.len() {
                let keys = kept().map(|(key, _)| key.clone()).collect();
                *group = SeriesGroup { keys, values: kept().map(|(_, value)| value).collect() };
            }
        }
    }
    // Keep or drop each group whole, since a sum over some of the CPUs would look like a total.
    let mut room = MAX_EXPORTED_SERIES.min(MAX_SAMPLE_SERIES.saturating_sub(sample.values.len()));
    let mut dropped = 0;
    groups.retain(|group| {
        let left = room.checked_sub(group.keys.len());
        match left {
            Some(left) => room = left,
            None => dropped += group.keys.len(),
        }
        left.is_some()
    });
    dropped
}
