//! Has the leader plan over live node state, and commit what the scheduler proposes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::{AttemptId, Name};
use anthill_scheduler::{Event, Plan};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::Bridge;

/// Live state changes with every sample, so waiting jobs are looked at again this often.
const REPLAN_EVERY: Duration = Duration::from_secs(1);

/// How long to gather starts or ends for the next commit, among so many running jobs. A commit
/// costs more than a short job does, and the more are running, the less a pause leaves idle.
pub(crate) fn gathering(running_jobs: usize) -> Duration {
    Duration::from_millis(running_jobs.min(60) as u64)
}

impl Bridge {
    pub(crate) async fn place_jobs(self: &Arc<Self>) -> Infallible {
        let (mut changes, mut arrivals) =
            (self.decisions.changes(), self.history.live().arrivals());
        let mut leaders = self.decisions.leaders();
        loop {
            let mut took = Duration::ZERO;
            if let Some(leading_since) = self.decisions.leading_since() {
                let (bridge, since, led_for) =
                    (self.clone(), Instant::now(), leading_since.elapsed());
                let events = off_thread(move || bridge.propose(led_for)).await;
                took = since.elapsed();
                // A pass holds up the decisions that are being applied, so it gets half the time.
                let running =
                    if events.is_empty() { 0 } else { self.decisions.scheduler().running_jobs() };
                let rested = since + (2 * took).max(gathering(running));
                for event in events {
                    if let Err(error) = self.decisions.commit(event).await {
                        tracing::warn!(%error, "cannot place jobs");
                    }
                }
                if rested > Instant::now() + Duration::from_millis(2) {
                    tokio::time::sleep_until(rested).await;
                }
            }
            // After an outage, nodes arrive without a pause, and need the time more than we do.
            let arrival = async {
                sleep(10 * took).await;
                arrivals.changed().await
            };
            tokio::select! {
                _ = changes.changed() => {}
                _ = arrival => {}
                _ = leaders.changed() => {}
                () = sleep(self.pause()) => {}
            }
        }
    }

    /// Reservations begin on the wall clock's seconds.
    fn pause(&self) -> Duration {
        let past = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
        match self.decisions.scheduler().reservations().is_empty() {
            true => REPLAN_EVERY,
            false => REPLAN_EVERY + Duration::from_millis(1) - past,
        }
    }

    /// Whether a collector in reach runs another release. The first release would apply a start
    /// with a deadline, or maintenance that displaces, as a refusal, and its copy would diverge.
    pub(crate) fn is_being_upgraded(&self) -> bool {
        let reports = self.mesh().reports();
        reports.values().any(|report| report.version.as_deref() != Some(anthill_protocol::VERSION))
    }

    fn propose(&self, led_for: Duration) -> Vec<Event> {
        let words;
        let mut plan = {
            let scheduler = self.decisions.scheduler();
            if scheduler.is_due(Timestamp::now()) {
                return vec![Event::Tick];
            }
            let presences = |node: &Name| Some(self.fresh_sighting(node)?.digest.presences);
            words = scheduler.hear(Timestamp::now(), presences);
            match scheduler.following() {
                Some(_) => Plan::default(),
                None => scheduler.plan(&self.live_nodes(&scheduler), Timestamp::now()),
            }
        };
        if self.is_being_upgraded() {
            plan.drop_starts_with_deadlines();
        }
        let silent = self.silent_attempts(led_for);
        let events = [
            (!plan.is_empty()).then_some(Event::Plan(plan)),
            (!words.is_empty()).then_some(Event::Witnessed(words)),
            (!silent.is_empty()).then_some(Event::Silent(silent)),
        ];
        events.into_iter().flatten().collect()
    }

    /// Those that may be run again, on nodes that are past the timeout. Silence counts only while
    /// we have led, or an outage of the collectors would pass for one of every node.
    fn silent_attempts(&self, led_for: Duration) -> Vec<(Name, AttemptId)> {
        let timeout = Duration::from_secs(self.settings().policy.node_timeout_seconds);
        let scheduler = self.decisions.scheduler();
        let silent = scheduler.nodes().iter().filter(|(name, _)| {
            led_for > timeout
                && self.history.live().sighting(name).is_none_or(|seen| seen.age() > timeout)
        });
        let attempts = silent.flat_map(|(name, node)| {
            let jobs = node.holdings.keys().map(|id| &scheduler.jobs()[id]);
            jobs.filter(|job| job.leaves_silent_nodes())
                .map(|job| (name.clone(), job.record.attempt_id()))
        });
        attempts.collect()
    }
}
