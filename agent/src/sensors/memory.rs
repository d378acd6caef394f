//! Reads memory and swap use, and writes to the page cache.

use std::path::Path;

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::Sensor;
use super::exporter::GroupWriter;
use super::kernel_file::KernelFile;

pub(super) struct Memory {
    meminfo: KernelFile,
    vmstat: KernelFile,
    exported: GroupWriter,
}

impl Memory {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            meminfo: KernelFile::new(root.join("proc/meminfo")),
            vmstat: KernelFile::new(root.join("proc/vmstat")),
            exported: GroupWriter::default(),
        }
    }
}

fn read_vmstat(text: &str, sample: &mut Sample, out: &mut GroupWriter) {
    for line in text.lines() {
        // Most of the lines are not wanted, so they are filtered before they are split.
        let is_exported = match line.as_bytes() {
            [b'p', b'g', b'p', b'g', ..] | [b'p', b's', b'w', b'p', ..] => true,
            [b'p', b'g', ..] => line.contains("fault"),
            _ => line.starts_with("oom_kill"),
        };
        if is_exported && let Some((name, count)) = line.split_once(' ') {
            out.put(format_args!("vmstat_{name}"), &[], count.parse().ok());
        }
        for (name, metric) in [
            ("nr_dirtied ", metric::PAGE_CACHE_DIRTIED),
            ("nr_written ", metric::PAGE_CACHE_FLUSHED),
        ] {
            if let Some(Ok(pages)) = line.strip_prefix(name).map(str::parse::<u64>) {
                sample.put_if_known(metric.of_node(), pages.checked_mul(procfs::page_size()));
            }
        }
    }
}

fn read_meminfo(text: &str, sample: &mut Sample, out: &mut GroupWriter) {
    let mut fields = Vec::new();
    for (name, rest) in text.lines().filter_map(|line| line.split_once(':')) {
        let (number, unit, factor) = match rest.strip_suffix(" kB") {
            Some(number) => (number, "_bytes", 1024),
            None => (rest, "", 1),
        };
        let value = number.trim_ascii().parse::<i64>().ok().and_then(|n| n.checked_mul(factor));
        match name.strip_suffix(')').and_then(|name| name.split_once('(')) {
            Some((list, kind)) => out.put(format_args!("memory_{list}_{kind}{unit}"), &[], value),
            None => out.put(format_args!("memory_{name}{unit}"), &[], value),
        }
        fields.push((name, value));
    }
    let field =
        |wanted: &str| u64::try_from(fields.iter().find(|(name, _)| *name == wanted)?.1?).ok();
    let less = |whole, part| Some(field(whole)?.saturating_sub(field(part)?));
    let shmem = field("Shmem");
    let cache = field("Cached").zip(field("Buffers")).map(|(cached, buffers)| cached + buffers);
    for (metric, bytes) in [
        (metric::MEMORY_TOTAL, field("MemTotal")),
        (metric::MEMORY_USED, less("MemTotal", "MemAvailable")),
        (metric::MEMORY_AVAILABLE, field("MemAvailable")),
        (metric::MEMORY_ANON, field("AnonPages")),
        (metric::MEMORY_SHMEM, shmem),
        (metric::MEMORY_CACHE, cache.map(|bytes| bytes.saturating_sub(shmem.unwrap_or(0)))),
        (metric::SWAP_TOTAL, field("SwapTotal")),
        (metric::SWAP_USED, less("SwapTotal", "SwapFree")),
    ] {
        sample.put_if_known(metric.of_node(), bytes);
    }
}

impl Sensor for Memory {
    fn read(&mut self, sample: &mut Sample) {
        type Reader = fn(&str, &mut Sample, &mut GroupWriter);
        let files: [(_, Reader); 2] =
            [(&mut self.vmstat, read_vmstat), (&mut self.meminfo, read_meminfo)];
        for (file, read) in files {
            file.read(|text| {
                read(text, sample, &mut self.exported);
                Ok(())
            });
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
