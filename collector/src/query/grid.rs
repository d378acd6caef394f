//! The evenly spaced times at which a series has points.

use std::ops::Range;

use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::{ApiError, MAX_POINTS_PER_SERIES, Query};
use anthill_protocol::telemetry::points::Points;
use jiff::Timestamp;

use crate::storage::rollup_columns::{BUCKET_SECONDS, bucket_of};

const DEFAULT_SPAN_SECONDS: i64 = 600;

/// A range of Unix seconds, divided into equal intervals.
#[derive(Clone)]
pub(crate) struct Grid {
    pub(crate) seconds: Range<i64>,
    pub(crate) interval: u64,
}

impl Grid {
    /// The grid with the finest interval that gives at most `points` points.
    pub(crate) fn fitting(seconds: Range<i64>, points: u64) -> Self {
        let interval = seconds.end.abs_diff(seconds.start).div_ceil(points).max(1);
        Self { seconds, interval }
    }

    /// Like [`Self::fitting`], but the interval is `step` times a power of two, so that the number
    /// of points can be halved.
    pub(crate) fn doubling(seconds: Range<i64>, points: u64, step: u64) -> Self {
        let Self { seconds, interval } = Self::fitting(seconds, points);
        Self { seconds, interval: interval.div_ceil(step).next_power_of_two() * step }
    }

    /// Aligns the grid to whole rollup buckets if it starts before `watermark`, where no raw
    /// samples remain.
    pub(crate) fn over_rollups(self, watermark: i64) -> Self {
        if self.seconds.start >= watermark || self.seconds.is_empty() {
            return self;
        }
        let interval = self.interval.next_multiple_of(BUCKET_SECONDS as u64);
        Self { seconds: bucket_of(self.seconds.start)..self.seconds.end, interval }
    }

    /// The index of the point that contains `second`.
    #[inline]
    pub(crate) fn index(&self, second: i64) -> usize {
        let since = second.abs_diff(self.seconds.start);
        (if self.interval.is_power_of_two() {
            since >> self.interval.ilog2()
        } else {
            since / self.interval
        }) as usize
    }

    pub(crate) fn points(&self, values: impl Iterator<Item = Option<f64>>) -> Points {
        Points::new(self.seconds.start, self.interval, values)
    }

    pub(crate) fn len(&self) -> usize {
        ((self.seconds.end - self.seconds.start).max(0) as u64).div_ceil(self.interval) as usize
    }
}

pub(super) fn shifted(seconds: &Range<i64>, shift: i64) -> Range<i64> {
    seconds.start.saturating_add(shift)..seconds.end.saturating_add(shift)
}

/// The seconds in which a job may have points. The last is the second after its end.
pub(crate) fn job_span(job: &JobRecord) -> Range<i64> {
    let Some(start) = job.started_at else { return 0..0 };
    let end = job.ended_at.map_or(Timestamp::now().as_second() + 1, |end| end.as_second() + 2);
    start.as_second() + 1..end
}

pub(crate) fn query_grid(query: &Query, run: Option<Range<i64>>) -> Result<Grid, ApiError> {
    // A point belongs to the range if its whole second does.
    let ceiling = |at: Timestamp| at.as_second() + i64::from(at.subsec_nanosecond() > 0);
    let to = query.to.map(ceiling).or(run.as_ref().map(|run| run.end));
    let to = to.unwrap_or(Timestamp::now().as_second() + 1);
    let from =
        query.from.map(ceiling).or(run.map(|run| run.start)).unwrap_or(to - DEFAULT_SPAN_SECONDS);
    if query.from.zip(query.to).is_some_and(|(from, to)| from > to) {
        return Err(ApiError::Invalid("the range ends before it starts".into()));
    }
    let finest = Grid::fitting(from..to.max(from), MAX_POINTS_PER_SERIES);
    match query.interval_seconds {
        Some(interval) if interval < finest.interval => Err(too_many_points(MAX_POINTS_PER_SERIES)),
        Some(interval) => Ok(Grid { interval, ..finest }),
        None => Ok(finest),
    }
}

pub(super) fn too_many_points(limit: u64) -> ApiError {
    ApiError::Invalid(format!(
        "the query would return over {limit} points; ask for a longer interval or a shorter \
         range"
    ))
}
