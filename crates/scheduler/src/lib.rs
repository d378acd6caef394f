//! The built-in scheduler, as a pure state machine. Internal to Anthill.
//!
//! Nothing in this crate does I/O or reads a clock. There are two entry points:
//!
//! - [`Scheduler::apply`] applies a committed [`Event`] and returns its effects.
//! - [`Scheduler::plan`] reads live node state and proposes which jobs to start or preempt.
//!
//! Only the resulting plan is committed, so replaying the log needs no metrics.
//!
//! - `state`: the replicated state (jobs, nodes, accounting) and the events that change it.
//! - `jobs`: a job's life, from admission through its attempts to its end.
//! - `reservations`: validation, node calendars, lifecycle, maintenance and job deadlines.
//! - `planner`: priorities, placement, backfill, preemption, pending reasons and forecasts.
//! - `external`: resource offers to frameworks, and the mirror of a Slurm cluster.
//! - `replay`: runs a workload trace through the scheduler in virtual time.
//!
//! When Slurm schedules the cluster, nothing is planned and the state only mirrors Slurm's.

mod external;
mod jobs;
mod planner;
pub mod replay;
mod reservations;
mod state;
#[cfg(test)]
mod tests;

pub use external::frameworks::{Framework, FrameworkEvent, Task, TaskEnd, TaskLaunch};
pub use external::offers::{Offer, OfferAllocator, OfferEvent};
pub use external::slurm_mirror::{SlurmMirror, SlurmRequest, SlurmUpdate};
pub use jobs::origin::Origin;
pub use planner::forecast::Forecast;
pub use planner::locality::DataFootprint;
pub use planner::pending_reasons::{PendingReasons, WaitReason};
pub use replay::simulation::{ReplayScores, TraceReplay, replay};
pub use replay::trace::{Trace, TraceError, TracedJob};
pub use reservations::deadline::Deadline;
pub use reservations::presence::PresenceReport;
pub use reservations::reservation::{Reservation, ReservationNotice};
pub use state::demand::Amount;
pub use state::event::{
    BookerRole, Effect, Event, EventResult, EventStamp, Plan, Start, Submission,
};
pub use state::job_table::JobTable;
pub use state::node::{Holding, LiveNode, Node};
pub use state::{Job, Scheduler};
