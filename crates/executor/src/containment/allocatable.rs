//! The CPUs and GPUs that a node offers to jobs. The scheduler allocates numbered slots, and this
//! module maps them to real devices.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anthill_protocol::job::launch::Launch;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::pids;

/// The resources that a node offers to jobs.
#[derive(Debug, Clone, Default)]
pub struct Allocatable {
    pub cpus: u32,
    /// How many of the agent's allowed CPUs are skipped before the first one that jobs are pinned
    /// to. This lets nodes that share a machine use different CPUs. Jobs are not pinned if this is
    /// `None`, or if too few CPUs remain.
    pub pin_offset: Option<u32>,
    pub memory_bytes: u64,
    pub gpus: Vec<GpuDevice>,
    pub features: BTreeSet<String>,
    /// The most processes and threads that one job may have, if not the default.
    pub max_job_processes: Option<u32>,
}

impl Allocatable {
    /// The most that the kernel accepts as a limit on processes.
    pub const MAX_PROCESS_LIMIT: u32 = 1 << 22;

    /// The process limit for a job with `cpus` on this node.
    pub fn process_limit(&self, cpus: u32) -> u32 {
        self.max_job_processes
            .unwrap_or_else(|| pids::default_process_limit(cpus, pids::kernel_process_limit()))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GpuDevice {
    pub device: PathBuf,
    /// The GPU's name in `CUDA_VISIBLE_DEVICES` when no GPU is hidden: its UUID or its index.
    pub id: String,
    /// For a MIG slice, the files in `/dev/nvidia-caps` that give access to it. Its `device` is then
    /// the whole GPU's, which it shares with the other slices.
    #[serde(default)]
    pub capabilities: Vec<PathBuf>,
}

impl GpuDevice {
    pub fn new(device: PathBuf, id: String) -> Self {
        Self { device, id, capabilities: Vec::new() }
    }

    pub fn is_mig_slice(&self) -> bool {
        self.id.starts_with("MIG-")
    }
}

fn device_files(gpus: &[GpuDevice]) -> BTreeSet<&Path> {
    let files = gpus.iter().flat_map(|gpu| gpu.capabilities.iter().chain([&gpu.device]));
    files.map(PathBuf::as_path).collect()
}

/// The devices and limits that one attempt has on this node.
#[derive(Default, Serialize, Deserialize)]
pub struct Grant {
    /// The CPUs that the job is pinned to. Empty if it is not pinned.
    pub cpus: Vec<u32>,
    pub gpus: Vec<GpuDevice>,
    pub others_gpus: Vec<GpuDevice>,
    #[serde(default)]
    pub max_processes: Option<u32>,
}

impl Grant {
    /// The device files of the node's other GPUs, except those that the job's own GPUs need too.
    pub(crate) fn denied_devices(&self) -> Vec<&Path> {
        device_files(&self.others_gpus).difference(&device_files(&self.gpus)).copied().collect()
    }
}

/// Maps the scheduler's slot numbers to this node's CPUs and GPUs.
pub struct SlotMap {
    /// Each CPU with its NUMA domain. Empty if jobs are not pinned.
    cpus: Vec<(u32, u32)>,
    gpus: Vec<GpuDevice>,
}

/// Sorts CPUs by NUMA domain and then by core, so that neighbouring slots are close in the
/// topology.
fn sort_by_topology(sys: &Path, cpus: impl Iterator<Item = u32>) -> Vec<(u32, u32)> {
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

impl SlotMap {
    pub fn of(allocatable: &Allocatable) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let allowed = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let all = sort_by_topology(Path::new("/sys"), allowed.map(|cpu| cpu as u32));
        let ours = allocatable
            .pin_offset
            .and_then(|skipped| all.get(skipped as usize..)?.get(..allocatable.cpus as usize));
        Self { cpus: ours.unwrap_or_default().into(), gpus: allocatable.gpus.clone() }
    }

    pub fn cpus(&self) -> impl Iterator<Item = u32> {
        self.cpus.iter().map(|&(cpu, _)| cpu)
    }

    pub fn numa_cpus(&self) -> Vec<u32> {
        self.cpus.chunk_by(|a, b| a.1 == b.1).map(|domain| domain.len() as u32).collect()
    }

    pub fn grant(&self, Launch { resources, cpu_slots, gpu_slots, .. }: &Launch) -> Grant {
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
    fn a_job_with_a_mig_slice_may_open_its_gpu_but_not_the_other_slices() {
        let slice = |capabilities: [&str; 2]| GpuDevice {
            capabilities: capabilities.map(PathBuf::from).into(),
            ..GpuDevice::new("gpu0".into(), "MIG-a".into())
        };
        let whole = GpuDevice::new("gpu1".into(), "GPU-b".into());
        let grant = Grant {
            gpus: vec![slice(["gi1", "gi1-ci0"])],
            others_gpus: vec![slice(["gi1", "gi1-ci1"]), slice(["gi2", "gi2-ci0"]), whole],
            ..Grant::default()
        };
        assert_eq!(grant.denied_devices(), ["gi1-ci1", "gi2", "gi2-ci0", "gpu1"].map(Path::new));
        let without = Grant { gpus: Vec::new(), ..grant };
        assert!(without.denied_devices().contains(&Path::new("gpu0")));
    }

    #[test]
    fn slots_are_ordered_by_numa_domain_and_then_by_core() {
        let sys = tempfile::tempdir().unwrap();
        // As on many servers, the sockets alternate and second threads come last.
        for cpu in 0..8 {
            let dir = sys.path().join(format!("devices/system/cpu/cpu{cpu}"));
            for subdir in ["topology".into(), format!("node{}", cpu % 2)] {
                std::fs::create_dir_all(dir.join(subdir)).unwrap();
            }
            let siblings = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            std::fs::write(dir.join("topology/thread_siblings_list"), siblings).unwrap();
        }
        let slots = SlotMap { cpus: sort_by_topology(sys.path(), 1..8), gpus: Vec::new() };
        assert_eq!(slots.cpus().collect::<Vec<_>>(), [4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(slots.numa_cpus(), [3, 4]);
    }
}
