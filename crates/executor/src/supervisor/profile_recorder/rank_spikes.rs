//! Finds each rank's spikes of memory between scans, from its processes' peak resident sizes.

use std::collections::HashMap;

use anthill_profiler::process::tree::PeakRss;

#[derive(Default)]
pub(super) struct RankSpikes {
    /// What the last scan read, by pid.
    last_scan: HashMap<i32, PeakRss>,
    highest_bytes: HashMap<u32, u64>,
}

impl RankSpikes {
    /// Takes one scan's readings, each with its process's pid and rank.
    pub(super) fn observe(&mut self, readings: impl IntoIterator<Item = (i32, u32, PeakRss)>) {
        let earlier = std::mem::take(&mut self.last_scan);
        for (pid, rank, rss) in readings {
            let before = earlier.get(&pid);
            // A peak includes the files that were mapped when it was set. Subtracting those that
            // are mapped at a later scan would count a file as memory once it has been unmapped.
            if before.is_none_or(|before| before.bytes != rss.bytes) {
                let files = rss.mapped_files.max(before.map_or(0, |before| before.mapped_files));
                let highest = self.highest_bytes.entry(rank).or_default();
                *highest = rss.bytes.saturating_sub(files).max(*highest);
            }
            self.last_scan.insert(pid, rss);
        }
    }

    pub(super) fn highest_bytes(&self, rank: u32) -> Option<u64> {
        self.highest_bytes.get(&rank).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each scan reads one process's peak and its mapped files.
    fn highest(scans: &[(u64, u64)]) -> Option<u64> {
        let mut spikes = RankSpikes::default();
        for &(bytes, mapped_files) in scans {
            spikes.observe([(1, 0, PeakRss { bytes, mapped_files })]);
        }
        spikes.highest_bytes(0)
    }

    #[test]
    fn a_file_that_was_unmapped_is_not_a_spike_and_hides_no_later_one() {
        assert_eq!(highest(&[(505, 500), (505, 0), (505, 0)]), Some(5));
        assert_eq!(highest(&[(505, 500), (506, 0), (506, 0)]), Some(6));
        assert_eq!(highest(&[(505, 500), (505, 0), (700, 0)]), Some(700));
    }
}
