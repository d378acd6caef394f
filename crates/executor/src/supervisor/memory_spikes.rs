//! Finds a rank's or a task's spikes of memory between scans, from the peak resident sizes of its
//! processes.

use std::collections::HashMap;

use anthill_profiler::process::tree::PeakRss;

#[derive(Default)]
pub(super) struct MemorySpikes {
    /// What the last scan read, by pid.
    last_scan: HashMap<i32, PeakRss>,
    pub(super) highest_bytes: u64,
    /// The most that one of the processes has been seen to map. A cgroup's own figure leaves out
    /// the files that something outside it read first.
    pub(super) most_mapped_bytes: u64,
}

impl MemorySpikes {
    /// Takes one scan's readings, each with its process's pid.
    pub(super) fn observe(&mut self, readings: impl IntoIterator<Item = (i32, PeakRss)>) {
        let earlier = std::mem::take(&mut self.last_scan);
        for (pid, rss) in readings {
            let before = earlier.get(&pid);
            // A peak includes the files that were mapped when it was set. Subtracting those that
            // are mapped at a later scan would count a file as memory once it has been unmapped.
            if before.is_none_or(|before| before.bytes != rss.bytes) {
                let files = rss.mapped_files.max(before.map_or(0, |before| before.mapped_files));
                self.highest_bytes = self.highest_bytes.max(rss.bytes.saturating_sub(files));
            }
            self.most_mapped_bytes = self.most_mapped_bytes.max(rss.mapped_files);
            self.last_scan.insert(pid, rss);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each scan reads one process's peak and its mapped files.
    fn highest(scans: &[(u64, u64)]) -> u64 {
        let mut spikes = MemorySpikes::default();
        for &(bytes, mapped_files) in scans {
            spikes.observe([(1, PeakRss { bytes, mapped_files })]);
        }
        assert_eq!(spikes.most_mapped_bytes, 500);
        spikes.highest_bytes
    }

    #[test]
    fn a_file_that_was_unmapped_is_not_a_spike_and_hides_no_later_one() {
        assert_eq!(highest(&[(505, 500), (505, 0), (505, 0)]), 5);
        assert_eq!(highest(&[(505, 500), (506, 0), (506, 0)]), 6);
        assert_eq!(highest(&[(505, 500), (505, 0), (700, 0)]), 700);
    }
}
