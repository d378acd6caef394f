//! Reads memory and swap use, and writes to the page cache.

use std::path::Path;

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use procfs::{FromBufRead, Meminfo};

use super::Sensor;
use super::kernel_file::KernelFile;

pub(super) struct Memory {
    meminfo: KernelFile,
    vmstat: KernelFile,
}

impl Memory {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            meminfo: KernelFile::new(root.join("proc/meminfo")),
            vmstat: KernelFile::new(root.join("proc/vmstat")),
        }
    }
}

fn bytes_of_pages(vmstat: &str, name: &str) -> Option<u64> {
    let count = vmstat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    count.parse::<u64>().ok()?.checked_mul(procfs::page_size())
}

impl Sensor for Memory {
    fn read(&mut self, sample: &mut Sample) {
        let writes = self
            .vmstat
            .read(|text| Ok(["nr_dirtied", "nr_written"].map(|name| bytes_of_pages(text, name))));
        let [dirtied, flushed] = writes.unwrap_or_default();
        sample.put_if_known(metric::PAGE_CACHE_DIRTIED.of_node(), dirtied);
        sample.put_if_known(metric::PAGE_CACHE_FLUSHED.of_node(), flushed);
        let Some(info) = self.meminfo.read(|text| Meminfo::from_buf_read(text.as_bytes())) else {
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
