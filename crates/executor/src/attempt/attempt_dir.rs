//! The directory through which an agent and a supervisor communicate, so that either can outlive
//! the other.
//!
//! | File | Written by | Holds |
//! |---|---|---|
//! | `brief` | agent | The [`AttemptSpec`]: what to run, and where |
//! | `control` | agent | A FIFO, open while the supervisor lives; each byte is a [`SupervisorCommand`] |
//! | `steering` | agent | The latest [`DesiredState`] |
//! | `recall` | agent | The [`EvictionNotice`] that suspends the job for the machine's owner |
//! | `ready` | supervisor | The step daemon's port |
//! | `started` | supervisor, fsynced before it forks | Proof that the attempt must not start again |
//! | `dossier` | supervisor, each second | The attempt profile so far |
//! | `tail` | supervisor, on request | The end of the job's log |
//! | `stacks` | supervisor, now and then, and on request | The encoded stack profile so far |
//! | `energy` | agent | The job's joules so far, and the CPU time that they cover |
//! | `suspension` | agent | How long the job has been suspended, for the agent's watchdog |
//! | `outcome` | supervisor, fsynced | How the attempt ended |

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::AttemptId;
use anthill_protocol::config::workstation::EvictionReason;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, FileError, PathContext};
use anthill_protocol::job::Outcome;
use anthill_protocol::job::attempt_profile::AttemptProfile;
use anthill_protocol::job::launch::{DesiredState, Launch};
use jiff::Timestamp;
use nix::sys::stat::Mode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::job_dir::JobDir;
use crate::containment::Cgroup;
use crate::containment::allocatable::Grant;

const LOG_TAIL_TIMEOUT_MS: u32 = 500;
const STACKS_TIMEOUT_MS: u32 = 1500;

/// A one-byte command that the agent writes to a supervisor's control FIFO.
pub enum SupervisorCommand {
    Stop,
    ReloadState,
    WriteLogTail,
    /// Freezes the job during another job's time slice. The pause expires after [`PAUSE_LEASE`], so
    /// a dead agent leaves nothing frozen.
    Pause,
    Resume,
    /// Only wakes the supervisor. The agent's watchdog checks whether the supervisor has read it.
    Ping,
    /// Saves the stack profile now, with a snapshot of where each thread is.
    SaveStacks,
    /// Tells a watcher that its Slurm job is still running, and so may start another step here.
    KeepWatching,
}

pub const PAUSE_LEASE: Duration = Duration::from_secs(2);

/// Suspends a job for a workstation's owner, and says when it must leave the machine.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct EvictionNotice {
    pub why: EvictionReason,
    /// When the supervisor ends the job, with or without an agent, on the boot-time clock.
    pub leaves_at_ms: i64,
}

/// Everything that a supervisor needs to run one attempt.
#[derive(Serialize, Deserialize)]
pub struct AttemptSpec {
    pub launch: Launch,
    pub grant: Grant,
    pub hooks: Hooks,
    /// The address on which the step daemon listens.
    pub listen: IpAddr,
    pub binary: PathBuf,
    #[serde(rename = "traces")]
    pub node_resources: AttemptResources,
    /// The cgroups that the supervisor moves into, to leave the agent's.
    #[serde(rename = "shelter")]
    pub supervisor_cgroups: Vec<PathBuf>,
    /// Whether the job runs on a workstation, and so gets only what the owner leaves idle.
    pub is_guest: bool,
}

impl AttemptSpec {
    /// Makes the temporary directory the working directory of a job that names none, as a Mesos
    /// framework's task does.
    pub(crate) fn default_to_sandbox(&mut self) {
        if self.launch.program.dir.is_empty() {
            let program = std::sync::Arc::make_mut(&mut self.launch.program);
            program.dir = self.node_resources.temporary.clone().into();
            program.environment.push(("MESOS_SANDBOX".into(), program.dir.clone()));
            program.environment.insert(0, ("HOME".into(), program.dir.clone()));
        }
    }
}

/// What an attempt creates on the node. The agent uses this record to clean up if the supervisor
/// dies.
#[derive(Clone, Serialize, Deserialize)]
pub struct AttemptResources {
    /// A string unique to the attempt on this machine, which is set in the environment of the job's
    /// processes.
    pub tag: String,
    pub cgroup: Option<Cgroup>,
    pub dir: JobDir,
    pub temporary: PathBuf,
    /// The job's uid and gid. A supervisor that runs as root fills these in after looking them up.
    #[serde(default)]
    pub user: Option<(u32, u32)>,
}

