//! Withholds the breakdowns of CPU time that the first release got wrong.
//!
//! Its profiler sampled a thread less often after 20 s and gave the later samples no more weight, so
//! they count for a fifth of their time. What it stored does not say which samples those were.

use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::dossier::{Dossier, Effort};
use anthill_protocol::job::JobRecord;
use anthill_protocol::metric;
use jiff::Timestamp;

use crate::summary::Summary;

const CORRECT_FOR: Duration = Duration::from_secs(20);
pub(crate) const REASON: &str =
    "an earlier release of Anthill sampled it, and was wrong for jobs longer than 20 s";

/// Whether that profiler, if it sampled the job, got it wrong. Suspensions count.
pub(crate) fn is_long_enough(job: &JobRecord) -> bool {
    let end = job.ended_at.unwrap_or_else(Timestamp::now);
    job.started_at.is_some_and(|start| end.duration_since(start).unsigned_abs() > CORRECT_FOR)
}

/// If any node's samples have the wrong weights, removes every node's and returns true. What
/// would be left of a job in mid-upgrade could otherwise pass for the whole.
pub(crate) fn withhold_samples(job: &JobRecord, dossiers: &mut [(Name, Dossier)]) -> bool {
    let is_wrong =
        |dossier: &Dossier| !dossier.has_correct_weights && dossier.effort.sampled.total() > 0.0;
    if !(is_long_enough(job) && dossiers.iter().any(|(_, dossier)| is_wrong(dossier))) {
        return false;
    }
    for (_, Dossier { effort, ranks, .. }) in dossiers {
        for effort in ranks.iter_mut().map(|rank| &mut rank.effort).chain([effort]) {
            *effort = Effort { sampled: Default::default(), mpi_callers_seconds: 0.0, ..*effort };
        }
    }
    true
}

/// For a stored summary. One that is made now leaves those series out from the start.
pub(crate) fn withhold_series(job: &JobRecord, summary: &mut Summary) {
    if !summary.has_correct_weights && is_long_enough(job) {
        summary.sketch.tracks.retain(|name, _| !metric::is_from_profiler(name));
        summary.tallies.retain(|name, _| !metric::is_from_profiler(name));
    }
}
