//! A series key in the form in which frames and blocks store it.
//!
//! A reader wants a few of a node's hundreds of series, and this form lets it skip the rest without
//! allocating.

use std::borrow::Cow;

use serde::Serialize;

use super::metric::SeriesKey;
use crate::encoding::codec::{self, DecodeError};
use crate::encoding::cursor::Cursor;
use crate::ids::JobId;

#[derive(Clone, Serialize)]
pub struct PackedKey<'a> {
    pub metric: Cow<'a, str>,
    pub job: Option<JobId>,
    #[serde(with = "serde_bytes")]
    rest: Cow<'a, [u8]>,
}

impl<'a> PackedKey<'a> {
    #[inline]
    pub fn read(cursor: &mut Cursor<'a>) -> Option<Self> {
        cursor.fields(3)?;
        let metric = cursor.text()?.into();
        let job = if cursor.nil() { None } else { Some(cursor.text()?.parse().ok()?) };
        Some(Self { metric, job, rest: cursor.bytes()?.into() })
    }

    pub fn pack(SeriesKey { metric, kind, exponent, job, labels }: &SeriesKey) -> Self {
        let rest = codec::encode_compact(&(kind, exponent, labels)).into();
        Self { metric: metric.clone(), job: *job, rest }
    }

    pub fn unpack(&self) -> Result<SeriesKey, DecodeError> {
        let (kind, exponent, labels) = codec::decode(&self.rest)?;
        Ok(SeriesKey {
            metric: self.metric.to_string().into(),
            kind,
            exponent,
            job: self.job,
            labels,
        })
    }
}
