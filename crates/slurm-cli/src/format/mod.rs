//! Lays out and prints the commands' output.

pub(crate) mod columns;

use std::cmp::Reverse;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Result;

use crate::args::getopt::ParsedOption;

/// Sorts by a list of fields such as `P,-t`, where `-` reverses a field. `key_for` is given each
/// letter, and returns the function that gives a row's key.
pub(crate) fn sort_by_letters<Row, Key: Ord, KeyOf: Fn(&Row) -> Key>(
    rows: &mut [Row],
    order: &str,
    key_for: impl Fn(char) -> Result<KeyOf>,
) -> Result<()> {
    for (at, letter) in order.char_indices().rev().filter(|(_, c)| c.is_alphabetic()) {
        let key = key_for(letter)?;
        if order[..at].ends_with('-') {
            rows.sort_by_cached_key(|row| Reverse(key(row)));
        } else {
            rows.sort_by_cached_key(key);
        }
    }
    Ok(())
}

pub(crate) fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}

/// Ends a listing, and waits for as long as `--iterate` says. Returns false if it was not given.
pub(crate) async fn await_next_iteration(iterate: Option<&ParsedOption>) -> Result<bool> {
    let Some(seconds) = iterate.map(ParsedOption::count).transpose()? else { return Ok(false) };
    print([String::new()])?;
    tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    Ok(true)
}
