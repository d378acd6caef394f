//! Answers in JSON, some of which are millions of numbers.

use std::io::{self, Write};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter, Serializer};

/// From here on, the usual way would write an exponent.
const LEAST_WITH_EXPONENT: u64 = 10_u64.pow(16);

/// Writes what the usual one does, but is quick with floats that are whole, as bytes are.
struct Quick;

impl Formatter for Quick {
    #[inline]
    fn write_f64<W: ?Sized + Write>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        let whole = value as i64;
        if whole == 0 || whole as f64 != value || whole.unsigned_abs() >= LEAST_WITH_EXPONENT {
            return CompactFormatter.write_f64(writer, value);
        }
        self.write_i64(writer, whole)?;
        writer.write_all(b".0")
    }
}

#[inline]
pub(super) fn write(bytes: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(bytes, Quick))?)
}

pub(super) fn response(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// axum's `Json` writes through a layer that is slow for many small numbers.
pub(super) fn whole(value: &impl Serialize) -> io::Result<Response> {
    let mut bytes = Vec::new();
    write(&mut bytes, value)?;
    Ok(response(bytes.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_written_as_serde_json_writes_them() {
        let edges =
            [0.0, -0.0, 1.0, -7.0, 0.25, 1e15, 9_999_999_999_999_998.0, 1e16, 1e300, f64::NAN];
        let mut written = Vec::new();
        write(&mut written, &edges).unwrap();
        assert_eq!(written, serde_json::to_vec(&edges).unwrap());
    }
}
