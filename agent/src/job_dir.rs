//! The folder in which a job's own processes find their job. `ANTHILL_JOB_DIR` names it. Only the
//! keeper can change what it holds, and only the job's user can open that.
//!
//! | File | Is |
//! |---|---|
//! | `script` | The job's script |
//! | `layout` | Its nodes, their porters and its credential, and which node this is |
//! | `revoked-tokens` | Which tokens the porter must refuse |
//! | `keeper.sock` | Where the keeper takes an [`Errand`] |
//! | `metrics` | What the job publishes |
//! | `seats` | Locked by the steps that are running |
//! | `bin/` | Slurm's commands, for a job that came through them |
//! | `hosts.*`, `anthill-rsh` | For `mpirun` |

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::launch::{Launch, Layout};
use anthill_protocol::settings::{RevokedTokens, TokenRef};
use anthill_protocol::{codec, slurm};
use serde::{Deserialize, Serialize};

use crate::socket::short_path;

pub(crate) const VARIABLE: &str = "ANTHILL_JOB_DIR";
/// The name under which the binary is `mpirun`'s remote shell.
pub const REMOTE_SHELL: &str = "anthill-rsh";
pub(crate) const OPEN_MPI_HOSTS: &str = "hosts.openmpi";
pub(crate) const MPICH_HOSTS: &str = "hosts.mpich";
const SOCKET: &str = "keeper.sock";
const REVOKED_TOKENS: &str = "revoked-tokens";
pub(crate) const MAX_ERRAND_BYTES: usize = 16 << 10;

/// What a job's own processes ask of its keeper, one to a connection. The keeper may be root, so
/// this is all that it reads of them.
#[derive(Serialize, Deserialize)]
pub(crate) enum Errand {
    /// With it come a file that holds the program, its input, output and errors, and for a rank,
    /// its PMI socket. Each later byte is a signal for the task, and hanging up kills it. The
    /// keeper answers with its wait status, as four big-endian bytes.
    Spawn(Spawn),
    /// If the job fails with this code, this is why.
    Blame { exit_code: i32, reason: String },
    /// The command that the job was attached to has gone.
    Abandon,
    /// For the job's timeline.
    Mark(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Spawn {
    pub(crate) rank: Option<u32>,
    /// Places among the job's CPUs on this node. Empty means all.
    pub(crate) seats: Vec<u32>,
    pub(crate) has_terminal: bool,
    /// Signals for the job pass over `mpirun`'s daemons.
    pub(crate) is_helper: bool,
    /// Its step's number and command, for the job's timeline.
    pub(crate) step: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JobDir(pub(crate) PathBuf);

impl JobDir {
    /// That of the job which this process is part of.
    pub fn current() -> Option<Self> {
        std::env::var_os(VARIABLE).filter(|dir| !dir.is_empty()).map(|dir| Self(dir.into()))
    }

    pub(crate) fn script(&self) -> PathBuf {
        self.0.join("script")
    }

    pub(crate) fn seats(&self) -> PathBuf {
        self.0.join("seats")
    }

    pub(crate) fn commands(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub(crate) fn metrics(&self) -> PathBuf {
        self.0.join("metrics")
    }

    fn put(&self, path: &Path, bytes: &[u8], mode: u32, uid: u32) -> disk::Result<()> {
        let mut file = disk::create_new(path)?;
        file.write_all(bytes)
            .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
            .at(path)?;
        fchown(&file, Some(uid), None).at(path)
    }

    pub(crate) fn create(&self, launch: &Launch, binary: &Path) -> disk::Result<UnixListener> {
        let uid = launch.user.uid;
        fs::create_dir(&self.0)
            .and_then(|()| fs::set_permissions(&self.0, Permissions::from_mode(0o711)))
            .at(&self.0)?;
        self.put(&self.metrics(), &[], 0o600, uid)?;
        if launch.share == 0 {
            self.put(&self.seats(), &[], 0o600, uid)?;
            launch
                .program
                .script
                .iter()
                .try_for_each(|script| self.put(&self.script(), script, 0o500, uid))?;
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
                self.put(&self.0.join(file), lines.collect::<String>().as_bytes(), 0o400, uid)?;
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
        self.put(&self.0.join("layout"), &layout, 0o400, launch.user.uid)
    }

    /// With which of its shares is this node's.
    pub(crate) fn layout(&self) -> disk::Result<(Layout, usize)> {
        let path = self.0.join("layout");
        codec::decode(&fs::read(&path).at(&path)?).map_err(|error| FileError::damaged(&path, error))
    }

    /// If the list cannot be written, the old one is removed, so that the porter takes no token.
    pub(crate) fn save_revoked_tokens(
        &self,
        revoked: Option<&RevokedTokens>,
        uid: u32,
    ) -> disk::Result<()> {
        let path = self.0.join(REVOKED_TOKENS);
        let draft = path.with_added_extension("draft");
        let _ = fs::remove_file(&draft);
        self.put(&draft, &codec::encode(&revoked), 0o400, uid)
            .and_then(|()| fs::rename(&draft, &path).at(&path))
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

    /// Returns once the keeper has taken it.
    pub fn mark(&self, label: &str) -> io::Result<()> {
        let mut keeper = self.call_keeper()?;
        keeper.write_all(&codec::encode(&Errand::Mark(label.into())))?;
        keeper.read(&mut [0]).map(drop)
    }

    pub(crate) fn call_keeper(&self) -> io::Result<UnixStream> {
        let (_dir, path) = short_path(&self.0, SOCKET)?;
        UnixStream::connect(path)
    }
}
