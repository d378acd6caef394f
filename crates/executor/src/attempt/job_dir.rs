//! The directory, named by `ANTHILL_JOB_DIR`, through which a job's processes find their job. Only
//! the supervisor can add or remove its entries, and only the job's user can open them.
//!
//! | File | Holds |
//! |---|---|
//! | `script` | The job's script |
//! | `layout` | The job's nodes, step daemons and credential, and which node this is |
//! | `revoked-tokens` | The tokens that the step daemon must refuse |
//! | `keeper.sock` | The socket on which the supervisor accepts a [`SupervisorRequest`] |
//! | `metrics` | The job's custom metrics |
//! | `seats` | CPU slots, locked by the running steps |
//! | `bin/` | Slurm's commands, for a job that was submitted through them |
//! | `hosts.*`, `anthill-rsh` | Host files and a remote shell for `mpirun` |

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anthill_protocol::config::settings::{RevokedTokens, TokenRef};
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, FileError, PathContext};
use anthill_protocol::job::launch::{Launch, Layout};
use anthill_protocol::job::slurm;
use anthill_protocol::job::steps::StepStart;
use serde::{Deserialize, Serialize};

use super::agent_request::AgentRequest;
use super::mpi_support::MpiSupport;
use crate::os::paths::short_path;

pub(crate) const JOB_DIR_VARIABLE: &str = "ANTHILL_JOB_DIR";
/// The name under which the `anthill` binary acts as `mpirun`'s remote shell.
pub const REMOTE_SHELL: &str = "anthill-rsh";
pub(crate) const OPEN_MPI_HOSTS: &str = "hosts.openmpi";
pub(crate) const MPICH_HOSTS: &str = "hosts.mpich";
const SOCKET: &str = "keeper.sock";
const REVOKED_TOKENS: &str = "revoked-tokens";
pub(crate) const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A step's name, and the reason for its failure, are cut to this size.
pub(crate) const MAX_STEP_TEXT_BYTES: usize = 200;

/// Flags that the supervisor adds to a task's wait status, in bits that `wait` leaves unused. The
/// first says that a process of the task was killed at the step's memory limit. The second says
/// that the step's tasks on all other nodes must end too.
pub(crate) const OUT_OF_MEMORY: i32 = 1 << 24;
pub(crate) const ENDS_STEP: i32 = 1 << 25;

