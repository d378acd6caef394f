//! Where Slurm keeps its jobs' cgroups.
//!
//! | Version | A job's folder |
//! |---|---|
//! | v1 | `CONTROLLER/slurm/uid_U/job_N` |
//! | v2 | `SLICE/slurmstepd.scope/job_N` |
//! | v2, from Slurm 26.05 | `SLICE/slurmstepd.scope/SLUID`, such as `sEKNKTV3WPV500` |
//!
//! The slice is `system.slice` unless `CgroupSlice` names another.
//!
//! A Slurm that was built for several daemons on one machine, as Debian's is, has `slurm_NODE` and
//! `NODE_slurmstepd.scope`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anthill_protocol::JobId;
use anthill_protocol::job::Tier;
use procfs::process::{MountInfo, Stat};
use serde::{Deserialize, Serialize};

use crate::containment::{Cgroup, read, tree};

/// Any of these may hold a job's processes, depending on which of its plugins a site uses.
const CONTROLLERS: [&str; 4] = ["freezer", "cpuacct", "memory", "cpuset"];

/// One job's cgroups. Those that Slurm does not use are missing, and so give no figures.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Quarters {
    /// Has every process, in it or beneath it.
    pub(crate) members: PathBuf,
    pub(crate) counters: Cgroup,
}

#[derive(Default)]
pub(crate) struct Layout {
    unified: Option<PathBuf>,
    controllers: BTreeMap<&'static str, PathBuf>,
}

