//! Puts the samples of all a job's nodes on one clock, that of its first node.
//!
//! Each node timestamps its own samples. A running job's skews come from its nodes' heartbeats. A
//! finished job's are in its record, since the clocks may have been corrected in the meantime.
//! All skews are measured against the median of the collectors' clocks.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::Name;
use anthill_protocol::api::status::TOLERATED_SKEW_SECONDS;
use anthill_protocol::job::{JobRecord, NodeShare};
use serde::{Deserialize, Serialize};

use super::QueryEngine;
use super::grid::shifted;
use super::scatter_gather::NodeBlocks;
use crate::error::Result;
use crate::storage::read_request::SeriesFilter;

/// How many seconds each node's clock is ahead of a job's clock. Nodes that agree are left out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ClockShifts(BTreeMap<Name, i64>);

impl ClockShifts {
    pub(crate) fn of(&self, node: &Name) -> i64 {
        self.0.get(node).copied().unwrap_or(0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the two differ by more than rounding can explain.
    pub(crate) fn differ_from(&self, other: &Self) -> bool {
        self.0.keys().chain(other.0.keys()).any(|node| self.of(node).abs_diff(other.of(node)) > 1)
    }
}

impl QueryEngine {
    /// Gives each lost outcome that has no skew the last known skew of its node.
    pub(crate) fn fill_in_lost_skews(&self, job: &mut JobRecord) {
        let earlier = job.past_attempts.iter_mut().flat_map(|past| &mut past.shares);
        for NodeShare { node, outcome, .. } in earlier.chain(&mut job.shares) {
            if let Some(end) = outcome
                && end.is_lost()
                && end.clock_skew_seconds.is_none()
            {
                end.clock_skew_seconds = self.mesh.node_skew_seconds(node);
            }
        }
    }

    pub(crate) fn clock_shifts(&self, job: &JobRecord) -> ClockShifts {
        let skew_of = |share: &NodeShare| match &share.outcome {
            Some(outcome) => outcome.clock_skew_seconds,
            None => self.mesh.node_skew_seconds(&share.node),
        };
        let job_skew = job.shares.first().and_then(|first| {
            // If no supervisor reported a finished job's end, the job's times come from the
            // collectors' clock, and so have no skew.
            let is_lost = first.outcome.as_ref().is_some_and(|end| end.started_at.is_none());
            let has_collectors_times = job.ended_at.is_some() && (is_lost || job.is_external());
            if has_collectors_times { Some(0) } else { skew_of(first) }
        });
        let shifts = job.shares.iter().filter_map(|share| {
            let shift = skew_of(share)?.checked_sub(job_skew?)?;
            let is_wrong = shift.unsigned_abs() > TOLERATED_SKEW_SECONDS as u64;
            is_wrong.then(|| (share.node.clone(), shift))
        });
        ClockShifts(shifts.collect())
    }

    /// Like [`Self::gather`], but `seconds` are by a job's clock.
    pub(crate) async fn gather_aligned(
        &self,
        nodes: &[Name],
        wanted: &SeriesFilter,
        seconds: &Range<i64>,
        shifts: &ClockShifts,
    ) -> Result<Vec<NodeBlocks>> {
        let mut all = Vec::new();
        for nodes in nodes.chunk_by(|a, b| shifts.of(a) == shifts.of(b)) {
            let clock_shift = shifts.of(&nodes[0]);
            let gathered = self.gather(nodes, wanted, &shifted(seconds, clock_shift)).await?;
            all.extend(gathered.into_iter().map(|one| NodeBlocks { clock_shift, ..one }));
        }
        Ok(all)
    }
}
