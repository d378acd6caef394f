//! Streams a query's result as CSV or JSON, so that its text is never all in memory.

use std::io::{self, Write};

use anthill_formats::export;
use anthill_protocol::api::profile::Series;
use anthill_protocol::telemetry::points::Points;
use axum::Extension;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;

use super::json;
use crate::server::response_limits::HeldBytes;

const CHUNK_BYTES: usize = 128 << 10;
const CSV_CHUNK_POINTS: usize = 2000;
/// The memory that is charged for each point of the longest series. It covers the point's cached
/// prefix, and its text in a buffer that grows by doubling.
const BUFFER_BYTES_PER_POINT: usize = 96;
/// An allowance for the memory of a series' names and labels.
const BYTES_PER_SERIES: usize = 512;
/// The smallest magnitude that serde_json writes with an exponent.
const EXPONENT_THRESHOLD: u64 = 10_u64.pow(16);

/// The text that precedes a point's value, and its length. The text is padded, because a copy of a
/// fixed length is faster.
type PointPrefix = ([u8; 24], usize);

/// Writes series with exactly the bytes that serde_json would, in about a third of the time.
///
/// Formatting numbers is most of the work. The series of one answer usually share their times, and
/// a value often repeats the one before it, so this writer formats each of those only once.
#[derive(Default)]
struct JsonWriter {
    /// The first second and the interval of the points that `prefixes` are for.
    grid: (i64, u64),
    prefixes: Vec<PointPrefix>,
}