/// The contents of the `started` file.
#[derive(Serialize, Deserialize)]
pub struct StartRecord {
    #[serde(rename = "keeper")]
    pub supervisor: i32,
    pub(crate) at: Timestamp,
    pub clock_ms: i64,
    #[serde(rename = "traces")]
    pub node_resources: AttemptResources,
}

/// The path of one attempt's directory.
#[derive(Clone)]
pub struct AttemptDir(pub PathBuf);

pub fn attempts_root(agent_dir: &Path) -> PathBuf {
    agent_dir.join("attempts")
}

impl AttemptDir {
    pub fn new(agent_dir: &Path, attempt: AttemptId) -> Self {
        Self(attempts_root(agent_dir).join(attempt.to_string()))
    }

    pub fn list(agent_dir: &Path) -> Vec<(AttemptId, Self)> {
        Self::list_in(&attempts_root(agent_dir))
    }

    pub fn list_in(parent: &Path) -> Vec<(AttemptId, Self)> {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let named = |entry: fs::DirEntry| {
            Some((entry.file_name().to_str()?.parse().ok()?, Self(entry.path())))
        };
        entries.filter_map(named).collect()
    }

    /// Creates the directory, and returns the supervisor's end of the FIFO. That end is opened
    /// before the supervisor exists, so a starting supervisor never looks dead.
    pub fn create(&self, spec: &impl Serialize) -> disk::Result<File> {
        fs::create_dir(&self.0).at(&self.0)?;
        let path = self.0.join("brief");
        disk::create_new(&path)?.write_all(&codec::encode(spec)).at(&path)?;
        let path = self.0.join("control");
        nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR).at(&path)?;
        OpenOptions::new().read(true).write(true).open(&path).at(&path)
    }

    pub fn spec(&self) -> disk::Result<AttemptSpec> {
        self.read_spec()
    }

    pub fn read_spec<T: DeserializeOwned>(&self) -> disk::Result<T> {
        let path = self.0.join("brief");
        codec::decode(&fs::read(&path).at(&path)?).map_err(|error| FileError::damaged(&path, error))
    }

    /// Opens the agent's end of the FIFO. Returns `None` if the supervisor has exited.
    pub fn connect_to_supervisor(&self) -> Option<File> {
        let mut options = OpenOptions::new();
        options.write(true).custom_flags(nix::libc::O_NONBLOCK).open(self.0.join("control")).ok()
    }

    pub fn send_command(&self, command: SupervisorCommand) {
        // A supervisor that has exited needs no command.
        let _ = self.connect_to_supervisor().map(|mut control| control.write(&[command as u8]));
    }

    pub fn set_desired_state(&self, state: &DesiredState) -> disk::Result<()> {
        disk::save(&self.0.join("steering"), state)
            .map(|()| self.send_command(SupervisorCommand::ReloadState))
    }

    pub fn desired_state(&self) -> DesiredState {
        disk::load(&self.0.join("steering")).ok().flatten().unwrap_or_default()
    }

    pub fn set_eviction_notice(
        &self,
        eviction_notice: Option<&EvictionNotice>,
    ) -> disk::Result<()> {
        let path = self.0.join("recall");
        eviction_notice
            .map_or_else(|| fs::remove_file(&path).at(&path), |it| disk::save(&path, it))?;
        self.send_command(SupervisorCommand::ReloadState);
        Ok(())
    }

    pub fn eviction_notice(&self) -> Option<EvictionNotice> {
        disk::load(&self.0.join("recall")).ok().flatten()
    }

    pub(crate) fn mark_ready(&self, port: u16) -> disk::Result<()> {
        disk::save(&self.0.join("ready"), &port)
    }

    pub fn ready_port(&self) -> Option<u16> {
        disk::load(&self.0.join("ready")).ok().flatten()
    }

    pub(crate) fn mark_started(&self, start_record: &StartRecord) -> disk::Result<()> {
        disk::save(&self.0.join("started"), start_record)?;
        disk::sync_parent(&self.0)
    }

    pub fn start_record(&self) -> disk::Result<Option<StartRecord>> {
        disk::load(&self.0.join("started"))
    }

    pub(crate) fn create_attempt_profile(&self) -> std::io::Result<File> {
        File::options().write(true).create_new(true).mode(0o600).open(self.0.join("dossier"))
    }

    /// Reads the attempt profile. A read that races with the supervisor's write fails its checksum,
    /// and is retried once.
    pub fn attempt_profile(&self) -> Option<AttemptProfile> {
        let load = || disk::load(&self.0.join("dossier"));
        load().or_else(|_| load()).ok().flatten()
    }

    /// Reads the attempt profile through the sampler's cache of open files. Use this only for a
    /// directory that no other supervisor will reuse.
    pub fn cached_attempt_profile(&self) -> Option<AttemptProfile> {
        let bytes = anthill_profiler::process::fd_cache::read(self.0.join("dossier"))?;
        let whole =
            disk::records(&bytes).next().flatten().and_then(|record| codec::decode(record).ok());
        whole.or_else(|| self.attempt_profile())
    }

    /// Saves the job's energy so far. The file is not fsynced, since it is an estimate and a power
    /// cut ends the job anyway.
    pub fn save_energy(&self, joules: f64, cpu_usec: u64) {
        let _ = fs::write(self.0.join("energy"), codec::encode_compact(&(joules, cpu_usec)));
    }

    pub fn energy(&self) -> Option<(f64, u64)> {
        codec::decode(&fs::read(self.0.join("energy")).ok()?).ok()
    }

    pub(crate) fn log_tail_path(&self) -> PathBuf {
        self.0.join("tail")
    }

    pub fn request_log_tail(&self) -> Option<String> {
        let _ = fs::remove_file(self.log_tail_path());
        self.connect_to_supervisor().map(|_| self.send_command(SupervisorCommand::WriteLogTail))?;
        (0..LOG_TAIL_TIMEOUT_MS / 5).find_map(|_| {
            std::thread::sleep(Duration::from_millis(5));
            fs::read_to_string(self.log_tail_path()).ok()
        })
    }

    fn stack_profile_path(&self) -> PathBuf {
        self.0.join("stacks")
    }

    /// Replaces the stack profile. The file is not fsynced, since its encoding has a checksum and a
    /// power cut ends the job anyway.
    pub fn save_stack_profile(&self, encoded: &[u8]) -> std::io::Result<()> {
        let partial = self.0.join("stacks.new");
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        options.open(&partial)?.write_all(encoded)?;
        fs::rename(partial, self.stack_profile_path())
    }

    /// The stack profile that was saved last. Once the outcome has been saved, this is the final one.
    pub fn stack_profile(&self) -> Option<Vec<u8>> {
        fs::read(self.stack_profile_path()).ok()
    }

    pub fn stack_profile_saved_at(&self) -> Option<Timestamp> {
        fs::metadata(self.stack_profile_path()).ok()?.modified().ok()?.try_into().ok()
    }

    /// Asks the supervisor for an up-to-date stack profile, and waits for it. If none comes in time,
    /// returns the one that was saved last.
    pub fn request_stack_profile(&self) -> Option<Vec<u8>> {
        let version = || fs::metadata(self.stack_profile_path()).ok().map(|it| it.ino());
        let before = version();
        self.send_command(SupervisorCommand::SaveStacks);
        for _ in 0..STACKS_TIMEOUT_MS / 5 {
            if version() != before || self.connect_to_supervisor().is_none() {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        self.stack_profile()
    }

    pub fn save_outcome(&self, outcome: &Outcome) -> disk::Result<()> {
        disk::save(&self.0.join("outcome"), outcome)
    }

    pub fn outcome(&self) -> Option<Outcome> {
        disk::load(&self.0.join("outcome")).ok().flatten()
    }

    /// Whether the outcome file exists, even if it is unreadable.
    pub(crate) fn has_outcome_file(&self) -> bool {
        self.0.join("outcome").exists()
    }

    pub fn remove(&self) -> disk::Result<()> {
        if self.0.exists() { fs::remove_dir_all(&self.0).at(&self.0) } else { Ok(()) }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hooks {
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
}

pub const WATCHERS_DIR: &str = "shadows";
