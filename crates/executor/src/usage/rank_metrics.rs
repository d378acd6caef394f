//! Converts an attempt profile into the job's series: wait times, where CPU time went, and each
//! rank's work.

use std::collections::HashMap;

use anthill_protocol::JobId;
use anthill_protocol::job::attempt_profile::AttemptProfile;
use anthill_protocol::telemetry::metric::{self, Metric, SeriesKey};
use anthill_protocol::telemetry::sample::Sample;

/// The most ranks of a job on one node that get their own series. Further ranks get only totals.
const MAX_RANK_SERIES: usize = 512;

/// The highest CPU time outside MPI seen so far for each rank. That time is an estimate that can
/// fall, whereas a counter must not.
#[derive(Default)]
pub struct RankMetrics(HashMap<u32, f64>);

impl RankMetrics {
    pub fn sample(&mut self, job: JobId, attempt_profile: &AttemptProfile, sample: &mut Sample) {
        let mut put = |key: SeriesKey, seconds: f64| {
            let stored = seconds * 10_f64.powi(-i32::from(key.exponent));
            sample.put(SeriesKey { job: Some(job), ..key }, stored as u64)
        };
        let breakdown = &attempt_profile.breakdown;
        put(metric::CPU_WAIT.of_node(), breakdown.cpu_wait_seconds);
        put(metric::IO_WAIT.of_node(), breakdown.io_wait_seconds);
        // Skip the figures from a supervisor of the first release, which weighted samples wrongly.
        // Such a supervisor can still be running after an upgrade.
        if !attempt_profile.has_correct_weights {
            return;
        }
        if breakdown.sampled.total() > 0.0 {
            let keys = metric::TIME_SPLIT_METRICS.map(Metric::of_node);
            for (key, seconds) in keys.into_iter().zip(breakdown.sampled.parts()) {
                put(key, seconds);
            }
        }
        for rank in attempt_profile.ranks.iter().take(MAX_RANK_SERIES) {
            let work = self.0.entry(rank.rank).or_default();
            *work = work.max(rank.work_seconds());
            put(metric::RANK_WORK.labelled("rank", rank.rank), *work);
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::attempt_profile::RankUsage;

    use super::*;

    /// Returns the values of the series that come from the profiler.
    fn profiled(ranks: usize, has_correct_weights: bool) -> Vec<f64> {
        let usage = |rank| RankUsage { rank, cpu_seconds: 1.5, ..RankUsage::default() };
        let ranks = (0..ranks as u32).map(usage).collect();
        let mut attempt_profile =
            AttemptProfile { ranks, has_correct_weights, ..AttemptProfile::default() };
        attempt_profile.breakdown.sampled.program_seconds = 2.5;
        let mut sample = Sample { second: 0, clock_ms: 0, values: Vec::new() };
        RankMetrics::default().sample(JobId::new(1), &attempt_profile, &mut sample);
        assert!(!sample.values.iter().any(|(key, _)| key.is_misweighted()));
        sample.values.retain(|(key, _)| metric::is_from_profiler(&key.metric));
        sample.values.iter().map(|(key, stored)| key.value(*stored)).collect()
    }

    #[test]
    fn only_correctly_weighted_samples_become_series() {
        assert_eq!(profiled(1, true), [2.5, 0.0, 0.0, 0.0, 0.0, 1.5]);
        assert!(profiled(1, false).is_empty());
    }

    #[test]
    fn ranks_get_series_up_to_the_limit() {
        for ranks in [MAX_RANK_SERIES, MAX_RANK_SERIES + 1] {
            assert_eq!(
                profiled(ranks, true).len(),
                metric::TIME_SPLIT_METRICS.len() + MAX_RANK_SERIES
            );
        }
    }
}
