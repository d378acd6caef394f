//! What a caller may read of jobs: lists, profiles, series, scripts, output and usage.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anthill_collector::{Present, Subject, is_wide, shown_script};
use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::profile::Series;
use anthill_protocol::request::{Query, Refusal};
use anthill_protocol::search::JobFilter;
use anthill_protocol::usage::{UsageQuery, UsageReport};
use anthill_protocol::view::JobView;
use anthill_protocol::{AttemptId, JobId, Name};

use crate::{Bridge, Caller};

const PREPARE_EVERY: Duration = Duration::from_secs(30);

fn if_running(job: &JobRecord) -> Option<(AttemptId, Vec<Name>)> {
    (!job.shares.is_empty() && !job.state.is_finished()).then(|| (job.attempt_id(), job.nodes()))
}

impl Bridge {
    /// Narrows a filter on users to those whom the caller may see. False if that leaves nobody.
    fn narrow(&self, caller: &Caller, user: &mut Option<String>, uid: &mut Option<u32>) -> bool {
        if self.sees_all(caller) {
            return true;
        }
        *uid = Some(caller.user.uid);
        *user.get_or_insert_with(|| caller.user.name.clone()) == caller.user.name
    }

    pub(crate) async fn jobs(
        &self,
        caller: &Caller,
        mut filter: JobFilter,
    ) -> Result<Vec<JobView>, Refusal> {
        if !self.narrow(caller, &mut filter.user, &mut filter.uid) {
            return Ok(Vec::new());
        }
        let mut records: BTreeMap<JobId, JobRecord> = {
            let scheduler = self.decisions.scheduler();
            let records = scheduler.jobs().range(filter.ids()).rev().map(|(_, job)| &job.record);
            let wanted = records.filter(|record| filter.selects_record(record));
            filter
                .page(wanted, |record| record.id)
                .map(|record| (record.id, record.clone()))
                .collect()
        };
        if filter.wants_finished() {
            // Taken first, since a record leaves it only once history has it.
            let unpublished = self.decisions.unpublished_jobs();
            let known: BTreeSet<JobId> = unpublished.iter().map(|job| job.record.id).collect();
            let newest_first = unpublished.iter().rev().map(|job| &job.record);
            let wanted = newest_first
                .filter(|job| filter.ids().contains(&job.id) && filter.selects_record(job));
            let newer: Vec<JobRecord> = filter.page(wanted, |job| job.id).cloned().collect();
            for record in newer.into_iter().chain(self.history.jobs(filter.clone(), known).await?) {
                if records.get(&record.id).is_none_or(|known| known.revision < record.revision) {
                    records.insert(record.id, self.unless_lost(record));
                }
            }
        }
        let mut page: Vec<JobRecord> =
            filter.page(records.into_values().rev(), |job| job.id).collect();
        for task in page.iter_mut().filter(|job| filter.folds_arrays && job.id.index().is_some()) {
            *task = self.record(caller, task.id.submission()).await?;
        }
        self.history.fill_in_just_ended(&mut page).await?;
        if filter.is_live {
            return Ok(self.live_views(caller, &page).await);
        }
        Ok(page.iter().map(|record| self.view_for(caller, record)).collect())
    }

    /// Each with what its nodes say that it has used so far.
    pub(crate) async fn live_views(&self, caller: &Caller, page: &[JobRecord]) -> Vec<JobView> {
        let totals = self.live_totals(page.iter().filter_map(if_running).collect()).await;
        let views = page.iter().map(|record| {
            let so_far = totals.get(&record.id).into_iter().flatten().map(|(_, usage)| *usage);
            JobView {
                usage: so_far.fold(record.usage, Usage::plus),
                ..self.view_for(caller, record)
            }
        });
        views.collect()
    }

