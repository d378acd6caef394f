//! Handles requests to submit, wait for, attach to and act on jobs.
//!
//! Admins can act on every job, and other users only on their own. An account's managers can also
//! cancel its jobs.

use std::collections::BTreeSet;
use std::time::Duration;

use anthill_consensus::state::{Applied, Command};
use anthill_protocol::api::dry_run::DryRunView;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::JobSpec;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::rpc::request::{ApiError, JobAction, forbidden};
use anthill_protocol::{JobId, Name, RandomId};
use anthill_scheduler::{DataFootprint, Event, Submission};
use jiff::Timestamp;

use super::Api;
use crate::agents::dispatch::with_credential;
use crate::auth::caller::Caller;
use crate::slurm::await_slurm_requests;

const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn refuse_reservation(id: JobId) -> Result<(), ApiError> {
    if id.is_reservation() {
        let why = format!("{id} is a reservation; see `anthill reservation --help`");
        return Err(ApiError::Invalid(why));
    }
    Ok(())
}

impl Api {
    /// Makes every check that comes before a job is committed.
    async fn checked_submission(
        &self,
        caller: &Caller,
        request: RandomId,
        mut spec: JobSpec,
    ) -> Result<Submission, ApiError> {
        spec.resources.shares_cpus &= self.auth.is_admin(caller);
        self.check_priority(caller, spec.resources.priority)?;
        if spec.resources.is_new_since_first_release() {
            self.auth.require_upgraded_collectors(
                "asking for licenses, temporary disk space, several partitions or a range of nodes",
            )?;
        }
        // Default to one CPU, except on a local cluster, where a job that requests no CPUs runs as
        // it would outside Anthill.
        if !self.is_local_cluster && !spec.resources.shares_cpus {
            spec.resources.cpus.get_or_insert(1);
        }
        self.auth.check_nodes_open(caller, spec.resources.on.iter())?;
        self.check_excluded_nodes(&spec.resources.not_on).await?;
        let closed = self.auth.nodes_closed_to(caller);
        if closed.len() == self.mesh.settings().nodes.len() {
            self.auth.check_nodes_open(caller, closed.iter())?;
        }
        spec.resources.not_on.extend(closed);
        self.alerting.validate_mail(&mut spec.resources, &caller.user.name).await?;
        let user = caller.user.clone();
        let mut submission = Submission::new(request, user, spec);
        submission.origin = Some(self.auth.origin_of(caller));
        if self.consensus.scheduler().check_submission(&submission).is_err() {
            // Our copy of the nodes may be stale, so catch up before rejecting the job.
            self.consensus.catch_up().await?;
            self.consensus.scheduler().check_submission(&submission)?;
        }
        let JobSpec { after, array, .. } = &mut submission.spec;
        let indexes = array.as_ref().map(|array| array.indexes.clone()).unwrap_or_default();
        let facts = self.check_dependencies(caller, after, &indexes).await?;
        submission.failed = facts.failed;
        submission.unmatched = facts.unmatched;
        if let Some(near) = submission.spec.resources.near {
            submission.footprint = self.footprint(caller, near).await?;
        }
        Ok(submission)
    }

    pub(crate) async fn dry_run(
        &self,
        caller: &Caller,
        spec: JobSpec,
    ) -> Result<DryRunView, ApiError> {
        // Without a quorum a submission would be refused, and no job can start.
        self.consensus.catch_up().await?;
        let submission = self.checked_submission(caller, RandomId::generate(), spec).await?;
        let (dry_run, live) = {
            let scheduler = self.consensus.scheduler();
            (scheduler.dry_run(submission)?, self.liveness.live_nodes(&scheduler))
        };
        Ok(dry_run.estimate(&self.estimates.queue_copy(), &live, Timestamp::now()))
    }

