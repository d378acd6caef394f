//! JSON Schemas for the types that are serialised as strings.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::address::Address;
use super::{JobId, Name};

/// Stands in for `jiff::Timestamp`, which schemars does not support.
pub struct Rfc3339;

macro_rules! texts {
    ($($type:ident: $keyword:literal = $value:literal,)*) => {$(
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": "string", $keyword: $value})
            }
        }
    )*};
}

texts! {
    Rfc3339: "format" = "date-time",
    JobId: "pattern" = "^(r[0-9]+|[0-9]+(_[0-9]+)?)$",
    Name: "pattern" = "^[A-Za-z0-9-]{1,63}$",
    Address: "description" = "HOST:PORT",
}
