//! The two schedulers under test, each with one node that offers 64 CPUs, on loopback.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use tempfile::TempDir;

pub(crate) const ANTHILL: &str = env!("CARGO_BIN_EXE_anthill");

pub(crate) fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// A temporary directory on a real disk, so that commits are durable.
fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub(crate) trait Queue {
    fn dir(&self) -> &Path;
    /// Submits a job, and returns its id.
    fn submit(&self, tasks: Option<u32>, script: &str) -> String;
    fn wait(&self, id: &str);
}

pub(crate) struct Anthill(TempDir);

impl Anthill {
    pub(crate) fn start() -> Self {
        let cluster = Self(scratch());
        run(&mut cluster.command("up --detach --port 0 --collectors 3 --cpus 64"));
        cluster
    }

    pub(crate) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(ANTHILL);
        command
            .args(words.split(' '))
            .current_dir(self.dir())
            .env("ANTHILL_DIR", self.dir().join("cluster"));
        command
    }
}

impl Queue for Anthill {
    fn dir(&self) -> &Path {
        self.0.path()
    }

    fn submit(&self, tasks: Option<u32>, script: &str) -> String {
        let array = tasks.map(|tasks| format!("--array=1-{tasks}"));
        run(self
            .command("submit --cpus 1 --output /dev/null")
            .args(array)
            .args(["--", "sh", "-c", script]))
    }

    fn wait(&self, id: &str) {
        run(self.command("wait").arg(id));
    }
}

impl Drop for Anthill {
    fn drop(&mut self) {
        let _ = self.command("down").output();
    }
}

pub(crate) struct Slurm(TempDir, Vec<Child>);

impl Slurm {
    /// Starts Slurm with one controller and no cgroups, authentication or accounting, all of which
    /// favours it. Its scheduling settings are the defaults.
    pub(crate) fn start() -> Option<Self> {
        geteuid().is_root().then_some(())?;
        let mut slurm = Self(scratch(), Vec::new());
        let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [controller, node] = ports.map(|listener| listener.local_addr().unwrap().port());
        let dir = slurm.dir().display();
        let settings = format!(
            "ClusterName=bench\nSlurmctldHost=localhost(127.0.0.1)\nSlurmctldPort={controller}\nSlurmdPort={node}\n\
             CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nAuthType=auth/none\nCredType=cred/none\n\
             StateSaveLocation={dir}/state\nSlurmdSpoolDir={dir}/spool\n\
             SlurmctldPidFile={dir}/controller.pid\nSlurmdPidFile={dir}/node.pid\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nMaxArraySize=10000\n\
             SlurmdParameters=config_overrides\nNodeName=localhost NodeAddr=127.0.0.1 CPUs=64\n\
             PartitionName=all Nodes=ALL Default=YES\n"
        );
        fs::write(slurm.dir().join("slurm.conf"), settings).unwrap();
        // The v2 plugin would make cgroups even though nothing uses them.
        fs::write(slurm.dir().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        for daemon in ["slurmctld -D", "slurmd -D -N localhost"] {
            let child = slurm.command(daemon).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            slurm.1.push(child.ok()?);
        }
        slurm.poll("sinfo --noheader --format %T", "idle");
        Some(slurm)
    }

    fn command(&self, words: &str) -> Command {
        let mut words = words.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .current_dir(self.dir())
            .env("SLURM_CONF", self.dir().join("slurm.conf"));
        command
    }

    fn poll(&self, words: &str, wanted: &str) {
        let since = Instant::now();
        while run(&mut self.command(words)) != wanted {
            assert!(since.elapsed() < Duration::from_secs(600), "gave up");
            std::thread::sleep(Duration::from_millis(250));
        }
    }
}

impl Queue for Slurm {
    fn dir(&self) -> &Path {
        self.0.path()
    }

    fn submit(&self, tasks: Option<u32>, script: &str) -> String {
        let array = tasks.map(|tasks| format!("--array=1-{tasks}"));
        run(self
            .command("sbatch --parsable --output /dev/null")
            .args(array)
            .args(["--wrap", script]))
    }

    fn wait(&self, _: &str) {
        self.poll("squeue --noheader", "");
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        for daemon in &mut self.1 {
            let _ =
                kill(Pid::from_raw(daemon.id() as i32), Signal::SIGTERM).map(|()| daemon.wait());
        }
    }
}
