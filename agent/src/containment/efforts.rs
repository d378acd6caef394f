//! Turns what a keeper's dossier says into the job's series.

use std::collections::HashMap;

use anthill_protocol::JobId;
use anthill_protocol::dossier::Dossier;
use anthill_protocol::metric::{self, Metric, SeriesKey};
use anthill_protocol::sample::Sample;

/// Beyond so many on one node, ranks get totals and no series.
const MAX_RANK_SERIES: usize = 512;

/// Each rank's CPU time outside MPI. That is an estimate, which can fall, and a counter must not.
#[derive(Default)]
pub(crate) struct Efforts(HashMap<u32, f64>);

impl Efforts {
    pub(crate) fn sample(&mut self, job: JobId, dossier: &Dossier, sample: &mut Sample) {
        let mut put = |key: SeriesKey, seconds: f64| {
            let stored = seconds * 10_f64.powi(-i32::from(key.exponent));
            sample.put(SeriesKey { job: Some(job), ..key }, stored as u64)
        };
        let effort = &dossier.effort;
        put(metric::CPU_WAIT.of_node(), effort.cpu_wait_seconds);
        put(metric::IO_WAIT.of_node(), effort.io_wait_seconds);
        // A keeper of the first release can outlive the agent that started it.
        if !dossier.has_correct_weights {
            return;
        }
        if effort.sampled.total() > 0.0 {
            let keys = metric::OF_TIME_SPLIT.map(Metric::of_node);
            keys.into_iter()
                .zip(effort.sampled.parts())
                .for_each(|(key, seconds)| put(key, seconds));
        }
        for rank in dossier.ranks.iter().take(MAX_RANK_SERIES) {
            let work = self.0.entry(rank.rank).or_default();
            *work = work.max(rank.work_seconds());
            put(metric::RANK_WORK.labelled("rank", rank.rank), *work);
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::dossier::RankUsage;

    use super::*;

    /// The values of the series that come from the profiler.
    fn profiled(ranks: usize, has_correct_weights: bool) -> Vec<f64> {
        let usage = |rank| RankUsage { rank, cpu_seconds: 1.5, ..RankUsage::default() };
        let ranks = (0..ranks as u32).map(usage).collect();
        let mut dossier = Dossier { ranks, has_correct_weights, ..Dossier::default() };
        dossier.effort.sampled.program_seconds = 2.5;
        let mut sample = Sample { second: 0, clock_ms: 0, values: Vec::new() };
        Efforts::default().sample(JobId::new(1), &dossier, &mut sample);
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
            assert_eq!(profiled(ranks, true).len(), metric::OF_TIME_SPLIT.len() + MAX_RANK_SERIES);
        }
    }
}
