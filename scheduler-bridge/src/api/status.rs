//! Builds the cluster's status from the collectors' reports and the nodes' heartbeats.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::api::status::{CollectorStatus, NodeStatus, Status};
use anthill_protocol::api::view::MachineState;
use anthill_protocol::config::settings::Settings;
use anthill_transport::mesh::CollectorReport;
use anthill_transport::mesh::live::NodeHeartbeat;

use super::Api;
use super::nodes::node_state;

/// The largest replication lag that counts as healthy. Repair runs every two seconds, so a larger
/// lag means that repair is not keeping up.
const MAX_HEALTHY_LAG_SECONDS: f64 = 30.0;

/// Returns the pairs of reporting collectors in which at least one has no link to the other.
fn links_down(reports: &BTreeMap<Name, CollectorReport>) -> Vec<[Name; 2]> {
    let pairs = reports.iter().flat_map(|a| reports.iter().map(move |b| (a, b)));
    let down = pairs.filter(|((a, of_a), (b, of_b))| {
        a < b && !(of_a.links.contains(*b) && of_b.links.contains(*a))
    });
    down.map(|((a, _), (b, _))| [a.clone(), b.clone()]).collect()
}

/// Whether the other collectors would still all reach each other without `lost`, directly or
/// through one relay.
fn stays_connected_without(lost: &Name, reports: &BTreeMap<Name, CollectorReport>) -> bool {
    let rest = || reports.iter().filter(|(name, _)| *name != lost);
    rest().all(|(a, of_a)| {
        let through =
            |b: &Name| rest().any(|(c, of_c)| of_a.links.contains(c) && of_c.links.contains(b));
        rest().all(|(b, _)| a == b || of_a.links.contains(b) || through(b))
    })
}

fn risks(collectors: &[CollectorStatus], reports: &BTreeMap<Name, CollectorReport>) -> Vec<String> {
    let mut risks = Vec::new();
    let works = |one: &&CollectorStatus| reports.contains_key(&one.name) && one.problem.is_none();
    let voters = collectors.iter().filter(|one| one.voter);
    let all = voters.clone().count();
    let up = voters.filter(works).count();
    if collectors.len() < 3 {
        risks.push(format!(
            "it takes 3 collectors to survive losing one, and the cluster has {}",
            collectors.len()
        ));
    } else if all < 3 {
        risks.push(
            "the queue has only one voting collector until two more collectors have caught up"
                .into(),
        );
    } else if up <= all / 2 + 1 {
        risks.push(format!(
            "the queue needs {} of its {all} voting collectors, and {up} can serve",
            all / 2 + 1
        ));
    }
    for one in collectors.iter().filter(|one| reports.contains_key(&one.name)) {
        if one.problem.is_none()
            && one.replication_lag_seconds.is_none_or(|lag| lag > MAX_HEALTHY_LAG_SECONDS)
        {
            risks.push(format!("{} is still copying history", one.name));
        }
        if !stays_connected_without(&one.name, reports) {
            risks.push(format!("some collectors reach each other only through {}", one.name));
        }
    }
    let lost: Vec<&CollectorStatus> = collectors.iter().filter(|one| !works(one)).collect();
    if risks.is_empty() && lost.len() >= 2 {
        risks.push(format!(
            "{} collectors are unavailable, so some samples may have only one reachable copy",
            lost.len()
        ));
    }
    if !risks.is_empty() {
        let unreachable = lost.iter().filter(|one| one.state == MachineState::Unreachable);
        risks.extend(unreachable.map(|one| format!("{} is unreachable", one.name)));
    }
    risks
}

