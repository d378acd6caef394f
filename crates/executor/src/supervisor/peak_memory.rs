//! Estimates a job's peak unreclaimable memory.
//!
//! No single figure from the kernel is right. Periodic checks miss short spikes. A cgroup's peak
//! (the "charged peak") includes page cache. A process's peak resident size (peak RSS) includes
//! mapped files. The peaks of several processes cannot be summed either, since they may occur at
//! different times or share pages.
//!
//! The estimate is therefore the higher of two figures: the highest periodic check, and the highest
//! peak RSS of one process, less the part that may have been mapped files.

use anthill_profiler::process::MemoryUsage;

#[derive(Default)]
pub(super) struct PeakMemory {
    max_checked: u64,
    mapped_files: u64,
    charged_peak: u64,
    /// The charged peak less the page cache, at its highest over all checks.
    uncached: Option<u64>,
    /// Like `uncached`, but only over the checks that found a new charged peak. At those checks,
    /// the peak and the page cache are from about the same moment.
    uncached_at_peak: u64,
    /// `uncached_at_peak` at the last call of [`Self::so_far`].
    uncached_at_last_scan: u64,
    /// The highest spike of a process that ended before any scan could read its peak RSS.
    unobserved_spike: u64,
}

impl PeakMemory {
    pub(super) fn observe(&mut self, memory: MemoryUsage, charged_peak: Option<u64>) {
        self.max_checked = self.max_checked.max(memory.unreclaimable());
        self.mapped_files = self.mapped_files.max(memory.mapped_files);
        if let (Some(charged), Some(cache)) = (charged_peak, memory.cache) {
            let uncached = charged.saturating_sub(cache);
            self.uncached = self.uncached.max(Some(uncached));
            if charged > std::mem::replace(&mut self.charged_peak, charged) {
                self.uncached_at_peak = self.uncached_at_peak.max(uncached);
            }
        }
    }

    pub(super) fn mapped_files(&self) -> u64 {
        self.mapped_files
    }

    /// Returns the estimate. `faulted` is the most anonymous memory that the job's page faults
    /// could have allocated, which is the only evidence where there is no charged peak.
    pub(super) fn bytes(&self, max_peak_rss: u64, faulted: Option<u64>) -> u64 {
        let ceiling = self.uncached.or(faulted).unwrap_or(u64::MAX);
        let less_files = max_peak_rss.saturating_sub(self.mapped_files).min(ceiling);
        let confirmed = max_peak_rss.min(self.uncached_at_peak);
        self.max_checked.max(less_files).max(confirmed)
    }

    /// Returns the estimate for a job that is still running.
    ///
    /// Once a process has been reaped by its parent, its peak RSS is hidden until the supervisor
    /// reaps that parent. Its page faults are visible at once, however. So for the processes that
    /// have ended since the last call, `faulted_by_ended` stands in for the peak RSS. It is the
    /// memory that their faults could have allocated.
    pub(super) fn so_far(
        &mut self,
        max_peak_rss: u64,
        faulted: Option<u64>,
        faulted_by_ended: u64,
    ) -> u64 {
        if self.uncached_at_peak > self.uncached_at_last_scan {
            self.uncached_at_last_scan = self.uncached_at_peak;
            let spike = self.uncached_at_peak.min(faulted_by_ended);
            self.unobserved_spike = self.unobserved_spike.max(spike);
        }
        self.bytes(max_peak_rss, faulted).max(self.unobserved_spike)
    }
}

/// Counts the transparent huge pages allocated by faults on this machine. Each is worth 512
/// ordinary faults.
pub(super) fn huge_page_faults() -> Option<u64> {
    Some(procfs::vmstat().ok()?.get("thp_fault_alloc").map_or(0, |&count| count as u64))
}

/// The most anonymous memory that these faults could have allocated. One fault allocates one
/// anonymous page, whereas it can map many pages of a file.
pub(super) fn faulted_bytes(faults: u64, huge_page_faults: u64) -> u64 {
    let page = procfs::page_size();
    (faults + huge_page_faults * (page / 8)) * page
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each check is (mapped files, page cache, charged peak), and finds 5 bytes of anonymous
    /// memory.
    fn in_cgroup(checks: &[(u64, u64, u64)], peak_rss: u64) -> u64 {
        let mut peak = PeakMemory::default();
        for &(mapped_files, cache, charged) in checks {
            peak.observe(
                MemoryUsage { anon: 5, shmem: 0, cache: Some(cache), mapped_files },
                Some(charged),
            );
        }
        peak.bytes(peak_rss, None)
    }

    #[test]
    fn a_spike_that_no_check_saw_counts_even_after_files_were_mapped_or_deleted() {
        assert_eq!(in_cgroup(&[(0, 0, 5), (0, 0, 600)], 600), 600);
        assert_eq!(in_cgroup(&[(600, 600, 605), (0, 600, 1200)], 605), 600);
        assert_eq!(in_cgroup(&[(0, 900, 905), (0, 0, 905)], 600), 600);
    }

    #[test]
    fn files_do_not_count_whether_or_not_a_check_saw_them() {
        assert_eq!(in_cgroup(&[(0, 0, 5), (0, 600, 605)], 605), 5, "mapped briefly");
        assert_eq!(in_cgroup(&[(600, 600, 605), (0, 0, 605)], 605), 5, "mapped, then deleted");
        assert_eq!(in_cgroup(&[(0, 0, 5), (0, 0, 905)], 5), 5, "written and deleted");
        assert_eq!(
            PeakMemory::default().bytes(600, Some(40)),
            40,
            "mapped briefly, without a cgroup"
        );
    }

    #[test]
    fn page_faults_distinguish_an_ended_processs_spike_from_a_deleted_file() {
        let so_far = |faulted_by_ended: [u64; 2]| {
            let mut peak = PeakMemory::default();
            peak.observe(
                MemoryUsage { anon: 5, cache: Some(0), ..MemoryUsage::default() },
                Some(405),
            );
            faulted_by_ended.map(|faulted| peak.so_far(5, None, faulted))
        };
        assert_eq!(so_far([400, 0]), [400, 400]);
        assert_eq!(so_far([2, 9000]), [5, 5], "later faults say nothing of that peak");
    }
}