impl JsonWriter {
    fn write_series(&mut self, text: &mut Vec<u8>, series: &Series) -> io::Result<()> {
        let Series { metric, node, labels, points, unit, incomplete } = series;
        write_field(text, r#"{"metric":"#, metric)?;
        write_field(text, r#","node":"#, node)?;
        write_field(text, r#","labels":"#, labels)?;
        text.extend(br#","points":["#);
        self.write_points(text, points)?;
        text.push(b']');
        for (name, words) in [(r#","unit":"#, unit), (r#","incomplete":"#, incomplete)] {
            if let Some(words) = words {
                write_field(text, name, words)?;
            }
        }
        text.push(b'}');
        Ok(())
    }

    fn prefixes_for(&mut self, points: &Points) -> io::Result<&[PointPrefix]> {
        let grid = (points.from, points.interval);
        if self.grid != grid {
            *self = Self { grid, prefixes: Vec::new() };
        }
        for index in self.prefixes.len()..points.values().len() {
            let mut prefix = io::Cursor::new([0; 24]);
            write!(prefix, "{}[{},", if index == 0 { "" } else { "]," }, points.second(index))?;
            self.prefixes.push((*prefix.get_ref(), prefix.position() as usize));
        }
        Ok(&self.prefixes)
    }

    fn write_points(&mut self, text: &mut Vec<u8>, points: &Points) -> io::Result<()> {
        let mut last_bits = None;
        let mut last_text = 0..0;
        for (value, (prefix, length)) in points.values().zip(self.prefixes_for(points)?) {
            let start = text.len() + length;
            text.extend_from_slice(prefix);
            text.truncate(start);
            match value {
                None => text.extend_from_slice(b"null"),
                Some(value) if last_bits == Some(value.to_bits()) => {
                    text.extend_from_within(last_text.clone());
                }
                Some(value) => {
                    write_number(text, value)?;
                    last_bits = Some(value.to_bits());
                    last_text = start..text.len();
                }
            }
        }
        text.extend((points.values().len() > 0).then_some(b']'));
        Ok(())
    }
}

fn write_field(text: &mut Vec<u8>, name: &str, value: &impl Serialize) -> io::Result<()> {
    text.extend(name.as_bytes());
    Ok(serde_json::to_writer(text, value)?)
}

/// Writes a float. A whole one, such as a count of bytes, is faster to format as an integer.
fn write_number(text: &mut Vec<u8>, value: f64) -> io::Result<()> {
    let integer = value as i64;
    // Zero takes the slow path, because converting -0.0 to an integer would lose its sign.
    if integer == 0 || integer as f64 != value || integer.unsigned_abs() >= EXPONENT_THRESHOLD {
        return Ok(serde_json::to_writer(text, &value)?);
    }
    serde_json::to_writer(&mut *text, &integer)?;
    text.extend_from_slice(b".0");
    Ok(())
}

fn json_chunks(all: Vec<Series>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut all = all.into_iter();
    let mut writer = JsonWriter::default();
    let mut is_first = true;
    let mut has_ended = false;
    std::iter::from_fn(move || {
        let mut chunk = (!has_ended).then(|| Vec::with_capacity(2 * CHUNK_BYTES))?;
        chunk.extend(is_first.then_some(b'['));
        while chunk.len() < CHUNK_BYTES {
            let Some(series) = all.next() else {
                chunk.push(b']');
                has_ended = true;
                break;
            };
            chunk.extend((!std::mem::take(&mut is_first)).then_some(b','));
            if let Err(error) = writer.write_series(&mut chunk, &series) {
                return Some(Err(error));
            }
        }
        Some(Ok(chunk))
    })
}

/// Writes the series as CSV, in chunks that are each quick to produce.
fn csv_chunks(all: Vec<Series>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let parts = all.into_iter().flat_map(|mut series| {
        let nothing = series.points.with_values(std::iter::empty());
        let points = std::mem::replace(&mut series.points, nothing);
        let count = points.values().len();
        (0..count).step_by(CSV_CHUNK_POINTS).map(move |start| {
            let indexes = start..count.min(start + CSV_CHUNK_POINTS);
            let values = indexes.map(|index| points.get(index));
            let points = Points::new(points.second(start), points.interval, values);
            Series { points, ..series.clone() }
        })
    });
    let rows = parts.map(|part| {
        let mut text = export::series_csv(&[part])?;
        let header_bytes = text.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        Ok(text.split_off(header_bytes))
    });
    std::iter::once(export::series_csv(&[])).chain(rows)
}

/// Estimates the memory held while streaming: the values, and the buffers for the longest series.
fn held_bytes(all: &[Series]) -> HeldBytes {
    let lengths = all.iter().map(|series| series.points.values().len());
    let values = lengths.clone().sum::<usize>() * size_of::<f64>();
    let buffers = lengths.max().unwrap_or(0) * BUFFER_BYTES_PER_POINT;
    HeldBytes(values + buffers + all.len() * BYTES_PER_SERIES)
}

/// Returns the series as a JSON response that is written as it is sent.
pub(super) fn streamed(all: Vec<Series>) -> Response {
    let held = Extension(held_bytes(&all));
    (held, json::response(Body::from_stream(stream::iter(json_chunks(all))))).into_response()
}

/// Like [`streamed`], but in CSV and with no content type.
pub(super) fn streamed_csv(all: Vec<Series>) -> Response {
    let held = Extension(held_bytes(&all));
    (held, Body::from_stream(stream::iter(csv_chunks(all)))).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_result_is_written_as_serde_json_writes_it() {
        let small = [f64::NAN, f64::NAN, 0.0, -0.0, 0.25, 0.25, f64::NAN, 0.25, 7.0, 7.0, -7.0];
        let large = [1e15, 9_999_999_999_999_998.0, 1e16, -1e16, 1e19, 1e300, f64::INFINITY];
        let values = small.into_iter().chain(large).map(Some);
        let grids = [(5, 1, 3), (5, 1, 0), (5, 1, 12_001), (5, 60, 1), (i64::MIN, u64::MAX, 9)];
        let all = Vec::from_iter(grids.into_iter().map(|(from, interval, length)| Series {
            metric: "a\"b".into(),
            node: "n1".parse().unwrap(),
            labels: [("cpu".into(), "\n".into())].into(),
            points: Points::new(from, interval, values.clone().cycle().take(length)),
            unit: (length == 1).then(|| "B/s".into()),
            incomplete: (length < 2).then(|| "\"why\"".into()),
        }));
        for count in 0..=all.len() {
            let written = Vec::from_iter(json_chunks(all[..count].to_vec()).map(Result::unwrap));
            assert!(written.concat() == serde_json::to_vec(&all[..count]).unwrap(), "{count}");
            let rows = Vec::from_iter(csv_chunks(all[..count].to_vec()).map(Result::unwrap));
            assert!(rows.concat() == export::series_csv(&all[..count]).unwrap(), "{count}");
        }
    }
}
