//! The lossless encoding of a sealed chunk: its series' names, and columns of deltas.
//!
//! Names and first values are stored together and uncompressed, because a segment compresses each
//! block against another node's block, where most of them are the same.

use std::collections::BTreeMap;
use std::io;

use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::cursor::Cursor;
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::packed_key::PackedKey;
use bytes::Bytes;
use serde::Serialize;

use super::columns::Columns;
use super::decimals::Decimals;
use super::deltas;

/// Whether a block is encoded for small size or for speed.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Storage,
    /// Like `Storage`, and floats are stored as decimals. Release 0.1 cannot read such a block.
    DecimalStorage,
    /// Encoded quickly, because the block lives only as long as one query.
    Transfer,
}

/// The most rows that a block may declare. No real chunk or rollup comes near this limit.
const MAX_ROWS: usize = u16::MAX as usize;
/// The number of unnamed columns that come before the series: one for the seconds, one for the
/// clock.
const UNNAMED_COLUMNS: usize = 2;

#[derive(Default, Serialize)]
struct Block<'a> {
    keys: Vec<PackedKey<'a>>,
    rows: u16,
    /// For each column with gaps, the lengths of its alternating runs of known and unknown values.
    runs: BTreeMap<usize, Vec<u16>>,
    firsts: Vec<i64>,
    /// For each column, a common divisor of its deltas. Zero means that the column is constant.
    divisors: Vec<i64>,
    /// The encoded deltas of each column that is not constant.
    deltas: Vec<&'a serde_bytes::Bytes>,
    /// The columns of floats that are stored as whole numbers. A block with none has the layout of
    /// release 0.1.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    decimals: BTreeMap<usize, Decimals>,
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn malformed() -> io::Error {
    io::Error::other("a block's columns are malformed")
}

/// For each column of a block with these keys, whether to decode it.
fn wanted_columns(keys: &[PackedKey], wanted: impl Fn(&PackedKey) -> bool) -> Vec<bool> {
    [true; UNNAMED_COLUMNS].into_iter().chain(keys.iter().map(wanted)).collect()
}

fn unpack_wanted(keys: &[PackedKey], is_wanted: &[bool]) -> Option<Vec<SeriesKey>> {
    let wanted =
        keys.iter().zip(&is_wanted[UNNAMED_COLUMNS..]).filter(|(_, is_wanted)| **is_wanted);
    wanted.map(|(key, _)| key.unpack().ok()).collect()
}

