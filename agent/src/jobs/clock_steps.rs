//! Remembers each clock step, which is a jump of the node's wall clock, for the attempts that were
//! running at the time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_profiler::clock::StepDetector;
use anthill_protocol::AttemptId;
use anthill_protocol::encoding::disk;
use anthill_protocol::job::clock_step::{ClockStep, MAX_CLOCK_STEPS};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::connection::control::StepsByAttempt;
use crate::state_file;

/// The state that is saved to disk, so that a clock step is also noticed if it happens while the
/// agent restarts.
#[derive(Clone, Serialize, Deserialize)]
struct Saved {
    boot: String,
    detector: StepDetector,
    steps: StepsByAttempt,
}

impl Saved {
    /// Adds a clock step to the running attempts, and forgets the attempts that are over.
    fn add(
        &mut self,
        step: ClockStep,
        running: Vec<AttemptId>,
        is_held: impl Fn(&AttemptId) -> bool,
    ) {
        self.steps.retain(|attempt, _| is_held(attempt) || running.contains(attempt));
        for attempt in running {
            let steps = self.steps.entry(attempt).or_default();
            steps.push(step);
            steps.drain(..steps.len().saturating_sub(MAX_CLOCK_STEPS));
        }
    }
}

pub(super) struct ClockSteps {
    /// The lock is held while the file is written, so that an older state cannot replace a newer.
    path: Mutex<PathBuf>,
    saved: Mutex<Saved>,
}

impl ClockSteps {
    pub(super) fn open(agent_dir: &Path) -> Arc<Self> {
        let path = agent_dir.join("clock");
        let boot = crate::inventory::boot_id().unwrap_or_default();
        let saved: Option<Saved> =
            state_file::load_or_default(&path, "earlier steps of the clock are forgotten");
        let saved = saved.filter(|saved| saved.boot == boot);
        let is_new = saved.is_none();
        let new = Saved { boot, detector: StepDetector::starting_now(), steps: BTreeMap::new() };
        let steps = Arc::new(Self { path: path.into(), saved: saved.unwrap_or(new).into() });
        if is_new {
            steps.save();
        }
        steps
    }

    fn save(&self) {
        let path = self.path.lock();
        let saved = Some(self.saved.lock().clone());
        if let Err(error) = disk::save(&path, &saved) {
            tracing::warn!(%error, "cannot save the steps of the clock");
        }
    }

    /// Looks for a clock step, and returns whether there was one. This does not wait for the disk.
    pub(super) fn check(
        self: &Arc<Self>,
        running: impl FnOnce() -> Vec<AttemptId>,
        is_held: impl Fn(&AttemptId) -> bool,
    ) -> bool {
        let mut saved = self.saved.lock();
        let Some(step) = saved.detector.take_step() else { return false };
        tracing::info!(seconds = step.seconds, "the node's clock has been set");
        saved.add(step, running(), is_held);
        let steps = self.clone();
        std::thread::spawn(move || steps.save());
        true
    }

    pub(super) fn by_attempt(&self) -> StepsByAttempt {
        self.saved.lock().steps.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_keeps_its_last_16_steps_through_a_restart_until_it_is_forgotten() {
        let scratch = tempfile::tempdir().unwrap();
        let steps = ClockSteps::open(scratch.path());
        let attempt: AttemptId = "1.1".parse().unwrap();
        let step = |seconds| ClockStep { seconds, noticed_second: 0, noticed_boot_ms: 0 };
        for seconds in 1..=17 {
            steps.saved.lock().add(step(seconds), vec![attempt], |_| true);
            assert_eq!(steps.by_attempt()[&attempt][0].seconds, if seconds < 17 { 1 } else { 2 });
        }
        steps.save();
        let restarted = ClockSteps::open(scratch.path());
        for is_held in [true, false] {
            restarted.saved.lock().add(step(99), Vec::new(), |_| is_held);
            assert_eq!(restarted.by_attempt() == steps.by_attempt(), is_held);
        }
    }
}
