//! Parses what `sacctmgr` prints of Slurm's accounting database: a dump of a cluster's associations,
//! and the table of QOSes. A dump defines the QOSes too only since Slurm 25.05.

use std::collections::BTreeMap;
use std::path::Path;

use super::setting::{ConfigError, Place, Setting, Settings, placed_lines};

/// The account at the top of Slurm's hierarchy, and the user who may do anything.
pub(super) const ROOT: &str = "root";
const KINDS: [&str; 5] = ["cluster", "parent", "account", "user", "qos"];

/// An account, or a user within an account.
pub(super) struct Record {
    pub(super) name: String,
    /// The index of the account above it. Only the root account has none.
    pub(super) parent: Option<usize>,
    pub(super) settings: Settings,
}

#[derive(Default)]
pub(super) struct Database {
    /// Empty without a dump. Otherwise the root account comes first, with the cluster's settings,
    /// and each account comes after its parent.
    pub(super) accounts: Vec<Record>,
    pub(super) users: Vec<Record>,
    pub(super) qos: BTreeMap<String, Settings>,
}

/// Splits a line such as `User - 'ann':MaxJobs=4` into its kind, in lower case, and the rest.
fn split_kind(line: &str) -> Option<(String, &str)> {
    let (kind, rest) = line.split_once('-')?;
    let kind = kind.trim().to_ascii_lowercase();
    KINDS.contains(&kind.as_str()).then_some((kind, rest))
}

pub(super) fn is_dump_line(line: &str) -> bool {
    split_kind(line).is_some()
}

pub(super) fn is_table_header(line: &str) -> bool {
    line.contains('|') && !line.contains('=')
}

/// Splits a value from the fields that follow it. `sacctmgr` escapes nothing, so a quote ends a
/// quoted value only if the field ends there too.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let Some(quote) = text.chars().next().filter(|c| ['\'', '"'].contains(c)) else {
        let (value, rest) = text.split_at(text.find([':', '#']).unwrap_or(text.len()));
        return Some((value.trim_end(), rest));
    };
    let inner = &text[1..];
    let mut ends =
        inner.match_indices(quote).map(|(at, _)| (&inner[..at], inner[at + 1..].trim_start()));
    ends.find(|(_, rest)| rest.is_empty() || rest.starts_with([':', '#']))
}

/// Parses the name and the settings of one line of a dump.
fn parse_fields(place: &Place, text: &str) -> Option<(String, Settings)> {
    let (name, mut rest) = split_value(text).filter(|(name, _)| !name.is_empty())?;
    let mut settings: Vec<Setting> = Vec::new();
    while let Some(field) = rest.strip_prefix(':').filter(|field| !field.trim().is_empty()) {
        let (key, after) = field.split_once('=')?;
        let value;
        (value, rest) = split_value(after)?;
        // The name of a typed resource has a colon too, as in `GrpTRES=gres/gpu:a100=2`.
        let is_cut = |last: &&mut Setting| {
            let item = last.value.rsplit(',').next().unwrap_or_default();
            last.key.to_ascii_lowercase().contains("tres")
                && item.contains('/')
                && !item.contains('=')
        };
        match settings.last_mut().filter(is_cut) {
            Some(last) => last.value += &format!(":{key}={value}"),
            None if key.contains(':') => return None,
            None => settings.push(Setting {
                key: key.trim().into(),
                value: value.into(),
                place: place.clone(),
            }),
        }
    }
    settings.retain(|setting| !setting.value.is_empty());
    Some((name.into(), Settings(settings)))
}

impl Database {
    pub(super) fn add_dump(&mut self, path: &Path, text: &str) -> Result<(), ConfigError> {
        let mut indexes = BTreeMap::new();
        let mut parent = None;
        for (place, line) in placed_lines(path, text) {
            let line = line.trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let parsed =
                split_kind(line).and_then(|(kind, rest)| Some((kind, parse_fields(&place, rest)?)));
            let (kind, (name, settings)) = parsed.ok_or_else(|| {
                place.error(format!(
                    "expected a line such as User - 'ann':MaxJobs=4, and found `{line:.60}`"
                ))
            })?;
            let account = name.to_lowercase();
            match kind.as_str() {
                "qos" => _ = self.qos.insert(account, settings),
                "cluster" if self.accounts.is_empty() => {
                    indexes.insert(ROOT.to_owned(), 0);
                    parent = Some(0);
                    self.accounts.push(Record { name: ROOT.into(), parent: None, settings });
                }
                "cluster" => return Err(place.error("only one cluster can be imported")),
                _ if parent.is_none() => return Err(place.error("a Cluster line must come first")),
                "parent" => {
                    let unknown =
                        || place.error(format!("no line above defines the account {name:.70}"));
                    parent = Some(*indexes.get(&account).ok_or_else(unknown)?);
                }
                "account" if indexes.contains_key(&account) => {
                    return Err(place.error(format!("the account {name:.70} is defined twice")));
                }
                "account" => {
                    indexes.insert(account.clone(), self.accounts.len());
                    self.accounts.push(Record { name: account, parent, settings });
                }
                _ => self.users.push(Record { name, parent, settings }),
            }
        }
        Ok(())
    }

    pub(super) fn add_qos_table(&mut self, path: &Path, text: &str) -> Result<(), ConfigError> {
        let lines = placed_lines(path, text).into_iter();
        let mut rows = lines
            .filter(|(_, line)| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
            .map(|(place, line)| (place, Vec::from_iter(line.split('|').map(str::trim))));
        let Some((header_place, header)) = rows.next() else { return Ok(()) };
        if !header.iter().any(|column| column.eq_ignore_ascii_case("name")) {
            return Err(
                header_place.error("expected the header of `sacctmgr --parsable2 show qos`")
            );
        }
        for (place, cells) in rows {
            if cells.len() != header.len() {
                let why = format!(
                    "the header has {} columns, and this row has {}",
                    header.len(),
                    cells.len()
                );
                return Err(place.error(why));
            }
            let filled = header.iter().zip(cells).filter(|(_, cell)| !cell.is_empty());
            let settings = filled.map(|(&key, cell)| Setting {
                key: key.into(),
                value: cell.into(),
                place: place.clone(),
            });
            let mut settings = Settings(settings.collect());
            let name = settings.take("Name").ok_or_else(|| place.error("the QOS has no name"))?;
            self.qos.insert(name.value.to_lowercase(), settings);
        }
        Ok(())
    }
}
