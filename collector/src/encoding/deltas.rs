//! Compresses a column of deltas by adding or subtracting a few earlier columns, called *terms*,
//! and subtracting the typical value. Only the small numbers that remain are stored.
//!
//! This works because many of a node's series move together. For example, free memory falls by what
//! the cache gains.

use std::cmp::Reverse;

use anthill_protocol::telemetry::changes;

use super::gamma::{BitReader, BitWriter, CodedList, width};

/// How many of the preceding non-constant columns a column may be predicted from.
const MAX_LOOKBACK: usize = 128;
const MAX_TERMS: usize = 4;
/// The earlier columns that might predict a column are first compared on this many rows. Only the
/// best `FINALISTS` are then compared on all rows.
const TRIAL_ROWS: usize = 24;
const FINALISTS: usize = 3;
/// The bits that predicting from one more column must save, to be worth recording that column and
/// decoding it.
const TERM_BITS: u32 = 80;
/// The first byte of a column that [`encode_quickly`] wrote. [`encode`] never starts a column with
/// this byte, so the decoder can tell the two forms apart.
const QUICK: u8 = 0;

/// An earlier column whose deltas are added or subtracted.
#[derive(Clone, Copy)]
struct Term {
    /// How many columns back the term is. Zero means the immediately preceding column.
    back: usize,
    sign: i64,
}

impl Term {
    fn add_to(self, to: &mut [i64], deltas: &[i64], times: i64) {
        for (sum, delta) in to.iter_mut().zip(deltas) {
            *sum = sum.wrapping_add(delta.wrapping_mul(self.sign * times));
        }
    }
}

/// Estimates the bits that a number takes, beyond what a zero takes.
fn bits(number: i64) -> u32 {
    width(number.unsigned_abs()) + 2 * u32::from(number != 0)
}

fn bits_around(centre: i64, numbers: &[i64]) -> u32 {
    numbers.iter().map(|number| bits(number.wrapping_sub(centre))).sum()
}

fn median(numbers: &[i64]) -> i64 {
    *numbers.to_vec().select_nth_unstable(numbers.len() / 2).1
}

/// Estimates the bits that the numbers take, after subtracting their median if that helps.
fn cost(numbers: &[i64]) -> u32 {
    let median = median(numbers);
    bits_around(0, numbers).min(bits_around(median, numbers) + bits(median))
}

/// The earlier columns that best predict `rest`, judged on a sample of the rows.
fn likely_terms(rest: &[i64], earlier: &[Vec<i64>]) -> impl Iterator<Item = Term> + use<> {
    let rows = Vec::from_iter(rest.iter().copied().enumerate().filter(|&(_, delta)| delta != 0));
    let rows = Vec::from_iter(rows.iter().step_by(rows.len().div_ceil(TRIAL_ROWS).max(1)));
    let near = earlier.iter().rev().take(MAX_LOOKBACK).enumerate();
    let trials = near.filter(|(_, other)| other.len() == rest.len()).flat_map(|(back, other)| {
        [1, -1].map(|sign: i64| {
            let left = |&&(row, delta): &&(usize, i64)| {
                bits(delta.wrapping_sub(other[row].wrapping_mul(sign)))
            };
            (rows.iter().map(left).sum::<u32>(), Term { back, sign })
        })
    });
    let mut trials = Vec::from_iter(trials);
    if trials.len() > FINALISTS {
        trials.select_nth_unstable_by_key(FINALISTS, |&(bits, _)| bits);
    }
    trials.into_iter().take(FINALISTS).map(|(_, term)| term)
}

/// Dictionary-encodes the numbers if few are distinct, returning the table, commonest first, and
/// each number's index. This helps floats that alternate between a few values, whose deltas are
/// long.
fn dictionary_encode(numbers: &[i64]) -> Option<(Vec<i64>, Vec<i64>)> {
    let mut sorted = numbers.to_vec();
    sorted.sort_unstable();
    let mut runs = Vec::from_iter(sorted.chunk_by(i64::eq));
    (2 * runs.len() < numbers.len()).then(|| {
        runs.sort_by_key(|run| Reverse(run.len()));
        let table = Vec::from_iter(runs.iter().map(|run| run[0]));
        let place = |number| table.iter().take_while(|&entry| entry != number).count() as i64;
        let places = numbers.iter().map(place).collect();
        (table, places)
    })
}

/// Writes everything that precedes the numbers. If `are_steps`, each number is relative to the
/// previous one.
fn header(terms: &[Term], are_steps: bool, centre: i64, table: &[i64]) -> BitWriter {
    let mut writer = BitWriter::default();
    writer.count(terms.len());
    for term in terms.iter() {
        writer.number((term.back as i64 + 1) * term.sign);
    }
    writer.count(are_steps.into());
    writer.number(centre);
    writer.count(table.len());
    if !table.is_empty() {
        writer.list(&CodedList::shortest(table));
    }
    writer
}

