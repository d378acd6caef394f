//! How the caller supplies series to a query.

use std::ops::RangeInclusive;

use crate::error::Error;
use crate::labels::Labels;
use crate::selector::Selector;

/// The value that marks the end of a series, so that its last sample is not carried forward. It is
/// the NaN that Prometheus uses for the same purpose.
pub const STALE: f64 = f64::from_bits(0x7ff0_0000_0000_0002);

/// Takes one whole series. Several threads may call it at once.
pub type Sink<'a> = dyn Fn(Labels, Samples<'_>) -> Result<(), Error> + Sync + 'a;

pub trait Source: Sync {
    /// Calls `sink` once for each series that matches, in any order, and stops at its first error.
    /// The sink reduces the samples to the query's steps and keeps none, so the source can reuse
    /// its buffers. The sink also does most of a query's work, so calling it from several threads
    /// evaluates the query in parallel.
    fn select(&self, selection: &Selection<'_>, sink: &Sink<'_>) -> Result<(), Error>;

    /// Whether the query's time is up, or its caller has stopped waiting. This is called roughly
    /// once for each series.
    fn is_cancelled(&self) -> bool;
}

/// The series that one selector needs. All but `selector` and `times_ms` are hints.
#[derive(Clone, Debug)]
pub struct Selection<'a> {
    pub selector: &'a Selector,
    /// The Unix times of the samples that are needed, with offsets and lookback applied.
    pub times_ms: RangeInclusive<i64>,
    /// The query reads windows that end at `times_ms.end()` and at every `step_ms` before it.
    pub step_ms: i64,
    /// The length of each window. Samples that are in no window may be left out.
    pub window_ms: i64,
    pub statistic: Statistic,
}

/// What a query takes from each window, and so which figure of a rollup should stand for the
/// samples that the rollup replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// Only the value at the window's end matters, as in a plain selector.
    Current,
    /// Only the last sample matters, even if the series has ended since.
    Last,
    /// A counter's running total matters.
    Increase,
    Minimum,
    Maximum,
    /// The mean, the sum or the count, for which [`Rollups::counts`] is used.
    Mean,
    /// Every sample matters.
    All,
}

/// The samples of one series, in two columns of equal length.
#[derive(Clone, Copy, Debug, Default)]
pub struct Samples<'a> {
    /// Unix times, strictly ascending. Times outside the selection do no harm.
    pub times_ms: &'a [i64],
    pub values: &'a [f64],
    pub rollups: Option<Rollups<'a>>,
}

/// Says that a series' older samples are rollups, each timed at the end of its interval. A window
/// that is too short to hold enough of them is widened, so the source should also supply the two
/// intervals before the selection.
#[derive(Clone, Copy, Debug)]
pub struct Rollups<'a> {
    pub interval_ms: i64,
    /// The time of the last rollup.
    pub until_ms: i64,
    /// For each of the first samples, how many raw ones it stands for. The rest count as one.
    pub counts: &'a [f64],
}
