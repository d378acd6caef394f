//! Attributes to each job its share of what can be measured only for a whole node or a whole GPU.

use std::collections::BTreeSet;

use anthill_executor::containment::allocatable::GpuDevice;
use anthill_protocol::JobId;
use anthill_protocol::telemetry::metric::{self, Metric, SeriesKey};
use anthill_protocol::telemetry::sample::Sample;

use crate::sensors::GpuUser;

/// The longest gap between samples over which a GPU's power is integrated.
const MAX_GAP_MS: i64 = 5000;

/// Estimates the power per busy CPU: the energy of the CPUs and memory, divided by the busy CPU
/// time. The node's idle power is thus shared among the jobs that use it.
#[derive(Default)]
pub(crate) struct EnergyModel {
    /// Microjoules and busy microseconds, at the last sample that had both.
    last: Option<(i64, i64)>,
    pub(crate) watts_per_cpu: Option<f64>,
}

fn of_node(sample: &Sample, metric: Metric) -> Option<i64> {
    sample
        .values
        .iter()
        .find(|(key, _)| key.job.is_none() && key.metric == metric.name)
        .map(|(_, value)| *value)
}

impl EnergyModel {
    /// Updates the estimate. The node's CPU time is counted in ticks and can be less than its
    /// jobs', so the larger is used.
    pub(crate) fn update(&mut self, sample: &Sample, jobs_cpu_usec: u64) {
        let Some(now) = of_node(sample, metric::POWER).zip(of_node(sample, metric::CPU_USED))
        else {
            return;
        };
        if let Some(last) = self.last.replace(now) {
            let busy = (now.1 - last.1).max(jobs_cpu_usec as i64);
            self.watts_per_cpu = (busy > 0)
                .then(|| (now.0 - last.0).max(0) as f64 / busy as f64)
                .or(self.watts_per_cpu);
        }
    }
}

/// The GPUs and energy attributed to one job.
#[derive(Default)]
pub(crate) struct JobAttribution {
    pub(crate) gpus: Vec<GpuDevice>,
    /// The energy that the job has used so far. `None` until some energy is known.
    pub(crate) joules: Option<f64>,
    /// The CPU time whose energy has been added to `joules`.
    pub(crate) cpu_usec: u64,
    pub(crate) clock_ms: Option<i64>,
}

impl JobAttribution {
    pub(crate) fn charge_cpu_time(&mut self, cpu_usec: u64, watts_per_cpu: Option<f64>) {
        if let Some(watts) = watts_per_cpu {
            *self.joules.get_or_insert(0.0) +=
                cpu_usec.saturating_sub(self.cpu_usec) as f64 / 1e6 * watts;
            self.cpu_usec = self.cpu_usec.max(cpu_usec);
        }
    }

    /// Adds the job's GPU and energy series.
    ///
    /// An allocated GPU counts as the job's whether or not it has a process on it. Any other GPU
    /// counts as the job's only while no other processes use it.
    pub(crate) fn sample(
        &mut self,
        job: JobId,
        pids: &[i32],
        (node, users): (&[(SeriesKey, i64)], &[GpuUser]),
        sample: &mut Sample,
    ) {
        let named = |gpu: &GpuDevice| {
            let is_it = |key: &&SeriesKey| {
                // A MIG slice has its GPU's device file, but not that GPU's readings.
                !gpu.is_mig_slice()
                    && key.label("device").is_some_and(|name| gpu.device.ends_with(name))
                    || key.label("gpu") == Some(&gpu.id)
            };
            node.iter()
                .map(|(key, _)| key)
                .find(is_it)
                .and_then(|key| key.label("gpu"))
                .unwrap_or(&gpu.id)
                .to_owned()
        };
        let given: BTreeSet<String> = self.gpus.iter().map(named).collect();
        let used = users.iter().filter(|user| pids.contains(&user.pid));
        let step_ms =
            sample.clock_ms - self.clock_ms.replace(sample.clock_ms).unwrap_or(sample.clock_ms);
        for gpu in given.iter().chain(used.clone().map(|user| &user.gpu)).collect::<BTreeSet<_>>() {
            let mut put = |metric: Metric, value| {
                sample.put_if_known(metric.of_job(job).with_label("gpu", gpu), value)
            };
            let whole = |metric: Metric| {
                let found = node
                    .iter()
                    .find(|(key, _)| key.metric == metric.name && key.label("gpu") == Some(gpu));
                found.map(|(_, value)| *value as u64)
            };
            let is_given = given.contains(gpu);
            put(metric::GPU_ALLOCATED, is_given.then_some(1));
            let own_bytes =
                || used.clone().filter(|user| user.gpu == *gpu).map(|user| user.memory_bytes).sum();
            put(
                metric::GPU_MEMORY_USED,
                if is_given { whole(metric::GPU_MEMORY_USED) } else { own_bytes() },
            );
            if is_given || users.iter().all(|user| user.gpu != *gpu || pids.contains(&user.pid)) {
                put(metric::GPU_UTILIZATION, whole(metric::GPU_UTILIZATION));
                put(metric::GPU_POWER, whole(metric::GPU_POWER));
                if let Some(milliwatts) = whole(metric::GPU_POWER) {
                    *self.joules.get_or_insert(0.0) +=
                        milliwatts as f64 * step_ms.min(MAX_GAP_MS) as f64 / 1e6;
                }
            }
        }
        sample.put_if_known(
            metric::ESTIMATED_POWER.of_job(job),
            self.joules.map(|joules| (joules * 1e3) as u64),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpus_power_is_charged_for_at_most_five_seconds_of_a_gap() {
        let node = [(metric::GPU_POWER.labelled("gpu", "a"), 100_000)];
        let users = [GpuUser { pid: 7, gpu: "a".into(), memory_bytes: None }];
        for (gap_ms, joules) in [(1000, 100.0), (5000, 500.0), (3_600_000, 500.0)] {
            let mut attribution = JobAttribution { clock_ms: Some(0), ..JobAttribution::default() };
            let mut sample = Sample { clock_ms: gap_ms, ..Sample::default() };
            attribution.sample(JobId::new(1), &[7], (&node, &users), &mut sample);
            assert_eq!(attribution.joules, Some(joules));
        }
    }
}
