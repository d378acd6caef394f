//! The reasons for which a job can be pending, as users read them.

use anthill_protocol::JobId;
use anthill_protocol::api::view::PendingReason;
use anthill_protocol::job::resources::Dependency;
use anthill_protocol::units::{format_count, format_size};
use jiff::Timestamp;

use super::accounting::ExceededLimit;
use super::qos::QosScope;

/// Why a job is pending. The `Display` text is shown to users.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum WaitReason {
    #[error("waiting for nodes: too few suitable nodes in its partition are up")]
    NoLiveNode,
    #[error("waiting because its partition no longer allows its user, account or time limit")]
    NotAllowedInPartition,
    #[error("waiting for free CPUs")]
    Cpus,
    #[error("waiting for free memory")]
    Memory,
    #[error("waiting for free GPUs")]
    Gpus,
    #[error(
        "waiting for a node that is not busy with processes outside Anthill; see `anthill \
         nodes`"
    )]
    ForeignLoad,
    #[error("waiting for memory that other programs on the node are using")]
    ForeignMemory,
    #[error("waiting behind job {0}")]
    Behind(JobId),
    #[error("waiting behind jobs of higher priority")]
    Priority,
    #[error("waiting for preempted jobs to make room")]
    Preempting,
    #[error("waiting for {0}")]
    Dependency(Dependency),
    #[error("waiting for its turn, since its array may run only {0} at a time")]
    Throttle(u32),
    #[error("waiting because its user has reached the limit of {}", format_count(.0.max, .0.noun))]
    UserLimit(ExceededLimit),
    #[error("waiting because its account has reached the limit of {}", format_count(.0.max, .0.noun))]
    AccountLimit(ExceededLimit),
    #[error("waiting, since together with the reservation {1} it would exceed a limit of {limit}", limit = format_count(.0.max, .0.noun))]
    LimitWithReservation(ExceededLimit, JobId),
    #[error("waiting for nodes that keep it within its partition's limit of {0} CPUs")]
    PartitionLimit(u32),
    /// Unless a job ends or the budget is changed, the balance stays too low until `retry_at_ms`.
    #[error(
        "waiting because the balance of its account's budget cannot cover it; see `anthill budgets`"
    )]
    Budget { retry_at_ms: i64 },
    #[error(
        "waiting because it could cost more than its account's whole budget; see `anthill budgets`"
    )]
    OverBudget,
    #[error(
        "waiting because its class of service no longer allows its user, account, time limit or nodes"
    )]
    NotAllowedInQos,
    #[error("waiting because its class of service allows at most {limit} {1}", limit = format_count(.0.max, .0.noun))]
    QosLimit(ExceededLimit, QosScope),
    #[error("waiting for free licenses; see `anthill license`")]
    Licenses,
    #[error("waiting for licenses that are being kept for job {0}")]
    LicensesClaimed(JobId),
    #[error("waiting because the cluster now has fewer licenses than it needs")]
    TooFewLicenses,
    #[error("waiting for a node with {} of temporary disk space", format_size(*.0))]
    TmpSpace(u64),
    #[error("waiting until {0:.0}")]
    Begin(Timestamp),
    #[error("waiting for the nodes that it prefers, until {0:.0} at the latest")]
    Preference(Timestamp),
    #[error("waiting for workstations that their owners are not using; see `anthill nodes`")]
    WorkstationOwners,
    #[error("waiting for its reservation, {0}, to begin")]
    Reservation(JobId),
    #[error("waiting for room in its reservation, {0}")]
    ReservationFull(JobId),
    #[error("waiting until its user may use the reservation {0} again")]
    NotReservationMember(JobId),
    #[error(
        "waiting for the reservation {0} to end, since it might not finish before the \
         reservation begins"
    )]
    UpcomingReservation(JobId),
    #[error(
        "waiting for the reservation {0} to end, since the reservation begins too soon for a \
         job with no time limit"
    )]
    UpcomingReservationNoTimeLimit(JobId),
    #[error("waiting for the reservation {0} to end")]
    Reserved(JobId),
}

impl WaitReason {
    pub fn is_budget(self) -> bool {
        matches!(self, Self::Budget { .. } | Self::OverBudget)
    }

    pub fn kind(self) -> PendingReason {
        match self {
            Self::NoLiveNode => PendingReason::Nodes,
            Self::NotAllowedInPartition | Self::PartitionLimit(_) => PendingReason::Partition,
            Self::Behind(_) | Self::Priority => PendingReason::Priority,
            Self::Dependency(_) => PendingReason::Dependency,
            Self::Throttle(_) => PendingReason::Throttle,
            Self::UserLimit(_) | Self::AccountLimit(_) | Self::LimitWithReservation(..) => {
                PendingReason::Limit
            }
            Self::Budget { .. } | Self::OverBudget => PendingReason::Limit,
            Self::NotAllowedInQos => PendingReason::QosAccess,
            Self::QosLimit(..) => PendingReason::Qos,
            Self::Licenses | Self::LicensesClaimed(_) | Self::TooFewLicenses => {
                PendingReason::Licenses
            }
            Self::Begin(_) => PendingReason::Begin,
            Self::Reservation(_) | Self::ReservationFull(_) | Self::NotReservationMember(_) => {
                PendingReason::Reservation
            }
            Self::UpcomingReservation(_)
            | Self::UpcomingReservationNoTimeLimit(_)
            | Self::Reserved(_) => PendingReason::Nodes,
            Self::Cpus
            | Self::Memory
            | Self::Gpus
            | Self::TmpSpace(_)
            | Self::ForeignLoad
            | Self::ForeignMemory
            | Self::Preference(_)
            | Self::WorkstationOwners
            | Self::Preempting => PendingReason::Resources,
        }
    }
}
