//! One `Key=Value` from Slurm's files, with its place, and the kinds of value that it can hold.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use anthill_protocol::ids::hosts;
use anthill_protocol::units::parse_time_limit;

use super::ReadFile;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0} has no settings")]
    Empty(PathBuf),
    #[error(
        "{0} begins neither as a slurm.conf, nor as a file from `sacctmgr dump`, nor as the output \
         of `sacctmgr --parsable2 show qos`"
    )]
    UnknownKind(PathBuf),
    #[error(
        "{0} would be a second slurm.conf; the other files must come from `sacctmgr dump` or \
         `sacctmgr --parsable2 show qos`"
    )]
    SecondConf(PathBuf),
    #[error("{place}: {why}")]
    Line { place: String, why: String },
}

pub(super) fn read_text(path: &Path, read_file: ReadFile) -> Result<String, ConfigError> {
    let text = read_file(path).map_err(|error| ConfigError::Read(path.into(), error))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[derive(Clone)]
pub(super) struct Place {
    file: Arc<Path>,
    line: usize,
}

impl Place {
    pub(super) fn error(&self, why: impl fmt::Display) -> ConfigError {
        ConfigError::Line { place: self.to_string(), why: why.to_string() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)
    }
}

pub(super) fn placed_lines<'a>(path: &Path, text: &'a str) -> Vec<(Place, &'a str)> {
    let file: Arc<Path> = path.into();
    text.lines().zip(1..).map(|(text, line)| (Place { file: file.clone(), line }, text)).collect()
}

#[derive(Clone)]
pub(super) struct Setting {
    pub(super) key: String,
    pub(super) value: String,
    pub(super) place: Place,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.70}={:.200}", self.key, self.value)
    }
}

fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|one| one.eq_ignore_ascii_case(word))
}

impl Setting {
    /// Whether the key is one of `keys`, which are separated by spaces.
    pub(super) fn is_named(&self, keys: &str) -> bool {
        is_among(&self.key, keys)
    }

    /// Whether the value is one of `values`, which are separated by spaces.
    pub(super) fn is(&self, values: &str) -> bool {
        is_among(&self.value, values)
    }

    /// Whether the value is a list that has one of `values`.
    pub(super) fn has(&self, values: &str) -> bool {
        self.items().any(|item| is_among(item, values))
    }

    pub(super) fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// The items in lower case, as Slurm keeps the names of accounts and QOSes.
    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        self.items().map(str::to_lowercase)
    }

    pub(super) fn with_value(&self, value: &str) -> Self {
        Self { key: self.key.clone(), value: value.into(), place: self.place.clone() }
    }

    pub(super) fn invalid(&self, expected: &str) -> ConfigError {
        self.place.error(format!("cannot read {self}; write {expected}"))
    }

    pub(super) fn is_unlimited(&self) -> bool {
        self.is("unlimited infinite none -1")
    }

    /// A whole number, or `None` for no limit.
    pub(super) fn count<T: std::str::FromStr>(&self) -> Result<Option<T>, ConfigError> {
        if self.is_unlimited() {
            return Ok(None);
        }
        self.value.parse().map(Some).map_err(|_| self.invalid("a whole number, or UNLIMITED"))
    }

    /// A time, which Slurm rounds up to whole minutes, or `None` for no limit.
    pub(super) fn seconds(&self) -> Result<Option<u64>, ConfigError> {
        if self.is_unlimited() {
            return Ok(None);
        }
        if self.value.starts_with('0') && self.value.chars().all(|c| "0:-".contains(c)) {
            return Ok(Some(0));
        }
        let seconds = parse_time_limit(&self.value);
        let seconds = seconds.map_err(|_| self.invalid("minutes, D-HH:MM:SS, or UNLIMITED"))?;
        Ok(Some(seconds.next_multiple_of(60)))
    }

    pub(super) fn is_yes(&self) -> Result<bool, ConfigError> {
        if self.is("yes up true 1 no down false 0") {
            Ok(self.is("yes up true 1"))
        } else {
            Err(self.invalid("YES or NO"))
        }
    }

    pub(super) fn hosts(&self) -> Result<Vec<String>, ConfigError> {
        if self.value.trim().is_empty() {
            return Ok(Vec::new());
        }
        hosts::expand_in_order(&self.value)
            .map_err(|_| self.invalid("a list of up to 100,000 hosts, such as node[01-64],login"))
    }
}

/// The settings of one thing, such as a partition. Of two with the same key, the later counts.
#[derive(Clone, Default)]
pub(super) struct Settings(pub(super) Vec<Setting>);

impl Settings {
    /// Finds a setting by any of its spellings, which are separated by spaces.
    pub(super) fn get(&self, keys: &str) -> Option<&Setting> {
        self.0.iter().rfind(|setting| setting.is_named(keys))
    }

    /// Removes a setting, which marks it as translated.
    pub(super) fn take(&mut self, keys: &str) -> Option<Setting> {
        self.0.extract_if(.., |setting| setting.is_named(keys)).last()
    }

    pub(super) fn take_count(&mut self, keys: &str) -> Result<Option<u32>, ConfigError> {
        self.take(keys).map_or(Ok(None), |setting| setting.count())
    }

    pub(super) fn take_seconds(&mut self, keys: &str) -> Result<Option<u64>, ConfigError> {
        self.take(keys).map_or(Ok(None), |setting| setting.seconds())
    }

    /// Adds settings, each in place of any earlier one with its key.
    pub(super) fn update(&mut self, more: impl IntoIterator<Item = Setting>) {
        for setting in more {
            self.0.retain(|old| !old.key.eq_ignore_ascii_case(&setting.key));
            self.0.push(setting);
        }
    }
}
