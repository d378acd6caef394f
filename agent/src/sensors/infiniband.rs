//! InfiniBand, Omni-Path and RoCE ports, whose traffic bypasses the network stack.

use std::path::{Path, PathBuf};

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};

/// The data counters count these.
const WORD_BYTES: u64 = 4;
const ERRORS: [&str; 4] = ["port_rcv_errors", "symbol_error", "link_error_recovery", "link_downed"];

pub(super) struct Infiniband(PathBuf);

impl Infiniband {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("sys/class/infiniband"))
    }
}

impl Sensor for Infiniband {
    fn read(&mut self, sample: &mut Sample) {
        let ports = sysfs::entries(&self.0, "").into_iter().flat_map(|(device, dir)| {
            sysfs::entries(dir.join("ports"), "")
                .into_iter()
                .map(move |(port, dir)| (format!("{device}:{port}"), dir))
        });
        for (port, dir) in ports.take(MAX_DEVICES) {
            let counter = |name: &str| sysfs::count(dir.join("counters").join(name));
            let errors = ERRORS.into_iter().filter_map(counter).reduce(u64::wrapping_add);
            for (metric, value) in [
                (
                    metric::INFINIBAND_RECEIVED,
                    counter("port_rcv_data").map(|words| words.wrapping_mul(WORD_BYTES)),
                ),
                (
                    metric::INFINIBAND_SENT,
                    counter("port_xmit_data").map(|words| words.wrapping_mul(WORD_BYTES)),
                ),
                (metric::INFINIBAND_ERRORS, errors),
                (
                    metric::INFINIBAND_ACTIVE,
                    sysfs::text(dir.join("state")).map(|state| state.starts_with("4:").into()),
                ),
            ] {
                sample.put_if_known(metric.labelled("port", &port), value);
            }
        }
    }
}