impl<'a> Block<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Option<Self> {
        Self::read_with(cursor, |cursor| cursor.list(PackedKey::read))
    }

    fn read_with(
        cursor: &mut Cursor<'a>,
        read_keys: impl FnOnce(&mut Cursor<'a>) -> Option<Vec<PackedKey<'a>>>,
    ) -> Option<Self> {
        let of_column = |entry: &mut Cursor| Some((entry.number()?, entry.list(Cursor::number)?));
        let decimals = |entry: &mut Cursor| {
            let column = entry.number()?;
            entry.fields(2)?;
            Some((column, Decimals { places: entry.number()?, corrections: entry.bytes()?.into() }))
        };
        let has_decimals = Cursor(cursor.0).fields(7).is_some();
        cursor.fields(if has_decimals { 7 } else { 6 })?;
        Some(Self {
            keys: read_keys(cursor)?,
            rows: cursor.number()?,
            runs: cursor.map(of_column)?.into_iter().collect(),
            firsts: cursor.list(Cursor::number)?,
            divisors: cursor.list(Cursor::number)?,
            deltas: cursor.list(|one| one.bytes().map(serde_bytes::Bytes::new))?,
            decimals: match has_decimals {
                true => cursor.map(decimals)?.into_iter().collect(),
                false => BTreeMap::new(),
            },
        })
    }

    /// Adds a column's first value, runs and divisor. Returns its deltas, unless it is constant.
    fn push(&mut self, values: &[Option<i64>], purpose: Purpose) -> Option<Vec<i64>> {
        if values.len() != usize::from(self.rows) || values.contains(&None) {
            let runs =
                values.chunk_by(|a, b| a.is_some() == b.is_some()).map(|run| run.len() as u16);
            let none_known = values.first().copied().flatten().is_none().then_some(0);
            self.runs.insert(self.firsts.len(), none_known.into_iter().chain(runs).collect());
        }
        let mut known = values.iter().copied().flatten();
        let mut last = known.next().unwrap_or(0);
        self.firsts.push(last);
        if known.clone().all(|value| value == last) {
            self.divisors.push(0);
            return None;
        }
        let mut deltas = Vec::with_capacity(values.len());
        deltas.extend(known.map(|value| value.wrapping_sub(std::mem::replace(&mut last, value))));
        let mut sizes = deltas.iter().map(|delta| delta.unsigned_abs());
        let divisor = match purpose {
            Purpose::Storage | Purpose::DecimalStorage => {
                sizes.try_fold(0, |all, one| Some(gcd(one, all)).filter(|&n| n != 1))
            }
            Purpose::Transfer => None,
        };
        if let Some(divisor) = divisor {
            for delta in deltas.iter_mut() {
                *delta = delta.wrapping_div(divisor as i64);
            }
        }
        self.divisors.push(divisor.unwrap_or(1) as i64);
        Some(deltas)
    }

    /// Encodes the block, given the deltas of its non-constant columns.
    fn finish(self, changing: &[Vec<i64>], purpose: Purpose) -> Bytes {
        let coded = changing.iter().enumerate().map(|(place, deltas)| match purpose {
            Purpose::Storage | Purpose::DecimalStorage => {
                deltas::encode(deltas, &changing[..place])
            }
            Purpose::Transfer => deltas::encode_quickly(deltas),
        });
        let coded = Vec::from_iter(coded);
        let deltas = coded.iter().map(|bytes| serde_bytes::Bytes::new(bytes)).collect();
        codec::encode_compact(&Block { deltas, ..self }).into()
    }

    fn runs(&self, column: usize) -> Option<&[u16]> {
        let runs = self.runs.get(&column).map_or(std::slice::from_ref(&self.rows), Vec::as_slice);
        (runs.iter().map(|&run| usize::from(run)).sum::<usize>() <= MAX_ROWS).then_some(runs)
    }

    /// Decodes the index and deltas of each unnamed or wanted column. A constant column has no
    /// deltas.
    fn deltas(&self, is_wanted: &[bool]) -> Option<Vec<(usize, Vec<i64>)>> {
        if [self.firsts.len(), self.divisors.len()] != [is_wanted.len(); 2] {
            return None;
        }
        let changing = Vec::from_iter((0..is_wanted.len()).filter(|&one| self.divisors[one] != 0));
        let mut is_needed = Vec::from_iter(changing.iter().map(|&column| is_wanted[column]));
        for place in (0..changing.len()).rev() {
            if is_needed[place] {
                let sources = deltas::sources(self.deltas.get(place)?, place)?;
                for source in sources {
                    is_needed[source] = true;
                }
            }
        }
        let mut decoded = vec![Vec::new(); changing.len()];
        for (place, &column) in changing.iter().enumerate().filter(|&(place, _)| is_needed[place]) {
            let known: usize =
                self.runs(column)?.iter().step_by(2).map(|&run| usize::from(run)).sum();
            decoded[place] =
                deltas::decode(self.deltas.get(place)?, known.checked_sub(1)?, &decoded[..place])?;
        }
        let columns = (0..is_wanted.len()).filter(|&column| is_wanted[column]).map(|column| {
            let place = changing.binary_search(&column);
            (column, place.map(|place| std::mem::take(&mut decoded[place])).unwrap_or_default())
        });
        Some(columns.collect())
    }

    fn values(&self, column: usize, deltas: &[i64]) -> Option<Vec<Option<i64>>> {
        let mut value = self.firsts[column];
        let divisor = self.divisors[column];
        let runs = self.runs(column)?;
        let mut known = 0;
        let mut values = vec![None; runs.iter().map(|&run| usize::from(run)).sum()];
        let mut rest = &mut values[..];
        for pair in runs.chunks(2) {
            for place in rest.split_off_mut(..pair[0].into())? {
                *place = Some(value);
                value = value.wrapping_add(deltas.get(known).unwrap_or(&0).wrapping_mul(divisor));
                known += 1;
            }
            rest.split_off_mut(..pair.get(1).copied().unwrap_or(0).into())?;
        }
        if let Some(decimals) = self.decimals.get(&column) {
            decimals.restore(&mut values)?;
        }
        Some(values)
    }

    /// Decodes the wanted columns, whose keys are `keys`.
    fn columns(&self, is_wanted: &[bool], keys: Vec<SeriesKey>) -> Option<Columns> {
        let all = self.deltas(is_wanted)?.into_iter();
        let mut all = all.map(|(column, deltas)| self.values(column, &deltas));
        let mut unnamed =
            || Some(all.next()??.into_iter().map(Option::unwrap_or_default).collect());
        let seconds = unnamed().filter(|all: &Vec<_>| all.is_sorted())?;
        let clocks_ms = unnamed()?;
        let series = keys.into_iter().zip(all).map(|(key, values)| Some((key, values?)));
        Some(Columns { seconds, clocks_ms, series: series.collect::<Option<_>>()? })
    }
}

