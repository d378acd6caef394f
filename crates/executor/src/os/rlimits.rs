//! Gives a job its submitter's resource limits and priority instead of the daemon's.

use anthill_profiler::process::tree;
use anthill_protocol::job::Rlimit;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use super::scheduling;

const LIMITS: [(Rlimit, Resource); 7] = [
    (Rlimit::AddressSpace, Resource::RLIMIT_AS),
    (Rlimit::Core, Resource::RLIMIT_CORE),
    (Rlimit::CpuTime, Resource::RLIMIT_CPU),
    (Rlimit::Data, Resource::RLIMIT_DATA),
    (Rlimit::FileSize, Resource::RLIMIT_FSIZE),
    (Rlimit::OpenFiles, Resource::RLIMIT_NOFILE),
    (Rlimit::Stack, Resource::RLIMIT_STACK),
];

/// This process's soft limits, to be submitted with a job.
pub fn own_limits() -> Vec<(Rlimit, u64)> {
    LIMITS
        .into_iter()
        .filter_map(|(limit, resource)| Some((limit, getrlimit(resource).ok()?.0)))
        .collect()
}

/// Removes the limit on locked memory, which InfiniBand needs. Only root can raise the hard limit.
pub(crate) fn lift_memory_lock() {
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
}

/// Sets the submitter's limits, as far as the node's hard limits allow.
pub(crate) fn set_limits(submitters: &[(Rlimit, u64)]) {
    let named = LIMITS.into_iter().filter_map(|(limit, resource)| {
        Some((resource, submitters.iter().find(|(named, _)| *named == limit)?.1))
    });
    for (resource, wanted) in named.chain([(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY)]) {
        if let Ok((_, hard)) = getrlimit(resource) {
            let _ = setrlimit(resource, wanted.min(hard), hard);
        }
    }
}

/// The niceness and CPU affinity of an `anthill run` process.
pub(crate) struct ProcessPriority {
    nice: i32,
    cpus: CpuSet,
}

impl ProcessPriority {
    pub(crate) fn of(pid: i32) -> Option<Self> {
        Some(Self {
            nice: tree::stat(pid)?.nice as i32,
            cpus: sched_getaffinity(Pid::from_raw(pid)).ok()?,
        })
    }

    /// Applies both to the calling process, ignoring failures. Niceness never goes below zero, so
    /// root does not grant a better priority than normal.
    pub(crate) fn apply(&self) {
        scheduling::set_nice(self.nice.max(0));
        let _ = sched_setaffinity(Pid::from_raw(0), &self.cpus);
    }
}
