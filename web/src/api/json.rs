//! Writes JSON responses, some of which hold millions of numbers.

use std::io::{self, Write};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter, Serializer};

/// The smallest magnitude that serde_json writes with an exponent.
const EXPONENT_THRESHOLD: u64 = 10_u64.pow(16);

/// A formatter with the same output as serde_json's compact one, but faster for whole floats such
/// as byte counts.
struct FastFloatFormatter;

impl Formatter for FastFloatFormatter {
    #[inline]
    fn write_f64<W: ?Sized + Write>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        let integer = value as i64;
        if integer == 0 || integer as f64 != value || integer.unsigned_abs() >= EXPONENT_THRESHOLD {
            return CompactFormatter.write_f64(writer, value);
        }
        self.write_i64(writer, integer)?;
        writer.write_all(b".0")
    }
}

#[inline]
pub(super) fn write(bytes: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(bytes, FastFloatFormatter))?)
}

pub(super) fn response(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// Serialises a value into a response. axum's `Json` writes through a layer that is slow for many
/// small numbers.
pub(super) fn to_response(value: &impl Serialize) -> io::Result<Response> {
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