pub(crate) fn encode(columns: Columns, purpose: Purpose) -> Bytes {
    let Columns { seconds, clocks_ms, mut series } = columns;
    let keys = series.iter().map(|(key, _)| PackedKey::pack(key)).collect();
    let mut block = Block { keys, rows: seconds.len() as u16, ..Block::default() };
    for (column, (key, values)) in (UNNAMED_COLUMNS..).zip(&mut series) {
        if matches!(purpose, Purpose::DecimalStorage) && key.is_external() {
            block.decimals.extend(Decimals::convert(values).map(|decimals| (column, decimals)));
        }
    }
    let unnamed = [seconds, clocks_ms].map(|all| Vec::from_iter(all.into_iter().map(Some)));
    let all = unnamed.iter().chain(series.iter().map(|(_, values)| values));
    let changing = Vec::from_iter(all.filter_map(|values| block.push(values, purpose)));
    block.finish(&changing, purpose)
}

/// Returns the start of a block, up to its deltas. Other nodes' blocks mostly repeat these names
/// and first values.
pub(crate) fn without_deltas(bytes: &[u8]) -> &[u8] {
    let block = Block::read(&mut Cursor(bytes));
    let first_deltas = block.and_then(|block| Some(block.deltas.first()?.as_ptr()));
    first_deltas.map_or(bytes, |deltas| &bytes[..deltas.addr() - bytes.as_ptr().addr()])
}

/// Re-encodes a block with only the wanted series.
pub(crate) fn select_series(
    bytes: &[u8],
    wanted: impl Fn(&PackedKey) -> bool,
) -> io::Result<Bytes> {
    let whole = Block::read(&mut Cursor(bytes)).ok_or_else(malformed)?;
    let mut part = Block { rows: whole.rows, ..Block::default() };
    let mut changing = Vec::new();
    for (column, deltas) in
        whole.deltas(&wanted_columns(&whole.keys, wanted)).ok_or_else(malformed)?
    {
        part.keys
            .extend(column.checked_sub(UNNAMED_COLUMNS).map(|named| whole.keys[named].clone()));
        part.runs.extend(whole.runs.get(&column).map(|runs| (part.firsts.len(), runs.clone())));
        part.decimals.extend(whole.decimals.get(&column).map(|it| (part.firsts.len(), it.clone())));
        part.firsts.push(whole.firsts[column]);
        part.divisors.push(whole.divisors[column]);
        changing.extend((whole.divisors[column] != 0).then_some(deltas));
    }
    Ok(part.finish(&changing, Purpose::Transfer))
}

pub(crate) fn decode(bytes: &[u8], wanted: impl Fn(&PackedKey) -> bool) -> io::Result<Columns> {
    let columns = Block::read(&mut Cursor(bytes)).and_then(|block| {
        let is_wanted = wanted_columns(&block.keys, wanted);
        block.columns(&is_wanted, unpack_wanted(&block.keys, &is_wanted)?)
    });
    columns.ok_or_else(malformed)
}

