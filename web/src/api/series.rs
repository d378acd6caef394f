//! Streams a query's answer, as CSV or JSON. The JSON is what serde would write, in a third of the time.

use std::io::{self, Write};

use anthill_protocol::points::Points;
use anthill_protocol::profile::Series;
use axum::Extension;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use super::json;
use crate::answers::HeldBytes;
use crate::files;

const PIECE_BYTES: usize = 128 << 10;
const CSV_PIECE_POINTS: usize = 2000;
/// A point's [`Stamp`], and its text in a buffer that grows by doubling.
const BUFFER_BYTES_PER_POINT: usize = 96;
/// A series' names and labels.
const BYTES_PER_SERIES: usize = 512;

/// What comes before a point's value, padded, since a copy of a fixed length is quicker.
type Stamp = ([u8; 24], usize);

/// An answer's series all have the same seconds as a rule, so their text is made once.
#[derive(Default)]
struct Stamps {
    grid: (i64, u64),
    all: Vec<Stamp>,
}

impl Stamps {
    fn of(&mut self, points: &Points) -> io::Result<&[Stamp]> {
        if self.grid != (points.from, points.interval) {
            *self = Self { grid: (points.from, points.interval), all: Vec::new() };
        }
        for place in self.all.len()..points.values().len() {
            let mut text = io::Cursor::new([0; 24]);
            write!(text, "{}[{},", if place == 0 { "" } else { "]," }, points.second(place))?;
            self.all.push((*text.get_ref(), text.position() as usize));
        }
        Ok(&self.all)
    }
}

fn write_points(text: &mut Vec<u8>, points: &Points, stamps: &[Stamp]) -> io::Result<()> {
    // A value is often the one before again.
    let mut last = (f64::NAN.to_bits(), 0..0);
    for (value, (stamp, length)) in points.values().zip(stamps) {
        let start = text.len() + length;
        text.extend_from_slice(stamp);
        text.truncate(start);
        match value {
            Some(value) if value.to_bits() == last.0 => text.extend_from_within(last.1.clone()),
            value => {
                json::write(text, &value)?;
                last = (value.unwrap_or(f64::NAN).to_bits(), start..text.len());
            }
        }
    }
    text.extend((points.values().len() > 0).then_some(b']'));
    Ok(())
}

fn write_series(text: &mut Vec<u8>, series: &Series, stamps: &mut Stamps) -> io::Result<()> {
    let Series { metric, node, labels, points, unit, incomplete } = series;
    text.extend(br#"{"metric":"#);
    json::write(text, metric)?;
    text.extend(br#","node":"#);
    json::write(text, node)?;
    text.extend(br#","labels":"#);
    json::write(text, labels)?;
    text.extend(br#","points":["#);
    write_points(text, points, stamps.of(points)?)?;
    text.push(b']');
    for (name, words) in [("unit", unit), ("incomplete", incomplete)] {
        if let Some(words) = words {
            write!(text, r#","{name}":"#)?;
            json::write(text, words)?;
        }
    }
    text.push(b'}');
    Ok(())
}

fn pieces(all: Vec<Series>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let (mut all, mut stamps) = (all.into_iter(), Stamps::default());
    let (mut is_first, mut has_ended) = (true, false);
    std::iter::from_fn(move || {
        let mut piece = (!has_ended).then(|| Vec::with_capacity(2 * PIECE_BYTES))?;
        piece.extend(is_first.then_some(b'['));
        while piece.len() < PIECE_BYTES {
            let Some(series) = all.next() else {
                piece.push(b']');
                has_ended = true;
                break;
            };
            piece.extend((!std::mem::take(&mut is_first)).then_some(b','));
            if let Err(error) = write_series(&mut piece, &series, &mut stamps) {
                return Some(Err(error));
            }
        }
        Some(Ok(piece))
    })
}

/// Each series in parts that are quick to write as CSV.
fn csv_pieces(all: Vec<Series>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let parts = all.into_iter().flat_map(|mut series| {
        let nothing = series.points.with(std::iter::empty());
        let points = std::mem::replace(&mut series.points, nothing);
        let count = points.values().len();
        (0..count).step_by(CSV_PIECE_POINTS).map(move |start| {
            let places = start..count.min(start + CSV_PIECE_POINTS);
            let values = places.map(|place| points.get(place));
            let points = Points::new(points.second(start), points.interval, values);
            Series { points, ..series.clone() }
        })
    });
    let rows = parts.map(|part| {
        let mut text = files::series_csv(&[part])?;
        let header_bytes = text.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        Ok(text.split_off(header_bytes))
    });
    std::iter::once(files::series_csv(&[])).chain(rows)
}

/// The values, and the buffers in which the longest series is written.
fn held_bytes(all: &[Series]) -> HeldBytes {
    let lengths = all.iter().map(|series| series.points.values().len());
    let values = lengths.clone().sum::<usize>() * size_of::<f64>();
    let buffers = lengths.max().unwrap_or(0) * BUFFER_BYTES_PER_POINT;
    HeldBytes(values + buffers + all.len() * BYTES_PER_SERIES)
}

/// It is written as it is sent, so that its text is never all in memory.
pub(super) fn streamed(all: Vec<Series>) -> Response {
    let held = Extension(held_bytes(&all));
    (held, json::response(Body::from_stream(stream::iter(pieces(all))))).into_response()
}

/// Like [`streamed`], in CSV and with no content type.
pub(super) fn streamed_csv(all: Vec<Series>) -> Response {
    let held = Extension(held_bytes(&all));
    (held, Body::from_stream(stream::iter(csv_pieces(all)))).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_answer_is_written_as_serde_json_writes_it() {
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
            let written = Vec::from_iter(pieces(all[..count].to_vec()).map(Result::unwrap));
            assert!(written.concat() == serde_json::to_vec(&all[..count]).unwrap(), "{count}");
            let rows = Vec::from_iter(csv_pieces(all[..count].to_vec()).map(Result::unwrap));
            assert!(rows.concat() == files::series_csv(&all[..count]).unwrap(), "{count}");
        }
    }
}
