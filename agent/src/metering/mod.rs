//! Tracks the jobs that are running on this node, and adds their series to each sample.

mod attribution;
mod custom_metrics;
mod sleep;

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_executor::attempt::attempt_dir::{AttemptDir, AttemptSpec, SupervisorCommand};
use anthill_executor::usage::job_meter::JobMeter;
use anthill_executor::usage::usage_meter::WatchSpec;
use anthill_plugins::reactions::JobFacts;
use anthill_protocol::job::Usage;
use anthill_protocol::job::launch::Launch;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::{AttemptId, JobId};

use crate::sensors::GpuUser;
use attribution::{EnergyModel, JobAttribution};
use custom_metrics::CustomMetrics;
use sleep::Sleep;

/// How often a job's energy is saved, so that a restarted agent can continue from it.
const ENERGY_SAVE_INTERVAL_SECONDS: i64 = 10;

struct MeteredJob {
    dir: AttemptDir,
    /// The job's start on the boot-time clock.
    start_ms: i64,
    /// `None` for an external job, whose details are known only if a collector has sent them.
    facts: Option<Arc<JobFacts>>,
    meter: JobMeter,
    attribution: JobAttribution,
    custom_metrics: Option<CustomMetrics>,
    sleep: Sleep,
}

impl MeteredJob {
    fn find(dir: AttemptDir) -> Option<Self> {
        let started = dir.start_record().ok()??;
        let AttemptSpec { launch, grant, .. } = dir.spec().ok()?;
        Some(Self {
            start_ms: started.clock_ms,
            facts: Some(facts(&launch)),
            attribution: JobAttribution {
                gpus: grant.gpus,
                clock_ms: Some(started.clock_ms),
                ..saved_attribution(&dir)
            },
            custom_metrics: Some(CustomMetrics::new(started.node_resources.dir.metrics())),
            meter: JobMeter::new(started.supervisor, started.node_resources.cgroup),
            sleep: Sleep::default(),
            dir,
        })
    }

    /// Adds the series that the kernel and the supervisor measure. Returns false and adds nothing
    /// if the job has no processes.
    fn measure(&mut self, job: JobId, sample: &mut Sample) -> bool {
        if self.sleep.is_asleep() && self.sleep.skips_reading() && self.meter.is_idle() {
            for (key, value) in &self.sleep.values {
                sample.put(key.clone(), *value as u64);
            }
            return true;
        }
        let attempt_profile = if self.facts.is_some() {
            self.dir.cached_attempt_profile()
        } else {
            self.dir.attempt_profile()
        };
        if let Some(attempt_profile) = &attempt_profile {
            self.meter.update_from_profile(attempt_profile);
        }
        let first = sample.values.len();
        let has_processes = self.meter.sample(job, sample);
        if let Some(attempt_profile) = attempt_profile.filter(|_| has_processes) {
            self.meter.rank_metrics.sample(job, &attempt_profile, sample);
        }
        self.sleep.note_reading(&sample.values[first..]);
        has_processes
    }

    /// Adds the job's series. Returns false and adds nothing if the job has no processes.
    fn sample(&mut self, job: JobId, sample: &mut Sample) -> bool {
        let cpu_usec = self.meter.sampled_cpu_usec();
        if !self.measure(job, sample) {
            return false;
        }
        let has_run = self.meter.sampled_cpu_usec() != cpu_usec;
        if self.sleep.note_cpu_use(has_run) && self.facts.is_some() {
            self.dir.send_command(SupervisorCommand::Ping);
        }
        let elapsed_ms = (anthill_executor::os::clock::boot_time_ms() - self.start_ms).max(0);
        sample.put(metric::ELAPSED.of_job(job), elapsed_ms as u64);
        if let Some(own) = &mut self.custom_metrics {
            own.sample(job, sample);
        }
        true
    }
}

fn facts(launch: &Launch) -> Arc<JobFacts> {
    let names = (&*launch.user.name, &*launch.name);
    JobFacts::placed(launch.attempt(), names, &launch.resources, &launch.layout.shares).into()
}

fn saved_attribution(dir: &AttemptDir) -> JobAttribution {
    let (joules, cpu_usec) = dir.energy().unzip();
    JobAttribution { joules, cpu_usec: cpu_usec.unwrap_or(0), ..JobAttribution::default() }
}

/// The meters of all jobs on this node, including external ones.
#[derive(Default)]
pub(crate) struct Metering {
    jobs: BTreeMap<AttemptId, MeteredJob>,
    /// The reservations and Slurm jobs that a collector has announced.
    announced: BTreeMap<JobId, Arc<JobFacts>>,
    energy_model: EnergyModel,
    /// The processes that had a GPU open at the last sample.
    pub(crate) gpu_users: Vec<GpuUser>,
    /// The CPU time that jobs used between their last sample and their end. For a short job, that
    /// is all of it.
    unsampled_cpu_usec: u64,
}

