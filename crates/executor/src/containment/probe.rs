//! Tests whether this process can create cgroups for jobs beneath its own.

use std::fs;
use std::path::{Path, PathBuf};

use anthill_profiler::process::read_kernel_file;
use anthill_protocol::RandomId;
use anthill_protocol::encoding::disk::{self, FileError, PathContext};
use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroups};

use super::cgroup::{Cgroup, write_control};

/// The leaf cgroup that the agent moves into, because v2 gives controllers only to the children of
/// a cgroup with no processes.
const AGENT_LEAF: &str = "anthill-agent";

#[derive(Debug, thiserror::Error)]
pub enum CgroupsUnavailable {
    #[error("no cgroup hierarchy offers this process the memory controller")]
    NotOffered,
    #[error("this process shares its cgroup, {}, with other processes", .0.display())]
    Shared(PathBuf),
    #[error("cannot create cgroups in {0}")]
    Refused(#[from] FileError),
}

/// The directory of this process's cgroup under a v1 `controller`, or with `None`, in the v2
/// hierarchy.
fn own_dir(cgroups: &str, mounts: &str, controller: Option<&str>) -> Option<PathBuf> {
    let groups = ProcessCGroups::from_buf_read(cgroups.as_bytes()).ok()?.0;
    let group = groups.into_iter().find(|group| match controller {
        Some(controller) => group.controllers.iter().any(|name| name == controller),
        None => group.hierarchy == 0,
    })?;
    let mounts = mounts.lines().filter_map(|line| MountInfo::from_line(line).ok());
    let mut hierarchies = mounts.filter(|mount| match controller {
        Some(controller) => {
            mount.fs_type == "cgroup"
                && match controller.split_once('=') {
                    Some((key, name)) => mount.super_options.get(key) == Some(&Some(name.into())),
                    None => mount.super_options.contains_key(controller),
                }
        }
        None => mount.fs_type == "cgroup2",
    });
    // In a container, the mount may show only a part of the hierarchy.
    hierarchies.find_map(|mount| {
        Some(mount.mount_point.join(Path::new(&group.pathname).strip_prefix(&mount.root).ok()?))
    })
}

fn own_files() -> [String; 2] {
    ["/proc/self/cgroup", "/proc/self/mountinfo"]
        .map(|path| read_kernel_file(path).unwrap_or_default())
}

/// The directory of this process's cgroup in every mounted hierarchy.
pub(super) fn own_dirs() -> Vec<PathBuf> {
    let [cgroups, mounts] = own_files();
    let groups = ProcessCGroups::from_buf_read(cgroups.as_bytes()).map_or(Vec::new(), |all| all.0);
    let controllers =
        groups.iter().map(|group| group.controllers.first().filter(|_| group.hierarchy != 0));
    controllers
        .filter_map(|controller| own_dir(&cgroups, &mounts, controller.map(String::as_str)))
        .collect()
}

pub(super) fn try_create_child(dir: &Path) -> disk::Result<()> {
    let child = dir.join(format!("anthill-probe-{}", RandomId::generate()));
    fs::create_dir(&child).and_then(|()| fs::remove_dir(&child)).at(dir)
}

/// Whether `dir` is the root of the v2 hierarchy. The root has no `cgroup.type`, and may hold both
/// processes and children.
pub(super) fn is_root(dir: &Path) -> bool {
    !dir.join("cgroup.type").exists()
}

impl Cgroup {
    /// Finds the cgroup beneath which jobs could go, and leaves nothing changed.
    pub fn probe() -> Result<Self, CgroupsUnavailable> {
        let [cgroups, mounts] = own_files();
        let own = |controller| own_dir(&cgroups, &mounts, controller);

        if let Some(dir) = own(None) {
            let controllers = read_kernel_file(dir.join("cgroup.controllers")).unwrap_or_default();
            let offers = |wanted| controllers.split_ascii_whitespace().any(|name| name == wanted);
            if offers("memory") {
                try_create_child(&dir)?;
                let cgroup =
                    Self::V2 { dir: dir.clone(), cpu: offers("cpu"), cpuset: offers("cpuset") };
                let alone = is_root(&dir) || cgroup.processes() == [std::process::id() as i32];
                return if alone { Ok(cgroup) } else { Err(CgroupsUnavailable::Shared(dir)) };
            }
        }
        let (memory, cpuacct) =
            own(Some("memory")).zip(own(Some("cpuacct"))).ok_or(CgroupsUnavailable::NotOffered)?;
        try_create_child(&memory)?;
        try_create_child(&cpuacct)?;
        let optional = |controller| own(controller).filter(|dir| try_create_child(dir).is_ok());
        let [cpu, cpuset, devices, pids] =
            ["cpu", "cpuset", "devices", "pids"].map(|name| optional(Some(name)));
        Ok(Self::V1 { memory, cpuacct, cpu, cpuset, devices, pids, unified: optional(None) })
    }

    /// Probes the cgroup and enables its controllers for jobs. With `None`, jobs are contained only
    /// by their process tree.
    pub(crate) fn prepare() -> Option<Self> {
        let prepared = Self::probe().and_then(|cgroup| match cgroup {
            Self::V2 { dir, .. } => Ok(enable_controllers(dir)?),
            v1 => Ok(v1),
        });
        prepared.inspect_err(|why| tracing::info!(%why, "jobs will run without cgroups")).ok()
    }
}

fn enable_controllers(dir: PathBuf) -> disk::Result<Cgroup> {
    if !is_root(&dir) {
        let leaf = dir.join(AGENT_LEAF);
        fs::create_dir_all(&leaf).at(&leaf)?;
        write_control(&leaf, "cgroup.procs", 0)?;
    }
    write_control(&dir, "cgroup.subtree_control", "+memory")?;
    // The `cpu` controller may not be delegated, and the kernel refuses it while real-time tasks
    // run outside the root.
    let cpu = write_control(&dir, "cgroup.subtree_control", "+cpu").is_ok();
    let cpuset = write_control(&dir, "cgroup.subtree_control", "+cpuset").is_ok();
    let mut cgroup = Cgroup::V2 { dir, cpu, cpuset };
    cgroup.enable_pids(&[]);
    Ok(cgroup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_cgroup_is_found_with_joined_controllers_partial_mounts_and_colons() {
        let cgroups =
            "4:cpu,cpuacct:/box/a:b\n3:memory:/box/a:b\n1:name=systemd:/unit\n0::/slice\n";
        let mounts = "\
            30 20 0:1 /box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
            31 20 0:2 /elsewhere /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            33 20 0:4 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,name=systemd\n\
            32 20 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let own = |controller| own_dir(cgroups, mounts, controller);
        assert_eq!(own(Some("cpuacct")), Some("/sys/fs/cgroup/cpu,cpuacct/a:b".into()));
        assert_eq!(own(Some("memory")), None);
        assert_eq!(own(Some("name=systemd")), Some("/sys/fs/cgroup/systemd/unit".into()));
        assert_eq!(own(None), Some("/sys/fs/cgroup/unified/slice".into()));
    }
}
