//! The configuration of one custom sensor, and how to take one reading from it.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_formats::prometheus::parse;
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use nix::unistd::{setfsgid, setfsuid};
use serde::Deserialize;

use super::{MAX_SERIES, nagios};
use crate::delivery::http;
use crate::delivery::program::{self, MAX_OUTPUT_BYTES, output_limit_message};
use crate::local_config;
use crate::reactions::Fact;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(15);
const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);
const NAGIOS_UNKNOWN: i32 = 3;
const DEFAULT_SERIES_LIMIT: usize = 5000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RawSensorConfig {
    #[serde(deserialize_with = "local_config::words")]
    command: Vec<String>,
    #[serde(deserialize_with = "local_config::words")]
    nagios: Vec<String>,
    folder: Option<PathBuf>,
    #[serde(deserialize_with = "local_config::url")]
    url: String,
    #[serde(deserialize_with = "local_config::duration")]
    interval: Option<Duration>,
    #[serde(deserialize_with = "local_config::duration")]
    deadline: Option<Duration>,
    user: Option<String>,
    #[serde(deserialize_with = "local_config::count")]
    series_limit: Option<usize>,
}

#[derive(Clone, PartialEq)]
enum SensorSource {
    Command(Vec<String>),
    Nagios(Vec<String>),
    Folder(PathBuf),
    Url(String),
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "RawSensorConfig")]
pub(crate) struct SensorConfig {
    source: SensorSource,
    pub(super) interval: Duration,
    pub(super) deadline: Duration,
    user: Option<String>,
    series_limit: usize,
}

impl TryFrom<RawSensorConfig> for SensorConfig {
    type Error = String;

    fn try_from(raw: RawSensorConfig) -> Result<Self, String> {
        let RawSensorConfig {
            command,
            nagios,
            folder,
            url,
            interval,
            deadline,
            user,
            series_limit,
        } = raw;
        let sources = [
            (!command.is_empty()).then_some(SensorSource::Command(command)),
            (!nagios.is_empty()).then_some(SensorSource::Nagios(nagios)),
            folder.map(SensorSource::Folder),
            (!url.is_empty()).then_some(SensorSource::Url(url)),
        ];
        let [source] = <[SensorSource; 1]>::try_from(Vec::from_iter(sources.into_iter().flatten()))
            .map_err(
                |_| "a sensor must have exactly one of the keys command, nagios, folder and url",
            )?;
        match (source, series_limit.unwrap_or(DEFAULT_SERIES_LIMIT)) {
            (SensorSource::Folder(dir), _) if dir.is_relative() => {
                Err("its `folder` must be an absolute path".into())
            }
            (source, series_limit @ 1..=MAX_SERIES) => {
                let interval = interval.unwrap_or(DEFAULT_INTERVAL);
                let deadline = deadline.unwrap_or(DEFAULT_DEADLINE);
                Ok(Self { source, interval, deadline, user, series_limit })
            }
            _ => Err(format!("its series_limit must be from 1 to {MAX_SERIES}")),
        }
    }
}

#[derive(Default)]
pub(super) struct SensorOutput {
    pub(super) series: Vec<(SeriesKey, f64)>,
    /// What went wrong. There can be series too, if only some lines were invalid.
    pub(super) problem: Option<String>,
}

impl SensorOutput {
    /// Adds the series in Prometheus text, stopping once there are more than `limit`.
    fn add_text(&mut self, place: &str, text: &[u8], limit: usize) {
        for line in parse::parse_lines(&String::from_utf8_lossy(text)) {
            let line = line.and_then(|(key, value)| match &key.metric {
                name if metric::built_in(name).is_some()
                    || Fact::is_named(name)
                    || !metric::is_node_metric(name)
                    || name.starts_with("anthill_") =>
                {
                    Err(format!("the name {name:.70} is reserved for Anthill's own metrics"))
                }
                _ => Ok((key, value)),
            });
            match line {
                Ok(_) if self.series.len() > limit => return,
                Ok(series) => self.series.push(series),
                Err(why) => _ = self.problem.get_or_insert_with(|| format!("{place}{why}")),
            }
        }
    }
}

