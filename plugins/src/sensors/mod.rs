//! The sensors that admins add. Each reading has a thread of its own and nothing waits for it:
//! every sample has the latest that has come.

mod nagios;
pub mod prometheus;
mod sensor;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anthill_protocol::metric::{self, SeriesKey};
use anthill_protocol::sample::Sample;

use self::sensor::Reading;
pub(crate) use self::sensor::Sensor;
use crate::local::{Config, Local};
use crate::program::past_deadline;

/// Of all of a node's sensors together, so that its own series always have room in a sample.
const MAX_SERIES: usize = 10_000;
const MAX_KEYS_BYTES: usize = 2 << 20;
/// The plugins folders are looked at in every other round.
const LOOK_EVERY: Duration = Duration::from_millis(1500);
/// Rounds do not come at exact intervals.
const SLACK: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Slot {
    /// What it was last started with, and when.
    started: Option<(Sensor, Instant)>,
    /// One that is stuck in the kernel stays here, so that no more pile up behind it.
    thread: Option<JoinHandle<(Reading, Duration)>>,
    latest: Option<(Reading, Duration)>,
}

fn failure(why: String) -> Reading {
    Reading { problem: Some(why), ..Reading::default() }
}

impl Slot {
    fn collect(&mut self) {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            self.latest = thread.join().ok();
        } else if let (Some(_), Some((sensor, at))) = (&self.thread, &self.started)
            && at.elapsed() > sensor.deadline + SLACK
        {
            self.latest = Some((failure(past_deadline(sensor.deadline)), sensor.deadline));
        }
    }

    fn start_if_due(&mut self, name: &str, sensor: &Sensor) {
        let is_recent = |(last, at): &(Sensor, Instant)| {
            last == sensor && at.elapsed() + SLACK < sensor.interval
        };
        if self.thread.is_none() && !self.started.as_ref().is_some_and(is_recent) {
            let (name, sensor, since) = (name.to_owned(), sensor.clone(), Instant::now());
            self.started = Some((sensor.clone(), since));
            let read = move || (sensor.read(&name).unwrap_or_else(failure), since.elapsed());
            self.thread = thread::Builder::new().spawn(read).ok();
        }
    }
}

fn key_bytes(SeriesKey { metric, labels, .. }: &SeriesKey) -> usize {
    metric.len() + labels.iter().map(|(name, value)| 8 + name.len() + value.len()).sum::<usize>()
}

pub struct Sensors {
    local: Arc<Local>,
    config: Option<(Arc<Config>, Instant)>,
    slots: BTreeMap<String, Slot>,
    problems: Vec<String>,
}

impl Sensors {
    pub fn new(local: Arc<Local>) -> Self {
        Self { local, config: None, slots: BTreeMap::new(), problems: Vec::new() }
    }

    /// Whether each has been read once, or has failed.
    pub fn have_all_answered(&self) -> bool {
        self.slots.values().all(|slot| slot.latest.is_some())
    }

    /// Starts the readings that are due, adds the latest to `sample`, and returns what is wrong.
    pub fn read(&mut self, sample: &mut Sample) -> Vec<String> {
        self.config.take_if(|(_, looked_at)| looked_at.elapsed() >= LOOK_EVERY);
        let (config, _) = self.config.get_or_insert_with(|| (self.local.config(), Instant::now()));
        let mut before = std::mem::take(&mut self.slots);
        let (mut problems, mut room) = (Vec::new(), (MAX_SERIES, MAX_KEYS_BYTES));
        for (name, sensor) in config.sensors.iter().map(|(name, sensor)| (&name.0, sensor)) {
            let slot =
                self.slots.entry(name.clone()).or_insert(before.remove(name).unwrap_or_default());
            slot.collect();
            slot.start_if_due(name, sensor);
        }
        // Two exporters often give the same series about themselves. The first counts.
        let mut seen = HashSet::new();
        for (name, slot) in &self.slots {
            let Some((Reading { series, problem }, took)) = &slot.latest else { continue };
            let bytes = series.iter().map(|(key, _)| key_bytes(key)).sum();
            let mut problem = problem.as_deref();
            match room.0.checked_sub(series.len()).zip(room.1.checked_sub(bytes)) {
                Some(left) => {
                    room = left;
                    for (key, value) in series.iter().filter(|(key, _)| seen.insert(key)) {
                        sample.put_float(key.clone(), *value);
                    }
                }
                None => problem = Some("the sensors together pass 10,000 series or 2 MiB of names"),
            }
            sample.put(metric::SENSOR_UP.labelled("sensor", name), problem.is_none().into());
            sample.put(metric::SENSOR_DURATION.labelled("sensor", name), took.as_millis() as u64);
            problems.extend(problem.map(|why| format!("the sensor {name}: {why}")));
        }
        let news = problems.iter().filter(|problem| !self.problems.contains(problem));
        news.for_each(|problem| tracing::warn!(problem, "a sensor has failed"));
        self.problems = problems;
        [&config.problems[..], &self.problems].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each sensor is up, and how many series they add, given each one's count of series
    /// and the length of their labels' values.
    fn admitted(readings: &[(usize, usize)]) -> (Vec<i64>, usize) {
        let mut sensors = Sensors::new(Arc::default());
        let mut config = Config::default();
        // Nothing is due again while the test runs.
        let later = Instant::now() + Duration::from_secs(3600);
        for (number, &(count, label_bytes)) in readings.iter().enumerate() {
            let name = format!("s{number}");
            let sensor: Sensor = toml::from_str("command = '/bin/true'").unwrap();
            let key = SeriesKey::external(name.clone(), Vec::new());
            let series =
                (0..count).map(|n| (key.clone().with("n", format!("{n:0label_bytes$}")), 1.0));
            let reading = Reading { series: series.collect(), problem: None };
            let started = Some((sensor.clone(), later));
            let slot = Slot { started, thread: None, latest: Some((reading, Duration::ZERO)) };
            sensors.slots.insert(name.clone(), slot);
            config.sensors.insert(crate::local::Label(name), sensor);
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
    fn a_sensor_that_passes_the_nodes_limits_is_refused_whole_and_the_next_still_fits() {
        assert_eq!(admitted(&[(5000, 4), (5000, 4)]), (vec![1, 1], 10_000));
        assert_eq!(admitted(&[(5000, 4), (5001, 4), (1, 4)]), (vec![1, 0, 1], 5001));
        // With 11 bytes besides its label's value, each key has 512.
        assert_eq!(admitted(&[(4095, 501), (1, 501)]), (vec![1, 1], 4096));
        assert_eq!(admitted(&[(4095, 501), (1, 502)]), (vec![1, 0], 4095));
    }
}
