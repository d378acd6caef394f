//! Computes a waiting job's priority.
//!
//! Priority is on a log2 scale, so its terms add: the time waited, minus the job's predicted size,
//! minus its owner's usage relative to their fair share.

use anthill_protocol::api::priority::PriorityTerms;
use anthill_protocol::config::qos::Qos;
use anthill_protocol::config::rules::{Algorithm, Partition, QueuePolicy};

use super::owners::ActiveOwners;
use crate::state::Scheduler;
use crate::state::queue_index::QueuedJob;

/// A job that is predicted to run for no longer than this is short.
const MAX_SHORT_JOB_SECONDS: f64 = 15.0 * 60.0;
/// A wide job is overdue after the policy's overdue time divided by this. It must then still wait
/// for almost every running job to end, so it would otherwise wait far longer than any other.
const WIDE_JOB_OVERDUE_DIVISOR: u64 = 4;

/// What decides a waiting job's place within its tier.
pub(super) struct Standing {
    pub(super) waited_seconds: f64,
    pub(super) flags: StandingFlags,
    pub(super) terms: PriorityTerms,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StandingFlags {
    /// Whether the job is overdue, and that puts it ahead of those that are not.
    pub(super) goes_first: bool,
    /// Whether the job may be backfilled before overdue ones.
    pub(super) is_short: bool,
    /// Whether the job needs over three quarters of the cluster's CPUs, under the default policy.
    pub(super) is_wide: bool,
}

/// Returns how long a job must wait to become overdue.
pub(super) fn overdue_seconds(policy: &QueuePolicy, is_wide: bool) -> u64 {
    match is_wide {
        true => policy.overdue_seconds.div_ceil(WIDE_JOB_OVERDUE_DIVISOR),
        false => policy.overdue_seconds,
    }
}

/// Returns a job's tier in a partition. A job in a reservation goes before all others.
pub(super) fn tier_of(queued: &QueuedJob, partition: &Partition) -> i32 {
    match queued.rare_options.and_then(|requested| requested.reservation) {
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
        let owner = owners.standing(queued.association)?;
        let waited_seconds = (now_ms - queued.since_ms) as f64 / 1000.0;
        let is_by_priority = policy.algorithm == Algorithm::Default;
        let is_wide = is_by_priority && 4 * queued.demand.min_cpus() > 3 * owners.all_cpus;
        let is_overdue = waited_seconds >= overdue_seconds(policy, is_wide) as f64;
        let mut terms = PriorityTerms {
            requested: queued.priority.into(),
            qos: qos.map_or(0.0, |qos| qos.priority.into()),
            ..PriorityTerms::default()
        };
        if is_by_priority {
            terms.age = waited_seconds / policy.ageing_seconds as f64;
            let fraction_log2 =
                if queued.has_time_limit { owner.predicted_fraction_log2 } else { 0.0 };
            // Subtracting from zero keeps a term from being shown as a negative zero.
            terms.size = 0.0 - policy.size_weight * (queued.size_log2 + fraction_log2);
            terms.fair_share = 0.0 - policy.fair_share_weight * owner.overuse_log2;
        }
        // An overdue job does not go first while its user holds half the cluster. Otherwise a user
        // who flooded the queue would get the whole cluster once those jobs had waited long enough.
        let may_go_first = is_by_priority && !owner.holds_half_of_cluster;
        let is_predicted_short =
            |seconds: u64| seconds as f64 * owner.predicted_fraction <= MAX_SHORT_JOB_SECONDS;
        let is_short = may_go_first
            && terms.requested + terms.qos >= 0.0
            && queued.time_seconds.is_some_and(is_predicted_short);
        let flags = StandingFlags { goes_first: may_go_first && is_overdue, is_short, is_wide };
        Some(Standing { waited_seconds, flags, terms })
    }
}
