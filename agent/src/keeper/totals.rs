//! What a job has used in all, on this node.

use anthill_protocol::job::Usage;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::peak::{self, Peak};
use crate::containment::{Cgroup, Memory, Meter, tree};

pub(super) struct Totals<'a> {
    cgroup: Option<&'a Cgroup>,
    keeper: i32,
    meter: Meter,
    pub(super) peak: Peak,
    /// At the start, where there is no cgroup's peak to go by.
    huge_page_faults: Option<u64>,
}

impl<'a> Totals<'a> {
    pub(super) fn new(keeper: i32, cgroup: Option<&'a Cgroup>) -> Self {
        let huge_page_faults = cgroup
            .and_then(Cgroup::charged_peak_bytes)
            .map_or_else(peak::huge_page_faults, |_| None);
        Self {
            cgroup,
            keeper,
            meter: Meter::new(keeper, cgroup.cloned()),
            peak: Peak::default(),
            huge_page_faults,
        }
    }

    pub(super) fn check_memory(&mut self) -> Memory {
        // In this order, cache that grows in between lowers the estimate instead of raising it.
        let charged_peak = self.cgroup.and_then(Cgroup::charged_peak_bytes);
        let memory = self.meter.memory().unwrap_or_default();
        self.peak.observe(memory, charged_peak);
        memory
    }

    /// Exact, once every process has been reaped.
    pub(super) fn usage(&self) -> Usage {
        let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let reaped_usec =
            reaped.map(|all| (all.user_time() + all.system_time()).num_microseconds() as u64);
        let cpu_usec = self.cgroup.and_then(Cgroup::cpu_usec).or(reaped_usec);
        let highest_mark = reaped.map_or(0, |all| all.max_rss() as u64) << 10;
        let faults =
            reaped.map_or(0, |all| (all.minor_page_faults() + all.major_page_faults()) as u64);
        let huge =
            self.huge_page_faults.and_then(|before| Some((peak::huge_page_faults()?, before)));
        let faulted =
            huge.map(|(now, before)| peak::faulted_bytes(faults, now.saturating_sub(before)));
        let io = tree::total_io_bytes(self.keeper, &[]);
        Usage {
            cpu_seconds: cpu_usec.map(|usec| usec as f64 / 1e6),
            memory_peak_bytes: Some(self.peak.bytes(highest_mark, faulted)),
            read_bytes: io.map(|[read, _]| read),
            written_bytes: io.map(|[_, written]| written),
            energy_joules: None,
        }
    }
}