/// A request from a job's process to its supervisor, one per connection. The supervisor may be
/// root, so this and [`StepEnd`] are the only messages that it parses from them.
#[derive(Serialize, Deserialize)]
pub(crate) enum SupervisorRequest {
    /// Starts a task. The message carries descriptors for a file that holds the program, the three
    /// standard streams, and for a rank, its PMI socket.
    ///
    /// Each later byte is a signal for the task, and disconnecting kills it. The supervisor replies
    /// with the task's wait status, as four big-endian bytes.
    Spawn(SpawnRequest),
    /// Supplies the reason to report if the job fails with this exit code.
    Blame { exit_code: i32, reason: String },
    /// Cancels the job, because the command that it was attached to has exited.
    Abandon,
    /// Adds a label to the job's timeline.
    Mark(String),
    /// Opens a step's record, on the job's first node. A [`StepEnd`] follows on the same connection,
    /// and the supervisor acknowledges each of the two with a byte.
    BeginStep(StepStart),
    /// Accepted only from the supervisor's own user. The message carries a descriptor for the file
    /// that takes the answer, and the supervisor sends a byte once it has written that file.
    Agent(AgentRequest),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StepEnd {
    pub(crate) exit_code: i32,
    pub(crate) reason: Option<String>,
}

/// The step that a task belongs to, and the step's memory limit on the task's node.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct StepMember {
    pub(crate) step: u64,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) oom_kills_step: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SpawnRequest {
    pub(crate) rank: Option<u32>,
    /// Indices into the job's CPUs on this node. Empty means all of them.
    #[serde(rename = "seats")]
    pub(crate) cpu_slots: Vec<u32>,
    pub(crate) has_terminal: bool,
    #[serde(default)]
    pub(crate) mpi: MpiSupport,
    /// Whether the task is a daemon of `mpirun`, or a shell that a user opened to inspect the job.
    /// Signals that are sent to the job skip these tasks.
    pub(crate) is_helper: bool,
    /// The step's number and command, for the job's timeline.
    pub(crate) step: Option<String>,
    #[serde(default)]
    pub(crate) member: Option<StepMember>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JobDir(pub PathBuf);

impl JobDir {
    /// The directory of the job that this process is part of, if any.
    pub fn current() -> Option<Self> {
        std::env::var_os(JOB_DIR_VARIABLE).filter(|dir| !dir.is_empty()).map(|dir| Self(dir.into()))
    }

    pub(crate) fn script(&self) -> PathBuf {
        self.0.join("script")
    }

    pub(crate) fn cpu_slots_file(&self) -> PathBuf {
        self.0.join("seats")
    }

    /// Whether this is the job's first node, and has started a step. The file of CPU slots is empty
    /// until then.
    pub fn has_had_steps(&self) -> bool {
        fs::symlink_metadata(self.cpu_slots_file()).is_ok_and(|file| file.len() > 0)
    }

    pub(crate) fn commands(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub fn metrics(&self) -> PathBuf {
        self.0.join("metrics")
    }

    fn write_owned_file(&self, path: &Path, bytes: &[u8], mode: u32, uid: u32) -> disk::Result<()> {
        let mut file = disk::create_new(path)?;
        file.write_all(bytes)
            .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
            .at(path)?;
        fchown(&file, Some(uid), None).at(path)
    }

    /// Replaces a file that the job's processes may be reading.
    fn replace_owned_file(&self, path: &Path, bytes: &[u8], uid: u32) -> disk::Result<()> {
        let draft = path.with_added_extension("draft");
        let _ = fs::remove_file(&draft);
        self.write_owned_file(&draft, bytes, 0o400, uid)?;
        fs::rename(&draft, path).at(path)
    }

    pub(crate) fn create(&self, launch: &Launch, binary: &Path) -> disk::Result<UnixListener> {
        let uid = launch.user.uid;
        fs::create_dir(&self.0)
            .and_then(|()| fs::set_permissions(&self.0, Permissions::from_mode(0o711)))
            .at(&self.0)?;
        self.write_owned_file(&self.metrics(), &[], 0o600, uid)?;
        if launch.share == 0 {
            self.write_owned_file(&self.cpu_slots_file(), &[], 0o600, uid)?;
            launch
                .program
                .script
                .iter()
                .try_for_each(|script| self.write_owned_file(&self.script(), script, 0o500, uid))?;
        }
        if launch.resources.slurm.is_some() {
            let dir = self.commands();
            disk::create_dir(&dir, 0o755)?;
            fs::set_permissions(&dir, Permissions::from_mode(0o755)).at(&dir)?;
            slurm::COMMANDS.iter().try_for_each(|name| symlink(binary, dir.join(name))).at(&dir)?;
        } else if launch.resources.is_parallel() {
            for (file, between) in [(OPEN_MPI_HOSTS, " slots="), (MPICH_HOSTS, ":")] {
                let lines = launch
                    .layout
                    .shares
                    .iter()
                    .map(|one| format!("{}{between}{}\n", one.node, one.tasks));
                self.write_owned_file(
                    &self.0.join(file),
                    lines.collect::<String>().as_bytes(),
                    0o400,
                    uid,
                )?;
            }
            symlink(binary, self.0.join(REMOTE_SHELL)).at(&self.0)?;
        }
        let (_dir, path) = short_path(&self.0, SOCKET).at(&self.0)?;
        let listener = UnixListener::bind(&path).at(&self.0)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))
            .and(lchown(&path, Some(uid), None))
            .at(&self.0)?;
        listener.set_nonblocking(true).at(&self.0)?;
        Ok(listener)
    }

    pub(crate) fn save_layout(&self, launch: &Launch) -> disk::Result<()> {
        let layout = codec::encode(&(&launch.layout, launch.share));
        self.write_owned_file(&self.0.join("layout"), &layout, 0o400, launch.user.uid)
    }

    pub(crate) fn replace_layout(&self, launch: &Launch) -> disk::Result<()> {
        let layout = codec::encode(&(&launch.layout, launch.share));
        self.replace_owned_file(&self.0.join("layout"), &layout, launch.user.uid)
    }

    /// Reads the job's layout, and the index of this node's share in it.
    pub(crate) fn layout(&self) -> disk::Result<(Layout, usize)> {
        let path = self.0.join("layout");
        codec::decode(&fs::read(&path).at(&path)?).map_err(|error| FileError::damaged(&path, error))
    }

    /// Writes the list of revoked tokens for the step daemon. If that fails, the old list is
    /// removed, which makes the step daemon refuse every token.
    pub(crate) fn save_revoked_tokens(
        &self,
        revoked: Option<&RevokedTokens>,
        uid: u32,
    ) -> disk::Result<()> {
        let path = self.0.join(REVOKED_TOKENS);
        self.replace_owned_file(&path, &codec::encode(&revoked), uid)
            .inspect_err(|_| drop(fs::remove_file(&path)))
    }

    pub(crate) fn is_revoked(&self, token: &TokenRef) -> io::Result<bool> {
        let bytes = match fs::read(self.0.join(REVOKED_TOKENS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            other => other?,
        };
        let revoked: Option<RevokedTokens> = codec::decode(&bytes).map_err(io::Error::other)?;
        Ok(revoked.is_some_and(|revoked| revoked.contains(token)))
    }

    /// Adds a label to the job's timeline, and waits until the supervisor has received it.
    pub fn mark(&self, label: &str) -> io::Result<()> {
        let mut supervisor = self.connect_to_supervisor()?;
        supervisor.write_all(&codec::encode(&SupervisorRequest::Mark(label.into())))?;
        supervisor.read(&mut [0]).map(drop)
    }

    pub(crate) fn connect_to_supervisor(&self) -> io::Result<UnixStream> {
        let (_dir, path) = short_path(&self.0, SOCKET)?;
        UnixStream::connect(path)
    }
}
