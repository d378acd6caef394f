//! Derives an attempt's usage curves from its summary and its suspensions.

use std::ops::Range;

use anthill_protocol::job::JobRecord;
use anthill_protocol::telemetry::downsampled::{DownsampledSeries, Track};
use anthill_protocol::telemetry::metric;
use jiff::Timestamp;

use crate::storage::curves::{Curve, TOLERANCE, UsageCurves};

/// An attempt's run, with its suspensions, in Unix milliseconds.
pub(super) struct Run {
    span_ms: Range<i64>,
    suspensions: Vec<Range<i64>>,
}

impl Run {
    /// Pairs an attempt's span with the job's suspensions, which are recorded only for its last
    /// attempt.
    pub(super) fn new(job: &JobRecord, span_ms: Range<i64>) -> Self {
        let suspension = |(from, to): (Timestamp, Option<Timestamp>)| {
            from.as_millisecond()..to.map_or(i64::MAX, Timestamp::as_millisecond)
        };
        Self { span_ms, suspensions: job.suspensions().into_iter().map(suspension).collect() }
    }

    /// How long the attempt had run by `at_ms`, excluding suspensions.
    fn running_ms(&self, at_ms: i64) -> f64 {
        let start = self.span_ms.start;
        let end = at_ms.min(self.span_ms.end).max(start);
        let suspended =
            self.suspensions.iter().map(|one| (one.end.min(end) - one.start.max(start)).max(0));
        (end - start - suspended.sum::<i64>()) as f64
    }

    pub(super) fn held(&self) -> Curve {
        let edges = self.suspensions.iter().flat_map(|one| [one.start, one.end]);
        let readings = Vec::from_iter(edges.map(|at| (at, self.running_ms(at))));
        Curve::through(&readings, &self.span_ms, self.running_ms(self.span_ms.end), 0.0)
    }

    /// Builds a curve by summing a track of rates, whose first point begins at `from_ms`. If
    /// `total` is known, whatever the samples do not account for is spread over the points that
    /// have none. Otherwise those points get the mean rate of the rest.
    fn curve(
        &self,
        track: Option<&Track>,
        downsampled: &DownsampledSeries,
        from_ms: i64,
        total: Option<f64>,
    ) -> Curve {
        let Some(track) = track else { return Curve::default() };
        let step_ms = downsampled.interval_seconds as i64 * 1000;
        let points = Vec::from_iter((0..downsampled.points).map(|point| {
            let end_ms = from_ms + (point as i64 + 1) * step_ms;
            let seconds = (self.running_ms(end_ms) - self.running_ms(end_ms - step_ms)) / 1000.0;
            (end_ms, seconds, rate_of_all(track, point))
        }));
        let known: f64 =
            points.iter().filter_map(|(_, seconds, rate)| Some(seconds * (*rate)?)).sum();
        let known_seconds: f64 =
            points.iter().filter_map(|(_, seconds, rate)| rate.and(Some(seconds))).sum();
        let gap_seconds: f64 =
            points.iter().filter(|(.., rate)| rate.is_none()).map(|one| one.1).sum();
        let gap_rate = match total {
            Some(total) => (total - known).max(0.0) / gap_seconds.max(1.0),
            None => known / known_seconds.max(1.0),
        };
        let mut so_far = 0.0;
        let readings = Vec::from_iter(points.iter().map(|(end_ms, seconds, rate)| {
            so_far += seconds * rate.unwrap_or(gap_rate);
            (*end_ms, so_far)
        }));
        Curve::through(&readings, &self.span_ms, so_far, TOLERANCE)
    }

    pub(super) fn curves_from_summary(
        &self,
        job: &JobRecord,
        downsampled: &DownsampledSeries,
    ) -> UsageCurves {
        // A sample's rate describes the second before it.
        let from_ms = (downsampled.from - 1) * 1000;
        let curve = |name: &str, total| {
            self.curve(downsampled.tracks.get(name), downsampled, from_ms, total)
        };
        UsageCurves {
            start_ms: self.span_ms.start,
            held: self.held(),
            cpu: curve(metric::CPU_USED.name, job.usage.cpu_seconds),
            energy: curve(metric::ESTIMATED_POWER.name, job.usage.energy_joules),
        }
    }

    /// `downsampled` must have one track: an imported job's CPU use, in any unit.
    pub(super) fn curves_from_import(&self, downsampled: &DownsampledSeries) -> UsageCurves {
        let cpu = self.curve(
            downsampled.tracks.values().next(),
            downsampled,
            downsampled.from * 1000,
            None,
        );
        UsageCurves { start_ms: self.span_ms.start, cpu, ..UsageCurves::default() }
    }
}

/// The rate summed over the job's nodes, allowing for rows that are the mean of several.
fn rate_of_all(track: &Track, point: usize) -> Option<f64> {
    if track.rows.is_empty() {
        return track.median.get(point)?.map(f64::from);
    }
    let rates = track.rows.iter().filter_map(|row| row.values.get(point)?.map(f64::from));
    let nodes_per_row = (track.members as f64 / track.rows.len() as f64).max(1.0);
    Some(rates.reduce(|sum, rate| sum + rate)? * nodes_per_row)
}
