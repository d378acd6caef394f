//! Follows the jobs that are running here, and adds their series to each sample.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_plugins::reactions::JobFacts;
use anthill_protocol::job::Usage;
use anthill_protocol::launch::Launch;
use anthill_protocol::sample::Sample;
use anthill_protocol::{AttemptId, JobId, metric};

use crate::attempt_dir::{AttemptDir, Brief};
use crate::containment::Meter;
use crate::portion::{Portion, Tariff};
use crate::published::Published;
use crate::sampler;
use crate::sensors::GpuUser;
use crate::shadows::Vigil;

/// Between notes of a job's energy, which a restarted agent goes on from.
const SAVE_EVERY_SECONDS: i64 = 10;

struct Followed {
    dir: AttemptDir,
    /// The clock at the job's start.
    start_ms: i64,
    /// None for a shadow, whose job is known only if a collector has told of it.
    facts: Option<Arc<JobFacts>>,
    meter: Meter,
    portion: Portion,
    published: Option<Published>,
}

impl Followed {
    fn find(dir: AttemptDir) -> Option<Self> {
        let started = dir.started().ok()??;
        let Brief { launch, grant, .. } = dir.brief().ok()?;
        Some(Self {
            start_ms: started.clock_ms,
            facts: Some(facts(&launch)),
            portion: Portion { gpus: grant.gpus, clock_ms: Some(started.clock_ms), ..paid(&dir) },
            published: Some(Published::new(started.traces.dir.metrics())),
            meter: Meter::new(started.keeper, started.traces.cgroup),
            dir,
        })
    }
}

fn facts(launch: &Launch) -> Arc<JobFacts> {
    let names = (&*launch.user.name, &*launch.name);
    JobFacts::placed(launch.attempt(), names, &launch.resources, &launch.layout.shares).into()
}

fn paid(dir: &AttemptDir) -> Portion {
    let (joules, cpu_usec) = dir.energy().unzip();
    Portion { joules, cpu_usec: cpu_usec.unwrap_or(0), ..Portion::default() }
}

#[derive(Default)]
pub(crate) struct Metering {
    jobs: BTreeMap<AttemptId, Followed>,
    /// The reservations, and those of Slurm's jobs, that a collector has told of.
    told: BTreeMap<JobId, Arc<JobFacts>>,
    tariff: Tariff,
    /// At the last sample.
    pub(crate) gpu_users: Vec<GpuUser>,
    /// What jobs used between their last sample and their end, which for a short one is all.
    unsampled_cpu_usec: u64,
}

impl Metering {
    pub(crate) fn totals(&self) -> Vec<(AttemptId, Usage)> {
        let usage =
            |job: &Followed| Usage { energy_joules: job.portion.joules, ..job.meter.usage() };
        let attempt = |facts: &JobFacts| AttemptId { job: facts.id, number: facts.attempt };
        self.known().map(|(facts, job)| (attempt(facts), usage(job))).collect()
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = (Arc<JobFacts>, AttemptDir)> {
        self.known().map(|(facts, job)| (facts.clone(), job.dir.clone()))
    }

    fn known(&self) -> impl Iterator<Item = (&Arc<JobFacts>, &Followed)> {
        let all = self.jobs.iter();
        all.filter_map(|(key, job)| Some((job.facts.as_ref().or(self.told.get(&key.job))?, job)))
    }

    pub(crate) fn follow(&mut self, launch: &Launch) {
        self.told.insert(launch.attempt().job, facts(launch));
    }

    pub(crate) fn forget(&mut self, attempt: AttemptId) {
        self.told
            .extract_if(attempt.job..=attempt.job, |_, told| told.attempt == attempt.number)
            .for_each(drop);
    }

    pub(crate) fn followed(&self) -> impl Iterator<Item = JobId> {
        self.told.keys().copied().filter(|id| !id.is_reservation())
    }

    /// Samples the jobs of these shadows, until they [`Self::end`].
    pub(crate) fn shadow<'a>(
        &mut self,
        shadows: impl Iterator<Item = (AttemptId, &'a AttemptDir, &'a Vigil)>,
    ) {
        for (key, dir, vigil) in shadows {
            self.jobs.entry(key).or_insert_with(|| Followed {
                start_ms: vigil.start_ms,
                facts: None,
                portion: Portion { clock_ms: Some(vigil.start_ms), ..paid(dir) },
                published: None,
                meter: Meter::of_shadow(vigil),
                dir: dir.clone(),
            });
        }
    }

