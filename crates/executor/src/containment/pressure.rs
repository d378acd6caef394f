//! Parses the kernel's pressure stall information (PSI), for a cgroup or the whole node.

use anthill_protocol::telemetry::metric::{self, Metric};
use procfs::ProcResult;

pub const RESOURCES: [(&str, Metric); 3] = [
    ("cpu", metric::PRESSURE_CPU),
    ("memory", metric::PRESSURE_MEMORY),
    ("io", metric::PRESSURE_IO),
];

/// Parses the total from a pressure file's first line. Before Linux 5.13, the CPU's file has no
/// second line.
pub fn stalled_usec(text: &str) -> ProcResult<u64> {
    let some = text.lines().next().filter(|line| line.starts_with("some ")).unwrap_or_default();
    Ok(procfs::parse_pressure_record(some)?.total)
}
