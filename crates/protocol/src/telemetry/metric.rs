//! The built-in metrics, and the key that names one series.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::ids::JobId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MetricKind {
    Gauge,
    /// Stored as a running total, and read as a rate per second.
    Counter,
}

#[derive(Debug, Clone, Copy)]
pub struct Metric {
    pub name: &'static str,
    pub kind: MetricKind,
    /// A stored integer is multiplied by ten to this power to get the value.
    pub exponent: i8,
}

/// Identifies one series. A key includes its kind and scale, so that a collector can serve metrics
/// that it does not know.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SeriesKey {
    pub metric: Cow<'static, str>,
    pub kind: MetricKind,
    pub exponent: i8,
    pub job: Option<JobId>,
    pub labels: Vec<(Cow<'static, str>, String)>,
}

/// A marker exponent: the stored integers are the bit patterns of `f64`s.
const FLOAT_BITS: i8 = i8::MIN;

/// The exponent with which the first release stored the profiler's series, whose values are wrong
/// after a job's first 20 s. Later releases must store those series with another exponent, because
/// nothing else tells the wrong samples from correct ones.
const MISWEIGHTED_EXPONENT: i8 = -3;

/// The prefix of the series that the agent gives under node_exporter's names.
pub const EXPORTER_PREFIX: &str = "node_";
/// The seconds between readings of node_exporter's counters, except for those in
/// `EXPORTED_EVERY_SECOND`.
pub const EXPORTER_INTERVAL_SECONDS: i64 = 5;
/// The series that are read every second, each given as the start of its name after `node_`. They
/// come from files that the agent reads for its own metrics anyway.
const EXPORTED_EVERY_SECOND: &[&str] = &[
    "context_switches",
    "cpu_guest_seconds",
    "cpu_seconds",
    "disk_",
    "filesystem_",
    "forks",
    "intr",
    "load",
    "memory_",
    "network_receive_",
    "network_transmit_",
    "nfs_",
    "pressure_",
    "procs_",
    "rapl_",
    "time_seconds",
    "vmstat_",
];

impl SeriesKey {
    /// A key for a value from an added sensor or a job. Such a value can have any magnitude, so it
    /// is stored as a float.
    pub fn external(
        metric: impl Into<Cow<'static, str>>,
        labels: Vec<(Cow<'static, str>, String)>,
    ) -> Self {
        Self {
            metric: metric.into(),
            kind: MetricKind::Gauge,
            exponent: FLOAT_BITS,
            job: None,
            labels,
        }
    }

    pub fn is_external(&self) -> bool {
        self.exponent == FLOAT_BITS
    }

    /// Whether the series is stored under the name that Prometheus knows it by: a node's series
    /// from an added sensor, or one of node_exporter's. Such a series is stored as a gauge, even if
    /// its value is a running total.
    pub fn has_prometheus_name(&self) -> bool {
        self.job.is_none() && (self.is_external() || self.metric.starts_with(EXPORTER_PREFIX))
    }

    /// The series is read only in the seconds that are multiples of this number. The samples in
    /// between repeat its value, so a rate from two of them would be zero or far too high.
    pub fn interval_seconds(&self) -> i64 {
        let is_fast = |name: &str| EXPORTED_EVERY_SECOND.iter().any(|part| name.starts_with(part));
        match self.metric.strip_prefix(EXPORTER_PREFIX) {
            Some(name) if !self.is_external() && !is_fast(name) => EXPORTER_INTERVAL_SECONDS,
            _ => 1,
        }
    }

    /// Whether the series is from the first release's profiler, and so is wrong after 20 s.
    pub fn is_misweighted(&self) -> bool {
        self.exponent == MISWEIGHTED_EXPONENT && is_from_profiler(&self.metric)
    }

    /// Converts a stored integer to a value in the metric's unit. NaN means unknown.
    #[inline]
    pub fn value(&self, stored: i64) -> f64 {
        match self.exponent {
            FLOAT_BITS => {
                Some(f64::from_bits(stored as u64)).filter(|n| n.is_finite()).unwrap_or(f64::NAN)
            }
            0 => stored as f64,
            // Dividing by a power of ten is exact in cases where multiplying by its inverse is not.
            exponent => stored as f64 / 10_f64.powi(-i32::from(exponent)),
        }
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(label, _)| label == name).map(|(_, value)| &**value)
    }

    pub fn with_label(mut self, label: &'static str, value: impl ToString) -> Self {
        self.labels.push((label.into(), value.to_string()));
        self
    }
}

impl Metric {
    pub fn of_node(self) -> SeriesKey {
        let Self { name, kind, exponent } = self;
        SeriesKey { metric: name.into(), kind, exponent, job: None, labels: Vec::new() }
    }

