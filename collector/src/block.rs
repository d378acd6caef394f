//! A sealed chunk: its series' names, and columns of deltas. It is lossless.
//!
//! Names and first values are left plain and together, since a segment compresses each block
//! against another node's, where most are the same.

use std::io;

use anthill_protocol::codec;
use anthill_protocol::metric::SeriesKey;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::columns::Columns;
use crate::deltas;

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    ToKeep,
    /// It lasts as long as one query.
    ToSend,
}

/// Far more than a chunk or a rollup has.
const MAX_ROWS: usize = u16::MAX as usize;
/// The seconds and the clock come before the series.
const UNNAMED: usize = 2;

#[derive(Default, Serialize, Deserialize)]
struct Block {
    keys: Vec<SeriesKey>,
    rows: u16,
    /// For each column, the lengths of runs of known and of unknown values, in turn, or none if
    /// all rows are known.
    runs: Vec<Vec<u16>>,
    firsts: Vec<i64>,
    /// Each divides all its column's deltas. Zero means that the column is constant.
    divisors: Vec<i64>,
    /// For each column that is not.
    deltas: Vec<Bytes>,
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Block {
    /// Adds all of a column but its deltas, which it returns if there are any.
    fn push(&mut self, values: &[Option<i64>]) -> Option<Vec<i64>> {
        let runs = values.chunk_by(|a, b| a.is_some() == b.is_some()).map(|run| run.len() as u16);
        let none_known = values.first().copied().flatten().is_none().then_some(0);
        let runs = Vec::from_iter(none_known.into_iter().chain(runs));
        self.runs.push(if runs == [self.rows] { Vec::new() } else { runs });
        let known = Vec::from_iter(values.iter().copied().flatten());
        self.firsts.push(known.first().copied().unwrap_or(0));
        let deltas = known.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
        let divisor =
            deltas.clone().map(i64::unsigned_abs).fold(0, |all, one| gcd(one, all)) as i64;
        self.divisors.push(divisor);
        (divisor != 0).then(|| deltas.map(|delta| delta.wrapping_div(divisor)).collect())
    }

    fn runs(&self, column: usize) -> Option<&[u16]> {
        let runs = self.runs.get(column)?;
        let runs = if runs.is_empty() { std::slice::from_ref(&self.rows) } else { runs };
        (runs.iter().map(|&run| usize::from(run)).sum::<usize>() <= MAX_ROWS).then_some(runs)
    }

    /// Each column's deltas, which are empty for a constant one, and may be for one that is not wanted.
    fn deltas(&self, is_wanted: &[bool]) -> Option<Vec<Vec<i64>>> {
        let changing =
            (0..is_wanted.len()).zip(&self.divisors).filter(|&(_, divisor)| *divisor != 0);
        let changing = Vec::from_iter(changing.map(|(column, _)| column));
        let mut is_needed = Vec::from_iter(changing.iter().map(|&column| is_wanted[column]));
        for place in (0..changing.len()).rev() {
            if is_needed[place] {
                let sources = deltas::sources(self.deltas.get(place)?, place)?;
                sources.into_iter().for_each(|source| is_needed[source] = true);
            }
        }
        let mut decoded = vec![Vec::new(); changing.len()];
        for (place, &column) in changing.iter().enumerate().filter(|&(place, _)| is_needed[place]) {
            let known: usize =
                self.runs(column)?.iter().step_by(2).map(|&run| usize::from(run)).sum();
            decoded[place] =
                deltas::decode(self.deltas.get(place)?, known.checked_sub(1)?, &decoded[..place])?;
        }
        let mut all = vec![Vec::new(); is_wanted.len()];
        changing.into_iter().zip(decoded).for_each(|(column, deltas)| all[column] = deltas);
        Some(all)
    }

    fn values(&self, column: usize, deltas: &[i64]) -> Option<Vec<Option<i64>>> {
        let (mut value, divisor) = (*self.firsts.get(column)?, *self.divisors.get(column)?);
        let mut deltas = deltas.iter();
        let mut next = || {
            let following = value.wrapping_add(deltas.next().unwrap_or(&0).wrapping_mul(divisor));
            std::mem::replace(&mut value, following)
        };
        let mut values = Vec::new();
        for (known, &run) in [true, false].into_iter().cycle().zip(self.runs(column)?) {
            values.extend((0..run).map(|_| known.then(&mut next)));
        }
        Some(values)
    }

    fn columns(mut self, wanted: impl Fn(&SeriesKey) -> bool) -> Option<Columns> {
        let keys = std::mem::take(&mut self.keys);
        let is_wanted = Vec::from_iter([true; UNNAMED].into_iter().chain(keys.iter().map(wanted)));
        let deltas = self.deltas(&is_wanted)?;
        let values = |column: usize| self.values(column, &deltas[column]);
        let series = (UNNAMED..).zip(keys).filter(|&(column, _)| is_wanted[column]);
        Some(Columns {
            seconds: values(0)?.into_iter().flatten().collect(),
            clocks_ms: values(1)?.into_iter().flatten().collect(),
            series: series
                .map(|(column, key)| Some((key, values(column)?)))
                .collect::<Option<_>>()?,
        })
    }
}

pub(crate) fn encode(columns: Columns, purpose: Purpose) -> Bytes {
    let Columns { seconds, clocks_ms, series } = columns;
    let (keys, series): (Vec<_>, Vec<_>) = series.into_iter().unzip();
    let mut block = Block { keys, rows: seconds.len() as u16, ..Block::default() };
    let unnamed = [seconds, clocks_ms].map(|all| Vec::from_iter(all.into_iter().map(Some)));
    let changing =
        Vec::from_iter(unnamed.into_iter().chain(series).filter_map(|values| block.push(&values)));
    let coded = changing.iter().enumerate().map(|(place, deltas)| match purpose {
        Purpose::ToKeep => deltas::encode(deltas, &changing[..place]),
        Purpose::ToSend => deltas::encode_quickly(deltas),
    });
    block.deltas = coded.map(Bytes::from).collect();
    codec::encode_compact(&block).into()
}

/// The same block with only the wanted series.
pub(crate) fn narrow(bytes: &[u8], wanted: impl Fn(&SeriesKey) -> bool) -> io::Result<Bytes> {
    Ok(encode(decode(bytes, wanted)?, Purpose::ToSend))
}

pub(crate) fn decode(bytes: &[u8], wanted: impl Fn(&SeriesKey) -> bool) -> io::Result<Columns> {
    let block: Block = codec::decode(bytes).map_err(io::Error::other)?;
    block.columns(wanted).ok_or_else(|| io::Error::other("a block's columns are malformed"))
}

#[cfg(test)]
mod tests {
    use anthill_protocol::metric::CORE_USED;
    use proptest::prelude::*;

