//! Handles requests to submit, find and act on jobs.
//!
//! Admins can see and act on every job, and other users only on their own. Another user's job is
//! reported as nonexistent, unless the site lets users see each other's jobs.

use std::time::Duration;

use anthill_consensus::state::{Applied, Command};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::job::{JobRecord, JobSpec, JobState};
use anthill_protocol::rpc::request::{ApiError, JobAction, forbidden};
use anthill_protocol::{JobId, RandomId};
use anthill_scheduler::{DataFootprint, Event, Reservation, Submission};

use crate::Bridge;
use crate::auth::caller::Caller;

const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(1);

impl Bridge {
    pub(crate) async fn submit(
        &self,
        caller: &Caller,
        request: RandomId,
        mut spec: JobSpec,
    ) -> Result<JobView, ApiError> {
        spec.resources.shares_cpus &= self.is_admin(caller);
        if spec.resources.priority > 0 && !self.is_admin(caller) {
            return forbidden("only an admin may give a job a priority above zero");
        }
        // Default to one CPU, except on a local cluster, where a job that requests no CPUs runs as
        // it would outside Anthill.
        if self.config.static_membership.is_none() && !spec.resources.shares_cpus {
            spec.resources.cpus.get_or_insert(1);
        }
        self.check_nodes_open(caller, spec.resources.on.iter())?;
        let closed = self.nodes_closed_to(caller);
        if closed.len() == self.settings().nodes.len() {
            self.check_nodes_open(caller, closed.iter())?;
        }
        spec.resources.not_on.extend(closed);
        self.validate_mail(&mut spec.resources, &caller.user.name).await?;
        let user = caller.user.clone();
        let script = spec.program.script.clone();
        let mut submission = Submission::new(request, user, spec);
        submission.origin = Some(self.origin_of(caller));
        if self.consensus.scheduler().check_submission(&submission).is_err() {
            // Our copy of the nodes may be stale, so catch up before rejecting the job.
            self.consensus.catch_up().await?;
            self.consensus.scheduler().check_submission(&submission)?;
        }
        for dependency in &submission.spec.after {
            let JobRecord { id, state, .. } = self.record(caller, dependency.job).await?;
            if id.is_reservation() {
                return Err(ApiError::Invalid(format!("to run in {id}, use --reservation")));
            }
            if state.is_finished() && !dependency.condition.is_met(state == JobState::Completed) {
                return Err(ApiError::Invalid(format!(
                    "the job depends on {dependency}, but that job has already ended as {state}"
                )));
            }
            submission
                .failed
                .extend((state.is_finished() && state != JobState::Completed).then_some(id));
        }
        if let Some(near) = submission.spec.resources.near {
            submission.footprint = self.footprint(caller, near).await?;
        }
        let Applied { job, record, .. } =
            self.consensus.commit(Event::Submit(submission.into())).await?;
        let id = job.ok_or_else(|| ApiError::Invalid("the queue created no job".into()))?;
        if let Some(script) = script
            && let Err(error) = self.history.records.store_script(id, &script).await
        {
            tracing::warn!(job = %id, %error, "cannot keep a script for its job's page");
        }
        let unread = |why| {
            ApiError::Unavailable(format!(
                "the job was submitted as {id}, but its record cannot be read: {why}"
            ))
        };
        Ok(self.recorded_view(&match record {
            Some(record) => *record,
            None => self.record(caller, id).await.map_err(unread)?,
        }))
    }

