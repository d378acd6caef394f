//! Runs the sensors that admins add. Each reading runs on its own thread and nothing waits for it:
//! every sample gets the latest finished reading.

mod check_text;
mod nagios;
mod reading;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::telemetry::sample::Sample;

use crate::delivery::limits::LimitError;
use crate::local_config::sensor::{MAX_SERIES, SensorConfig};
use crate::local_config::{LocalPlugins, PluginConfig};
use check_text::{CheckText, PublishedText};
use reading::{SensorError, SensorOutput};

/// The limit on the names and labels of all of a node's custom series together.
const MAX_KEYS_BYTES: usize = 2 << 20;
/// How often the plugin directories are checked, which comes to every other sample.
const RELOAD_INTERVAL: Duration = Duration::from_millis(1500);
/// Tolerance for samples not being taken at exact intervals. A reading may start this much before
/// it is due, and is reported as timed out only this long after its deadline.
const SLACK: Duration = Duration::from_millis(500);

#[derive(Default)]
struct SensorState {
    /// The configuration that the last reading was started with, and when.
    started: Option<(SensorConfig, Instant)>,
    /// The thread of the reading in progress. A thread that is stuck in the kernel stays here, so
    /// that no more threads pile up behind it.
    thread: Option<JoinHandle<(SensorOutput, Duration)>>,
    latest: Option<(SensorOutput, Duration)>,
    check_text: PublishedText,
}

fn failure(why: SensorError) -> SensorOutput {
    SensorOutput { problem: Some(why.to_string()), ..SensorOutput::default() }
}

impl SensorState {
    fn collect(&mut self) {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            self.latest = thread.join().ok();
        } else if let (Some(_), Some((sensor, at))) = (&self.thread, &self.started)
            && at.elapsed() > sensor.deadline + SLACK
        {
            self.latest =
                Some((failure(LimitError::Timeout(sensor.deadline).into()), sensor.deadline));
        }
    }

    fn start_if_due(&mut self, name: &str, sensor: &SensorConfig) {
        let is_recent = |(last, at): &(SensorConfig, Instant)| {
            last == sensor && at.elapsed() + SLACK < sensor.interval
        };
        if self.thread.is_none() && !self.started.as_ref().is_some_and(is_recent) {
            let name = name.to_owned();
            let sensor = sensor.clone();
            let since = Instant::now();
            self.started = Some((sensor.clone(), since));
            let read = move || (sensor.read(&name).unwrap_or_else(failure), since.elapsed());
            self.thread = thread::Builder::new().spawn(read).ok();
        }
    }
}

fn key_bytes(SeriesKey { metric, labels, .. }: &SeriesKey) -> usize {
    metric.len() + labels.iter().map(|(name, value)| 8 + name.len() + value.len()).sum::<usize>()
}

pub struct CustomSensors {
    local: Arc<LocalPlugins>,
    config: Option<(Arc<PluginConfig>, Instant)>,
    states: BTreeMap<String, SensorState>,
    problems: Vec<String>,
}

impl CustomSensors {
    pub fn new(local: Arc<LocalPlugins>) -> Self {
        Self { local, config: None, states: BTreeMap::new(), problems: Vec::new() }
    }

    /// Whether every sensor has been read once, or has failed.
    pub fn have_all_answered(&self) -> bool {
        self.states.values().all(|state| state.latest.is_some())
    }

