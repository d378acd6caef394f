//! Keeps the latest values and sliding windows of one node's series, as far as one script's queries
//! need them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anthill_promql::CounterStep;
use anthill_protocol::JobId;
use anthill_protocol::telemetry::metric::{MetricKind, SeriesKey};
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::telemetry::tally::{Reading, Tally};

use super::queries::{MetricQuery, QueryFunction};

/// A window slides in this many steps, so that a long one costs no more than a short one.
const WINDOW_STEPS: u64 = 10;
/// How long a series that has stopped is remembered. A node's own series are kept longer, unless
/// there are more than [`MAX_RETAINED_SERIES`].
const RETENTION_SECONDS: i64 = 60;
const MAX_RETAINED_SERIES: usize = 256;
/// A series counts as absent only after this long, since a restarted agent's sensors take a moment
/// to report.
const ABSENT_SECONDS: i64 = 10;
/// A distinct NaN, which is the answer for a metric that the subject has never had.
pub(super) const NEVER_SEEN: f64 = f64::from_bits(f64::NAN.to_bits() | 1);

#[derive(Clone, Copy)]
struct Aggregate {
    values: Tally,
    increase: f64,
    /// The time over which `increase` accumulated.
    seconds: f64,
}

/// How much a series has grown since its last value.
#[derive(Clone, Copy)]
struct Growth {
    /// The evaluator's second at the previous value.
    since: i64,
    increase: f64,
    /// The time since the previous value, by the node's clock.
    seconds: f64,
}

impl Aggregate {
    const EMPTY: Self = Self { values: Tally::EMPTY, increase: 0.0, seconds: 0.0 };

    fn plus(mut self, other: &Self) -> Self {
        self.values.merge(&other.values);
        self.increase += other.increase;
        self.seconds += other.seconds;
        self
    }
}

struct Window {
    /// The second since which the series has had no gap as long as the window.
    since: i64,
    /// The last second of the step that `open` covers.
    step_end: i64,
    open: Aggregate,
    /// The completed steps, each with its last second. `closed_total` is their sum.
    closed: VecDeque<(i64, Aggregate)>,
    closed_total: Aggregate,
}

impl Window {
    fn new(now: i64) -> Box<Self> {
        let open = Aggregate::EMPTY;
        let closed_total = Aggregate::EMPTY;
        let closed = VecDeque::new();
        Self { since: now, step_end: i64::MIN, open, closed, closed_total }.into()
    }

    /// Advances the window so that `open` is the step that contains `second`.
    fn move_to(&mut self, second: i64, length: i64) {
        if second > self.step_end {
            self.closed
                .push_back((self.step_end, std::mem::replace(&mut self.open, Aggregate::EMPTY)));
            self.closed.retain(|(end, _)| *end > second - length);
            self.closed_total =
                self.closed.iter().fold(Aggregate::EMPTY, |sum, (_, one)| sum.plus(one));
            self.step_end = second - 1 + (length as u64).div_ceil(WINDOW_STEPS) as i64;
        }
    }

    /// Adds an increase. If the increase spans a gap in the samples, it is spread evenly over the
    /// gap, so that the window includes only the part that falls inside it.
    fn add_growth(&mut self, now: i64, length: i64, growth: Growth) {
        let span = (now - growth.since).max(1);
        let mut first = now + 1 - span.min(length);
        while first <= now {
            self.move_to(first, length);
            let last = self.step_end.min(now);
            let share = (last - first + 1) as f64 / span as f64;
            self.open.increase += share * growth.increase;
            self.open.seconds += share * growth.seconds;
            first = last + 1;
        }
    }

    fn add_value(&mut self, now: i64, length: i64, value: f64) {
        self.move_to(now, length);
        self.open.values.add(&Reading::single(now, (value, 1.0), value));
    }
}

/// One series, as tracked for one query.
pub(super) struct TrackedSeries {
    query: usize,
    pub(super) job: Option<JobId>,
    /// The value of the script's `EACH` label, which distinguishes its subjects.
    pub(super) label_value: Option<String>,
    is_counter: bool,
    /// A gauge's value or a counter's rate. NaN unless the latest sample had the series.
    value: f64,
    /// The last known raw value, with the node's clock and the evaluator's second at that time.
    last: Option<(f64, i64, i64)>,
    window: Option<Box<Window>>,
    key: Box<SeriesKey>,
}

