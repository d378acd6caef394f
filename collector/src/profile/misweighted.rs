//! Hides the breakdowns of CPU time that the first release computed wrongly.
//!
//! That release's profiler sampled a thread less often after 20 s without weighting the later
//! samples more, so they count for a fifth of their time. The stored data does not say which
//! samples those were.

use anthill_protocol::Name;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::attempt_profile::{AttemptProfile, TimeBreakdown};
use anthill_protocol::telemetry::metric;

use super::summary::Summary;
use crate::query::rates::may_be_misweighted;

pub(crate) const REASON: &str =
    "an earlier release of Anthill sampled it, and was wrong for jobs longer than 20 s";

/// If any node's samples have the wrong weights, removes the samples of all nodes and returns true.
/// Otherwise, for a job that spans an upgrade, the remainder could be mistaken for the whole.
pub(crate) fn withhold_samples(
    job: &JobRecord,
    attempt_profiles: &mut [(Name, AttemptProfile)],
) -> bool {
    let is_wrong = |attempt_profile: &AttemptProfile| {
        !attempt_profile.has_correct_weights && attempt_profile.breakdown.sampled.total() > 0.0
    };
    if !(may_be_misweighted(job)
        && attempt_profiles.iter().any(|(_, attempt_profile)| is_wrong(attempt_profile)))
    {
        return false;
    }
    for (_, AttemptProfile { breakdown, ranks, .. }) in attempt_profiles {
        for breakdown in ranks.iter_mut().map(|rank| &mut rank.breakdown).chain([breakdown]) {
            *breakdown = TimeBreakdown {
                sampled: Default::default(),
                mpi_callers_seconds: 0.0,
                ..*breakdown
            };
        }
    }
    true
}

/// Removes the profiler's series from a stored summary that has wrong weights. New summaries omit
/// those series from the start.
pub(crate) fn withhold_series(job: &JobRecord, summary: &mut Summary) {
    if !summary.has_correct_weights && may_be_misweighted(job) {
        summary.downsampled.tracks.retain(|name, _| !metric::is_from_profiler(name));
        summary.tallies.retain(|name, _| !metric::is_from_profiler(name));
    }
}
