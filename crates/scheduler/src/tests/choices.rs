//! Jobs with several partitions or a range of nodes.

use anthill_protocol::config::rules::Limits;
use anthill_protocol::job::choices::NodeRange;

use super::*;

pub(super) fn on_range(fewest: u32, most: u32, resources: Resources) -> Resources {
    let node_range = Some(NodeRange { most, ..NodeRange::exactly(fewest) });
    Resources { nodes: Some(fewest), node_range, ..resources }
}

fn in_any(partitions: &str, resources: Resources) -> Resources {
    Resources { partition: partitions.into(), ..resources }
}

fn made_of(nodes: &[&str]) -> Partition {
    Partition { nodes: nodes.iter().map(|node| name(node)).collect(), ..Partition::default() }
}

impl TestCluster {
    fn set_partition(&mut self, name: &str, partition: Partition) {
        self.change_rules(RuleChange::Partition(name.into(), Some(partition)));
    }

    fn occupy(&mut self, node: &str) -> JobId {
        let job = self.submit(Resources { on: [name(node)].into(), ..cpus(4) });
        assert_eq!(self.schedule(), [job]);
        job
    }

    fn terms(&self, job: JobId) -> (String, Option<u64>) {
        let requested = self.record(job).resources;
        (requested.partition.clone(), requested.time_seconds)
    }
}

#[test]
fn a_job_starts_in_whichever_partition_has_room_with_that_partitions_defaults() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster
        .set_partition("long", Partition { max_time_seconds: Some(9 * HOUR), ..made_of(&["a"]) });
    cluster.set_partition("short", Partition { max_time_seconds: Some(HOUR), ..made_of(&["b"]) });
    let blockers = ["a", "b"].map(|node| cluster.occupy(node));
    let job = cluster.submit(in_any("long, short,long", cpus(4)));
    assert_eq!(cluster.terms(job), ("long,short".into(), None));
    assert_eq!(cluster.reason(job), "waiting for free CPUs");
    assert!(cluster.apply(Event::Rule(RuleChange::Partition("short".into(), None))).is_err());
    cluster.end(blockers[1]);
    assert_eq!(cluster.schedule(), [job]);
    assert_eq!(cluster.terms(job), ("short".into(), Some(HOUR)));

    cluster.end(blockers[0]);
    cluster.act(JobAction::Requeue, job);
    cluster.end_as(job, JobState::Cancelled);
    assert_eq!(cluster.schedule(), [job]);
    assert_eq!(cluster.terms(job), ("long".into(), Some(9 * HOUR)));

    let too_long = cluster.submit(in_any("short,long", timed(1, 2)));
    assert_eq!(cluster.terms(too_long).0, "long");
    cluster.refuses_job("u1", in_any("short,long", timed(1, 10)), "none of the job's partitions");
    cluster.refuses_job("u1", in_any("long,nowhere", cpus(1)), "there is no partition nowhere");
}

#[test]
fn a_job_may_name_16_partitions() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let names: Vec<String> = (0..17).map(|number| format!("p{number}")).collect();
    for name in &names {
        cluster.set_partition(name, Partition::default());
    }
    let job = cluster.submit(in_any(&names[1..].join(","), cpus(1)));
    assert_eq!(cluster.schedule(), [job]);
    cluster.refuses_job("u1", in_any(&names.join(","), cpus(1)), "16 partitions");
}

#[test]
fn a_claim_in_a_higher_tier_does_not_keep_its_own_job_out_of_a_lower_one() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    cluster.set_partition("high", Partition { tier: 1, ..made_of(&["a", "b"]) });
    cluster.set_partition("low", made_of(&["a", "c"]));
    cluster.set_licenses(1);
    let blocker = cluster.occupy("b");
    let wide = || in_any("low,high", qos::licensed(1, tasks(8, Some(2))));
    let first = cluster.submit(wide());
    assert_eq!(cluster.schedule(), [first]);
    assert_eq!(cluster.terms(first).0, "low");
    cluster.end(first);
    cluster.end(blocker);
    let second = cluster.submit(wide());
    assert_eq!(cluster.schedule(), [second]);
    assert_eq!(cluster.terms(second).0, "high");
}

#[test]
fn a_job_preempts_nobody_if_another_of_its_partitions_of_that_tier_has_room() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.add_urgent_partition(Preemption::Requeue);
    cluster.set_partition("left", Partition { tier: 1, ..made_of(&["a"]) });
    cluster.set_partition("right", Partition { tier: 1, ..made_of(&["b"]) });
    let running = cluster.occupy("a");
    let job = cluster.submit(in_any("left,right", cpus(4)));
    assert_eq!(cluster.schedule(), [job]);
    assert!(!cluster.scheduler.jobs()[&running].is_stopping());
}

#[test]
fn a_job_takes_as_many_nodes_of_its_range_as_are_free_and_allowed() {
    let layout_of = |resources: Resources, max_cpus: Option<u32>| {
        let mut cluster = TestCluster::with_nodes(&["a", "b", "c", "d", "e"]);
        let limits = Limits { max_cpus, ..Limits::default() };
        cluster.change_rules(RuleChange::User("u2".into(), Some(limits)));
        cluster.occupy("e");
        let job = cluster.try_submit("u2", spec(resources)).unwrap();
        cluster.schedule();
        let record = cluster.record(job);
        let tasks: u32 = record.shares.iter().map(|share| share.tasks).sum();
        assert_eq!(record.resources.counted_tasks(), tasks);
        cluster.layout(job)
    };
    let with = |change: fn(&mut NodeRange), mut resources: Resources| {
        change(resources.node_range.as_mut().unwrap());
        resources
    };
    assert_eq!(layout_of(on_range(2, 9, cpus(1)), None), "a:1 b:1 c:1 d:1");
    assert_eq!(layout_of(on_range(1, 3, cpus(1)), None), "a:1 b:1 c:1");
    assert_eq!(layout_of(on_range(1, 9, cpus(2)), Some(5)), "a:1 b:1");
    assert_eq!(layout_of(on_range(1, 9, tasks(3, None)), None), "a:1 b:1 c:1");
    let fewest = with(|range| range.prefers_fewest = true, on_range(1, 4, tasks(9, None)));
    assert_eq!(layout_of(fewest, None), "a:3 b:3 c:3");
    let scaled = with(|range| range.tasks_per_node = Some(2), on_range(2, 3, tasks(4, None)));
    assert_eq!(layout_of(scaled, None), "a:2 b:2 c:2");
}

#[test]
fn a_job_that_does_not_fit_on_its_fewest_nodes_starts_on_more_and_chooses_anew_after_a_requeue() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let halves =
        ["a", "b"].map(|node| cluster.submit(Resources { on: [name(node)].into(), ..timed(2, 1) }));
    cluster.schedule();
    let long = |resources| Resources { time_seconds: Some(HOUR), ..resources };
    let exact = cluster.submit(long(tasks(4, Some(1))));
    let job = cluster.submit(long(on_range(1, 2, tasks(4, None))));
    assert_eq!(cluster.schedule(), [job]);
    assert_eq!(cluster.layout(job), "a:2 b:2");

    cluster.act(JobAction::Cancel, exact);
    cluster.act(JobAction::Requeue, job);
    cluster.end_as(job, JobState::Cancelled);
    cluster.end(halves[0]);
    cluster.live.remove(&name("b"));
    assert_eq!(cluster.schedule(), [job]);
    assert_eq!(cluster.layout(job), "a:4");
}