impl TrackedSeries {
    pub(super) fn is_recent(&self, now: i64) -> bool {
        self.last.is_some_and(|(.., then)| now - then <= ABSENT_SECONDS)
    }

    fn is_current(&self) -> bool {
        !self.value.is_nan()
    }

    fn record(&mut self, given: f64, clock_ms: i64, now: i64, length: i64) {
        self.value = f64::NAN;
        if given.is_nan() {
            return;
        }
        let last = self.last.replace((given, clock_ms, now));
        self.window.take_if(|_| last.is_some_and(|(.., then)| now - then > length.max(5)));
        let step = last.map(|(before, then_ms, _)| CounterStep {
            change: given - before,
            interval_ms: clock_ms.saturating_sub(then_ms),
        });
        let rate = step.filter(|step| step.interval_ms > 0).and_then(CounterStep::rate);
        let Some(value) = (if self.is_counter { rate } else { Some(given) }) else { return };
        self.value = value;
        if length == 0 {
            return;
        }
        let window = self.window.get_or_insert_with(|| Window::new(now));
        if let Some((step, (.., since))) = step.zip(last) {
            // The node's clock restarts when it reboots, and the evaluator's is then used instead.
            let seconds = if step.interval_ms > 0 { step.seconds() } else { (now - since) as f64 };
            let increase = step.increase().unwrap_or(0.0);
            window.add_growth(now, length, Growth { since, increase, seconds });
        }
        window.add_value(now, length, self.value);
    }

    fn answer(&self, MetricQuery { function, window_seconds, .. }: &MetricQuery, now: i64) -> f64 {
        let Some(window) = self.window.as_ref().filter(|_| self.is_current()) else {
            return self.value;
        };
        let all = window.closed_total.plus(&window.open);
        let watched = now - window.since + 1;
        match function {
            QueryFunction::Increase => all.increase,
            _ if watched < *window_seconds => f64::NAN,
            QueryFunction::Min => all.values.min,
            QueryFunction::Max => all.values.max,
            QueryFunction::Rate => all.increase / all.seconds,
            _ => all.values.mean().unwrap_or(f64::NAN),
        }
    }
}

/// The tracked series from one source: a node's samples, or its facts.
#[derive(Default)]
pub(super) struct SeriesSet {
    keys: Option<Arc<[SeriesKey]>>,
    clock_ms: Option<i64>,
    /// The second since which there have been readings without a break.
    since: Option<i64>,
    /// Each series with its index in `keys`, unless it has stopped.
    series: Vec<(Option<usize>, TrackedSeries)>,
}

/// The parts of a script that decide which series to track.
#[derive(Clone, Copy)]
pub(super) struct SeriesSelection<'a> {
    pub(super) queries: &'a [MetricQuery],
    pub(super) is_for_jobs: bool,
    pub(super) each: Option<&'a str>,
}

impl SeriesSet {
    pub(super) fn series(&self) -> impl Iterator<Item = &TrackedSeries> + Clone {
        self.series.iter().map(|(_, tracked)| tracked)
    }

    /// Whether the source has been reporting for long enough that a missing series can be called
    /// absent.
    pub(super) fn is_steady(&self, now: i64) -> bool {
        self.since.is_some_and(|since| now - since >= ABSENT_SECONDS)
    }

    /// Discards a job's values, so that an earlier attempt does not affect the current one.
    pub(super) fn forget(&mut self, job: JobId) {
        for (_, tracked) in self.series.iter_mut().filter(|(_, tracked)| tracked.job == Some(job)) {
            tracked.value = f64::NAN;
            tracked.last = None;
            tracked.window = None;
        }
    }

    pub(super) fn update(
        &mut self,
        readings: Option<&Readings>,
        selection: SeriesSelection,
        now: i64,
    ) {
        self.since = readings.and(self.since.or(Some(now)));
        let Some(Readings { clock_ms, keys, values }) = readings else {
            for (_, tracked) in &mut self.series {
                tracked.value = f64::NAN;
            }
            return;
        };
        if self.clock_ms.replace(*clock_ms) == Some(*clock_ms) {
            return;
        }
        if !self.keys.as_ref().is_some_and(|known| Arc::ptr_eq(known, keys)) {
            self.remap_columns(keys, selection, now);
        }
        for (column, tracked) in &mut self.series {
            let given = column.and_then(|column| values.get(column).copied()).unwrap_or(f64::NAN);
            tracked.record(given, *clock_ms, now, selection.queries[tracked.query].window_seconds);
        }
    }

