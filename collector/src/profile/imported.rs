//! Builds a summary from an imported job's metrics, as if they were samples.

use anthill_protocol::api::import::ImportedMetrics;
use anthill_protocol::job::JobRecord;

use super::downsampler::Downsampler;
use super::summary::Summary;
use crate::query::grid::Grid;
use crate::query::imported::{cells, start_of};

pub(crate) fn summary(recording: &ImportedMetrics, job: &JobRecord, grid: Grid) -> Summary {
    let mut downsampler = Downsampler::new(job, grid.clone());
    for (name, metric) in &recording.0 {
        for series in &metric.series {
            let gpu = series.gpu.as_ref().map(|id| format!("gpu {id}"));
            let cells = cells(start_of(job), metric.interval_seconds, series, &grid);
            downsampler.add(name, &series.node, gpu, &cells, None);
        }
    }
    let mut summary = downsampler.finish(false);
    for (name, track) in &mut summary.downsampled.tracks {
        track.unit = recording.0.get(name).map(|metric| metric.unit.clone());
    }
    summary
}
