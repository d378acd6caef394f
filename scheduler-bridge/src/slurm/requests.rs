//! Waits for Slurm to carry out the actions that users and reactions have asked for.

use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_protocol::Revision;
use anthill_protocol::rpc::request::ApiError;
use anthill_scheduler::SlurmMirror;
use tokio::time::timeout;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Waits for the result of any Slurm requests that the log entry `asked` created.
pub(crate) async fn await_slurm_requests(
    consensus: &Consensus,
    asked: Revision,
) -> Result<(), ApiError> {
    if consensus.scheduler().slurm_mirror().is_none() {
        return Ok(());
    }
    let is_done = |applied: &Option<Revision>| {
        let scheduler = consensus.scheduler();
        let mut requests = scheduler.slurm_mirror().into_iter().flat_map(|all| &all.requests);
        *applied >= Some(asked) && requests.all(|(one, _)| *one != asked)
    };
    let mut changes = consensus.changes();
    let is_late = timeout(REQUEST_TIMEOUT, changes.wait_for(is_done)).await.is_err();
    let SlurmMirror { failures, problem, .. } =
        consensus.scheduler().slurm_mirror().cloned().unwrap_or_default();
    if is_late {
        let why = problem.unwrap_or("Slurm has yet to answer".into());
        return Err(ApiError::Unavailable(format!("it will be passed on to Slurm, but {why}")));
    }
    let failure = failures.into_iter().find(|(one, _)| *one == asked);
    failure.map_or(Ok(()), |(_, why)| Err(ApiError::Invalid(why)))
}