    pub(crate) async fn submit(
        &self,
        caller: &Caller,
        request: RandomId,
        spec: JobSpec,
    ) -> Result<JobView, ApiError> {
        let script = spec.program.script.clone();
        let mut submission = self.checked_submission(caller, request, spec).await?;
        // The checks needed the caller's real origin. The submission that is committed may
        // have to go without it, because collectors of the first release cannot store an origin.
        submission.origin = self.auth.origin_to_record(caller);
        let Applied { job, record, .. } =
            self.consensus.commit(Event::Submit(submission.into())).await?;
        let id = job.ok_or_else(|| ApiError::Invalid("the queue created no job".into()))?;
        tracing::debug_span!("job", %id).in_scope(|| tracing::debug!("queued the job"));
        if let Some(script) = script
            && let Err(error) = self.history.store_script(id, &script).await
        {
            tracing::warn!(job = %id, %error, "cannot keep a script for its job's page");
        }
        let unread = |why| {
            ApiError::Unavailable(format!(
                "the job was submitted as {id}, but its record cannot be read: {why}"
            ))
        };
        Ok(self.views.recorded_view(&match record {
            Some(record) => *record,
            None => self.views.record(caller, id).await.map_err(unread)?,
        }))
    }

    /// Refuses a job that excludes an unknown node. This check is not part of admission, because
    /// Raft's log may hold such jobs from before the check existed, and they must replay unchanged.
    pub(super) async fn check_excluded_nodes(
        &self,
        names: &BTreeSet<Name>,
    ) -> Result<(), ApiError> {
        let unknown_excluded = || {
            let settings = self.mesh.settings();
            names.iter().find(|name| !settings.nodes.contains_key(*name)).cloned()
        };
        if unknown_excluded().is_some() {
            self.consensus.catch_up().await?;
            if let Some(name) = unknown_excluded() {
                return Err(ApiError::NoSuchNode(name));
            }
        }
        Ok(())
    }

    pub(super) fn check_priority(&self, caller: &Caller, priority: i32) -> Result<(), ApiError> {
        if priority > 0 && !self.auth.is_admin(caller) {
            return forbidden("only an admin may give a job a priority above zero");
        }
        Ok(())
    }

