//! A column's deltas, coded as what is left once earlier columns and the usual value are taken out.
//!
//! Many of a node's series move together: the memory that is free falls by what the cache gains.

use std::cmp::Reverse;

use anthill_protocol::changes;

use crate::gamma::{List, Reader, Writer, width};

/// How many of the changing columns before it one may be built on.
const REACH: usize = 128;
const MAX_TERMS: usize = 4;
/// Candidates are compared on so many rows, and only the finalists on all.
const TRIAL_ROWS: usize = 24;
const FINALISTS: usize = 3;
/// What a term must save, in bits, to pay for itself and for reading its column.
const TERM_BITS: u32 = 80;
/// The first byte of the quick form. In the other, it would be a count of far too many terms.
const QUICK: u8 = 0;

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

fn median(numbers: &[i64]) -> i64 {
    *numbers.to_vec().select_nth_unstable(numbers.len() / 2).1
}

/// About how many bits the numbers take, once their median is taken out if that helps.
fn cost(numbers: &[i64]) -> u32 {
    let median = median(numbers);
    bits_around(0, numbers).min(bits_around(median, numbers) + bits(median))
}

/// The terms that do best on a few rows.
fn likely_terms(rest: &[i64], earlier: &[Vec<i64>]) -> impl Iterator<Item = Term> + use<> {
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
    let mut trials = Vec::from_iter(trials);
    if trials.len() > FINALISTS {
        trials.select_nth_unstable_by_key(FINALISTS, |&(bits, _)| bits);
    }
    trials.into_iter().take(FINALISTS).map(|(_, term)| term)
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
        let place = |number| table.iter().take_while(|&entry| entry != number).count() as i64;
        let places = numbers.iter().map(place).collect();
        (table, places)
    })
}

/// All that comes before the numbers. If they `are_steps`, each counts from the one before.
fn head(terms: &[Term], are_steps: bool, centre: i64, table: &[i64]) -> Writer {
    let mut writer = Writer::default();
    writer.count(terms.len());
    terms.iter().for_each(|term| writer.number((term.back as i64 + 1) * term.sign));
    writer.count(are_steps.into());
    writer.number(centre);
    writer.count(table.len());
    if !table.is_empty() {
        writer.list(&List::shortest(table));
    }
    writer
}

/// With no search for a shorter form: those that are not zero, as a frame has its changes.
pub(crate) fn encode_quickly(deltas: &[i64]) -> Vec<u8> {
    let mut writer = changes::Writer::default();
    writer.bytes.reserve(4 * deltas.len());
    writer.bytes.push(QUICK);
    let changed = deltas.iter().enumerate().filter(|&(_, &delta)| delta != 0);
    changed.for_each(|(row, &delta)| writer.put(row, delta));
    writer.bytes
}

fn decode_quickly(bytes: &[u8], length: usize) -> Option<Vec<i64>> {
    let mut deltas = vec![0; length];
    changes::read(bytes, usize::MAX, |row, delta| deltas.get_mut(row).map(|it| *it = delta))?;
    Some(deltas)
}

/// The shortest of the ways to write what the terms have left.
fn shortest(terms: &[Term], rest: &[i64]) -> Vec<u8> {
    let form = |head: Writer, numbers: &[i64]| (head, List::shortest(numbers));
    let around = |centre: i64| {
        let numbers = Vec::from_iter(rest.iter().map(|delta| delta.wrapping_sub(centre)));
        form(head(terms, false, centre, &[]), &numbers)
    };
    let mut last = rest[0];
    let steps = rest.iter().map(|&delta| delta.wrapping_sub(std::mem::replace(&mut last, delta)));
    let others = [
        Some(median(rest)).filter(|&median| median != 0).map(around),
        Some(form(head(terms, true, rest[0], &[]), &Vec::from_iter(steps))),
        tabulated(rest).map(|(table, places)| form(head(terms, false, 0, &table), &places)),
    ];
    let bits = |(head, list): &(Writer, List)| head.length_bits() + list.bits();
    let shorter = |best, other| std::cmp::min_by_key(best, other, bits);
    let (mut writer, list) = others.into_iter().flatten().fold(around(0), shorter);
    writer.list(&list);
    writer.finish()
}

/// `earlier` has the deltas of the changing columns before this one, which must have some too.
pub(crate) fn encode(deltas: &[i64], earlier: &[Vec<i64>]) -> Vec<u8> {
    let (mut terms, mut rest, mut least) = (Vec::new(), deltas.to_vec(), cost(deltas));
    while terms.len() < MAX_TERMS && least > TERM_BITS {
        let tried = likely_terms(&rest, earlier).map(|term| {
            let mut left = rest.clone();
            term.added(&mut left, &earlier[earlier.len() - 1 - term.back], -1);
            (cost(&left), term, left)
        });
        let best = tried.min_by_key(|&(cost, ..)| cost);
        let Some((cost, term, left)) = best.filter(|(cost, ..)| cost + TERM_BITS <= least) else {
            break;
        };
        terms.push(term);
        (rest, least) = (left, cost);
    }
    shortest(&terms, &rest)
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
    if bytes.first() == Some(&QUICK) {
        return Some(Vec::new());
    }
    terms(&mut Reader::of(bytes))?.iter().map(|term| place.checked_sub(term.back + 1)).collect()
}

/// Of `earlier`, only the column's [`sources`] need be filled in.
pub(crate) fn decode(bytes: &[u8], length: usize, earlier: &[Vec<i64>]) -> Option<Vec<i64>> {
    if let [QUICK, rest @ ..] = bytes {
        return decode_quickly(rest, length);
    }
    let reader = &mut Reader::of(bytes);
    let (terms, are_steps) = (terms(reader)?, reader.count(1)? == 1);
    let (mut centre, entries) = (reader.number()?, reader.count(length)?);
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
        term.added(&mut deltas, earlier.iter().nth_back(term.back)?, 1);
    }
    Some(deltas)
}
