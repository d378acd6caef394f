//! Slurm's two ways of laying out a table: by a format string, as in `squeue` and `sinfo`, and
//! under a rule of dashes, as in `sacct` and `sacctmgr`.

use anthill_formats::export::printable;
use anyhow::{Context, Result, bail};

use crate::args::getopt::{self, ParsedOption};

const MAX_WIDTH: usize = 10_000;

/// A field that a table can show.
pub(crate) struct Field<Value> {
    /// The field's names in a format, separated by spaces. A one-letter name is used after `%`.
    pub(crate) names: &'static str,
    pub(crate) title: &'static str,
    /// The default width in a ruled table. A negative width aligns to the left.
    pub(super) width: i32,
    pub(crate) value: Value,
}

/// A field that is computed from one item of the list.
pub(crate) type FieldOf<T> = Field<fn(&T) -> String>;

pub(crate) const fn field<Value>(
    names: &'static str,
    title: &'static str,
    width: i32,
    value: Value,
) -> Field<Value> {
    Field { names, title, width, value }
}

pub(crate) struct Column<Value: 'static> {
    pub(crate) field: &'static Field<Value>,
    /// A title that replaces the field's own.
    pub(crate) title: Option<String>,
    /// The column's width, or zero for no padding or truncation.
    width: usize,
    is_right_aligned: bool,
    suffix: String,
}

pub(crate) struct TableLayout<Value: 'static> {
    prefix: String,
    pub(crate) columns: Vec<Column<Value>>,
    /// Whether dashes underline the header, and a truncated value ends in `+`.
    is_ruled: bool,
}

/// Splits a specifier such as `.18rest` into whether it has the dot, its width, and the rest.
fn parse_width(text: &str) -> (bool, Option<usize>, &str) {
    let digits = text.trim_start_matches('.');
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    let width = digits[..digits.len() - rest.len()].parse().ok().map(|n: usize| n.min(MAX_WIDTH));
    (digits.len() < text.len(), width, rest)
}

/// Finds a field by its full name, or else the first field whose name starts with `name`.
fn by_name<Value>(fields: &'static [Field<Value>], name: &str) -> Result<&'static Field<Value>> {
    let lower = name.trim().to_ascii_lowercase();
    let names = |field: &Field<Value>| field.names.split(' ').filter(|name| name.len() > 1);
    let whole = fields.iter().find(|field| names(field).any(|own| own == lower));
    let begun = || fields.iter().find(|field| names(field).any(|own| own.starts_with(&lower)));
    whole.or_else(begun).with_context(|| {
        let all: Vec<&str> = fields.iter().filter_map(|field| names(field).next()).collect();
        format!("there is no field {name:.50?}; there are {}", all.join(", "))
    })
}

pub(crate) fn by_letter<Value>(
    fields: &'static [Field<Value>],
    letter: &str,
) -> Result<&'static Field<Value>> {
    let found = fields.iter().find(|field| field.names.split(' ').any(|name| name == letter));
    found.with_context(|| format!("there is no field %{letter}"))
}

impl<Value> TableLayout<Value> {
    /// Parses a format of letters, such as `%.18i %j`.
    pub(crate) fn from_letters(fields: &'static [Field<Value>], format: &str) -> Result<Self> {
        if format == "%all" {
            let letters =
                fields.iter().filter_map(|it| it.names.split(' ').find(|name| name.len() == 1));
            return Self::from_letters(
                fields,
                &format!("%{}", letters.collect::<Vec<_>>().join("|%")),
            );
        }
        let mut parts = format.split('%');
        let mut columns = Vec::new();
        let prefix = parts.next().unwrap_or_default().into();
        for part in parts {
            let (is_right_aligned, width, rest) = parse_width(part.trim_start_matches('#'));
            let Some((letter, suffix)) = rest.split_at_checked(1) else {
                bail!("the format has a % with no field")
            };
            let field = by_letter(fields, letter)?;
            let width = width.unwrap_or(0);
            columns.push(Column {
                field,
                title: None,
                width,
                is_right_aligned,
                suffix: suffix.into(),
            });
        }
        Ok(Self { prefix, columns, is_ruled: false })
    }