    pub fn of_job(self, job: JobId) -> SeriesKey {
        SeriesKey { job: Some(job), ..self.of_node() }
    }

    pub fn labelled(self, label: &'static str, value: impl ToString) -> SeriesKey {
        self.of_node().with_label(label, value)
    }
}

macro_rules! metrics {
    ($($constant:ident = $kind:ident $name:literal, $exponent:literal;)*) => {
        $(pub const $constant: Metric =
            Metric { name: $name, kind: MetricKind::$kind, exponent: $exponent };)*

        pub const ALL: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    CPU_USED = Counter "cpu_used_cores", -6;
    CPU_USER = Counter "cpu_user_cores", -6;
    CPU_SYSTEM = Counter "cpu_system_cores", -6;
    CPU_IOWAIT = Counter "cpu_iowait_cores", -6;
    CPU_STEAL = Counter "cpu_steal_cores", -6;
    CORE_USED = Counter "cpu_core_used_ratio", -2;
    LOAD_1 = Gauge "load1", -2;
    LOAD_5 = Gauge "load5", -2;
    LOAD_15 = Gauge "load15", -2;
    MEMORY_TOTAL = Gauge "memory_total_bytes", 0;
    MEMORY_USED = Gauge "memory_used_bytes", 0;
    MEMORY_AVAILABLE = Gauge "memory_available_bytes", 0;
    MEMORY_ANON = Gauge "memory_anon_bytes", 0;
    MEMORY_SHMEM = Gauge "memory_shmem_bytes", 0;
    MEMORY_CACHE = Gauge "memory_cache_bytes", 0;
    SWAP_TOTAL = Gauge "swap_total_bytes", 0;
    SWAP_USED = Gauge "swap_used_bytes", 0;
    PRESSURE_CPU = Counter "pressure_cpu_ratio", -6;
    PRESSURE_MEMORY = Counter "pressure_memory_ratio", -6;
    PRESSURE_IO = Counter "pressure_io_ratio", -6;
    IO_READ = Counter "io_read_bytes_per_second", 0;
    IO_WRITTEN = Counter "io_written_bytes_per_second", 0;
    PAGE_CACHE_DIRTIED = Counter "page_cache_dirtied_bytes_per_second", 0;
    PAGE_CACHE_FLUSHED = Counter "page_cache_flushed_bytes_per_second", 0;
    DISK_READ = Counter "disk_read_bytes_per_second", 0;
    DISK_WRITTEN = Counter "disk_written_bytes_per_second", 0;
    DISK_READS = Counter "disk_reads_per_second", 0;
    DISK_WRITES = Counter "disk_writes_per_second", 0;
    DISK_BUSY = Counter "disk_busy_ratio", -3;
    FILESYSTEM_SIZE = Gauge "filesystem_size_bytes", 0;
    FILESYSTEM_USED = Gauge "filesystem_used_bytes", 0;
    FILESYSTEM_AVAILABLE = Gauge "filesystem_available_bytes", 0;
    FILESYSTEM_STALLED = Gauge "filesystem_stalled", 0;
    NETWORK_RECEIVED = Counter "network_received_bytes_per_second", 0;
    NETWORK_SENT = Counter "network_sent_bytes_per_second", 0;
    INTERFACE_RECEIVED = Counter "interface_received_bytes_per_second", 0;
    INTERFACE_SENT = Counter "interface_sent_bytes_per_second", 0;
    INTERFACE_ERRORS = Counter "interface_errors_per_second", 0;
    GPU_UTILIZATION = Gauge "gpu_utilization_ratio", -2;
    GPU_MEMORY_USED = Gauge "gpu_memory_used_bytes", 0;
    GPU_MEMORY_TOTAL = Gauge "gpu_memory_total_bytes", 0;
    GPU_POWER = Gauge "gpu_power_watts", -3;
    GPU_TEMPERATURE = Gauge "gpu_temperature_celsius", -3;
    GPU_ECC_UNCORRECTED = Counter "gpu_ecc_uncorrected_errors_per_second", 0;
    GPU_ALLOCATED = Gauge "gpu_allocated", 0;
    GPU_LOST = Gauge "gpu_lost", 0;
    INFINIBAND_RECEIVED = Counter "infiniband_received_bytes_per_second", 0;
    INFINIBAND_SENT = Counter "infiniband_sent_bytes_per_second", 0;
    INFINIBAND_ERRORS = Counter "infiniband_errors_per_second", 0;
    INFINIBAND_ACTIVE = Gauge "infiniband_active", 0;
    INFINIBAND_LINK_DOWN = Gauge "infiniband_link_down", 0;
    INFINIBAND_SPEED = Gauge "infiniband_speed_bytes_per_second", 0;
    INFINIBAND_BEST_SPEED = Gauge "infiniband_best_speed_bytes_per_second", 0;
    NFS_READ = Counter "nfs_read_bytes_per_second", 0;
    NFS_WRITTEN = Counter "nfs_written_bytes_per_second", 0;
    NFS_REQUESTS = Counter "nfs_requests_per_second", 0;
    NFS_RETRANSMISSIONS = Counter "nfs_retransmissions_per_second", 0;
    LUSTRE_READ = Counter "lustre_read_bytes_per_second", 0;
    LUSTRE_WRITTEN = Counter "lustre_written_bytes_per_second", 0;
    LUSTRE_METADATA = Counter "lustre_metadata_operations_per_second", 0;
    RAPL_POWER = Counter "rapl_power_watts", -6;
    POWER = Counter "power_watts", -6;
    ESTIMATED_POWER = Counter "estimated_power_watts", -3;
    TEMPERATURE = Gauge "temperature_celsius", -3;
    ECC_CORRECTED = Counter "ecc_corrected_errors_per_second", 0;
    ECC_UNCORRECTED = Counter "ecc_uncorrected_errors_per_second", 0;
    CYCLES = Counter "cpu_cycles_per_second", 0;
    INSTRUCTIONS = Counter "cpu_instructions_per_second", 0;
    CACHE_MISSES = Counter "cpu_cache_misses_per_second", 0;
    SENSOR_UP = Gauge "sensor_up", 0;
    SENSOR_DURATION = Gauge "sensor_duration_seconds", -3;
    CHECK_TEXT = Gauge "check_text", 0;
    PROCESSES = Gauge "processes", 0;
    THREADS = Gauge "threads", 0;
    CPU_WAIT = Counter "cpu_waiting_threads", -3;
    IO_WAIT = Counter "io_waiting_threads", -3;
    IN_PROGRAM = Counter "cpu_program_cores", -2;
    IN_MPI = Counter "cpu_mpi_cores", -2;
    IN_MATHS = Counter "cpu_maths_cores", -2;
    IN_LIBRARIES = Counter "cpu_libraries_cores", -2;
    IN_KERNEL = Counter "cpu_kernel_cores", -2;
    RANK_WORK = Counter "rank_work_cores", -2;
    ELAPSED = Gauge "elapsed_seconds", -3;
    SAMPLES = Gauge "samples", 0;
}

/// The metric for each part of a time split, in the order of [`crate::job::attempt_profile::TimeSplit::parts`].
pub const TIME_SPLIT_METRICS: [Metric; 5] = [IN_PROGRAM, IN_MPI, IN_MATHS, IN_LIBRARIES, IN_KERNEL];

/// Whether the metric is derived from samples of the instruction pointer.
pub fn is_from_profiler(name: &str) -> bool {
    TIME_SPLIT_METRICS.iter().chain([&RANK_WORK]).any(|metric| metric.name == name)
}

const JOB_ONLY_METRICS: &[Metric] =
    &[PROCESSES, THREADS, ELAPSED, CPU_WAIT, IO_WAIT, RANK_WORK, GPU_ALLOCATED, ESTIMATED_POWER];
const JOB_AND_NODE_METRICS: &[Metric] = &[
    CPU_USED,
    MEMORY_USED,
    MEMORY_ANON,
    MEMORY_SHMEM,
    MEMORY_CACHE,
    IO_READ,
    IO_WRITTEN,
    PRESSURE_CPU,
    PRESSURE_MEMORY,
    PRESSURE_IO,
    GPU_UTILIZATION,
    GPU_MEMORY_USED,
    GPU_POWER,
    SAMPLES,
];

/// In a job's profile, the prefix for a metric of the whole node. `OTHERS_PREFIX` is for the same
/// metric minus the job's own part.
pub const NODE_PREFIX: &str = "node_";
pub const OTHERS_PREFIX: &str = "others_";

/// The metric that holds a Nagios check's exit status. It is stored as any added sensor's value is.
pub const CHECK_STATUS: &str = "check_status";

/// The prefix for custom metrics that a job publishes.
pub const CUSTOM_PREFIX: &str = "app_";

pub fn built_in(name: &str) -> Option<Metric> {
    ALL.iter().copied().find(|metric| metric.name == name)
}

/// Whether `text` is a valid Prometheus metric name.
pub fn is_valid_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte))
        && text.starts_with(|c: char| !c.is_ascii_digit())
}

/// Whether the metric is measured for each job.
pub fn is_job_metric(name: &str) -> bool {
    !is_node_metric(name) || JOB_AND_NODE_METRICS.iter().any(|metric| metric.name == name)
}

/// Whether the metric is measured for each node.
pub fn is_node_metric(name: &str) -> bool {
    !name.starts_with(CUSTOM_PREFIX)
        && !JOB_ONLY_METRICS.iter().chain(&TIME_SPLIT_METRICS).any(|metric| metric.name == name)
}
