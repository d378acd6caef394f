//! Options as GNU getopt reads them: clustered, by a unique prefix, and after other words.

use std::ffi::OsString;
use std::fmt::Display;

use anyhow::Result;
use lexopt::Arg;

/// A command's options, separated by spaces. Each is `NAME` or `NAME,LETTER`, and then `=` if it
/// needs a value, or `?` if it may have one.
pub(super) type Table = [&'static str];

/// Something is wrong with what was typed, and nothing has been asked of the cluster.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Misuse(pub(super) String);

/// All that was asked for is this text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Shown(pub(super) String);

#[derive(Clone)]
pub(super) struct Given {
    pub(super) name: &'static str,
    pub(super) value: Option<String>,
    /// Such as `job.sh, line 3: `. Empty for the command line.
    pub(super) place: String,
}

impl Given {
    pub(super) fn text(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }

    pub(super) fn list(&self) -> impl Iterator<Item = String> {
        self.text().split(',').map(|item| item.trim().to_owned()).filter(|item| !item.is_empty())
    }

    pub(super) fn about(&self, why: impl Display) -> String {
        let value = self.value.as_ref().map_or(String::new(), |value| format!("={value:.100}"));
        format!("{}--{}{value}: {why}", self.place, self.name)
    }

    pub(super) fn fault(&self, why: impl Display) -> Misuse {
        Misuse(self.about(why))
    }

    pub(super) fn read<T, E: Display>(
        &self,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, Misuse> {
        read(self.text().trim()).map_err(|why| self.fault(why))
    }

    pub(super) fn count(&self) -> Result<u32, Misuse> {
        self.read(|text| text.parse().ok().filter(|&n| n > 0).ok_or("write a number above zero"))
    }
}

struct Entry {
    name: &'static str,
    letter: Option<char>,
    takes: Option<char>,
}

fn entries(table: &Table) -> impl Iterator<Item = Entry> + Clone {
    let all =
        table.iter().chain(&["help usage version,V"]).flat_map(|part| part.split_whitespace());
    all.map(|entry| {
        let takes = entry.chars().last().filter(|last| "=?".contains(*last));
        let entry = entry.trim_end_matches(['=', '?']);
        let (name, letter) = entry.split_once(',').unwrap_or((entry, ""));
        Entry { name, letter: letter.chars().next(), takes }
    })
}

fn long(table: &Table, typed: &str) -> Result<Entry, String> {
    let lower = typed.to_ascii_lowercase();
    let exact = entries(table).find(|entry| entry.name == typed);
    let exact = exact.or_else(|| entries(table).find(|entry| entry.name == lower));
    let mut near: Vec<Entry> =
        entries(table).filter(|entry| entry.name.starts_with(typed)).collect();
    match exact {
        Some(entry) => Ok(entry),
        None if near.len() == 1 => Ok(near.remove(0)),
        None if near.is_empty() => Err(format!("unrecognized option '--{typed:.100}'")),
        None => {
            let names: Vec<&str> = near.iter().map(|entry| entry.name).collect();
            Err(format!("option '--{typed}' is ambiguous; it could be --{}", names.join(", --")))
        }
    }
}

fn help(table: &Table) -> String {
    let lines = entries(table).map(|Entry { name, letter, takes }| {
        let letter = letter.map_or("   ".into(), |letter| format!("-{letter},"));
        let value = takes.map_or("", |takes| if takes == '=' { "=VALUE" } else { "[=VALUE]" });
        format!("\n  {letter} --{name}{value}")
    });
    format!(
        "Anthill's COMMAND takes these of Slurm's options; see docs/slurm.md.\n{}",
        lines.collect::<String>()
    )
}

/// The options, and the other words. With `stops`, all from the first of those on are such words.
/// The options in `rest` are known too, and not advertised.
pub(super) fn read(
    (table, rest): (&Table, &Table),
    words: Vec<OsString>,
    stops: bool,
    place: &str,
) -> Result<(Vec<Given>, Vec<OsString>)> {
    let (mut parser, all) = (lexopt::Parser::from_args(words), [table, rest].concat());
    parser.set_short_equals(false);
    let (mut options, mut others) = (Vec::new(), Vec::new());
    let misuse = |why: &dyn Display| Misuse(format!("{place}{why}"));
    while let Some(word) = parser.next().map_err(|why| misuse(&why))? {
        let entry = match word {
            Arg::Long(typed) => long(&all, typed),
            Arg::Short(typed) => {
                let known = entries(&all).find(|entry| entry.letter == Some(typed));
                known.ok_or(format!("invalid option -- '{typed}'"))
            }
            Arg::Value(word) => {
                others.push(word);
                others.extend(parser.try_raw_args().into_iter().flatten().take(if stops {
                    usize::MAX
                } else {
                    0
                }));
                continue;
            }
        };
        let Entry { name, takes, .. } = entry.map_err(|why| misuse(&why))?;
        let value = match takes {
            Some('=') => Some(parser.value().map_err(|why| misuse(&why))?),
            Some(_) => parser.optional_value(),
            None => None,
        };
        let value = value.map(|value| value.into_string()).transpose();
        let value = value.map_err(|_| misuse(&format!("the value of --{name} is not UTF-8")))?;
        match name {
            "help" | "usage" | "version" if !place.is_empty() => {
                return Err(misuse(&format!("--{name} is not for a script")).into());
            }
            "help" | "usage" => return Err(Shown(help(table)).into()),
            "version" => return Err(Shown(format!("slurm {}", super::VERSION)).into()),
            _ => options.push(Given { name, value, place: place.into() }),
        }
    }
    Ok((options, others))
}

/// For a command that only reads or acts. `defaults` are variables that stand for options.
pub(super) fn plain(
    table: &'static str,
    defaults: &[(&str, &'static str)],
    words: Vec<OsString>,
) -> Result<(Vec<Given>, Vec<String>)> {
    let (options, others) = read((&[table, "clusters,M= local verbose,v"], &[]), words, false, "")?;
    for option in options.iter().filter(|option| option.name == "clusters") {
        super::ensure_here(option.text())?;
    }
    let is_typed = |name| options.iter().any(|option| option.name == name);
    let mut all: Vec<Given> = from_variables(defaults).filter(|one| !is_typed(one.name)).collect();
    all.extend(
        options.into_iter().filter(|one| !["clusters", "local", "verbose"].contains(&one.name)),
    );
    Ok((all, others.iter().map(|word| word.to_string_lossy().into()).collect()))
}

/// The options in `tables` that the listed variables stand for. A switch is off if its variable is 0.
pub(super) fn from_prefixed(
    (table, rest): (&Table, &Table),
    prefix: &str,
    list: &str,
) -> Vec<Given> {
    let all = [table, rest].concat();
    let given = list.split_whitespace().filter_map(|item| {
        let (variable, name) = item.split_once('=').unwrap_or((item, item));
        let entry =
            entries(&all).find(|it| it.name == name.to_ascii_lowercase().replace('_', "-"))?;
        let given = from_variables(&[(format!("{prefix}{variable}"), entry.name)]).next()?;
        let is_switch = entry.takes.is_none() || entry.name == "exclusive";
        match given.text() {
            "0" | "no" if is_switch => None,
            "1" | "yes" if is_switch => Some(Given { value: None, ..given }),
            _ => Some(given),
        }
    });
    given.collect()
}

pub(super) fn from_variables(
    names: &[(impl AsRef<str>, &'static str)],
) -> impl Iterator<Item = Given> {
    names.iter().filter_map(|(variable, name)| {
        let value = std::env::var(variable.as_ref()).ok().filter(|value| !value.is_empty())?;
        Some(Given { name, value: Some(value), place: format!("{}: ", variable.as_ref()) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(line: &str, stops: bool) -> String {
        let table = ["jobs,j= job-name,J= noheader,n user,u= kill,K? mem= mem-per-cpu="];
        match read((&table, &[]), line.split(' ').map(Into::into).collect(), stops, "") {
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
            seen("7 -nu me --use=x -K1 -J=a --mem 1", false),
            r#"noheader= user=me user=x kill=1 job-name==a mem=1 ["7"]"#
        );
        assert_eq!(seen("-K ls -n", true), r#"kill= ["ls", "-n"]"#);
        assert!(seen("--job 1", false).contains("ambiguous"));
        assert!(seen("| tail -1", false).contains("invalid option"));
        assert!(seen("--noheader=1", false).contains("noheader"));
    }
}