    /// Returns the CPU time that no sample will show, of the jobs that have ended since the last.
    pub(crate) fn read(
        &mut self,
        mut running: Vec<(AttemptId, AttemptDir)>,
        sample: &mut Sample,
    ) -> u64 {
        let shadows = self.jobs.iter().filter(|(_, job)| job.facts.is_none());
        running.extend(shadows.map(|(&key, job)| (key, job.dir.clone())));
        for (attempt, dir) in running {
            let Some(mut job) = self.jobs.remove(&attempt).or_else(|| Followed::find(dir)) else {
                continue;
            };
            let dossier =
                if job.facts.is_some() { job.dir.kept_dossier() } else { job.dir.dossier() };
            if let Some(dossier) = &dossier {
                job.meter.note_dossier(dossier);
            }
            if job.meter.sample(attempt.job, sample) {
                let elapsed_ms = (sampler::clock_ms() - job.start_ms).max(0) as u64;
                sample.put(metric::ELAPSED.of_job(attempt.job), elapsed_ms);
                if let Some(dossier) = dossier {
                    job.meter.efforts.sample(attempt.job, &dossier, sample);
                }
                job.published.iter_mut().for_each(|own| own.sample(attempt.job, sample));
            } else if job.meter.sampled_cpu_usec() == 0 && job.facts.is_some() {
                // It is waiting for its other nodes, and its clock starts when it begins.
                continue;
            }
            self.jobs.insert(attempt, job);
        }
        std::mem::take(&mut self.unsampled_cpu_usec)
    }

    /// Once the sample has the hardware's values too.
    pub(crate) fn apportion(&mut self, gpu_users: Vec<GpuUser>, sample: &mut Sample) {
        let unpaid = self
            .jobs
            .values()
            .map(|job| job.meter.sampled_cpu_usec().saturating_sub(job.portion.cpu_usec));
        self.tariff.update(sample, unpaid.sum());
        let of_gpus = sample
            .values
            .iter()
            .filter(|(key, _)| !self.jobs.is_empty() && key.metric.starts_with("gpu_"));
        let of_gpus: Vec<_> = of_gpus.cloned().collect();
        for (attempt, Followed { dir, meter, portion, .. }) in &mut self.jobs {
            portion.pay(meter.sampled_cpu_usec(), self.tariff.watts_per_cpu);
            portion.sample(attempt.job, &meter.pids, (&of_gpus, &gpu_users), sample);
            if let Some(joules) = portion.joules.filter(|_| sample.second % SAVE_EVERY_SECONDS == 0)
            {
                dir.note_energy(joules, portion.cpu_usec);
            }
        }
        self.gpu_users = gpu_users;
    }

    /// Adds the energy to a keeper's totals.
    pub(crate) fn end(&mut self, attempt: AttemptId, dir: &AttemptDir, usage: &mut Usage) {
        let job = self.jobs.remove(&attempt);
        let (sampled, mut portion) =
            job.map_or_else(|| (0, paid(dir)), |job| (job.meter.sampled_cpu_usec(), job.portion));
        if let Some(total) = usage.cpu_seconds.map(|seconds| (seconds * 1e6) as u64) {
            self.unsampled_cpu_usec += total.saturating_sub(sampled);
            portion.pay(total, self.tariff.watts_per_cpu);
        }
        usage.energy_joules = portion.joules;
    }
}
