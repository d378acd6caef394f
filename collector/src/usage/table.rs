//! One table of a report: sums the jobs by key, and keeps the rows that were asked for.

use std::cmp::Ordering;
use std::ops::Range;

use anthill_protocol::JobId;
use anthill_protocol::api::usage::{Grouping, Groupings, UsageOrder, UsageTable};
use rustc_hash::FxHashMap;

use super::UsagePass;
use super::capacity::Capacities;
use super::keys::Key;
use super::pieces::{Piece, as_one_job};
use super::sum::UsageSum;
use super::top_list::TopList;
use crate::storage::assessment_index::FindingFilter;
use crate::storage::job_index::IndexedJob;

type Row = (Key, UsageSum);
type RowOrder<'a> = Box<dyn Fn(&Row, &Row) -> Ordering + 'a>;

/// Which of a table's rows are wanted.
pub(super) struct Selection {
    pub(super) sort: UsageOrder,
    /// Whether rows are sorted by period first, and by `sort` only within each period.
    pub(super) is_period_first: bool,
    pub(super) places: Range<usize>,
}

impl Selection {
    pub(super) fn top(count: usize, sort: UsageOrder) -> Self {
        Self { sort, is_period_first: false, places: 0..count }
    }
}

/// One job's part in one period.
pub(super) struct JobInPeriod<'a> {
    pub(super) id: JobId,
    pub(super) entry: &'a IndexedJob,
    pub(super) period: usize,
    pub(super) pieces: &'a mut [Piece],
    /// Set if the job started in the period.
    pub(super) wait: Option<f64>,
    pub(super) sum: UsageSum,
}

pub(super) struct Table<'a> {
    pass: &'a UsagePass<'a>,
    by: Groupings,
    finding: FindingFilter,
    /// The rows to which further jobs may add. A table by job has none.
    groups: FxHashMap<Key, UsageSum>,
    /// For each selection, how many of the best rows it skips, and the best rows up to its end.
    selections: Vec<(usize, TopList<Row, RowOrder<'a>>)>,
}

impl<'a> Table<'a> {
    pub(super) fn new(
        pass: &'a UsagePass<'a>,
        by: Groupings,
        finding: FindingFilter,
        selections: impl IntoIterator<Item = Selection>,
    ) -> Self {
        let list = |Selection { sort, is_period_first, places }| {
            let order: RowOrder<'a> = Box::new(move |(a, ours): &Row, (b, theirs): &Row| {
                let by_period = if is_period_first { a.0.cmp(&b.0) } else { Ordering::Equal };
                by_period
                    .then(theirs.weight(sort).total_cmp(&ours.weight(sort)))
                    .then_with(|| pass.compare_keys(by, a, b))
            });
            (places.start, TopList::new(places.end, order))
        };
        let selections = selections.into_iter().map(list).collect();
        Self { pass, by, finding, groups: FxHashMap::default(), selections }
    }

    pub(super) fn add(&mut self, job: &mut JobInPeriod) {
        if !self.finding.matches(job.entry.assessment.as_deref()) {
            return;
        }
        let Self { pass, by, .. } = *self;
        let JobInPeriod { id, entry, period, wait, .. } = *job;
        let key = |node| (period, pass.key_of(by, id, entry, node));
        if !by.contains(Grouping::Node) {
            return self.add_row(key(job.pieces[0].node), &job.sum);
        }
        job.pieces.sort_by_key(|piece| piece.node);
        for on_node in job.pieces.chunk_by(|a, b| a.node == b.node) {
            self.add_row(key(on_node[0].node), &as_one_job(on_node, wait));
        }
    }

    fn add_row(&mut self, key: Key, sum: &UsageSum) {
        if self.by.contains(Grouping::Job) {
            self.offer(&(key, *sum));
        } else {
            self.groups.entry(key).or_insert(UsageSum::NONE).add(sum);
        }
    }

    fn offer(&mut self, row: &Row) {
        for (_, list) in &mut self.selections {
            list.offer(row);
        }
    }

    pub(super) fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// How many rows a table by job has so far.
    pub(super) fn job_row_count(&self) -> usize {
        self.selections.first().map_or(0, |(_, list)| list.offered())
    }

    /// Returns the rows of each selection, in order of period.
    pub(super) fn finish(mut self, capacities: &Capacities) -> Vec<UsageTable> {
        for row in std::mem::take(&mut self.groups) {
            self.offer(&row);
        }
        let Self { pass, by, selections, .. } = self;
        let finished = selections.into_iter().map(|(skipped, list)| {
            let all = list.offered();
            let mut rows = Vec::from_iter(list.into_sorted().into_iter().skip(skipped));
            rows.sort_by_key(|((period, _), _)| *period);
            UsageTable {
                omitted_rows: (all - rows.len()) as u64,
                rows: rows
                    .iter()
                    .map(|(key, sum)| pass.keyed_row(by, *key, sum, capacities))
                    .collect(),
            }
        });
        finished.collect()
    }
}
