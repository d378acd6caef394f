//! Lists of integers in few bits: Elias gamma codes above a number of plain bits, chosen for each list.
//!
//! A chunk's column is too short to pay for a table of frequencies, and this comes within 5% of an
//! adaptive range coder at a fraction of its time.

/// Bits fill each byte from its lowest.
#[derive(Default)]
pub(crate) struct Writer {
    bytes: Vec<u8>,
    pending: u128,
    pending_bits: u32,
}

pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    bit: usize,
}

pub(crate) fn width(number: u64) -> u32 {
    u64::BITS - number.leading_zeros()
}

pub(crate) fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

pub(crate) fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// The fewest bits that the numbers can take, and with how many plain bits.
fn cheapest(numbers: &[u64]) -> (u32, u32) {
    let mut counts = [0; 65];
    numbers.iter().for_each(|&number| counts[width(number) as usize] += 1);
    let widths = Vec::from_iter((0_u32..).zip(counts).filter(|&(_, count)| count > 0));
    let cost = |plain: u32| -> u32 {
        let of = |width: u32| plain + (2 * width.saturating_sub(plain)).max(1);
        widths.iter().map(|&(width, count)| count * of(width)).sum()
    };
    let widest = widths.last().map_or(0, |&(width, _)| width.min(63));
    (0..=widest).map(|plain| (cost(plain), plain)).min().unwrap_or_default()
}

impl Writer {
    fn bits(&mut self, value: u64, count: u32) {
        self.pending |= (u128::from(value) & ((1 << count) - 1)) << self.pending_bits;
        self.pending_bits += count;
        if self.pending_bits >= 64 {
            self.bytes.extend((self.pending as u64).to_le_bytes());
            (self.pending, self.pending_bits) = (self.pending >> 64, self.pending_bits - 64);
        }
    }

    /// A zero for each bit past the plain ones, a one, and the bits that this does not imply.
    fn code(&mut self, number: u64, plain: u32) {
        let excess = width(number >> plain);
        self.bits(0, excess);
        self.bits(1, 1);
        self.bits(number, plain + excess.saturating_sub(1));
    }

    pub(crate) fn count(&mut self, count: usize) {
        self.code(count as u64, 0);
    }

    pub(crate) fn number(&mut self, number: i64) {
        let bits = width(zigzag(number));
        self.code(bits.into(), 2);
        self.bits(zigzag(number), bits.saturating_sub(1));
    }

    fn codes(&mut self, numbers: &[u64], plain: u32) {
        self.code(plain.into(), 2);
        numbers.iter().for_each(|&number| self.code(number, plain));
    }

    /// All the numbers, or if that is shorter, those that are not zero and the gaps between them.
    pub(crate) fn list(&mut self, numbers: &[i64]) {
        let all = Vec::from_iter(numbers.iter().copied().map(zigzag));
        let others = Vec::from_iter(all.iter().filter_map(|number| number.checked_sub(1)));
        let gaps = all.split(|&number| number != 0).map(|zeros| zeros.len() as u64);
        let gaps = Vec::from_iter(gaps.take(others.len()));
        let [of_all, of_others, of_gaps] = [&all, &others, &gaps].map(|list| cheapest(list));
        let is_sparse = of_others.0 + of_gaps.0 + 16 < of_all.0;
        self.bits(is_sparse.into(), 1);
        if is_sparse {
            self.count(others.len());
            self.codes(&gaps, of_gaps.1);
            self.codes(&others, of_others.1);
        } else {
            self.codes(&all, of_all.1);
        }
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.bytes.extend(&self.pending.to_le_bytes()[..self.pending_bits.div_ceil(8) as usize]);
        self.bytes
    }
}

/// Each method reads what its namesake wrote, and gives `None` for anything malformed.
impl<'a> Reader<'a> {
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        Self { bytes, bit: 0 }
    }

    /// At least the next 120 bits, with zeros past the end.
    fn ahead(&self) -> u128 {
        let rest = self.bytes.get(self.bit / 8..).unwrap_or_default();
        let padded = || std::array::from_fn(|place| rest.get(place).copied().unwrap_or(0));
        u128::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(padded)) >> (self.bit % 8)
    }

    fn bits(&mut self, count: u32) -> Option<u64> {
        let value = self.ahead() as u64 & 1_u64.checked_shl(count)?.wrapping_sub(1);
        self.bit += count as usize;
        (self.bit <= 8 * self.bytes.len()).then_some(value)
    }

    fn code(&mut self, plain: u32) -> Option<u64> {
        let excess = self.ahead().trailing_zeros();
        self.bit += excess as usize + 1;
        let count = plain + excess.saturating_sub(1);
        Some(self.bits(count)? | u64::from(excess > 0) << count)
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
        let (plain, mut numbers) = (self.width()?, Vec::with_capacity(length));
        for _ in 0..length {
            numbers.push(self.code(plain)?);
        }
        Some(numbers)
    }

    pub(crate) fn list(&mut self, length: usize) -> Option<Vec<i64>> {
        if self.bits(1)? == 0 {
            return Some(self.codes(length)?.into_iter().map(unzigzag).collect());
        }
        let count = self.count(length)?;
        let mut numbers = vec![0; length];
        let mut places = numbers.iter_mut();
        for (gap, other) in self.codes(count)?.into_iter().zip(self.codes(count)?) {
            *places.nth(usize::try_from(gap).ok()?)? = unzigzag(other.checked_add(1)?);
        }
        Some(numbers)
    }
}
