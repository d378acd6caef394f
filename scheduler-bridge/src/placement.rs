//! Feeds the scheduler live node state, and commits the starts that it proposes.
//!
//! Every collector plans, to know why jobs wait. Only the leader commits.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::{AttemptId, Name};
use anthill_scheduler::{Event, LiveNode, Scheduler};

use crate::Bridge;

/// Live state changes with every sample, so waiting jobs are looked at again this often.
const REPLAN_EVERY: Duration = Duration::from_secs(1);

/// The sum over the nodes that share one machine, as a local cluster's do.
#[derive(Default)]
struct Machine {
    offered_memory_bytes: u64,
    job_cpu_cores: f64,
}

impl Bridge {
    pub(crate) async fn place_jobs(&self) -> Infallible {
        let (mut changes, mut arrivals) =
            (self.decisions.changes(), self.history.live().arrivals());
        let mut leaders = self.decisions.leaders();
        loop {
            let plan = {
                let scheduler = self.decisions.scheduler();
                scheduler.plan(&self.live_nodes(&scheduler))
            };
            *self.waiting.write() = plan.waiting;
            let leading_since = self.decisions.leading_since();
            let silent = leading_since.map(|since| self.silent_attempts(since.elapsed()));
            let events = [
                (!plan.starts.is_empty()).then_some(Event::Start(plan.starts)),
                silent.filter(|silent| !silent.is_empty()).map(Event::Silent),
            ];
            for event in events.into_iter().flatten().filter(|_| leading_since.is_some()) {
                if let Err(error) = self.decisions.commit(event).await {
                    tracing::warn!(%error, "cannot place jobs");
                }
            }
            tokio::select! {
                            _ = changes.changed() => {}
                            _ = arrivals.changed() => {}
            _ = leaders.changed() => {}
                            () = tokio::time::sleep(REPLAN_EVERY) => {}
                        }
        }
    }

    /// Those that asked to be run again, on nodes that are past the timeout. Silence counts only
    /// while we have led, or an outage of the collectors would pass for one of every node.
    fn silent_attempts(&self, led_for: Duration) -> Vec<AttemptId> {
        let timeout = Duration::from_secs(self.settings().policy.node_timeout_seconds);
        let scheduler = self.decisions.scheduler();
        let silent = scheduler.nodes().iter().filter(|(name, _)| {
            led_for > timeout
                && self.history.live().sighting(name).is_none_or(|seen| seen.age() > timeout)
        });
        let jobs = silent.flat_map(|(_, node)| &node.jobs).map(|id| &scheduler.jobs()[id].record);
        jobs.filter(|job| job.resources.requeue).map(|job| job.attempt_id()).collect()
    }

    /// The nodes that are reporting now.
    pub(crate) fn live_nodes(&self, scheduler: &Scheduler) -> BTreeMap<Name, LiveNode> {
        let mut machines = HashMap::<&str, Machine>::new();
        let mut reporting = Vec::new();
        for (name, node) in scheduler.nodes() {
            let machine = machines.entry(&node.inventory.boot).or_default();
            let offered = node.inventory.offered_memory_bytes;
            machine.offered_memory_bytes = machine.offered_memory_bytes.saturating_add(offered);
            if let Some(seen) = self.history.live().sighting(name).filter(|seen| seen.is_fresh()) {
                machine.job_cpu_cores += f64::from(seen.digest.job_cpu_cores);
                reporting.push((name, &node.inventory, seen.digest));
            }
        }
        let live = reporting.into_iter().map(|(name, inventory, digest)| {
            let machine = &machines[inventory.boot.as_str()];
            let used = f64::from(digest.cpu_used_cores.unwrap_or(0.0));
            // Whoever offered more than the machine has did not mean its real memory to count.
            let is_real = machine.offered_memory_bytes <= inventory.hardware.memory_bytes;
            let live = LiveNode {
                foreign_cpu_cores: (used - machine.job_cpu_cores).max(0.0),
                memory_available_bytes: digest.memory_available_bytes.filter(|_| is_real),
            };
            (name.clone(), live)
        });
        live.collect()
    }
}
