//! Computes a waiting job's priority.
//!
//! Priority is on a log2 scale, so its terms add: the time waited, minus the job's size, minus its
//! owner's usage relative to their fair share.

use anthill_protocol::api::priority::PriorityTerms;
use anthill_protocol::config::qos::Qos;
use anthill_protocol::config::rules::{Algorithm, Partition};

use super::owners::ActiveOwners;
use crate::state::Scheduler;
use crate::state::queue_index::QueuedJob;

/// What decides a waiting job's place within its tier.
pub(super) struct Standing {
    pub(super) waited_seconds: f64,
    pub(super) is_overdue: bool,
    /// Whether being overdue puts the job ahead of those that are not.
    pub(super) goes_first: bool,
    pub(super) terms: PriorityTerms,
}

/// Returns a job's tier in a partition. A job in a reservation goes before all others.
pub(super) fn tier_of(queued: &QueuedJob, partition: &Partition) -> i32 {
    match queued.rare_options().and_then(|requested| requested.reservation) {
        Some(_) => i32::MAX,
        None => partition.tier.min(i32::MAX - 1),
    }
}

impl Scheduler {
    #[inline]
    pub(super) fn standing(
        &self,
        queued: &QueuedJob,
        qos: Option<&Qos>,
        owners: &ActiveOwners,
        now_ms: i64,
    ) -> Option<Standing> {
        let policy = &self.rules.policy;
        let owner = owners.fair_share(queued.association)?;
        let waited_seconds = (now_ms - queued.since_ms) as f64 / 1000.0;
        let is_overdue = waited_seconds >= policy.overdue_seconds as f64;
        let is_by_priority = policy.algorithm == Algorithm::Default;
        let mut terms = PriorityTerms {
            requested: queued.priority.into(),
            qos: qos.map_or(0.0, |qos| qos.priority.into()),
            ..PriorityTerms::default()
        };
        if is_by_priority {
            terms.age = waited_seconds / policy.ageing_seconds as f64;
            // Subtracting from zero keeps a term from being shown as a negative zero.
            terms.size = 0.0 - policy.size_weight * queued.size_log2;
            terms.fair_share = 0.0 - policy.fair_share_weight * owner.overuse_log2;
        }
        // An overdue job does not go first while its user holds half the cluster. Otherwise a user
        // who flooded the queue would get the whole cluster once those jobs had waited long enough.
        let goes_first = is_by_priority && is_overdue && !owner.holds_half_of_cluster;
        Some(Standing { waited_seconds, is_overdue, goes_first, terms })
    }
}
