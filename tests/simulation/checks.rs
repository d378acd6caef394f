//! Checks the cluster's guarantees against the simulation's record of what really happened.

use std::collections::BTreeMap;

use anthill_protocol::RandomId;
use anthill_protocol::api::profile::Series;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::status::Status;
use anthill_protocol::api::steps::{JobSteps, MAX_JOBS_PER_STEP_QUERY};
use anthill_protocol::api::view::{JobView, MachineState, NodeView};
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::{AdminRequest, ApiError, Query, Request, Response};
use jiff::Timestamp;

use crate::cluster::SimCluster;
use crate::fake_jobs::step_exit_code;
use crate::{budgets, scenario, updates};

const RECOVERY_SECONDS: u32 = 60;

#[track_caller]
pub(crate) fn eventually(
    sim: &mut SimCluster,
    mut fault: impl FnMut(&mut SimCluster) -> Option<String>,
) {
    for _ in 0..RECOVERY_SECONDS {
        if fault(sim).is_none() {
            return;
        }
        sim.advance(1000);
    }
    assert_eq!(fault(sim), None, "{RECOVERY_SECONDS} s after the last fault");
}

/// Waits until every collector sees a healthy cluster, with nothing left in a spool or the queue.
pub(crate) fn await_health(sim: &mut SimCluster) {
    eventually(sim, |sim| {
        (0..sim.collectors).find_map(|collector| {
            let status: Status = sim.send_request(collector, Request::Status).unwrap();
            // A collector that has lost its copy of the queue rejects requests until it has a new
            // one.
            let unfinished: Vec<JobView> =
                match sim.send_request(collector, Request::Jobs(JobFilter::default())) {
                    Ok(jobs) => jobs,
                    Err(refusal) => return Some(refusal.to_string()),
                };
            let is_healthy = status.survives_failure
                && status.links_down.is_empty()
                && status.collectors.iter().all(|one| one.state == MachineState::Up)
                && status
                    .nodes
                    .iter()
                    .all(|one| one.state == MachineState::Up && one.spool_samples == Some(0));
            (!is_healthy || !unfinished.is_empty())
                .then(|| format!("{:?} {status:?}", unfinished.first()))
        })
    });
}

/// Describes the first second for which the collector's count of the node's samples is wrong.
fn find_miscount(
    sim: &mut SimCluster,
    collector: usize,
    node: usize,
    truth: &BTreeMap<i64, (u32, u32)>,
) -> Option<String> {
    let name = sim.hosts[node].name.clone();
    let seconds: Vec<i64> = truth.keys().copied().collect();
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
        let series: Vec<Series> = sim.send_request(collector, Request::Query(query)).unwrap();
        let points: BTreeMap<i64, Option<f64>> = series[0].points.iter().collect();
        run.iter().find_map(|second| {
            let found = points.get(second).copied().flatten().unwrap_or(0.0) as u32;
            let taken = truth[second].0;
            // A clock that went back may have repeated the second since `truth` was copied.
            let is_right = (taken..=sim.hosts[node].samples[second].1).contains(&found);
            (!is_right).then(|| {
                format!(
                    "{} has {found} of the {taken} samples that {name} took at {second}",
                    sim.hosts[collector].name
                )
            })
        })
    })
}

pub(crate) fn all_jobs(sim: &mut SimCluster, collector: usize) -> Result<Vec<JobView>, ApiError> {
    sim.send_request(collector, Request::Jobs(JobFilter { all: true, ..JobFilter::default() }))
}

/// Describes the first completed job of which the collector does not list each step once.
fn find_wrong_steps(sim: &mut SimCluster, collector: usize, jobs: &[JobView]) -> Option<String> {
    let completed: Vec<_> = jobs.iter().filter(|job| job.state == JobState::Completed).collect();
    completed.chunks(MAX_JOBS_PER_STEP_QUERY).find_map(|jobs| {
        let request = Request::Steps(jobs.iter().map(|job| job.id).collect());
        let listed: Vec<JobSteps> = sim.send_request(collector, request).unwrap();
        jobs.iter().find_map(|job| {
            let steps = listed.iter().filter(|it| it.job == job.id).flat_map(|it| &it.steps);
            let found: Vec<_> = steps.map(|step| (step.number, step.exit_code)).collect();
            let ran = sim.seconds_run(&job.name);
            let truth = (0..ran).map(|number| (number, Some(step_exit_code(number))));
            (!truth.eq(found.iter().copied()))
                .then(|| format!("{} ran {ran} steps, not {found:?}", job.id))
        })
    })
}