    /// Starts the readings that are due, adds the latest values to `sample`, and returns any
    /// problems.
    pub fn read(&mut self, sample: &mut Sample) -> Vec<String> {
        self.config.take_if(|(_, looked_at)| looked_at.elapsed() >= RELOAD_INTERVAL);
        let (config, _) = self.config.get_or_insert_with(|| (self.local.config(), Instant::now()));
        let mut before = std::mem::take(&mut self.states);
        let mut problems = Vec::new();
        let mut remaining = (MAX_SERIES, MAX_KEYS_BYTES);
        for (name, sensor) in config.sensors.iter().map(|(name, sensor)| (&name.0, sensor)) {
            let state =
                self.states.entry(name.clone()).or_insert(before.remove(name).unwrap_or_default());
            state.collect();
            state.start_if_due(name, sensor);
        }
        // Two exporters often report the same series about themselves. The first one wins.
        let mut seen = HashSet::new();
        for (name, state) in &mut self.states {
            let Some((SensorOutput { series, problem, check_text }, took)) = &state.latest else {
                continue;
            };
            let bytes = series.iter().map(|(key, _)| key_bytes(key)).sum();
            let mut problem = problem.as_deref();
            match remaining.0.checked_sub(series.len()).zip(remaining.1.checked_sub(bytes)) {
                Some(left) => {
                    remaining = left;
                    for (key, value) in series.iter().filter(|(key, _)| seen.insert(key)) {
                        sample.put_float(key.clone(), *value);
                    }
                }
                None => {
                    problem = Some("the sensors together exceed 10,000 series or 2 MiB of names")
                }
            }
            if let Some(CheckText { status, text }) =
                state.check_text.update(check_text.as_ref(), Instant::now())
            {
                let key = metric::CHECK_TEXT.labelled("check", name).with_label("text", text);
                sample.put(key, *status as u64);
            }
            sample.put(metric::SENSOR_UP.labelled("sensor", name), problem.is_none().into());
            sample.put(metric::SENSOR_DURATION.labelled("sensor", name), took.as_millis() as u64);
            problems.extend(problem.map(|why| format!("the sensor {name}: {why}")));
        }
        let new_problems = problems.iter().filter(|problem| !self.problems.contains(problem));
        for problem in new_problems {
            tracing::warn!(problem, "a sensor has failed");
        }
        self.problems = problems;
        [&config.problems[..], &self.problems].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether each sensor is up, and how many series they add, given each one's number of
    /// series and the length of its label values.
    fn admitted(readings: &[(usize, usize)]) -> (Vec<i64>, usize) {
        let mut sensors = CustomSensors::new(Arc::default());
        let mut config = PluginConfig::default();
        // Nothing is due again while the test runs.
        let later = Instant::now() + Duration::from_secs(3600);
        for (number, &(count, label_bytes)) in readings.iter().enumerate() {
            let name = format!("s{number}");
            let sensor: SensorConfig = toml::from_str("command = '/bin/true'").unwrap();
            let key = SeriesKey::external(name.clone(), Vec::new());
            let series = (0..count)
                .map(|n| (key.clone().with_label("n", format!("{n:0label_bytes$}")), 1.0));
            let reading = SensorOutput { series: series.collect(), ..SensorOutput::default() };
            let started = Some((sensor.clone(), later));
            let state = SensorState {
                started,
                latest: Some((reading, Duration::ZERO)),
                ..SensorState::default()
            };
            sensors.states.insert(name.clone(), state);
            config.sensors.insert(crate::local_config::PluginName(name), sensor);
        }
        sensors.config = Some((config.into(), later));
        let mut sample = Sample::default();
        let problems = sensors.read(&mut sample);
        let up = sample.values.iter().filter(|(key, _)| key.metric == metric::SENSOR_UP.name);
        let up: Vec<i64> = up.map(|(_, value)| *value).collect();
        assert_eq!(problems.is_empty(), !up.contains(&0));
        (up, sample.values.iter().filter(|(key, _)| key.label("n").is_some()).count())
    }

    #[test]
    fn a_sensor_over_the_nodes_limits_is_rejected_whole_and_the_next_still_fits() {
        assert_eq!(admitted(&[(5000, 4), (5000, 4)]), (vec![1, 1], 10_000));
        assert_eq!(admitted(&[(5000, 4), (5001, 4), (1, 4)]), (vec![1, 0, 1], 5001));
        // Each key has 11 bytes besides its label's value, which makes 512.
        assert_eq!(admitted(&[(4095, 501), (1, 501)]), (vec![1, 1], 4096));
        assert_eq!(admitted(&[(4095, 501), (1, 502)]), (vec![1, 0], 4095));
    }
}