/// The metric name of the first duplicate series.
fn first_repeat(series: &[(SeriesKey, f64)]) -> Option<&str> {
    let mut seen = HashSet::new();
    series.iter().find(|(key, _)| !seen.insert(key)).map(|(key, _)| &*key.metric)
}

/// Reads up to `limit` bytes and one more, and returns them with the file's age. A pipe or a device
/// is rejected without blocking.
fn read_file(path: &Path, limit: usize) -> std::io::Result<(Vec<u8>, Duration)> {
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
    let found = file.metadata()?;
    let mut bytes = Vec::new();
    if !found.is_file() {
        return Err(std::io::Error::other("it is not a plain file"));
    }
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok((bytes, found.modified()?.elapsed().unwrap_or_default()))
}

impl SensorConfig {
    /// Takes one reading. This blocks and may change the thread's file system uid, so it needs its
    /// own thread.
    pub(super) fn read(&self, name: &str) -> Result<SensorOutput, String> {
        let run = |words| program::run(words, self.user.as_deref(), self.deadline, &[]);
        let mut reading = SensorOutput::default();
        let limit = self.series_limit;
        match &self.source {
            SensorSource::Command(words) => match run(words)? {
                finished if finished.status.success() => {
                    reading.add_text("", &finished.output, limit)
                }
                finished => return Err(finished.failure_message()),
            },
            SensorSource::Nagios(words) => {
                let finished = run(words)?;
                let status = finished
                    .status
                    .code()
                    .filter(|code| *code <= NAGIOS_UNKNOWN)
                    .ok_or_else(|| finished.failure_message())?;
                let output = String::from_utf8_lossy(&finished.output);
                reading.series = nagios::series(name, status, &output);
                reading.problem = (status == NAGIOS_UNKNOWN).then(|| match output.lines().next() {
                    Some(line) if !line.starts_with("Usage") => {
                        format!("the check's status is unknown: {line:.120}")
                    }
                    _ => finished.failure_message(),
                });
            }
            SensorSource::Folder(dir) => self.read_textfile_dir(dir, &mut reading)?,
            SensorSource::Url(url) => reading.add_text("", &http::get(url, self.deadline)?, limit),
        }
        if reading.series.len() > limit {
            return Err(format!("it gave more series than its series_limit of {limit}"));
        }
        // A Nagios check's labels need not be unique, so a duplicate there is not an error.
        if let Some(name) = first_repeat(&reading.series)
            && !matches!(self.source, SensorSource::Nagios(_))
        {
            let why =
                format!("{name:.70} is given twice with the same labels; the first value is used");
            reading.problem.get_or_insert(why);
        }
        reading.series.retain(|(_, value)| value.is_finite());
        Ok(reading)
    }

    fn read_textfile_dir(&self, dir: &Path, reading: &mut SensorOutput) -> Result<(), String> {
        // Read as the sensor's user, or anyone who can write to the directory could link to a file
        // that only root may read.
        let account = program::user_to_run_as(self.user.as_deref())?;
        account.iter().for_each(|user| _ = (setfsgid(user.gid), setfsuid(user.uid)));
        let paths = local_config::visible_files(dir, "prom").map_err(|error| {
            let who = account.map_or(String::new(), |user| format!(" as {}", user.name));
            format!("cannot read {}{who}: {error}", dir.display())
        })?;
        let mut remaining = MAX_OUTPUT_BYTES;
        for path in paths.iter().take(self.series_limit + 1) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match read_file(path, remaining) {
                Ok((text, age)) => {
                    remaining =
                        remaining.checked_sub(text.len()).ok_or_else(output_limit_message)?;
                    reading.add_text(&format!("{name}, "), &text, self.series_limit);
                    let key = SeriesKey::external("sensor_file_age_seconds", Vec::new());
                    reading.series.push((key.with_label("file", name), age.as_secs() as f64));
                }
                Err(error) => _ = reading.problem.get_or_insert(format!("{name}: {error}")),
            }
        }
        Ok(())
    }
}
