//! Splits a file that `sacct` has printed, and that a spreadsheet may have saved since, into rows.
//!
//! `sacct` quotes nothing, so free text such as a job's name may hold separators and line breaks.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::accounting::usage;
use super::dates::DateOrder;
use super::row::{self, Row};

const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_TITLE_LINES: u64 = 50;
const MAX_ROW_LINES: usize = 2000;
const SEPARATORS: [u8; 4] = *b"|\t;,";
/// Each needs one of its names.
const NEEDED: [&str; 7] = [
    "JobID JobIDRaw",
    "User UID",
    "State",
    "Start",
    "End Elapsed ElapsedRaw",
    "NodeList",
    "AllocCPUS NCPUS AllocTRES",
];
/// The columns whose values may hold separators and line breaks, the likeliest first.
const FREE_TEXTS: [&str; 13] = [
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
/// Of the ways to share a row's surplus separators out among those.
const MAX_GUESSES: usize = 500;
const EXAMPLE: &str =
    "sacct --allusers --duplicates --parsable --starttime 2020-01-01 --format ALL";

#[derive(Debug, thiserror::Error)]
pub enum AccountingError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is not UTF-8 text; save it as that")]
    NotText,
    #[error("it has no header with JobID; make it with `{EXAMPLE}`")]
    NoHeader,
    #[error("it lacks the columns {0}; make it with `{EXAMPLE}`")]
    Lacks(String),
    #[error("line {0} is over {MAX_LINE_BYTES} bytes")]
    TooLong(u64),
}

enum Shape {
    Separated(u8),
    /// By a word between bars, such as `|52817|`, which no free text holds by accident.
    Delimited(String),
    /// The characters of each column, as the dashes beneath the header mark them.
    Aligned(Vec<Range<usize>>),
}

impl Shape {
    /// `sacct` itself quotes nothing, so a name may begin with a quote that never closes.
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
    fn of_delimited(line: &str) -> Option<Self> {
        let mut words = line.split('|').skip(1).step_by(2);
        let word = words.next().filter(|word| !word.is_empty())?;
        (words.next()? == word).then(|| Self::Delimited(format!("|{word}|")))
    }

    fn of_dashes(line: &str) -> Self {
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

/// An empty row, or the dashes beneath a header.
fn is_filler(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.trim_matches([' ', '-', '\t']).is_empty())
}

/// A row of the file, or why it cannot be split into the header's columns.
pub(super) struct Record {
    /// The line on which the row begins.
    pub(super) line: u64,
    pub(super) cells: Result<Vec<String>, String>,
}

pub(super) struct SacctFile<R> {
    input: R,
    line: u64,
    /// A line that turned out not to continue the one before it.
    unread: Option<String>,
    shape: Shape,
    columns: Vec<String>,
    /// The places of the columns of free text, the likeliest to hold a separator first.
    free_texts: Vec<usize>,
    id_place: usize,
    zone: TimeZone,
    pub(super) date_order: DateOrder,
}

impl<R: BufRead> SacctFile<R> {
    /// Reads up to the end of the header.
    pub(super) fn open(input: R, zone: TimeZone) -> Result<Self, AccountingError> {
        let mut file = Self {
            input,
            line: 0,
            unread: None,
            shape: Shape::Separated(b'|'),
            columns: Vec::new(),
            free_texts: Vec::new(),
            id_place: 0,
            zone,
            date_order: DateOrder::default(),
        };
        while file.columns.is_empty() {
            let line = file.next_line()?.filter(|_| file.line <= MAX_TITLE_LINES);
            let line = line.ok_or(AccountingError::NoHeader)?;
            if line.contains('\0') {
                return Err(AccountingError::NotText);
            }
            let is_header =
                |cells: &[String]| cells.len() > 1 && cells.iter().any(|name| is_id(name));
            let mut shapes =
                Shape::of_delimited(&line).into_iter().chain(SEPARATORS.map(Shape::Separated));
            if let Some(shape) = shapes.find(|shape| is_header(&shape.cells(&line))) {
                file.shape = shape;
            } else if line.split_whitespace().any(is_id) && file.input.fill_buf()?.starts_with(b"-")
            {
                file.shape = Shape::of_dashes(&file.next_line()?.unwrap_or_default());
            } else {
                continue;
            }
            file.columns =
                file.shape.cells(&line).iter().map(|it| it.trim().to_lowercase()).collect();
        }
        file.free_texts = FREE_TEXTS.into_iter().filter_map(|name| file.place(name)).collect();
        file.id_place = file.columns.iter().position(|name| is_id(name)).unwrap_or(0);
        let has = |name: &str| file.columns.iter().any(|column| column.eq_ignore_ascii_case(name));
        let lacking = NEEDED.iter().filter(|names| !names.split(' ').any(has));
        match lacking.filter_map(|names| names.split(' ').next()).collect::<Vec<_>>() {
            names if names.is_empty() => Ok(file),
            names => Err(AccountingError::Lacks(names.join(", "))),
        }
    }

    /// Lines may end in LF, CRLF or CR.
    fn next_line(&mut self) -> Result<Option<String>, AccountingError> {
        let (mut bytes, mut limited) = (Vec::new(), (&mut self.input).take(MAX_LINE_BYTES));
        self.line += 1;
        if self.unread.is_some() {
            return Ok(self.unread.take());
        }
        let end = loop {
            let some = limited.fill_buf()?;
            let end = some.iter().position(|byte| b"\r\n".contains(byte));
            let (length, last) = (end.map_or(some.len(), |at| at + 1), end.map(|at| some[at]));
            bytes.extend(&some[..end.unwrap_or(length)]);
            limited.consume(length);
            if last.is_some() || length == 0 {
                break last;
            }
        };
        if end.is_none() && limited.limit() == 0 {
            return Err(AccountingError::TooLong(self.line));
        } else if end == Some(b'\r') && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        let text = String::from_utf8_lossy(&bytes);
        Ok((end.is_some() || !bytes.is_empty()).then(|| text.trim_start_matches('\u{feff}').into()))
    }

