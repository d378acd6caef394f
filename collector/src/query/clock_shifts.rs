//! Puts the samples of all a job's nodes on one clock, that of its first node.
//!
//! Each node timestamps its own samples. A running job's skews come from its nodes' heartbeats. A
//! finished job's are in its record, since the clocks may have been corrected in the meantime.
//! All skews are measured against the median of the collectors' clocks. If a node's clock was set
//! during the job, its earlier samples are first moved onto its latest clock.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::Name;
use anthill_protocol::api::status::TOLERATED_SKEW_SECONDS;
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::job::{JobRecord, NodeShare};
use serde::{Deserialize, Serialize};

use super::QueryEngine;
use super::grid::shifted;
use super::scatter_gather::NodeBlocks;
use crate::error::Result;
use crate::storage::read_request::SeriesFilter;

/// The corrections for the clocks of a job's nodes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ClockShifts {
    /// How many seconds each node's clock is ahead of the job's. Nodes that agree are left out.
    ahead: BTreeMap<Name, i64>,
    steps: BTreeMap<Name, Vec<ClockStep>>,
}

impl ClockShifts {
    pub(crate) fn of(&self, node: &Name) -> i64 {
        self.ahead.get(node).copied().unwrap_or(0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ahead.is_empty() && self.steps.is_empty()
    }

    /// Whether the two differ by more than rounding can explain.
    pub(crate) fn differ_from(&self, other: &Self) -> bool {
        let mut nodes = self.ahead.keys().chain(other.ahead.keys());
        self.steps != other.steps || nodes.any(|node| self.of(node).abs_diff(other.of(node)) > 1)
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
        ClockShifts { ahead: shifts.collect(), steps: job.clock_steps.clone() }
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
        let clock = |node: &Name| (shifts.of(node), shifts.steps.get(node));
        for nodes in nodes.chunk_by(|a, b| clock(a) == clock(b)) {
            let (clock_shift, steps) = clock(&nodes[0]);
            let steps = steps.cloned().unwrap_or_default();
            let mut on_node = shifted(seconds, clock_shift);
            let mut gathered = self.gather(nodes, wanted, &on_node).await?;
            for step in steps.iter().rev() {
                on_node = shifted(&on_node, -step.seconds);
                let earlier = self.gather(nodes, wanted, &on_node).await?;
                for (later, earlier) in gathered.iter_mut().zip(earlier) {
                    later.add(earlier);
                }
            }
            let corrected = |one| NodeBlocks { clock_shift, clock_steps: steps.clone(), ..one };
            all.extend(gathered.into_iter().map(corrected));
        }
        Ok(all)
    }
}
