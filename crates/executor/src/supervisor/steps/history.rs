//! A bounded list of ended steps, which prefers those that failed.

use anthill_protocol::job::steps::OmittedSteps;

/// The most ended steps that a node keeps. Showing a job's steps reads the lists of all its nodes,
/// so the nodes of a wide job share [`STEPS_PER_JOB`], though each keeps at least the minimum.
const MAX_STEPS: usize = 1000;
const MIN_STEPS: usize = 100;
const STEPS_PER_JOB: usize = 32_000;

pub(super) fn capacity(job_nodes: usize) -> usize {
    (STEPS_PER_JOB / job_nodes.max(1)).clamp(MIN_STEPS, MAX_STEPS)
}

pub(super) struct History<T> {
    capacity: usize,
    /// Each list is in the order in which the steps ended.
    completed: Vec<T>,
    failed: Vec<T>,
    pub(super) omitted: OmittedSteps,
}

impl<T> History<T> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, completed: Vec::new(), failed: Vec::new(), omitted: Default::default() }
    }

    /// Adds a step. If there is no room, a completed step is dropped, or a failed one if none is
    /// left. The step in the middle goes, so that the job's first and latest steps stay.
    pub(super) fn push(&mut self, step: T, has_failed: bool) {
        let own = if has_failed { &mut self.failed } else { &mut self.completed };
        own.push(step);
        if self.completed.len() + self.failed.len() > self.capacity {
            let drops_failed = self.completed.is_empty();
            let list = if drops_failed { &mut self.failed } else { &mut self.completed };
            list.remove(list.len() / 2);
            self.omitted.count += 1;
            self.omitted.failed += u64::from(drops_failed);
        }
    }

    /// Takes a step out again, and returns it with whether it had failed.
    pub(super) fn take(&mut self, is_wanted: impl Fn(&T) -> bool) -> Option<(T, bool)> {
        let from = |list: &mut Vec<T>| list.iter().rposition(&is_wanted).map(|at| list.remove(at));
        let completed = from(&mut self.completed).map(|step| (step, false));
        completed.or_else(|| from(&mut self.failed).map(|step| (step, true)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.completed.iter().chain(&self.failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(steps: u32, fails: impl Fn(u32) -> bool) -> (Vec<u32>, OmittedSteps) {
        let mut history = History::new(capacity(1));
        for step in 0..steps {
            history.push(step, fails(step));
        }
        (history.iter().copied().collect(), history.omitted)
    }

    #[test]
    fn of_over_1000_steps_the_failed_the_first_and_the_latest_are_kept() {
        assert_eq!([1000, 1001].map(|steps| after(steps, |_| false).1.count), [0, 1]);
        let (kept, omitted) = after(100_000, |step| step % 1000 == 777);
        assert_eq!((kept.len(), omitted), (1000, OmittedSteps { count: 99_000, failed: 0 }));
        assert_eq!(kept.iter().filter(|&&step| step % 1000 == 777).count(), 100);
        assert!([0, 400, 99_600, 99_999].iter().all(|step| kept.contains(step)));
    }

    #[test]
    fn failed_steps_are_dropped_and_counted_once_no_completed_step_is_left() {
        let (kept, omitted) = after(3000, |step| step % 2 == 0);
        assert!(kept.iter().all(|step| step % 2 == 0));
        assert_eq!(omitted, OmittedSteps { count: 2000, failed: 500 });
    }

    #[test]
    fn a_job_on_over_32_nodes_keeps_fewer_steps() {
        assert_eq!([32, 33, 320, 5000].map(capacity), [1000, 969, 100, 100]);
    }
}
