//! The built-in scheduler, as a pure state machine. Internal to Anthill.
//!
//! Nothing in this crate does I/O or reads a clock. There are two entry points:
//!
//! - [`Scheduler::apply`] applies a committed [`Event`] and returns its effects.
//! - [`Scheduler::plan`] reads live node state and proposes which jobs to start or preempt.
//!
//! Only the resulting plan is committed, so replaying the log needs no metrics.
//!
//! From the lowest layer up:
//!
//! - `state`: the replicated state (jobs, nodes and their calendars, accounting, reservations) and
//!   the events that change it. The other folders add methods to these types.
//! - `budgets`: charges jobs and reservations to their accounts, and enforces the budgets.
//! - `jobs`: a job's life, from admission and dependencies through its attempts to its end.
//! - `reservations`: validation, limits, lifecycle, maintenance and job deadlines.
//! - `update`: changes to a job after its submission.
//! - `planner`: priorities, placement, classes of service, licenses, backfill, preemption, pending
//!   reasons, forecasts and dry runs.
//! - `external`: resource offers to frameworks, and the mirror of a Slurm cluster.
//! - `apply`: dispatches each event to its handler.
//! - `replay`: runs a workload trace through the scheduler in virtual time.
//!
//! Start with `apply` to follow an event, and with `planner::pass` to see how jobs are chosen.
//! When Slurm schedules the cluster, nothing is planned and the state only mirrors Slurm's.

mod apply;
mod budgets;
mod external;
mod jobs;
mod planner;
mod replay;
mod reservations;
mod state;
#[cfg(test)]
mod tests;
mod update;

pub use external::offers::{Offer, OfferAllocator, OfferEvent};
pub use planner::dry_run::{DryRun, QueueCopy};
pub use planner::forecast::Forecast;
pub use planner::pending_reasons::PendingReasons;
pub use replay::simulation::{ReplayScores, TraceReplay, replay};
pub use replay::trace::{Trace, TraceError, TracedJob};
pub use state::calendar::Deadline;
pub use state::charge::{EndedAttempt, Settlement};
pub use state::demand::Amount;
pub use state::event::{
    BookerRole, Effect, Event, EventResult, EventStamp, JobUpdate, Plan, PresenceReport, Start,
    Submission,
};
pub use state::external::{
    Framework, FrameworkEvent, SlurmMirror, SlurmRequest, SlurmUpdate, Task, TaskEnd, TaskLaunch,
};
pub use state::job_table::JobTable;
pub use state::locality::DataFootprint;
pub use state::node::{DrainStamp, Holding, LiveNode, Node};
pub use state::origin::Origin;
pub use state::reservation::{Reservation, ReservationNotice};
pub use state::wait_reason::WaitReason;
pub use state::{Job, Scheduler};
