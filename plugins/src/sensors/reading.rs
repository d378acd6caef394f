//! Takes one reading from a custom sensor.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_formats::prometheus::parse;
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use nix::unistd::{setfsgid, setfsuid};

use super::check_text::CheckText;
use super::nagios;
use crate::delivery::http::{self, DeliveryError};
use crate::delivery::limits::{LimitError, MAX_OUTPUT_BYTES};
use crate::delivery::permissions::{PermissionError, user_to_run_as};
use crate::delivery::program::{self, ProgramError};
use crate::local_config::sensor::{SensorConfig, SensorSource};
use crate::local_config::visible_files;
use crate::reactions::Fact;

const NAGIOS_UNKNOWN: i32 = 3;

/// Why a reading gave no series at all.
#[derive(Debug, thiserror::Error)]
pub(super) enum SensorError {
    #[error(transparent)]
    Program(#[from] ProgramError),
    #[error(transparent)]
    Http(#[from] DeliveryError),
    #[error(transparent)]
    Permission(#[from] PermissionError),
    #[error(transparent)]
    Limit(#[from] LimitError),
    #[error("cannot read {0}: {1}")]
    ReadDir(PathBuf, io::Error),
    #[error("cannot read {0} as {1}: {2}")]
    ReadDirAs(PathBuf, String, io::Error),
    #[error("it gave more series than its series_limit of {0}")]
    TooManySeries(usize),
}

#[derive(Default)]
pub(super) struct SensorOutput {
    pub(super) series: Vec<(SeriesKey, f64)>,
    /// What went wrong. There can be series too, if only some lines were invalid.
    pub(super) problem: Option<String>,
    pub(super) check_text: Option<CheckText>,
}

impl SensorOutput {
    /// Adds the series in Prometheus text, stopping once there are more than `limit`.
    fn add_text(&mut self, place: &str, text: &[u8], limit: usize) {
        for line in parse::parse_lines(&String::from_utf8_lossy(text)) {
            let why = match line {
                Ok((key, _)) if is_reserved(&key.metric) => {
                    format!("the name {:.70} is reserved for Anthill's own metrics", key.metric)
                }
                Ok(_) if self.series.len() > limit => return,
                Ok(series) => {
                    self.series.push(series);
                    continue;
                }
                Err(why) => why.to_string(),
            };
            self.problem.get_or_insert_with(|| format!("{place}{why}"));
        }
    }
}

fn is_reserved(name: &str) -> bool {
    metric::built_in(name).is_some()
        || Fact::is_named(name)
        || !metric::is_node_metric(name)
        || name.starts_with("anthill_")
}

/// The metric name of the first duplicate series.
fn first_repeat(series: &[(SeriesKey, f64)]) -> Option<&str> {
    let mut seen = HashSet::new();
    series.iter().find(|(key, _)| !seen.insert(key)).map(|(key, _)| &*key.metric)
}

/// Reads up to `limit` bytes and one more, and returns them with the file's age. A pipe or a device
/// is rejected without blocking.
fn read_file(path: &Path, limit: usize) -> io::Result<(Vec<u8>, Duration)> {
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
    let found = file.metadata()?;
    let mut bytes = Vec::new();
    if !found.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok((bytes, found.modified()?.elapsed().unwrap_or_default()))
}

impl SensorConfig {
    /// Takes one reading. This blocks and may change the thread's file system uid, so it needs its
    /// own thread.
    pub(super) fn read(&self, name: &str) -> Result<SensorOutput, SensorError> {
        let run = |words| program::run(words, self.user.as_deref(), self.deadline, &[]);
        let mut reading = SensorOutput::default();
        let limit = self.series_limit;
        match &self.source {
            SensorSource::Command(words) => match run(words)? {
                finished if finished.status.success() => {
                    reading.add_text("", &finished.output, limit)
                }
                finished => return Err(finished.failure().into()),
            },
            SensorSource::Nagios(words) => {
                let finished = run(words)?;
                let status = finished
                    .status
                    .code()
                    .filter(|code| *code <= NAGIOS_UNKNOWN)
                    .ok_or_else(|| finished.failure())?;
                let output = String::from_utf8_lossy(&finished.output);
                reading.series = nagios::series(name, status, &output);
                reading.check_text =
                    CheckText::of(status, &output, &String::from_utf8_lossy(&finished.errors));
                reading.problem = (status == NAGIOS_UNKNOWN).then(|| match output.lines().next() {
                    Some(line) if !line.starts_with("Usage") => {
                        format!("the check's status is unknown: {line:.120}")
                    }
                    _ => finished.failure().to_string(),
                });
            }
            SensorSource::TextfileDir(dir) => self.read_textfile_dir(dir, &mut reading)?,
            SensorSource::Url(url) => reading.add_text("", &http::get(url, self.deadline)?, limit),
        }
        if reading.series.len() > limit {
            return Err(SensorError::TooManySeries(limit));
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

    fn read_textfile_dir(&self, dir: &Path, reading: &mut SensorOutput) -> Result<(), SensorError> {
        // Read as the sensor's user, or anyone who can write to the directory could link to a file
        // that only root may read.
        let user = user_to_run_as(self.user.as_deref())?;
        if let Some(user) = &user {
            setfsgid(user.gid);
            setfsuid(user.uid);
        }
        let paths = visible_files(dir, "prom").map_err(|error| match user {
            Some(user) => SensorError::ReadDirAs(dir.into(), user.name, error),
            None => SensorError::ReadDir(dir.into(), error),
        })?;
        let mut remaining = MAX_OUTPUT_BYTES;
        for path in paths.iter().take(self.series_limit + 1) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match read_file(path, remaining) {
                Ok((text, age)) => {
                    remaining =
                        remaining.checked_sub(text.len()).ok_or(LimitError::OutputTooLarge)?;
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
