//! Splits a file of `sacct` output into rows, even if a spreadsheet has since saved it.
//!
//! `sacct` quotes nothing, so free text such as a job's name may contain separators and line
//! breaks.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::row::dates::DateOrder;
use crate::row::{self, RowError, SlurmRow};

const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_TITLE_LINES: u64 = 50;
const MAX_ROW_LINES: usize = 2000;
const SEPARATORS: [u8; 4] = *b"|\t;,";
/// The required columns. Each entry lists alternative names, of which one must be present.
const REQUIRED_COLUMNS: [&str; 7] = [
    "JobID JobIDRaw",
    "User UID",
    "State",
    "Start",
    "End Elapsed ElapsedRaw",
    "NodeList",
    "AllocCPUS NCPUS AllocTRES",
];
/// The columns whose values may contain separators and line breaks, most likely first.
const FREE_TEXT_COLUMNS: [&str; 13] = [
    "submitline",
    "constraints",
    "comment",
    "admincomment",
    "workdir",
    "jobname",
    "systemcomment",
    "extra",
    "container",
    "stdout",
    "stderr",
    "stdin",
    "wckey",
];
/// The most ways tried of assigning a row's surplus separators to its free-text columns.
const MAX_GUESSES: usize = 500;
const EXAMPLE: &str =
    "sacct --allusers --duplicates --parsable --starttime 2020-01-01 --format ALL";

#[derive(Debug, thiserror::Error)]
pub enum SacctError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is not UTF-8 text; convert it to UTF-8")]
    NotText,
    #[error("it has no header with JobID; make it with `{EXAMPLE}`")]
    NoHeader,
    #[error("it lacks the columns {0}; make it with `{EXAMPLE}`")]
    MissingColumns(String),
    #[error("line {0} is over {MAX_LINE_BYTES} bytes")]
    TooLong(u64),
}

enum ColumnFormat {
    Separated(u8),
    /// Columns are delimited by a word between bars, such as `|52817|`, which free text does not
    /// contain by accident.
    Delimited(String),
    /// Columns have fixed positions, marked by the dashes beneath the header.
    Aligned(Vec<Range<usize>>),
}

impl ColumnFormat {
    /// Whether to parse the line with CSV quoting. `sacct` itself quotes nothing, so in its output
    /// a name may begin with a quote that never closes.
    fn is_quoted(&self, line: &str) -> bool {
        matches!(self, Self::Separated(separator) if *separator != b'|' || line.starts_with('"'))
    }

    fn cells(&self, line: &str) -> Vec<String> {
        match self {
            Self::Separated(separator) if self.is_quoted(line) => {
                let mut reader = csv::ReaderBuilder::new();
                reader.has_headers(false).delimiter(*separator).buffer_capacity(line.len() + 1);
                // A line break is part of a value here, so the reader must not end the row at it.
                reader.terminator(csv::Terminator::Any(0));
                let record = reader.from_reader(line.as_bytes()).into_records().next();
                let record = record.and_then(Result::ok).unwrap_or_default();
                record.iter().map(Into::into).collect()
            }
            Self::Separated(_) => line.split('|').map(Into::into).collect(),
            Self::Delimited(delimiter) => line.split(delimiter).map(Into::into).collect(),
            // `sacct` pads by bytes.
            Self::Aligned(columns) => {
                let cell =
                    |at: &Range<usize>| line.as_bytes().get(at.start..at.end.min(line.len()));
                columns
                    .iter()
                    .map_while(cell)
                    .map(|it| String::from_utf8_lossy(it).into())
                    .collect()
            }
        }
    }

    /// Recognises a header such as `JobID|52817|User|52817|State`.
    fn from_delimited_header(line: &str) -> Option<Self> {
        let mut words = line.split('|').skip(1).step_by(2);
        let word = words.next().filter(|word| !word.is_empty())?;
        (words.next()? == word).then(|| Self::Delimited(format!("|{word}|")))
    }

    fn from_dashes(line: &str) -> Self {
        let mut next = 0;
        let columns = line.split(' ').map(|dashes| {
            let start = next;
            next = start + dashes.len() + 1;
            start..start + dashes.len()
        });
        Self::Aligned(columns.filter(|at| !at.is_empty()).collect())
    }
}

fn is_id(name: &str) -> bool {
    ["jobid", "jobidraw"].iter().any(|id| name.trim().eq_ignore_ascii_case(id))
}

/// Whether the row is empty or is the dashes beneath a header.
fn is_filler(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.trim_matches([' ', '-', '\t']).is_empty())
}

/// A row's cells, or the reason why it cannot be split into the header's columns.
pub(super) struct RawRow {
    /// The line on which the row begins.
    pub(super) line: u64,
    pub(super) cells: Result<Vec<String>, RowError>,
}

