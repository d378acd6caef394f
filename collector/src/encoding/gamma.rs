//! Bit-packs lists of integers. Each number is a few literal low bits and an Elias gamma code for
//! the rest, and the number of literal bits is chosen for each list.
//!
//! A chunk's column is too short to pay for a frequency table. This encoding comes within a few
//! percent of an adaptive range coder, in a fraction of the time.

use anthill_protocol::encoding::bits::{first_word, unzigzag, zigzag};

/// The most bits that are read or written in one step. This many bits fit in one 64-bit word,
/// wherever in a byte they begin.
const SHORT_BITS: u32 = 56;

/// Writes bits, filling each byte from its least significant bit.
#[derive(Default)]
pub(crate) struct BitWriter {
    bytes: Vec<u8>,
    /// Bits that do not fill a byte yet.
    pending: u64,
    pending_bits: u32,
}

pub(crate) struct BitReader<'a> {
    bytes: &'a [u8],
    bit: usize,
}

pub(crate) fn width(number: u64) -> u32 {
    u64::BITS - number.leading_zeros()
}

/// How many low bits of each number are written literally.
#[derive(Clone, Copy)]
struct LiteralBits {
    quarters: u32,
    /// Whether the number of literal bits moves halfway toward each number's width after it is
    /// written, which suits a list with bursts.
    is_adaptive: bool,
}

impl LiteralBits {
    fn fixed(bits: u32) -> Self {
        Self { quarters: 4 * bits.min(63) + 1, is_adaptive: false }
    }

    fn bits(self) -> u32 {
        self.quarters.saturating_sub(1) / 4
    }

    fn adapt(&mut self, number: u64) {
        if self.is_adaptive {
            self.quarters = (self.quarters + 4 * width(number)) / 2;
        }
    }
}

fn code_bits(width: u32, plain: u32) -> u32 {
    plain + (2 * width.saturating_sub(plain)).max(1)
}

struct Codes {
    numbers: Vec<u64>,
    plain: LiteralBits,
    bits: u32,
}

fn cheapest(numbers: Vec<u64>) -> Codes {
    let mut counts = [0; 65];
    for &number in numbers.iter() {
        counts[width(number) as usize] += 1;
    }
    let widths = Vec::from_iter((0_u32..).zip(counts).filter(|&(_, count)| count > 0));
    let cost = |plain| widths.iter().map(|&(width, count)| count * code_bits(width, plain)).sum();
    // Try only counts at or just below the width of some number in the list. Between those, the
    // encoded size changes linearly, so the best count is among them.
    let (fixed, bits): (u32, _) = widths
        .iter()
        .flat_map(|&(width, _)| [width.saturating_sub(1), width.min(63)])
        .map(|plain| (cost(plain), plain))
        .min()
        .unwrap_or_default();

    let first = LiteralBits { is_adaptive: true, ..LiteralBits::fixed(bits) };
    let mut plain = first;
    let mut following = 0;
    for &number in &numbers {
        following += code_bits(width(number), plain.bits());
        plain.adapt(number);
    }
    let plain = if following < fixed { first } else { LiteralBits::fixed(bits) };
    Codes { numbers, plain, bits: following.min(fixed) }
}

/// A list of numbers whose encoding has been chosen.
pub(crate) struct CodedList {
    has_signs: bool,
    /// In the sparse form, which omits zeros, the number of zeros before each other number.
    gaps: Option<Codes>,
    codes: Codes,
}

impl CodedList {
    pub(crate) fn shortest(numbers: &[i64]) -> Self {
        let has_signs = numbers.iter().any(|&number| number < 0);
        let unsigned = |&number| if has_signs { zigzag(number) } else { number as u64 };
        let all = Vec::from_iter(numbers.iter().map(unsigned));
        let count = all.iter().filter(|&&number| number != 0).count();
        let sparse = (4 * count < 3 * all.len()).then(|| {
            let gaps = all.split(|&number| number != 0).map(|zeros| zeros.len() as u64);
            let others = all.iter().filter_map(|number| number.checked_sub(1));
            let gaps = Some(cheapest(gaps.take(count).collect()));
            Self { has_signs, gaps, codes: cheapest(others.collect()) }
        });
        let dense = Self { has_signs, gaps: None, codes: cheapest(all) };
        sparse.filter(|sparse| sparse.bits() < dense.bits()).unwrap_or(dense)
    }

    /// The approximate encoded size in bits.
    pub(crate) fn bits(&self) -> u32 {
        self.codes.bits + self.gaps.as_ref().map_or(0, |gaps| gaps.bits + 16)
    }
}

impl BitWriter {
    /// Writes a whole word and then truncates the unused part, which avoids a branch.
    #[inline]
    fn short_bits(&mut self, value: u64, count: u32) {
        let word = self.pending | (value & ((1 << count) - 1)) << self.pending_bits;
        let bits = self.pending_bits + count;
        let length = self.bytes.len();
        self.bytes.extend_from_slice(&word.to_le_bytes());
        self.bytes.truncate(length + bits as usize / 8);
        self.pending = word >> (bits / 8 * 8);
        self.pending_bits = bits % 8;
    }

    fn bits(&mut self, value: u64, count: u32) {
        self.short_bits(value, count.min(32));
        self.short_bits(value >> 32, count.saturating_sub(32));
    }

