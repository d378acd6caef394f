//! The machine's own `plugins/*.toml`, which are read again when they change. One that no longer
//! reads keeps its last good content.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::disk::At;
use anthill_protocol::units::parse_duration;
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use toml::Value;

use crate::mail::Mail;
use crate::program::check_owners;
use crate::sandbox::is_plugin_name;
use crate::sensors::Sensor;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The error names the file and the line.
pub fn from_toml<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let text = std::fs::read_to_string(path).at(path).map_err(|error| error.to_string())?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let why = error.message().trim().replace('\n', "; ");
        // It comes with text that is copied from a page, and looks like any other.
        let is_odd = text.lines().nth(line - 1).is_some_and(|line| line.contains('\u{a0}'));
        let hint = if is_odd { "; the line has a no-break space, so type it again" } else { "" };
        format!("{}, line {line}: {why}{hint}", path.display())
    })
}

/// With or without quotes.
pub fn as_written<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let value = Value::deserialize(value)?;
    Ok(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

pub(crate) fn count<'de, D: Deserializer<'de>>(value: D) -> Result<Option<usize>, D::Error> {
    as_written(value)?
        .trim()
        .parse()
        .map(Some)
        .map_err(|_| D::Error::custom("write a whole number"))
}

/// A bare number is seconds.
pub(crate) fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = as_written(value)?;
    let seconds = parse_duration(&text).or_else(|_| parse_duration(&format!("{text}s")));
    Ok(Some(Duration::from_secs(seconds.map_err(D::Error::custom)?)))
}

/// A list, or one text that is split as a shell would, though no shell runs it.
pub(crate) fn words<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    let words: Option<Vec<String>> = match Value::deserialize(value)? {
        Value::String(line) => shlex::split(&line),
        Value::Array(items) => items.iter().map(|item| item.as_str().map(Into::into)).collect(),
        _ => None,
    };
    let how = "write a program's path, beginning with /, and any arguments";
    let is_sound = |words: &Vec<String>| words.first().is_some_and(|first| first.starts_with('/'));
    words.filter(is_sound).ok_or(D::Error::custom(how))
}

pub(crate) fn url<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let url = String::deserialize(value)?.trim().to_owned();
    crate::http::check_url(&url).map(|_| url).map_err(D::Error::custom)
}

/// Of a sensor, a command or a receiver, in which case does not count.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Label(pub(crate) String);

impl TryFrom<String> for Label {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let name = Some(text.to_ascii_lowercase()).filter(|name| is_plugin_name(name));
        name.map(Self).ok_or("a name is up to 64 letters, digits, hyphens and underscores")
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Allowed {
    #[serde(deserialize_with = "words")]
    pub(crate) command: Vec<String>,
    pub(crate) user: Option<String>,
    #[serde(default, deserialize_with = "duration")]
    pub(crate) deadline: Option<Duration>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteWrite {
    #[serde(deserialize_with = "url")]
    pub url: String,
    #[serde(default, deserialize_with = "duration")]
    pub interval: Option<Duration>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    pub(crate) sensors: BTreeMap<Label, Sensor>,
    pub(crate) commands: BTreeMap<Label, Allowed>,
    pub(crate) mail: Option<Mail>,
    remote_write: BTreeMap<Label, RemoteWrite>,
    #[serde(skip)]
    pub(crate) problems: Vec<String>,
}

#[derive(Default)]
struct File {
    /// Its inode, size and time of change.
    stamp: Option<(u64, u64, i64, i64)>,
    config: Config,
    problem: Option<String>,
}

#[derive(Default)]
struct Known {
    /// By the place of their folder, and then by name. Later ones override earlier ones.
    files: BTreeMap<(usize, PathBuf), File>,
    merged: Arc<Config>,
}

/// Everything here may block on the disk.
#[derive(Default)]
pub struct Local {
    dirs: Vec<PathBuf>,
    known: Mutex<Known>,
}

impl File {
    /// Returns whether it has changed.
    fn refresh(&mut self, path: &Path) -> bool {
        let found = path.metadata().ok();
        let stamp = found.map(|one| (one.ino(), one.len(), one.ctime(), one.ctime_nsec()));
        // What is wrong may be a folder above it.
        if std::mem::replace(&mut self.stamp, stamp) == stamp
            && stamp.is_some()
            && self.problem.is_none()
        {
            return false;
        }
        let read = check_owners(path).and_then(|()| match stamp {
            Some((_, MAX_FILE_BYTES.., ..)) => Err(format!("{} is over 1 MiB", path.display())),
            _ => from_toml(path),
        });
        let problem = read.map(|config| self.config = config).err();
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.problem) {
            tracing::warn!(problem, "a file of plugins stays as it was");
        }
        self.problem = problem;
        true
    }
}

impl Local {
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self { dirs, known: Mutex::default() }
    }

    /// Looks at the folders each time: a command is tried once, so it must not be refused or
    /// allowed by what they held a moment ago.
    pub(crate) fn config(&self) -> Arc<Config> {
        let Known { files, merged } = &mut *self.known.lock();
        let (mut before, mut has_changed) = (std::mem::take(files), false);
        for (place, dir) in self.dirs.iter().enumerate() {
            for path in visible_files(dir, "toml").unwrap_or_default() {
                let key = (place, path);
                let mut file = before.remove(&key).unwrap_or_default();
                has_changed |= file.refresh(&key.1);
                files.insert(key, file);
            }
        }
        if has_changed || !before.is_empty() {
            let mut all = Config::default();
            for File { config, problem, .. } in files.values() {
                let Config { sensors, commands, mail, remote_write, .. } = config.clone();
                all.sensors.extend(sensors);
                all.commands.extend(commands);
                all.remote_write.extend(remote_write);
                all.mail = mail.or(all.mail);
                all.problems.extend(problem.clone());
            }
            *merged = all.into();
        }
        merged.clone()
    }

    /// With the files that cannot be read.
    pub fn problems(&self) -> Vec<String> {
        self.config().problems.clone()
    }

    pub fn has_mail(&self) -> bool {
        self.config().mail.is_some()
    }

    /// By name.
    pub fn remote_writes(&self) -> BTreeMap<String, RemoteWrite> {
        self.config().remote_write.iter().map(|(name, one)| (name.0.clone(), one.clone())).collect()
    }
}

/// In order, and without editors' hidden files.
pub(crate) fn visible_files(dir: &Path, ending: &str) -> std::io::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(dir)?.flatten();
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<PathBuf> = shown.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending)));
    paths.sort();
    Ok(paths)
}