    /// Parses a format of names, such as `jobid:.18,name:|`.
    pub(crate) fn from_names(fields: &'static [Field<Value>], format: &str) -> Result<Self> {
        let columns = format.split(',').filter(|item| !item.is_empty()).map(|item| {
            let (name, shape) = item.split_once(':').unwrap_or((item, "20"));
            let (is_right_aligned, width, suffix) = parse_width(shape);
            let field = by_name(fields, name)?;
            let width = width.unwrap_or(0);
            Ok(Column { field, title: None, width, is_right_aligned, suffix: suffix.into() })
        });
        Ok(Self {
            prefix: String::new(),
            columns: columns.collect::<Result<_>>()?,
            is_ruled: false,
        })
    }

    /// Parses the format of a ruled table, such as `jobid,state%20`. The options `--parsable`,
    /// `--parsable2` and `--delimiter` make it delimited instead.
    pub(crate) fn ruled(
        fields: &'static [Field<Value>],
        format: &str,
        options: &[ParsedOption],
    ) -> Result<Self> {
        let style = options.iter().rfind(|option| option.name.starts_with("parsable"));
        let delimiter = getopt::last(options, "delimiter").map_or("|", ParsedOption::text);
        let columns = format.split([',', ' ']).filter(|item| !item.is_empty()).map(|item| {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let field = by_name(fields, name)?;
            let width: i32 = width.parse().unwrap_or(field.width);
            let is_right_aligned = width > 0;
            let width = (width.unsigned_abs() as usize).min(MAX_WIDTH);
            let (width, suffix) = if style.is_some() { (0, delimiter) } else { (width, " ") };
            Ok(Column { field, title: None, width, is_right_aligned, suffix: suffix.into() })
        });
        let mut columns: Vec<_> = columns.collect::<Result<_>>()?;
        if let Some(last) =
            columns.last_mut().filter(|_| style.is_some_and(|it| it.name == "parsable2"))
        {
            last.suffix.clear();
        }
        Ok(Self { prefix: String::new(), columns, is_ruled: style.is_none() })
    }

    /// Gives a width to the columns of a ruled table whose fields have none of their own.
    pub(crate) fn set_open_widths(&mut self, width: usize) {
        for column in self.columns.iter_mut().filter(|column| self.is_ruled && column.width == 0) {
            column.width = width;
            column.is_right_aligned = true;
        }
    }

    pub(super) fn line(&self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let mut line = self.prefix.clone();
        for (Column { width, is_right_aligned, suffix, .. }, cell) in self.columns.iter().zip(cells)
        {
            let mut cell = printable(cell.as_ref());
            let width = *width;
            if width > 0 && cell.chars().count() > width {
                cell = cell.chars().take(width - usize::from(self.is_ruled)).collect();
                cell.extend(self.is_ruled.then_some('+'));
            }
            line += &if *is_right_aligned {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            };
            line += suffix;
        }
        line
    }

    /// Prints the header, unless `options` has `--noheader`, and then each row.
    pub(crate) fn print(
        &self,
        options: &[ParsedOption],
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Result<()> {
        let titles = self.columns.iter().map(|Column { field, title, width, .. }| {
            let title = title.as_deref().unwrap_or(field.title);
            match *width {
                0 => title.into(),
                width => format!("{title:.width$}"),
            }
        });
        let dashes =
            self.is_ruled.then(|| self.line(self.columns.iter().map(|it| "-".repeat(it.width))));
        let header = [self.line(titles)].into_iter().chain(dashes);
        let has_header = options.iter().all(|option| option.name != "noheader");
        super::print(header.filter(|_| has_header).chain(rows.map(|cells| self.line(cells))))
    }
}

impl<T: 'static> TableLayout<fn(&T) -> String> {
    pub(crate) fn print_all(&self, options: &[ParsedOption], items: &[T]) -> Result<()> {
        let cells = |item| self.columns.iter().map(|column| (column.field.value)(item)).collect();
        self.print(options, items.iter().map(cells))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_formats_are_laid_out_or_refused() {
        const FIELDS: &[Field<()>] =
            &[field("i jobid", "JOBID", 12, ()), field("j name", "NAME", -10, ())];
        let shows = |layout: Result<TableLayout<()>>| {
            layout.map(|layout| layout.line(["größe", "a\nb"])).is_ok()
        };
        anthill_fuzz::fuzz_text(&["> %.18i %3j|"], |text| {
            shows(TableLayout::from_letters(FIELDS, text))
        });
        anthill_fuzz::fuzz_text(&["jobid:.18,name:3|"], |text| {
            shows(TableLayout::from_names(FIELDS, text))
        });
        anthill_fuzz::fuzz_text(&["jobid%-4,name%20"], |text| {
            shows(TableLayout::ruled(FIELDS, text, &[]))
        });
    }
}
