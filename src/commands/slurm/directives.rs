//! `#SBATCH` lines. What counts as one, and how it is split into words, is as in Slurm.

use std::ffi::OsString;

use anyhow::Result;

use super::getopt::{self, Given, Misuse};
use super::sbatch::TABLES;

const MARK: &str = "#SBATCH";

/// Up to a `#` that is not quoted or escaped, even within a word.
fn words(text: &str) -> Option<Vec<OsString>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut characters = text.chars();
    while let Some(next) = characters.next() {
        match (next, quote) {
            ('\\', _) => word.get_or_insert_default().extend(characters.next()),
            (_, Some(open)) if next == open => quote = None,
            ('"' | '\'', None) => (quote, _) = (Some(next), word.get_or_insert_default()),
            ('#', None) => break,
            (_, None) if next.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(next),
        }
    }
    quote.is_none().then(|| words.into_iter().chain(word).map(Into::into).collect())
}

/// None if the script has no directive. `warn` is told of lines that look like one, and are not.
pub(super) fn read(
    script: &str,
    name: &str,
    mut warn: impl FnMut(String),
) -> Result<Option<Vec<Given>>> {
    let (mut options, mut first_command) = (None::<Vec<Given>>, None);
    for (number, line) in (1..).zip(script.lines()) {
        let (place, trimmed) = (format!("{name}, line {number}: "), line.trim());
        let starts =
            |mark: &str| trimmed.get(..mark.len()).is_some_and(|it| it.eq_ignore_ascii_case(mark));
        match (line.strip_prefix(MARK), first_command) {
            (Some(_), Some(first)) => warn(format!(
                "{place}this directive is ignored, because it comes after the first command, on line {first}"
            )),
            (Some(text), None) => {
                let words =
                    words(text).ok_or_else(|| Misuse(format!("{place}a quote is not closed")))?;
                let (given, stray) = getopt::read(TABLES, words, false, &place)?;
                if let Some(word) = stray.first() {
                    let why = "is not an option; options begin with --, and a value with spaces needs quotes";
                    return Err(
                        Misuse(format!("{place}{:.100?} {why}", word.to_string_lossy())).into()
                    );
                }
                options.get_or_insert_default().extend(given);
            }
            (None, None) if starts(MARK) => warn(format!(
                "{place}this is ignored, as in Slurm, because a directive begins its line with exactly {MARK}"
            )),
            (None, None) if line.starts_with("#PBS ") => {
                warn(format!("{place}#PBS directives are ignored"))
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
        crate::mutation::fuzz_text(
            &[seed, "#SBATCH --ntasks-per-node=4 --gpus-per-task=1 --nodes=3 --mem=10"],
            |text| {
                let Ok(Some(given)) = read(text, "job.sh", drop) else { return false };
                super::super::wish::Wish::new("sbatch", given, "").is_ok_and(|wish| {
                    wish.shape().is_ok()
                        & wish.time_seconds().is_ok()
                        & wish.gpus().is_ok()
                        & wish.files().is_ok()
                })
            },
        );
    }
}
