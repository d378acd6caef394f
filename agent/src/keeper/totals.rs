//! What a job has used in all, on this node.

use anthill_protocol::job::Usage;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use procfs::process::Stat;

use super::peak::{self, Peak};
use crate::containment::{Cgroup, Memory, Meter, tree};

pub(super) struct Totals<'a> {
    cgroup: Option<&'a Cgroup>,
    keeper: i32,
    meter: Meter,
    pub(super) peak: Peak,
    /// At the start, where there is no cgroup's peak to go by.
    huge_page_faults: Option<u64>,
    /// At the last scan: the faults of the job's ended processes, and the node's huge page faults.
    faults_at_last_scan: Option<(u64, u64)>,
}

/// The highest mark and the page faults of the processes that the keeper has reaped.
fn reaped_memory() -> (u64, u64) {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or((0, 0), |all| {
        ((all.max_rss() as u64) << 10, (all.minor_page_faults() + all.major_page_faults()) as u64)
    })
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
            faults_at_last_scan: None,
        }
    }

    pub(super) fn check_memory(&mut self) -> Memory {
        // In this order, cache that grows in between lowers the estimate instead of raising it.
        let charged_peak = self.cgroup.and_then(Cgroup::charged_peak_bytes);
        let memory = self.meter.memory().unwrap_or_default();
        self.peak.observe(memory, charged_peak);
        memory
    }

    /// The most memory that so many faults could have made. `None` where a cgroup's peak says more.
    fn faulted_bytes(&self, faults: u64) -> Option<u64> {
        let before = self.huge_page_faults?;
        Some(peak::faulted_bytes(faults, peak::huge_page_faults()?.saturating_sub(before)))
    }

    /// `live_mark` is the highest mark that any scan has read, and `processes` are the job's now.
    pub(super) fn peak_so_far(&mut self, live_mark: u64, processes: &[&Stat]) -> u64 {
        let (reaped_mark, reaped_faults) = reaped_memory();
        let mut live_faults = 0;
        let mut ended_faults = 0;
        for process in processes {
            // A process that is exiting has no memory, and so no mark, some time before it is reaped.
            let sum = if process.vsize == 0 { &mut ended_faults } else { &mut live_faults };
            *sum += process.minflt + process.majflt;
            ended_faults += process.cminflt + process.cmajflt;
        }
        let faulted = self.faulted_bytes(reaped_faults + live_faults + ended_faults);
        let faulted_by_ended = if faulted.is_some() { 0 } else { self.newly_faulted(ended_faults) };
        self.peak.so_far(live_mark.max(reaped_mark), faulted, faulted_by_ended)
    }

    /// The most memory that the processes which have ended since the last scan could have had.
    fn newly_faulted(&mut self, ended_faults: u64) -> u64 {
        let huge = peak::huge_page_faults().unwrap_or(0);
        let before = self.faults_at_last_scan.replace((ended_faults, huge));
        let (ended_before, huge_before) = before.unwrap_or((0, huge));
        match ended_faults.saturating_sub(ended_before) {
            0 => 0,
            faults => peak::faulted_bytes(faults, huge.saturating_sub(huge_before)),
        }
    }

    /// Exact, once every process has been reaped. `uncounted_io_bytes` are those that the kernel's
    /// counters lack.
    pub(super) fn usage(&self, uncounted_io_bytes: [u64; 2]) -> Usage {
        let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let reaped_usec =
            reaped.map(|all| (all.user_time() + all.system_time()).num_microseconds() as u64);
        let cpu_usec = self.cgroup.and_then(Cgroup::cpu_usec).or(reaped_usec);
        let (highest_mark, faults) = reaped_memory();
        let faulted = self.faulted_bytes(faults);
        let io = tree::total_io_bytes(self.keeper, &[]);
        Usage {
            cpu_seconds: cpu_usec.map(|usec| usec as f64 / 1e6),
            memory_peak_bytes: Some(self.peak.bytes(highest_mark, faulted)),
            read_bytes: io.map(|[read, _]| read + uncounted_io_bytes[0]),
            written_bytes: io.map(|[_, written]| written + uncounted_io_bytes[1]),
            energy_joules: None,
        }
    }
}
