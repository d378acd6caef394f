//! Streams of LEB128 numbers. Numbers of one kind compress better when they are kept together.

use anthill_protocol::encoding::bits::{unzigzag, zigzag};

use super::DecodeError;

/// The columns, in their stored order.
#[derive(Default)]
pub(super) struct Columns<C> {
    /// Counts, and everything that has no column of its own.
    pub main: C,
    pub text: C,
    pub frames: C,
    pub stack_parents: C,
    pub stack_frames: C,
    pub rows: C,
    pub shares: C,
    pub cell_stacks: C,
    pub cell_paths: C,
    pub cell_times: C,
}

impl<C> Columns<C> {
    fn each(&mut self) -> [&mut C; 10] {
        [
            &mut self.main,
            &mut self.text,
            &mut self.frames,
            &mut self.stack_parents,
            &mut self.stack_frames,
            &mut self.rows,
            &mut self.shares,
            &mut self.cell_stacks,
            &mut self.cell_paths,
            &mut self.cell_times,
        ]
    }
}

impl Columns<ColumnWriter> {
    pub(super) fn join(mut self) -> Vec<u8> {
        let mut whole = ColumnWriter::default();
        for column in self.each() {
            whole.put_bytes(&column.0);
        }
        whole.0
    }
}

impl<'a> Columns<ColumnReader<'a>> {
    pub(super) fn split(plain: &'a [u8]) -> Result<Self, DecodeError> {
        let mut whole = ColumnReader(plain);
        let mut columns = Self::default();
        for column in columns.each() {
            column.0 = whole.bytes()?;
        }
        Ok(columns)
    }
}

#[derive(Default)]
pub(super) struct ColumnWriter(Vec<u8>);

impl ColumnWriter {
    pub(super) fn put(&mut self, number: impl Into<u64>) {
        let mut number = number.into();
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    pub(super) fn put_count(&mut self, count: usize) {
        self.put(count as u64);
    }

    pub(super) fn put_signed(&mut self, number: i64) {
        self.put(zigzag(number));
    }

    /// Writes zero for `None`, and otherwise one more than the number.
    pub(super) fn put_optional(&mut self, number: Option<impl Into<u64>>) {
        self.put(number.map_or(0, |number| number.into().saturating_add(1)));
    }

    pub(super) fn put_choice<T: PartialEq>(&mut self, value: T, choices: &[T]) {
        let index = choices.iter().position(|choice| *choice == value);
        self.put_count(index.expect("every variant is listed"));
    }

    pub(super) fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_count(bytes.len());
        self.0.extend_from_slice(bytes);
    }
}

#[derive(Default)]
pub(super) struct ColumnReader<'a>(&'a [u8]);

impl<'a> ColumnReader<'a> {
    #[inline]
    pub(super) fn number(&mut self) -> Result<u64, DecodeError> {
        let mut number = 0;
        for (index, &byte) in self.0.iter().take(10).enumerate() {
            number |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(number);
            }
        }
        Err(DecodeError::Damaged)
    }

    /// Reads an index into a table with this many entries.
    #[inline]
    pub(super) fn index(&mut self, entries: usize) -> Result<u32, DecodeError> {
        checked_index(self.number()?, entries)
    }

    pub(super) fn count(&mut self, max: usize) -> Result<usize, DecodeError> {
        let count = self.number()?;
        if count <= max as u64 { Ok(count as usize) } else { Err(DecodeError::TooLarge) }
    }

    pub(super) fn small(&mut self) -> Result<u32, DecodeError> {
        self.number()?.try_into().map_err(|_| DecodeError::Damaged)
    }

    pub(super) fn flag(&mut self) -> Result<bool, DecodeError> {
        self.choice(&[false, true])
    }

    pub(super) fn signed(&mut self) -> Result<i64, DecodeError> {
        self.number().map(unzigzag)
    }

    pub(super) fn optional<T: TryFrom<u64>>(&mut self) -> Result<Option<T>, DecodeError> {
        let number = self.number()?.checked_sub(1);
        number.map(T::try_from).transpose().map_err(|_| DecodeError::Damaged)
    }

    pub(super) fn choice<T: Copy>(&mut self, choices: &[T]) -> Result<T, DecodeError> {
        Ok(choices[self.index(choices.len())? as usize])
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8], DecodeError> {
        let length = usize::try_from(self.number()?).map_err(|_| DecodeError::Damaged)?;
        self.0.split_off(..length).ok_or(DecodeError::Damaged)
    }
}

#[inline]
pub(super) fn checked_index(index: u64, entries: usize) -> Result<u32, DecodeError> {
    if index < entries as u64 { Ok(index as u32) } else { Err(DecodeError::Damaged) }
}