impl Api {
    pub(crate) fn status(&self) -> Status {
        let settings = self.mesh.settings();
        let reports = self.mesh.reports();
        let leader = self.consensus.leader();
        let collectors = self.collectors(&settings, &reports);
        let risks = match self.consensus.quorum_error() {
            Some(refusal) => vec![refusal.to_string()],
            None => risks(&collectors, &reports),
        };
        let slurm_problem =
            self.consensus.scheduler().slurm_mirror().and_then(|it| it.problem.clone());
        Status {
            cluster: self.endpoint.identity().cluster.clone(),
            answered_by: self.mesh.own_name().clone(),
            quorum: leader.is_some(),
            leader,
            survives_failure: risks.is_empty(),
            risks,
            scheduler: self.mesh.settings().policy.scheduler,
            slurm_problem,
            links_down: links_down(&reports),
            collectors,
            nodes: settings.nodes.keys().map(|name| self.node_status(name)).collect(),
        }
    }

    fn collectors(
        &self,
        settings: &Settings,
        reports: &BTreeMap<Name, CollectorReport>,
    ) -> Vec<CollectorStatus> {
        let applied = |name: &Name| Some(reports.get(name)?.vote?.applied.map_or(0, |at| at.index));
        let furthest = reports.keys().filter_map(applied).max();
        let voters = self.consensus.voters();
        let placement = settings.placement_hash();
        let collectors = settings.collectors.iter().map(|(name, collector)| {
            let report = reports.get(name);
            let lag_ms =
                report.and_then(|report| report.lag_ms).filter(|(under, _)| *under == placement);
            let is_up = report.is_some() || self.mesh.is_alive(name);
            CollectorStatus {
                name: name.clone(),
                state: if is_up { MachineState::Up } else { MachineState::Unreachable },
                version: report.and_then(|report| report.version.clone()),
                address: collector.address.clone(),
                url: self.urls.collector(collector),
                pid: None,
                voter: voters.contains(name),
                leaving: collector.leaving.is_some(),
                runs_reactions: report.is_some_and(|report| report.runs_reactions),
                problem: report.and_then(|report| report.problem.clone()),
                replication_lag_seconds: lag_ms.map(|(_, ms)| (ms / 100) as f64 / 10.0),
                decisions_behind: furthest
                    .zip(applied(name))
                    .map(|(all, own)| all.saturating_sub(own)),
                disk_bytes: report.and_then(|report| report.disk_bytes),
                disk_budget_bytes: report.and_then(|report| report.disk_budget_bytes),
                warning: report.and_then(|report| report.warning.clone()),
                clock_skew_seconds: report.map(|report| report.skew_ms / 1000),
            }
        });
        collectors.collect()
    }

    fn node_status(&self, name: &Name) -> NodeStatus {
        let last = self.mesh.live().heartbeat(name);
        let fresh = last.as_ref().filter(|heartbeat| heartbeat.is_fresh());
        let scheduler = self.consensus.scheduler();
        let node = scheduler.nodes().get(name);
        NodeStatus {
            name: name.clone(),
            state: node.map_or(MachineState::Unreachable, |node| node_state(node, fresh.is_some())),
            version: node.and_then(|node| node.inventory.version.clone()),
            collector: fresh.map(|heartbeat| heartbeat.via.clone()),
            pid: None,
            spool_bytes: fresh.map(|heartbeat| heartbeat.digest.spool_bytes),
            spool_samples: fresh.map(|heartbeat| heartbeat.digest.spool_samples),
            clock_skew_seconds: fresh.map(NodeHeartbeat::clock_skew_seconds),
            problem_count: fresh.map_or(0, |heartbeat| heartbeat.digest.problems.len() as u32),
            lost_samples: last.map(|heartbeat| heartbeat.digest.lost_samples),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::tests::LoneLeader;

    #[tokio::test]
    async fn a_replication_lag_of_over_30_s_is_a_risk() {
        let lone = LoneLeader::start().await;
        let placement = lone.bridge.api.mesh.settings().placement_hash();
        let is_reported = |ms| {
            lone.bridge.api.mesh.update_report(|report| report.lag_ms = Some((placement, ms)));
            lone.bridge.api.status().risks.contains(&"c1 is still copying history".into())
        };
        assert_eq!([30_000, 30_100].map(is_reported), [false, true]);
    }
}