    fn place(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }

    pub(super) fn row(&self, cells: Vec<String>) -> Row<'_> {
        Row { columns: &self.columns, cells, zone: &self.zone, date_order: self.date_order }
    }

    /// The instants that a time in this file may stand for.
    pub(super) fn instants(&self, text: &str) -> Option<[Timestamp; 2]> {
        let row = Row { columns: &["time".into()], ..self.row(vec![text.into()]) };
        row.instants("time").ok().flatten()
    }

    /// Passes over empty rows, and the headers of files that were joined.
    pub(super) fn next_record(&mut self) -> Result<Option<Record>, AccountingError> {
        while let Some(mut text) = self.next_line()? {
            let line = self.line;
            let mut cells = self.shape.cells(&text);
            if is_filler(&cells) || cells.get(self.id_place).is_some_and(|id| is_id(id)) {
                continue;
            }
            for _ in 1..MAX_ROW_LINES {
                let Some(next) = self.next_line()? else { break };
                if text.len() as u64 > MAX_LINE_BYTES || !self.continues(&text, &cells, &next) {
                    self.unread = Some(next);
                    self.line -= 1;
                    break;
                }
                text.extend(["\n", &next]);
                cells = self.shape.cells(&text);
            }
            return Ok(Some(Record { line, cells: self.fit(cells) }));
        }
        Ok(None)
    }

    /// Whether the line `next` follows a line break within the row that begins with `text`.
    fn continues(&self, text: &str, cells: &[String], next: &str) -> bool {
        let wanted = self.columns.len();
        let Some(&first_text) = self.free_texts.iter().min() else { return false };
        if first_text >= cells.len() {
            return false;
        }
        let next_cells = self.shape.cells(next);
        let id = next_cells.get(self.id_place).filter(|_| next_cells.len() > 1);
        let has_id = id.is_some_and(|id| is_id(id) || row::is_job_or_step(id.trim()));
        // Free text before the id may move it, or end the line before it.
        let may_hide_id = first_text < self.id_place && next_cells.len() > first_text.max(1);
        let reads = |cells| self.fit(cells).is_ok_and(|cells| self.is_sound(cells));
        let is_short = cells.len() < wanted;
        if has_id
            || next_cells.len() == wanted
            || may_hide_id && (!is_short || next_cells.len() >= wanted)
        {
            // The rest of the text may only look like the beginning of a row.
            let could_complete = next_cells.len() < wanted || cells.len() == 1;
            let joined = || self.shape.cells(&format!("{text}\n{next}"));
            return could_complete && !reads(cells.to_vec()) && reads(joined());
        }
        if is_short {
            return true;
        }
        if is_filler(&next_cells) && !next.is_empty() {
            return false;
        }
        if self.shape.is_quoted(text) && text.contains('"') {
            return text.matches('"').count() % 2 == 1;
        }
        // Separators within the text can make a part of a row look whole.
        let ends_in_text = self.free_texts.contains(&(wanted - 1));
        ends_in_text && !matches!(self.shape, Shape::Aligned(_)) || !reads(cells.to_vec())
    }

    /// Makes one cell for each column.
    fn fit(&self, cells: Vec<String>) -> Result<Vec<String>, String> {
        let found = cells.len();
        let wanted = self.columns.len();
        match &self.shape {
            Shape::Aligned(_) => {
                let is_cut = |(name, cell): &(&String, &String)| {
                    cell.ends_with('+') && !["state", "jobname"].contains(&name.as_str())
                };
                match self.columns.iter().zip(&cells).find(is_cut) {
                    Some((name, _)) => Err(format!("its {name} is cut short; use --parsable2")),
                    None => Ok(cells),
                }
            }
            _ if found == wanted => Ok(cells),
            _ if found > wanted && cells[wanted..].iter().all(|it| it.trim().is_empty()) => {
                Ok(cells)
            }
            Shape::Separated(separator) if found > wanted && !self.free_texts.is_empty() => {
                Ok(self.mend(&cells, &char::from(*separator).to_string()))
            }
            _ => Err(format!("it has {found} columns, and the header {wanted}")),
        }
    }

    fn is_sound(&self, cells: Vec<String>) -> bool {
        let row = self.row(cells);
        (row.step_of().is_some() || row.number().is_ok())
            && row.phase().is_ok()
            && ["Start", "End"].iter().all(|name| row.may_be_time(name))
            && row.nodes().is_ok()
            && usage(&row).is_ok()
    }

    /// Joins surplus cells to the columns of free text, in the first way that lets the rest be read.
    fn mend(&self, cells: &[String], separator: &str) -> Vec<String> {
        let texts = &self.free_texts;
        let surplus = cells.len() - self.columns.len();
        // For each surplus cell, its place among `texts`, in ascending order.
        let guesses = std::iter::successors(Some(vec![0; surplus]), |last: &Vec<usize>| {
            let place = last.iter().rposition(|&text| text + 1 < texts.len())?;
            Some([&last[..place], &vec![last[place] + 1; surplus - place]].concat())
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
        if self.is_sound(first.clone()) {
            return first;
        }
        rows.find(|cells| self.is_sound(cells.clone())).unwrap_or(first)
    }
}
