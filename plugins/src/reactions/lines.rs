//! One node's series, as far as one script's terms need them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::metric::{Kind, SeriesKey};
use anthill_protocol::readings::Readings;

use super::terms::{Function, Term};

/// A window moves in so many steps, so that a long one costs no more than a short one.
const STEPS: u64 = 10;
/// How long a series that has stopped is remembered. A node's own are for longer, while they are few.
const KEPT_SECONDS: i64 = 60;
const FEW_LINES: usize = 256;
/// A series is absent only after so long, since a restarted agent's sensors take a moment.
const ABSENT_SECONDS: i64 = 10;
/// The NaN that answers for a metric which the subject has never had.
pub(super) const LACKING: f64 = f64::from_bits(f64::NAN.to_bits() | 1);

#[derive(Clone, Copy)]
struct Tally {
    sum: f64,
    count: f64,
    min: f64,
    max: f64,
    increase: f64,
    /// The time over which `increase` came about.
    seconds: f64,
}

/// How much a series has grown since its last value.
#[derive(Clone, Copy)]
struct Growth {
    /// Our second at that value.
    since: i64,
    increase: f64,
    /// By the node's clock.
    seconds: f64,
}

impl Tally {
    const EMPTY: Self =
        Self { sum: 0.0, count: 0.0, min: f64::NAN, max: f64::NAN, increase: 0.0, seconds: 0.0 };

    fn plus(self, other: &Self) -> Self {
        Self {
            sum: self.sum + other.sum,
            count: self.count + other.count,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            increase: self.increase + other.increase,
            seconds: self.seconds + other.seconds,
        }
    }
}

struct Window {
    /// Since when the series has had no gap as long as the window.
    since: i64,
    /// The last second of the step that `open` is for.
    step_end: i64,
    open: Tally,
    /// Each with its last second, and then their sum.
    closed: VecDeque<(i64, Tally)>,
    settled: Tally,
}

impl Window {
    fn new(now: i64) -> Box<Self> {
        let (open, settled, closed) = (Tally::EMPTY, Tally::EMPTY, VecDeque::new());
        Self { since: now, step_end: i64::MIN, open, closed, settled }.into()
    }

    /// Makes `open` the step that `second` is in.
    fn move_to(&mut self, second: i64, length: i64) {
        if second > self.step_end {
            self.closed.push_back((self.step_end, std::mem::replace(&mut self.open, Tally::EMPTY)));
            self.closed.retain(|(end, _)| *end > second - length);
            self.settled = self.closed.iter().fold(Tally::EMPTY, |sum, (_, one)| sum.plus(one));
            self.step_end = second - 1 + (length as u64).div_ceil(STEPS) as i64;
        }
    }

    /// Growth during a gap is spread evenly over it, so that the window has only its own part.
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
        let one = Tally { sum: value, count: 1.0, min: value, max: value, ..Tally::EMPTY };
        self.open = self.open.plus(&one);
    }
}

pub(super) struct Line {
    term: usize,
    pub(super) job: Option<JobId>,
    /// The value of the label by which the script tells its subjects apart.
    pub(super) part: Option<String>,
    is_counter: bool,
    /// A gauge's, or a counter's rate. NaN unless the latest sample had it.
    value: f64,
    /// The last that was known, as it was given, with the node's clock and our second.
    last: Option<(f64, i64, i64)>,
    window: Option<Box<Window>>,
    key: Box<SeriesKey>,
}

impl Line {
    pub(super) fn is_recent(&self, now: i64) -> bool {
        self.last.is_some_and(|(.., then)| now - then <= ABSENT_SECONDS)
    }

    fn is_current(&self) -> bool {
        !self.value.is_nan()
    }

    fn note(&mut self, given: f64, clock_ms: i64, now: i64, length: i64) {
        self.value = f64::NAN;
        if given.is_nan() {
            return;
        }
        let last = self.last.replace((given, clock_ms, now));
        self.window.take_if(|_| last.is_some_and(|(.., then)| now - then > length.max(5)));
        let step = last.map_or(f64::NAN, |(before, ..)| given - before);
        self.value = match last {
            _ if !self.is_counter => given,
            Some((_, then, _)) if step >= 0.0 && clock_ms > then => {
                step * 1e3 / clock_ms.abs_diff(then) as f64
            }
            _ => return,
        };
        if length == 0 {
            return;
        }
        let window = self.window.get_or_insert_with(|| Window::new(now));
        if let Some((_, then_ms, since)) = last {
            let seconds = if clock_ms > then_ms {
                clock_ms.abs_diff(then_ms) as f64 / 1e3
            } else {
                // The node's clock starts again when it reboots.
                (now - since) as f64
            };
            // A total that has gone back has been reset, and what it lost is unknown.
            window.add_growth(now, length, Growth { since, increase: step.max(0.0), seconds });
        }
        window.add_value(now, length, self.value);
    }

