//! One scheduling pass (priority, placement, backfill and preemption), and the pending reasons and
//! forecasts that are derived from it. Start at `pass`.

mod affinity;
mod backfill;
mod choices;
pub(crate) mod dry_run;
pub(crate) mod forecast;
pub(crate) mod free_capacity;
mod licenses;
mod owners;
pub(crate) mod pass;
pub(crate) mod pending_reasons;
mod preemption;
mod priority;
mod priority_list;
mod qos;
mod queue_order;
mod short_jobs;
mod time_sharing;
mod top;