    /// Returns how much a job, or all the tasks of an array, wrote on each node.
    pub(super) async fn footprint(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<DataFootprint, ApiError> {
        let record = self.views.record(caller, id).await?;
        let mut footprint = DataFootprint::new();
        let mut add = |jobs: Vec<JobView>| {
            let finished = jobs.into_iter().filter(|job| job.state.is_finished());
            for share in finished.flat_map(|job| job.allocation) {
                let bytes = footprint.entry(share.node).or_default();
                *bytes = bytes.saturating_add(share.usage.written_bytes.unwrap_or(0));
            }
        };
        if record.array.is_none() {
            add(vec![self.views.recorded_view(&record)]);
            return Ok(footprint);
        }
        let mut tasks = JobFilter { all: true, array: Some(id), ..JobFilter::default() };
        loop {
            let page = self.jobs(caller, tasks.clone()).await?;
            tasks.before = page.get(tasks.page_size() - 1).map(|task| task.id);
            add(page);
            if tasks.before.is_none() {
                return Ok(footprint);
            }
        }
    }

    /// Applies an action to all of `jobs`, or to none if any is unknown. Returns the jobs as they
    /// were before.
    pub(crate) async fn act_on(
        &self,
        caller: &Caller,
        request: RandomId,
        jobs: Vec<JobId>,
        action: JobAction,
    ) -> Result<Vec<JobView>, ApiError> {
        let mut views = Vec::new();
        let mut others = Vec::new();
        for &id in &jobs {
            refuse_reservation(id)?;
            let record = match action {
                JobAction::Cancel => self.views.cancellable_record(caller, id).await?,
                _ => self.views.own_record(caller, id).await?,
            };
            self.check_suspension_and_order(caller, &record, action)?;
            if action == JobAction::Requeue && record.resources.requeue == Some(false) {
                return Err(ApiError::Invalid(format!(
                    "job {id} is in the foreground or has --no-requeue, so it cannot be requeued"
                )));
            }
            if action == JobAction::Release
                && !self.auth.is_admin(caller)
                && self.consensus.scheduler().is_held_by_admin(id)
            {
                return forbidden(format!(
                    "job {id} was not held or suspended by you, so only an admin may release it"
                ));
            }
            // Anthill runs Slurm's commands as root. If any user could hold and release jobs
            // through it, they could undo a hold that Slurm's admins had placed.
            let is_hold_or_release = matches!(action, JobAction::Hold | JobAction::Release);
            if is_hold_or_release && record.is_slurm_job() && !self.auth.is_admin(caller) {
                return forbidden(format!(
                    "job {id} is run by Slurm, so hold or release it with scontrol"
                ));
            }
            let needs_admin = matches!(action, JobAction::Suspend | JobAction::Resume);
            if (needs_admin || !caller.user.owns(&record.user)) && !record.state.is_finished() {
                others.push(format!("job {id} of {}", record.user.name));
            }
            let view = self.views.recorded_view(&record);
            let is_own = self.views.is_owner_or_admin(caller, &record);
            views.push(if is_own { view } else { view.redacted() });
        }
        if views.iter().any(|job| !job.state.is_finished()) {
            let more = others.split_off(others.len().min(100)).len();
            if more > 0 {
                others.push(format!("{more} more"));
            }
            let verb = match action {
                JobAction::Cancel => "cancelled".into(),
                JobAction::Hold => "held".into(),
                JobAction::Release => "released".into(),
                JobAction::Requeue => "requeued".into(),
                JobAction::Suspend => "suspended".into(),
                JobAction::Resume => "resumed".into(),
                JobAction::Top => "gave the top place to".into(),
                JobAction::Signal(signal) => format!("sent signal {} to", signal.number),
            };
            let event = Event::Act { request, jobs, action, by: caller.user.clone() };
            let action = (!others.is_empty())
                .then(|| caller.admin_action(request, format!("{verb} {}", others.join(", "))));
            let applied = self.consensus.propose(Command::Queue(event), action).await?;
            await_slurm_requests(&self.consensus, applied.revision).await?;
        }
        Ok(views)
    }

    pub(crate) async fn wait(&self, caller: &Caller, id: JobId) -> Result<JobView, ApiError> {
        self.views.record(caller, id).await?;
        let is_finished = |_: &_| {
            self.consensus
                .scheduler()
                .jobs()
                .get(&id)
                .is_none_or(|job| job.record.state.is_finished())
        };
        let mut changes = self.consensus.changes();
        let _ = tokio::time::timeout(LONG_POLL_TIMEOUT, changes.wait_for(is_finished)).await;
        Ok(self.views.view_for(caller, &self.views.record(caller, id).await?))
    }

    /// Returns the layout and credential needed to attach to a job. Only the job's owner gets them,
    /// not even an admin, because the credential allows acting as that user.
    pub(crate) async fn attach(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<Option<Layout>, ApiError> {
        let record = self.views.record(caller, id).await?;
        if record.user != caller.user {
            return forbidden(format!("job {id} belongs to another user"));
        }
        if self.lacks_step_daemon(&record)? {
            self.auth.check_nodes_open(caller, record.shares.iter().map(|share| &share.node))?;
            let Some(layout) = self.open_step_daemon(id).await? else { return Ok(None) };
            return with_credential(&self.keyring, &self.consensus, layout, caller.token.as_ref())
                .map(Some);
        }
        let begun = || {
            let scheduler = self.consensus.scheduler();
            let layout = scheduler.jobs().get(&id).map(|job| scheduler.layout(job));
            layout.filter(|layout| !layout.addresses.is_empty())
        };
        let mut changes = self.consensus.changes();
        let _ =
            tokio::time::timeout(LONG_POLL_TIMEOUT, changes.wait_for(|_| begun().is_some())).await;
        let Some(layout) = begun() else { return Ok(None) };
        self.auth.check_nodes_open(caller, layout.shares.iter().map(|share| &share.node))?;
        with_credential(&self.keyring, &self.consensus, layout, caller.token.as_ref()).map(Some)
    }
}
