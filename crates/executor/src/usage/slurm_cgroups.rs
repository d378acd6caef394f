//! Finds the cgroups of Slurm's jobs.
//!
//! | Version | A job's directory |
//! |---|---|
//! | v1 | `CONTROLLER/slurm/uid_U/job_N` |
//! | v2 | `SLICE/slurmstepd.scope/job_N` |
//! | v2, from Slurm 26.05 | `SLICE/slurmstepd.scope/SLUID`, such as `sEKNKTV3WPV500` |
//!
//! The slice is `system.slice` unless `CgroupSlice` names another.
//!
//! A Slurm that was built for several daemons on one machine, as Debian's is, uses `slurm_NODE` and
//! `NODE_slurmstepd.scope`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anthill_profiler::process::{read_kernel_file, tree};
use anthill_protocol::JobId;
use anthill_protocol::job::ContainmentTier;
use procfs::process::{MountInfo, Stat};
use serde::{Deserialize, Serialize};

use crate::containment::Cgroup;

/// The v1 controllers that may hold a job's processes, depending on which Slurm plugins a site
/// uses.
const CONTROLLERS: [&str; 4] = ["freezer", "cpuacct", "memory", "cpuset"];

/// One Slurm job's cgroups. Those that Slurm does not use do not exist, and so yield no figures.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlurmCgroups {
    /// The cgroup that has all of the job's processes in or beneath it.
    pub(crate) members: PathBuf,
    pub(crate) counters: Cgroup,
}

/// Where the cgroup hierarchies are mounted.
#[derive(Default)]
pub struct CgroupMounts {
    unified: Option<PathBuf>,
    controllers: BTreeMap<&'static str, PathBuf>,
}

