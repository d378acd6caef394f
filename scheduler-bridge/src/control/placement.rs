//! The leader's scheduling loop: plans over live node state and commits the result. It also gives
//! up on the attempts of nodes that have been silent for longer than `node-timeout`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_protocol::{AttemptId, Name};
use anthill_scheduler::{Event, Plan};
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::agents::dispatch::batching_delay;
use crate::agents::liveness::Liveness;

/// The interval between passes when nothing else triggers one, since live state changes with every
/// sample.
const REPLAN_INTERVAL: Duration = Duration::from_secs(1);

/// Decides which jobs start, while this collector is the leader.
pub(crate) struct Planner {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) liveness: Arc<Liveness>,
}

impl Planner {
    pub(crate) async fn place_jobs(self: &Arc<Self>) -> Infallible {
        let mut changes = self.consensus.changes();
        let mut arrivals = self.mesh.live().arrivals();
        let mut leaders = self.consensus.leaders();
        loop {
            let mut took = Duration::ZERO;
            if let Some(leading_since) = self.consensus.leading_since() {
                let planner = self.clone();
                let since = Instant::now();
                let led_for = leading_since.elapsed();
                let events = run_blocking(move || planner.plan_events(led_for)).await;
                took = since.elapsed();
                // No log entry can be applied during a pass, so the planner rests for at least as
                // long as the pass took.
                let running =
                    if events.is_empty() { 0 } else { self.consensus.scheduler().running_jobs() };
                let resume_at = since + (2 * took).max(batching_delay(running));
                for event in events {
                    log_event(&event, took);
                    if let Err(error) = self.consensus.commit(event).await {
                        tracing::warn!(%error, "cannot place jobs");
                    }
                }
                if resume_at > Instant::now() + Duration::from_millis(2) {
                    tokio::time::sleep_until(resume_at).await;
                }
            }
            // After an outage, nodes reconnect continuously. Wait before replanning, to leave them
            // the CPU time.
            let arrival = async {
                sleep(10 * took).await;
                arrivals.changed().await
            };
            tokio::select! {
                _ = changes.changed() => {}
                _ = arrival => {}
                _ = leaders.changed() => {}
                () = sleep(self.time_to_next_pass()) => {}
            }
        }
    }

    /// Returns the time until the next pass. With reservations, passes are aligned to whole
    /// wall-clock seconds, which is when reservations begin.
    fn time_to_next_pass(&self) -> Duration {
        let past = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
        if self.consensus.scheduler().reservations().is_empty() {
            REPLAN_INTERVAL
        } else {
            REPLAN_INTERVAL + Duration::from_millis(1) - past
        }
    }

    fn plan_events(&self, led_for: Duration) -> Vec<Event> {
        let presence_reports;
        let mut plan = {
            let scheduler = self.consensus.scheduler();
            if scheduler.is_tick_due(Timestamp::now()) {
                return vec![Event::Tick];
            }
            let presences =
                |node: &Name| Some(self.liveness.fresh_heartbeat(node)?.digest.presences);
            presence_reports = scheduler.presence_reports(Timestamp::now(), presences);
            match scheduler.slurm_mirror() {
                Some(_) => Plan::default(),
                None => scheduler.plan(&self.liveness.live_nodes(&scheduler), Timestamp::now()),
            }
        };
        if is_being_upgraded(&self.mesh) {
            plan.drop_starts_with_deadlines();
        }
        let silent = self.silent_attempts(led_for);
        let events = [
            (!plan.is_empty()).then_some(Event::Plan(plan)),
            (!presence_reports.is_empty()).then_some(Event::Presence(presence_reports)),
            (!silent.is_empty()).then_some(Event::Silent(silent)),
        ];
        events.into_iter().flatten().collect()
    }

    /// Returns the attempts to give up on, because their nodes have been silent past the timeout.
    fn silent_attempts(&self, led_for: Duration) -> Vec<(Name, AttemptId)> {
        let timeout = self.liveness.node_timeout();
        let scheduler = self.consensus.scheduler();
        let silent = scheduler.nodes().iter().filter(|(name, _)| {
            self.liveness.silence(name, led_for).is_some_and(|silence| silence > timeout)
        });
        let attempts = silent.flat_map(|(name, node)| {
            let jobs = node.holdings.keys().map(|id| &scheduler.jobs()[id]);
            jobs.filter(|job| job.abandons_silent_nodes())
                .map(|job| (name.clone(), job.record.attempt_id()))
        });
        attempts.collect()
    }
}

/// Whether a reachable collector runs a different release. The first release would reject a start
/// that has a deadline, or maintenance that displaces jobs and reservations, so its copy of the
/// state would diverge.
pub(crate) fn is_being_upgraded(mesh: &Mesh) -> bool {
    let reports = mesh.reports();
    reports.values().any(|report| report.version.as_deref() != Some(anthill_protocol::VERSION))
}

fn log_event(event: &Event, took: Duration) {
    match event {
        Event::Plan(plan) => {
            tracing::debug!(
                starts = plan.starts.len(),
                resumes = plan.resumes.len(),
                ?took,
                "made a plan"
            );
            for start in &plan.starts {
                let _span = tracing::debug_span!("job", id = %start.job).entered();
                tracing::debug!(tasks = ?start.tasks, start.cpus_per_task, "placing the job");
            }
            for (attempt, successor) in &plan.preemptions {
                let _span = tracing::debug_span!("job", id = %attempt.job).entered();
                tracing::debug!(%successor, "preempting the job");
            }
        }
        Event::Silent(attempts) => {
            for (node, attempt) in attempts {
                let _span = tracing::debug_span!("job", id = %attempt.job).entered();
                tracing::debug!(%node, "giving up on a silent node");
            }
        }
        _ => {}
    }
}
