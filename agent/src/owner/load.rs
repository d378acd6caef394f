//! Tells the owner's load from the jobs': it is all of the node's, less theirs.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anthill_protocol::codec;
use anthill_protocol::node::Digest;

use crate::Config;
use crate::containment::priority::cpu_usec_in;
use crate::containment::shelter::Shelter;

/// Where an agent says what its jobs used in the last second, for its siblings.
const NOTE: &str = "load";
/// They sample on the same second.
const SIBLINGS_TAKE: Duration = Duration::from_millis(150);

pub(super) struct Load {
    dir: PathBuf,
    siblings: Vec<PathBuf>,
    root: Option<PathBuf>,
    root_has_jobs: bool,
    /// The root's CPU time, and when that was read.
    counted: Option<(u64, i64)>,
    last_cores: f32,
}

impl Load {
    pub(super) fn new(config: &Config, shelter: &Shelter, siblings: Vec<PathBuf>) -> Self {
        let (dir, root) = (config.dir.clone(), config.root_cgroup.clone());
        let root_has_jobs = root.as_ref().is_none_or(|root| shelter.is_beneath(root));
        Self { dir, siblings, root, root_has_jobs, counted: None, last_cores: 0.0 }
    }

    /// The lower of the last two seconds', so that no blip counts.
    pub(super) fn follow(&mut self, digest: &Digest) -> f32 {
        let (used, has_jobs) = match self.root.as_deref().and_then(cpu_usec_in) {
            Some(usec) => (self.rate(usec), self.root_has_jobs),
            None => (digest.cpu_used_cores, true),
        };
        let jobs = if has_jobs { digest.job_cpu_cores + self.of_siblings(digest) } else { 0.0 };
        let cores = (used.unwrap_or(0.0) - jobs).max(0.0);
        std::mem::replace(&mut self.last_cores, cores).min(cores)
    }

    fn rate(&mut self, usec: u64) -> Option<f32> {
        let now_ms = crate::sampler::clock_ms();
        let (before, then_ms) = self.counted.replace((usec, now_ms))?;
        Some(usec.checked_sub(before)? as f32 / ((now_ms - then_ms).max(100) * 1000) as f32)
    }

    fn of_siblings(&self, Digest { taken_at_ms, job_cpu_cores, .. }: &Digest) -> f32 {
        if self.siblings.is_empty() {
            return 0.0;
        }
        let _ = fs::write(self.dir.join(NOTE), codec::encode(&(taken_at_ms, job_cpu_cores)));
        std::thread::sleep(SIBLINGS_TAKE);
        let notes = self.siblings.iter().filter_map(|dir| fs::read(dir.join(NOTE)).ok());
        let notes = notes.filter_map(|note| codec::decode::<(i64, f32)>(&note).ok());
        notes.filter(|(at_ms, _)| at_ms.abs_diff(*taken_at_ms) < 3000).map(|(_, cores)| cores).sum()
    }
}
