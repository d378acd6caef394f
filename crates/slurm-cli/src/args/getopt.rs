//! Parses options as GNU getopt does: short ones may be clustered, long ones abbreviated to a
//! unique prefix, and both may follow other arguments.

use std::ffi::OsString;
use std::fmt::Display;

use anyhow::Result;
use lexopt::Arg;

/// A command's options, separated by spaces. Each is `NAME` or `NAME,LETTER`, followed by `=` if it
/// needs a value, or `?` if it may have one.
pub(crate) type OptionTable = [&'static str];

/// An error in the options. Nothing has been submitted to the cluster.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct UsageError(pub(crate) String);

/// Text to print instead of running the command, for `--help` or `--version`. It is returned as an
/// error to stop the parsing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct InfoText(pub(crate) String);

/// One option, as given on the command line, in a directive or in an environment variable.
#[derive(Clone)]
pub(crate) struct ParsedOption {
    pub(crate) name: &'static str,
    pub(super) value: Option<String>,
    /// Where the option was given, as a prefix for messages, such as `job.sh, line 3: `. It is
    /// empty for the command line.
    pub(crate) location: String,
}

impl ParsedOption {
    /// Returns the option as if it had been given on the command line.
    pub(crate) fn new(name: &'static str, value: &str) -> Self {
        Self { name, value: Some(value.into()), location: String::new() }
    }

    pub(crate) fn text(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }

    pub(crate) fn list(&self) -> impl Iterator<Item = String> {
        self.text().split(',').map(|item| item.trim().to_owned()).filter(|item| !item.is_empty())
    }

    /// Formats a message about this option, with its location and value.
    pub(super) fn message(&self, why: impl Display) -> String {
        let value = self.value.as_ref().map_or(String::new(), |value| format!("={value:.100}"));
        format!("{}--{}{value}: {why}", self.location, self.name)
    }

    pub(crate) fn error(&self, why: impl Display) -> UsageError {
        UsageError(self.message(why))
    }

    pub(crate) fn read<T, E: Display>(
        &self,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, UsageError> {
        read(self.text().trim()).map_err(|why| self.error(why))
    }

    pub(crate) fn count(&self) -> Result<u32, UsageError> {
        self.read(|text| text.parse().ok().filter(|&n| n > 0).ok_or("write a number above zero"))
    }
}

/// Finds the last option with this name, which overrides any earlier one.
pub(crate) fn last<'a>(options: &'a [ParsedOption], name: &str) -> Option<&'a ParsedOption> {
    options.iter().rfind(|option| option.name == name)
}

struct OptionSpec {
    name: &'static str,
    letter: Option<char>,
    takes: Option<char>,
}

fn option_specs(table: &OptionTable) -> impl Iterator<Item = OptionSpec> + Clone {
    let all =
        table.iter().chain(&["help usage version,V"]).flat_map(|part| part.split_whitespace());
    all.map(|entry| {
        let takes = entry.chars().last().filter(|last| "=?".contains(*last));
        let entry = entry.trim_end_matches(['=', '?']);
        let (name, letter) = entry.split_once(',').unwrap_or((entry, ""));
        OptionSpec { name, letter: letter.chars().next(), takes }
    })
}

fn find_long_option(table: &OptionTable, typed: &str) -> Result<OptionSpec, UsageError> {
    let lower = typed.to_ascii_lowercase();
    let exact = option_specs(table).find(|entry| entry.name == typed);
    let exact = exact.or_else(|| option_specs(table).find(|entry| entry.name == lower));
    let mut candidates: Vec<OptionSpec> =
        option_specs(table).filter(|entry| entry.name.starts_with(typed)).collect();
    match exact {
        Some(entry) => Ok(entry),
        None if candidates.len() == 1 => Ok(candidates.remove(0)),
        None if candidates.is_empty() => {
            Err(UsageError(format!("unrecognized option '--{typed:.100}'")))
        }
        None => {
            let names: Vec<&str> = candidates.iter().map(|entry| entry.name).collect();
            let names = names.join(", --");
            Err(UsageError(format!("option '--{typed}' is ambiguous; it could be --{names}")))
        }
    }
}

