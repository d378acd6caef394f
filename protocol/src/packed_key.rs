//! A series' key as frames and blocks hold it.
//!
//! A reader wants a few of a node's hundreds of series, and passes over the rest without
//! allocating.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::JobId;
use crate::codec::{self, DecodeError};
use crate::metric::SeriesKey;

#[derive(Clone, Serialize, Deserialize)]
pub struct PackedKey<'a> {
    #[serde(borrow)]
    pub metric: Cow<'a, str>,
    pub job: Option<JobId>,
    #[serde(borrow, with = "serde_bytes")]
    rest: Cow<'a, [u8]>,
}

impl PackedKey<'_> {
    pub fn of(SeriesKey { metric, kind, exponent, job, labels }: &SeriesKey) -> Self {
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
