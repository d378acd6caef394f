//! The built-in scheduler, as a pure state machine. Internal to Anthill.
//!
//! Nothing here does I/O or reads a clock. [`Scheduler::apply`] replays committed [`Event`]s:
//! `admission` and `queue` take jobs in, and `attempt` follows them on the nodes. The `ledger` and
//! each `node` keep the books, and `intervention` carries out what reactions ask.
//!
//! [`Scheduler::plan`] looks at live node state and proposes the next events. It goes through the
//! jobs by `priority`, and fits each one's `need` into the `rooms`, or else tries `preemption` and
//! `backfill`. Only the decisions are committed, so a replay needs no metrics. `outlook` says why
//! the rest wait, `forecast` says until when, and `simulation` runs all this over a `trace`.
//!
//! Among rooms that would do, `affinity` chooses by a job's `habit` and its `locality`. With none
//! free, it may join a `rota`. A workstation's owner can `recall` theirs.
//!
//! A `booking` makes a `reservation`, which goes in each of its nodes' `calendar`, and whose life
//! the `timetable` runs. `witness` takes the nodes' word on who is there. What the queue leaves over,
//! the `market` offers to `frameworks`.
//!
//! `booking_limits` holds reservations to the limits on jobs, and `booked_load` counts them when
//! jobs start. `maintenance` displaces what is in its way. A running job that a reservation will
//! cut short has a `deadline`.
//!
//! Beside Slurm, nothing is planned, and the books are `following` its own.

mod admission;
mod affinity;
mod attempt;
mod backfill;
mod booked_load;
mod booking;
mod booking_limits;
mod calendar;
mod change;
mod deadline;
mod event;
mod following;
mod forecast;
mod frameworks;
mod habit;
mod intervention;
mod job_table;
mod ledger;
mod locality;
mod maintenance;
mod market;
#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;
mod need;
mod node;
mod origin;
mod outlook;
mod plan;
mod preemption;
mod priority;
mod queue;
mod recall;
mod recovery;
mod reservation;
mod rooms;
mod rota;
mod ruling;
mod simulation;
mod state;
mod suspension;
#[cfg(test)]
mod tests;
mod timeline;
mod timetable;
mod trace;
mod witness;

pub use deadline::Deadline;
pub use event::{BookerRole, Effect, Event, Plan, Reply, Stamp, Start, Submission};
pub use following::{Errand, Following, Listing};
pub use forecast::Forecast;
pub use frameworks::{Framework, FrameworkEvent, Task, TaskEnd, TaskOrder};
pub use job_table::JobTable;
pub use locality::Footprint;
pub use market::{Market, News, Offer};
pub use need::Amount;
pub use node::{Holding, LiveNode, Node};
pub use origin::Origin;
pub use outlook::{Outlook, WaitReason};
pub use reservation::{Notice, Reservation};
pub use simulation::{Replay, Scores, replay};
pub use state::{Job, Scheduler};
pub use trace::{Trace, TraceError, TracedJob};
pub use witness::Word;
