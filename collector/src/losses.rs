//! How much later a job ends because of others: a workstation's owner, a suspension, or neighbours.
//!
//! Time spent frozen is measured. Waiting is an estimate: it counts only as far as the job had CPUs
//! of its own to spare and others were using as many, or by others' part of the node's I/O.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::dossier::Dossier;
use anthill_protocol::metric::{self, Metric, OTHERS};
use anthill_protocol::view::{JobView, Lost};

use crate::query::rounded;
use crate::summary::Summary;

/// Others move some bytes on any node, and less than this a second delays nobody.
const LEAST_OTHERS_BYTES: f64 = 1e6;

pub(crate) fn of(job: &JobView, summary: &Summary, dossiers: &[(Name, Dossier)]) -> Lost {
    let (mut lost, mut for_owner, elapsed) =
        (Lost::default(), 0.0, job.elapsed_seconds.unwrap_or(0.0));
    let cpus: BTreeMap<&Name, u32> =
        job.allocation.iter().map(|share| (&share.node, share.cpus)).collect();
    let [own_cpu, own_read, own_written, others_cpu, others_read, others_written] = {
        let (shared, sums) = ([metric::CPU_USED, metric::IO_READ, metric::IO_WRITTEN], |prefix| {
            move |metric: Metric| {
                let members = summary.members.get(&format!("{prefix}{}", metric.name));
                let sums = members.into_iter().flatten().map(|one| (&one.node, one.tally.sum));
                sums.collect::<BTreeMap<_, _>>()
            }
        });
        let ([a, b, c], [d, e, f]) = (shared.map(sums("")), shared.map(sums(OTHERS)));
        [a, b, c, d, e, f].map(|sums| move |node: &Name| sums.get(node).copied().unwrap_or(0.0))
    };
    for (node, Dossier { effort, pauses, .. }) in dossiers {
        let (running, busy) = ((elapsed - pauses.turns_seconds).max(0.0), own_cpu(node));
        let unused = f64::from(cpus.get(node).copied().unwrap_or(0)) * running - busy;
        let starved = effort.cpu_wait_seconds.min(unused).min(others_cpu(node)).max(0.0);
        let others = Some(others_read(node) + others_written(node))
            .filter(|&n| n >= LEAST_OTHERS_BYTES * elapsed);
        let own = own_read(node) + own_written(node);
        let queued =
            others.map_or(0.0, |others| effort.io_wait_seconds * others / (others + own).max(1.0));
        let wanted = busy + starved + effort.io_wait_seconds;
        let waited = running.min(wanted) * (starved + queued) / wanted.max(f64::MIN_POSITIVE);
        let (to_owner, to_others) =
            pauses.owner_seconds.map_or((0.0, waited), |it| (it + waited, 0.0));
        for_owner = pauses.owner_seconds.unwrap_or(0.0).max(for_owner);
        lost.owner_seconds = lost.owner_seconds.max(rounded(to_owner));
        lost.neighbours_seconds =
            lost.neighbours_seconds.max(rounded(pauses.turns_seconds + to_others));
    }
    Lost { suspension_seconds: rounded((job.suspended_seconds - for_owner).max(0.0)), ..lost }
}