    fn answer(&self, Term { function, window_seconds, .. }: &Term, now: i64) -> f64 {
        let Some(window) = self.window.as_ref().filter(|_| self.is_current()) else {
            return self.value;
        };
        let (all, watched) = (window.settled.plus(&window.open), now - window.since + 1);
        match function {
            Function::Increase => all.increase,
            _ if watched < *window_seconds => f64::NAN,
            Function::Min => all.min,
            Function::Max => all.max,
            Function::Rate => all.increase / all.seconds,
            _ => all.sum / all.count,
        }
    }
}

/// The lines of one source: a node's samples, or its facts.
#[derive(Default)]
pub(super) struct Feed {
    keys: Option<Arc<[SeriesKey]>>,
    clock_ms: Option<i64>,
    /// Since when there have been readings without a break.
    since: Option<i64>,
    /// Each with its place among the keys, unless it has stopped.
    lines: Vec<(Option<usize>, Line)>,
}

/// What decides which lines a script has.
#[derive(Clone, Copy)]
pub(super) struct Interest<'a> {
    pub(super) terms: &'a [Term],
    pub(super) is_for_jobs: bool,
    pub(super) each: Option<&'a str>,
}

impl Feed {
    pub(super) fn lines(&self) -> impl Iterator<Item = &Line> + Clone {
        self.lines.iter().map(|(_, line)| line)
    }

    /// Whether it has been reporting for long enough to tell what it lacks.
    pub(super) fn is_steady(&self, now: i64) -> bool {
        self.since.is_some_and(|since| now - since >= ABSENT_SECONDS)
    }

    /// What was seen of a job's earlier attempt says nothing of this one.
    pub(super) fn forget(&mut self, job: JobId) {
        for (_, line) in self.lines.iter_mut().filter(|(_, line)| line.job == Some(job)) {
            (line.value, line.last, line.window) = (f64::NAN, None, None);
        }
    }

    pub(super) fn follow(&mut self, readings: Option<&Readings>, interest: Interest, now: i64) {
        self.since = readings.and(self.since.or(Some(now)));
        let Some(Readings { clock_ms, keys, values }) = readings else {
            return self.lines.iter_mut().for_each(|(_, line)| line.value = f64::NAN);
        };
        if self.clock_ms.replace(*clock_ms) == Some(*clock_ms) {
            return;
        }
        if !self.keys.as_ref().is_some_and(|known| Arc::ptr_eq(known, keys)) {
            self.lay_out(keys, interest, now);
        }
        for (column, line) in &mut self.lines {
            let given = column.and_then(|column| values.get(column).copied()).unwrap_or(f64::NAN);
            line.note(given, *clock_ms, now, interest.terms[line.term].window_seconds);
        }
    }

    fn lay_out(&mut self, keys: &Arc<[SeriesKey]>, interest: Interest, now: i64) {
        let mut wanted = HashMap::new();
        for (term, asked) in interest.terms.iter().enumerate() {
            let covered =
                keys.iter().enumerate().filter(|(_, key)| asked.covers(key, interest.is_for_jobs));
            wanted.extend(covered.map(|(column, key)| ((term, key.clone()), column)));
        }
        let is_few = self.lines.len() <= FEW_LINES;
        self.lines.retain_mut(|(column, line)| {
            *column = wanted.remove(&(line.term, (*line.key).clone()));
            column.is_some()
                || is_few && line.job.is_none()
                || line.last.is_some_and(|(.., then)| now - then < KEPT_SECONDS)
        });
        self.lines.extend(wanted.into_iter().map(|((term, key), column)| {
            let part = interest.each.and_then(|label| key.label(label)).map(Into::into);
            let (job, is_counter, key) = (key.job, key.kind == Kind::Counter, key.into());
            (
                Some(column),
                Line {
                    term,
                    job,
                    part,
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

/// Fills `answers` with each term's, over a subject's lines. NaN is unknown.
pub(super) fn answer<'a>(
    terms: &[Term],
    lines: impl Iterator<Item = &'a Line> + Clone,
    (now, is_steady): (i64, bool),
    answers: &mut Vec<f64>,
) {
    answers.clear();
    answers.extend(terms.iter().enumerate().map(|(place, term)| {
        let mut own = lines.clone().filter(|line| line.term == place);
        let (mut count, mut sum, mut min, mut max) = (0.0, 0.0, f64::NAN, f64::NAN);
        // One series whose window is not yet full leaves only a sum or a mean unknown.
        for value in own.clone().filter(|line| line.is_current()).map(|line| line.answer(term, now))
        {
            (count, sum, min, max) = (count + 1.0, sum + value, min.min(value), max.max(value));
        }
        match term.function {
            Function::Absent if own.any(|line| line.is_recent(now)) => 0.0,
            Function::Absent if is_steady => 1.0,
            _ if count == 0.0 && is_steady && own.next().is_none() => LACKING,
            _ if count == 0.0 => f64::NAN,
            Function::Value | Function::Max => max,
            Function::Lowest | Function::Min => min,
            Function::Avg => sum / count,
            _ => sum,
        }
    }));
}
