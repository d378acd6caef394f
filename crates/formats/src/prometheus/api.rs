//! Writes the JSON of Prometheus's HTTP API.
//!
//! Formatting points takes much of a query's time, so they are written by hand and not through
//! `Serialize`.

use std::io::{self, Write};

use anthill_protocol::api::promql::{LabelSet, PromqlAnswer, PromqlData, PromqlSeries};
use serde::Serialize;

/// Every whole number below this is exact as a float.
const EXACT_INTEGERS: f64 = 9e15;

fn write_json(text: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    Ok(serde_json::to_writer(text, value)?)
}

fn write_list<T>(
    text: &mut Vec<u8>,
    items: &[T],
    mut write: impl FnMut(&mut Vec<u8>, &T) -> io::Result<()>,
) -> io::Result<()> {
    text.push(b'[');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            text.push(b',');
        }
        write(text, item)?;
    }
    text.push(b']');
    Ok(())
}

fn write_labels(text: &mut Vec<u8>, labels: &LabelSet) -> io::Result<()> {
    let pairs = labels.iter().map(|(name, value)| (name, value));
    Ok(serde::Serializer::collect_map(&mut serde_json::Serializer::new(text), pairs)?)
}

fn write_time(text: &mut Vec<u8>, time_ms: i64) -> io::Result<()> {
    match time_ms % 1000 {
        0 => write_json(text, &(time_ms / 1000)),
        _ => write_json(text, &(time_ms as f64 / 1000.0)),
    }
}

fn write_value(text: &mut Vec<u8>, value: f64) -> io::Result<()> {
    let whole = value as i64;
    match value {
        f64::INFINITY => text.write_all(b"+Inf"),
        f64::NEG_INFINITY => text.write_all(b"-Inf"),
        _ if value.is_nan() => text.write_all(b"NaN"),
        _ if whole as f64 == value && value.abs() < EXACT_INTEGERS => write_json(text, &whole),
        _ => write_json(text, &value),
    }
}

/// A value as Prometheus spells it, such as `2`, `0.5` or `+Inf`.
pub fn value_text(value: f64) -> String {
    let mut text = Vec::new();
    let _ = write_value(&mut text, value);
    String::from_utf8_lossy(&text).into_owned()
}

/// Labels as a selector, such as `up{node="a"}`.
pub fn selector_text(labels: &LabelSet) -> String {
    let (name, others): (Vec<_>, Vec<_>) = labels.iter().partition(|(name, _)| name == "__name__");
    let name = name.first().map_or("", |(_, name)| name);
    let others = Vec::from_iter(others.iter().map(|(name, value)| format!("{name}={value:?}")));
    match others.is_empty() && !name.is_empty() {
        true => name.into(),
        false => format!("{name}{{{}}}", others.join(", ")),
    }
}

fn write_point(text: &mut Vec<u8>, &(time_ms, value): &(i64, f64)) -> io::Result<()> {
    text.push(b'[');
    write_time(text, time_ms)?;
    text.extend_from_slice(b",\"");
    write_value(text, value)?;
    text.write_all(b"\"]")
}

fn write_series(text: &mut Vec<u8>, series: &PromqlSeries, is_instant: bool) -> io::Result<()> {
    text.extend(br#"{"metric":"#);
    write_labels(text, &series.labels)?;
    match series.points.first() {
        Some(point) if is_instant => {
            text.extend(br#","value":"#);
            write_point(text, point)?;
        }
        _ => {
            text.extend(br#","values":"#);
            write_list(text, &series.points, write_point)?;
        }
    }
    text.write_all(b"}")
}

fn write_data(text: &mut Vec<u8>, data: &PromqlData) -> io::Result<()> {
    let begin = |text: &mut Vec<u8>, kind| write!(text, r#"{{"resultType":"{kind}","result":"#);
    match data {
        PromqlData::LabelSets(all) => return write_list(text, all, write_labels),
        PromqlData::Names(names) => return write_json(text, names),
        PromqlData::Metadata(all) => {
            let entries = all.iter().map(|(name, one)| {
                (
                    name.clone(),
                    serde_json::json!([{"type": one.r#type, "help": one.help, "unit": ""}]),
                )
            });
            return write_json(text, &serde_json::Map::from_iter(entries));
        }
        PromqlData::Scalar(time_ms, value) => {
            begin(text, "scalar")?;
            write_point(text, &(*time_ms, *value))?;
        }
        PromqlData::String(time_ms, string) => {
            begin(text, "string")?;
            text.push(b'[');
            write_time(text, *time_ms)?;
            text.push(b',');
            write_json(text, string)?;
            text.push(b']');
        }
        PromqlData::Vector(all) => {
            begin(text, "vector")?;
            write_list(text, all, |text, one| write_series(text, one, true))?;
        }
        PromqlData::Matrix(all) => {
            begin(text, "matrix")?;
            write_list(text, all, |text, one| write_series(text, one, false))?;
        }
    }
    text.write_all(b"}")
}

/// The body of a successful response.
pub fn success(PromqlAnswer { data, warnings, infos }: &PromqlAnswer) -> io::Result<Vec<u8>> {
    let mut text = Vec::from(br#"{"status":"success","data":"#);
    write_data(&mut text, data)?;
    for (name, notes) in [("warnings", warnings), ("infos", infos)] {
        if !notes.is_empty() {
            write!(text, r#","{name}":"#)?;
            write_json(&mut text, notes)?;
        }
    }
    text.push(b'}');
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn written(data: PromqlData, warnings: Vec<String>) -> Value {
        let answer = PromqlAnswer { data, warnings, infos: Vec::new() };
        serde_json::from_slice(&success(&answer).unwrap()).unwrap()
    }

    #[test]
    fn each_kind_of_result_has_the_shape_and_spelling_that_prometheus_gives_it() {
        let labels = vec![("__name__".to_owned(), "up".to_owned()), ("a".into(), "\"\n".into())];
        let values = [2.0, 0.1, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
        let points = Vec::from_iter((0..).step_by(1500).zip(values));
        let series = vec![PromqlSeries { labels: labels.clone(), points }];
        let metric = json!({"__name__": "up", "a": "\"\n"});
        let values = json!([[0, "2"], [1.5, "0.1"], [3, "NaN"], [4.5, "+Inf"], [6, "-Inf"]]);
        assert_eq!(
            written(PromqlData::Matrix(series.clone()), vec!["why".into()]),
            json!({"status": "success", "warnings": ["why"], "data":
                {"resultType": "matrix", "result": [{"metric": metric, "values": values}]}})
        );
        let result = |data| written(data, Vec::new())["data"]["result"].clone();
        assert_eq!(
            result(PromqlData::Vector(series)),
            json!([{"metric": metric, "value": [0, "2"]}])
        );
        assert_eq!(result(PromqlData::Scalar(-1, 3.0)), json!([-0.001, "3"]));
        assert_eq!(result(PromqlData::String(1000, "\"".into())), json!([1, "\""]));
        assert_eq!(selector_text(&labels), r#"up{a="\"\n"}"#);
    }
}
