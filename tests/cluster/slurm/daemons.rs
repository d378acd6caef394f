//! Runs a real Slurm on the hosts of a [`Network`].

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::namespaces::Network;

pub(super) const SCRIPTS_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/slurm");

/// The id of Slurm's first job.
pub(super) const FIRST_JOB: u32 = 701;

pub(super) struct Slurm {
    pub(super) config: PathBuf,
    daemons: Vec<Child>,
}

/// Returns a command that runs on one of the site's hosts, in the scratch directory.
pub(super) fn on_host(site: &EnrolledCluster, host: &str, script: &str) -> Command {
    let words = site.network.as_ref().map(|network: &Network| network.enter(host)).unwrap();
    let mut command = site.on(host).in_scratch(&words[0]);
    let folder = format!("--wd={}", site.scratch.path("").display());
    command.args(&words[1..]).args([&folder, "sh", "-c", script]);
    command
}

impl Slurm {
    pub(super) fn start(site: &EnrolledCluster, has_gpus: bool) -> Self {
        let dir = site.scratch.path("slurm");
        let mut slurm = Self { config: dir.join("slurm.conf"), daemons: Vec::new() };
        for (hosts, role) in [(&["c1"][..], "controller"), (&["n1", "n2"], "node")] {
            for host in hosts {
                let mut command =
                    on_host(site, host, &format!("exec '{SCRIPTS_DIR}/daemons' {dir:?} {role}"));
                command.envs(has_gpus.then_some(("ANTHILL_TEST_GPUS", "1")));
                slurm
                    .daemons
                    .push(command.stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn().unwrap());
            }
            for output in slurm.daemons.iter_mut().filter_map(|daemon| daemon.stdout.take()) {
                assert_eq!(BufReader::new(output).lines().next().unwrap().unwrap(), "ready");
            }
        }
        slurm
    }

    pub(super) fn shell(&self, site: &EnrolledCluster, script: &str) -> Command {
        let mut command = on_host(site, "c1", script);
        command.env("SLURM_CONF", &self.config);
        command
    }
}

impl Drop for Slurm {
    /// Stops the daemons: `wait` closes each one's standard input, which ends it.
    fn drop(&mut self) {
        let ends = Vec::from_iter(self.daemons.iter_mut().rev().flat_map(Child::wait));
        let is_clean = ends.iter().all(|end| end.success());
        assert!(is_clean || std::thread::panicking(), "Slurm has left cgroups or mounts: {ends:?}");
    }
}