/// Resolves a keyword as Slurm does, ignoring case and accepting any prefix.
pub(crate) fn resolve_keyword(typed: &str, words: &[&'static str]) -> Option<&'static str> {
    let typed = typed.to_ascii_lowercase();
    let whole = words.iter().find(|word| **word == typed);
    whole.or(words.iter().find(|word| !typed.is_empty() && word.starts_with(&typed))).copied()
}

fn help(table: &OptionTable) -> String {
    let lines = option_specs(table).map(|OptionSpec { name, letter, takes }| {
        let letter = letter.map_or("   ".into(), |letter| format!("-{letter},"));
        let value = takes.map_or("", |takes| if takes == '=' { "=VALUE" } else { "[=VALUE]" });
        format!("\n  {letter} --{name}{value}")
    });
    format!(
        "Anthill's COMMAND takes these of Slurm's options; see docs/slurm.md.\n{}",
        lines.collect::<String>()
    )
}

/// Returns the options and the positional arguments. With `stops_at_positional`, everything from
/// the first positional argument on is positional. The options in `rest` are accepted, but left out
/// of the help.
pub(crate) fn read(
    (table, rest): (&OptionTable, &OptionTable),
    words: Vec<OsString>,
    stops_at_positional: bool,
    location: &str,
) -> Result<(Vec<ParsedOption>, Vec<OsString>)> {
    let mut parser = lexopt::Parser::from_args(words);
    let all = [table, rest].concat();
    parser.set_short_equals(false);
    let mut options = Vec::new();
    let mut others = Vec::new();
    let usage_error = |why: &dyn Display| UsageError(format!("{location}{why}"));
    while let Some(word) = parser.next().map_err(|why| usage_error(&why))? {
        let entry = match word {
            Arg::Long(typed) => find_long_option(&all, typed),
            Arg::Short(typed) => {
                let known = option_specs(&all).find(|entry| entry.letter == Some(typed));
                known.ok_or(UsageError(format!("invalid option -- '{typed}'")))
            }
            Arg::Value(word) => {
                others.push(word);
                if stops_at_positional {
                    others.extend(parser.try_raw_args().into_iter().flatten());
                }
                continue;
            }
        };
        let OptionSpec { name, takes, .. } = entry.map_err(|why| usage_error(&why))?;
        let value = match takes {
            Some('=') => Some(parser.value().map_err(|why| usage_error(&why))?),
            Some(_) => parser.optional_value(),
            None => None,
        };
        let value = value.map(|value| value.into_string()).transpose();
        let value =
            value.map_err(|_| usage_error(&format!("the value of --{name} is not UTF-8")))?;
        match name {
            "help" | "usage" | "version" if !location.is_empty() => {
                return Err(usage_error(&format!("--{name} cannot be used in a script")).into());
            }
            "help" | "usage" => return Err(InfoText(help(table)).into()),
            "version" => return Err(InfoText(format!("slurm {}", crate::cluster::VERSION)).into()),
            _ => options.push(ParsedOption { name, value, location: location.into() }),
        }
    }
    Ok((options, others))
}

/// Parses the arguments of a command that starts no job. `defaults` pairs environment variables
/// with the options that they set.
pub(crate) fn parse_simple(
    table: &'static str,
    defaults: &[(&str, &'static str)],
    words: Vec<OsString>,
) -> Result<(Vec<ParsedOption>, Vec<String>)> {
    let (options, others) = read((&[table, "clusters,M= local verbose,v"], &[]), words, false, "")?;
    for option in options.iter().filter(|option| option.name == "clusters") {
        crate::cluster::ensure_this_cluster(option.text())?;
    }
    let is_typed = |name| options.iter().any(|option| option.name == name);
    let mut all: Vec<ParsedOption> =
        from_variables(defaults).filter(|one| !is_typed(one.name)).collect();
    all.extend(
        options.into_iter().filter(|one| !["clusters", "local", "verbose"].contains(&one.name)),
    );
    Ok((all, others.iter().map(|word| word.to_string_lossy().into()).collect()))
}

/// Returns the options that are set by the environment variables in `list`, each with `prefix`
/// before its name. A switch is off if its variable is `0` or `no`.
pub(crate) fn from_prefixed(
    (table, rest): (&OptionTable, &OptionTable),
    prefix: &str,
    list: &str,
) -> Vec<ParsedOption> {
    let all = [table, rest].concat();
    let given = list.split_whitespace().filter_map(|item| {
        let (variable, name) = item.split_once('=').unwrap_or((item, item));
        let entry =
            option_specs(&all).find(|it| it.name == name.to_ascii_lowercase().replace('_', "-"))?;
        let given = from_variables(&[(format!("{prefix}{variable}"), entry.name)]).next()?;
        let is_switch = entry.takes.is_none() || entry.name == "exclusive";
        match given.text() {
            "0" | "no" if is_switch => None,
            "1" | "yes" if is_switch => Some(ParsedOption { value: None, ..given }),
            _ => Some(given),
        }
    });
    given.collect()
}

pub(crate) fn from_variables(
    names: &[(impl AsRef<str>, &'static str)],
) -> impl Iterator<Item = ParsedOption> {
    names.iter().filter_map(|(variable, name)| {
        let value = std::env::var(variable.as_ref()).ok().filter(|value| !value.is_empty())?;
        Some(ParsedOption {
            name,
            value: Some(value),
            location: format!("{}: ", variable.as_ref()),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str, stops_at_positional: bool) -> String {
        let table = ["jobs,j= job-name,J= noheader,n user,u= kill,K? mem= mem-per-cpu="];
        match read(
            (&table, &[]),
            line.split(' ').map(Into::into).collect(),
            stops_at_positional,
            "",
        ) {
            Err(error) => error.to_string(),
            Ok((options, others)) => {
                let options = options.iter().map(|one| format!("{}={}", one.name, one.text()));
                format!("{} {others:?}", options.collect::<Vec<_>>().join(" "))
            }
        }
    }

    #[test]
    fn options_cluster_abbreviate_and_follow_other_words() {
        assert_eq!(
            parsed("7 -nu me --use=x -K1 -J=a --mem 1", false),
            r#"noheader= user=me user=x kill=1 job-name==a mem=1 ["7"]"#
        );
        assert_eq!(parsed("-K ls -n", true), r#"kill= ["ls", "-n"]"#);
        assert!(parsed("--job 1", false).contains("ambiguous"));
        assert!(parsed("| tail -1", false).contains("invalid option"));
        assert!(parsed("--noheader=1", false).contains("noheader"));
    }
}
