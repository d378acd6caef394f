//! A job's peak memory need.
//!
//! No one figure from the kernel is right. A cgroup's peak includes page cache, samples miss short
//! spikes, and the processes' own high-water marks cannot be added up, since they may fall at
//! different times or share pages. So the peak is the larger of the highest sample and the highest
//! single mark.

use crate::containment::Memory;

#[derive(Default)]
pub(super) struct Peak {
    sampled_need: u64,
    mapped_files: u64,
}

impl Peak {
    pub(super) fn observe(&mut self, memory: Memory) {
        self.sampled_need = self.sampled_need.max(memory.need());
        self.mapped_files = self.mapped_files.max(memory.mapped_files);
    }

    /// A mark includes mapped files, so those are taken off, and it cannot exceed what the cgroup
    /// was ever charged.
    pub(super) fn bytes(&self, highest_mark: u64, charged_peak: Option<u64>) -> u64 {
        let mark = highest_mark.saturating_sub(self.mapped_files);
        self.sampled_need.max(mark.min(charged_peak.unwrap_or(u64::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spike_that_no_check_saw_is_known_from_its_mark() {
        let mut peak = Peak::default();
        peak.observe(Memory { anon: 20, shmem: 5, cache: Some(900), mapped_files: 10 });
        assert_eq!(peak.bytes(610, None), 600);
        assert_eq!(peak.bytes(610, Some(400)), 400);
        assert_eq!(peak.bytes(15, Some(950)), 25);
    }
}
