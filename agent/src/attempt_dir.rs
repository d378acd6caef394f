//! The folder through which an agent and a keeper talk, so that either can outlive the other.
//!
//! | File | Written by | Means |
//! |---|---|---|
//! | `brief` | agent | What to run, and where |
//! | `control` | agent | A FIFO that the keeper holds open while it lives; a byte is a [`Nudge`] |
//! | `steering` | agent | The latest [`Steering`] |
//! | `recall` | agent | The [`Notice`] that keeps it suspended for the machine's owner |
//! | `ready` | keeper | Its porter's port |
//! | `started` | keeper, fsynced before it forks | The attempt must never start again |
//! | `dossier` | keeper, each second | What it has seen so far |
//! | `tail` | keeper, when nudged | The end of the job's log |
//! | `energy` | agent | The job's joules so far, and the CPU time that they cover |
//! | `suspension` | agent | For how long the job has been suspended, for the `watchdog` |
//! | `outcome` | keeper, fsynced | How it ended |

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::dossier::Dossier;
use anthill_protocol::job::Outcome;
use anthill_protocol::launch::{Launch, Steering};
use anthill_protocol::owner::Recall;
use anthill_protocol::{AttemptId, codec};
use jiff::Timestamp;
use nix::sys::stat::Mode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::containment::Cgroup;
use crate::job_dir::JobDir;
use crate::keeper::Hooks;
use crate::offer::Grant;

const TAIL_PATIENCE_MS: u32 = 500;

pub(crate) enum Nudge {
    Stop,
    Steer,
    Tail,
    /// It is another job's turn. This holds for a [`TURN_LEASE`], so a dead agent freezes nothing.
    Wait,
    Go,
    /// Asks for nothing. The `watchdog` looks whether the keeper has read it.
    Ping,
}

pub(crate) const TURN_LEASE: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) why: Recall,
    /// By the clock that samples have. The keeper then ends the job, with or without an agent.
    pub(crate) leaves_at_ms: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Brief {
    pub(crate) launch: Launch,
    pub(crate) grant: Grant,
    pub(crate) hooks: Hooks,
    /// Where a porter listens.
    pub(crate) listen: IpAddr,
    pub(crate) binary: PathBuf,
    pub(crate) traces: Traces,
    /// The cgroups that the keeper moves to, out of the agent's.
    pub(crate) shelter: Vec<PathBuf>,
    /// Whether it gets only what the machine's owner leaves.
    #[serde(default)]
    pub(crate) is_guest: bool,
}

impl Brief {
    /// A framework's task names no folder, and runs in its temporary one.
    pub(crate) fn give_sandbox(&mut self) {
        if self.launch.program.folder.is_empty() {
            let program = std::sync::Arc::make_mut(&mut self.launch.program);
            program.folder = self.traces.temporary.clone().into();
            program.environment.push(("MESOS_SANDBOX".into(), program.folder.clone()));
            program.environment.insert(0, ("HOME".into(), program.folder.clone()));
        }
    }
}

/// What an attempt leaves on the node, by which the agent can clean up if its keeper dies.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Traces {
    /// Unique to the attempt on this machine. It is in the environment of the job's processes.
    pub(crate) tag: String,
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) dir: JobDir,
    pub(crate) temporary: PathBuf,
    /// The job's uid and gid, once a keeper that is root has looked them up.
    #[serde(default)]
    pub(crate) user: Option<(u32, u32)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Started {
    pub(crate) keeper: i32,
    pub(crate) at: Timestamp,
    pub(crate) clock_ms: i64,
    pub(crate) traces: Traces,
}

#[derive(Clone)]
pub(crate) struct AttemptDir(pub(crate) PathBuf);

pub(crate) fn root(agent_dir: &Path) -> PathBuf {
    agent_dir.join("attempts")
}

impl AttemptDir {
    pub(crate) fn new(agent_dir: &Path, attempt: AttemptId) -> Self {
        Self(root(agent_dir).join(attempt.to_string()))
    }

    pub(crate) fn list(agent_dir: &Path) -> Vec<(AttemptId, Self)> {
        Self::list_in(&root(agent_dir))
    }

    pub(crate) fn list_in(folder: &Path) -> Vec<(AttemptId, Self)> {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let named = |entry: fs::DirEntry| {
            Some((entry.file_name().to_str()?.parse().ok()?, Self(entry.path())))
        };
        entries.filter_map(named).collect()
    }

