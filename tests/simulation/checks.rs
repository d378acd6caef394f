//! The guarantees, against the ledgers of what really happened.

use std::collections::BTreeMap;

use anthill_protocol::RandomId;
use anthill_protocol::job::JobState;
use anthill_protocol::profile::Series;
use anthill_protocol::request::{Administration, Query, Refusal, Request, Response};
use anthill_protocol::search::JobFilter;
use anthill_protocol::settings::Change;
use anthill_protocol::status::Status;
use anthill_protocol::view::{JobView, MachineState, NodeView};
use jiff::Timestamp;

use crate::story;
use crate::world::World;

const RECOVERY_SECONDS: u32 = 60;

#[track_caller]
fn eventually(world: &mut World, mut fault: impl FnMut(&mut World) -> Option<String>) {
    for _ in 0..RECOVERY_SECONDS {
        if fault(world).is_none() {
            return;
        }
        world.advance(1000);
    }
    assert_eq!(fault(world), None, "{RECOVERY_SECONDS} s after the last fault");
}

/// Every collector sees a whole cluster, with nothing left in a spool or the queue.
pub(crate) fn await_health(world: &mut World) {
    eventually(world, |world| {
        (0..world.collectors).find_map(|collector| {
            let status: Status = world.ask(collector, Request::Status).unwrap();
            // A collector that has lost its copy of the queue refuses until it has another.
            let unfinished: Vec<JobView> =
                match world.ask(collector, Request::Jobs(JobFilter::default())) {
                    Ok(jobs) => jobs,
                    Err(refusal) => return Some(refusal.to_string()),
                };
            let is_well = status.survives_failure
                && status.links_down.is_empty()
                && status.collectors.iter().all(|one| one.state == MachineState::Up)
                && status
                    .nodes
                    .iter()
                    .all(|one| one.state == MachineState::Up && one.spool_samples == Some(0));
            (!is_well || !unfinished.is_empty())
                .then(|| format!("{:?} {status:?}", unfinished.first()))
        })
    });
}

/// The first second in which the collector's count of the node's samples is not the true one.
fn miscount(
    world: &mut World,
    collector: usize,
    node: usize,
    truth: &BTreeMap<i64, (u32, u32)>,
) -> Option<String> {
    let (name, seconds): (_, Vec<i64>) =
        (world.hosts[node].name.clone(), truth.keys().copied().collect());
    seconds.chunk_by(|a, b| b - a < 300).find_map(|run| {
        let [from, to] =
            [run[0], run[run.len() - 1] + 1].map(|second| Timestamp::from_second(second).ok());
        let query = Query {
            metrics: vec!["samples".into()],
            node: Some(name.clone()),
            from,
            to,
            ..Query::default()
        };
        let series: Vec<Series> = world.ask(collector, Request::Query(query)).unwrap();
        let points: BTreeMap<i64, Option<f64>> = series[0].points.iter().collect();
        run.iter().find_map(|second| {
            let (found, taken) =
                (points.get(second).copied().flatten().unwrap_or(0.0) as u32, truth[second].0);
            // A clock that went back may have repeated the second since `truth` was copied.
            let is_right = (taken..=world.hosts[node].samples[second].1).contains(&found);
            (!is_right).then(|| {
                format!(
                    "{} has {found} of the {taken} samples that {name} took at {second}",
                    world.hosts[collector].name
                )
            })
        })
    })
}

fn check_jobs(world: &mut World) {
    let list = |world: &mut World, collector| {
        let jobs: Vec<JobView> = world
            .ask(collector, Request::Jobs(JobFilter { all: true, ..JobFilter::default() }))
            .unwrap();
        jobs.into_iter().map(|job| (job.id, job.name, job.state, job.nodes)).collect::<Vec<_>>()
    };
    eventually(world, |world| {
        let lists: Vec<_> = (0..world.collectors).map(|collector| list(world, collector)).collect();
        lists
            .iter()
            .any(|other| *other != lists[0])
            .then(|| format!("the collectors disagree: {lists:?}"))
    });
    let (jobs, mut accepted) = (list(world, 0), 0);
    let starts: Vec<String> =
        world.hosts.iter().flat_map(|host| host.keepers.starts.lock().clone()).collect();
    for (name, answer) in world.submissions.lock().iter() {
        let records: Vec<_> = jobs.iter().filter(|job| job.1 == *name).collect();
        let started = starts.iter().filter(|start| *start == name).count();
        assert!(
            records.len() <= 1 && started <= records.len(),
            "{name} started {started} times, as {records:?}"
        );
        match answer {
            Some(Ok(Response::Job(job))) => {
                accepted += 1;
                assert_eq!(
                    records.first().map(|record| record.0),
                    Some(job.id),
                    "{name} was accepted"
                );
            }
            Some(Err(Refusal::NotNow(why))) => {
                assert!(records.is_empty(), "{name} was refused: {why}")
            }
            None | Some(Err(Refusal::Unavailable(_))) => {}
            Some(other) => panic!("{name} was answered with {other:?}"),
        }
        for (_, _, state, nodes) in records {
            let was_lost = *state == JobState::NodeFail
                && world.hosts.iter().any(|host| host.was_wiped && nodes.contains(&host.name));
            assert!(
                was_lost || (*state, started) == (JobState::Completed, 1),
                "{name} is {state} after {started} starts"
            );
        }
    }
    assert!(accepted > 0, "no job was accepted");
}

fn check_live_state(world: &mut World) {
    for collector in 0..world.collectors {
        for node in world.ask::<Vec<NodeView>>(collector, Request::Nodes).unwrap() {
            let age_ms = world.wall_ms(collector) - node.seen_at.unwrap().as_millisecond();
            assert!(
                age_ms <= 3000,
                "{} last saw {} {age_ms} ms ago",
                world.hosts[collector].name,
                node.name
            );
        }
    }
}

pub(crate) fn check(world: &mut World) {
    await_health(world);
    // Every submitter has had an answer by now, or has died with their host.
    world.advance(3000);
    await_health(world);
    let truths: Vec<_> =
        world.nodes().map(|node| (node, world.hosts[node].samples.clone())).collect();
    check_jobs(world);
    check_live_state(world);
    // Time for two rounds of repair.
    world.advance(5000);
    for (node, truth) in &truths {
        for collector in 0..world.collectors {
            assert_eq!(miscount(world, collector, *node, truth), None);
        }
    }

    // Each collector alone shows how many copies there are.
    story::cut_collectors_apart(world);
    world.advance(2500);
    for (node, truth) in &truths {
        let faults: Vec<String> = (0..world.collectors)
            .filter_map(|collector| miscount(world, collector, *node, truth))
            .collect();
        assert!(
            world.collectors - faults.len() >= 3,
            "there are fewer than three copies: {faults:?}"
        );
    }
    let order = Administration::Change(Change::RevokeTokens);
    let refusal = world.ask::<String>(0, Request::Administer { id: RandomId(1), order });
    assert!(matches!(refusal, Err(Refusal::NotNow(_))), "a lone collector answered {refusal:?}");
}
