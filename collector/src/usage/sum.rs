//! Accumulates what a set of jobs held and used in one period.

use anthill_protocol::api::usage::{UsageOrder, UsageRow};

/// The totals for one row. An unknown figure is NaN.
#[derive(Clone, Copy)]
pub(super) struct UsageSum {
    pub(super) jobs: u64,
    pub(super) jobs_started: u64,
    pub(super) allocated: f64,
    /// The part of `allocated` that was on nodes that the cluster has today.
    pub(super) allocated_here: f64,
    pub(super) used: f64,
    /// The CPU time spent spinning in a deadlock, which is not part of `used`.
    pub(super) deadlocked: f64,
    /// The part of `allocated` for which the use is known.
    pub(super) measured: f64,
    pub(super) wasted: f64,
    pub(super) memory: f64,
    pub(super) memory_peak: f64,
    pub(super) gpus: f64,
    pub(super) energy: f64,
    /// How many of the jobs that started have a known wait.
    pub(super) waits: u32,
    pub(super) waited: f64,
    pub(super) longest_wait: f64,
}

pub(super) fn plus(a: f64, b: f64) -> f64 {
    if a.is_nan() {
        b
    } else if b.is_nan() {
        a
    } else {
        a + b
    }
}

pub(super) fn known(value: f64) -> Option<f64> {
    value.is_finite().then(|| (value * 1e6).round() / 1e6)
}

impl UsageSum {
    pub(super) const NONE: Self = Self {
        jobs: 0,
        jobs_started: 0,
        allocated: 0.0,
        allocated_here: 0.0,
        used: f64::NAN,
        deadlocked: f64::NAN,
        measured: f64::NAN,
        wasted: f64::NAN,
        memory: 0.0,
        memory_peak: f64::NAN,
        gpus: 0.0,
        energy: f64::NAN,
        waits: 0,
        waited: 0.0,
        longest_wait: f64::NAN,
    };

    pub(super) fn add(&mut self, other: &Self) {
        self.jobs += other.jobs;
        self.jobs_started += other.jobs_started;
        self.allocated += other.allocated;
        self.allocated_here += other.allocated_here;
        self.used = plus(self.used, other.used);
        self.deadlocked = plus(self.deadlocked, other.deadlocked);
        self.measured = plus(self.measured, other.measured);
        self.wasted = plus(self.wasted, other.wasted);
        self.memory += other.memory;
        self.memory_peak = self.memory_peak.max(other.memory_peak);
        self.gpus += other.gpus;
        self.energy = plus(self.energy, other.energy);
        self.waits += other.waits;
        self.waited += other.waited;
        self.longest_wait = self.longest_wait.max(other.longest_wait);
    }

    /// Turns the sum of one job's parts into the entry for that job. `wait` is set if the job
    /// started in this period.
    pub(super) fn as_one_job(mut self, wait: Option<f64>) -> Self {
        self.wasted = if self.used > self.measured { 0.0 } else { self.measured - self.used };
        self.jobs = 1;
        self.jobs_started = wait.is_some().into();
        let wait = wait.filter(|seconds| !seconds.is_nan());
        self.waits = wait.is_some().into();
        self.waited = wait.unwrap_or(0.0);
        self.longest_wait = wait.unwrap_or(f64::NAN);
        self
    }

    /// The sort key. The highest comes first.
    pub(super) fn weight(&self, ranking: UsageOrder) -> f64 {
        match ranking {
            UsageOrder::Key => 0.0,
            UsageOrder::Allocated => self.allocated,
            UsageOrder::Wasted => self.wasted.max(-1.0),
        }
    }

    pub(super) fn row(
        &self,
        key: String,
        period: Option<String>,
        offered_cpu_seconds: f64,
    ) -> UsageRow {
        UsageRow {
            key,
            keys: Default::default(),
            period,
            jobs: self.jobs,
            jobs_started: self.jobs_started,
            cpu_seconds_allocated: known(self.allocated).unwrap_or(0.0),
            cpu_seconds: known(self.used),
            cpu_seconds_wasted: known(self.wasted),
            cpu_seconds_deadlocked: known(self.deadlocked).filter(|seconds| *seconds > 0.0),
            efficiency: known(self.used / (self.used + self.wasted))
                .filter(|_| self.measured > 0.0),
            memory_byte_seconds_allocated: self.memory.round(),
            memory_peak_bytes: known(self.memory_peak).map(|_| self.memory_peak as u64),
            gpu_seconds_allocated: known(self.gpus).unwrap_or(0.0),
            energy_joules: known(self.energy),
            mean_wait_seconds: known(self.waited / f64::from(self.waits)),
            max_wait_seconds: known(self.longest_wait),
            utilization: known(self.allocated_here / offered_cpu_seconds),
            job: None,
        }
    }
}
