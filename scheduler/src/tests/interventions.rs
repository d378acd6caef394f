//! What reactions may do, and undo.

use anthill_protocol::alert::{Intervention, Measure, Subject};
use anthill_protocol::request::{Closure, Refusal};
use anthill_protocol::settings::Cap;

use super::*;

const CAP: Cap = Cap { nodes: 2, jobs: 2, period_seconds: HOUR };

impl Story {
    fn react(&mut self, plugin: &str, node: &str, measure: Measure) -> Reply {
        let jobs = self.scheduler.nodes[&name(node)].holdings.keys().copied().collect();
        let (request, subject) =
            (RandomId::generate(), Subject { node: Some(name(node)), ..Subject::default() });
        self.apply(Event::Intervene(
            Intervention { request, plugin: plugin.into(), subject, measure, jobs }.into(),
            CAP,
        ))
    }

    fn drain(&mut self, plugin: &str, node: &str) -> Reply {
        self.react(plugin, node, Measure::Drain("why".into()))
    }

    fn closure(&self, node: &str) -> Option<&str> {
        self.scheduler.nodes[&name(node)].closure.as_ref().map(|closure| &*closure.reason)
    }
}

#[test]
fn a_node_stays_drained_until_the_last_alert_lets_go_and_for_good_once_an_admin_drains_it() {
    let mut story = Story::with_nodes(&["a"]);
    story.drain("hot", "a").and(story.drain("full", "a")).unwrap();
    story.react("full", "a", Measure::Resume).unwrap();
    assert_eq!(story.closure("a"), Some("hot: why"));
    story.react("hot", "a", Measure::Resume).unwrap();
    assert_eq!(story.closure("a"), None);

    story.drain("hot", "a").unwrap();
    story
        .apply(Event::Close(name("a"), Some(Closure { is_down: false, reason: "repair".into() })))
        .unwrap();
    assert!(story.react("hot", "a", Measure::Resume).is_err());
    assert_eq!(story.closure("a"), Some("repair"));
}

#[test]
fn the_cap_counts_nodes_and_jobs_apart_within_its_period() {
    let mut story = Story::with_nodes(&["a", "b", "c"]);
    story.drain("hot", "b").and(story.drain("hot", "c")).unwrap();
    assert!(matches!(story.drain("hot", "a"), Err(Refusal::Forbidden(_))));
    let jobs = [(); 3].map(|()| story.submit(cpus(1)));
    story.schedule();
    assert!(matches!(story.react("hot", "a", Measure::Cancel), Err(Refusal::Forbidden(_))));
    assert_eq!(jobs.map(|id| story.scheduler.jobs[&id].is_stopping()), [true, true, false]);
    story.second += HOUR;
    story.drain("hot", "a").unwrap();
}

#[test]
fn a_suspended_job_waits_for_its_alert_or_an_admin() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(cpus(1));
    story.schedule();
    for by_admin in [false, true] {
        story.react("hot", "a", Measure::Suspend).unwrap();
        story.schedule();
        assert!(story.state(job) == JobState::Suspended && story.scheduler.is_held_firmly(job));
        match by_admin {
            true => story.act(Action::Release, job),
            false => drop(story.react("hot", "a", Measure::Resume)),
        }
        story.schedule();
        assert_eq!(story.state(job), JobState::Running);
    }
}
