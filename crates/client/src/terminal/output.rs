//! Prints tables, CSV, JSON and messages. Data goes to standard output and everything else to
//! standard error. Control characters in users' text are escaped in both.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anthill_formats::export::{self, printable};
use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde_json::Value;
use tabwriter::TabWriter;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Csv,
    Json,
}

/// Prints one line on standard error.
pub fn note(message: impl Display) {
    // A failure to write to standard error cannot be reported anywhere, so it is ignored.
    super::progress::suspend(|| {
        drop(writeln!(io::stderr(), "{}", printable(&message.to_string())))
    });
}

fn is_stdout_closed() -> bool {
    let stdout = io::stdout();
    // With no events asked for, `poll` reports only errors and hang-ups.
    let mut polled = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(&mut polled, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
}

/// Turns a broken pipe on standard output into success, since a reader such as `head` has seen
/// enough. A broken pipe to anything else, such as a job's supervisor, stays an error.
pub fn ignore_closed_stdout(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe && is_stdout_closed() => Ok(()),
        _ => Err(error),
    })
}

pub fn json(data: &impl Serialize) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, data).map_err(io::Error::from)?;
    writeln!(out)?;
    Ok(out.flush()?)
}

/// Writes rows in aligned columns.
pub fn aligned(out: impl Write, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut out = TabWriter::new(BufWriter::new(out));
    for row in rows {
        let cells: Vec<String> = row.iter().map(|cell| printable(cell)).collect();
        writeln!(out, "{}", cells.join("\t").trim_end())?;
    }
    Ok(out.flush()?)
}

/// Prints a table. `header` holds the column names, separated by spaces.
pub fn table(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let header = header.split(' ').map(str::to_owned).collect();
    aligned(io::stdout().lock(), [header].into_iter().chain(rows))
}

/// Prints CSV. `columns` holds paths into each row's JSON, such as `usage.cpu_seconds`, separated
/// by spaces.
pub fn csv(columns: &str, rows: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
    Ok(io::stdout().write_all(&export::csv(columns, rows)?)?)
}

/// Writes to a file, or for `-`, to standard output.
pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    if path.as_os_str() == "-" {
        return Ok(io::stdout().write_all(bytes)?);
    }
    std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
    note(format_args!("Wrote {}", path.display()));
    Ok(())
}

/// Prints a list in the given format. Each item comes both as JSON and as table cells.
pub fn rows(
    format: Format,
    columns: &str,
    header: &str,
    rows: impl Iterator<Item = (Value, Vec<String>)>,
) -> Result<()> {
    let (data, cells): (Vec<Value>, Vec<Vec<String>>) = rows.unzip();
    match format {
        Format::Json => json(&data),
        Format::Csv => csv(columns, data),
        Format::Table => table(header, cells),
    }
}

/// Prints one flat object. As a table, it has one line for each field.
pub fn record<const N: usize>(
    format: Format,
    data: &impl Serialize,
    header: &str,
    lines: [(&str, String); N],
) -> Result<()> {
    let data = serde_json::to_value(data)?;
    let columns = data.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    match format {
        Format::Json => json(&data),
        Format::Csv => csv(&columns.collect::<Vec<_>>().join(" "), [&data]),
        Format::Table => table(header, lines.map(|(name, value)| vec![name.into(), value])),
    }
}

/// Prints one value, such as an id or a link. As a table, it is printed alone.
pub fn single(format: Format, name: &str, value: impl Display) -> Result<()> {
    let object = serde_json::json!({ name: value.to_string() });
    match format {
        Format::Table => Ok(writeln!(io::stdout(), "{value}")?),
        Format::Csv => csv(name, [object]),
        Format::Json => json(&object),
    }
}

/// Formats a value, showing an unknown one as a dash and never as zero.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    or_dash(Some(items.join(",")).filter(|list| !list.is_empty()))
}

/// Rewrites the instants in a sentence from the collector in this machine's time zone.
pub fn with_local_times(text: &str) -> String {
    let pieces = anthill_protocol::units::split_at_instants(text).into_iter();
    pieces
        .map(|(words, at)| words.to_owned() + at.map(local_time).unwrap_or_default().as_str())
        .collect()
}

pub fn local_time(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string()
}
