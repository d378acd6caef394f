use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_protocol::job::{JobSpec, JobState, Outcome, Program, Resources, Tier};
use anthill_protocol::node::{Hardware, Inventory};
use anthill_protocol::request::Closure;
use anthill_protocol::{AttemptId, JobId, Name, RandomId, Revision, User, codec};
use jiff::Timestamp;
use proptest::prelude::*;

use super::*;

const GIB: u64 = 1 << 30;

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

#[derive(Default)]
struct Story {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    log: Vec<Event>,
}

impl Story {
    /// Each node offers 4 CPUs and 8 GiB.
    fn with_nodes(names: &[&str]) -> Self {
        let mut story = Self::default();
        names.iter().for_each(|node| story.join(node, 1));
        story
    }

    fn apply(&mut self, event: Event) -> Reply {
        self.log.push(event.clone());
        let revision = Revision { epoch: 0, index: self.log.len() as u64 };
        let stamp = Stamp { revision, at: Timestamp::UNIX_EPOCH };
        self.scheduler.apply(stamp, event).0
    }

    fn join(&mut self, node: &str, disk: u64) {
        let inventory = Box::new(Inventory {
            disk: RandomId(disk),
            boot: node.into(),
            offered_cpus: 4,
            offered_memory_bytes: 8 * GIB,
            allows_root_jobs: true,
            containment: Tier::ProcessTree,
            hardware: Hardware::default(),
        });
        self.apply(Event::Joined { node: name(node), inventory, is_workstation: node == "desk" })
            .unwrap();
        self.live.insert(name(node), LiveNode::default());
    }

    fn try_submit(&mut self, request: u64, cpus: u32, gib: u64) -> Reply {
        let resources =
            Resources { cpus: Some(cpus), memory_bytes: Some(gib * GIB), ..Resources::default() };
        self.submit_as(1000, request, resources)
    }

    fn submit_as(&mut self, uid: u32, request: u64, resources: Resources) -> Reply {
        let program = Arc::new(Program { arguments: vec!["true".into()], ..Program::default() });
        let spec = JobSpec { name: "job".into(), resources, program };
        let user = User { name: "u1".into(), uid };
        self.apply(Event::Submit { request: RandomId(request), user, spec })
    }

    fn submit(&mut self, cpus: u32, gib: u64) -> JobId {
        self.try_submit(self.log.len() as u64, cpus, gib).unwrap().unwrap()
    }

    fn schedule(&mut self) -> Plan {
        let plan = self.scheduler.plan(&self.live);
        self.apply(Event::Start(plan.starts.clone())).unwrap();
        plan
    }

    fn end(&mut self, node: Name, job: JobId) {
        let outcome = Outcome::unmeasured(JobState::Completed, "", Timestamp::UNIX_EPOCH);
        self.apply(Event::Ended { node, attempt: AttemptId { job, number: 1 }, outcome }).unwrap();
    }

    fn state(&self, job: JobId) -> JobState {
        self.scheduler.jobs()[&job].record.state
    }

    fn running(&self) -> Vec<(Name, JobId)> {
        let nodes = self.scheduler.nodes().iter();
        nodes.flat_map(|(name, node)| node.jobs.iter().map(|&job| (name.clone(), job))).collect()
    }
}

#[test]
fn a_small_job_does_not_pass_an_earlier_large_one() {
    let mut story = Story::with_nodes(&["a"]);
    let [first, large, small] = [2, 4, 1].map(|cpus| story.submit(cpus, 1));
    let waiting = story.schedule().waiting;
    assert_eq!(waiting, [(large, WaitReason::Cpus), (small, WaitReason::Behind(large))].into());
    story.end(name("a"), first);
    assert_eq!(story.schedule().starts, [(large, name("a"))]);
}

#[test]
fn live_state_steers_placement() {
    let mut story = Story::with_nodes(&["busy", "full", "quiet", "absent"]);
    story.live.remove(&name("absent"));
    story.live.get_mut(&name("busy")).unwrap().foreign_cpu_cores = 3.0;
    story.live.get_mut(&name("full")).unwrap().memory_available_bytes = Some(GIB);
    let [one, two, three] = [(); 3].map(|()| story.submit(1, 6));
    let plan = story.schedule();
    assert_eq!(plan.starts, [(one, name("quiet")), (two, name("busy"))]);
    assert_eq!(plan.waiting, [(three, WaitReason::Memory)].into());
}

#[test]
fn a_job_that_can_never_fit_is_refused_with_what_would() {
    let mut story = Story::with_nodes(&["a"]);
    assert_eq!(
        story.try_submit(1, 5, 1).unwrap_err().to_string(),
        "the job needs 5 CPUs, but the largest node that it may use has 4"
    );
    assert!(story.try_submit(2, 1, 9).unwrap_err().to_string().ends_with("has 8 GiB"));
}

#[test]
fn a_repeated_submission_creates_one_job_even_after_it_is_archived() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.try_submit(77, 1, 1).unwrap().unwrap();
    story.schedule();
    story.end(name("a"), job);
    story.apply(Event::Archived(vec![job])).unwrap();
    assert_eq!(story.try_submit(77, 1, 1), Ok(Some(job)));
    assert!(story.scheduler.jobs().is_empty());
}

