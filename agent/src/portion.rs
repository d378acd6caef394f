//! A job's part of what only the whole node or a whole GPU can tell.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::metric::{self, Metric, SeriesKey};
use anthill_protocol::sample::Sample;

use crate::Gpu;
use crate::sensors::GpuUser;

/// A GPU's power is not carried over a longer gap than this.
const LONGEST_STEP_MS: i64 = 5000;

/// The price of CPU time: the energy that the CPUs and memory draw, over the time that any CPU is
/// busy. What an idle node would draw anyway is thus shared among those who use it.
#[derive(Default)]
pub(crate) struct Tariff {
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

impl Tariff {
    /// The node's CPU time comes in ticks, so its jobs' can be more.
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

#[derive(Default)]
pub(crate) struct Portion {
    pub(crate) gpus: Vec<Gpu>,
    /// None until some energy is known.
    pub(crate) joules: Option<f64>,
    /// The CPU time that has been paid for.
    pub(crate) cpu_usec: u64,
    pub(crate) clock_ms: Option<i64>,
}

impl Portion {
    pub(crate) fn pay(&mut self, cpu_usec: u64, watts_per_cpu: Option<f64>) {
        if let Some(watts) = watts_per_cpu {
            *self.joules.get_or_insert(0.0) +=
                cpu_usec.saturating_sub(self.cpu_usec) as f64 / 1e6 * watts;
            self.cpu_usec = self.cpu_usec.max(cpu_usec);
        }
    }

    /// A GPU is the job's if it was given it, with or without a process on it. On a node that gives
    /// out none, it is the job's while only the job's processes use it.
    pub(crate) fn sample(
        &mut self,
        job: JobId,
        pids: &[i32],
        (node, users): (&[(SeriesKey, i64)], &[GpuUser]),
        sample: &mut Sample,
    ) {
        let named = |gpu: &Gpu| {
            let is_it = |key: &&SeriesKey| {
                key.label("device").is_some_and(|name| gpu.device.ends_with(name))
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
                sample.put_if_known(metric.of_job(job).with("gpu", gpu), value)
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
                        milliwatts as f64 * step_ms.min(LONGEST_STEP_MS) as f64 / 1e6;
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
            let mut portion = Portion { clock_ms: Some(0), ..Portion::default() };
            let mut sample = Sample { clock_ms: gap_ms, ..Sample::default() };
            portion.sample(JobId::new(1), &[7], (&node, &users), &mut sample);
            assert_eq!(portion.joules, Some(joules));
        }
    }
}
