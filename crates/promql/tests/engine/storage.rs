//! A source that holds its series in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anthill_promql::{Error, Labels, Limits, Rollups, Samples, Selection, Sink, Source};

pub(crate) const AMPLE: Limits = Limits { samples: 100_000_000, memory_bytes: 1 << 28 };

#[derive(Default)]
pub(crate) struct Storage {
    pub(crate) series: BTreeMap<Labels, BTreeMap<i64, f64>>,
    pub(crate) rollups: Option<Rollups<'static>>,
    /// The series that a script gave native histograms, and whether a query has selected one.
    pub(crate) histograms: BTreeSet<Labels>,
    pub(crate) has_selected_histogram: AtomicBool,
    /// The query's time is up once it has asked this many times.
    pub(crate) cancel_after: Option<usize>,
    pub(crate) time_checks: AtomicUsize,
}

impl Source for Storage {
    fn select(&self, selection: &Selection<'_>, sink: &Sink<'_>) -> Result<(), Error> {
        if self.histograms.iter().any(|labels| selection.selector.matches(labels)) {
            self.has_selected_histogram.store(true, Relaxed);
        }
        let margin_ms = self.rollups.map_or(0, |rollups| 2 * rollups.interval_ms);
        let wanted = selection.times_ms.start() - margin_ms..=*selection.times_ms.end();
        // The order is reversed, so that no test passes only because its series came sorted.
        for (labels, samples) in self.series.iter().rev() {
            if selection.selector.matches(labels) {
                let (times_ms, values): (Vec<i64>, Vec<f64>) =
                    samples.range(wanted.clone()).unzip();
                let skipped = samples.range(..wanted.start()).count();
                let rollups = self.rollups.map(|all| Rollups {
                    counts: all.counts.get(skipped..).unwrap_or_default(),
                    ..all
                });
                sink(labels.clone(), Samples { times_ms: &times_ms, values: &values, rollups })?;
            }
        }
        Ok(())
    }

    fn is_cancelled(&self) -> bool {
        self.cancel_after.is_some_and(|limit| self.time_checks.fetch_add(1, Relaxed) >= limit)
    }
}
