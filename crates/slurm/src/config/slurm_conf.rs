//! Parses `slurm.conf`, with the files that it includes.

use std::path::Path;

use super::ReadFile;
use super::setting::{ConfigError, Place, Setting, Settings, placed_lines, read_text};

/// The most files that may be included. This also stops the reading of a file that includes itself.
const MAX_INCLUDES: usize = 500;

/// A line that defines nodes, a set of nodes or a partition.
pub(super) struct Entry {
    /// The line's first setting, whose value is the name.
    pub(super) name: Setting,
    /// The other settings, including those of the `DEFAULT` lines above it.
    pub(super) settings: Settings,
}

#[derive(Default)]
pub(super) struct Entries {
    pub(super) all: Vec<Entry>,
    defaults: Settings,
}

impl Entries {
    fn add(&mut self, name: Setting, own: Vec<Setting>) {
        if name.is("default") {
            return self.defaults.update(own);
        }
        let mut settings = self.defaults.clone();
        settings.update(own);
        self.all.push(Entry { name, settings });
    }
}

#[derive(Default)]
pub(super) struct SlurmConf {
    pub(super) settings: Settings,
    pub(super) nodes: Entries,
    pub(super) node_sets: Entries,
    pub(super) partitions: Entries,
    includes: usize,
}

/// Removes comments and escapes, and joins each line that ends with a backslash to the next.
fn logical_lines(path: &Path, text: &str) -> Vec<(Place, String)> {
    let mut lines: Vec<(Place, String)> = Vec::new();
    let mut continues = false;
    for (place, physical) in placed_lines(path, text) {
        let is_continuation = std::mem::take(&mut continues);
        let mut text = String::new();
        let mut chars = physical.chars();
        while let Some(c) = chars.next() {
            let rest = chars.as_str();
            let is_last = || {
                rest.trim().is_empty()
                    || rest != rest.trim_start() && rest.trim_start().starts_with('#')
            };
            match c {
                '#' => break,
                '\\' if is_last() => {
                    continues = true;
                    break;
                }
                '\\' => text.extend(chars.next()),
                _ => text.push(c),
            }
        }
        match lines.last_mut().filter(|_| is_continuation) {
            Some((_, earlier)) => earlier.push_str(&text),
            None => lines.push((place, text)),
        }
    }
    lines
}

/// Splits off the first `Key=Value`, whose value may be in double quotes.
fn split_setting(line: &str) -> Option<(&str, &str, &str)> {
    let (key, rest) = line.split_once('=')?;
    let key = key.trim_end();
    let rest = rest.trim_start();
    let (value, rest) = match rest.strip_prefix('"') {
        Some(quoted) => quoted.split_once('"')?,
        None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
    };
    let is_key = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_key.then_some((key, value, rest.trim_start()))
}

fn parse_settings(place: &Place, mut line: &str) -> Result<Vec<Setting>, ConfigError> {
    let mut settings = Vec::new();
    while !line.is_empty() {
        let (key, value, rest) = split_setting(line)
            .ok_or_else(|| place.error(format!("expected Key=Value, and found `{line:.60}`")))?;
        settings.push(Setting { key: key.into(), value: value.into(), place: place.clone() });
        line = rest;
    }
    Ok(settings)
}

impl SlurmConf {
    pub(super) fn parse(path: &Path, text: &str, read_file: ReadFile) -> Result<Self, ConfigError> {
        let dir = path.parent().unwrap_or(Path::new(""));
        let mut conf = Self::default();
        // The lines that are still to be read, with the next one last.
        let mut lines = Vec::from_iter(logical_lines(path, text).into_iter().rev());
        while let Some((place, line)) = lines.pop() {
            match line.trim().split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    let path = dir.join(conf.included_name(&place, name.trim())?);
                    let text = read_text(&path, read_file).map_err(|error| place.error(error))?;
                    lines.extend(logical_lines(&path, &text).into_iter().rev());
                }
                _ => conf.add_line(parse_settings(&place, line.trim())?),
            }
        }
        Ok(conf)
    }

    /// Counts an `Include`, and returns its file's name with the cluster's name in place of `%c`.
    fn included_name(&mut self, place: &Place, name: &str) -> Result<String, ConfigError> {
        self.includes += 1;
        if self.includes > MAX_INCLUDES {
            let why = format!("over {MAX_INCLUDES} files are included; does one include itself?");
            return Err(place.error(why));
        }
        match self.settings.get("ClusterName") {
            Some(cluster) => Ok(name.replace("%c", &cluster.value.to_lowercase())),
            None if name.contains("%c") => Err(place.error("%c needs a ClusterName above it")),
            None => Ok(name.into()),
        }
    }

    fn add_line(&mut self, settings: Vec<Setting>) {
        let mut settings = settings.into_iter();
        while let Some(first) = settings.next() {
            let entries = match first.key.to_ascii_lowercase().as_str() {
                "nodename" => &mut self.nodes,
                "nodeset" => &mut self.node_sets,
                "partitionname" => &mut self.partitions,
                // These lines can be repeated. The other settings on such a line describe only that
                // line's nodes, so they are dropped.
                "downnodes" | "frontendname" => return self.settings.0.push(first),
                _ => {
                    self.settings.update([first]);
                    continue;
                }
            };
            return entries.add(first, settings.collect());
        }
    }
}