#[test]
fn only_the_node_that_held_an_attempt_can_end_it() {
    let mut story = Story::with_nodes(&["a", "b"]);
    let job = story.submit(1, 1);
    story.schedule();
    story.end(name("b"), job);
    assert_eq!(story.state(job), JobState::Running);
}

#[test]
fn a_node_that_lost_its_disk_is_not_sent_old_launches() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(1, 1);
    story.schedule();
    story.join("a", 1);
    assert_eq!(story.state(job), JobState::Running);
    story.join("a", 2);
    assert_eq!((story.state(job), story.running()), (JobState::NodeFail, vec![]));
}

#[test]
fn a_workstation_runs_only_jobs_that_name_it_and_none_of_roots() {
    let mut story = Story::with_nodes(&["a", "desk"]);
    story.live.remove(&name("a"));
    story.submit(1, 1);
    let named = Resources { on: vec![name("desk")], ..Resources::default() };
    assert!(story.submit_as(0, 98, named.clone()).is_err());
    let job = story.submit_as(1000, 99, named).unwrap().unwrap();
    assert_eq!(story.schedule().starts, [(job, name("desk"))]);
}

#[test]
fn only_a_job_that_asked_is_run_again_when_its_node_is_silent_or_down() {
    let mut story = Story::with_nodes(&["a"]);
    let once = story.submit(1, 1);
    let requeue = Resources { requeue: true, ..Resources::default() };
    let again = story.submit_as(1000, 99, requeue).unwrap().unwrap();
    story.schedule();
    let silent = Event::Silent([once, again].map(|job| AttemptId { job, number: 1 }).into());
    story.apply(silent.clone()).unwrap();
    assert_eq!([once, again].map(|job| story.state(job)), [JobState::Running, JobState::Pending]);

    story.schedule();
    story.apply(silent).unwrap();
    story.end(name("a"), again);
    assert_eq!(story.state(again), JobState::Running, "news of attempt 1 is not news of attempt 2");

    let down = Closure { is_down: true, reason: String::new() };
    story.apply(Event::Close(name("a"), Some(down))).unwrap();
    assert_eq!([once, again].map(|job| story.state(job)), [JobState::NodeFail, JobState::Pending]);
    assert_eq!(story.schedule().starts, []);
}

#[test]
fn after_a_recovery_nothing_starts_that_may_have_run() {
    let mut story = Story::with_nodes(&["a"]);
    let [runs, vanished, ended] = [(); 3].map(|()| story.submit(1, 1));
    story.schedule();
    let [began, waits] = [(); 2].map(|()| story.submit(1, 1));
    story.apply(Event::Recovered { highest_job: JobId(9), finished: vec![ended] }).unwrap();
    assert_eq!(story.schedule().starts, []);

    let held = [runs, began].map(|job| AttemptId { job, number: 1 }).into();
    story.apply(Event::Found { node: name("a"), held }).unwrap();
    assert_eq!(story.running(), [(name("a"), runs), (name("a"), began)]);
    assert_eq!(story.state(vanished), JobState::NodeFail);
    story.apply(Event::Release(vec![waits])).unwrap();
    assert_eq!(story.schedule().starts, [(waits, name("a"))]);
    assert_eq!(story.submit(1, 1), JobId(1_000_001));
    let lost = [JobId(7), JobId(5_000_001), waits].map(|id| story.scheduler.has_lost(id));
    assert_eq!(lost, [true, true, false]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn nothing_is_allocated_twice_everything_starts_and_replay_agrees(
        steps in prop::collection::vec((0..4_u8, 1..=4_u32, 1..=8_u64), 1..80)
    ) {
        let mut story = Story::with_nodes(&["a", "b"]);
        let mut stale_starts = Vec::new();
        for (action, cpus, gib) in steps {
            match action {
                0 => drop(story.submit(cpus, gib)),
                1 => {
                    let fresh = story.scheduler.plan(&story.live).starts;
                    story.apply(Event::Start(std::mem::replace(&mut stale_starts, fresh))).unwrap();
                }
                2 => drop(story.running().pop().map(|(node, job)| story.end(node, job))),
                _ => drop(story.apply(Event::Cancel { jobs: vec![JobId(gib)], by: "u1".into() })),
            }
            for node in story.scheduler.nodes().values() {
                let held = node.jobs.iter().map(|id| &story.scheduler.jobs()[id].record.resources);
                prop_assert!(held.clone().map(Resources::counted_cpus).sum::<u32>() <= 4);
                prop_assert!(held.filter_map(|job| job.memory_bytes).sum::<u64>() <= 8 * GIB);
            }
        }
        while !story.schedule().starts.is_empty() || !story.running().is_empty() {
            story.running().into_iter().for_each(|(node, job)| story.end(node, job));
        }
        for Job { record, .. } in story.scheduler.jobs().values() {
            prop_assert!(record.state.is_finished() && record.attempt <= 1);
        }

        let mut replay = Story::default();
        for event in &story.log {
            let _ = replay.apply(codec::decode(&codec::encode(event)).unwrap());
            replay.scheduler = codec::decode(&codec::encode(&replay.scheduler)).unwrap();
        }
        prop_assert_eq!(replay.scheduler, story.scheduler);
    }
}
