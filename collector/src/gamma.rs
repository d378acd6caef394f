//! Lists of integers in few bits: Elias gamma codes above a number of plain bits, chosen for each list.
//!
//! A chunk's column is too short to pay for a table of frequencies, and this comes within a few
//! percent of an adaptive range coder at a fraction of its time.

use anthill_protocol::bits::{first_word, unzigzag, zigzag};

/// So many bits fit in a word, wherever in a byte they begin.
const SHORT_BITS: u32 = 56;

/// Bits fill each byte from its lowest.
#[derive(Default)]
pub(crate) struct Writer {
    bytes: Vec<u8>,
    /// Less than a byte.
    pending: u64,
    pending_bits: u32,
}

pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    bit: usize,
}

pub(crate) fn width(number: u64) -> u32 {
    u64::BITS - number.leading_zeros()
}

/// How many bits of each number are written as they are.
#[derive(Clone, Copy)]
struct Plain {
    quarters: u32,
    /// Whether it goes halfway to each number's width, which suits a list with bursts.
    follows: bool,
}

impl Plain {
    fn fixed(bits: u32) -> Self {
        Self { quarters: 4 * bits.min(63) + 1, follows: false }
    }

    fn bits(self) -> u32 {
        self.quarters.saturating_sub(1) / 4
    }

    fn pass(&mut self, number: u64) {
        if self.follows {
            self.quarters = (self.quarters + 4 * width(number)) / 2;
        }
    }
}

fn code_bits(width: u32, plain: u32) -> u32 {
    plain + (2 * width.saturating_sub(plain)).max(1)
}

struct Codes {
    numbers: Vec<u64>,
    plain: Plain,
    bits: u32,
}

fn cheapest(numbers: Vec<u64>) -> Codes {
    let mut counts = [0; 65];
    numbers.iter().for_each(|&number| counts[width(number) as usize] += 1);
    let widths = Vec::from_iter((0_u32..).zip(counts).filter(|&(_, count)| count > 0));
    let cost = |plain| widths.iter().map(|&(width, count)| count * code_bits(width, plain)).sum();
    // The best is always at a width or just below one, since the cost is straight elsewhere.
    let (fixed, bits): (u32, _) = widths
        .iter()
        .flat_map(|&(width, _)| [width.saturating_sub(1), width.min(63)])
        .map(|plain| (cost(plain), plain))
        .min()
        .unwrap_or_default();

    let first = Plain { follows: true, ..Plain::fixed(bits) };
    let (mut plain, mut following) = (first, 0);
    for &number in &numbers {
        following += code_bits(width(number), plain.bits());
        plain.pass(number);
    }
    let plain = if following < fixed { first } else { Plain::fixed(bits) };
    Codes { numbers, plain, bits: following.min(fixed) }
}

/// Numbers that are ready to be written.
pub(crate) struct List {
    has_signs: bool,
    /// If the zeros are left out, how many there are before each of the others.
    gaps: Option<Codes>,
    codes: Codes,
}

impl List {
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

    /// About how many it takes.
    pub(crate) fn bits(&self) -> u32 {
        self.codes.bits + self.gaps.as_ref().map_or(0, |gaps| gaps.bits + 16)
    }
}

impl Writer {
    /// Writes a whole word and takes back what is not filled, which needs no branch.
    #[inline]
    fn short_bits(&mut self, value: u64, count: u32) {
        let word = self.pending | (value & ((1 << count) - 1)) << self.pending_bits;
        let (bits, length) = (self.pending_bits + count, self.bytes.len());
        self.bytes.extend_from_slice(&word.to_le_bytes());
        self.bytes.truncate(length + bits as usize / 8);
        (self.pending, self.pending_bits) = (word >> (bits / 8 * 8), bits % 8);
    }

    fn bits(&mut self, value: u64, count: u32) {
        self.short_bits(value, count.min(32));
        self.short_bits(value >> 32, count.saturating_sub(32));
    }

    /// A zero for each bit past the plain ones, a one, and the bits that this does not imply.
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

    fn codes(&mut self, numbers: &[u64], mut plain: Plain) {
        self.code(plain.bits().into(), 2);
        self.bits(plain.follows.into(), 1);
        for &number in numbers {
            self.code(number, plain.bits());
            plain.pass(number);
        }
    }

    pub(crate) fn list(&mut self, list: &List) {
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

/// Each method reads what its namesake wrote, and gives `None` for anything malformed.
impl<'a> Reader<'a> {
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        Self { bytes, bit: 0 }
    }

    /// At least [`SHORT_BITS`], with zeros past the end.
    #[inline]
    fn ahead(&self) -> u64 {
        first_word(self.bytes.get(self.bit / 8..).unwrap_or_default()) >> (self.bit % 8)
    }

    fn is_within(&self) -> Option<()> {
        (self.bit <= 8 * self.bytes.len()).then_some(())
    }

    fn bits(&mut self, count: u32) -> Option<u64> {
        let [low, high] = [count.min(32), count.saturating_sub(32)].map(|count| {
            let ahead = self.ahead();
            self.bit += count as usize;
            ahead & ((1 << count.min(32)) - 1)
        });
        self.is_within().filter(|()| count < 64).map(|()| low | high << 32)
    }

    /// It may run past the end, which the caller must then notice.
    #[inline]
    fn next_code(&mut self, plain: u32) -> Option<u64> {
        let ahead = self.ahead();
        let excess = ahead.trailing_zeros();
        let count = plain + excess.saturating_sub(1);
        if excess + count >= SHORT_BITS {
            return self.long_code(plain);
        }
        self.bit += (excess + 1 + count) as usize;
        Some(ahead >> (excess + 1) & ((1 << count) - 1) | u64::from(excess > 0) << count)
    }

    #[cold]
    fn long_code(&mut self, plain: u32) -> Option<u64> {
        let mut excess = self.ahead().trailing_zeros().min(32);
        self.bit += excess as usize;
        let more = self.ahead().trailing_zeros();
        (excess, self.bit) = (excess + more, self.bit + more as usize + 1);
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
        let (plain, mut numbers) = (Plain::fixed(self.width()?), vec![0; length]);
        let mut plain = Plain { follows: self.bits(1)? == 1, ..plain };
        for number in &mut numbers {
            *number = self.next_code(plain.bits())?;
            plain.pass(*number);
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
