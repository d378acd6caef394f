//! Measures a running job, in whichever tier it is.

use std::time::{Duration, Instant};

use anthill_protocol::dossier::Dossier;
use anthill_protocol::job::Usage;
use anthill_protocol::sample::Sample;
use anthill_protocol::{JobId, metric};
use nix::time::ClockId;
use procfs::process::Stat;

use super::efforts::Efforts;
use super::{Cgroup, Memory, tree};
use crate::sensors::pressure;
use crate::shadows::{Gauge, Vigil};

/// Without a cgroup, measuring memory is dear. It may take one part in this many of a CPU.
const MEMORY_COST_SHARE: u32 = 25;

pub(crate) struct Meter {
    keeper: i32,
    cgroup: Option<Cgroup>,
    /// In place of a keeper, for processes that we did not start.
    gauge: Option<Gauge>,
    /// The last measurement of the tree's memory, and until when it must do.
    tree_memory: Option<(Memory, Instant)>,
    /// A sum over processes dips when one is reaped in mid-scan, so the highest is kept.
    cpu_usec: u64,
    io_bytes: [u64; 2],
    peak_bytes: Option<u64>,
    /// From the keeper, which also sees the spikes between our samples.
    keepers_peak_bytes: Option<u64>,
    /// From the keeper: what the kernel's counters lack.
    uncounted_io_bytes: [u64; 2],
    pub(crate) efforts: Efforts,
    /// At the last sample.
    pub(crate) pids: Vec<i32>,
}

/// Does `work`, and says from when it can be afforded again.
pub(crate) fn sparingly<T>(work: impl FnOnce() -> T) -> (T, Instant) {
    let before = thread_cpu_time();
    let done = work();
    (done, Instant::now() + thread_cpu_time().saturating_sub(before) * MEMORY_COST_SHARE)
}

fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

impl Meter {
    pub(crate) fn new(keeper: i32, cgroup: Option<Cgroup>) -> Self {
        Self {
            keeper,
            cgroup,
            gauge: None,
            tree_memory: None,
            cpu_usec: 0,
            io_bytes: [0; 2],
            peak_bytes: None,
            keepers_peak_bytes: None,
            uncounted_io_bytes: [0; 2],
            efforts: Efforts::default(),
            pids: Vec::new(),
        }
    }

    pub(crate) fn of_shadow(vigil: &Vigil) -> Self {
        Self { gauge: Some(Gauge::new(vigil)), ..Self::new(0, vigil.quarry.counters().cloned()) }
    }

    pub(crate) fn sampled_cpu_usec(&self) -> u64 {
        self.cpu_usec
    }

    /// Takes over the figures that only the keeper can measure.
    pub(crate) fn note_dossier(&mut self, dossier: &Dossier) {
        self.keepers_peak_bytes = dossier.memory_peak_bytes;
        self.uncounted_io_bytes = dossier.uncounted_io_bytes;
    }

    /// As of the last sample.
    pub(crate) fn usage(&self) -> Usage {
        let [read_bytes, written_bytes] = self.io_bytes.map(Some);
        Usage {
            cpu_seconds: Some(self.cpu_usec as f64 / 1e6),
            memory_peak_bytes: self.peak_bytes.max(self.keepers_peak_bytes),
            read_bytes,
            written_bytes,
            energy_joules: None,
        }
    }

    pub(crate) fn memory(&mut self) -> Option<Memory> {
        if let Some(cgroup) = &self.cgroup {
            return cgroup.memory();
        }
        let keeper = self.keeper;
        self.now_and_then(|| tree::memory(&tree::descendants(keeper)))
    }

    fn now_and_then(&mut self, measure: impl FnOnce() -> Memory) -> Option<Memory> {
        if self.tree_memory.is_none_or(|(_, until)| Instant::now() >= until) {
            self.tree_memory = Some(sparingly(measure));
        }
        self.tree_memory.map(|(memory, _)| memory)
    }

    /// The job's processes, and the CPU time of all that it has had.
    fn scan(&mut self) -> Option<(Vec<Stat>, Option<u64>)> {
        if let Some(gauge) = &mut self.gauge {
            return Some((gauge.scan(), Some(gauge.cpu_usec())));
        }
        if let Some(cgroup) = &self.cgroup {
            let cpu_usec = cgroup.cpu_usec();
            return Some((
                cgroup.processes().into_iter().filter_map(tree::stat).collect(),
                cpu_usec,
            ));
        }
        let keeper = tree::stat(self.keeper)?;
        let processes = tree::descendants(self.keeper);
        let cpu_usec = tree::cpu_usec(&keeper, &processes);
        Some((processes, Some(cpu_usec)))
    }

    /// Adds the job's series. Returns false, having added none, if a job has no processes.
    pub(crate) fn sample(&mut self, job: JobId, sample: &mut Sample) -> bool {
        let before = self.cpu_usec;
        let dipped = |(_, cpu_usec): &(_, Option<u64>)| cpu_usec.is_some_and(|n| n < before);
        let scan = self.scan().filter(|scan| !dipped(scan)).or_else(|| self.scan());
        let Some((processes, cpu_usec)) =
            scan.filter(|(all, _)| !all.is_empty() || job.is_reservation())
        else {
            return false;
        };
        let mut put =
            |metric: metric::Metric, value| sample.put_if_known(metric.of_job(job), value);

        self.cpu_usec = self.cpu_usec.max(cpu_usec.unwrap_or(0));
        put(metric::CPU_USED, cpu_usec.and(Some(self.cpu_usec)));
        let (io_bytes, memory) = match &self.gauge {
            Some(gauge) => (Some(gauge.io_bytes()), {
                let counted = self.cgroup.as_ref().and_then(Cgroup::memory);
                counted.or_else(|| self.now_and_then(|| tree::memory(&processes)))
            }),
            None => (tree::total_io_bytes(self.keeper, &processes), self.memory()),
        };
        if let Some(counted) = io_bytes {
            let [read, written] = [0, 1].map(|n| counted[n] + self.uncounted_io_bytes[n]);
            self.io_bytes = [self.io_bytes[0].max(read), self.io_bytes[1].max(written)];
            put(metric::IO_READ, Some(self.io_bytes[0]));
            put(metric::IO_WRITTEN, Some(self.io_bytes[1]));
        }
        if let Some(memory) = memory {
            self.peak_bytes = self.peak_bytes.max(Some(memory.need()));
            put(metric::MEMORY_USED, Some(memory.need()));
            put(metric::MEMORY_ANON, Some(memory.anon));
            put(metric::MEMORY_SHMEM, Some(memory.shmem));
            put(metric::MEMORY_CACHE, memory.cache);
        }
        self.pids = processes.iter().map(|stat| stat.pid).collect();
        put(metric::PROCESSES, Some(processes.len() as u64));
        put(metric::THREADS, Some(processes.iter().map(|stat| stat.num_threads as u64).sum()));
        for (resource, metric) in pressure::RESOURCES {
            put(metric, self.cgroup.as_ref().and_then(|cgroup| cgroup.stalled_usec(resource)));
        }
        true
    }
}
