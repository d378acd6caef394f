//! Wraps a sensor whose driver or firmware may be slow or hang. The sensor is read on its own
//! thread, with at most one read outstanding.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use anthill_protocol::telemetry::metric::MetricKind;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::{GpuUser, Sensor};

/// Rounds between checks for absent hardware, whose driver may be loaded later.
const ABSENT_RETRY_ROUNDS: u64 = 60;
/// How many rounds a read may be late before the gauges of the previous one are dropped.
const MAX_LATE_ROUNDS: u64 = 3;

type FinishedRead = (Box<dyn Sensor>, Sample, SeriesGroup);

pub(super) struct BackgroundSensor {
    /// `None` while a thread is reading the sensor.
    sensor: Option<Box<dyn Sensor>>,
    /// The outstanding read, with the round in which it began.
    pending: Option<(u64, Receiver<FinishedRead>)>,
    interval_rounds: u64,
    round: u64,
    next_round: u64,
    last: (Sample, Vec<GpuUser>),
    /// node_exporter's series from the last read.
    pub(super) exported: SeriesGroup,
    pub(super) limitation: Option<String>,
}

impl BackgroundSensor {
    pub(super) fn new(sensor: impl Sensor + 'static, interval_rounds: u64) -> Self {
        let sensor = Some(Box::new(sensor) as _);
        let last = Default::default();
        Self {
            sensor,
            pending: None,
            interval_rounds,
            round: 0,
            next_round: 0,
            last,
            exported: SeriesGroup::default(),
            limitation: None,
        }
    }

    pub(super) fn start_read(&mut self) {
        self.round += 1;
        let Some(mut sensor) = self.sensor.take_if(|_| self.round >= self.next_round) else {
            return;
        };
        let (answer, pending) = mpsc::sync_channel(1);
        let _ = thread::Builder::new().spawn(move || {
            let mut sample = Sample::default();
            sensor.read(&mut sample);
            let exported = sensor.exported();
            answer.send((sensor, sample, exported))
        });
        self.pending = Some((self.round, pending));
    }

    pub(super) fn collect(&mut self, sample: &mut Sample, deadline: Instant) -> Vec<GpuUser> {
        let mut is_on_time = false;
        if let Some((asked, pending)) = &self.pending {
            // Wait for a read only in the round in which it began.
            is_on_time = *asked == self.round;
            let until = if is_on_time { deadline } else { Instant::now() };
            match pending.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok((sensor, answer, exported)) => {
                    let pause = if answer.values.is_empty() && exported.keys.is_empty() {
                        ABSENT_RETRY_ROUNDS
                    } else {
                        self.interval_rounds
                    };
                    // Schedule each read for a Unix second that is a multiple of the interval,
                    // because PromQL takes the slow counters' values only from those seconds.
                    let asked_second = sample.second - (self.round - asked) as i64;
                    self.next_round = asked + pause - asked_second.rem_euclid(pause as i64) as u64;
                    self.exported = exported;
                    self.last = (answer, sensor.gpu_users());
                    let limitation = sensor.limitation();
                    if let Some(why) = &limitation
                        && limitation != self.limitation
                    {
                        tracing::warn!(why, "some metrics are unavailable");
                    }
                    self.limitation = limitation;
                    self.sensor = Some(sensor);
                    self.pending = None;
                }
                Err(_) if self.round >= asked + MAX_LATE_ROUNDS => {
                    self.last = Default::default();
                    self.exported = SeriesGroup::default();
                }
                Err(_) => is_on_time = false,
            }
        }
        // Include counters only if they were read on time. A counter that was read later than the
        // sample's time would give a false rate.
        let values = self
            .last
            .0
            .values
            .iter()
            .filter(|(key, _)| is_on_time || key.kind == MetricKind::Gauge);
        for (key, value) in values {
            sample.put(key.clone(), *value as u64);
        }
        self.last.1.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anthill_protocol::telemetry::metric;

    use super::*;

    /// A sensor that has values from its second reading on.
    struct LateDriver(bool);

    impl Sensor for LateDriver {
        fn read(&mut self, sample: &mut Sample) {
            let is_loaded = std::mem::replace(&mut self.0, true);
            sample.put_if_known(metric::POWER.of_node(), is_loaded.then_some(1));
        }
    }

    #[test]
    fn hardware_that_was_absent_is_looked_for_again_after_a_minute() {
        let mut sensor = BackgroundSensor::new(LateDriver(false), 1);
        let rounds_with_values = (0..ABSENT_RETRY_ROUNDS + 2).filter(|_| {
            let mut sample = Sample::default();
            sensor.start_read();
            sensor.collect(&mut sample, Instant::now() + Duration::from_secs(60));
            !sample.values.is_empty()
        });
        assert_eq!(
            Vec::from_iter(rounds_with_values),
            [ABSENT_RETRY_ROUNDS, ABSENT_RETRY_ROUNDS + 1]
        );
    }
}
