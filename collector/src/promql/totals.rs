//! Sums over all nodes of what their sensors measured, kept for every five minutes.
//!
//! A year of 5,000 nodes is two million overviews, which is too many to read for one page. The sums
//! are therefore computed once and saved. They are only a cache, and a day's are computed again
//! when the day gains samples.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::api::promql::{PromqlData, PromqlError, PromqlQuestion};
use anthill_protocol::encoding::disk;
use jiff::Timestamp;
use parking_lot::Mutex;

use super::PromqlEngine;
use crate::error::Result;
use crate::storage::catalog::HOUR;
use crate::storage::overviews::{DAY, days, seconds_of};
use crate::storage::rollup_columns::BUCKET_SECONDS;
use crate::storage::segment::Resolution;

/// The queries for used CPUs, GPUs and memory, and for the power of CPUs and of GPUs. `STEP` stands
/// for the interval between points.
const QUERIES: [&str; FIGURES] = [
    "sum(rate(anthill_node_cpu_used_seconds_total[STEP]))",
    "sum(anthill_node_gpu_utilization_ratio)",
    "sum(anthill_node_memory_used_bytes)",
    "sum(rate(anthill_node_energy_joules_total[STEP]))",
    "sum(anthill_node_gpu_power_watts)",
];
pub(super) const FIGURES: usize = 5;
/// The sums cover at most this many days, so that one wrong clock does not add decades.
const MAX_DAYS: u64 = 5 * 366;
/// A smaller cluster's sums are quick enough to compute when a user first looks at them.
const MIN_NODES_TO_PRECOMPUTE: usize = 17;
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// How many of the latest points are computed again each time, because their samples may be late.
const UNSETTLED_POINTS: usize = 2;

/// One value for each of [`QUERIES`]. NaN means that no node had the metric.
pub(super) type Point = [f32; FIGURES];

/// The points at the end of each of a day's buckets, as far as they have been computed.
type Days = BTreeMap<u64, Vec<Point>>;

#[derive(Default)]
struct Progress {
    is_loaded: bool,
    /// The version of each day's overviews that its sums were computed from. Zero is the version
    /// that they had when the collector started.
    versions: BTreeMap<u64, u64>,
}

pub(super) struct Totals {
    path: PathBuf,
    days: Mutex<Days>,
    /// Held while the sums are brought up to date.
    progress: tokio::sync::Mutex<Progress>,
    /// Why the last update could not see every sample.
    pub(super) warnings: Mutex<Vec<String>>,
}

impl Totals {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            days: Mutex::default(),
            progress: Default::default(),
            warnings: Mutex::default(),
        }
    }

    /// Calls `visit` with each point in `seconds`, and the start of its bucket.
    pub(super) fn for_each_point(&self, seconds: &Range<i64>, mut visit: impl FnMut(i64, &Point)) {
        for (&day, points) in self.days.lock().range(days(seconds)) {
            let starts = seconds_of(day).step_by(BUCKET_SECONDS as usize);
            for (second, point) in starts.zip(points).filter(|(it, _)| seconds.contains(it)) {
                visit(second, point);
            }
        }
    }
}

impl PromqlEngine {
    /// Evaluates the sums at the end of each of `count` intervals. Returns them with any warnings.
    pub(super) async fn sums(
        self: &Arc<Self>,
        from: i64,
        interval: i64,
        count: usize,
    ) -> Result<(Vec<Point>, Vec<String>), PromqlError> {
        let mut points = vec![[f32::NAN; FIGURES]; count];
        let mut warnings = Vec::new();
        let step_ms = interval * 1000;
        let first_ms = from * 1000 + step_ms;
        for (figure, query) in QUERIES.into_iter().enumerate().filter(|_| count > 0) {
            let query = query.replace("STEP", &format!("{interval}s"));
            let times_ms = first_ms..=first_ms + (count as i64 - 1) * step_ms;
            let request = PromqlQuestion::Range { query, times_ms, step_ms }.into();
            let no_figures = std::future::ready(Default::default());
            let answer = self.run(request, Arc::default(), no_figures, TIME_LIMIT, false).await?;
            warnings.extend(answer.warnings);
            let PromqlData::Matrix(series) = answer.data else { continue };
            for (time_ms, value) in series.into_iter().flat_map(|one| one.points) {
                if let Some(point) = points.get_mut(((time_ms - first_ms) / step_ms) as usize) {
                    point[figure] = value as f32;
                }
            }
        }
        warnings.sort();
        warnings.dedup();
        Ok((points, warnings))
    }

