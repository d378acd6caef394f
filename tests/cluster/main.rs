//! Black-box tests: real clusters of the real binary, running real programs.
//!
//! They use whichever containment tier they find. `tests/system/run` repeats them in each tier,
//! and also runs the ignored ones.

#![allow(clippy::unwrap_used)]

mod accounting;
mod applications;
mod archives;
mod as_root;
mod assessments;
mod budgets;
mod coscheduling;
mod crashes;
mod damage;
mod ecosystem;
mod enrolment;
mod error_messages;
mod fake_agent;
mod faults;
mod findings;
mod foreground;
mod frameworks;
mod https_and_proxies;
mod job_isolation;
mod key_rotation;
mod lammps;
mod large_arrays;
mod limits;
mod lists;
mod logging;
mod logins;
mod mpi;
mod oversized_input;
mod placement;
mod pmix;
mod power_cuts;
mod privileges;
mod profile_commands;
mod profiles;
mod programs;
mod progress;
mod promql;
mod qos;
mod queue;
mod reactions;
mod receivers;
mod recovery;
mod replication;
mod reservation_enforcement;
mod reservation_limits;
mod reservations;
mod resources;
mod retention;
mod rolling_upgrade;
mod sampling;
mod scheduling;
mod sensors;
mod sessions;
mod slow_thresholds;
mod slurm;
mod soak;
mod stack_storage;
mod stacks;
mod step_records;
mod steps;
mod supervision;
mod systemd;
mod thresholds;
mod trial;
mod trust;
mod tutorial;
mod updates;
mod upgrades;
mod usage;
mod web;
mod workstations;
