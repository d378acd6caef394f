//! Makes a report's totals and tables in one pass over its jobs.

use anthill_protocol::JobId;
use anthill_protocol::api::usage::{
    Grouping, Groupings, JobColumns, UsageOrder, UsageReport, UsageRow,
};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use super::UsagePass;
use super::capacity::{Capacities, Capacity};
use super::keys::Key;
use super::pieces::as_one_job;
use super::splitting::SampledCurves;
use super::sum::UsageSum;
use super::table::{JobInPeriod, Selection, Table};
use crate::storage::assessment_index::FindingFilter;
use crate::storage::job_index::Symbol;

/// The most rows in one answer. A longer report by job is paginated.
const MAX_ROWS: usize = 50_000;
const DEFAULT_TOP_JOBS: usize = 100;
const MOST_WASTEFUL_ROWS: usize = 5;
const MAX_GROUPED_ROWS: usize = 400_000;

impl UsagePass<'_> {
    /// The rows that the query asks for, unless it asks for all.
    fn selection(&self) -> Option<Selection> {
        let sort = self.query.sort;
        if let Some(places) = self.query.page.clone() {
            return Some(Selection { sort, is_period_first: true, places });
        }
        let ranks_jobs = self.query.groupings().contains(Grouping::Job) && sort != UsageOrder::Key;
        let top = self.query.top.or(ranks_jobs.then_some(DEFAULT_TOP_JOBS))?;
        Some(Selection::top(top.min(MAX_ROWS), sort))
    }

    /// The main table, and then the extra ones.
    fn tables(&self) -> Vec<Table<'_>> {
        let query = self.query;
        let rows = self.selection().unwrap_or(Selection::top(usize::MAX, query.sort));
        let most_wasteful = Selection::top(MOST_WASTEFUL_ROWS, UsageOrder::Wasted);
        let selections = [Some(rows), query.lists_most_wasteful.then_some(most_wasteful)];
        let selections = selections.into_iter().flatten();
        let main = Table::new(self, query.groupings(), FindingFilter::Off, selections);
        let extra = query.extra_tables.iter().map(|table| {
            let finding =
                if table.requires_finding { FindingFilter::Any } else { FindingFilter::Off };
            Table::new(self, table.by, finding, [Selection::top(table.top.into(), table.sort)])
        });
        std::iter::once(main).chain(extra).collect()
    }

    pub(super) fn report(&self, sampled: &SampledCurves) -> Result<UsageReport, ApiError> {
        let wants_all_rows = self.selection().is_none();
        let mut totals = vec![UsageSum::NONE; self.calendar.labels.len()];
        let mut tables = self.tables();
        let mut all_pieces = Vec::new();
        let mut next = None;
        for (id, entry) in self.jobs() {
            if wants_all_rows && tables[0].job_row_count() >= MAX_ROWS {
                next = Some(id);
                break;
            }
            self.split(id, entry, sampled, &mut all_pieces);
            let first_period =
                entry.parts.first().and_then(|part| self.calendar.period_of(part.start_ms));
            for pieces in all_pieces.chunk_by_mut(|a, b| a.period == b.period) {
                let period = pieces[0].period;
                let wait = (first_period == Some(period))
                    .then(|| entry.wait_seconds().unwrap_or(f64::NAN));
                let sum = as_one_job(pieces, wait);
                totals[period].add(&sum);
                let mut job = JobInPeriod { id, entry, period, pieces, wait, sum };
                for table in &mut tables {
                    table.add(&mut job);
                }
            }
            if tables.iter().map(Table::group_count).sum::<usize>() > MAX_GROUPED_ROWS {
                return Err(ApiError::Invalid(format!(
                    "the report would have over {MAX_GROUPED_ROWS} rows; ask for fewer periods, fewer keys \
                     or a shorter range"
                )));
            }
        }

        let capacities = Capacities::new(self);
        let totals = totals
            .iter()
            .enumerate()
            .map(|(period, sum)| self.row("total".into(), period, sum, Some(&capacities.cluster)));
        let mut finished = tables.into_iter().flat_map(|table| table.finish(&capacities));
        let main = finished.next().unwrap_or_default();
        let most_wasteful = if self.query.lists_most_wasteful { finished.next() } else { None };
        Ok(UsageReport {
            rows: main.rows,
            omitted_rows: main.omitted_rows,
            most_wasteful: most_wasteful.unwrap_or_default().rows,
            extra_tables: finished.collect(),
            totals: totals.collect(),
            zone: self.zone.clone(),
            cpus: self.live.nodes.values().sum(),
            next,
            is_restricted: false,
        })
    }

    fn row(
        &self,
        key: String,
        period: usize,
        sum: &UsageSum,
        capacity: Option<&Capacity>,
    ) -> UsageRow {
        let (from_ms, to_ms) = self.calendar.bounds_ms(period);
        let until_now = (from_ms, to_ms.min(self.lifetime_ms.1));
        let offered = capacity.map_or(0.0, |capacity| capacity.cpu_seconds(until_now));
        sum.row(key, self.calendar.labels[period].clone(), offered)
    }

    pub(super) fn keyed_row(
        &self,
        groupings: Groupings,
        (period, values): Key,
        sum: &UsageSum,
        capacities: &Capacities,
    ) -> UsageRow {
        let keys = Vec::from_iter(groupings.iter().zip(values));
        let value_of = |wanted| keys.iter().find(|(by, _)| *by == wanted).map(|(_, value)| *value);
        let name_of = |by| value_of(by).map(|value| self.index.names.text(value as Symbol));
        let capacity = match (name_of(Grouping::Node), name_of(Grouping::Partition)) {
            (Some(node), _) => capacities.nodes.get(node),
            (None, Some(partition)) => capacities.partitions.get(partition),
            (None, None) => Some(&capacities.cluster),
        };
        let labels = Vec::from_iter(keys.iter().map(|&(by, value)| self.label(by, value)));
        let mut row = self.row(labels.join("/"), period, sum, capacity);
        row.job = value_of(Grouping::Job).and_then(|key| self.job_columns(JobId::from_key(key)));
        if keys.len() > 1 {
            row.keys = keys.iter().map(|(by, _)| by.to_string()).zip(labels).collect();
        }
        row
    }

    fn job_columns(&self, id: JobId) -> Option<JobColumns> {
        let entry = self.index.jobs.get(&id)?;
        let text = |symbol| self.index.names.text(symbol).to_owned();
        let last = entry.parts.iter().rev().find_map(|part| self.as_of_now(id, part))?;
        let with_it = entry.parts.iter().filter(|part| part.start_ms == last.start_ms);
        Some(JobColumns {
            name: text(entry.name),
            user: text(entry.user),
            account: text(entry.account),
            partition: text(entry.partition),
            state: entry.state,
            submitted_at: Timestamp::from_millisecond(entry.submitted_ms).ok()?,
            started_at: Timestamp::from_millisecond(last.start_ms).ok()?,
            elapsed_seconds: (last.end_ms - last.start_ms - last.suspended_ms).max(0) as f64 / 1e3,
            cpus: with_it.map(|part| u64::from(part.cpus)).sum(),
            time_limit_seconds: (entry.time_limit_seconds > 0)
                .then_some(entry.time_limit_seconds.into()),
        })
    }
}
