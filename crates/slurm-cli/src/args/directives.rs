//! Parses a script's `#SBATCH` lines. It follows Slurm on what counts as a directive and how one is
//! split into words.

use std::ffi::OsString;

use anyhow::Result;

use super::getopt::{self, ParsedOption, UsageError};
use super::tables::TABLES;

const PREFIX: &str = "#SBATCH";

/// Splits a directive into words, up to the first `#` that is not quoted or escaped, even within a
/// word. Returns `None` if a quote is not closed.
fn words(text: &str) -> Option<Vec<OsString>> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(next) = characters.next() {
        match (next, quote) {
            ('\\', _) => word.get_or_insert_default().extend(characters.next()),
            (_, Some(open)) if next == open => quote = None,
            ('"' | '\'', None) => {
                quote = Some(next);
                word.get_or_insert_default();
            }
            ('#', None) => break,
            (_, None) if next.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(next),
        }
    }
    quote.is_none().then(|| words.into_iter().chain(word).map(Into::into).collect())
}

/// Returns the script's options, or `None` if it has no directive. `warn` is called for each line
/// that looks like a directive but is ignored.
pub(crate) fn read(
    script: &str,
    name: &str,
    mut warn: impl FnMut(String),
) -> Result<Option<Vec<ParsedOption>>> {
    let mut options = None::<Vec<ParsedOption>>;
    let mut first_command = None;
    for (number, line) in (1..).zip(script.lines()) {
        let location = format!("{name}, line {number}: ");
        let trimmed = line.trim();
        let starts =
            |mark: &str| trimmed.get(..mark.len()).is_some_and(|it| it.eq_ignore_ascii_case(mark));
        match (line.strip_prefix(PREFIX), first_command) {
            (Some(_), Some(first)) => warn(format!(
                "{location}this directive is ignored, because it comes after the first command, on line {first}"
            )),
            (Some(text), None) => {
                let words = words(text)
                    .ok_or_else(|| UsageError(format!("{location}a quote is not closed")))?;
                let (given, stray) = getopt::read(TABLES, words, false, &location)?;
                if let Some(word) = stray.first() {
                    let why = "is not an option; options begin with --, and a value with spaces needs quotes";
                    return Err(UsageError(format!(
                        "{location}{:.100?} {why}",
                        word.to_string_lossy()
                    ))
                    .into());
                }
                options.get_or_insert_default().extend(given);
            }
            (None, None) if starts(PREFIX) => warn(format!(
                "{location}this line is ignored, as in Slurm, because a directive must start \
                 the line with exactly {PREFIX}"
            )),
            (None, None) if line.starts_with("#PBS ") => {
                warn(format!("{location}#PBS directives are ignored"))
            }
            (None, None) if !(trimmed.is_empty() || trimmed.starts_with('#')) => {
                first_command = Some(number)
            }
            (None, _) => {}
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_directives_are_read_or_refused() {
        let seed = "#!/bin/sh\n#SBATCH -N2-4 -n 8 -c 2 --time=1-00:30 -J 'a b' # note\n\
                    #SBATCH --mem-per-cpu=2G --gres=gpu:a100:2 -w n[1-2] -o %x-%j.out\nls";
        anthill_fuzz::fuzz_text(
            &[seed, "#SBATCH --ntasks-per-node=4 --gpus-per-task=1 --nodes=3 --mem=10"],
            |text| {
                let Ok(Some(given)) = read(text, "job.sh", drop) else { return false };
                crate::args::translate::JobArgs::new("sbatch", given, "").is_ok_and(|args| {
                    args.shape().is_ok()
                        & args.time_seconds().is_ok()
                        & args.gpus().is_ok()
                        & args.files().is_ok()
                })
            },
        );
    }
}
