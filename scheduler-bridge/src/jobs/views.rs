//! Builds the job views that users see, by combining live state with committed state.
//!
//! Another user's job is reported as nonexistent, unless the caller is an admin or manages the
//! job's account, or the setting `open-jobs` is on. Lists show more; see `visibility`.

use std::sync::Arc;

use anthill_consensus::raft::Consensus;
use anthill_protocol::api::view::{
    EarlierAttempt, JobView, PendingReason, RequestedResources, ShareView,
};
use anthill_protocol::job::resources::{MailEvent, Resources};
use anthill_protocol::job::{JobRecord, JobState, NodeShare, Usage};
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{AttemptId, JobId, Name};
use anthill_scheduler::Job;
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;

use crate::agents::agent_queries::AgentQueries;
use crate::agents::liveness::Liveness;
use crate::auth::Authenticator;
use crate::auth::caller::Caller;
use crate::jobs::estimates::Estimates;
use crate::jobs::records::JobLookup;
use crate::urls::Urls;

fn share_views(shares: &[NodeShare]) -> Vec<ShareView> {
    let view = |share @ &NodeShare { tasks, cpus, memory_bytes, .. }: &NodeShare| ShareView {
        node: share.node.clone(),
        tasks,
        cpus,
        memory_bytes,
        usage: share.usage(),
    };
    shares.iter().map(view).collect()
}

/// Names the events for which a job asked for mail. A job that names only a recipient gets mail at
/// its end.
fn mail_events(requested: &Resources) -> Vec<String> {
    let by_default =
        (requested.mail.is_some() && requested.mail_on.is_empty()).then_some(MailEvent::End);
    requested.mail_on.iter().copied().chain(by_default).map(|event| event.name().into()).collect()
}

pub(crate) fn running_attempt(job: &JobRecord) -> Option<(AttemptId, Vec<Name>)> {
    (!job.shares.is_empty() && !job.state.is_finished()).then(|| (job.attempt_id(), job.nodes()))
}

/// Shows a caller the jobs that they may see.
pub(crate) struct JobViews {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) urls: Arc<Urls>,
    pub(crate) auth: Arc<Authenticator>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) agent_queries: Arc<AgentQueries>,
    pub(crate) lookup: Arc<JobLookup>,
    pub(crate) estimates: Arc<Estimates>,
}

impl JobViews {
    /// Returns a job's record if the caller may see it.
    pub(crate) async fn record(&self, caller: &Caller, id: JobId) -> Result<JobRecord, ApiError> {
        let found = self.lookup.find_record(id).await?;
        self.visible_record(caller, id, found).await
    }

    /// Like [`Self::record`] for each id, but much faster.
    pub(crate) async fn records(
        &self,
        caller: &Caller,
        ids: Vec<JobId>,
    ) -> Result<Vec<JobRecord>, ApiError> {
        let all_found = self.lookup.find_records(ids.clone()).await?;
        let mut records = Vec::new();
        for (id, found) in ids.into_iter().zip(all_found) {
            records.push(self.visible_record(caller, id, found).await?);
        }
        Ok(records)
    }