fn check_jobs(sim: &mut SimCluster) {
    let list = |sim: &mut SimCluster, collector| {
        let jobs = all_jobs(sim, collector).unwrap().into_iter();
        jobs.map(|job| (job.id, job.name, job.state, job.nodes, job.requested.time_seconds))
            .collect::<Vec<_>>()
    };
    eventually(sim, |sim| {
        let lists: Vec<_> = (0..sim.collectors).map(|collector| list(sim, collector)).collect();
        lists
            .iter()
            .any(|other| *other != lists[0])
            .then(|| format!("the collectors disagree: {lists:?}"))
    });
    let jobs = list(sim, 0);
    let mut accepted = 0;
    let starts: Vec<String> =
        sim.hosts.iter().flat_map(|host| host.supervisors.starts.lock().clone()).collect();
    for (name, answer) in &sim.submissions {
        let records: Vec<_> = jobs.iter().filter(|job| job.1 == *name).collect();
        let started = starts.iter().filter(|start| *start == name).count();
        assert!(
            records.len() <= 1 && started <= records.len(),
            "{name} started {started} times, as {records:?}"
        );
        match &*answer.lock() {
            Some(Ok(Response::Job(job))) => {
                accepted += 1;
                assert_eq!(
                    records.first().map(|record| record.0),
                    Some(job.id),
                    "{name} was accepted"
                );
            }
            Some(Err(ApiError::NotNow(why))) => {
                assert!(records.is_empty(), "{name} was refused: {why}")
            }
            None | Some(Err(ApiError::Unavailable(_))) => {}
            Some(other) => panic!("{name} was answered with {other:?}"),
        }
        for (_, _, state, nodes, _) in records {
            let was_lost = *state == JobState::NodeFail
                && sim.hosts.iter().any(|host| host.was_wiped && nodes.contains(&host.name));
            assert!(
                was_lost || (*state, started) == (JobState::Completed, 1),
                "{name} is {state} after {started} starts"
            );
        }
    }
    assert!(accepted > 0, "no job was accepted");
}

fn check_live_state(sim: &mut SimCluster) {
    for collector in 0..sim.collectors {
        for node in sim.send_request::<Vec<NodeView>>(collector, Request::Nodes).unwrap() {
            let age_ms = sim.wall_ms(collector) - node.seen_at.unwrap().as_millisecond();
            assert!(
                age_ms <= 3000,
                "{} last saw {} {age_ms} ms ago",
                sim.hosts[collector].name,
                node.name
            );
        }
    }
}

pub(crate) fn check(sim: &mut SimCluster) {
    updates::finish_long_job(sim);
    budgets::check_and_lift_tight_budget(sim);
    await_health(sim);
    // After this, every submitter has had an answer, or has died with its host.
    sim.advance(3000);
    await_health(sim);
    let truths: Vec<_> = sim.nodes().map(|node| (node, sim.hosts[node].samples.clone())).collect();
    check_jobs(sim);
    let jobs = all_jobs(sim, 0).unwrap();
    updates::check(sim, &jobs);
    budgets::check_charges(sim, &jobs);
    check_live_state(sim);
    // Allow time for two rounds of repair.
    sim.advance(5000);
    for collector in 0..sim.collectors {
        eventually(sim, |sim| find_wrong_steps(sim, collector, &jobs));
    }
    for (node, truth) in &truths {
        for collector in 0..sim.collectors {
            assert_eq!(find_miscount(sim, collector, *node, truth), None);
        }
    }

    // Isolate the collectors, so that querying each one shows how many copies there are.
    scenario::cut_collectors_apart(sim);
    sim.advance(2500);
    for (node, truth) in &truths {
        let faults: Vec<String> = (0..sim.collectors)
            .filter_map(|collector| find_miscount(sim, collector, *node, truth))
            .collect();
        assert!(
            sim.collectors - faults.len() >= 3,
            "there are fewer than three copies: {faults:?}"
        );
    }
    let order = AdminRequest::Change(SettingsChange::RevokeTokens);
    let refusal = sim.send_request::<String>(0, Request::Administer { id: RandomId(1), order });
    assert!(matches!(refusal, Err(ApiError::NotNow(_))), "a lone collector answered {refusal:?}");
}
