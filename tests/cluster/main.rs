//! Black-box tests: real clusters of the real binary, running real programs.
//!
//! They use whichever containment tier they find. `tests/system/run` repeats them in each tier,
//! and also runs the ignored ones.

#![allow(clippy::unwrap_used)]

mod accounting;
mod archives;
mod as_root;
mod bounds;
mod coscheduling;
mod crashes;
mod ecosystem;
mod enrolment;
mod faults;
mod findings;
mod foreground;
mod frameworks;
mod front;
mod harness;
mod impostor;
mod keepers;
mod limits;
mod logins;
mod mpi;
mod namespaces;
mod placement;
mod power_cuts;
mod profiles;
mod progress;
mod queue;
mod reactions;
mod receivers;
mod recovery;
mod refusals;
mod replication;
mod reservations;
mod resources;
mod retention;
mod scheduling;
mod sensors;
mod site;
mod slurm;
mod soak;
mod steps;
mod systemd;
mod tenancy;
mod trial;
mod trust;
mod tutorial;
mod upgrades;
mod usage;
mod web;
mod workstations;
