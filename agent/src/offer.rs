//! The CPUs and GPUs that a node offers. The scheduler deals in slots, and this says what they are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anthill_protocol::launch::Launch;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::containment::pids;

#[derive(Debug, Clone, Default)]
pub struct Offer {
    pub cpus: u32,
    /// Jobs are pinned to the CPUs after so many of those that the agent may use, if there are
    /// enough. Nodes that share a machine each have their own.
    pub pins_after: Option<u32>,
    pub memory_bytes: u64,
    pub gpus: Vec<Gpu>,
    pub features: BTreeSet<String>,
    /// The most processes and threads that one job may have, if not the default.
    pub max_job_processes: Option<u32>,
}

impl Offer {
    /// The most that the kernel accepts as a limit on processes.
    pub const MAX_PROCESS_LIMIT: u32 = 1 << 22;

    /// For a job with `cpus` on this node.
    pub(crate) fn process_limit(&self, cpus: u32) -> u32 {
        self.max_job_processes
            .unwrap_or_else(|| pids::default_process_limit(cpus, pids::kernel_process_limit()))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Gpu {
    pub device: PathBuf,
    /// What `CUDA_VISIBLE_DEVICES` calls it while all can be seen: its UUID or its index.
    pub id: String,
}

/// What one attempt has of the node.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Grant {
    /// Empty if it is not pinned.
    pub(crate) cpus: Vec<u32>,
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) others_gpus: Vec<Gpu>,
    #[serde(default)]
    pub(crate) max_processes: Option<u32>,
}

pub(crate) struct Slots {
    /// Each CPU with its NUMA domain. Empty if jobs are not pinned.
    cpus: Vec<(u32, u32)>,
    gpus: Vec<Gpu>,
}

/// By NUMA domain and then by core, so that neighbouring slots share what they can.
fn in_order(sys: &Path, cpus: impl Iterator<Item = u32>) -> Vec<(u32, u32)> {
    let place = |cpu: u32| {
        let dir = sys.join(format!("devices/system/cpu/cpu{cpu}"));
        let domain = std::fs::read_dir(&dir)
            .into_iter()
            .flatten()
            .flatten()
            .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        let siblings = std::fs::read_to_string(dir.join("topology/thread_siblings_list"));
        let core =
            siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse().ok());
        (domain.unwrap_or(0), core.unwrap_or(cpu), cpu)
    };
    cpus.map(place)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(|(domain, _, cpu)| (cpu, domain))
        .collect()
}

impl Slots {
    pub(crate) fn of(offer: &Offer) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let allowed = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let all = in_order(Path::new("/sys"), allowed.map(|cpu| cpu as u32));
        let ours = offer
            .pins_after
            .and_then(|skipped| all.get(skipped as usize..)?.get(..offer.cpus as usize));
        Self { cpus: ours.unwrap_or_default().into(), gpus: offer.gpus.clone() }
    }

    pub(crate) fn cpus(&self) -> impl Iterator<Item = u32> {
        self.cpus.iter().map(|&(cpu, _)| cpu)
    }

    pub(crate) fn numa_cpus(&self) -> Vec<u32> {
        self.cpus.chunk_by(|a, b| a.1 == b.1).map(|domain| domain.len() as u32).collect()
    }

    pub(crate) fn grant(&self, Launch { resources, cpu_slots, gpu_slots, .. }: &Launch) -> Grant {
        let slots = cpu_slots
            .iter()
            .cloned()
            .flatten()
            .filter(|_| resources.cpus.is_some() || resources.exclusive);
        let cpus = slots.map(|slot| self.cpus.get(slot as usize).map(|&(cpu, _)| cpu));
        let mut grant =
            Grant { cpus: cpus.collect::<Option<_>>().unwrap_or_default(), ..Grant::default() };
        for (slot, gpu) in (0..).zip(self.gpus.iter().cloned()) {
            if gpu_slots.contains(&slot) { &mut grant.gpus } else { &mut grant.others_gpus }
                .push(gpu);
        }
        grant
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_keep_a_cores_threads_together_and_a_domains_cores() {
        let sys = tempfile::tempdir().unwrap();
        // As on many servers, the sockets alternate and second threads come last.
        for cpu in 0..8 {
            let dir = sys.path().join(format!("devices/system/cpu/cpu{cpu}"));
            for folder in ["topology".into(), format!("node{}", cpu % 2)] {
                std::fs::create_dir_all(dir.join(folder)).unwrap();
            }
            let siblings = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            std::fs::write(dir.join("topology/thread_siblings_list"), siblings).unwrap();
        }
        let slots = Slots { cpus: in_order(sys.path(), 1..8), gpus: Vec::new() };
        assert_eq!(slots.cpus().collect::<Vec<_>>(), [4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(slots.numa_cpus(), [3, 4]);
    }
}
