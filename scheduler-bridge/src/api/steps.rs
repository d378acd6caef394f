//! Handles requests to list and signal a job's steps, and starts a step daemon for a job that has
//! none. These requests go straight to the job's nodes, and commit nothing.

use anthill_protocol::JobId;
use anthill_protocol::api::steps::{JobSteps, StepView};
use anthill_protocol::job::launch::Layout;
use anthill_protocol::job::steps::StepSignal;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::ApiError;
use futures_util::future::try_join_all;

use super::Api;
use crate::auth::caller::Caller;

/// Refuses a job whose steps Anthill's supervisors do not run.
fn ensure_own_steps(job: &JobRecord) -> Result<(), ApiError> {
    let id = job.id;
    let why = if job.array.is_some() {
        format!("job {id} is an array; name one of its tasks, as in {id}_0")
    } else if job.is_slurm_job() {
        format!("job {id} is run by Slurm, so use Slurm's commands on it")
    } else if id.is_reservation() {
        format!("{id} is a reservation, and has no steps")
    } else {
        return Ok(());
    };
    Err(ApiError::Invalid(why))
}

impl Api {
    pub(super) async fn steps(
        &self,
        caller: &Caller,
        jobs: Vec<JobId>,
    ) -> Result<Vec<JobSteps>, ApiError> {
        let each = Vec::from_iter(jobs.into_iter().map(|id| self.steps_of(caller, id)));
        Ok(try_join_all(each).await?.into_iter().flatten().collect())
    }

    async fn steps_of(&self, caller: &Caller, id: JobId) -> Result<Option<JobSteps>, ApiError> {
        let job = match self.views.record(caller, id).await {
            Err(ApiError::NoSuchJob(_) | ApiError::Forbidden(_)) => return Ok(None),
            found => found?,
        };
        // The first node knows of every step, so the others are read only if it has some.
        let mut found = self.steps_on_first(&job, 1).await?;
        if found.as_ref().is_some_and(|found| !found.steps.is_empty()) && job.shares.len() > 1 {
            found = self.steps_on_first(&job, usize::MAX).await?;
        }
        if let Some(found) = found.as_mut().filter(|_| !self.views.is_owner_or_admin(caller, &job))
        {
            found.steps.iter_mut().for_each(StepView::redact);
        }
        Ok(found)
    }

    /// Combines the steps on the job's first `nodes` nodes, whether it is running or has ended there.
    async fn steps_on_first(
        &self,
        job: &JobRecord,
        nodes: usize,
    ) -> Result<Option<JobSteps>, ApiError> {
        let live = self.agent_queries.live_attempt_profiles(job, nodes, false).await;
        let mut profiles = live.attempt_profiles;
        profiles.extend(self.history.attempt_profiles(job, nodes).await?);
        if live.are_steps_missing {
            let sent = self.history.checkpointed_steps(job, &profiles).await?;
            return Ok(Some(sent.unwrap_or_else(|| JobSteps::missing(job.id))));
        }
        Ok(JobSteps::combine(job, &profiles))
    }

    pub(super) async fn signal_step(
        &self,
        caller: &Caller,
        id: JobId,
        signal: StepSignal,
    ) -> Result<(), ApiError> {
        let job = match signal.number {
            None => self.views.cancellable_record(caller, id).await?,
            Some(_) => self.views.own_record(caller, id).await?,
        };
        ensure_own_steps(&job)?;
        let step = format!("step {id}.{}", signal.step);
        let (was_running, silent) = self.agent_queries.signal_step(&job, signal).await;
        if was_running && !caller.user.owns(&job.user) {
            let verb =
                signal.number.map_or("cancelled".into(), |it| format!("sent signal {it} to"));
            let action =
                caller.admin_action(signal.id, format!("{verb} {step} of {}", job.user.name));
            self.history.record(Vec::new(), vec![action]).await?;
        }
        match (was_running, silent.first()) {
            (true, None) => Ok(()),
            // One cancelled task makes the launcher end the rest. The job may then end before its
            // other nodes have answered.
            (true, Some(_)) if signal.number.is_none() => Ok(()),
            (false, None) => Err(ApiError::Invalid(format!("{step} is not running"))),
            (_, Some(node)) => Err(ApiError::Unavailable(format!(
                "{step} may not have been reached on {node}: the node does not answer, or an \
                 earlier release of Anthill started the job"
            ))),
        }
    }

    /// Whether a job is running without step daemons, so that one must be started to enter it.
    pub(super) fn lacks_step_daemon(&self, job: &JobRecord) -> Result<bool, ApiError> {
        ensure_own_steps(job)?;
        let scheduler = self.consensus.scheduler();
        let lacks = scheduler.jobs().get(&job.id).is_some_and(|it| !scheduler.has_step_daemons(it));
        Ok(lacks && job.state == JobState::Running)
    }

    /// Has a job's only node start a step daemon. Returns the job's layout with the daemon's
    /// address and no credential, or `None` if the node has not done so.
    pub(super) async fn open_step_daemon(&self, id: JobId) -> Result<Option<Layout>, ApiError> {
        let found = {
            let scheduler = self.consensus.scheduler();
            scheduler.jobs().get(&id).and_then(|job| {
                let node = job.record.shares.first()?.node.clone();
                let host = scheduler.nodes().get(&node)?.inventory.host.clone();
                Some((scheduler.layout(job), node, host))
            })
        };
        let Some((layout, node, host)) = found else { return Ok(None) };
        // This daemon is new however old the job is, so it need not accept a former authority.
        let credential = self.keyring.current()?.attempt_credential(layout.attempt, None);
        let credential = credential.map_err(|error| ApiError::Invalid(error.to_string()))?;
        let opening = self.agent_queries.open_step_daemon(node, layout.attempt, credential);
        let Some(mut address) = opening.await else { return Ok(None) };
        address.host = host.unwrap_or(address.host);
        Ok(Some(Layout { addresses: vec![address], ..layout }))
    }
}
