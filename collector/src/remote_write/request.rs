//! A remote write request: its headers, its body, and the meaning of the response.

use std::collections::HashSet;

use anthill_formats::prometheus::write;
use anthill_plugins::RemoteWrite;
use anthill_plugins::delivery::http::{self, DeliveryError};
use anthill_protocol::Name;
use anthill_protocol::telemetry::metric::SeriesKey;
use prost::Message;

use crate::storage::remote_write_queue::{Sample, Update};

/// The NaN that the protocol reserves for the end of a series.
pub(super) const STALE_MARKER_BITS: u64 = 0x7ff0_0000_0000_0002;
/// The required headers, apart from `User-Agent`, which the HTTP client adds.
const HEADERS: [(&str, &str); 3] = [
    ("Content-Type", "application/x-protobuf"),
    ("Content-Encoding", "snappy"),
    ("X-Prometheus-Remote-Write-Version", "0.1.0"),
];

#[derive(Message)]
pub(super) struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    pub(super) series: Vec<TimeSeries>,
}

#[derive(Message)]
pub(super) struct TimeSeries {
    #[prost(message, repeated, tag = "1")]
    pub(super) labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    pub(super) samples: Vec<Point>,
}

#[derive(Message)]
pub(super) struct Label {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(string, tag = "2")]
    pub(super) value: String,
}

#[derive(Message)]
pub(super) struct Point {
    #[prost(double, tag = "1")]
    pub(super) value: f64,
    #[prost(int64, tag = "2")]
    pub(super) timestamp_ms: i64,
}

fn known_values(sample: &Sample) -> impl Iterator<Item = (&SeriesKey, f64)> {
    let stored = sample.keys.iter().zip(&sample.values).filter(|(key, _)| !key.is_misweighted());
    let values = stored.filter_map(|(key, stored)| Some((&**key, key.value((*stored)?))));
    values.filter(|(_, value)| !value.is_nan())
}

fn time_series(node: &Name, key: &SeriesKey, point: Point) -> Option<TimeSeries> {
    let mut labels = write::labels(node, key);
    // The protocol forbids empty values, which Prometheus treats as an absent label.
    labels.retain(|_, value| !value.is_empty());
    labels.insert("__name__".into(), write::name(key)?);
    let labels = labels.into_iter().map(|(name, value)| Label { name, value }).collect();
    Some(TimeSeries { labels, samples: vec![point] })
}

fn encode(updates: &[Update]) -> Vec<u8> {
    let mut series = Vec::new();
    for &Update { ref node, ref previous, ref sample, timestamp_ms, .. } in updates {
        let values = Vec::from_iter(sample.iter().flat_map(|sample| known_values(sample)));
        let present: HashSet<&SeriesKey> = values.iter().map(|(key, _)| *key).collect();
        let before = previous.iter().flat_map(|previous| known_values(previous));
        let ended = before.filter(|(key, _)| !present.contains(key));
        let markers = ended.map(|(key, _)| (key, f64::from_bits(STALE_MARKER_BITS)));
        for (key, value) in values.into_iter().chain(markers) {
            series.extend(time_series(node, key, Point { value, timestamp_ms }));
        }
    }
    let plain = WriteRequest { series }.encode_to_vec();
    snap::raw::Encoder::new().compress_vec(&plain).unwrap_or_default()
}

fn is_reserved(header: &str) -> bool {
    let mut reserved = HEADERS.iter().map(|(name, _)| *name).chain(["User-Agent"]);
    reserved.any(|name| name.eq_ignore_ascii_case(header))
}

/// Sends updates, blocking until the receiver answers. The protocol allows a retry only after
/// status 429 or 5xx.
pub(super) fn post(config: &RemoteWrite, updates: &[Update]) -> Result<(), DeliveryError> {
    let own = config.headers.iter().map(|(name, value)| (&**name, &**value));
    let headers = HEADERS.into_iter().chain(own.filter(|(name, _)| !is_reserved(name)));
    let (status, body) = http::post_for_response(&config.url, headers, &encode(updates))?;
    let why = format!("it answered {status}: {:?}", body.trim());
    match status {
        200..300 => Ok(()),
        429 | 500.. => Err(DeliveryError::Transient(why)),
        _ => Err(DeliveryError::Permanent(why)),
    }
}
