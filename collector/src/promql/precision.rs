//! Says when an answer from overviews or rollups may differ from the one that the samples would give.

use anthill_promql::{Selection, Statistic};

use super::samples::{BUCKET_MS, NodeRows};
use crate::storage::decoded_block::BlockKind;

const THINNED: &str = "the range is too long to read every sample, or its samples have expired, so \
    the result comes from samples five minutes apart";
const ROLLED_UP: &str = "some samples of this range have expired, so the result comes from rollups, \
    which have one value for every five minutes";
const SHORT_JOBS: &str = "some of the result comes from values five minutes apart, so it is \
    inexact for the first and last minutes of each job, and can miss short jobs";

/// The warning, if any, for one node's rows.
pub(super) fn of_rows(selection: &Selection, rows: &NodeRows) -> Option<&'static str> {
    let &Selection { step_ms, window_ms, statistic, .. } = selection;
    let is_coarse = step_ms >= BUCKET_MS || window_ms > BUCKET_MS;
    let (overviews_suffice, rollups_suffice) = match statistic {
        Statistic::Current | Statistic::Last | Statistic::Increase => (is_coarse, is_coarse),
        Statistic::Minimum | Statistic::Maximum | Statistic::Mean => {
            (false, window_ms >= BUCKET_MS)
        }
        Statistic::All => (false, false),
    };
    if !overviews_suffice && rows.has(BlockKind::Overview) {
        return Some(THINNED);
    }
    (!rollups_suffice && rows.has(BlockKind::Rollup)).then_some(ROLLED_UP)
}

/// The further warning, if any, for a selector of jobs' metrics. It does not depend on which jobs
/// ran, because the caller may not be allowed to know that.
pub(super) fn of_jobs(selection: &Selection, rows: &NodeRows) -> Option<&'static str> {
    let is_exact =
        matches!(selection.statistic, Statistic::Current | Statistic::Minimum | Statistic::Maximum);
    let is_thinned = rows.has(BlockKind::Overview) || rows.has(BlockKind::Rollup);
    (is_thinned && !is_exact).then_some(SHORT_JOBS)
}
