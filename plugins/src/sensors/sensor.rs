//! One sensor that an admin has added: its settings, and one reading of it.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::metric::{self, SeriesKey};
use nix::unistd::{setfsgid, setfsuid};
use serde::Deserialize;

use super::{MAX_SERIES, nagios, prometheus};
use crate::program::{self, MAX_OUTPUT_BYTES, too_much};
use crate::reactions::Fact;
use crate::{http, local};

const INTERVAL: Duration = Duration::from_secs(15);
const DEADLINE: Duration = Duration::from_secs(10);
const NAGIOS_UNKNOWN: i32 = 3;
const SERIES_LIMIT: usize = 5000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Written {
    #[serde(deserialize_with = "local::words")]
    command: Vec<String>,
    #[serde(deserialize_with = "local::words")]
    nagios: Vec<String>,
    folder: Option<PathBuf>,
    #[serde(deserialize_with = "local::url")]
    url: String,
    #[serde(deserialize_with = "local::duration")]
    interval: Option<Duration>,
    #[serde(deserialize_with = "local::duration")]
    deadline: Option<Duration>,
    user: Option<String>,
    #[serde(deserialize_with = "local::count")]
    series_limit: Option<usize>,
}

#[derive(Clone, PartialEq)]
enum Source {
    Command(Vec<String>),
    Nagios(Vec<String>),
    Folder(PathBuf),
    Url(String),
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
pub(crate) struct Sensor {
    source: Source,
    pub(super) interval: Duration,
    pub(super) deadline: Duration,
    user: Option<String>,
    series_limit: usize,
}

impl TryFrom<Written> for Sensor {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { command, nagios, folder, url, interval, deadline, user, series_limit } =
            written;
        let sources = [
            (!command.is_empty()).then_some(Source::Command(command)),
            (!nagios.is_empty()).then_some(Source::Nagios(nagios)),
            folder.map(Source::Folder),
            (!url.is_empty()).then_some(Source::Url(url)),
        ];
        let [source] = <[Source; 1]>::try_from(Vec::from_iter(sources.into_iter().flatten()))
            .map_err(|_| "a sensor has exactly one of command, nagios, folder and url")?;
        match (source, series_limit.unwrap_or(SERIES_LIMIT)) {
            (Source::Folder(dir), _) if dir.is_relative() => {
                Err("its folder must begin with /".into())
            }
            (source, series_limit @ 1..=MAX_SERIES) => {
                let (interval, deadline) =
                    (interval.unwrap_or(INTERVAL), deadline.unwrap_or(DEADLINE));
                Ok(Self { source, interval, deadline, user, series_limit })
            }
            _ => Err(format!("its series_limit must be from 1 to {MAX_SERIES}")),
        }
    }
}

#[derive(Default)]
pub(super) struct Reading {
    pub(super) series: Vec<(SeriesKey, f64)>,
    /// With series too, if only some lines were lost.
    pub(super) problem: Option<String>,
}

impl Reading {
    /// Stops once there are more series than `limit`.
    fn take_text(&mut self, place: &str, text: &[u8], limit: usize) {
        for line in prometheus::lines(&String::from_utf8_lossy(text)) {
            let line = line.and_then(|(key, value)| match &key.metric {
                name if metric::built_in(name).is_some()
                    || Fact::is_named(name)
                    || !metric::is_of_nodes(name)
                    || name.starts_with("anthill_") =>
                {
                    Err(format!("the name {name:.70} is kept for Anthill's own metrics"))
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

/// The metric of the first series that has come before.
fn first_repeat(series: &[(SeriesKey, f64)]) -> Option<&str> {
    let mut seen = HashSet::new();
    series.iter().find(|(key, _)| !seen.insert(key)).map(|(key, _)| &*key.metric)
}

/// Up to `room` bytes, and one more. A pipe or a device is not waited for.
fn read_file(path: &Path, room: usize) -> std::io::Result<(Vec<u8>, Duration)> {
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
    let (found, mut bytes) = (file.metadata()?, Vec::new());
    if !found.is_file() {
        return Err(std::io::Error::other("it is not a plain file"));
    }
    file.take(room as u64 + 1).read_to_end(&mut bytes)?;
    Ok((bytes, found.modified()?.elapsed().unwrap_or_default()))
}

impl Sensor {
    /// Blocks, and may give up this thread's right to read files, so it needs a thread of its own.
    pub(super) fn read(&self, name: &str) -> Result<Reading, String> {
        let run = |words| program::run(words, self.user.as_deref(), self.deadline, &[]);
        let (mut reading, limit) = (Reading::default(), self.series_limit);
        match &self.source {
            Source::Command(words) => match run(words)? {
                ran if ran.status.success() => reading.take_text("", &ran.output, limit),
                ran => return Err(ran.complaint()),
            },
            Source::Nagios(words) => {
                let ran = run(words)?;
                let status = ran
                    .status
                    .code()
                    .filter(|code| *code <= NAGIOS_UNKNOWN)
                    .ok_or_else(|| ran.complaint())?;
                let output = String::from_utf8_lossy(&ran.output);
                reading.series = nagios::series(name, status, &output);
                reading.problem = (status == NAGIOS_UNKNOWN).then(|| match output.lines().next() {
                    Some(line) if !line.starts_with("Usage") => {
                        format!("it could not tell: {line:.120}")
                    }
                    _ => ran.complaint(),
                });
            }
            Source::Folder(dir) => self.read_folder(dir, &mut reading)?,
            Source::Url(url) => reading.take_text("", &http::get(url, self.deadline)?, limit),
        }
        if reading.series.len() > limit {
            return Err(format!("it gave more series than its series_limit of {limit}"));
        }
        // A Nagios check's labels need not be unique, so a repeat there is no fault of the sensor.
        if let Some(name) = first_repeat(&reading.series)
            && !matches!(self.source, Source::Nagios(_))
        {
            let why = format!("{name:.70} is given twice with the same labels; the first counts");
            reading.problem.get_or_insert(why);
        }
        reading.series.retain(|(_, value)| value.is_finite());
        Ok(reading)
    }

    fn read_folder(&self, dir: &Path, reading: &mut Reading) -> Result<(), String> {
        // Or whoever writes there could link to a file that only root may read.
        let account = program::account(self.user.as_deref())?;
        account.iter().for_each(|user| _ = (setfsgid(user.gid), setfsuid(user.uid)));
        let paths = local::visible_files(dir, "prom").map_err(|error| {
            let who = account.map_or(String::new(), |user| format!(" as {}", user.name));
            format!("cannot read {}{who}: {error}", dir.display())
        })?;
        let mut room = MAX_OUTPUT_BYTES;
        for path in paths.iter().take(self.series_limit + 1) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match read_file(path, room) {
                Ok((text, age)) => {
                    room = room.checked_sub(text.len()).ok_or_else(too_much)?;
                    reading.take_text(&format!("{name}, "), &text, self.series_limit);
                    let key = SeriesKey::external("sensor_file_age_seconds", Vec::new());
                    reading.series.push((key.with("file", name), age.as_secs() as f64));
                }
                Err(error) => _ = reading.problem.get_or_insert(format!("{name}: {error}")),
            }
        }
        Ok(())
    }
}
