//! Measures a running job's CPU time, memory and I/O, with or without a cgroup.

use std::time::Instant;

use anthill_profiler::process::{MemoryUsage, thread_cpu_time, tree};
use anthill_protocol::JobId;
use anthill_protocol::job::Usage;
use anthill_protocol::job::attempt_profile::AttemptProfile;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use procfs::process::Stat;

use super::memory_scan::MemoryScanner;
use super::rank_metrics::RankMetrics;
use super::usage_meter::{UsageMeter, WatchSpec};
use crate::containment::Cgroup;

/// Scanning processes is expensive, so it may use at most one CPU's time divided by this.
const SCAN_COST_DIVISOR: u32 = 25;

/// Measures one job on this node, and remembers enough to keep its counters monotonic.
pub struct JobMeter {
    supervisor: i32,
    cgroup: Option<Cgroup>,
    /// Set for an external job, whose processes do not descend from a supervisor.
    usage_meter: Option<UsageMeter>,
    memory_scanner: MemoryScanner,
    /// The highest CPU time seen. A sum over processes can dip when one is reaped during the scan.
    cpu_usec: u64,
    io_bytes: [u64; 2],
    peak_bytes: Option<u64>,
    /// The peak that the supervisor reports, which includes spikes between samples.
    supervisors_peak_bytes: Option<u64>,
    /// The I/O that the kernel's counters miss, as the supervisor estimates it.
    uncounted_io_bytes: [u64; 2],
    pub rank_metrics: RankMetrics,
    /// The job's processes at the last sample.
    pub pids: Vec<i32>,
}

/// Runs `work`, and returns its result with the earliest time at which it may run again within the
/// CPU budget.
pub(crate) fn run_throttled<T>(work: impl FnOnce() -> T) -> (T, Instant) {
    let before = thread_cpu_time();
    let done = work();
    (done, Instant::now() + thread_cpu_time().saturating_sub(before) * SCAN_COST_DIVISOR)
}

impl JobMeter {
    pub fn new(supervisor: i32, cgroup: Option<Cgroup>) -> Self {
        Self {
            supervisor,
            cgroup,
            usage_meter: None,
            memory_scanner: MemoryScanner::default(),
            cpu_usec: 0,
            io_bytes: [0; 2],
            peak_bytes: None,
            supervisors_peak_bytes: None,
            uncounted_io_bytes: [0; 2],
            rank_metrics: RankMetrics::default(),
            pids: Vec::new(),
        }
    }

    pub fn for_external_job(spec: &WatchSpec) -> Self {
        Self {
            usage_meter: Some(UsageMeter::new(spec)),
            ..Self::new(0, spec.process_set.counters().cloned())
        }
    }

    pub fn sampled_cpu_usec(&self) -> u64 {
        self.cpu_usec
    }

    /// Whether the job has used no CPU time since the last sample. Only a cgroup can tell cheaply,
    /// so this is false without one.
    pub fn is_idle(&self) -> bool {
        let own_cgroup = self.cgroup.as_ref().filter(|_| self.usage_meter.is_none());
        own_cgroup.and_then(Cgroup::cpu_usec) == Some(self.cpu_usec)
    }

    /// Copies the figures that only the supervisor can measure.
    pub fn update_from_profile(&mut self, attempt_profile: &AttemptProfile) {
        self.supervisors_peak_bytes = attempt_profile.memory_peak_bytes;
        self.uncounted_io_bytes = attempt_profile.uncounted_io_bytes;
    }

    /// The job's totals as of the last sample.
    pub fn usage(&self) -> Usage {
        let [read_bytes, written_bytes] = self.io_bytes.map(Some);
        Usage {
            cpu_seconds: Some(self.cpu_usec as f64 / 1e6),
            memory_peak_bytes: self.peak_bytes.max(self.supervisors_peak_bytes),
            read_bytes,
            written_bytes,
            energy_joules: None,
        }
    }

    pub(crate) fn memory(&mut self) -> Option<MemoryUsage> {
        if let Some(cgroup) = &self.cgroup {
            return cgroup.memory();
        }
        let supervisor = self.supervisor;
        self.memory_scanner.scan(|| tree::memory(&tree::descendants(supervisor)))
    }

    /// Returns the job's live processes, and the CPU time of both its live and its ended ones.
    fn scan(&mut self) -> Option<(Vec<Stat>, Option<u64>)> {
        if let Some(usage_meter) = &mut self.usage_meter {
            return Some((usage_meter.scan(), Some(usage_meter.cpu_usec())));
        }
        if let Some(cgroup) = &self.cgroup {
            let cpu_usec = cgroup.cpu_usec();
            return Some((
                cgroup.processes().into_iter().filter_map(tree::stat).collect(),
                cpu_usec,
            ));
        }
        let supervisor = tree::stat(self.supervisor)?;
        let processes = tree::descendants(self.supervisor);
        let cpu_usec = tree::total_cpu_usec(&supervisor, &processes);
        Some((processes, Some(cpu_usec)))
    }

    /// Adds the job's series to `sample`. Returns false and adds nothing if the job has no
    /// processes, unless it is a reservation.
    pub fn sample(&mut self, job: JobId, sample: &mut Sample) -> bool {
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
        let io_bytes = match &self.usage_meter {
            Some(usage_meter) => Some(usage_meter.io_bytes()),
            None => tree::total_io_bytes(self.supervisor, &processes),
        };
        let mut memory = self.cgroup.as_ref().and_then(Cgroup::memory);
        // An external job's cgroup may lack the memory controller.
        if memory.is_none() && (self.cgroup.is_none() || self.usage_meter.is_some()) {
            let processes = processes.clone();
            memory = self.memory_scanner.scan_promptly(move || tree::memory(&processes));
        }
        if let Some(counted) = io_bytes {
            let [read, written] = [0, 1].map(|n| counted[n] + self.uncounted_io_bytes[n]);
            self.io_bytes = [self.io_bytes[0].max(read), self.io_bytes[1].max(written)];
            put(metric::IO_READ, Some(self.io_bytes[0]));
            put(metric::IO_WRITTEN, Some(self.io_bytes[1]));
        }
        if let Some(memory) = memory {
            self.peak_bytes = self.peak_bytes.max(Some(memory.unreclaimable()));
            put(metric::MEMORY_USED, Some(memory.unreclaimable()));
            put(metric::MEMORY_ANON, Some(memory.anon));
            put(metric::MEMORY_SHMEM, Some(memory.shmem));
            put(metric::MEMORY_CACHE, memory.cache);
        }
        self.pids = processes.iter().map(|stat| stat.pid).collect();
        put(metric::PROCESSES, Some(processes.len() as u64));
        put(metric::THREADS, Some(processes.iter().map(|stat| stat.num_threads as u64).sum()));
        for (resource, metric) in crate::containment::pressure::RESOURCES {
            put(metric, self.cgroup.as_ref().and_then(|cgroup| cgroup.stalled_usec(resource)));
        }
        true
    }
}