    /// Returns the keeper's end of the FIFO. Opening it before the keeper exists leaves no moment
    /// in which a starting keeper looks dead.
    pub(crate) fn create(&self, brief: &impl Serialize) -> disk::Result<File> {
        fs::create_dir(&self.0).at(&self.0)?;
        let path = self.0.join("brief");
        disk::create_new(&path)?.write_all(&codec::encode(brief)).at(&path)?;
        let path = self.0.join("control");
        nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR).at(&path)?;
        OpenOptions::new().read(true).write(true).open(&path).at(&path)
    }

    pub(crate) fn brief(&self) -> disk::Result<Brief> {
        self.read_brief()
    }

    pub(crate) fn read_brief<T: DeserializeOwned>(&self) -> disk::Result<T> {
        let path = self.0.join("brief");
        codec::decode(&fs::read(&path).at(&path)?).map_err(|error| FileError::damaged(&path, error))
    }

    /// The agent's end of the FIFO, which opens only while the keeper lives.
    pub(crate) fn reach_keeper(&self) -> Option<File> {
        let mut options = OpenOptions::new();
        options.write(true).custom_flags(nix::libc::O_NONBLOCK).open(self.0.join("control")).ok()
    }

    pub(crate) fn nudge(&self, nudge: Nudge) {
        // A keeper that has gone needs no asking.
        let _ = self.reach_keeper().map(|mut control| control.write(&[nudge as u8]));
    }

    pub(crate) fn steer(&self, steering: &Steering) -> disk::Result<()> {
        disk::save(&self.0.join("steering"), steering).map(|()| self.nudge(Nudge::Steer))
    }

    pub(crate) fn steering(&self) -> Steering {
        disk::load(&self.0.join("steering")).ok().flatten().unwrap_or_default()
    }

    pub(crate) fn give_notice(&self, notice: Option<&Notice>) -> disk::Result<()> {
        let path = self.0.join("recall");
        notice.map_or_else(|| fs::remove_file(&path).at(&path), |it| disk::save(&path, it))?;
        self.nudge(Nudge::Steer);
        Ok(())
    }

    pub(crate) fn notice(&self) -> Option<Notice> {
        disk::load(&self.0.join("recall")).ok().flatten()
    }

    pub(crate) fn mark_ready(&self, port: u16) -> disk::Result<()> {
        disk::save(&self.0.join("ready"), &port)
    }

    pub(crate) fn ready(&self) -> Option<u16> {
        disk::load(&self.0.join("ready")).ok().flatten()
    }

    pub(crate) fn mark_started(&self, started: &Started) -> disk::Result<()> {
        disk::save(&self.0.join("started"), started)?;
        disk::sync_parent(&self.0)
    }

    pub(crate) fn started(&self) -> disk::Result<Option<Started>> {
        disk::load(&self.0.join("started"))
    }

    pub(crate) fn create_dossier(&self) -> std::io::Result<File> {
        File::options().write(true).create_new(true).mode(0o600).open(self.0.join("dossier"))
    }

    /// A read that meets the keeper's write fails its checksum, and is tried again.
    pub(crate) fn dossier(&self) -> Option<Dossier> {
        let load = || disk::load(&self.0.join("dossier"));
        load().or_else(|_| load()).ok().flatten()
    }

    /// The same for the sampler, where no other keeper will ever have this folder.
    pub(crate) fn kept_dossier(&self) -> Option<Dossier> {
        let bytes = crate::kept::read(self.0.join("dossier"))?;
        let whole =
            disk::records(&bytes).next().flatten().and_then(|record| codec::decode(record).ok());
        whole.or_else(|| self.dossier())
    }

    /// Not fsynced, since it is an estimate, and a power cut ends the job anyway.
    pub(crate) fn note_energy(&self, joules: f64, cpu_usec: u64) {
        let _ = fs::write(self.0.join("energy"), codec::encode_compact(&(joules, cpu_usec)));
    }

    pub(crate) fn energy(&self) -> Option<(f64, u64)> {
        codec::decode(&fs::read(self.0.join("energy")).ok()?).ok()
    }

    pub(crate) fn tail(&self) -> PathBuf {
        self.0.join("tail")
    }

    pub(crate) fn ask_for_tail(&self) -> Option<String> {
        let _ = fs::remove_file(self.tail());
        self.reach_keeper().map(|_| self.nudge(Nudge::Tail))?;
        (0..TAIL_PATIENCE_MS / 5).find_map(|_| {
            std::thread::sleep(Duration::from_millis(5));
            fs::read_to_string(self.tail()).ok()
        })
    }

    pub(crate) fn save_outcome(&self, outcome: &Outcome) -> disk::Result<()> {
        disk::save(&self.0.join("outcome"), outcome)
    }

    pub(crate) fn outcome(&self) -> Option<Outcome> {
        disk::load(&self.0.join("outcome")).ok().flatten()
    }

    /// Also if it cannot be read.
    pub(crate) fn has_outcome_file(&self) -> bool {
        self.0.join("outcome").exists()
    }

    pub(crate) fn remove(&self) -> disk::Result<()> {
        if self.0.exists() { fs::remove_dir_all(&self.0).at(&self.0) } else { Ok(()) }
    }
}

/// How many keepers live under an agent's folder, whether or not the agent does.
pub fn running_jobs(agent_dir: &Path) -> usize {
    AttemptDir::list(agent_dir).iter().filter(|(_, dir)| dir.reach_keeper().is_some()).count()
}

/// Asks each of those keepers to stop its job.
pub fn stop_jobs(agent_dir: &Path) {
    let shadows = AttemptDir::list_in(&agent_dir.join(crate::shadows::FOLDER));
    AttemptDir::list(agent_dir).iter().chain(&shadows).for_each(|(_, dir)| dir.nudge(Nudge::Stop));
    crate::watchdog::resume_stopped_keepers(agent_dir);
}
