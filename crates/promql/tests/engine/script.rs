//! Runs a test script in the format of Prometheus's `promqltest`.

use std::sync::atomic::Ordering::Relaxed;

use anthill_promql::{Answer, Error, Labels, METRIC_NAME, Query, STALE, Value};

use crate::notation::{self, time_ms};
use crate::storage::{AMPLE, Storage};

/// The relative error that `promqltest` allows.
const TOLERANCE: f64 = 1e-6;

type Matrix = Vec<(Labels, Vec<(i64, f64)>)>;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Passed,
    /// The query was refused, with an error that names an experimental feature.
    Experimental,
    /// The query was refused, with an error that names native histograms.
    HistogramFunction,
    /// The query selects native histograms. It was run without them, and its annotations were not
    /// compared.
    HistogramData {
        floats_agree: bool,
    },
    Failed(String),
}

/// Runs the script, and returns each of its queries with a verdict.
pub(crate) fn run(script: &str) -> Vec<(String, Verdict)> {
    let mut storage = Storage::default();
    let mut verdicts = Vec::new();
    let lines = script.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    let lines = Vec::from_iter(lines.filter(|line| !line.is_empty()));
    let command = |line: &str| {
        let word = line.split_whitespace().next().unwrap_or_default();
        ["clear", "load", "load_with_nhcb", "eval"].into_iter().find(|known| *known == word)
    };
    for block in lines.chunk_by(|_, next| command(next).is_none()) {
        match command(block[0]).expect(block[0]) {
            "clear" => storage = Storage::default(),
            "eval" => verdicts.push((block[0].into(), Case::read(block).verdict(&storage))),
            _ => load(&mut storage, block),
        }
    }
    verdicts
}

pub(crate) fn load(storage: &mut Storage, block: &[&str]) {
    let (command, interval) = block[0].split_once(' ').unwrap();
    for line in &block[1..] {
        let series = notation::series(line);
        if series.has_histograms {
            storage.histograms.insert(series.labels.clone());
        }
        // This command also stores each classic histogram as a native one.
        if command == "load_with_nhcb"
            && let Some(name) = series.labels.get(METRIC_NAME).strip_suffix("_bucket")
        {
            let mut native = series.labels.filtered(|label| label != "le");
            native.set(METRIC_NAME, name);
            storage.histograms.insert(native);
        }
        let points = points(&series.values, 0, time_ms(interval.trim()));
        storage.series.entry(series.labels).or_default().extend(points);
    }
}

fn points(values: &[Option<f64>], start_ms: i64, step_ms: i64) -> Vec<(i64, f64)> {
    let point = |(step, value): (i64, &Option<f64>)| Some((start_ms + step * step_ms, (*value)?));
    (0..).zip(values).filter_map(point).collect()
}

/// Reads `from START to END step STEP`, and returns the three times and the rest of the text.
fn range(text: &str) -> ([i64; 3], &str) {
    let words = Vec::from_iter(text.splitn(7, ' '));
    ([1, 3, 5].map(|index| time_ms(words[index])), words.get(6).unwrap_or(&""))
}

struct Case<'a> {
    query: &'a str,
    /// The start, the end and the step, which is zero for an instant query.
    times_ms: [i64; 3],
    /// What follows `expect` on each such line.
    expectations: Vec<&'a str>,
    series: Matrix,
    expects_histograms: bool,
}

impl<'a> Case<'a> {
    fn read(block: &[&'a str]) -> Self {
        let (times_ms, query) = match block[0].strip_prefix("eval instant at ") {
            Some(rest) => {
                let (at, query) = rest.split_once(' ').unwrap();
                ([time_ms(at), time_ms(at), 0], query)
            }
            None => range(block[0].strip_prefix("eval range ").expect(block[0])),
        };
        let expectations = Vec::from_iter(block.iter().filter_map(|it| it.strip_prefix("expect ")));
        let of_range_vector = expectations.iter().find_map(|it| it.strip_prefix("range vector "));
        let [start_ms, _, step_ms] = of_range_vector.map_or(times_ms, |text| range(text).0);
        let series = block[1..].iter().filter(|line| !line.starts_with("expect ")).map(|line| {
            if let Ok(scalar) = line.parse() {
                return (Labels::default(), vec![(start_ms, scalar)]);
            }
            let series = notation::series(line);
            let mut points = points(&series.values, start_ms, step_ms);
            points.retain(|(_, value)| value.to_bits() != STALE.to_bits());
            (series.labels, points)
        });
        let series = series.filter(|(_, points)| !points.is_empty()).collect();
        let expects_histograms = block[1..].iter().any(|line| line.contains("{{"));
        Self { query, times_ms, expectations, series, expects_histograms }
    }

    fn expects(&self, word: &str) -> impl Iterator<Item = &'a str> {
        self.expectations.iter().filter_map(move |it| it.strip_prefix(word)).map(str::trim)
    }

