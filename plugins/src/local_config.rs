//! Loads this machine's `plugins/*.toml` files, and reloads them when they change. A file that
//! becomes invalid keeps its last good content.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::units::parse_duration;
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use toml::Value;

use crate::delivery::mail::MailConfig;
use crate::delivery::program::check_owners;
use crate::scripting::sandbox::is_plugin_name;
use crate::sensors::SensorConfig;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Parses a TOML file. The error names the file and the line.
pub fn from_toml<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let text = std::fs::read_to_string(path).at(path).map_err(|error| error.to_string())?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let why = error.message().trim().replace('\n', "; ");
        // A no-break space comes with text copied from a web page, and looks like an ordinary one.
        let is_odd = text.lines().nth(line - 1).is_some_and(|line| line.contains('\u{a0}'));
        let hint = if is_odd { "; the line has a no-break space, so type it again" } else { "" };
        format!("{}, line {line}: {why}{hint}", path.display())
    })
}

/// Deserializes any TOML value as text, so that quotes are optional.
pub fn deserialize_as_text<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let value = Value::deserialize(value)?;
    Ok(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

pub(crate) fn count<'de, D: Deserializer<'de>>(value: D) -> Result<Option<usize>, D::Error> {
    deserialize_as_text(value)?
        .trim()
        .parse()
        .map(Some)
        .map_err(|_| D::Error::custom("write a whole number"))
}

/// Deserializes a duration. A bare number is seconds.
pub(crate) fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = deserialize_as_text(value)?;
    let seconds = parse_duration(&text).or_else(|_| parse_duration(&format!("{text}s")));
    Ok(Some(Duration::from_secs(seconds.map_err(D::Error::custom)?)))
}

/// Deserializes a command line: either a list, or one string that is split as a shell would, though
/// no shell runs it.
pub(crate) fn words<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    let words: Option<Vec<String>> = match Value::deserialize(value)? {
        Value::String(line) => shlex::split(&line),
        Value::Array(items) => items.iter().map(|item| item.as_str().map(Into::into)).collect(),
        _ => None,
    };
    let how = "write a program's path, beginning with /, and any arguments";
    let is_valid = |words: &Vec<String>| words.first().is_some_and(|first| first.starts_with('/'));
    words.filter(is_valid).ok_or(D::Error::custom(how))
}

pub(crate) fn url<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let url = String::deserialize(value)?.trim().to_owned();
    crate::delivery::http::check_url(&url).map(|_| url).map_err(D::Error::custom)
}

/// The case-insensitive name of a sensor, a command or a remote-write receiver.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PluginName(pub(crate) String);

impl TryFrom<String> for PluginName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let name = Some(text.to_ascii_lowercase()).filter(|name| is_plugin_name(name));
        name.map(Self).ok_or("a name may have up to 64 letters, digits, hyphens and underscores")
    }
}

/// A command that reactions may run on this machine.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AllowedCommand {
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
pub(crate) struct PluginConfig {
    pub(crate) sensors: BTreeMap<PluginName, SensorConfig>,
    pub(crate) commands: BTreeMap<PluginName, AllowedCommand>,
    pub(crate) mail: Option<MailConfig>,
    remote_write: BTreeMap<PluginName, RemoteWrite>,
    #[serde(skip)]
    pub(crate) problems: Vec<String>,
}

#[derive(Default)]
struct ConfigFile {
    /// The file's inode, size and change time, by which a change is detected.
    stamp: Option<(u64, u64, i64, i64)>,
    config: PluginConfig,
    problem: Option<String>,
}

#[derive(Default)]
struct LoadedFiles {
    /// Keyed by the index of the file's directory, and then by path. Later files override earlier
    /// ones.
    files: BTreeMap<(usize, PathBuf), ConfigFile>,
    merged: Arc<PluginConfig>,
}

/// This machine's plugin configuration. Any method may block on the disk.
#[derive(Default)]
pub struct LocalPlugins {
    dirs: Vec<PathBuf>,
    known: Mutex<LoadedFiles>,
}

impl ConfigFile {
    /// Rereads the file if needed. Returns whether anything may have changed.
    fn refresh(&mut self, path: &Path) -> bool {
        let found = path.metadata().ok();
        let stamp = found.map(|one| (one.ino(), one.len(), one.ctime(), one.ctime_nsec()));
        // A file with a problem is rechecked even if it is unchanged, since the problem may be a
        // parent directory's permissions.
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
            tracing::warn!(problem, "cannot load a plugins file; keeping its previous content");
        }
        self.problem = problem;
        true
    }
}

impl LocalPlugins {
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self { dirs, known: Mutex::default() }
    }

    /// Returns the merged configuration. The directories are checked on every call: a command is
    /// tried only once, so it must not be allowed or rejected by stale settings.
    pub(crate) fn config(&self) -> Arc<PluginConfig> {
        let LoadedFiles { files, merged } = &mut *self.known.lock();
        let mut before = std::mem::take(files);
        let mut has_changed = false;
        for (place, dir) in self.dirs.iter().enumerate() {
            for path in visible_files(dir, "toml").unwrap_or_default() {
                let key = (place, path);
                let mut file = before.remove(&key).unwrap_or_default();
                has_changed |= file.refresh(&key.1);
                files.insert(key, file);
            }
        }
        if has_changed || !before.is_empty() {
            let mut all = PluginConfig::default();
            for ConfigFile { config, problem, .. } in files.values() {
                let PluginConfig { sensors, commands, mail, remote_write, .. } = config.clone();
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

    /// Describes each file that cannot be loaded.
    pub fn problems(&self) -> Vec<String> {
        self.config().problems.clone()
    }

    pub fn has_mail(&self) -> bool {
        self.config().mail.is_some()
    }

    /// The remote-write receivers, keyed by name.
    pub fn remote_writes(&self) -> BTreeMap<String, RemoteWrite> {
        self.config().remote_write.iter().map(|(name, one)| (name.0.clone(), one.clone())).collect()
    }
}

/// The files in `dir` with the given extension, sorted, without hidden files such as editors'
/// backups.
pub(crate) fn visible_files(dir: &Path, extension: &str) -> std::io::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(dir)?.flatten();
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<PathBuf> = shown.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension)));
    paths.sort();
    Ok(paths)
}