    pub(crate) async fn subject(&self, caller: &Caller, id: JobId) -> Result<Subject, Refusal> {
        let record = self.record(caller, id).await?;
        let dossiers = self.live_dossiers(&record, usize::MAX, false).await;
        Ok(Subject { view: self.view_for(caller, &record), record, dossiers })
    }

    /// Empty for a job that was a command.
    pub(crate) async fn script(&self, caller: &Caller, id: JobId) -> Result<String, Refusal> {
        self.own_record(caller, id).await?;
        let queued = self
            .decisions
            .scheduler()
            .program(id)
            .map(|program| program.script.as_deref().map(shown_script));
        Ok(match queued {
            Some(script) => script,
            None => self.history.script(id).await?,
        }
        .unwrap_or_default())
    }

    pub(crate) async fn output(&self, caller: &Caller, id: JobId) -> Result<String, Refusal> {
        let record = self.own_record(caller, id).await?;
        let mut dossiers = self.live_dossiers(&record, 1, true).await;
        dossiers.extend(self.history.dossiers(&record, 1).await?);
        Ok(dossiers.pop().and_then(|(_, dossier)| dossier.output_tail).unwrap_or_default())
    }

    pub(crate) async fn usage(
        &self,
        caller: &Caller,
        mut query: UsageQuery,
    ) -> Result<UsageReport, Refusal> {
        if !self.narrow(caller, &mut query.user, &mut query.uid) {
            return Ok(UsageReport::default());
        }
        let (mut present, running) = (Present::default(), {
            let scheduler = self.decisions.scheduler();
            scheduler.jobs().values().filter_map(|job| if_running(&job.record)).collect()
        });
        // On a full disk, the report is a moment behind.
        let _ = self.publish().await;
        let _ = self.end_lost_jobs().await;
        present.running = self.live_totals(running).await;
        {
            let scheduler = self.decisions.scheduler();
            present.nodes = scheduler
                .nodes()
                .iter()
                .map(|(name, node)| (name.clone(), node.inventory.offered_cpus.into()))
                .collect();
            for (name, partition) in &scheduler.rules().partitions {
                let cpus = present
                    .nodes
                    .iter()
                    .filter(|(node, _)| partition.has(node))
                    .map(|(_, cpus)| cpus);
                present.partitions.insert(name.clone(), cpus.sum());
            }
        }
        self.history.usage(query, present).await
    }

    pub(crate) async fn prepare_profiles(&self) -> Infallible {
        loop {
            tokio::time::sleep(PREPARE_EVERY).await;
            let wide: Vec<JobRecord> = {
                let scheduler = self.decisions.scheduler();
                let records = scheduler.jobs().values().map(|job| &job.record);
                records.filter(|job| is_wide(job) && !job.state.is_finished()).cloned().collect()
            };
            for job in wide {
                // Whoever opens its page is told.
                let _ = self.history.prepare(&job).await;
            }
        }
    }

    pub(crate) async fn query(
        &self,
        caller: &Caller,
        query: Query,
    ) -> Result<Vec<Series>, Refusal> {
        let job = match query.job {
            Some(id) => Some(self.record(caller, id).await?),
            None => None,
        };
        let settings = self.settings();
        let mut nodes: Vec<Name> = match &job {
            Some(job) => job.nodes(),
            None => settings.nodes.keys().chain(&settings.former_nodes).cloned().collect(),
        };
        if let Some(node) = &query.node {
            nodes.retain(|name| name == node);
            match &job {
                _ if !nodes.is_empty() => {}
                Some(job) => {
                    return Err(Refusal::Invalid(format!("job {} has not run on {node}", job.id)));
                }
                None => return Err(Refusal::NoSuchNode(node.clone())),
            }
        }
        let mut series = self.history.query(&query, &nodes, job.as_ref()).await?;
        if job.is_none() && query.node.is_none() {
            let has_samples = |one: &Series| one.points.values().any(|value| value.is_some());
            series.retain(|one| settings.nodes.contains_key(&one.node) || has_samples(one));
        }
        Ok(series)
    }
}
