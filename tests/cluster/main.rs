//! Black-box tests: real clusters of the real binary, running real programs.
//!
//! They use whichever containment tier they find. `tests/system/run` repeats them in each tier,
//! and also runs the ignored ones.

#![allow(clippy::unwrap_used)]

mod accounting;
mod archives;
mod as_root;
mod booking_limits;
mod bounds;
mod coscheduling;
mod crashes;
mod damage;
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
mod lammps;
mod large_arrays;
mod limits;
mod lists;
mod logins;
mod mpi;
mod namespaces;
mod placement;
mod power_cuts;
mod privileges;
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
mod sampling;
mod scheduling;
mod sensors;
mod site;
mod slow_thresholds;
mod slurm;
mod soak;
mod steps;
mod supervision;
mod systemd;
mod tenancy;
mod thresholds;
mod trial;
mod trust;
mod tutorial;
mod upgrades;
mod usage;
mod web;
mod workstations;
