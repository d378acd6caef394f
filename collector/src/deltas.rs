//! A column's deltas, coded as what is left once earlier columns and the usual value are taken out.
//!
//! Many of a node's series move together: the memory that is free falls by what the cache gains.

use std::cmp::Reverse;

use crate::gamma::{Reader, Writer, unzigzag, width, zigzag};

/// How many of the changing columns before it one may be built on.
const REACH: usize = 128;
const MAX_TERMS: usize = 3;
/// Candidates are compared on so many rows, and only the best on all.
const TRIAL_ROWS: usize = 24;
/// What a term must save, in bits, to pay for itself and for reading its column.
const TERM_BITS: u32 = 48;

/// An earlier column's deltas, to be added or taken away.
#[derive(Clone, Copy)]
struct Term {
    /// Zero is the one just before.
    back: usize,
    sign: i64,
}

impl Term {
    fn added(self, to: &mut [i64], deltas: &[i64], times: i64) {
        for (sum, delta) in to.iter_mut().zip(deltas) {
            *sum = sum.wrapping_add(delta.wrapping_mul(self.sign * times));
        }
    }
}

/// About how many bits a number takes, beyond what a zero does.
fn bits(number: i64) -> u32 {
    width(number.unsigned_abs()) + 2 * u32::from(number != 0)
}

fn bits_around(centre: i64, numbers: &[i64]) -> u32 {
    numbers.iter().map(|number| bits(number.wrapping_sub(centre))).sum()
}

/// The median or zero, and about how many bits the numbers take once that is taken out.
fn centre(numbers: &[i64]) -> (u32, i64) {
    let median = *numbers.to_vec().select_nth_unstable(numbers.len() / 2).1;
    (bits_around(0, numbers), 0).min((bits_around(median, numbers) + bits(median), median))
}

fn likeliest_term(rest: &[i64], earlier: &[Vec<i64>]) -> Option<Term> {
    let rows = Vec::from_iter(rest.iter().copied().enumerate().filter(|&(_, delta)| delta != 0));
    let rows = Vec::from_iter(rows.iter().step_by(rows.len().div_ceil(TRIAL_ROWS).max(1)));
    let near = earlier.iter().rev().take(REACH).enumerate();
    let trials = near.filter(|(_, other)| other.len() == rest.len()).flat_map(|(back, other)| {
        [1, -1].map(|sign: i64| {
            let left = |&&(row, delta): &&(usize, i64)| {
                bits(delta.wrapping_sub(other[row].wrapping_mul(sign)))
            };
            (rows.iter().map(left).sum::<u32>(), Term { back, sign })
        })
    });
    trials.min_by_key(|&(bits, _)| bits).map(|(_, term)| term)
}

/// The distinct numbers, commonest first, and each number's place among them, if they are few.
/// That is so for floats that go between a few values, whose deltas are long.
fn tabulated(numbers: &[i64]) -> Option<(Vec<i64>, Vec<i64>)> {
    let mut sorted = numbers.to_vec();
    sorted.sort_unstable();
    let mut runs = Vec::from_iter(sorted.chunk_by(i64::eq));
    (2 * runs.len() < numbers.len()).then(|| {
        runs.sort_by_key(|run| Reverse(run.len()));
        let table = Vec::from_iter(runs.iter().map(|run| run[0]));
        let place = |number| table.iter().take_while(|&entry| entry != number).count() as u64;
        // Places alternate in sign, as a list's shortest codes do.
        let places = numbers.iter().map(place).map(unzigzag).collect();
        (table, places)
    })
}

fn written(terms: &[Term], centre: i64, table: &[i64], numbers: &[i64]) -> Vec<u8> {
    let mut writer = Writer::default();
    writer.count(terms.len());
    terms.iter().for_each(|term| writer.number((term.back as i64 + 1) * term.sign));
    writer.number(centre);
    writer.count(table.len());
    if !table.is_empty() {
        writer.list(table);
    }
    writer.list(numbers);
    writer.finish()
}

/// With no search for a shorter form.
pub(crate) fn encode_quickly(deltas: &[i64]) -> Vec<u8> {
    written(&[], 0, &[], deltas)
}

/// `earlier` has the deltas of the changing columns before this one, which must have some too.
pub(crate) fn encode(deltas: &[i64], earlier: &[Vec<i64>]) -> Vec<u8> {
    let (mut terms, mut rest, mut least) = (Vec::new(), deltas.to_vec(), centre(deltas));
    while terms.len() < MAX_TERMS
        && least.0 > TERM_BITS
        && let Some(term) = likeliest_term(&rest, earlier)
    {
        let mut left = rest.clone();
        term.added(&mut left, &earlier[earlier.len() - 1 - term.back], -1);
        let tried = centre(&left);
        if tried.0 + TERM_BITS > least.0 {
            break;
        }
        terms.push(term);
        (rest, least) = (left, tried);
    }
    let listed = tabulated(&rest).map(|(table, places)| written(&terms, 0, &table, &places));
    rest.iter_mut().for_each(|delta| *delta = delta.wrapping_sub(least.1));
    let plain = written(&terms, least.1, &[], &rest);
    listed.filter(|listed| listed.len() < plain.len()).unwrap_or(plain)
}

fn terms(reader: &mut Reader) -> Option<Vec<Term>> {
    let terms = (0..reader.count(MAX_TERMS)?).map(|_| {
        let number = reader.number()?;
        let back = usize::try_from(number.unsigned_abs()).ok()?.checked_sub(1)?;
        Some(Term { back, sign: number.signum() })
    });
    terms.collect()
}

/// The places of the columns that the one at `place` is built on.
pub(crate) fn sources(bytes: &[u8], place: usize) -> Option<Vec<usize>> {
    terms(&mut Reader::of(bytes))?.iter().map(|term| place.checked_sub(term.back + 1)).collect()
}

/// Of `earlier`, only the column's [`sources`] need be filled in.
pub(crate) fn decode(bytes: &[u8], length: usize, earlier: &[Vec<i64>]) -> Option<Vec<i64>> {
    let reader = &mut Reader::of(bytes);
    let (terms, centre, entries) = (terms(reader)?, reader.number()?, reader.count(length)?);
    let table = if entries > 0 { Some(reader.list(entries)?) } else { None };
    let mut deltas = reader.list(length)?;
    for delta in &mut deltas {
        if let Some(table) = &table {
            *delta = *table.get(usize::try_from(zigzag(*delta)).ok()?)?;
        }
        *delta = delta.wrapping_add(centre);
    }
    for term in terms {
        term.added(&mut deltas, earlier.iter().nth_back(term.back)?, 1);
    }
    Some(deltas)
}
