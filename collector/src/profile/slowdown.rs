//! Estimates how much a job was delayed by a workstation's owner, by suspension, or by its
//! neighbours.
//!
//! Time spent frozen is measured, and waiting time is estimated. A wait for CPU counts only as far
//! as the job had idle CPUs of its own while others used as many. A wait for I/O counts in
//! proportion to others' share of the node's I/O.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::api::view::{JobView, Slowdown};
use anthill_protocol::job::attempt_profile::AttemptProfile;
use anthill_protocol::telemetry::metric::{self, Metric, OTHERS_PREFIX};
use anthill_protocol::telemetry::rounding::rounded;

use super::summary::Summary;

/// The rate of other processes' I/O below which the job is assumed not to be delayed. Every node
/// has a little such I/O.
const MIN_OTHERS_BYTES_PER_SECOND: f64 = 1e6;

pub(crate) fn estimate(
    job: &JobView,
    summary: &Summary,
    attempt_profiles: &[(Name, AttemptProfile)],
) -> Slowdown {
    let mut lost = Slowdown::default();
    let mut for_owner = 0.0;
    let elapsed = job.elapsed_seconds.unwrap_or(0.0);
    let cpus: BTreeMap<&Name, u32> =
        job.allocation.iter().map(|share| (&share.node, share.cpus)).collect();
    let [own_cpu, own_read, own_written, others_cpu, others_read, others_written] = {
        let shared = [metric::CPU_USED, metric::IO_READ, metric::IO_WRITTEN];
        let sums = |prefix| {
            move |metric: Metric| {
                let members = summary.members.get(&format!("{prefix}{}", metric.name));
                let sums = members.into_iter().flatten().map(|one| (&one.node, one.tally.sum));
                sums.collect::<BTreeMap<_, _>>()
            }
        };
        let [a, b, c] = shared.map(sums(""));
        let [d, e, f] = shared.map(sums(OTHERS_PREFIX));
        [a, b, c, d, e, f].map(|sums| move |node: &Name| sums.get(node).copied().unwrap_or(0.0))
    };
    for (node, AttemptProfile { breakdown, pauses, .. }) in attempt_profiles {
        let running = (elapsed - pauses.turns_seconds).max(0.0);
        let busy = own_cpu(node);
        let held = f64::from(cpus.get(node).copied().unwrap_or(0)) * running;
        // A job that is not confined could have had any CPU that others used.
        let unused = if job.requested.is_unconfined { f64::INFINITY } else { held - busy };
        let starved = breakdown.cpu_wait_seconds.min(unused).min(others_cpu(node)).max(0.0);
        let others = Some(others_read(node) + others_written(node))
            .filter(|&n| n >= MIN_OTHERS_BYTES_PER_SECOND * elapsed);
        let own = own_read(node) + own_written(node);
        let queued = others
            .map_or(0.0, |others| breakdown.io_wait_seconds * others / (others + own).max(1.0));
        let wanted = busy + starved + breakdown.io_wait_seconds;
        let waited = running.min(wanted) * (starved + queued) / wanted.max(f64::MIN_POSITIVE);
        let (to_owner, to_others) =
            pauses.owner_seconds.map_or((0.0, waited), |it| (it + waited, 0.0));
        for_owner = pauses.owner_seconds.unwrap_or(0.0).max(for_owner);
        lost.owner_seconds = lost.owner_seconds.max(rounded(to_owner));
        lost.neighbours_seconds =
            lost.neighbours_seconds.max(rounded(pauses.turns_seconds + to_others));
    }
    Slowdown { suspension_seconds: rounded((job.suspended_seconds - for_owner).max(0.0)), ..lost }
}
