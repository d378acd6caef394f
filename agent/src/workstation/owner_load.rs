//! Estimates the CPU load of a workstation's owner, as the node's total less that of the jobs.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anthill_executor::containment::delegated_cgroup::DelegatedCgroup;
use anthill_executor::containment::priority::cpu_usec_in;
use anthill_protocol::encoding::codec;
use anthill_protocol::node::Digest;

use crate::config::Config;

/// The file in which an agent records its jobs' CPU use in the last second, for other agents on the
/// same machine.
const LOAD_FILE: &str = "load";
/// How long to wait for the other agents to write their files. All agents sample on the same
/// second.
const SIBLING_WAIT: Duration = Duration::from_millis(150);

pub(super) struct OwnerLoad {
    dir: PathBuf,
    siblings: Vec<PathBuf>,
    root: Option<PathBuf>,
    root_has_jobs: bool,
    /// The root cgroup's CPU time, and when that was read.
    counted: Option<(u64, i64)>,
    last_cores: f32,
}

impl OwnerLoad {
    pub(super) fn new(
        config: &Config,
        delegated: &DelegatedCgroup,
        siblings: Vec<PathBuf>,
    ) -> Self {
        let dir = config.dir.clone();
        let root = config.root_cgroup.clone();
        let root_has_jobs = root.as_ref().is_none_or(|root| delegated.is_beneath(root));
        Self { dir, siblings, root, root_has_jobs, counted: None, last_cores: 0.0 }
    }

    /// Returns the owner's load in cores. The lower of the last two readings is used, so that a
    /// brief spike is ignored.
    pub(super) fn update(&mut self, digest: &Digest) -> f32 {
        let (used, has_jobs) = match self.root.as_deref().and_then(cpu_usec_in) {
            Some(usec) => (self.rate(usec), self.root_has_jobs),
            None => (digest.cpu_used_cores, true),
        };
        let jobs =
            if has_jobs { digest.job_cpu_cores + self.sibling_job_cores(digest) } else { 0.0 };
        let cores = (used.unwrap_or(0.0) - jobs).max(0.0);
        std::mem::replace(&mut self.last_cores, cores).min(cores)
    }

    fn rate(&mut self, usec: u64) -> Option<f32> {
        let now_ms = anthill_executor::os::clock::boot_time_ms();
        let (before, then_ms) = self.counted.replace((usec, now_ms))?;
        Some(usec.checked_sub(before)? as f32 / ((now_ms - then_ms).max(100) * 1000) as f32)
    }

    fn sibling_job_cores(&self, Digest { taken_at_ms, job_cpu_cores, .. }: &Digest) -> f32 {
        if self.siblings.is_empty() {
            return 0.0;
        }
        let _ = fs::write(self.dir.join(LOAD_FILE), codec::encode(&(taken_at_ms, job_cpu_cores)));
        std::thread::sleep(SIBLING_WAIT);
        let notes = self.siblings.iter().filter_map(|dir| fs::read(dir.join(LOAD_FILE)).ok());
        let notes = notes.filter_map(|note| codec::decode::<(i64, f32)>(&note).ok());
        notes.filter(|(at_ms, _)| at_ms.abs_diff(*taken_at_ms) < 3000).map(|(_, cores)| cores).sum()
    }
}
