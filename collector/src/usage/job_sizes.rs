//! Totals the CPU time of a period's jobs by their account and size.

use std::collections::{HashMap, HashSet};

use anthill_protocol::api::search::Viewer;
use anthill_protocol::api::usage::UsageQuery;
use anthill_protocol::api::utilization::{JobSizeQuery, JobSizeRow};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use super::splitting::SampledCurves;
use super::{LiveUsage, UsagePass, UsageReporter};
use crate::storage::job_index::Symbol;

impl UsageReporter {
    /// Returns a row for each account and size among the jobs that `viewer` may see, in no order.
    pub async fn job_sizes(
        &self,
        wanted: JobSizeQuery,
        viewer: Option<Viewer>,
        live: LiveUsage,
    ) -> Result<Vec<JobSizeRow>, ApiError> {
        // This also corrects the ends of lost jobs. If the disk is full, the report is made without
        // those corrections.
        let _ = self.fill_in_unmeasured().await;
        let [from, to] = [wanted.period.start, wanted.period.end].map(Some);
        let query = UsageQuery { from, to, viewer, ..UsageQuery::default() };
        self.with_curves(query, live, Timestamp::now(), move |pass, sampled| {
            Ok(pass.job_sizes(&wanted, sampled))
        })
        .await
    }
}

impl UsagePass<'_> {
    fn job_sizes(&self, wanted: &JobSizeQuery, sampled: &SampledCurves) -> Vec<JobSizeRow> {
        let lists = [&wanted.users, &wanted.accounts, &wanted.partitions].map(|names| {
            let symbols = names.iter().filter_map(|name| self.index.names.find(name));
            (!names.is_empty()).then(|| symbols.collect::<HashSet<Symbol>>())
        });
        let mut totals = HashMap::<(Symbol, u64), (u64, f64)>::new();
        let mut pieces = Vec::new();
        for (id, entry) in self.jobs() {
            let mut owners = lists.iter().zip([entry.user, entry.account, entry.partition]);
            if !owners.all(|(list, own)| list.as_ref().is_none_or(|list| list.contains(&own))) {
                continue;
            }
            self.split(id, entry, sampled, &mut pieces);
            let Some(last) = entry.parts.last().filter(|_| !pieces.is_empty()) else { continue };
            let last_attempt = entry.parts.iter().filter(|part| part.start_ms == last.start_ms);
            let cpus = last_attempt.map(|part| u64::from(part.cpus)).sum();
            let (jobs, seconds) = totals.entry((entry.account, cpus)).or_default();
            *jobs += 1;
            *seconds += pieces.iter().map(|piece| piece.sum.allocated).sum::<f64>();
        }
        let rows = totals.into_iter().map(|((account, cpus), (jobs, cpu_seconds_allocated))| {
            let account = self.index.names.text(account).into();
            JobSizeRow { account, cpus, jobs, cpu_seconds_allocated }
        });
        rows.collect()
    }
}
