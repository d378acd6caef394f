//! Handles requests to change a job.
//!
//! The scheduler decides what may change as it applies the update, so that the job cannot start or
//! end between a check and the change. The checks here are those that need the caller's rights,
//! history or the nodes' heartbeats.

use std::collections::BTreeSet;

use anthill_consensus::state::Command;
use anthill_protocol::api::view::UpdatedJob;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::change::JobChange;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::rpc::request::{ApiError, JobAction, forbidden};
use anthill_protocol::rpc::validation;
use anthill_protocol::{JobId, RandomId};
use anthill_scheduler::{Event, Job, JobUpdate};
use jiff::Timestamp;

use super::Api;
use super::jobs::refuse_reservation;
use crate::auth::caller::Caller;

impl Api {
    pub(crate) async fn update_job(
        &self,
        caller: &Caller,
        request: RandomId,
        id: JobId,
        change: JobChange,
    ) -> Result<UpdatedJob, ApiError> {
        refuse_reservation(id)?;
        let record = self.views.own_record(caller, id).await?;
        if record.is_slurm_job() {
            return Err(ApiError::Invalid(format!(
                "job {id} is run by Slurm, so change it with Slurm's `scontrol update`"
            )));
        }
        let is_admin = self.auth.is_admin(caller);
        let is_retry = self.consensus.scheduler().is_duplicate_request(request, &caller.user);
        if !is_retry {
            let update = JobUpdate {
                is_admin,
                origin: self.auth.origin_of(caller),
                ..JobUpdate::new(request, caller.user.clone(), id, change.clone())
            };
            let update = self.prepare_update(caller, &record, update).await?;
            let text = format!("changed job {id} of {}: {change}", record.user.name);
            let action = is_admin.then(|| caller.admin_action(request, text));
            self.consensus.propose(Command::Queue(Event::UpdateJob(update.into())), action).await?;
        }
        let unread =
            |why| ApiError::Unavailable(format!("job {id} was changed, but cannot be read: {why}"));
        self.consensus.catch_up().await.map_err(unread)?;
        let record = self.views.record(caller, id).await.map_err(unread)?;
        let now = Timestamp::now();
        let mut warnings = self.consensus.scheduler().update_warnings(id, &change, is_admin, now);
        if change.time.is_some() {
            warnings.extend(self.silent_nodes_warning(id));
        }
        Ok(UpdatedJob { job: self.views.view_for(caller, &record), warnings })
    }

    /// Checks an update, and adds what the scheduler needs to know from history.
    async fn prepare_update(
        &self,
        caller: &Caller,
        record: &JobRecord,
        mut update: JobUpdate,
    ) -> Result<JobUpdate, ApiError> {
        let change = &mut update.change;
        self.auth.require_upgraded_collectors("changing a job")?;
        self.check_priority(caller, change.priority.unwrap_or(0))?;
        self.auth.check_nodes_open(caller, change.on.iter().flatten())?;
        self.check_excluded_nodes(&change.not_on.clone().unwrap_or_default()).await?;
        self.check_supervisors(record, change)?;
        let spec = self.consensus.scheduler().changed_spec(record.id, change);
        if let Some(spec) = spec.as_ref().filter(|_| change.output.is_some()) {
            validation::job(spec)?;
        }
        if let Some(to) = change.mail.as_mut().filter(|to| !to.is_empty()) {
            let mut resources = Resources { mail: Some(to.clone()), ..Resources::default() };
            self.alerting.validate_mail(&mut resources, &record.user.name).await?;
            *to = resources.mail.unwrap_or_default();
        }
        if let Some(after) = &mut change.after {
            let indexes = spec.and_then(|spec| spec.array).map(|array| array.indexes);
            let facts =
                self.check_dependencies(caller, after, &indexes.unwrap_or_default()).await?;
            update.failed = facts.failed;
            update.unmatched = facts.unmatched;
        }
        if let Some(near) = change.near {
            update.footprint = self.footprint(caller, near).await?;
        }
        Ok(update)
    }

    fn check_supervisors(&self, record: &JobRecord, change: &JobChange) -> Result<(), ApiError> {
        let scheduler = self.consensus.scheduler();
        if change.time.is_some()
            && let Some(job) = scheduler.started_members(record.id).find(|it| it.has_fixed_limit())
        {
            return Err(ApiError::Invalid(format!(
                "job {} was started by release 0.1, which cannot change a running job's time limit",
                job.record.id
            )));
        }
        Ok(())
    }

    /// Makes the checks that suspending, resuming and reordering need, and keeps other actions from
    /// undoing an admin's suspension.
    pub(super) fn check_suspension_and_order(
        &self,
        caller: &Caller,
        record: &JobRecord,
        action: JobAction,
    ) -> Result<(), ApiError> {
        if matches!(action, JobAction::Suspend | JobAction::Resume | JobAction::Top) {
            self.auth.require_upgraded_collectors("suspending, resuming or reordering a job")?;
        }
        if !matches!(action, JobAction::Top | JobAction::Requeue) || self.auth.is_admin(caller) {
            return Ok(());
        }
        let id = record.id;
        // Anthill runs Slurm's commands as root, and Slurm may not let its users reorder jobs.
        if action == JobAction::Top && record.is_slurm_job() {
            return forbidden(format!("job {id} is run by Slurm, so use Slurm's `scontrol top`"));
        }
        let scheduler = self.consensus.scheduler();
        if action == JobAction::Requeue
            && scheduler.started_members(id).any(Job::is_suspended_by_admin)
        {
            return forbidden(format!("an admin suspended job {id}, so only one may requeue it"));
        }
        Ok(())
    }

    /// Warns of the job's nodes that cannot be told of its new time limit now.
    fn silent_nodes_warning(&self, id: JobId) -> Option<String> {
        let scheduler = self.consensus.scheduler();
        let nodes = scheduler.started_members(id).flat_map(|job| &job.record.shares);
        let silent: BTreeSet<_> = nodes
            .map(|share| &share.node)
            .filter(|node| self.liveness.fresh_heartbeat(node).is_none())
            .collect();
        (!silent.is_empty()).then(|| {
            format!(
                "the old time limit still applies on {} until contact is restored, and ends the \
                 job if it runs out first",
                hosts::fold(silent)
            )
        })
    }
}
