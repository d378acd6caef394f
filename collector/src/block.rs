//! A sealed chunk: columns of deltas, with constants and common divisors taken out, in one zstd
//! frame. It is lossless.

use std::io;

use anthill_protocol::codec;
use anthill_protocol::metric::SeriesKey;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::columns::Columns;

pub(crate) const TO_KEEP: i32 = 6;
/// The zstd level for a block that lasts as long as one query.
pub(crate) const TO_SEND: i32 = 1;

/// Far more than a chunk or a rollup has.
const MAX_ROWS: u64 = u16::MAX as u64;

/// Each [`Column`] is encoded on its own, so that a reader can skip it unparsed.
#[derive(Serialize, Deserialize)]
struct Block {
    seconds: Bytes,
    clocks_ms: Bytes,
    series: Vec<(SeriesKey, Bytes)>,
}

#[derive(Serialize, Deserialize)]
struct Column {
    /// Lengths of runs of known and of unknown values, in turn.
    runs: Vec<u16>,
    first: i64,
    /// Divides every delta. Zero means that the column is constant.
    divisor: i64,
    deltas: Vec<i64>,
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn pack(values: impl Iterator<Item = Option<i64>>) -> Bytes {
    let (mut runs, mut known) = (vec![0_u16], Vec::new());
    for value in values {
        if value.is_some() == runs.len().is_multiple_of(2) {
            runs.push(0);
        }
        runs.last_mut().into_iter().for_each(|run| *run += 1);
        known.extend(value);
    }
    let deltas = known.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
    let divisor = deltas.clone().map(i64::unsigned_abs).fold(0, gcd) as i64;
    let deltas = deltas.filter_map(|delta| delta.checked_div(divisor)).collect();
    let first = known.first().copied().unwrap_or(0);
    codec::encode_compact(&Column { runs, first, divisor, deltas }).into()
}

fn unpack(bytes: &[u8]) -> io::Result<Vec<Option<i64>>> {
    let Column { runs, first, divisor, deltas } = codec::decode(bytes).map_err(io::Error::other)?;
    if runs.iter().map(|&run| u64::from(run)).sum::<u64>() > MAX_ROWS {
        return Err(io::Error::other("a column is longer than any chunk"));
    }
    let (mut value, mut deltas) = (first, deltas.into_iter());
    let mut next = || {
        let step = deltas.next().unwrap_or(0).wrapping_mul(divisor);
        let following = value.wrapping_add(step);
        std::mem::replace(&mut value, following)
    };
    let mut values = Vec::new();
    for (known, run) in [true, false].into_iter().cycle().zip(runs) {
        values.extend((0..run).map(|_| known.then(&mut next)));
    }
    Ok(values)
}

pub(crate) fn encode(columns: Columns, zstd_level: i32) -> io::Result<Bytes> {
    let series = columns.series.into_iter().map(|(key, values)| (key, pack(values.into_iter())));
    let block = Block {
        seconds: pack(columns.seconds.into_iter().map(Some)),
        clocks_ms: pack(columns.clocks_ms.into_iter().map(Some)),
        series: series.collect(),
    };
    compress(&block, zstd_level)
}

fn compress(block: &Block, level: i32) -> io::Result<Bytes> {
    zstd::bulk::compress(&codec::encode_compact(block), level).map(Into::into)
}

fn open(bytes: &[u8], wanted: impl Fn(&SeriesKey) -> bool) -> io::Result<Block> {
    let mut block: Block = codec::decode(&zstd::decode_all(bytes)?).map_err(io::Error::other)?;
    block.series.retain(|(key, _)| wanted(key));
    Ok(block)
}

/// The same block with only the wanted series.
pub(crate) fn narrow(bytes: &[u8], wanted: impl Fn(&SeriesKey) -> bool) -> io::Result<Bytes> {
    compress(&open(bytes, wanted)?, TO_SEND)
}

pub(crate) fn decode(bytes: &[u8], wanted: impl Fn(&SeriesKey) -> bool) -> io::Result<Columns> {
    let block = open(bytes, wanted)?;
    let series = block.series.into_iter();
    Ok(Columns {
        seconds: unpack(&block.seconds)?.into_iter().flatten().collect(),
        clocks_ms: unpack(&block.clocks_ms)?.into_iter().flatten().collect(),
        series: series.map(|(key, bytes)| Ok((key, unpack(&bytes)?))).collect::<io::Result<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn columns_are_lossless(
            values in prop::collection::vec(
                prop::option::of(prop_oneof![
                    Just(i64::MIN),
                    Just(i64::MAX),
                    (0..9_i64).prop_map(|n| n * 4096),
                    any::<i64>(),
                ]),
                0..8,
            )
        ) {
            prop_assert_eq!(unpack(&pack(values.iter().copied())).unwrap(), values);
        }

        #[test]
        fn a_damaged_column_is_read_or_refused_within_bounds(
            runs in prop::collection::vec(any::<u16>(), 0..4),
            numbers in any::<(i64, i64, Vec<i64>)>(),
            damage in any::<(usize, u8)>(),
        ) {
            let (first, divisor, deltas) = numbers;
            let mut bytes = codec::encode_compact(&Column { runs, first, divisor, deltas });
            *bytes.get_mut(damage.0 % 32).unwrap_or(&mut 0) = damage.1;
            prop_assert!(unpack(&bytes).map_or(0, |values| values.len() as u64) <= MAX_ROWS);
        }
    }

    #[test]
    fn a_fuzzed_block_is_read_or_refused() {
        let key = anthill_protocol::metric::CORE_USED.labelled("cpu", 1);
        let columns = Columns {
            seconds: vec![5, 6, 7],
            clocks_ms: vec![0, 999, 2000],
            series: vec![(key, vec![Some(4), None, Some(48)])],
        };
        let plain = zstd::decode_all(&encode(columns, TO_SEND).unwrap()[..]).unwrap();
        crate::mutation::fuzz(&[plain], |bytes| {
            decode(&zstd::bulk::compress(bytes, TO_SEND).unwrap(), |_| true).is_ok()
        });
    }
}
