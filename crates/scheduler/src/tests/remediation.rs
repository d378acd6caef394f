//! Tests of what reactions may do to nodes and jobs, and what they may undo.

use anthill_protocol::alert::{QueueAction, Remediation, Subject};
use anthill_protocol::config::settings::ReactionCap;
use anthill_protocol::rpc::request::{ApiError, DrainState};

use super::*;

const CAP: ReactionCap = ReactionCap { nodes: 2, jobs: 2, period_seconds: HOUR };

impl TestCluster {
    fn react(&mut self, plugin: &str, node: &str, action: QueueAction) -> EventResult {
        let jobs = self.scheduler.nodes[&name(node)].holdings.keys().copied().collect();
        let request = RandomId::generate();
        let subject = Subject { node: Some(name(node)), ..Subject::default() };
        self.apply(Event::Intervene(
            Remediation { request, plugin: plugin.into(), subject, action, jobs }.into(),
            CAP,
        ))
    }

    fn drain(&mut self, plugin: &str, node: &str) -> EventResult {
        self.react(plugin, node, QueueAction::Drain("why".into()))
    }

    fn drain_reason(&self, node: &str) -> Option<&str> {
        self.scheduler.nodes[&name(node)]
            .drain_state
            .as_ref()
            .map(|drain_state| &*drain_state.reason)
    }
}

#[test]
fn a_drain_lasts_until_the_last_alert_releases_it_and_alerts_cannot_undo_an_admins() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.drain("hot", "a").and(cluster.drain("full", "a")).unwrap();
    cluster.react("full", "a", QueueAction::Resume).unwrap();
    assert_eq!(cluster.drain_reason("a"), Some("hot: why"));
    cluster.react("hot", "a", QueueAction::Resume).unwrap();
    assert_eq!(cluster.drain_reason("a"), None);

    cluster.drain("hot", "a").unwrap();
    cluster
        .apply(Event::SetDrainState(
            name("a"),
            Some(DrainState { is_down: false, reason: "repair".into() }),
        ))
        .unwrap();
    assert!(cluster.react("hot", "a", QueueAction::Resume).is_err());
    assert_eq!(cluster.drain_reason("a"), Some("repair"));
}

#[test]
fn the_cap_counts_nodes_and_jobs_separately_within_its_period() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    cluster.drain("hot", "b").and(cluster.drain("hot", "c")).unwrap();
    assert!(matches!(cluster.drain("hot", "a"), Err(ApiError::Forbidden(_))));
    let jobs = [(); 3].map(|()| cluster.submit(cpus(1)));
    cluster.schedule();
    assert!(matches!(cluster.react("hot", "a", QueueAction::Cancel), Err(ApiError::Forbidden(_))));
    assert_eq!(jobs.map(|id| cluster.scheduler.jobs[&id].is_stopping()), [true, true, false]);
    cluster.second += HOUR;
    cluster.drain("hot", "a").unwrap();
}

#[test]
fn a_suspended_job_waits_for_its_alert_or_an_admin() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    cluster.schedule();
    for by_admin in [false, true] {
        cluster.react("hot", "a", QueueAction::Suspend).unwrap();
        cluster.schedule();
        assert!(
            cluster.state(job) == JobState::Suspended && cluster.scheduler.is_held_by_admin(job)
        );
        match by_admin {
            true => cluster.act(JobAction::Release, job),
            false => drop(cluster.react("hot", "a", QueueAction::Resume)),
        }
        cluster.schedule();
        assert_eq!(cluster.state(job), JobState::Running);
    }
}
