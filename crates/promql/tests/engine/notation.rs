//! Reads the notation for series in Prometheus's test scripts, such as `up{node="a"} 0+1x3 _ stale`.

use std::sync::LazyLock;

use anthill_promql::{Labels, METRIC_NAME, STALE, parse_duration_ms};
use regex::Regex;

static SERIES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^([A-Za-z_:][\w:]*)?(\{(?:"(?:\\.|[^"\\])*"|[^"{}])*\})?(.*)$"#).unwrap()
});
static LABEL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?:([\w.]+|"[^"]*")\s*=\s*)?("(?:\\.|[^"\\])*")"#).unwrap());
static HISTOGRAM: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{\{.*?\}\}([+-]\{\{.*?\}\})?").unwrap());
static PROGRESSION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(.*?[^eE])([+-].+)?x(\d+)$").unwrap());

pub(crate) struct SeriesLine {
    pub(crate) labels: Labels,
    /// A native histogram is read as a stale marker, so that it hides the float before it.
    pub(crate) values: Vec<Option<f64>>,
    pub(crate) has_histograms: bool,
}

pub(crate) fn unquote(text: &str) -> String {
    promql_parser::util::unquote_string(text).unwrap_or_else(|_| text.into())
}

pub(crate) fn time_ms(text: &str) -> i64 {
    let is_zero = text.trim_end_matches(char::is_alphabetic) == "0";
    if is_zero { 0 } else { parse_duration_ms(text).expect(text) }
}

pub(crate) fn series(line: &str) -> SeriesLine {
    let parts = SERIES.captures(line).unwrap();
    let part = |index| parts.get(index).map_or("", |part| part.as_str());
    let others = LABEL.captures_iter(part(2)).map(|label| {
        (unquote(label.get(1).map_or(METRIC_NAME, |name| name.as_str())), unquote(&label[2]))
    });
    let labels = [(METRIC_NAME.into(), part(1).into())].into_iter().chain(others).collect();
    let words = HISTOGRAM.replace_all(part(3), "histogram");
    let values = words.split_whitespace().flat_map(values).collect();
    SeriesLine { labels, values, has_histograms: HISTOGRAM.is_match(part(3)) }
}

fn value(word: &str) -> Option<f64> {
    match word {
        "_" => None,
        "stale" | "histogram" => Some(STALE),
        _ => Some(word.parse().expect(word)),
    }
}

fn values(word: &str) -> Vec<Option<f64>> {
    let Some(parts) = PROGRESSION.captures(word) else { return vec![value(word)] };
    let increment = parts.get(2).and_then(|increment| value(increment.as_str())).unwrap_or(0.0);
    let count = parts[3].parse::<usize>().unwrap() + usize::from(&parts[1] != "_");
    let next = |last: &Option<f64>| {
        Some(last.map(|last| if last.is_nan() { last } else { last + increment }))
    };
    std::iter::successors(Some(value(&parts[1])), next).take(count).collect()
}