    /// Returns how much a job, or all the tasks of an array, wrote on each node.
    async fn footprint(&self, caller: &Caller, id: JobId) -> Result<DataFootprint, ApiError> {
        let record = self.record(caller, id).await?;
        let mut footprint = DataFootprint::new();
        let mut add = |jobs: Vec<JobView>| {
            let finished = jobs.into_iter().filter(|job| job.state.is_finished());
            for share in finished.flat_map(|job| job.allocation) {
                let bytes = footprint.entry(share.node).or_default();
                *bytes = bytes.saturating_add(share.usage.written_bytes.unwrap_or(0));
            }
        };
        if record.array.is_none() {
            add(vec![self.recorded_view(&record)]);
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

    /// Returns the newest record of a job from the replicated state or history. A job leaves the
    /// state only once two collectors have its final record, but this collector may not be one of
    /// them yet.
    pub(crate) async fn find_record(&self, id: JobId) -> Result<Option<JobRecord>, ApiError> {
        let current = self.consensus.record(id);
        let is_current = current.is_some();
        let newest = |records: [Option<JobRecord>; 2]| {
            records.into_iter().flatten().max_by_key(|record| record.revision)
        };
        let record = newest([current, self.history.records.job(id).await?]);
        if is_current || record.as_ref().is_some_and(|record| record.state.is_finished()) {
            return Ok(record);
        }
        let booked = self.consensus.scheduler().reservations().get(&id).map(Reservation::record);
        if booked.as_ref().is_some_and(|booked| booked.started_at.is_none() || record.is_none()) {
            return Ok(booked);
        }
        let record = newest([record, self.history.records.job_from_peers(id).await]);
        Ok(record.map(|record| self.fail_if_lost(record)))
    }

    /// Marks an unfinished record as failed if a recovery lost the job. A recovery renews the
    /// record of every job that it keeps, so a record from an earlier epoch will never get an end.
    pub(crate) fn fail_if_lost(&self, record: JobRecord) -> JobRecord {
        let epoch = self.consensus.state().settings.revision.epoch;
        if record.state.is_finished() || record.revision.epoch >= epoch {
            return record;
        }
        crate::control::lost_jobs::ended_by_recovery(record, epoch)
    }

    /// Returns a job's record if the caller may see it.
    pub(crate) async fn record(&self, caller: &Caller, id: JobId) -> Result<JobRecord, ApiError> {
        let mut record = self.find_record(id).await?;
        if record.is_none() {
            // Only an up-to-date copy of the state can show that the job does not exist.
            let unsure = |why| {
                ApiError::NotNow(format!("{} knows of no job {id}, but {why}", self.own_name()))
            };
            self.consensus.catch_up().await.map_err(unsure)?;
            record = self.find_record(id).await?;
        }
        let is_member = caller.is_reservation_member(&self.consensus.scheduler(), id);
        let record = record.ok_or(ApiError::NoSuchJob(id))?;
        if !is_member && !self.may_see(caller)(&record) {
            return Err(self
                .why_not_admin(caller)
                .map_or(ApiError::NoSuchJob(id), ApiError::Forbidden));
        }
        Ok(record)
    }

    /// Returns a job's record only if the caller is its owner or an admin.
    pub(crate) async fn own_record(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<JobRecord, ApiError> {
        let record = self.record(caller, id).await?;
        if !caller.user.owns(&record.user) && !self.is_admin(caller) {
            return forbidden(format!("job {id} belongs to another user"));
        }
        Ok(record)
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
            if id.is_reservation() {
                return Err(ApiError::Invalid(format!(
                    "{id} is a reservation; see `anthill reservation --help`"
                )));
            }
            let record = self.own_record(caller, id).await?;
            if action == JobAction::Requeue && record.resources.requeue == Some(false) {
                return Err(ApiError::Invalid(format!(
                    "job {id} is in the foreground or has --no-requeue, so it cannot be requeued"
                )));
            }
            if action == JobAction::Release
                && !self.is_admin(caller)
                && self.consensus.scheduler().is_held_by_admin(id)
            {
                return forbidden(format!(
                    "job {id} was not held or suspended by you, so only an admin may release it"
                ));
            }
            // Slurm's commands run as root, so this could otherwise undo a hold by Slurm's admins.
            let is_hold_or_release = matches!(action, JobAction::Hold | JobAction::Release);
            if is_hold_or_release && record.is_slurm_job() && !self.is_admin(caller) {
                return forbidden(format!(
                    "job {id} is run by Slurm, so hold or release it with scontrol"
                ));
            }
            if !caller.user.owns(&record.user) && !record.state.is_finished() {
                others.push(format!("job {id} of {}", record.user.name));
            }
            views.push(self.recorded_view(&record));
        }
        if views.iter().any(|job| !job.state.is_finished()) {
            let more = others.split_off(others.len().min(100)).len();
            others.extend((more > 0).then(|| format!("{more} more")));
            let verb = match action {
                JobAction::Cancel => "cancelled".into(),
                JobAction::Hold => "held".into(),
                JobAction::Release => "released".into(),
                JobAction::Requeue => "requeued".into(),
                JobAction::Signal(signal) => format!("sent signal {} to", signal.number),
            };
            let event = Event::Act { request, jobs, action, by: caller.user.clone() };
            let action = (!others.is_empty())
                .then(|| caller.admin_action(request, format!("{verb} {}", others.join(", "))));
            let applied = self.consensus.propose(Command::Queue(event), action).await?;
            self.await_slurm_requests(applied.revision).await?;
        }
        Ok(views)
    }

    pub(crate) async fn wait(&self, caller: &Caller, id: JobId) -> Result<JobView, ApiError> {
        self.record(caller, id).await?;
        let is_finished = |_: &_| {
            self.consensus
                .scheduler()
                .jobs()
                .get(&id)
                .is_none_or(|job| job.record.state.is_finished())
        };
        let mut changes = self.consensus.changes();
        let _ = tokio::time::timeout(LONG_POLL_TIMEOUT, changes.wait_for(is_finished)).await;
        Ok(self.view_for(caller, &self.record(caller, id).await?))
    }

    /// Returns the layout and credential needed to attach to a job. Only the job's owner gets them,
    /// not even an admin, because the credential allows acting as that user.
    pub(crate) async fn attach(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<Option<Layout>, ApiError> {
        if self.record(caller, id).await?.user != caller.user {
            return forbidden(format!("job {id} belongs to another user"));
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
        self.check_nodes_open(caller, layout.shares.iter().map(|share| &share.node))?;
        self.with_credential(layout, caller.token.as_ref()).map(Some)
    }
}
