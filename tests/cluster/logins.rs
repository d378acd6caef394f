//! Simulates users who work on a node outside any job.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::WORKLOAD;

/// A node's root cgroup, beneath the test's own, and the users' programs.
pub(crate) struct Logins {
    pub(crate) cgroup: PathBuf,
    programs: Vec<Child>,
}

impl Logins {
    pub(crate) fn new() -> Self {
        let is_v2 = Path::new("/sys/fs/cgroup/cgroup.procs").exists();
        let (mount, mark) = if is_v2 { ("", "0::") } else { ("/cpuacct", "cpuacct:") };
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = own.lines().find_map(|line| line.split_once(mark)).unwrap().1;
        let cgroup = Path::new(&format!("/sys/fs/cgroup{mount}{own}"))
            .join(format!("anthill-logins-{}", fastrand::u32(..)));
        fs::create_dir(&cgroup).unwrap();
        Self { cgroup, programs: Vec::new() }
    }

    pub(crate) fn site(&self) -> EnrolledCluster {
        let mut site = EnrolledCluster::new(1, 0);
        site.add_with("n1", &format!("root_cgroup = {:?}", self.cgroup), &[]);
        site.await_health();
        site
    }

    pub(crate) fn spin_elsewhere(&mut self, uid: u32) -> u32 {
        let mut program = std::process::Command::new(&*WORKLOAD);
        self.programs.push(program.args(["spin", "300"]).uid(uid).gid(uid).spawn().unwrap());
        self.programs.last().unwrap().id()
    }

    pub(crate) fn spin(&mut self, uid: u32) -> u32 {
        let pid = self.spin_elsewhere(uid);
        fs::write(self.cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
        pid
    }

    pub(crate) fn end_all(&mut self) {
        for mut program in self.programs.drain(..) {
            let _ = program.kill().and_then(|()| program.wait());
        }
    }
}

impl Drop for Logins {
    fn drop(&mut self) {
        self.end_all();
        let _ = fs::remove_dir(&self.cgroup);
    }
}
