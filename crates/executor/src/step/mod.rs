//! Steps: sets of tasks that are started across a job's nodes, without any agent or collector.
//!
//! The `step_launcher` runs in the command that the user typed. It reserves `cpu_slots` on the
//! job's first node, and then connects to the `step_daemon` on each node. That daemon has the
//! supervisor start each `task`, and relays its input and output. On its own node, the launcher
//! does the daemon's work itself. The launcher also answers the tasks' `pmi` and `pmix` requests.
//!
//! All of this runs as the job's user. The messages are defined in `wire`.

mod channel;
mod cpu_slots;
mod launch_request;
mod launcher_io;
mod output_pump;
mod pmi;
mod pmix;
mod route;
mod running_step;
mod settings;
pub mod step_daemon;
mod step_launcher;
mod task;
mod wire;

use anthill_protocol::Name;
use anthill_protocol::encoding::disk::FileError;
use anthill_transport::error::LinkError;

pub use crate::attempt::mpi_support::{MpiSupport, UnknownMpiSupport};
pub use crate::os::terminal::WindowSize;
pub(crate) use cpu_slots::is_any_step_running;
pub use launch_request::{SrunContext, is_per_task_pattern};
pub use pmix::server as pmix_server;
pub use route::{JobLease, JobRoute};
pub use running_step::StepResult;
pub use settings::StepSettings;
pub use step_launcher::{Step, StepControl, StepKind};
pub use wire::StepRequest;

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("this job's files cannot be read, so it may have ended: {0}")]
    File(#[from] FileError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the job's link to {0} failed: {1}")]
    Node(Name, LinkError),
    #[error("{0}")]
    Refused(String),
}

/// Raises the soft limit on open files to the hard limit. Each task needs several descriptors, and
/// the inherited limit is the one that the user chose for their program.
fn raise_descriptor_limit() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .map(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}