/// Decodes the same few series from one block after another. Reading a block's hundreds of keys
/// takes longer than decoding a few columns, and most blocks have the same keys as the one before.
#[derive(Default)]
pub(crate) struct Decoder {
    /// The last block's list of keys, as the block has it.
    encoded_keys: Option<Vec<u8>>,
    is_wanted: Vec<bool>,
    wanted_keys: Vec<SeriesKey>,
}

impl Decoder {
    /// Like [`decode`]. `wanted` must accept the same keys in every call.
    pub(crate) fn decode(
        &mut self,
        bytes: &[u8],
        wanted: impl Fn(&PackedKey) -> bool,
    ) -> io::Result<Columns> {
        let block = Block::read_with(&mut Cursor(bytes), |cursor| {
            self.pass_keys(cursor, wanted).map(|()| Vec::new())
        });
        let columns = block.and_then(|it| it.columns(&self.is_wanted, self.wanted_keys.clone()));
        columns.ok_or_else(malformed)
    }

    /// Moves past a block's keys, and chooses among them unless they are those of the last block.
    fn pass_keys(
        &mut self,
        cursor: &mut Cursor,
        wanted: impl Fn(&PackedKey) -> bool,
    ) -> Option<()> {
        let start = cursor.0;
        if let Some(rest) = self.encoded_keys.as_deref().and_then(|last| start.strip_prefix(last)) {
            cursor.0 = rest;
            return Some(());
        }
        let keys = cursor.list(PackedKey::read)?;
        let is_wanted = wanted_columns(&keys, wanted);
        let wanted_keys = unpack_wanted(&keys, &is_wanted)?;
        let encoded_keys = Some(start[..start.len() - cursor.0.len()].to_vec());
        *self = Self { encoded_keys, is_wanted, wanted_keys };
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::telemetry::metric::CORE_USED;
    use proptest::prelude::*;

    use super::*;

    fn table(series: &[Vec<Option<i64>>]) -> Columns {
        let seconds = Vec::from_iter(0..series[0].len() as i64);
        let series =
            series.iter().enumerate().map(|(n, all)| (CORE_USED.labelled("cpu", n), all.clone()));
        Columns { clocks_ms: seconds.clone(), seconds, series: series.collect() }
    }

    /// Like `table`, but keys the series as an added sensor's, whose values are floats.
    fn floats(series: &[Vec<Option<i64>>]) -> Columns {
        let mut columns = table(series);
        for (key, _) in &mut columns.series {
            *key = SeriesKey::external("added", key.labels.clone());
        }
        columns
    }

    fn float() -> impl Strategy<Value = Option<i64>> {
        let odd = prop::sample::select(vec![-0.0, f64::NAN, f64::INFINITY, 1e300, 5e-324, 9.3e18]);
        let thousandths = (-99_999..99_999).prop_map(|n: i32| f64::from(n) * 0.001);
        let bits = prop_oneof![9 => thousandths, 1 => odd].prop_map(|it: f64| it.to_bits() as i64);
        prop::option::weighted(0.9, bits)
    }

    /// Two noisy series, their difference, a float with three values, and a series that seldom
    /// changes.
    fn related(rows: usize) -> Vec<Vec<Option<i64>>> {
        let mut random = fastrand::Rng::with_seed(1);
        let rows = Vec::from_iter((0..rows as i64).map(|row| {
            let a = random.i64(0..1 << 20);
            let b = random.i64(0..1 << 14);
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
        fn floats_keep_every_bit(series in prop::collection::vec(prop::collection::vec(float(), 0..12), 1..4)) {
            let block = encode(floats(&series), Purpose::DecimalStorage);
            prop_assert_eq!(decode(&block, |_| true).unwrap(), floats(&series));
            for one in floats(&series).series {
                let narrowed = select_series(&block, |key| key.unpack().unwrap() == one.0).unwrap();
                prop_assert_eq!(decode(&narrowed, |_| true).unwrap().series, [one]);
            }
        }

        #[test]
        fn columns_are_lossless(first in prop::collection::vec(value(), 0..40), second in prop::collection::vec(value(), 0..40)) {
            let sums = first.iter().zip(&second).map(|(a, b)| Some(a.as_ref()?.wrapping_add(b.unwrap_or(0))));
            let series = [first.clone(), second.clone(), sums.collect(), first];
            for purpose in [Purpose::Storage, Purpose::Transfer] {
                prop_assert_eq!(decode(&encode(table(&series), purpose), |_| true).unwrap(), table(&series));
            }
        }
    }

    #[test]
    fn derived_or_repetitive_series_are_small_and_decode_on_their_own() {
        let series = related(300);
        let [of_two, of_all] =
            [2, 5].map(|count| encode(table(&series[..count]), Purpose::Storage));
        assert!(of_all.len() < of_two.len() + 400, "{} {}", of_all.len(), of_two.len());
        for one in table(&series).series {
            let narrowed = select_series(&of_all, |key| key.unpack().unwrap() == one.0).unwrap();
            assert_eq!(decode(&narrowed, |_| true).unwrap().series, [one]);
        }
    }

    #[test]
    fn a_float_that_seldom_changes_is_short_to_send() {
        let values = (0..300).map(|row| Some((f64::from(row / 15) * 0.1).to_bits() as i64));
        let [steady, slow] = [vec![Some(1); 300], values.collect()]
            .map(|column| encode(table(&[column]), Purpose::Transfer).len());
        assert!(slow < steady + 200, "{slow} {steady}");
    }

    #[test]
    fn floats_take_little_more_than_whole_numbers_once_every_collector_can_read_decimals() {
        let whole = &related(300)[..3];
        let as_float = |n: &Option<i64>| n.map(|n| (n as f64 * 0.001).to_bits() as i64);
        let series =
            Vec::from_iter(whole.iter().map(|all| Vec::from_iter(all.iter().map(as_float))));
        let [old, new] =
            [Purpose::Storage, Purpose::DecimalStorage].map(|to| encode(floats(&series), to));
        assert!(Cursor(&old).fields(6).is_some(), "release 0.1 reads only six fields");
        let whole = encode(table(whole), Purpose::Storage).len();
        assert!(
            new.len() < whole + 200 && old.len() > 3 * whole,
            "{} {} {whole}",
            old.len(),
            new.len()
        );
    }

    #[test]
    fn a_decoder_follows_the_keys_as_they_change_from_block_to_block() {
        let wanted = |key: &PackedKey| key.unpack().unwrap().label("cpu") != Some("1");
        let mut decoder = Decoder::default();
        for (series, rows) in [(3, 20), (3, 30), (5, 30), (1, 30), (3, 20)] {
            let mut expected = table(&related(rows)[..series]);
            let block = encode(table(&related(rows)[..series]), Purpose::Storage);
            expected.series.retain(|(key, _)| key.label("cpu") != Some("1"));
            assert_eq!(decoder.decode(&block, wanted).unwrap(), expected);
        }
    }

    #[test]
    fn seconds_out_of_order_are_refused() {
        let columns = Columns { seconds: vec![100, 5000, 101], ..table(&[vec![Some(1); 3]]) };
        assert!(decode(&encode(columns, Purpose::Storage), |_| true).is_err());
    }

    #[test]
    fn a_fuzzed_block_is_read_or_refused() {
        let mut series = related(40);
        series.push(vec![Some(4), None, Some(48)]);
        let blocks =
            [Purpose::Storage, Purpose::Transfer].map(|to| encode(table(&series), to).to_vec());
        let inexact = [0.1_f64, 0.1 + 0.2, 0.5].map(|it| Some(it.to_bits() as i64));
        let decimals = encode(floats(&[inexact.to_vec()]), Purpose::DecimalStorage).to_vec();
        let blocks = [&blocks[..], &[decimals]].concat();
        anthill_fuzz::fuzz(&blocks, |bytes| {
            let mut decoder = Decoder::default();
            decoder.decode(&blocks[0], |_| true).unwrap();
            assert_eq!(decoder.decode(bytes, |_| true).ok(), decode(bytes, |_| true).ok());
            select_series(bytes, |_| true).is_ok() & decode(bytes, |_| true).is_ok()
        });
    }
}
