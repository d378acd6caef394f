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
            sample.put(SeriesKey { job: Some(job), ..key }, (seconds * 1e3) as u64)
        };
        let effort = &dossier.effort;
        put(metric::CPU_WAIT.of_node(), effort.cpu_wait_seconds);
        put(metric::IO_WAIT.of_node(), effort.io_wait_seconds);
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
