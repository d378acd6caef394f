//! A job's peak memory need.
//!
//! No one figure from the kernel is right. Checks miss short spikes. A cgroup's peak includes page
//! cache. A process's high-water mark includes mapped files, and several cannot be added up, since
//! they may fall at different times or share pages. So the peak is the highest check, or the highest
//! single mark as far as other evidence says that it was not files.

use crate::containment::Memory;

#[derive(Default)]
pub(super) struct Peak {
    checked_need: u64,
    mapped_files: u64,
    charged_peak: u64,
    /// The charged peak less the page cache, at its highest over all checks.
    uncached: Option<u64>,
    /// The same, over the checks that found a new peak, when the two figures belong together.
    uncached_at_peak: u64,
    /// `uncached_at_peak` at the last call of [`Self::so_far`].
    uncached_at_last_scan: u64,
    /// The highest spike of a process that ended before any scan could read its mark.
    unmarked_spike: u64,
}

impl Peak {
    pub(super) fn observe(&mut self, memory: Memory, charged_peak: Option<u64>) {
        self.checked_need = self.checked_need.max(memory.need());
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

    /// `faulted` is the most anonymous memory that the job's page faults could have made, which is
    /// the only evidence where there is no charged peak.
    pub(super) fn bytes(&self, highest_mark: u64, faulted: Option<u64>) -> u64 {
        let ceiling = self.uncached.or(faulted).unwrap_or(u64::MAX);
        let less_files = highest_mark.saturating_sub(self.mapped_files).min(ceiling);
        let confirmed = highest_mark.min(self.uncached_at_peak);
        self.checked_need.max(less_files).max(confirmed)
    }

    /// The peak of a job that is still running.
    ///
    /// The kernel hides the mark of a process that its parent has reaped until the keeper reaps that
    /// parent, but shows its page faults at once. `faulted_by_ended` is the memory that the faults
    /// of those that ended since the last call could have made, and stands in for their marks.
    pub(super) fn so_far(
        &mut self,
        highest_mark: u64,
        faulted: Option<u64>,
        faulted_by_ended: u64,
    ) -> u64 {
        if self.uncached_at_peak > self.uncached_at_last_scan {
            self.uncached_at_last_scan = self.uncached_at_peak;
            let spike = self.uncached_at_peak.min(faulted_by_ended);
            self.unmarked_spike = self.unmarked_spike.max(spike);
        }
        self.bytes(highest_mark, faulted).max(self.unmarked_spike)
    }
}

/// Counts the huge pages that faults have made on this machine. Each stands for 512 faults.
pub(super) fn huge_page_faults() -> Option<u64> {
    Some(procfs::vmstat().ok()?.get("thp_fault_alloc").map_or(0, |&count| count as u64))
}

/// A fault makes one anonymous page, where it maps many pages of a file.
pub(super) fn faulted_bytes(faults: u64, huge_page_faults: u64) -> u64 {
    let page = procfs::page_size();
    (faults + huge_page_faults * (page / 8)) * page
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each check is (mapped files, page cache, charged peak), and finds a need of 5.
    fn in_cgroup(checks: &[(u64, u64, u64)], mark: u64) -> u64 {
        let mut peak = Peak::default();
        for &(mapped_files, cache, charged) in checks {
            peak.observe(
                Memory { anon: 5, shmem: 0, cache: Some(cache), mapped_files },
                Some(charged),
            );
        }
        peak.bytes(mark, None)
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
        assert_eq!(Peak::default().bytes(600, Some(40)), 40, "mapped briefly, without a cgroup");
    }

    #[test]
    fn while_a_job_runs_the_faults_of_an_ended_process_tell_its_spike_from_a_deleted_file() {
        let so_far = |faulted_by_ended: [u64; 2]| {
            let mut peak = Peak::default();
            peak.observe(Memory { anon: 5, cache: Some(0), ..Memory::default() }, Some(405));
            faulted_by_ended.map(|faulted| peak.so_far(5, None, faulted))
        };
        assert_eq!(so_far([400, 0]), [400, 400]);
        assert_eq!(so_far([2, 9000]), [5, 5], "later faults say nothing of that peak");
    }
}
