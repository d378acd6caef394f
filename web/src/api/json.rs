//! Answers in JSON, some of which are millions of numbers.

use std::io::{self, Write};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter, Serializer};

const PIECE_BYTES: usize = 128 << 10;
/// From here on, the usual way would write an exponent.
const LEAST_WITH_EXPONENT: u64 = 10_u64.pow(16);

/// Writes what the usual one does, but is quick with floats that are whole, as bytes are.
struct Quick;

impl Formatter for Quick {
    fn write_f64<W: ?Sized + Write>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        let whole = value as i64;
        if whole == 0 || whole as f64 != value || whole.unsigned_abs() >= LEAST_WITH_EXPONENT {
            return CompactFormatter.write_f64(writer, value);
        }
        self.write_i64(writer, whole)?;
        writer.write_all(b".0")
    }
}

fn write(bytes: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(bytes, Quick))?)
}

fn response(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// axum's `Json` writes through a layer that is slow for many small numbers.
pub(super) fn whole(value: &impl Serialize) -> io::Result<Response> {
    let mut bytes = Vec::new();
    write(&mut bytes, value)?;
    Ok(response(bytes.into()))
}

fn pieces(items: Vec<impl Serialize>) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let (mut items, mut is_first, mut has_ended) = (items.into_iter(), true, false);
    std::iter::from_fn(move || {
        let mut piece = (!has_ended).then(|| Vec::with_capacity(2 * PIECE_BYTES))?;
        piece.extend(is_first.then_some(b'['));
        while piece.len() < PIECE_BYTES {
            let Some(item) = items.next() else {
                piece.push(b']');
                has_ended = true;
                break;
            };
            piece.extend((!std::mem::take(&mut is_first)).then_some(b','));
            if let Err(error) = write(&mut piece, &item) {
                return Some(Err(error));
            }
        }
        Some(Ok(piece))
    })
}

/// A list that is written as it is sent, so that its text is never all in memory.
pub(super) fn streamed(items: Vec<impl Serialize + Send + 'static>) -> Response {
    response(Body::from_stream(futures_util::stream::iter(pieces(items))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_any_length_is_written_as_serde_json_writes_it() {
        let edges =
            [0.0, -0.0, 1.0, -7.0, 0.25, 1e15, 9_999_999_999_999_998.0, 1e16, 1e300, f64::NAN];
        for length in [0, 1, 10, 100_000] {
            let items = Vec::from_iter(edges.into_iter().cycle().take(length));
            let written: Vec<_> = pieces(items.clone()).map(Result::unwrap).collect();
            assert!(written.concat() == serde_json::to_vec(&items).unwrap(), "{length}");
        }
    }
}
