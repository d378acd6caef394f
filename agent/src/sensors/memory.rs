//! Memory and swap.

use std::path::Path;

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;
use procfs::{FromBufRead, Meminfo};

use super::Sensor;
use super::source::Source;

pub(super) struct Memory(Source);

impl Memory {
    pub(super) fn new(root: &Path) -> Self {
        Self(Source::new(root.join("proc/meminfo")))
    }
}

impl Sensor for Memory {
    fn read(&mut self, sample: &mut Sample) {
        let Some(info) = self.0.read(|text| Meminfo::from_buf_read(text.as_bytes())) else {
            return;
        };
        let cache = (info.cached + info.buffers).saturating_sub(info.shmem.unwrap_or(0));
        for (metric, bytes) in [
            (metric::MEMORY_TOTAL, Some(info.mem_total)),
            (
                metric::MEMORY_USED,
                info.mem_available.map(|free| info.mem_total.saturating_sub(free)),
            ),
            (metric::MEMORY_AVAILABLE, info.mem_available),
            (metric::MEMORY_ANON, info.anon_pages),
            (metric::MEMORY_SHMEM, info.shmem),
            (metric::MEMORY_CACHE, Some(cache)),
            (metric::SWAP_TOTAL, Some(info.swap_total)),
            (metric::SWAP_USED, Some(info.swap_total.saturating_sub(info.swap_free))),
        ] {
            sample.put_if_known(metric.of_node(), bytes);
        }
    }
}