    /// Writes one number as a gamma code: a zero for each bit by which it is wider than the literal
    /// bits, then a one, and then those of its bits that the width does not imply.
    #[inline]
    fn code(&mut self, number: u64, plain: u32) {
        let excess = width(number >> plain);
        let count = plain + excess.saturating_sub(1);
        if excess + count < SHORT_BITS {
            return self.short_bits((number << 1 | 1) << excess, excess + 1 + count);
        }
        self.bits(0, excess);
        self.bits(1, 1);
        self.bits(number, count);
    }

    pub(crate) fn count(&mut self, count: usize) {
        self.code(count as u64, 0);
    }

    pub(crate) fn number(&mut self, number: i64) {
        let bits = width(zigzag(number));
        self.code(bits.into(), 2);
        self.bits(zigzag(number), bits.saturating_sub(1));
    }

    fn codes(&mut self, numbers: &[u64], mut plain: LiteralBits) {
        self.code(plain.bits().into(), 2);
        self.bits(plain.is_adaptive.into(), 1);
        for &number in numbers {
            self.code(number, plain.bits());
            plain.adapt(number);
        }
    }

    pub(crate) fn list(&mut self, list: &CodedList) {
        self.bits(list.has_signs.into(), 1);
        self.bits(list.gaps.is_some().into(), 1);
        if let Some(gaps) = &list.gaps {
            self.count(gaps.numbers.len());
            self.codes(&gaps.numbers, gaps.plain);
        }
        self.codes(&list.codes.numbers, list.codes.plain);
    }

    pub(crate) fn length_bits(&self) -> u32 {
        8 * self.bytes.len() as u32 + self.pending_bits
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.bytes.extend((self.pending_bits > 0).then_some(self.pending as u8));
        self.bytes
    }
}

/// Each method reads what the [`BitWriter`] method of the same name wrote, and returns `None` for
/// malformed input.
impl<'a> BitReader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, bit: 0 }
    }

    /// Peeks at least [`SHORT_BITS`] bits, padded with zeros past the end.
    #[inline]
    fn peek(&self) -> u64 {
        first_word(self.bytes.get(self.bit / 8..).unwrap_or_default()) >> (self.bit % 8)
    }

    fn is_within(&self) -> Option<()> {
        (self.bit <= 8 * self.bytes.len()).then_some(())
    }

    fn bits(&mut self, count: u32) -> Option<u64> {
        let [low, high] = [count.min(32), count.saturating_sub(32)].map(|count| {
            let peek = self.peek();
            self.bit += count as usize;
            peek & ((1 << count.min(32)) - 1)
        });
        self.is_within().filter(|()| count < 64).map(|()| low | high << 32)
    }

    /// Reads one code. This may run past the end of the input, which the caller must check.
    #[inline]
    fn next_code(&mut self, plain: u32) -> Option<u64> {
        let peek = self.peek();
        let excess = peek.trailing_zeros();
        let count = plain + excess.saturating_sub(1);
        if excess + count >= SHORT_BITS {
            return self.long_code(plain);
        }
        self.bit += (excess + 1 + count) as usize;
        Some(peek >> (excess + 1) & ((1 << count) - 1) | u64::from(excess > 0) << count)
    }

    #[cold]
    fn long_code(&mut self, plain: u32) -> Option<u64> {
        let mut excess = self.peek().trailing_zeros().min(32);
        self.bit += excess as usize;
        let more = self.peek().trailing_zeros();
        excess += more;
        self.bit += more as usize + 1;
        let count = plain + excess.saturating_sub(1);
        Some(self.bits(count)? | u64::from(excess > 0) << count)
    }

    fn code(&mut self, plain: u32) -> Option<u64> {
        self.next_code(plain).filter(|_| self.is_within().is_some())
    }

    pub(crate) fn count(&mut self, most: usize) -> Option<usize> {
        usize::try_from(self.code(0)?).ok().filter(|&count| count <= most)
    }

    fn width(&mut self) -> Option<u32> {
        self.code(2).filter(|&bits| bits <= 64).map(|bits| bits as u32)
    }

    pub(crate) fn number(&mut self) -> Option<i64> {
        let Some(count) = self.width()?.checked_sub(1) else { return Some(0) };
        Some(unzigzag(self.bits(count)? | 1 << count))
    }

    fn codes(&mut self, length: usize) -> Option<Vec<u64>> {
        let plain = LiteralBits::fixed(self.width()?);
        let mut numbers = vec![0; length];
        let mut plain = LiteralBits { is_adaptive: self.bits(1)? == 1, ..plain };
        for number in &mut numbers {
            *number = self.next_code(plain.bits())?;
            plain.adapt(*number);
        }
        self.is_within().map(|()| numbers)
    }

    pub(crate) fn list(&mut self, length: usize) -> Option<Vec<i64>> {
        let has_signs = self.bits(1)? == 1;
        let signed = |number| if has_signs { unzigzag(number) } else { number as i64 };
        if self.bits(1)? == 0 {
            return Some(self.codes(length)?.into_iter().map(signed).collect());
        }
        let count = self.count(length)?;
        let mut numbers = vec![0; length];
        let mut places = numbers.iter_mut();
        for (gap, other) in self.codes(count)?.into_iter().zip(self.codes(count)?) {
            *places.nth(usize::try_from(gap).ok()?)? = signed(other.checked_add(1)?);
        }
        Some(numbers)
    }
}
