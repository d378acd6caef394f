//! A sensor that asks a driver or firmware, which may be slow or hang. It is read on a thread of its
//! own, with one question outstanding.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use anthill_protocol::metric::Kind;
use anthill_protocol::sample::Sample;

use super::{GpuUser, Sensor};

/// Between looks for hardware that is not there, since its driver may be loaded later.
const ABSENT_ROUNDS: u64 = 60;
/// For so many rounds past its turn, the gauges of its last answer still count.
const LATE_ROUNDS: u64 = 3;

type Answer = (Box<dyn Sensor>, Sample);

pub(super) struct Apart {
    /// None while it is being read.
    sensor: Option<Box<dyn Sensor>>,
    /// With the round in which it was asked.
    question: Option<(u64, Receiver<Answer>)>,
    every_rounds: u64,
    round: u64,
    next_round: u64,
    last: (Sample, Vec<GpuUser>),
    pub(super) limitation: Option<String>,
}

impl Apart {
    pub(super) fn new(sensor: impl Sensor + 'static, every_rounds: u64) -> Self {
        let (sensor, last) = (Some(Box::new(sensor) as _), Default::default());
        Self {
            sensor,
            question: None,
            every_rounds,
            round: 0,
            next_round: 0,
            last,
            limitation: None,
        }
    }

    pub(super) fn ask(&mut self) {
        self.round += 1;
        let Some(mut sensor) = self.sensor.take_if(|_| self.round >= self.next_round) else {
            return;
        };
        let (answer, question) = mpsc::sync_channel(1);
        let _ = thread::Builder::new().spawn(move || {
            let mut sample = Sample::default();
            sensor.read(&mut sample);
            answer.send((sensor, sample))
        });
        self.question = Some((self.round, question));
    }

    pub(super) fn collect(&mut self, sample: &mut Sample, deadline: Instant) -> Vec<GpuUser> {
        let mut is_on_time = false;
        if let Some((asked, question)) = &self.question {
            // Only once is a sample held up for an answer.
            is_on_time = *asked == self.round;
            let until = if is_on_time { deadline } else { Instant::now() };
            match question.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok((sensor, answer)) => {
                    let pause =
                        if answer.values.is_empty() { ABSENT_ROUNDS } else { self.every_rounds };
                    (self.next_round, self.last) = (asked + pause, (answer, sensor.gpu_users()));
                    let limitation = sensor.limitation();
                    if let Some(why) = &limitation
                        && limitation != self.limitation
                    {
                        tracing::warn!(why, "some metrics are unavailable");
                    }
                    self.limitation = limitation;
                    (self.sensor, self.question) = (Some(sensor), None);
                }
                Err(_) if self.round >= asked + LATE_ROUNDS => self.last = Default::default(),
                Err(_) => is_on_time = false,
            }
        }
        // A total that was read at another time than the sample's would make a false rate.
        let values =
            self.last.0.values.iter().filter(|(key, _)| is_on_time || key.kind == Kind::Gauge);
        values.for_each(|(key, value)| sample.put(key.clone(), *value as u64));
        self.last.1.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anthill_protocol::metric;

    use super::*;

    /// Has values from its second reading on.
    struct LateDriver(bool);

    impl Sensor for LateDriver {
        fn read(&mut self, sample: &mut Sample) {
            let is_loaded = std::mem::replace(&mut self.0, true);
            sample.put_if_known(metric::POWER.of_node(), is_loaded.then_some(1));
        }
    }

    #[test]
    fn hardware_that_was_absent_is_looked_for_again_after_a_minute() {
        let mut sensor = Apart::new(LateDriver(false), 1);
        let rounds_with_values = (0..ABSENT_ROUNDS + 2).filter(|_| {
            let mut sample = Sample::default();
            sensor.ask();
            sensor.collect(&mut sample, Instant::now() + Duration::from_secs(60));
            !sample.values.is_empty()
        });
        assert_eq!(Vec::from_iter(rounds_with_values), [ABSENT_ROUNDS, ABSENT_ROUNDS + 1]);
    }
}
