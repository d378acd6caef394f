//! Printing. Data goes to standard output and everything else to standard error, and in both,
//! users' text stays text.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;
use serde_json::Value;
use tabwriter::TabWriter;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Table,
    Csv,
    Json,
}

/// Spells out whatever could move the cursor, retitle the window or reverse the text.
fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// One line on standard error.
pub(crate) fn note(message: impl Display) {
    // With nowhere to complain to, there is nothing more to do.
    let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()));
}

/// Whoever closed our output, such as `head`, has seen enough, and that is no failure.
pub(crate) fn unless_closed(printed: Result<()>) -> Result<()> {
    printed.or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}

pub(crate) fn json(data: &impl Serialize) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, data).map_err(io::Error::from)?;
    writeln!(out)?;
    Ok(out.flush()?)
}

/// Rows in aligned columns.
pub(crate) fn aligned(out: impl Write, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut out = TabWriter::new(BufWriter::new(out));
    for row in rows {
        let cells: Vec<String> = row.iter().map(|cell| printable(cell)).collect();
        writeln!(out, "{}", cells.join("\t").trim_end())?;
    }
    Ok(out.flush()?)
}

/// `header` has the columns' names, separated by spaces.
pub(crate) fn table(header: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let header = header.split(' ').map(str::to_owned).collect();
    aligned(io::stdout().lock(), [header].into_iter().chain(rows))
}

/// `columns` has paths into each row's JSON, such as `usage.cpu_seconds`, separated by spaces.
pub(crate) fn csv(columns: &str, rows: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(columns.split(' '))?;
    for row in rows {
        let row = serde_json::to_value(row)?;
        let field = |path: &str| path.split('.').fold(&row, |value, key| &value[key]);
        out.write_record(columns.split(' ').map(|path| cell(field(path))))?;
    }
    Ok(io::stdout().write_all(&out.into_inner()?)?)
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run these as formulas.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", printable(text))
        }
        Value::String(text) => printable(text),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// A list, of which each item comes as data and as a table's cells.
pub(crate) fn rows(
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

/// One flat object, which a table shows as a line for each field.
pub(crate) fn record<const N: usize>(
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

/// One value, such as an id or a link, which a table prints alone.
pub(crate) fn single(format: Format, name: &str, value: impl Display) -> Result<()> {
    let object = serde_json::json!({ name: value.to_string() });
    match format {
        Format::Table => Ok(writeln!(io::stdout(), "{value}")?),
        Format::Csv => csv(name, [object]),
        Format::Json => json(&object),
    }
}

/// An unknown value is a dash, never zero.
pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    or_dash(Some(items.join(",")).filter(|list| !list.is_empty()))
}

pub(crate) fn local_time(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string()
}