fn folders(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn jobs_in(dir: &Path) -> impl Iterator<Item = (JobId, PathBuf)> + use<> {
    folders(dir).filter_map(|(name, path)| {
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

/// A SLUID does not hold the job's id, but the title of each step's daemon does. The daemon is in
/// `step_N/slurm`, where the job cannot put a process that claims another id.
fn job_of_steps(job_dir: &Path) -> Option<JobId> {
    let mut daemons = folders(job_dir).flat_map(|(_, step)| tree::beneath(&step.join("slurm")));
    daemons.find_map(job_in_title)
}

/// Reads a process's title, such as `slurmstepd: [12.batch]`.
fn job_in_title(pid: i32) -> Option<JobId> {
    let title = read(format!("/proc/{pid}/cmdline"))?;
    job_id(title.strip_prefix("slurmstepd: [")?.split_once('.')?.0)
}

/// Those named for our node if there are any, since others may share the machine.
fn own_roots(all: Vec<(String, PathBuf)>, own: &str) -> Vec<PathBuf> {
    let has_own = all.iter().any(|(name, _)| name.eq_ignore_ascii_case(own));
    let ours = all.into_iter().filter(|(name, _)| !has_own || name.eq_ignore_ascii_case(own));
    ours.map(|(_, path)| path).collect()
}

impl Layout {
    pub(crate) fn mounted() -> Self {
        Self::of(&read("/proc/self/mountinfo").unwrap_or_default())
    }

    /// A later mount hides an earlier one.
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
        let top = self.unified.iter().flat_map(|root| folders(root));
        let mut slices: Vec<PathBuf> = top.map(|(_, path)| path).collect();
        let mut scopes = Vec::new();
        // Services are not entered, because a user may make any folder in one that is delegated.
        while let Some(slice) = slices.pop() {
            for (name, path) in folders(&slice) {
                if name.ends_with("slurmstepd.scope") {
                    scopes.push((name, path));
                } else if name.ends_with(".slice") {
                    slices.push(path);
                }
            }
        }
        own_roots(scopes, &format!("{node}_slurmstepd.scope"))
    }

    /// Each with the root of its hierarchy.
    fn trees(&self, node: &str) -> impl Iterator<Item = (&PathBuf, PathBuf)> {
        let own = format!("slurm_{node}");
        CONTROLLERS.iter().filter_map(|name| self.controllers.get(name)).flat_map(move |mount| {
            let all =
                folders(mount).filter(|(name, _)| name == "slurm" || name.starts_with("slurm_"));
            own_roots(all.collect(), &own).into_iter().map(move |tree| (mount, tree))
        })
    }

    pub(crate) fn jobs(&self, node: &str) -> BTreeMap<JobId, Quarters> {
        let mut jobs = BTreeMap::new();
        for (job, dir) in self.scopes(node).iter().flat_map(|scope| jobs_in(scope)) {
            let counters = Cgroup::V2 { dir: dir.clone(), cpu: false, cpuset: false };
            jobs.insert(job, Quarters { members: dir, counters });
        }
        for (mount, tree) in self.trees(node) {
            let users = folders(&tree).filter(|(name, _)| name.starts_with("uid_"));
            for (job, members) in users.flat_map(|(_, dir)| jobs_in(&dir)) {
                let within = members.strip_prefix(mount).unwrap_or(&members);
                let [memory, cpuacct] = ["memory", "cpuacct"]
                    .map(|name| self.controllers.get(name).unwrap_or(mount).join(within));
                let (cpu, cpuset, devices, pids, unified) = Default::default();
                let counters = Cgroup::V1 { memory, cpuacct, cpu, cpuset, devices, pids, unified };
                jobs.entry(job).or_insert(Quarters { members, counters });
            }
        }
        jobs
    }

    /// What can be said of this node, given the jobs that Slurm is known to be running on it.
    fn judge(&self, node: &str, running: &BTreeSet<JobId>) -> Result<Option<Tier>, String> {
        let found = self.jobs(node);
        if let Some(job) = running.iter().find(|job| !found.contains_key(job)) {
            return Err(format!(
                "Slurm runs job {job} here, and its cgroups are not in a layout that Anthill knows; \
                 it needs ProctrackType=proctrack/cgroup"
            ));
        }
        let v1 = || self.trees(node).next().map(|_| Tier::CgroupV1);
        Ok(self.scopes(node).first().map(|_| Tier::CgroupV2).or_else(v1))
    }
}

/// The jobs that have a step with processes.
fn with_steps() -> BTreeSet<JobId> {
    // A container with a host name of its own is another node. Only root can tell.
    let host = |process: &str| fs::read_link(format!("/proc/{process}/ns/uts")).ok();
    let is_here =
        |one: &Stat| host(&one.pid.to_string()).is_none_or(|its| Some(its) == host("self"));
    let jobs = tree::named("slurmstepd").into_iter().filter(is_here).filter_map(|daemon| {
        // Anyone can take that name, but not as root.
        tree::real_uid(daemon.pid).filter(|&uid| uid == 0)?;
        job_in_title(daemon.pid).filter(|_| !tree::descendants(daemon.pid).is_empty())
    });
    jobs.collect()
}

/// The layout in use, or none if Slurm has made no cgroups yet. It looks at every process.
pub fn slurm_layout(node: &str) -> Result<Option<Tier>, String> {
    // Of two looks, so that a job which starts or ends in between is no evidence.
    let look = || Layout::mounted().judge(node, &with_steps());
    look().or_else(|_| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        look()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(root: &Path, dirs: &[&str]) -> Layout {
        dirs.iter().for_each(|dir| fs::create_dir_all(root.join(dir)).unwrap());
        let root = root.display();
        Layout::of(&format!(
            "1 0 0:1 / {root}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
             2 0 0:2 / {root}/freezer rw - cgroup cgroup rw,freezer\n\
             3 0 0:3 / {root}/memory rw - cgroup cgroup rw,memory\n\
             4 0 0:4 / {root}/v2 rw - cgroup2 cgroup2 rw\n"
        ))
    }

    fn numbers(layout: &Layout) -> Vec<u64> {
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
        assert_eq!(v2.judge("n1", &[JobId::new(3)].into()), Ok(Some(Tier::CgroupV2)));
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
    fn a_folder_named_by_sluid_belongs_to_the_job_in_its_daemons_title() {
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
    fn a_running_job_that_has_no_known_folder_is_a_problem() {
        let root = tempfile::tempdir().unwrap();
        let other = layout(root.path(), &["v2/system.slice/slurmstepd.scope/s5K1KKYAYG5D00"]);
        assert!(other.judge("n1", &[JobId::new(3)].into()).unwrap_err().contains("job 3"));
    }
}
