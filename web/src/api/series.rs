//! Streams a query's result as CSV or JSON, so that its text is never all in memory.

use std::io;

use anthill_formats::export;
use anthill_protocol::api::profile::Series;
use anthill_protocol::telemetry::points::Points;
use axum::Extension;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use super::json;
use crate::server::response_limits::HeldBytes;

const CHUNK_BYTES: usize = 128 << 10;
const CSV_CHUNK_POINTS: usize = 2000;
/// An allowance for one point's text, in a buffer that grows by doubling.
const BUFFER_BYTES_PER_POINT: usize = 96;
/// An allowance for the memory of a series' names and labels.
const BYTES_PER_SERIES: usize = 512;

fn json_chunks(all: Vec<Series>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut all = all.into_iter();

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
            if let Err(error) = serde_json::to_writer(&mut chunk, &series) {
                return Some(Err(error.into()));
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
        let values = [None, None, Some(0.0), Some(-0.0), Some(0.25), Some(0.25), Some(7.0), None];
        let grids = [(5, 1, 3), (5, 1, 0), (5, 1, 12_001), (5, 60, 1), (i64::MIN, u64::MAX, 9)];
        let all = Vec::from_iter(grids.into_iter().map(|(from, interval, length)| Series {
            metric: "a\"b".into(),
            node: "n1".parse().unwrap(),
            labels: [("cpu".into(), "\n".into())].into(),
            points: Points::new(from, interval, values.into_iter().cycle().take(length)),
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
