//! Steps: tasks that are started across a job's nodes, with no agent or collector taking part.
//!
//! The `conductor` is the command that was typed. It gets `seats` from the job's first node, and
//! then calls a `porter` on each node, which has the keeper start each `task` there and carries
//! its input and output. On its own node, the conductor is its own porter. It also answers the
//! tasks' `pmi` requests. All of this runs as the job's user, and says the things in `wire`.

mod conductor;
mod opening;
mod pmi;
mod porter;
mod route;
mod seats;
mod task;
mod wire;

use anthill_protocol::Name;
use anthill_protocol::disk::FileError;
use anthill_protocol::link::LinkError;

pub use conductor::{Ending, Kind, Steer, Step};
pub use opening::{Srun, is_scattered};
pub use porter::run as porter;
pub use route::{Route, Tenancy};
pub(crate) use seats::any_step_runs;
pub use wire::{Want, WindowSize};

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

/// Each task takes several descriptors, on top of the limit that its user chose for it.
fn raise_descriptor_limit() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .map(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}