    fn verdict(&self, storage: &Storage) -> Verdict {
        let [start_ms, end_ms, step_ms] = self.times_ms;
        let answer = Query::parse(self.query).and_then(|query| match step_ms {
            0 => query.instant(storage, start_ms, AMPLE),
            _ => query.range(storage, start_ms..=end_ms, step_ms, AMPLE),
        });
        let has_histograms = storage.has_selected_histogram.swap(false, Relaxed);
        match &answer {
            Err(Error::Invalid(why)) if why.contains("is experimental") => Verdict::Experimental,
            Err(Error::Invalid(why)) if why.contains("native histograms") => {
                Verdict::HistogramFunction
            }
            _ if has_histograms => {
                let has_floats = !self.series.is_empty() || !self.expects_histograms;
                let floats_agree = has_floats && self.check_value(&answer).is_ok();
                Verdict::HistogramData { floats_agree }
            }
            _ => {
                let checked = self.check_value(&answer).and_then(|()| match &answer {
                    Ok(answer) => self.check_annotations(answer).and(self.check_as_range(storage)),
                    Err(_) => Ok(()),
                });
                checked.map_or_else(Verdict::Failed, |()| Verdict::Passed)
            }
        }
    }

    fn check_value(&self, answer: &Result<Answer, Error>) -> Result<(), String> {
        let value = match (answer, self.expects("fail").next()) {
            (Ok(answer), None) => &answer.value,
            (Err(error), Some(message)) if has_message(&[error.to_string()], message) => {
                return Ok(());
            }
            (other, _) => return Err(format!("got {other:?}")),
        };
        if let Value::String(string) = value {
            let expected = self.expects("string").next().map(notation::unquote);
            return require(expected.as_ref() == Some(string), string);
        }
        let is_ordered = self.expects("ordered").next().is_some();
        compare(matrix(value, self.times_ms[0]), self.series.clone(), is_ordered)
    }

    fn check_annotations(&self, answer: &Answer) -> Result<(), String> {
        for (kind, got) in [("warn", &answer.warnings), ("info", &answer.infos)] {
            require(self.expects(kind).all(|message| has_message(got, message)), got)?;
            require(got.is_empty() || self.expects(&format!("no_{kind}")).next().is_none(), got)?;
        }
        Ok(())
    }

    /// Like `promqltest`, checks that an instant query gives the same as the middle step of a range.
    fn check_as_range(&self, storage: &Storage) -> Result<(), String> {
        let [at_ms, _, step_ms] = self.times_ms;
        let is_instant_only = self.expects("string").chain(self.expects("range")).next().is_some();
        if step_ms > 0
            || is_instant_only
            || self.query.contains("start()")
            || self.query.contains("end()")
        {
            return Ok(());
        }
        let query = Query::parse(self.query).unwrap();
        let answer = query.range(storage, at_ms - 60_000..=at_ms + 60_000, 60_000, AMPLE);
        let mut got = matrix(&answer.map_err(|error| error.to_string())?.value, at_ms);
        got.retain_mut(|(_, points)| {
            points.retain(|(time_ms, _)| *time_ms == at_ms);
            !points.is_empty()
        });
        compare(got, self.series.clone(), false).map_err(|fault| format!("as a range, {fault}"))
    }
}

fn require(holds: bool, got: impl std::fmt::Debug) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("got {got:?}")) }
}

/// `expected` is empty, `msg: TEXT` or `regex: PATTERN`.
fn has_message(messages: &[String], expected: &str) -> bool {
    messages.iter().any(|message| match expected.split_once(':') {
        Some(("regex", pattern)) => regex::Regex::new(pattern.trim()).unwrap().is_match(message),
        Some((_, text)) => message == text.trim(),
        None => true,
    })
}

fn matrix(value: &Value, at_ms: i64) -> Matrix {
    match value.clone() {
        Value::Scalar(value) => vec![(Labels::default(), vec![(at_ms, value)])],
        Value::Vector(all) => {
            all.into_iter().map(|(labels, it)| (labels, vec![(at_ms, it)])).collect()
        }
        Value::Matrix(all) => {
            all.into_iter().map(|series| (series.labels, series.points)).collect()
        }
        Value::String(_) => Vec::new(),
    }
}

fn compare(mut got: Matrix, mut expected: Matrix, is_ordered: bool) -> Result<(), String> {
    if !is_ordered {
        got.sort_by(|a, b| a.0.cmp(&b.0));
        expected.sort_by(|a, b| a.0.cmp(&b.0));
    }
    let is_close = |a: f64, b: f64| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() < TOLERANCE * a.abs().min(b.abs())
    };
    let is_same = got.len() == expected.len()
        && got.iter().zip(&expected).all(|((a_labels, a), (b_labels, b))| {
            a_labels == b_labels
                && a.len() == b.len()
                && a.iter().zip(b).all(|(a, b)| a.0 == b.0 && is_close(a.1, b.1))
        });
    require(
        is_same,
        Vec::from_iter(got.iter().map(|(labels, points)| format!("{labels} {points:?}"))),
    )
}
