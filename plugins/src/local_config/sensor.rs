//! The configuration of one custom sensor.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::toml_file;

/// The limit for all of a node's custom sensors together, so that its built-in series always fit in
/// a sample.
pub(crate) const MAX_SERIES: usize = 10_000;
const DEFAULT_INTERVAL: Duration = Duration::from_secs(15);
const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);
const DEFAULT_SERIES_LIMIT: usize = 5000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RawSensorConfig {
    #[serde(deserialize_with = "toml_file::words")]
    command: Vec<String>,
    #[serde(deserialize_with = "toml_file::words")]
    nagios: Vec<String>,
    folder: Option<PathBuf>,
    #[serde(deserialize_with = "toml_file::url")]
    url: String,
    #[serde(deserialize_with = "toml_file::duration")]
    interval: Option<Duration>,
    #[serde(deserialize_with = "toml_file::duration")]
    deadline: Option<Duration>,
    user: Option<String>,
    #[serde(deserialize_with = "toml_file::count")]
    series_limit: Option<usize>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum SensorSource {
    Command(Vec<String>),
    Nagios(Vec<String>),
    TextfileDir(PathBuf),
    Url(String),
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "RawSensorConfig")]
pub(crate) struct SensorConfig {
    pub(crate) source: SensorSource,
    pub(crate) interval: Duration,
    pub(crate) deadline: Duration,
    pub(crate) user: Option<String>,
    pub(crate) series_limit: usize,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SensorConfigError {
    #[error("a sensor must have exactly one of the keys command, nagios, folder and url")]
    NotOneSource,
    #[error("its `folder` must be an absolute path")]
    RelativeDir,
    #[error("its series_limit must be from 1 to {MAX_SERIES}")]
    SeriesLimit,
}

impl TryFrom<RawSensorConfig> for SensorConfig {
    type Error = SensorConfigError;

    fn try_from(raw: RawSensorConfig) -> Result<Self, SensorConfigError> {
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
            folder.map(SensorSource::TextfileDir),
            (!url.is_empty()).then_some(SensorSource::Url(url)),
        ];
        let [source] = <[SensorSource; 1]>::try_from(Vec::from_iter(sources.into_iter().flatten()))
            .map_err(|_| SensorConfigError::NotOneSource)?;
        match (source, series_limit.unwrap_or(DEFAULT_SERIES_LIMIT)) {
            (SensorSource::TextfileDir(dir), _) if dir.is_relative() => {
                Err(SensorConfigError::RelativeDir)
            }
            (source, series_limit @ 1..=MAX_SERIES) => {
                let interval = interval.unwrap_or(DEFAULT_INTERVAL);
                let deadline = deadline.unwrap_or(DEFAULT_DEADLINE);
                Ok(Self { source, interval, deadline, user, series_limit })
            }
            _ => Err(SensorConfigError::SeriesLimit),
        }
    }
}
