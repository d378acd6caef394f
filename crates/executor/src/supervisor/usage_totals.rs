//! Computes a job's total CPU time, peak memory and I/O on this node.

use anthill_profiler::process::{MemoryUsage, tree};
use anthill_protocol::job::Usage;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use procfs::process::Stat;

use super::peak_memory::{self, PeakMemory};
use crate::containment::Cgroup;
use crate::usage::job_meter::JobMeter;

pub(super) struct UsageTotals<'a> {
    cgroup: Option<&'a Cgroup>,
    supervisor: i32,
    meter: JobMeter,
    pub(super) peak: PeakMemory,
    /// The node's count of huge page faults at the job's start. Set only if there is no cgroup peak
    /// to use instead.
    huge_page_faults: Option<u64>,
    /// At the last scan: the faults of the job's ended processes, and the node's huge page faults.
    faults_at_last_scan: Option<(u64, u64)>,
}

/// The highest peak resident size, and the total page faults, of the processes that the supervisor
/// has reaped.
fn reaped_memory() -> (u64, u64) {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or((0, 0), |all| {
        ((all.max_rss() as u64) << 10, (all.minor_page_faults() + all.major_page_faults()) as u64)
    })
}

impl<'a> UsageTotals<'a> {
    pub(super) fn new(supervisor: i32, cgroup: Option<&'a Cgroup>) -> Self {
        let huge_page_faults = cgroup
            .and_then(Cgroup::charged_peak_bytes)
            .map_or_else(peak_memory::huge_page_faults, |_| None);
        Self {
            cgroup,
            supervisor,
            meter: JobMeter::new(supervisor, cgroup.cloned()),
            peak: PeakMemory::default(),
            huge_page_faults,
            faults_at_last_scan: None,
        }
    }

    pub(super) fn check_memory(&mut self) -> MemoryUsage {
        // Read the charged peak first, so that cache that grows between the two reads lowers the
        // estimate instead of raising it.
        let charged_peak = self.cgroup.and_then(Cgroup::charged_peak_bytes);
        let memory = self.meter.memory().unwrap_or_default();
        self.peak.observe(memory, charged_peak);
        memory
    }

    /// The most memory that `faults` page faults could have allocated. Returns `None` where a
    /// cgroup's peak is better evidence.
    fn faulted_bytes(&self, faults: u64) -> Option<u64> {
        let before = self.huge_page_faults?;
        Some(peak_memory::faulted_bytes(
            faults,
            peak_memory::huge_page_faults()?.saturating_sub(before),
        ))
    }

    /// The running job's peak memory. `live_peak_rss` is the highest peak resident size that any
    /// scan has read, and `processes` are the job's current processes.
    pub(super) fn peak_so_far(&mut self, live_peak_rss: u64, processes: &[&Stat]) -> u64 {
        let (reaped_peak_rss, reaped_faults) = reaped_memory();
        let mut live_faults = 0;
        let mut ended_faults = 0;
        for process in processes {
            // An exiting process loses its memory, and so its peak resident size, some time before
            // it is reaped.
            let sum = if process.vsize == 0 { &mut ended_faults } else { &mut live_faults };
            *sum += process.minflt + process.majflt;
            ended_faults += process.cminflt + process.cmajflt;
        }
        let faulted = self.faulted_bytes(reaped_faults + live_faults + ended_faults);
        let faulted_by_ended = if faulted.is_some() { 0 } else { self.newly_faulted(ended_faults) };
        self.peak.so_far(live_peak_rss.max(reaped_peak_rss), faulted, faulted_by_ended)
    }

    /// The most memory that the processes which have ended since the last scan could have had.
    fn newly_faulted(&mut self, ended_faults: u64) -> u64 {
        let huge = peak_memory::huge_page_faults().unwrap_or(0);
        let before = self.faults_at_last_scan.replace((ended_faults, huge));
        let (ended_before, huge_before) = before.unwrap_or((0, huge));
        match ended_faults.saturating_sub(ended_before) {
            0 => 0,
            faults => peak_memory::faulted_bytes(faults, huge.saturating_sub(huge_before)),
        }
    }

    /// The job's totals, which are exact once every process has been reaped. `uncounted_io_bytes`
    /// is the I/O that the kernel's counters miss.
    pub(super) fn usage(&self, uncounted_io_bytes: [u64; 2]) -> Usage {
        let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let reaped_usec =
            reaped.map(|all| (all.user_time() + all.system_time()).num_microseconds() as u64);
        let cpu_usec = self.cgroup.and_then(Cgroup::cpu_usec).or(reaped_usec);
        let (max_peak_rss, faults) = reaped_memory();
        let faulted = self.faulted_bytes(faults);
        let io = tree::total_io_bytes(self.supervisor, &[]);
        Usage {
            cpu_seconds: cpu_usec.map(|usec| usec as f64 / 1e6),
            memory_peak_bytes: Some(self.peak.bytes(max_peak_rss, faulted)),
            read_bytes: io.map(|[read, _]| read + uncounted_io_bytes[0]),
            written_bytes: io.map(|[_, written]| written + uncounted_io_bytes[1]),
            energy_joules: None,
        }
    }
}