    /// Checks that the caller may see the record that a lookup of `id` found.
    async fn visible_record(
        &self,
        caller: &Caller,
        id: JobId,
        mut record: Option<JobRecord>,
    ) -> Result<JobRecord, ApiError> {
        if record.is_none() {
            // Only an up-to-date copy of the state can show that the job does not exist.
            let unsure = |why| {
                ApiError::NotNow(format!(
                    "{} knows of no job {id}, but {why}",
                    self.mesh.own_name()
                ))
            };
            self.consensus.catch_up().await.map_err(unsure)?;
            record = self.lookup.find_record(id).await?;
        }
        let is_member = self.consensus.scheduler().may_use_reservation(id, &caller.user);
        let record = record.ok_or(ApiError::NoSuchJob(id))?;
        let is_manager = self.is_manager(caller, &record.resources.account);
        if !is_member && !is_manager && !self.auth.may_see(caller)(&record) {
            return Err(self
                .auth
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
        self.ensure_owner(caller, &record)?;
        Ok(record)
    }

    /// Returns a job's record if the caller is its owner, an admin, or a manager of its account.
    pub(crate) async fn cancellable_record(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<JobRecord, ApiError> {
        let record = self.record(caller, id).await?;
        if !self.is_manager(caller, &record.resources.account) {
            self.ensure_owner(caller, &record)?;
        } else if record.array.is_some()
            && !self.is_owner_or_admin(caller, &record)
            && !self.manages_every_task(caller, id)
        {
            return forbidden(format!(
                "some of the tasks of {id} are in another account, so name the tasks to cancel"
            ));
        }
        Ok(record)
    }

    pub(crate) fn is_owner_or_admin(&self, caller: &Caller, record: &JobRecord) -> bool {
        caller.user.owns(&record.user) || self.auth.is_admin(caller)
    }

    fn ensure_owner(&self, caller: &Caller, record: &JobRecord) -> Result<(), ApiError> {
        if !self.is_owner_or_admin(caller, record) {
            return forbidden(format!("job {} belongs to another user", record.id));
        }
        Ok(())
    }

    /// Builds job views that include the usage so far, as reported by the jobs' nodes.
    pub(crate) async fn live_views(&self, caller: &Caller, page: &[JobRecord]) -> Vec<JobView> {
        let totals =
            self.agent_queries.live_totals(page.iter().filter_map(running_attempt).collect()).await;
        let views = page.iter().map(|record| {
            let so_far = totals.get(&record.id).into_iter().flatten().map(|(_, usage)| *usage);
            JobView {
                usage: so_far.fold(record.usage, Usage::plus),
                ..self.view_for(caller, record)
            }
        });
        views.collect()
    }

    /// Builds a job's view for a caller. Another user's job is redacted, since its command is as
    /// private as its script.
    pub(crate) fn view_for(&self, caller: &Caller, record: &JobRecord) -> JobView {
        let view = self.job_view(record);
        if self.is_owner_or_admin(caller, record) {
            return view;
        }
        view.redacted()
    }

    fn job_view(&self, record: &JobRecord) -> JobView {
        let mut view = self.recorded_view(record);
        if record.state == JobState::Pending && record.reason.is_none() {
            let pending_reasons = self.estimates.pending_reasons();
            let why = pending_reasons.reasons.get(&record.id);
            view.reason = why.map(ToString::to_string);
            view.waits_for = why.map(|why| why.kind());
            view.waits_for_budget = why.is_some_and(|why| why.is_budget());
            // Without a quorum no job can start, and nobody knows for how long.
            if self.consensus.leader().is_some() {
                view.expected_start_at = self.estimates.expected_starts().get(&record.id).copied();
            }
        }
        if matches!(record.state, JobState::Running | JobState::Suspended)
            && let Some(deadline) =
                self.consensus.scheduler().jobs().get(&record.id).and_then(Job::deadline)
        {
            view.must_end_by = Some(deadline.at());
            view.reason.get_or_insert_with(|| {
                let by = deadline.at();
                format!("it must end by {by:.0}, before the reservation {}", deadline.reservation)
            });
        }
        if record.state == JobState::Pending {
            let scheduler = self.consensus.scheduler();
            let job = |id| scheduler.jobs().get(&id);
            view.after = scheduler.dependencies_of(record.id).copied().collect();
            if job(record.id).is_some_and(|job| job.is_held()) {
                let is_admin_hold = scheduler.is_held_by_admin(record.id);
                view.waits_for = Some(if is_admin_hold {
                    PendingReason::AdminHold
                } else {
                    PendingReason::Hold
                });
            }
        }
        view
    }

    /// Builds a job's view from its record, without the pending reason or start estimate.
    pub(crate) fn recorded_view(&self, record: &JobRecord) -> JobView {
        let mut holders = record.shares.iter().filter(|share| share.outcome.is_none());
        let silent = holders.find(|share| self.liveness.fresh_heartbeat(&share.node).is_none());
        let (state, reason) = match (record.state, silent) {
            // A job that Slurm runs keeps Slurm's state, since not all of its nodes need have
            // agents.
            (JobState::Running | JobState::Suspended, Some(NodeShare { node, .. }))
                if !record.is_external() =>
            {
                (JobState::Unreachable, Some(format!("{node} is not reporting")))
            }
            (state, _) => (state, record.reason.clone()),
        };
        let elapsed_seconds = record.elapsed_seconds(Timestamp::now());
        let nodes = record.nodes();
        let allocation = share_views(&record.shares);
        let earlier = record.past_attempts.iter().map(|attempt| EarlierAttempt {
            started_at: attempt.started_at,
            ended_at: attempt.ended_at,
            suspended_seconds: attempt.suspended_ms as f64 / 1000.0,
            allocation: share_views(&attempt.shares),
        });
        let earlier_attempts = earlier.collect();
        let signal = record.exit_code.filter(|_| record.was_signalled()).map(|code| code - 128);
        let requested = &record.resources;
        let is_ours = !record.is_external() && record.origin.is_none();
        let is_unconfined = is_ours && requested.cpus.is_none() && !requested.exclusive;
        let record = record.clone();
        JobView {
            id: record.id,
            name: record.name,
            user: record.user.name,
            partition: requested.partition.clone(),
            account: requested.account.clone(),
            array: record.array,
            attempt: record.attempt,
            url: self.urls.job(record.id),
            state,
            exit_code: record.exit_code,
            signal,
            reason,
            waits_for: None,
            waits_for_budget: false,
            is_private: false,
            after: Vec::new(),
            submitted_at: record.submitted_at,
            expected_start_at: None,
            must_end_by: None,
            started_at: record.started_at,
            ended_at: record.ended_at,
            elapsed_seconds,
            suspended_seconds: record.suspended_ms as f64 / 1000.0,
            command: record.command.to_string(),
            folder: record.dir.to_string(),
            output: record.output,
            errors: record.errors,
            containment: record.containment,
            placement: record.placement.as_ref().map(ToString::to_string),
            kind: record.placement.and_then(|placement| placement.kind).or(requested.kind),
            requested: RequestedResources {
                nodes: requested.nodes.unwrap_or(1).max(nodes.len() as u32),
                tasks: requested.counted_tasks(),
                cpus_per_task: record.cpus_per_task,
                max_cpus_per_task: requested.max_cpus,
                is_unconfined,
                memory_bytes: allocation
                    .iter()
                    .filter_map(|share| share.memory_bytes)
                    .max()
                    .or(requested.memory_bytes),
                memory_per_cpu_bytes: requested.memory_per_cpu_bytes,
                gpus: requested.gpus,
                time_seconds: requested.longest_time_seconds(),
                max_nodes: requested.node_range.map(|range| range.most),
                qos: Some(requested.qos.clone()).filter(|name| !name.is_empty()),
                licenses: requested.licenses.clone(),
                tmp_bytes: requested.tmp_bytes,
                features: requested.features.clone(),
                exclusive: requested.exclusive,
                on: requested.on.clone(),
                not_on: requested.not_on.clone(),
                not_before: requested.not_before,
                reservation: requested.reservation,
                workstations: requested.workstations,
                prefer_nodes: requested.prefer.clone(),
                near: requested.near,
                may_requeue: requested.requeue != Some(false),
                sends_mail: requested.mail.is_some(),
                mail_to: requested.mail.clone(),
                mail_on: mail_events(requested),
                slurm: requested.slurm.as_deref().cloned(),
            },
            nodes,
            allocation,
            usage: record.usage,
            earlier_attempts,
            changes: record.changes,
            origin: record.origin.map(|origin| *origin),
            slurm_id: record.slurm_id,
            finding_labels: None,
            analysis: None,
        }
    }
}
