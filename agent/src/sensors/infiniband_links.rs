//! Tells an RDMA link that has failed or slowed down from a port that never had a cable.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric::{self, Metric};
use anthill_protocol::telemetry::sample::Sample;

use super::{MAX_DEVICES, sysfs};

/// What is remembered of a port that has been active.
struct Link {
    dir: PathBuf,
    best_bytes_per_second: Option<u64>,
    /// Whether the port belongs to a physical adapter. Virtual functions and software devices come
    /// and go with virtual machines and containers, so their disappearance is no fault.
    is_physical: bool,
}

/// The ports that have been active since the agent started, by name.
#[derive(Default)]
pub(super) struct Links(BTreeMap<String, Link>);

/// Reads a port's rate in bytes a second. The kernel prints it as in `2.5 Gb/sec (1X SDR)`.
fn bytes_per_second(dir: &Path) -> Option<u64> {
    let gigabits: f64 = sysfs::text(dir.join("rate"))?.split_once(" Gb/sec")?.0.parse().ok()?;
    Some((gigabits * 1e9 / 8.0) as u64)
}

impl Links {
    /// Adds the state of the port in `dir`. `has_received` says whether the port has had traffic
    /// since the driver was loaded, which reveals a link that failed before the agent started.
    pub(super) fn read(&mut self, port: &str, dir: &Path, has_received: bool, sample: &mut Sample) {
        let Some(state) = sysfs::text(dir.join("state")) else { return };
        let is_active = state.starts_with("4:");
        // A port that is initialising or armed has a physical link, but no subnet manager has
        // activated it.
        let has_carrier = state.starts_with("2:") || state.starts_with("3:");
        // A port that is down reports a default rate, which says nothing about its link.
        let speed = is_active.then(|| bytes_per_second(dir)).flatten();
        if is_active && self.0.len() < MAX_DEVICES && !self.0.contains_key(port) {
            let device = dir.join("../../device");
            let is_physical = device.exists() && !device.join("physfn").exists();
            let link = Link { dir: dir.into(), best_bytes_per_second: None, is_physical };
            self.0.insert(port.into(), link);
        }
        let best = self.0.get_mut(port).and_then(|link| {
            link.best_bytes_per_second = link.best_bytes_per_second.max(speed);
            link.best_bytes_per_second
        });
        let is_cabled = has_carrier || has_received || self.0.contains_key(port);
        let mut put =
            |metric: Metric, value| sample.put_if_known(metric.labelled("port", port), value);
        put(metric::INFINIBAND_ACTIVE, Some(is_active.into()));
        put(metric::INFINIBAND_LINK_DOWN, Some((is_cabled && !is_active).into()));
        put(metric::INFINIBAND_SPEED, speed);
        put(metric::INFINIBAND_BEST_SPEED, best);
    }

    /// Reports the links whose adapter has disappeared as down.
    pub(super) fn report_missing(&mut self, sample: &mut Sample) {
        self.0.retain(|_, link| link.is_physical || link.dir.exists());
        for (port, _) in self.0.iter().filter(|(_, link)| !link.dir.exists()) {
            sample.put(metric::INFINIBAND_ACTIVE.labelled("port", port), 0);
            sample.put(metric::INFINIBAND_LINK_DOWN.labelled("port", port), 1);
        }
    }
}
