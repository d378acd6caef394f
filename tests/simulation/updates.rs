//! Changes jobs during the faults, and checks that each change has taken effect once or not at all.
//!
//! Every update of a job extends it by a different power of two, so the job's final time limit
//! shows exactly which updates were applied, and whether one was applied twice.

use anthill_protocol::api::view::JobView;
use anthill_protocol::job::change::{JobChange, TimeChange};
use anthill_protocol::job::resources::Resources;
use anthill_protocol::rpc::request::{ApiError, Request, Response};
use anthill_protocol::{JobId, RandomId};

use crate::checks::eventually;
use crate::cluster::{SharedAnswer, SimCluster};
use crate::fake_jobs::LONG_JOB;
use crate::scenario;

const MAX_UPDATES_PER_JOB: usize = 24;
/// The time limit of a job that may be updated. It is above every sum of extensions.
pub(crate) const BASE_LIMIT_SECONDS: u64 = 1 << MAX_UPDATES_PER_JOB;
const LONG_JOB_NODES: usize = 2;

pub(crate) struct SentUpdate {
    job: JobId,
    seconds: u64,
    answer: SharedAnswer,
}

impl SentUpdate {
    pub(crate) fn was_accepted(&self) -> bool {
        matches!(*self.answer.lock(), Some(Ok(_)))
    }
}

/// Returns the id of an accepted job whose name begins with `prefix`, the latest if there are several.
fn accepted_job(sim: &SimCluster, prefix: &str) -> Option<JobId> {
    let named = sim.submissions.iter().filter(|(name, _)| name.starts_with(prefix));
    let ids = named.filter_map(|(_, answer)| match &*answer.lock() {
        Some(Ok(Response::Job(job))) => Some(job.id),
        _ => None,
    });
    ids.max()
}

/// Lists the time limits by which the long job's supervisors would end it.
fn limits_on_nodes(sim: &SimCluster) -> Vec<Option<u64>> {
    sim.hosts.iter().filter_map(|host| host.supervisors.limit_of_long_job()).collect()
}

/// Starts a job on several nodes that runs through all the faults.
pub(crate) fn start_long_job(sim: &mut SimCluster) {
    let nodes = Some(LONG_JOB_NODES as u32);
    let resources =
        Resources { nodes, time_seconds: Some(BASE_LIMIT_SECONDS), ..Default::default() };
    scenario::submit_as(sim, LONG_JOB.into(), resources);
    eventually(sim, |sim| {
        (limits_on_nodes(sim).len() < LONG_JOB_NODES).then(|| "the long job has not begun".into())
    });
}

/// Extends the long job or the latest short one, which may be waiting, running or over by now.
pub(crate) fn extend_a_job(sim: &mut SimCluster) {
    let prefix = if sim.random.bool() { LONG_JOB } else { scenario::SHORT_JOB };
    let Some(job) = accepted_job(sim, prefix) else { return };
    let earlier = sim.updates.iter().filter(|update| update.job == job).count();
    if earlier < MAX_UPDATES_PER_JOB {
        let seconds = 1 << earlier;
        let change = JobChange { time: Some(TimeChange::Extend(seconds)), ..JobChange::default() };
        let request = Request::UpdateJob { id: RandomId::generate(), job, change: change.into() };
        let answer = sim.send_from_any_host(request);
        sim.updates.push(SentUpdate { job, seconds, answer });
    }
}

/// Checks that the long job's nodes have all learned its latest limit, and then lets it end.
pub(crate) fn finish_long_job(sim: &mut SimCluster) {
    let id = accepted_job(sim, LONG_JOB).unwrap();
    eventually(sim, |sim| {
        let job: Box<JobView> = match sim.send_request(0, Request::Record(id)) {
            Ok(job) => job,
            Err(refusal) => return Some(refusal.to_string()),
        };
        let limits = limits_on_nodes(sim);
        let limit = job.requested.time_seconds;
        // The job has failed if one of its nodes was wiped.
        let is_right = job.state.is_finished() || limits == [limit; LONG_JOB_NODES];
        (!is_right).then(|| format!("the limit is {limit:?}, but the nodes have {limits:?}"))
    });
    for host in &sim.hosts {
        host.supervisors.finish_long_job();
    }
}

pub(crate) fn check(sim: &SimCluster, jobs: &[JobView]) {
    for job in jobs.iter().filter(|job| job.requested.time_seconds >= Some(BASE_LIMIT_SECONDS)) {
        let mut unexplained = job.requested.time_seconds.unwrap() - BASE_LIMIT_SECONDS;
        let mut applied = 0;
        for SentUpdate { seconds, answer, .. } in sim.updates.iter().filter(|it| it.job == job.id) {
            let was_applied = unexplained & seconds != 0;
            let is_consistent = match &*answer.lock() {
                Some(Ok(_)) => was_applied,
                None | Some(Err(ApiError::Unavailable(_))) => true,
                Some(Err(_)) => !was_applied,
            };
            assert!(is_consistent, "+{seconds} s for {}: {answer:?}, {:?}", job.id, job.changes);
            unexplained &= !seconds;
            applied += usize::from(was_applied);
        }
        assert_eq!(unexplained, 0, "{} has {:?}", job.id, job.changes);
        // A record lists only its latest 16 changes.
        assert_eq!(job.changes.len(), applied.min(16), "{} has {:?}", job.id, job.changes);
    }
}
