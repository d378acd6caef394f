//! Handles read requests about jobs: lists, profiles, series, scripts and output.

use std::collections::{BTreeMap, BTreeSet};

use anthill_collector::{Patience, ProfileInput, truncated_script};
use anthill_protocol::api::profile::Series;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::log_text::plain_text;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::{ApiError, Query};
use anthill_protocol::{JobId, Name};
use anthill_scheduler::Scheduler;

use super::Api;
use crate::auth::caller::Caller;
use crate::jobs::visibility::is_in_public_queue;

/// The jobs in the queue that a filter may match, newest first. Those that have started are found
/// through their nodes, so that listing them takes no longer when many jobs wait.
fn candidates<'a>(
    scheduler: &'a Scheduler,
    filter: &JobFilter,
) -> Box<dyn Iterator<Item = &'a JobRecord> + 'a> {
    let ids = filter.ids();
    let wants_started =
        filter.state.is_some_and(|state| state != JobState::Pending && !state.is_finished());
    // Slurm's jobs can run on nodes that have no agent.
    if !wants_started || scheduler.slurm_mirror().is_some() {
        return Box::new(scheduler.jobs().range(ids).rev().map(|(_, job)| &job.record));
    }
    let started = scheduler.nodes().values().flat_map(|node| node.holdings.keys());
    let started = BTreeSet::from_iter(started.filter(|id| ids.contains(*id)));
    Box::new(started.into_iter().rev().filter_map(|id| Some(&scheduler.jobs().get(id)?.record)))
}

impl Api {
    pub(crate) async fn jobs(
        &self,
        caller: &Caller,
        mut filter: JobFilter,
    ) -> Result<Vec<JobView>, ApiError> {
        self.resolve_finding(&mut filter.finding)?;
        if filter.finding.is_some() {
            self.await_assessments(caller, |_| true).await?;
        }
        let unrestricted = filter.clone();
        filter.viewer = self.views.viewer(caller);
        let mut records: BTreeMap<JobId, JobRecord> = {
            let scheduler = self.consensus.scheduler();
            let records = candidates(&scheduler, &filter);
            let shows_others = filter.includes_others
                && filter.name.is_none()
                && scheduler.rules().policy.public_queue;
            let wanted = records.filter(|record| {
                let is_public = shows_others && is_in_public_queue(record);
                let applicable = if is_public { &unrestricted } else { &filter };
                applicable.matches_record(record)
            });
            filter
                .page(wanted, |record| record.id)
                .map(|record| (record.id, record.clone()))
                .collect()
        };
        if filter.wants_finished() {
            // Read the unpublished records before history, since a record leaves that list only
            // once history has it.
            let unpublished = self.consensus.unpublished_jobs();
            let known: BTreeSet<JobId> = unpublished.iter().map(|job| job.record.id).collect();
            let newest_first = unpublished.iter().rev().map(|job| &job.record);
            let wanted = newest_first
                .filter(|job| filter.ids().contains(&job.id) && filter.matches_record(job));
            let newer: Vec<JobRecord> = filter.page(wanted, |job| job.id).cloned().collect();
            for record in newer.into_iter().chain(self.history.jobs(filter.clone(), known).await?) {
                if records.get(&record.id).is_none_or(|known| known.revision < record.revision) {
                    records.insert(record.id, self.lookup.fail_if_lost(record));
                }
            }
        }
        let mut page: Vec<JobRecord> =
            filter.page(records.into_values().rev(), |job| job.id).collect();
        for task in page.iter_mut().filter(|job| filter.folds_arrays && job.id.index().is_some()) {
            let array = task.id.submission();
            if filter.viewer.as_ref().is_some_and(|viewer| !viewer.sees_record(task)) {
                *task = self.lookup.find_record(array).await?.ok_or(ApiError::NoSuchJob(array))?;
                continue;
            }
            match self.views.record(caller, array).await {
                // A manager may see a task that was moved to their account, but not its array.
                Err(ApiError::NoSuchJob(_) | ApiError::Forbidden(_)) if filter.viewer.is_some() => {
                }
                record => *task = record?,
            }
        }
        self.usage_reporter.fill_in_just_ended(&mut page).await?;
        let mut views =
            self.views.listed_views(caller, filter.viewer.as_ref(), page, filter.is_live).await;
        if filter.includes_findings || filter.finding.is_some() {
            self.add_finding_labels(&mut views).await?;
        }
        Ok(views)
    }

    pub(crate) async fn profile_input(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<ProfileInput, ApiError> {
        self.input_for(caller, self.views.record(caller, id).await?, Patience::Brief).await
    }

    /// Gathers what the analysis of a job needs from its nodes, for a caller who may see the job.
    pub(super) async fn input_for(
        &self,
        caller: &Caller,
        record: JobRecord,
        patience: Patience,
    ) -> Result<ProfileInput, ApiError> {
        let (live, stacks) = tokio::join!(
            self.agent_queries.live_attempt_profiles(&record, usize::MAX, false),
            self.job_stacks(&record, patience),
        );
        Ok(ProfileInput {
            view: self.views.view_for(caller, &record),
            admission: self.views.admission(&record),
            node_cpus: self.views.node_cpus(&record),
            may_see_names: self.may_see_names(caller, &record),
            stacks: stacks?,
            attempt_profiles: live.attempt_profiles,
            are_steps_missing: live.are_steps_missing,
            record,
        })
    }

    /// Returns a job's script, which is empty for a job that ran a command.
    pub(crate) async fn script(&self, caller: &Caller, id: JobId) -> Result<String, ApiError> {
        self.views.own_record(caller, id).await?;
        let queued = self
            .consensus
            .scheduler()
            .program(id)
            .map(|program| program.script.as_deref().map(truncated_script));
        Ok(match queued {
            Some(script) => script,
            None => self.history.script(id).await?,
        }
        .unwrap_or_default())
    }

    pub(crate) async fn output(&self, caller: &Caller, id: JobId) -> Result<String, ApiError> {
        let record = self.views.own_record(caller, id).await?;
        let mut attempt_profiles =
            self.agent_queries.live_attempt_profiles(&record, 1, true).await.attempt_profiles;
        attempt_profiles.extend(self.history.attempt_profiles(&record, 1).await?);
        let tail = attempt_profiles.pop().and_then(|(_, profile)| profile.output_tail);
        // A supervisor of release 0.1 left control codes in the text.
        Ok(plain_text(&tail.unwrap_or_default()))
    }

    pub(crate) async fn query(
        &self,
        caller: &Caller,
        query: Query,
    ) -> Result<Vec<Series>, ApiError> {
        let job = match query.job {
            Some(id) => Some(self.views.record(caller, id).await?),
            None => None,
        };
        let settings = self.mesh.settings();
        let mut nodes: Vec<Name> = match &job {
            Some(job) => job.nodes(),
            None => settings.nodes.keys().chain(&settings.former_nodes).cloned().collect(),
        };
        if let Some(node) = &query.node {
            nodes.retain(|name| name == node);
            match &job {
                _ if !nodes.is_empty() => {}
                Some(job) => {
                    return Err(ApiError::Invalid(format!("job {} has not run on {node}", job.id)));
                }
                None => return Err(ApiError::NoSuchNode(node.clone())),
            }
        }
        let mut series = self.query_engine.query(&query, &nodes, job.as_ref()).await?;
        if job.is_none() && query.node.is_none() {
            let has_samples = |one: &Series| one.points.values().any(|value| value.is_some());
            series.retain(|one| settings.nodes.contains_key(&one.node) || has_samples(one));
        }
        Ok(series)
    }
}
