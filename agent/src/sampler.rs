//! Takes a sample on every wall-clock second.
//!
//! The sampler has a thread of its own and only queues its samples, so that a busy disk or a slow
//! consumer does not delay sampling.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anthill_executor::os::clock::boot_time_ms;
use anthill_protocol::JobId;
use anthill_protocol::node::Digest;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;
use jiff::Timestamp;

use crate::jobs::attempts::Attempts;
use crate::sensors::{self, NodeSensors};

/// How many samples may queue while the disk is stalled.
const QUEUE_CAPACITY: usize = 300;
/// The shortest time between the first two samples. CPU time comes in ticks of 10 ms, so a rate
/// over a shorter time would be noise.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// What the sampler reads in one second.
pub(crate) struct Round {
    pub(crate) sample: Sample,
    /// node_exporter's series.
    pub(crate) exported: Vec<SeriesGroup>,
    pub(crate) digest: Digest,
}

/// Sampling stops when this is dropped.
pub(crate) struct SamplerGuard {
    _stop: SyncSender<()>,
}

fn until_next_second() -> Duration {
    let past = Timestamp::now().subsec_nanosecond().unsigned_abs();
    Duration::from_secs(1) - Duration::from_nanos(past.into())
}

/// The queue of samples. Adding never waits, and a sample that finds the queue full is counted as
/// lost.
fn sample_queue<T>(count_lost: impl Fn()) -> (impl Fn(T), Receiver<T>) {
    let (queue, samples) = mpsc::sync_channel(QUEUE_CAPACITY);
    let enqueue = move |sample| {
        if queue.try_send(sample).is_err() {
            count_lost();
        }
    };
    (enqueue, samples)
}

/// Starts the sampling thread. `count_lost` is called for each sample that finds the queue full.
pub(crate) fn start(
    attempts: Arc<Attempts>,
    has_exporter_series: bool,
    count_lost: impl Fn() + Send + 'static,
) -> (SamplerGuard, Receiver<Round>) {
    let (stop, stopped) = mpsc::sync_channel(0);
    let (enqueue, samples) = sample_queue::<Round>(count_lost);
    thread::spawn(move || {
        let sensors =
            if has_exporter_series { NodeSensors::with_exporter } else { NodeSensors::new };
        let mut sensors = sensors(Path::new("/"), &anthill_executor::os::paths::hardware_root());
        let offered = attempts.slots.cpus().map(|cpu| cpu.to_string()).collect();
        let mut digest_builder = DigestBuilder { offered, ..DigestBuilder::default() };

        let started = Instant::now();
        let mut last_second = None;
        loop {
            attempts.check_clock();
            let now = Timestamp::now();
            if last_second.replace(now.as_second()) != Some(now.as_second()) {
                let mut sample = Sample {
                    second: now.as_second(),
                    clock_ms: boot_time_ms(),
                    values: Vec::new(),
                };
                anthill_profiler::process::fd_cache::begin_round();
                sensors.begin(&mut sample);
                let unsampled_usec = attempts.sample_jobs(&mut sample);
                let gpu_users = sensors.finish(&mut sample, sensors::BACKGROUND_TIMEOUT);
                attempts.metering.lock().attribute_hardware(gpu_users, &mut sample);
                let digest = digest_builder.digest(&sample, unsampled_usec, now);
                enqueue(Round { sample, exported: sensors.exported(), digest });
            }
            // If the baseline sample came late in its second, delay the first real sample a little
            // into the next.
            let pause =
                until_next_second().max(MIN_SAMPLE_INTERVAL.saturating_sub(started.elapsed()));
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    });
    (SamplerGuard { _stop: stop }, samples)
}

/// Builds the node's digest from each sample. Remembers the last CPU counters of the node (keyed by
/// `None`) and of each job.
#[derive(Default)]
struct DigestBuilder {
    clock_ms: i64,
    cpu_usec: HashMap<Option<JobId>, i64>,
    /// The labels of the CPUs that jobs are pinned to, and their counters' sum.
    offered: HashSet<String>,
    offered_usec: i64,
}

impl DigestBuilder {
    fn digest(&mut self, sample: &Sample, unsampled_usec: u64, now: Timestamp) -> Digest {
        let named = |name| sample.values.iter().filter(move |(key, _)| key.metric == name);
        let cpu_usec: HashMap<_, _> =
            named(metric::CPU_USED.name).map(|(key, usec)| (key.job, *usec)).collect();
        let interval_usec = ((sample.clock_ms - self.clock_ms).max(1) * 1000) as f32;
        let cores = |who: &Option<JobId>| {
            let before = self.cpu_usec.get(who).unwrap_or(&0);
            (cpu_usec[who] - before).max(0) as f32 / interval_usec
        };
        let has_rates = self.cpu_usec.contains_key(&None) && cpu_usec.contains_key(&None);
        let offered = named(metric::CORE_USED.name)
            .filter(|(key, _)| key.labels.iter().any(|(_, cpu)| self.offered.contains(cpu)));
        let offered_usec: i64 = offered.map(|(_, hundredths)| hundredths * 10_000).sum();
        let digest = Digest {
            offered_used_cores: (has_rates && !self.offered.is_empty())
                .then(|| (offered_usec - self.offered_usec).max(0) as f32 / interval_usec),
            taken_at_ms: now.as_millisecond(),
            cpu_used_cores: has_rates.then(|| cores(&None)),
            job_cpu_cores: cpu_usec
                .keys()
                .filter(|who| has_rates && who.is_some())
                .map(cores)
                .sum::<f32>()
                + unsampled_usec as f32 / interval_usec,
            memory_available_bytes: named(metric::MEMORY_AVAILABLE.name)
                .next()
                .map(|(_, n)| *n as u64),
            ..Digest::default()
        };
        self.clock_ms = sample.clock_ms;
        self.cpu_usec = cpu_usec;
        self.offered_usec = offered_usec;
        digest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_300_samples_wait_for_a_stalled_disk_and_the_rest_are_counted_as_lost() {
        for (taken, expected_lost) in [(300, 0), (301, 1)] {
            let lost = std::cell::Cell::new(0);
            let (enqueue, samples) = sample_queue(|| lost.set(lost.get() + 1));
            (0..taken).for_each(enqueue);
            assert!(samples.into_iter().eq(0..300));
            assert_eq!(lost.get(), expected_lost);
        }
    }
}
