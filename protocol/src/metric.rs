//! The built-in metrics, and the key that names one series.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::JobId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Gauge,
    /// Stored as a running total, and read as a rate per second.
    Counter,
}

#[derive(Debug, Clone, Copy)]
pub struct Metric {
    pub name: &'static str,
    pub kind: Kind,
    /// Stored integers count units of ten to this power.
    pub exponent: i8,
}

/// A key describes its own values, so that a collector can serve metrics it has never heard of.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SeriesKey {
    pub metric: Cow<'static, str>,
    pub kind: Kind,
    pub exponent: i8,
    pub job: Option<JobId>,
    pub labels: Vec<(Cow<'static, str>, String)>,
}

/// The exponent of a series whose stored integers are the bits of floats.
const FLOAT_BITS: i8 = i8::MIN;

/// The first release stored the series that come from the profiler with this exponent. No later
/// one may, because the exponent is all that tells its samples from correct ones.
const MISWEIGHTED_EXPONENT: i8 = -3;

impl SeriesKey {
    /// For a value from outside, which may be of any size, and is kept as it was given.
    pub fn external(
        metric: impl Into<Cow<'static, str>>,
        labels: Vec<(Cow<'static, str>, String)>,
    ) -> Self {
        Self { metric: metric.into(), kind: Kind::Gauge, exponent: FLOAT_BITS, job: None, labels }
    }

    pub fn is_external(&self) -> bool {
        self.exponent == FLOAT_BITS
    }

    /// Whether the series is from the first release's profiler, and so is wrong after 20 s.
    pub fn is_misweighted(&self) -> bool {
        self.exponent == MISWEIGHTED_EXPONENT && is_from_profiler(&self.metric)
    }

    /// What a stored integer stands for, in the metric's unit. NaN is unknown.
    #[inline]
    pub fn value(&self, stored: i64) -> f64 {
        match self.exponent {
            FLOAT_BITS => {
                Some(f64::from_bits(stored as u64)).filter(|n| n.is_finite()).unwrap_or(f64::NAN)
            }
            0 => stored as f64,
            // Dividing by a power of ten is exact where multiplying by its inverse is not.
            exponent => stored as f64 / 10_f64.powi(-i32::from(exponent)),
        }
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(label, _)| label == name).map(|(_, value)| &**value)
    }

    pub fn with(mut self, label: &'static str, value: impl ToString) -> Self {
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
        self.of_node().with(label, value)
    }
}

macro_rules! metrics {
    ($($constant:ident = $kind:ident $name:literal, $exponent:literal;)*) => {
        $(pub const $constant: Metric =
            Metric { name: $name, kind: Kind::$kind, exponent: $exponent };)*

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
    INFINIBAND_RECEIVED = Counter "infiniband_received_bytes_per_second", 0;
    INFINIBAND_SENT = Counter "infiniband_sent_bytes_per_second", 0;
    INFINIBAND_ERRORS = Counter "infiniband_errors_per_second", 0;
    INFINIBAND_ACTIVE = Gauge "infiniband_active", 0;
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

/// In the order of [`crate::dossier::TimeSplit::parts`].
pub const OF_TIME_SPLIT: [Metric; 5] = [IN_PROGRAM, IN_MPI, IN_MATHS, IN_LIBRARIES, IN_KERNEL];

/// Whether the metric is derived from samples of the instruction pointer.
pub fn is_from_profiler(name: &str) -> bool {
    OF_TIME_SPLIT.iter().chain([&RANK_WORK]).any(|metric| metric.name == name)
}

const OF_JOBS_ONLY: &[Metric] =
    &[PROCESSES, THREADS, ELAPSED, CPU_WAIT, IO_WAIT, RANK_WORK, GPU_ALLOCATED, ESTIMATED_POWER];
const OF_BOTH: &[Metric] = &[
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

/// In a job's profile, what goes before the name of a whole node's metric, and of that less the
/// job's own part.
pub const WHOLE_NODE: &str = "node_";
pub const OTHERS: &str = "others_";

/// What goes before the name of a metric that a job has published.
pub const PUBLISHED: &str = "app_";

pub fn built_in(name: &str) -> Option<Metric> {
    ALL.iter().copied().find(|metric| metric.name == name)
}

/// Whether Prometheus would take it for a metric's name.
pub fn is_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte))
        && text.starts_with(|c: char| !c.is_ascii_digit())
}

/// Whether it is measured for each job.
pub fn is_of_jobs(name: &str) -> bool {
    !is_of_nodes(name) || OF_BOTH.iter().any(|metric| metric.name == name)
}

/// Whether a node has series of its own under this name.
pub fn is_of_nodes(name: &str) -> bool {
    !name.starts_with(PUBLISHED)
        && !OF_JOBS_ONLY.iter().chain(&OF_TIME_SPLIT).any(|metric| metric.name == name)
}
