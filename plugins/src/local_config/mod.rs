//! Loads this machine's `plugins/*.toml` files, and reloads them when they change. A file that
//! becomes invalid keeps its last good content.

pub(crate) mod sensor;
pub(crate) mod toml_file;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;

use crate::delivery::mail::MailConfig;
use crate::delivery::permissions::check_owners;
use crate::scripting::sandbox::is_plugin_name;
use sensor::SensorConfig;
use toml_file::{TomlFileError, duration, from_toml, url, words};

const MAX_FILE_BYTES: u64 = 1 << 20;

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
        let read = check_owners(path).map_err(TomlFileError::from).and_then(|()| match stamp {
            Some((_, MAX_FILE_BYTES.., ..)) => Err(TomlFileError::TooLarge(path.into())),
            _ => from_toml(path),
        });
        let problem = read.map(|config| self.config = config).err().map(|error| error.to_string());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugins_file_of_1_mib_is_refused_and_its_last_content_stays() {
        let dir = tempfile::tempdir().unwrap();
        let local = LocalPlugins::new(vec![dir.path().into()]);
        let write = |content: &str, bytes: usize| {
            let comment = "#".repeat(bytes - content.len());
            std::fs::write(dir.path().join("site.toml"), [content, &comment].concat()).unwrap();
        };
        write("[mail]\nserver = '127.0.0.1:25'\nfrom = 'anthill@example.org'\n", (1 << 20) - 1);
        assert_eq!(local.problems(), [""; 0]);
        assert!(local.has_mail());
        write("", 1 << 20);
        assert!(local.problems()[0].contains("is over 1 MiB"));
        assert!(local.has_mail());
        write("", 1);
        assert!(!local.has_mail());
    }
}