fn subdirs(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn jobs_in(dir: &Path) -> impl Iterator<Item = (JobId, PathBuf)> + use<> {
    subdirs(dir).filter_map(|(name, path)| {
        let job = match name.strip_prefix("job_") {
            Some(number) => job_id(number)?,
            None if is_sluid(&name) => job_of_steps(&path)?,
            None => return None,
        };
        Some((job, path))
    })
}

fn job_id(number: &str) -> Option<JobId> {
    Some(JobId::new(number.parse::<u32>().ok()?.into()))
}

/// A SLUID is `s` and 13 digits in base 32.
fn is_sluid(name: &str) -> bool {
    name.len() == 14 && name.starts_with('s')
}

/// Finds the job's id for a directory named by SLUID, from the title of a step's slurmstepd. That
/// process is in `step_N/slurm`, where the job cannot put a process that claims another id.
fn job_of_steps(job_dir: &Path) -> Option<JobId> {
    let mut daemons =
        subdirs(job_dir).flat_map(|(_, step)| tree::pids_in_cgroup(&step.join("slurm")));
    daemons.find_map(job_in_title)
}

/// Reads the job's id from a process title such as `slurmstepd: [12.batch]`.
fn job_in_title(pid: i32) -> Option<JobId> {
    let title = read_kernel_file(format!("/proc/{pid}/cmdline"))?;
    job_id(title.strip_prefix("slurmstepd: [")?.split_once('.')?.0)
}

/// Keeps only the roots named `own` if there are any, since other nodes may share the machine.
fn own_roots(all: Vec<(String, PathBuf)>, own: &str) -> Vec<PathBuf> {
    let has_own = all.iter().any(|(name, _)| name.eq_ignore_ascii_case(own));
    let ours = all.into_iter().filter(|(name, _)| !has_own || name.eq_ignore_ascii_case(own));
    ours.map(|(_, path)| path).collect()
}

impl CgroupMounts {
    pub fn mounted() -> Self {
        Self::of(&read_kernel_file("/proc/self/mountinfo").unwrap_or_default())
    }

    /// Parses `mountinfo`. A later mount hides an earlier one.
    fn of(mounts: &str) -> Self {
        let mut layout = Self::default();
        for mount in mounts.lines().filter_map(|line| MountInfo::from_line(line).ok()) {
            match &*mount.fs_type {
                "cgroup2" => layout.unified = Some(mount.mount_point),
                "cgroup" => {
                    let held = CONTROLLERS.iter().filter(|c| mount.super_options.contains_key(**c));
                    layout.controllers.extend(held.map(|&name| (name, mount.mount_point.clone())));
                }
                _ => {}
            }
        }
        layout
    }

    fn scopes(&self, node: &str) -> Vec<PathBuf> {
        let top = self.unified.iter().flat_map(|root| subdirs(root));
        let mut slices: Vec<PathBuf> = top.map(|(_, path)| path).collect();
        let mut scopes = Vec::new();
        // Services are not searched, because a user can create any directory in a delegated one.
        while let Some(slice) = slices.pop() {
            for (name, path) in subdirs(&slice) {
                if name.ends_with("slurmstepd.scope") {
                    scopes.push((name, path));
                } else if name.ends_with(".slice") {
                    slices.push(path);
                }
            }
        }
        own_roots(scopes, &format!("{node}_slurmstepd.scope"))
    }

    /// Slurm's top-level v1 cgroups, each with the mount point of its hierarchy.
    fn trees(&self, node: &str) -> impl Iterator<Item = (&PathBuf, PathBuf)> {
        let own = format!("slurm_{node}");
        CONTROLLERS.iter().filter_map(|name| self.controllers.get(name)).flat_map(move |mount| {
            let all =
                subdirs(mount).filter(|(name, _)| name == "slurm" || name.starts_with("slurm_"));
            own_roots(all.collect(), &own).into_iter().map(move |tree| (mount, tree))
        })
    }

    pub fn jobs(&self, node: &str) -> BTreeMap<JobId, SlurmCgroups> {
        let mut jobs = BTreeMap::new();
        for (job, dir) in self.scopes(node).iter().flat_map(|scope| jobs_in(scope)) {
            let counters = Cgroup::V2 { dir: dir.clone(), cpu: false, cpuset: false };
            jobs.insert(job, SlurmCgroups { members: dir, counters });
        }
        for (mount, tree) in self.trees(node) {
            let users = subdirs(&tree).filter(|(name, _)| name.starts_with("uid_"));
            for (job, members) in users.flat_map(|(_, dir)| jobs_in(&dir)) {
                let within = members.strip_prefix(mount).unwrap_or(&members);
                let [memory, cpuacct] = ["memory", "cpuacct"]
                    .map(|name| self.controllers.get(name).unwrap_or(mount).join(within));
                let (cpu, cpuset, devices, pids, unified) = Default::default();
                let counters = Cgroup::V1 { memory, cpuacct, cpu, cpuset, devices, pids, unified };
                jobs.entry(job).or_insert(SlurmCgroups { members, counters });
            }
        }
        jobs
    }

    /// Returns the cgroup version that Slurm uses here, or an error if one of the `running` jobs
    /// has no recognisable cgroup.
    fn check(
        &self,
        node: &str,
        running: &BTreeSet<JobId>,
    ) -> Result<Option<ContainmentTier>, UnknownLayout> {
        let found = self.jobs(node);
        if let Some(job) = running.iter().find(|job| !found.contains_key(job)) {
            return Err(UnknownLayout(*job));
        }
        let v1 = || self.trees(node).next().map(|_| ContainmentTier::CgroupV1);
        Ok(self.scopes(node).first().map(|_| ContainmentTier::CgroupV2).or_else(v1))
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "Slurm runs job {0} here, and its cgroups are not in a layout that Anthill knows; \
     it needs ProctrackType=proctrack/cgroup"
)]
pub struct UnknownLayout(JobId);

/// The Slurm jobs on this node that have a step with processes.
fn running_slurm_jobs() -> BTreeSet<JobId> {
    // A container with its own host name is another node. Only root can detect that.
    let host = |process: &str| fs::read_link(format!("/proc/{process}/ns/uts")).ok();
    let is_here =
        |one: &Stat| host(&one.pid.to_string()).is_none_or(|its| Some(its) == host("self"));
    let jobs =
        tree::processes_named("slurmstepd").into_iter().filter(is_here).filter_map(|daemon| {
            // Any process can call itself `slurmstepd`, so require that it runs as root.
            tree::real_uid(daemon.pid).filter(|&uid| uid == 0)?;
            job_in_title(daemon.pid).filter(|_| !tree::descendants(daemon.pid).is_empty())
        });
    jobs.collect()
}

/// The cgroup version that Slurm uses, or `None` if it has created no cgroups yet. This reads every
/// process.
pub fn slurm_layout(node: &str) -> Result<Option<ContainmentTier>, UnknownLayout> {
    // Retry once, since a job that starts or ends during the check causes a false error.
    let look = || CgroupMounts::mounted().check(node, &running_slurm_jobs());
    look().or_else(|_| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        look()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(root: &Path, dirs: &[&str]) -> CgroupMounts {
        for dir in dirs {
            fs::create_dir_all(root.join(dir)).unwrap();
        }
        let root = root.display();
        CgroupMounts::of(&format!(
            "1 0 0:1 / {root}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
             2 0 0:2 / {root}/freezer rw - cgroup cgroup rw,freezer\n\
             3 0 0:3 / {root}/memory rw - cgroup cgroup rw,memory\n\
             4 0 0:4 / {root}/v2 rw - cgroup2 cgroup2 rw\n"
        ))
    }

    fn numbers(layout: &CgroupMounts) -> Vec<u64> {
        layout.jobs("n1").keys().map(|job| job.number()).collect()
    }

    #[test]
    fn jobs_are_found_in_both_versions_and_only_on_our_node() {
        let root = tempfile::tempdir().unwrap();
        let v1 = layout(root.path(), &["freezer/slurm/uid_5/job_7", "memory/slurm/uid_0/job_8"]);
        assert_eq!(numbers(&v1), [7, 8]);
        let Cgroup::V1 { cpuacct, .. } = &v1.jobs("n1")[&JobId::new(7)].counters else { panic!() };
        assert_eq!(*cpuacct, root.path().join("cpu,cpuacct/slurm/uid_5/job_7"));

        let root = tempfile::tempdir().unwrap();
        let scopes = [
            "n1_slurmstepd.scope/job_3",
            "n1_slurmstepd.scope/system",
            "n2_slurmstepd.scope/job_4",
        ]
        .map(|dir| format!("v2/system.slice/{dir}"));
        let v2 = layout(root.path(), &scopes.each_ref().map(String::as_str));
        assert_eq!(numbers(&v2), [3]);
        assert_eq!(v2.check("n1", &[JobId::new(3)].into()), Ok(Some(ContainmentTier::CgroupV2)));
    }

    #[test]
    fn a_scope_is_found_in_any_slice_but_not_in_a_users_service() {
        let root = tempfile::tempdir().unwrap();
        let dirs = [
            "v2/hpc.slice/slurmstepd.scope/job_3",
            "v2/hpc.slice/hpc-jobs.slice/slurmstepd.scope/job_4",
            "v2/user.slice/user-5.slice/user@5.service/app.slice/slurmstepd.scope/job_5",
        ];
        assert_eq!(numbers(&layout(root.path(), &dirs)), [3, 4]);
    }

    #[test]
    fn a_directory_named_by_sluid_belongs_to_the_job_in_slurmstepds_title() {
        use std::os::unix::process::CommandExt;
        use std::process::{Command, Stdio};

        let root = tempfile::tempdir().unwrap();
        let job_dir = root.path().join("v2/system.slice/slurmstepd.scope/sEKNKTV3WPV500");
        let start = |title: &str, cgroup: &str| {
            let mut command = Command::new("sh");
            command.arg0(title).stdin(Stdio::piped());
            let child = command.spawn().unwrap();
            while job_in_title(child.id() as i32).is_none() {
                std::thread::yield_now();
            }
            fs::create_dir_all(job_dir.join(cgroup)).unwrap();
            fs::write(job_dir.join(cgroup).join("cgroup.procs"), child.id().to_string()).unwrap();
            child
        };
        let layout = layout(root.path(), &[]);
        let mut impostor = start("slurmstepd: [99.0]", "step_batch/user/task_0");
        assert!(numbers(&layout).is_empty());
        let mut daemon = start("slurmstepd: [12.batch]", "step_batch/slurm");
        assert_eq!(numbers(&layout), [12]);
        assert_eq!(layout.jobs("n1")[&JobId::new(12)].members, job_dir);
        // `wait` closes the input of each shell, which ends it.
        assert!(impostor.wait().is_ok() && daemon.wait().is_ok());
    }

    #[test]
    fn a_running_job_without_a_known_cgroup_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        let other = layout(root.path(), &["v2/system.slice/slurmstepd.scope/s5K1KKYAYG5D00"]);
        assert!(
            other.check("n1", &[JobId::new(3)].into()).unwrap_err().to_string().contains("job 3")
        );
    }
}
