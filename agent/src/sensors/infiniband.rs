//! Reads RDMA ports (InfiniBand, Omni-Path, RoCE, iWARP and EFA), whose traffic bypasses the
//! network stack.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric::{self, Metric};
use anthill_protocol::telemetry::sample::Sample;

use super::device_totals::DeviceTotals;
use super::infiniband_links::Links;
use super::{MAX_DEVICES, Sensor, sysfs};

/// The unit of the standard data counters.
pub(super) const WORD_BYTES: u64 = 4;
const ERRORS: [&str; 4] = ["port_rcv_errors", "symbol_error", "link_error_recovery", "link_downed"];
/// Driver-specific names in `hw_counters`, which count bytes: first EFA's and Broadcom's, then
/// Intel's.
const DRIVER_RECEIVED: [&str; 3] = ["rx_bytes", "ip4InOctets", "ip6InOctets"];
const DRIVER_SENT: [&str; 3] = ["tx_bytes", "ip4OutOctets", "ip6OutOctets"];
const DRIVER_ERRORS: [&str; 5] =
    ["rx_drops", "rdma_read_wr_err", "rdma_write_wr_err", "ip4InDiscards", "ip6InDiscards"];

const COUNTERS: [Metric; 3] =
    [metric::INFINIBAND_RECEIVED, metric::INFINIBAND_SENT, metric::INFINIBAND_ERRORS];
/// The label under which the ports beyond [`MAX_DEVICES`] are counted together.
const OTHER_PORTS: &str = "other";

pub(super) struct Infiniband {
    dir: PathBuf,
    /// The totals of the ports beyond the limit. Each of the [`COUNTERS`] has its own, since a port
    /// may have only some of them.
    others: [DeviceTotals<1>; 3],
    links: Links,
}

impl Infiniband {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            dir: root.join("sys/class/infiniband"),
            others: Default::default(),
            links: Links::default(),
        }
    }
}

/// Sums the named counters that exist. Returns `None` if none does.
fn sum(dir: &Path, names: &[&str]) -> Option<u64> {
    names.iter().filter_map(|name| sysfs::count(dir.join(name))).reduce(u64::wrapping_add)
}

impl Sensor for Infiniband {
    fn read(&mut self, sample: &mut Sample) {
        let ports = sysfs::entries(&self.dir, "").into_iter().flat_map(|(device, dir)| {
            sysfs::entries(dir.join("ports"), "")
                .into_iter()
                .map(move |(port, dir)| (format!("{device}:{port}"), dir))
        });
        let mut others: [HashMap<String, [u64; 1]>; 3] = Default::default();
        for (index, (port, dir)) in ports.enumerate() {
            let standard = dir.join("counters");
            let driver = dir.join("hw_counters");
            let bytes = |standard_name: &str, driver_names: &[&str]| {
                let words = sysfs::count(standard.join(standard_name));
                words.map(|n| n.wrapping_mul(WORD_BYTES)).or_else(|| sum(&driver, driver_names))
            };
            let errors = sum(&standard, &ERRORS).or_else(|| sum(&driver, &DRIVER_ERRORS));
            let counts = [
                bytes("port_rcv_data", &DRIVER_RECEIVED),
                bytes("port_xmit_data", &DRIVER_SENT),
                errors,
            ];
            if index >= MAX_DEVICES {
                for (ports, count) in others.iter_mut().zip(counts) {
                    ports.extend(count.map(|count| (port.clone(), [count])));
                }
                continue;
            }
            for (metric, count) in COUNTERS.into_iter().zip(counts) {
                sample.put_if_known(metric.labelled("port", &port), count);
            }
            self.links.read(&port, &dir, counts[0].is_some_and(|bytes| bytes > 0), sample);
        }
        self.links.report_missing(sample);
        for ((metric, totals), ports) in COUNTERS.into_iter().zip(&mut self.others).zip(others) {
            let total = totals.advance(ports).map(|[total]| total);
            sample.put_if_known(metric.labelled("port", OTHER_PORTS), total);
        }
    }
}