    /// The start of the oldest hour for which this collector has samples or rollups.
    pub(super) async fn first_stored_second(&self) -> Result<Option<i64>> {
        self.store
            .blocking(|store| {
                let [samples, rollups] = [Resolution::Raw, Resolution::Rollup]
                    .map(|resolution| store.samples.segments(resolution).first_hour_from(0));
                let unsealed = store.samples.unsealed().into_iter().map(|it| it.seconds.start);
                let hours = samples?.into_iter().chain(rollups?);
                Ok(hours.map(|hour| hour as i64 * HOUR).chain(unsealed).min())
            })
            .await
    }

    /// Keeps a large cluster's sums ready.
    pub(crate) async fn precompute_totals(self: &Arc<Self>) -> Result<()> {
        if self.queries.mesh.settings().nodes.len() < MIN_NODES_TO_PRECOMPUTE {
            return Ok(());
        }
        self.update_totals().await
    }

    /// Computes the sums that are missing or outdated, newest first.
    pub(crate) async fn update_totals(self: &Arc<Self>) -> Result<()> {
        let totals = &self.totals;
        let mut progress = totals.progress.lock().await;
        if !std::mem::replace(&mut progress.is_loaded, true) {
            let path = totals.path.clone();
            let saved = self.store.blocking(move |_| disk::load::<Days>(&path)).await;
            *totals.days.lock() = saved.ok().flatten().unwrap_or_default();
        }
        let now = Timestamp::now().as_second();
        let first = self.first_stored_second().await?.unwrap_or(now).min(now);
        let wanted = days(&(first.max(now - MAX_DAYS as i64 * DAY)..now));
        totals.days.lock().retain(|day, _| wanted.contains(day));
        let coverage = self.store.overviews.coverage();
        let mut all_warnings = Vec::new();
        let mut has_whole_days = false;
        for day in wanted.rev() {
            let Range { start, end } = seconds_of(day);
            let count = ((end.min(now) - start) / BUCKET_SECONDS) as usize;
            let version = coverage.versions.get(&day).copied().unwrap_or(0);
            let is_outdated = progress.versions.get(&day).copied().unwrap_or(0) != version;
            let known =
                if is_outdated { 0 } else { totals.days.lock().get(&day).map_or(0, Vec::len) };
            if known >= count {
                continue;
            }
            // Until a day has overviews, its sums would read every one of its samples.
            if coverage.is_catching_up && end < now - DAY {
                all_warnings.push(super::timeline::STILL_COMPUTING.into());
                break;
            }
            let kept = known.saturating_sub(UNSETTLED_POINTS);
            let from = start + kept as i64 * BUCKET_SECONDS;
            let (points, warnings) = match self.sums(from, BUCKET_SECONDS, count - kept).await {
                Ok(sums) => sums,
                Err(error) => {
                    all_warnings.push(error.to_string());
                    break;
                }
            };
            // A day that may lack samples is given a version that no overview has, so it is redone.
            progress.versions.insert(day, if warnings.is_empty() { version } else { u64::MAX });
            has_whole_days |= kept == 0 && warnings.is_empty();
            all_warnings.extend(warnings);
            let mut days = totals.days.lock();
            let of_day = days.entry(day).or_default();
            of_day.truncate(kept);
            of_day.extend(points);
        }
        all_warnings.sort();
        all_warnings.dedup();
        *totals.warnings.lock() = all_warnings;
        if !has_whole_days {
            return Ok(());
        }
        let mut days = totals.days.lock().clone();
        days.retain(|day, _| progress.versions.get(day) != Some(&u64::MAX));
        let path = totals.path.clone();
        self.store
            .blocking(move |store| {
                store.disk_guard.admit_records(0)?;
                Ok(disk::save(&path, &days)?)
            })
            .await
    }

    /// Starts an update unless one is running, and returns whether the sums became up to date
    /// within `patience`. The update goes on either way.
    pub(super) async fn refresh_totals(self: &Arc<Self>, patience: Duration) -> bool {
        let is_running = self.totals.progress.try_lock().is_err();
        let engine = self.clone();
        let update = tokio::spawn(async move {
            match is_running {
                true => drop(engine.totals.progress.lock().await),
                false => drop(engine.update_totals().await),
            }
        });
        tokio::time::timeout(patience, update).await.is_ok()
    }

    /// Whether any day of the period that could have sums has none yet.
    pub(super) fn lacks_totals(&self, seconds: &Range<i64>) -> bool {
        let known = self.totals.days.lock();
        days(seconds).any(|day| !known.contains_key(&day))
    }
}
