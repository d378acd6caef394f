//! Lays out and prints the commands' output.

pub(crate) mod columns;

use std::io::{self, BufWriter, Write};

use anyhow::Result;

pub(crate) fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}