    use super::*;

    fn table(series: &[Vec<Option<i64>>]) -> Columns {
        let seconds = Vec::from_iter(0..series[0].len() as i64);
        let series =
            series.iter().enumerate().map(|(n, all)| (CORE_USED.labelled("cpu", n), all.clone()));
        Columns { clocks_ms: seconds.clone(), seconds, series: series.collect() }
    }

    /// Two noisy series, their difference, a float with three values, and one that seldom changes.
    fn related(rows: usize) -> Vec<Vec<Option<i64>>> {
        let mut random = fastrand::Rng::with_seed(1);
        let rows = Vec::from_iter((0..rows as i64).map(|row| {
            let (a, b) = (random.i64(0..1 << 20), random.i64(0..1 << 14));
            [a, b, a - b, [0.1_f64, 0.7, 2.3][random.usize(0..3)].to_bits() as i64, row / 37]
        }));
        (0..5).map(|column| rows.iter().map(|row| Some(row[column])).collect()).collect()
    }

    fn value() -> impl Strategy<Value = Option<i64>> {
        let extreme = prop::sample::select(vec![i64::MIN, i64::MAX, 0]);
        prop::option::weighted(
            0.95,
            prop_oneof![extreme, (0..9_i64).prop_map(|n| n * 4096), any::<i64>()],
        )
    }

    proptest! {
        #[test]
        fn columns_are_lossless(first in prop::collection::vec(value(), 0..40), second in prop::collection::vec(value(), 0..40)) {
            let sums = first.iter().zip(&second).map(|(a, b)| Some(a.as_ref()?.wrapping_add(b.unwrap_or(0))));
            let series = [first.clone(), second.clone(), sums.collect(), first];
            for purpose in [Purpose::ToKeep, Purpose::ToSend] {
                prop_assert_eq!(decode(&encode(table(&series), purpose), |_| true).unwrap(), table(&series));
            }
        }
    }

    #[test]
    fn what_follows_from_other_series_or_repeats_costs_little_and_reads_alone() {
        let series = related(300);
        let [of_two, of_all] = [2, 5].map(|count| encode(table(&series[..count]), Purpose::ToKeep));
        assert!(of_all.len() < of_two.len() + 400, "{} {}", of_all.len(), of_two.len());
        for one in table(&series).series {
            let narrowed = narrow(&of_all, |key| *key == one.0).unwrap();
            assert_eq!(decode(&narrowed, |_| true).unwrap().series, [one]);
        }
    }

    #[test]
    fn a_fuzzed_block_is_read_or_refused() {
        let mut series = related(40);
        series.push(vec![Some(4), None, Some(48)]);
        let block = encode(table(&series), Purpose::ToKeep).to_vec();
        crate::mutation::fuzz(&[block], |bytes| decode(bytes, |_| true).is_ok());
    }
}
