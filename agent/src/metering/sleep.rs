//! Notices when a job sleeps and wakes. Repeating a sleeping job's last values saves reading a dozen
//! files for it every second.
//!
//! A job's processes, threads and I/O change only if it uses CPU time, so that one counter shows
//! when the job wakes. A job that waits for a CPU or for storage is not asleep, because its pressure
//! and wait times keep changing.

use anthill_protocol::telemetry::metric::SeriesKey;

/// A job is asleep once this many readings in a row have found nothing changed.
const MIN_UNCHANGED_READINGS: u32 = 5;
/// After this many rounds in which a job used no CPU time, its supervisor may be dozing (checking
/// the job less often), and must be told when the job wakes. The supervisor has its own, longer
/// timer for that, since it also runs without the agent.
const MIN_IDLE_ROUNDS: u32 = 5;
/// The most rounds for which values are repeated. The kernel may reclaim a sleeping job's memory.
const MAX_REPEATS: u32 = 14;

#[derive(Default)]
pub(super) struct Sleep {
    /// The job's values at the last reading.
    pub(super) values: Vec<(SeriesKey, i64)>,
    unchanged_readings: u32,
    repeats: u32,
    /// For how many rounds in a row the job has used no CPU time, even if it was not asleep.
    idle_rounds: u32,
}

impl Sleep {
    pub(super) fn is_asleep(&self) -> bool {
        self.unchanged_readings >= MIN_UNCHANGED_READINGS
    }

    /// Whether a job that is still asleep may skip this round's reading.
    pub(super) fn skips_reading(&mut self) -> bool {
        self.repeats += 1;
        self.repeats <= MAX_REPEATS
    }

    /// Notes whether the job used CPU time in this round. Returns whether to wake its supervisor.
    pub(super) fn note_cpu_use(&mut self, has_run: bool) -> bool {
        let was_idle = self.idle_rounds >= MIN_IDLE_ROUNDS;
        self.idle_rounds = if has_run { 0 } else { self.idle_rounds.saturating_add(1) };
        has_run && was_idle
    }

    pub(super) fn note_reading(&mut self, values: &[(SeriesKey, i64)]) {
        self.repeats = 0;
        if self.values == values && !values.is_empty() {
            self.unchanged_readings = self.unchanged_readings.saturating_add(1);
        } else {
            self.unchanged_readings = 0;
            self.values = values.to_vec();
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::telemetry::metric::MEMORY_USED;

    use super::*;

    #[test]
    fn a_job_is_read_every_15_s_after_five_unchanged_readings_until_one_differs() {
        let mut sleep = Sleep::default();
        let read_rounds = (0..38).filter(|&round| {
            let is_read = !(sleep.is_asleep() && sleep.skips_reading());
            if is_read {
                sleep.note_reading(&[(MEMORY_USED.of_node(), i64::from(round > 30))]);
            }
            is_read
        });
        assert_eq!(Vec::from_iter(read_rounds), [0, 1, 2, 3, 4, 5, 20, 35, 36, 37]);
    }

    #[test]
    fn a_supervisor_is_woken_once_when_its_job_runs_after_five_idle_rounds() {
        let mut sleep = Sleep::default();
        let wakes = (0..14).filter(|round| sleep.note_cpu_use([4, 10, 11].contains(round)));
        assert_eq!(Vec::from_iter(wakes), [10]);
    }
}