pub(super) struct SacctFile<R> {
    input: R,
    line: u64,
    /// A line that was read ahead and turned out not to continue the previous row.
    lookahead: Option<String>,
    format: ColumnFormat,
    columns: Vec<String>,
    /// The indexes of the free-text columns, most likely to contain a separator first.
    free_texts: Vec<usize>,
    id_column: usize,
    zone: TimeZone,
    pub(super) date_order: DateOrder,
}

impl<R: BufRead> SacctFile<R> {
    /// Opens the input and reads through its header.
    pub(super) fn open(input: R, zone: TimeZone) -> Result<Self, SacctError> {
        let mut file = Self {
            input,
            line: 0,
            lookahead: None,
            format: ColumnFormat::Separated(b'|'),
            columns: Vec::new(),
            free_texts: Vec::new(),
            id_column: 0,
            zone,
            date_order: DateOrder::default(),
        };
        while file.columns.is_empty() {
            let line = file.next_line()?.filter(|_| file.line <= MAX_TITLE_LINES);
            let line = line.ok_or(SacctError::NoHeader)?;
            if line.contains('\0') {
                return Err(SacctError::NotText);
            }
            let is_header =
                |cells: &[String]| cells.len() > 1 && cells.iter().any(|name| is_id(name));
            let mut formats = ColumnFormat::from_delimited_header(&line)
                .into_iter()
                .chain(SEPARATORS.map(ColumnFormat::Separated));
            if let Some(format) = formats.find(|format| is_header(&format.cells(&line))) {
                file.format = format;
            } else if line.split_whitespace().any(is_id) && file.input.fill_buf()?.starts_with(b"-")
            {
                file.format = ColumnFormat::from_dashes(&file.next_line()?.unwrap_or_default());
            } else {
                continue;
            }
            file.columns =
                file.format.cells(&line).iter().map(|it| it.trim().to_lowercase()).collect();
        }
        file.free_texts =
            FREE_TEXT_COLUMNS.into_iter().filter_map(|name| file.column_index(name)).collect();
        file.id_column = file.columns.iter().position(|name| is_id(name)).unwrap_or(0);
        let has = |name: &str| file.columns.iter().any(|column| column.eq_ignore_ascii_case(name));
        let lacking = REQUIRED_COLUMNS.iter().filter(|names| !names.split(' ').any(has));
        match lacking.filter_map(|names| names.split(' ').next()).collect::<Vec<_>>() {
            names if names.is_empty() => Ok(file),
            names => Err(SacctError::MissingColumns(names.join(", "))),
        }
    }

    /// Reads a line, which may end in LF, CRLF or CR.
    fn next_line(&mut self) -> Result<Option<String>, SacctError> {
        let mut bytes = Vec::new();
        let mut limited = (&mut self.input).take(MAX_LINE_BYTES);
        self.line += 1;
        if self.lookahead.is_some() {
            return Ok(self.lookahead.take());
        }
        let end = loop {
            let some = limited.fill_buf()?;
            let end = some.iter().position(|byte| b"\r\n".contains(byte));
            let length = end.map_or(some.len(), |at| at + 1);
            let last = end.map(|at| some[at]);
            bytes.extend(&some[..end.unwrap_or(length)]);
            limited.consume(length);
            if last.is_some() || length == 0 {
                break last;
            }
        };
        if end.is_none() && limited.limit() == 0 {
            return Err(SacctError::TooLong(self.line));
        } else if end == Some(b'\r') && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        let text = String::from_utf8_lossy(&bytes);
        Ok((end.is_some() || !bytes.is_empty()).then(|| text.trim_start_matches('\u{feff}').into()))
    }