/// Encodes the non-zero deltas in the format of a frame's changes, without searching for a shorter
/// form.
pub(crate) fn encode_quickly(deltas: &[i64]) -> Vec<u8> {
    let mut writer = changes::Writer::default();
    writer.bytes.reserve(4 * deltas.len());
    writer.bytes.push(QUICK);
    let changed = deltas.iter().enumerate().filter(|&(_, &delta)| delta != 0);
    for (row, &delta) in changed {
        writer.put(row, delta);
    }
    writer.bytes
}

fn decode_quickly(bytes: &[u8], length: usize) -> Option<Vec<i64>> {
    let mut deltas = vec![0; length];
    changes::read(bytes, usize::MAX, |row, delta| deltas.get_mut(row).map(|it| *it = delta))?;
    Some(deltas)
}

/// Encodes `rest`, which is what the earlier columns in `terms` did not predict, in whichever form
/// is shortest.
fn shortest(terms: &[Term], rest: &[i64]) -> Vec<u8> {
    let form = |header: BitWriter, numbers: &[i64]| (header, CodedList::shortest(numbers));
    let around = |centre: i64| {
        let numbers = Vec::from_iter(rest.iter().map(|delta| delta.wrapping_sub(centre)));
        form(header(terms, false, centre, &[]), &numbers)
    };
    let mut last = rest[0];
    let steps = rest.iter().map(|&delta| delta.wrapping_sub(std::mem::replace(&mut last, delta)));
    let others = [
        Some(median(rest)).filter(|&median| median != 0).map(around),
        Some(form(header(terms, true, rest[0], &[]), &Vec::from_iter(steps))),
        dictionary_encode(rest)
            .map(|(table, places)| form(header(terms, false, 0, &table), &places)),
    ];
    let bits = |(header, list): &(BitWriter, CodedList)| header.length_bits() + list.bits();
    let shorter = |best, other| std::cmp::min_by_key(best, other, bits);
    let (mut writer, list) = others.into_iter().flatten().fold(around(0), shorter);
    writer.list(&list);
    writer.finish()
}

/// Encodes a non-empty column of deltas. `earlier` holds the deltas of the non-constant columns
/// before it.
pub(crate) fn encode(deltas: &[i64], earlier: &[Vec<i64>]) -> Vec<u8> {
    let mut terms = Vec::new();
    let mut rest = deltas.to_vec();
    let mut least = cost(deltas);
    while terms.len() < MAX_TERMS && least > TERM_BITS {
        let tried = likely_terms(&rest, earlier).map(|term| {
            let mut left = rest.clone();
            term.add_to(&mut left, &earlier[earlier.len() - 1 - term.back], -1);
            (cost(&left), term, left)
        });
        let best = tried.min_by_key(|&(cost, ..)| cost);
        let Some((cost, term, left)) = best.filter(|(cost, ..)| cost + TERM_BITS <= least) else {
            break;
        };
        terms.push(term);
        rest = left;
        least = cost;
    }
    shortest(&terms, &rest)
}

fn terms(reader: &mut BitReader) -> Option<Vec<Term>> {
    let terms = (0..reader.count(MAX_TERMS)?).map(|_| {
        let number = reader.number()?;
        let back = usize::try_from(number.unsigned_abs()).ok()?.checked_sub(1)?;
        Some(Term { back, sign: number.signum() })
    });
    terms.collect()
}

/// The indexes of the columns from which the column at `place` is predicted.
pub(crate) fn sources(bytes: &[u8], place: usize) -> Option<Vec<usize>> {
    if bytes.first() == Some(&QUICK) {
        return Some(Vec::new());
    }
    terms(&mut BitReader::new(bytes))?.iter().map(|term| place.checked_sub(term.back + 1)).collect()
}

/// Decodes a column's deltas. Only the column's [`sources`] need to be filled in within `earlier`.
pub(crate) fn decode(bytes: &[u8], length: usize, earlier: &[Vec<i64>]) -> Option<Vec<i64>> {
    if let [QUICK, rest @ ..] = bytes {
        return decode_quickly(rest, length);
    }
    let reader = &mut BitReader::new(bytes);
    let terms = terms(reader)?;
    let are_steps = reader.count(1)? == 1;
    let mut centre = reader.number()?;
    let entries = reader.count(length)?;
    let table = if entries > 0 { Some(reader.list(entries)?) } else { None };
    let mut deltas = reader.list(length)?;
    for delta in &mut deltas {
        if let Some(table) = &table {
            *delta = *table.get(usize::try_from(*delta).ok()?)?;
        }
        *delta = delta.wrapping_add(centre);
        if are_steps {
            centre = *delta;
        }
    }
    for term in terms {
        term.add_to(&mut deltas, earlier.iter().nth_back(term.back)?, 1);
    }
    Some(deltas)
}
