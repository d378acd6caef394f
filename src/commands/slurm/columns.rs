//! The two ways in which Slurm lays out a list: by a format, as `squeue` and `sinfo` do, and
//! under dashes, as `sacct` and `sacctmgr` do.

use anthill_web::files::printable;
use anyhow::{Context, Result, bail};

use super::getopt::Given;

const MAX_WIDTH: usize = 10_000;

/// What a list can show.
pub(super) struct Field<Value> {
    /// Any of which a format may use. One of one letter goes after `%`.
    pub(super) names: &'static str,
    pub(super) title: &'static str,
    /// Under dashes, where a negative one is aligned to the left.
    pub(super) width: i32,
    pub(super) value: Value,
}

/// A field that is worked out from one item of the list.
pub(super) type Of<T> = Field<fn(&T) -> String>;

pub(super) const fn field<Value>(
    names: &'static str,
    title: &'static str,
    width: i32,
    value: Value,
) -> Field<Value> {
    Field { names, title, width, value }
}

pub(super) struct Column<Value: 'static> {
    pub(super) field: &'static Field<Value>,
    /// Zero for as wide as it is.
    width: usize,
    is_to_right: bool,
    suffix: String,
}

pub(super) struct Layout<Value: 'static> {
    prefix: String,
    pub(super) columns: Vec<Column<Value>>,
    /// Whether there are dashes, and a value that is too long ends in `+`.
    is_ruled: bool,
}

/// Splits `.18rest` into whether it has the dot, its number, and the rest.
fn size(text: &str) -> (bool, Option<usize>, &str) {
    let digits = text.trim_start_matches('.');
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    let width = digits[..digits.len() - rest.len()].parse().ok().map(|n: usize| n.min(MAX_WIDTH));
    (digits.len() < text.len(), width, rest)
}

/// By its whole name, or else the first that begins so.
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

pub(super) fn by_letter<Value>(
    fields: &'static [Field<Value>],
    letter: &str,
) -> Result<&'static Field<Value>> {
    let found = fields.iter().find(|field| field.names.split(' ').any(|name| name == letter));
    found.with_context(|| format!("there is no field %{letter}"))
}

impl<Value> Layout<Value> {
    /// From `%.18i %j`.
    pub(super) fn of_letters(fields: &'static [Field<Value>], format: &str) -> Result<Self> {
        if format == "%all" {
            let letters =
                fields.iter().filter_map(|it| it.names.split(' ').find(|name| name.len() == 1));
            return Self::of_letters(
                fields,
                &format!("%{}", letters.collect::<Vec<_>>().join("|%")),
            );
        }
        let (mut parts, mut columns) = (format.split('%'), Vec::new());
        let prefix = parts.next().unwrap_or_default().into();
        for part in parts {
            let (is_to_right, width, rest) = size(part.trim_start_matches('#'));
            let Some((letter, suffix)) = rest.split_at_checked(1) else {
                bail!("the format has a % with no field")
            };
            let (field, width) = (by_letter(fields, letter)?, width.unwrap_or(0));
            columns.push(Column { field, width, is_to_right, suffix: suffix.into() });
        }
        Ok(Self { prefix, columns, is_ruled: false })
    }

    /// From `jobid:.18,name:|`.
    pub(super) fn of_names(fields: &'static [Field<Value>], format: &str) -> Result<Self> {
        let columns = format.split(',').filter(|item| !item.is_empty()).map(|item| {
            let (name, shape) = item.split_once(':').unwrap_or((item, "20"));
            let (is_to_right, width, suffix) = size(shape);
            let (field, width) = (by_name(fields, name)?, width.unwrap_or(0));
            Ok(Column { field, width, is_to_right, suffix: suffix.into() })
        });
        Ok(Self {
            prefix: String::new(),
            columns: columns.collect::<Result<_>>()?,
            is_ruled: false,
        })
    }

    /// From `jobid,state%20`, with whichever of the `options` make it parsable.
    pub(super) fn ruled(
        fields: &'static [Field<Value>],
        format: &str,
        options: &[Given],
    ) -> Result<Self> {
        let style = options.iter().rfind(|option| option.name.starts_with("parsable"));
        let between =
            options.iter().rfind(|option| option.name == "delimiter").map_or("|", Given::text);
        let columns = format.split([',', ' ']).filter(|item| !item.is_empty()).map(|item| {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let field = by_name(fields, name)?;
            let width: i32 = width.parse().unwrap_or(field.width);
            let (is_to_right, width) = (width > 0, (width.unsigned_abs() as usize).min(MAX_WIDTH));
            let (width, suffix) = if style.is_some() { (0, between) } else { (width, " ") };
            Ok(Column { field, width, is_to_right, suffix: suffix.into() })
        });
        let mut columns: Vec<_> = columns.collect::<Result<_>>()?;
        if let Some(last) =
            columns.last_mut().filter(|_| style.is_some_and(|it| it.name == "parsable2"))
        {
            last.suffix.clear();
        }
        Ok(Self { prefix: String::new(), columns, is_ruled: style.is_none() })
    }

    pub(super) fn line(&self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let mut line = self.prefix.clone();
        for (Column { width, is_to_right, suffix, .. }, cell) in self.columns.iter().zip(cells) {
            let (mut cell, width) = (printable(cell.as_ref()), *width);
            if width > 0 && cell.chars().count() > width {
                cell = cell.chars().take(width - usize::from(self.is_ruled)).collect();
                cell.extend(self.is_ruled.then_some('+'));
            }
            line +=
                &if *is_to_right { format!("{cell:>width$}") } else { format!("{cell:width$}") };
            line += suffix;
        }
        line
    }

    /// The header, unless the `options` leave it out, and a line for each row.
    pub(super) fn print(
        &self,
        options: &[Given],
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Result<()> {
        let titles = self.columns.iter().map(|Column { field, width, .. }| match *width {
            0 => field.title.into(),
            width => format!("{:.width$}", field.title),
        });
        let dashes =
            self.is_ruled.then(|| self.line(self.columns.iter().map(|it| "-".repeat(it.width))));
        let header = [self.line(titles)].into_iter().chain(dashes);
        let has_header = options.iter().all(|option| option.name != "noheader");
        super::print(header.filter(|_| has_header).chain(rows.map(|cells| self.line(cells))))
    }
}

impl<T: 'static> Layout<fn(&T) -> String> {
    pub(super) fn print_all(&self, options: &[Given], items: &[T]) -> Result<()> {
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
        let shows = |layout: Result<Layout<()>>| {
            layout.map(|layout| layout.line(["größe", "a\nb"])).is_ok()
        };
        crate::mutation::fuzz_text(&["> %.18i %3j|"], |text| {
            shows(Layout::of_letters(FIELDS, text))
        });
        crate::mutation::fuzz_text(&["jobid:.18,name:3|"], |text| {
            shows(Layout::of_names(FIELDS, text))
        });
        crate::mutation::fuzz_text(&["jobid%-4,name%20"], |text| {
            shows(Layout::ruled(FIELDS, text, &[]))
        });
    }
}
