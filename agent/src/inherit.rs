//! Gives a job its submitter's limits and priority, in place of the daemon's.

use anthill_protocol::job::Limit;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::containment::tree;
use crate::sys;

const LIMITS: [(Limit, Resource); 7] = [
    (Limit::AddressSpace, Resource::RLIMIT_AS),
    (Limit::Core, Resource::RLIMIT_CORE),
    (Limit::CpuTime, Resource::RLIMIT_CPU),
    (Limit::Data, Resource::RLIMIT_DATA),
    (Limit::FileSize, Resource::RLIMIT_FSIZE),
    (Limit::OpenFiles, Resource::RLIMIT_NOFILE),
    (Limit::Stack, Resource::RLIMIT_STACK),
];

/// This process's soft limits, for a job to take along.
pub fn own_limits() -> Vec<(Limit, u64)> {
    LIMITS
        .into_iter()
        .filter_map(|(limit, resource)| Some((limit, getrlimit(resource).ok()?.0)))
        .collect()
}

/// InfiniBand needs all the locked memory that it can get. Only root can lift the hard limit.
pub(crate) fn lift_memory_lock() {
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
}

/// Sets the submitter's limits, as far as the node's hard limits allow.
pub(crate) fn set_limits(submitters: &[(Limit, u64)]) {
    let named = LIMITS.into_iter().filter_map(|(limit, resource)| {
        Some((resource, submitters.iter().find(|(named, _)| *named == limit)?.1))
    });
    for (resource, wanted) in named.chain([(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY)]) {
        if let Ok((_, hard)) = getrlimit(resource) {
            let _ = setrlimit(resource, wanted.min(hard), hard);
        }
    }
}

/// The `nice` and `taskset` of an `anthill run`.
pub(crate) struct Priority {
    nice: i32,
    cpus: CpuSet,
}

impl Priority {
    pub(crate) fn of(pid: i32) -> Option<Self> {
        Some(Self {
            nice: tree::stat(pid)?.nice as i32,
            cpus: sched_getaffinity(Pid::from_raw(pid)).ok()?,
        })
    }

    /// Either may be refused, and then ours stands. Root never lends a better priority than normal.
    pub(crate) fn assume(&self) {
        sys::set_nice(self.nice.max(0));
        let _ = sched_setaffinity(Pid::from_raw(0), &self.cpus);
    }
}