    fn column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }

    pub(super) fn row(&self, cells: Vec<String>) -> SlurmRow<'_> {
        SlurmRow { columns: &self.columns, cells, zone: &self.zone, date_order: self.date_order }
    }

    /// Returns the instants that a time in this file may mean.
    pub(super) fn instants(&self, text: &str) -> Option<[Timestamp; 2]> {
        let row = SlurmRow { columns: &["time".into()], ..self.row(vec![text.into()]) };
        row.instants("time").ok().flatten()
    }

    /// Reads the next row, skipping empty rows and the repeated headers of concatenated files.
    pub(super) fn next_record(&mut self) -> Result<Option<RawRow>, SacctError> {
        while let Some(mut text) = self.next_line()? {
            let line = self.line;
            let mut cells = self.format.cells(&text);
            if is_filler(&cells) || cells.get(self.id_column).is_some_and(|id| is_id(id)) {
                continue;
            }
            for _ in 1..MAX_ROW_LINES {
                let Some(next) = self.next_line()? else { break };
                if text.len() as u64 > MAX_LINE_BYTES || !self.continues(&text, &cells, &next) {
                    self.lookahead = Some(next);
                    self.line -= 1;
                    break;
                }
                text.extend(["\n", &next]);
                cells = self.format.cells(&text);
            }
            return Ok(Some(RawRow { line, cells: self.fit_to_columns(cells) }));
        }
        Ok(None)
    }

    /// Whether the line `next` continues the row that begins with `text`, after a line break in its
    /// free text.
    fn continues(&self, text: &str, cells: &[String], next: &str) -> bool {
        let wanted = self.columns.len();
        let Some(&first_text) = self.free_texts.iter().min() else { return false };
        if first_text >= cells.len() {
            return false;
        }
        let next_cells = self.format.cells(next);
        let id = next_cells.get(self.id_column).filter(|_| next_cells.len() > 1);
        let has_id = id.is_some_and(|id| is_id(id) || row::is_job_or_step(id.trim()));
        // If a free-text column comes before the id column, a separator or a line break in that
        // text can move the id out of its place.
        let may_hide_id = first_text < self.id_column && next_cells.len() > first_text.max(1);
        let reads = |cells| self.fit_to_columns(cells).is_ok_and(|cells| self.is_parsable(cells));
        let is_short = cells.len() < wanted;
        if has_id
            || next_cells.len() == wanted
            || may_hide_id && (!is_short || next_cells.len() >= wanted)
        {
            // The line looks like a new row, but may be the rest of a value. Join the two only if
            // the first cannot be parsed alone and both together can.
            let could_complete = next_cells.len() < wanted || cells.len() == 1;
            let joined = || self.format.cells(&format!("{text}\n{next}"));
            return could_complete && !reads(cells.to_vec()) && reads(joined());
        }
        if is_short {
            return true;
        }
        if is_filler(&next_cells) && !next.is_empty() {
            return false;
        }
        if self.format.is_quoted(text) && text.contains('"') {
            return text.matches('"').count() % 2 == 1;
        }
        // The row seems to have all its cells, but separators inside its free text may account for
        // some of them.
        let ends_in_text = self.free_texts.contains(&(wanted - 1));
        ends_in_text && !matches!(self.format, ColumnFormat::Aligned(_)) || !reads(cells.to_vec())
    }

    /// Makes each cell line up with its column, by rejoining free text that a separator has split.
    /// Blank cells after the last column are left in place. Fails if the cells cannot be matched to
    /// the columns, or if `sacct` cut short a value other than the job's state or name.
    fn fit_to_columns(&self, cells: Vec<String>) -> Result<Vec<String>, RowError> {
        let found = cells.len();
        let wanted = self.columns.len();
        match &self.format {
            ColumnFormat::Aligned(_) => {
                let is_cut = |(name, cell): &(&String, &String)| {
                    cell.ends_with('+') && !["state", "jobname"].contains(&name.as_str())
                };
                match self.columns.iter().zip(&cells).find(is_cut) {
                    Some((name, _)) => Err(RowError::Truncated(name.clone())),
                    None => Ok(cells),
                }
            }
            _ if found == wanted => Ok(cells),
            _ if found > wanted && cells[wanted..].iter().all(|it| it.trim().is_empty()) => {
                Ok(cells)
            }
            ColumnFormat::Separated(separator) if found > wanted && !self.free_texts.is_empty() => {
                Ok(self.merge_surplus_cells(&cells, &char::from(*separator).to_string()))
            }
            _ => Err(RowError::ColumnCount { found, wanted }),
        }
    }

    fn is_parsable(&self, cells: Vec<String>) -> bool {
        let row = self.row(cells);
        (row.parent_job_id().is_some() || row.number().is_ok())
            && row.phase().is_ok()
            && ["Start", "End"].iter().all(|name| row.may_be_time(name))
            && row.nodes().is_ok()
            && row.usage().is_ok()
    }

    /// Merges surplus cells into the free-text columns, using the first assignment that lets the
    /// rest of the row parse.
    fn merge_surplus_cells(&self, cells: &[String], separator: &str) -> Vec<String> {
        let texts = &self.free_texts;
        let surplus = cells.len() - self.columns.len();
        // A separator inside free text, such as a job's name, splits that text into extra cells.
        // Each guess says which free-text column each extra cell came from, as ascending indexes
        // into `texts`.
        let guesses = std::iter::successors(Some(vec![0; surplus]), |last: &Vec<usize>| {
            let position = last.iter().rposition(|&text| text + 1 < texts.len())?;
            Some([&last[..position], &vec![last[position] + 1; surplus - position]].concat())
        });
        let mut rows = guesses.take(MAX_GUESSES.min(1 + 10 * MAX_GUESSES / surplus)).map(|guess| {
            let mut cells = cells.iter().map(String::as_str);
            let width = |column| 1 + guess.iter().filter(|&&text| texts[text] == column).count();
            let joined = (0..self.columns.len()).map(|column| {
                cells.by_ref().take(width(column)).collect::<Vec<_>>().join(separator)
            });
            joined.collect::<Vec<String>>()
        });
        let first = rows.next().unwrap_or_default();
        if self.is_parsable(first.clone()) {
            return first;
        }
        rows.find(|cells| self.is_parsable(cells.clone())).unwrap_or(first)
    }
}