impl Metering {
    pub(crate) fn totals(&self) -> Vec<(AttemptId, Usage)> {
        let usage =
            |job: &MeteredJob| Usage { energy_joules: job.attribution.joules, ..job.meter.usage() };
        let attempt = |facts: &JobFacts| AttemptId { job: facts.id, number: facts.attempt };
        self.known().map(|(facts, job)| (attempt(facts), usage(job))).collect()
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = (Arc<JobFacts>, AttemptDir)> {
        self.known().map(|(facts, job)| (facts.clone(), job.dir.clone()))
    }

    fn known(&self) -> impl Iterator<Item = (&Arc<JobFacts>, &MeteredJob)> {
        let all = self.jobs.iter();
        all.filter_map(|(key, job)| {
            Some((job.facts.as_ref().or(self.announced.get(&key.job))?, job))
        })
    }

    pub(crate) fn announce(&mut self, launch: &Launch) {
        self.announced.insert(launch.attempt().job, facts(launch));
    }

    pub(crate) fn forget(&mut self, attempt: AttemptId) {
        self.announced
            .extract_if(attempt.job..=attempt.job, |_, announced| {
                announced.attempt == attempt.number
            })
            .for_each(drop);
    }

    pub(crate) fn announced_attempts(&self) -> Vec<AttemptId> {
        self.announced
            .iter()
            .map(|(&job, facts)| AttemptId { job, number: facts.attempt })
            .collect()
    }

    pub(crate) fn announced_slurm_jobs(&self) -> impl Iterator<Item = JobId> {
        self.announced.keys().copied().filter(|id| !id.is_reservation())
    }

    /// Starts sampling the jobs of these watchers, until [`Self::end`] is called for them.
    pub(crate) fn add_external_jobs<'a>(
        &mut self,
        external: impl Iterator<Item = (AttemptId, &'a AttemptDir, &'a WatchSpec)>,
    ) {
        for (key, dir, spec) in external {
            self.jobs.entry(key).or_insert_with(|| MeteredJob {
                start_ms: spec.start_ms,
                facts: None,
                attribution: JobAttribution {
                    clock_ms: Some(spec.start_ms),
                    ..saved_attribution(dir)
                },
                custom_metrics: None,
                sleep: Sleep::default(),
                meter: JobMeter::for_external_job(spec),
                dir: dir.clone(),
            });
        }
    }

    /// Adds each job's series to `sample`. Returns the unsampled CPU time of the jobs that have
    /// ended since the last call.
    pub(crate) fn sample_jobs(
        &mut self,
        mut running: Vec<(AttemptId, AttemptDir)>,
        sample: &mut Sample,
    ) -> u64 {
        let external = self.jobs.iter().filter(|(_, job)| job.facts.is_none());
        running.extend(external.map(|(&key, job)| (key, job.dir.clone())));
        for (attempt, dir) in running {
            let Some(mut job) = self.jobs.remove(&attempt).or_else(|| MeteredJob::find(dir)) else {
                continue;
            };
            let has_processes = job.sample(attempt.job, sample);
            if !has_processes && job.meter.sampled_cpu_usec() == 0 && job.facts.is_some() {
                // The job is waiting for its other nodes. Drop it for now, since its start time is
                // reset when it begins.
                continue;
            }
            self.jobs.insert(attempt, job);
        }
        std::mem::take(&mut self.unsampled_cpu_usec)
    }

    /// Adds each job's share of GPU use and energy. Call this once the sample has the hardware's
    /// values.
    pub(crate) fn attribute_hardware(&mut self, gpu_users: Vec<GpuUser>, sample: &mut Sample) {
        let uncharged = self
            .jobs
            .values()
            .map(|job| job.meter.sampled_cpu_usec().saturating_sub(job.attribution.cpu_usec));
        self.energy_model.update(sample, uncharged.sum());
        let of_gpus = sample
            .values
            .iter()
            .filter(|(key, _)| !self.jobs.is_empty() && key.metric.starts_with("gpu_"));
        let of_gpus: Vec<_> = of_gpus.cloned().collect();
        for (attempt, MeteredJob { dir, meter, attribution, .. }) in &mut self.jobs {
            attribution.charge_cpu_time(meter.sampled_cpu_usec(), self.energy_model.watts_per_cpu);
            attribution.sample(attempt.job, &meter.pids, (&of_gpus, &gpu_users), sample);
            if let Some(joules) =
                attribution.joules.filter(|_| sample.second % ENERGY_SAVE_INTERVAL_SECONDS == 0)
            {
                dir.save_energy(joules, attribution.cpu_usec);
            }
        }
        self.gpu_users = gpu_users;
    }

    /// Stops metering an attempt, and adds its energy to the supervisor's totals.
    pub(crate) fn end(&mut self, attempt: AttemptId, dir: &AttemptDir, usage: &mut Usage) {
        let job = self.jobs.remove(&attempt);
        let (sampled, mut attribution) = job.map_or_else(
            || (0, saved_attribution(dir)),
            |job| (job.meter.sampled_cpu_usec(), job.attribution),
        );
        if let Some(total) = usage.cpu_seconds.map(|seconds| (seconds * 1e6) as u64) {
            self.unsampled_cpu_usec += total.saturating_sub(sampled);
            attribution.charge_cpu_time(total, self.energy_model.watts_per_cpu);
        }
        usage.energy_joules = attribution.joules;
    }
}