    fn remap_columns(&mut self, keys: &Arc<[SeriesKey]>, selection: SeriesSelection, now: i64) {
        let mut wanted = HashMap::new();
        for (query, asked) in selection.queries.iter().enumerate() {
            let covered =
                keys.iter().enumerate().filter(|(_, key)| asked.covers(key, selection.is_for_jobs));
            wanted.extend(covered.map(|(column, key)| ((query, key.clone()), column)));
        }
        let is_few = self.series.len() <= MAX_RETAINED_SERIES;
        self.series.retain_mut(|(column, tracked)| {
            *column = wanted.remove(&(tracked.query, (*tracked.key).clone()));
            // Each new text of a check is a new series, so the old ones would pile up.
            let is_text = selection.queries[tracked.query].function == QueryFunction::CheckText;
            let is_remembered = is_few && tracked.job.is_none()
                || tracked.last.is_some_and(|(.., then)| now - then < RETENTION_SECONDS);
            column.is_some() || is_remembered && !is_text
        });
        self.series.extend(wanted.into_iter().map(|((query, key), column)| {
            let label_value = selection.each.and_then(|label| key.label(label)).map(Into::into);
            let job = key.job;
            let is_counter = key.kind == MetricKind::Counter;
            let key = key.into();
            (
                Some(column),
                TrackedSeries {
                    query,
                    job,
                    label_value,
                    is_counter,
                    value: f64::NAN,
                    last: None,
                    window: None,
                    key,
                },
            )
        }));
        self.keys = Some(keys.clone());
    }
}

/// The text of the failing check that a script's queries cover, or an empty one. Of several checks,
/// a critical one is preferred, and then the first by name.
pub(super) fn check_text<'a>(
    queries: &[MetricQuery],
    series: impl Iterator<Item = &'a TrackedSeries>,
) -> &'a str {
    const CRITICAL: f64 = 2.0;
    let texts = series.filter(|tracked| {
        queries[tracked.query].function == QueryFunction::CheckText && tracked.is_current()
    });
    let worst = texts.min_by_key(|&tracked| (tracked.value != CRITICAL, &tracked.key.labels));
    worst.and_then(|tracked| tracked.key.label("text")).unwrap_or_default()
}

/// Fills `answers` with the result of each query over a subject's series. NaN means unknown.
pub(super) fn answer<'a>(
    queries: &[MetricQuery],
    series: impl Iterator<Item = &'a TrackedSeries> + Clone,
    (now, is_steady): (i64, bool),
    answers: &mut Vec<f64>,
) {
    answers.clear();
    answers.extend(queries.iter().enumerate().map(|(place, query)| {
        if query.function == QueryFunction::CheckText {
            // No script reads this answer. It is zero because an unknown answer would need the
            // slower engine.
            return 0.0;
        }
        let mut own = series.clone().filter(|tracked| tracked.query == place);
        let mut count = 0.0;
        let mut sum = 0.0;
        let mut min = f64::NAN;
        let mut max = f64::NAN;
        // A series whose window is not yet full makes a sum or a mean unknown, but not a minimum or
        // a maximum.
        for value in own
            .clone()
            .filter(|tracked| tracked.is_current())
            .map(|tracked| tracked.answer(query, now))
        {
            count += 1.0;
            sum += value;
            min = min.min(value);
            max = max.max(value);
        }
        match query.function {
            QueryFunction::Absent if own.any(|tracked| tracked.is_recent(now)) => 0.0,
            QueryFunction::Absent if is_steady => 1.0,
            _ if count == 0.0 && is_steady && own.next().is_none() => NEVER_SEEN,
            _ if count == 0.0 => f64::NAN,
            QueryFunction::Value | QueryFunction::Max => max,
            QueryFunction::Lowest | QueryFunction::Min => min,
            QueryFunction::Avg => sum / count,
            _ => sum,
        }
    }));
}
