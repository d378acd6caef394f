//! Where keepers and jobs live, if not beneath the agent.
//!
//! systemd kills a unit's whole tree when it restarts it, and cannot start it again while its
//! cgroup has children with controllers. So jobs go in a second, delegated unit, whose one process
//! does nothing but say where that is.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anthill_protocol::disk::{self, At};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cgroup::set;
use super::{Cgroup, probe};

const UNIT: &str = "anthill-jobs.service";
const UNIT_RUNTIME_DIR: &str = "/run/anthill-jobs";
/// How long launches wait for the unit to start, or to come back.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL_EVERY: Duration = Duration::from_millis(100);
const CHECK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Shelter {
    /// The parent of the jobs' cgroups.
    pub(crate) cgroup: Option<Cgroup>,
    /// The cgroups that a keeper moves to.
    pub(crate) keepers: Vec<PathBuf>,
}

/// Makes this process's cgroup ready for jobs, and describes it in `file`.
pub fn offer_shelter(file: &Path) -> disk::Result<()> {
    let cgroup = Cgroup::prepare();
    disk::save(file, &Shelter { cgroup, keepers: probe::own_dirs() })
}

/// Where the agent finds the shelter. The unit's cgroups go when it stops, and are new after a
/// restart, so its file is read for each launch.
pub(crate) enum ShelterSource {
    OwnCgroup(Shelter),
    Unit { file: PathBuf, missing_since: Mutex<Option<Instant>> },
}

impl ShelterSource {
    pub(crate) fn new(file: Option<PathBuf>) -> Self {
        match file {
            Some(file) => Self::Unit { file, missing_since: Mutex::default() },
            None => Self::OwnCgroup(Shelter { cgroup: Cgroup::prepare(), keepers: Vec::new() }),
        }
    }

    /// Blocks while the unit is away, until it has been away for [`PATIENCE`].
    pub(crate) fn current(&self) -> disk::Result<Shelter> {
        let (file, missing_since) = match self {
            Self::OwnCgroup(shelter) => return Ok(shelter.clone()),
            Self::Unit { file, missing_since } => (file, missing_since),
        };
        loop {
            if let Some(mut shelter) = Shelter::load(file) {
                *missing_since.lock() = None;
                // The unit is not restarted by an upgrade, and may not have enabled this.
                if let Some(cgroup) = &mut shelter.cgroup {
                    cgroup.enable_pids(&shelter.keepers);
                }
                return Ok(shelter);
            }
            if missing_since.lock().get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                let why = format!("{UNIT} is not running; see `systemctl status {UNIT}`");
                return Err(std::io::Error::other(why)).at(file);
            }
            std::thread::sleep(POLL_EVERY);
        }
    }

    /// Starts the unit whenever it is away. A unit file that `join` once wrote is never replaced,
    /// and may have no `Restart=`.
    pub(crate) async fn keep_running(&self) -> Infallible {
        let Self::Unit { file, missing_since } = self else { return std::future::pending().await };
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if Shelter::load(file).is_some() {
                *missing_since.lock() = None;
            } else if file.starts_with(UNIT_RUNTIME_DIR) {
                tracing::warn!("{UNIT} is not running; starting it");
                let mut start = tokio::process::Command::new("systemctl");
                if let Err(error) = start.args(["start", UNIT]).stdin(Stdio::null()).status().await
                {
                    tracing::warn!(%error, "cannot run systemctl");
                }
            }
        }
    }
}

impl Shelter {
    /// None unless the cgroups that `file` describes exist.
    fn load(file: &Path) -> Option<Self> {
        let shelter: Self = disk::load(file).ok()??;
        shelter.keepers.iter().all(|dir| dir.exists()).then_some(shelter)
    }

    pub(crate) fn is_beneath(&self, cgroup: &Path) -> bool {
        let dirs = if self.keepers.is_empty() { &probe::own_dirs() } else { &self.keepers };
        dirs.iter().any(|dir| dir.starts_with(cgroup))
    }
}

pub(crate) fn enter(cgroups: &[PathBuf]) -> disk::Result<()> {
    cgroups.iter().try_for_each(|dir| set(dir, "cgroup.procs", 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_waits_for_a_missing_unit_only_so_long() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("shelter");
        let offer = |name: &str| {
            let keepers = vec![dir.path().join(name)];
            disk::save(&file, &Shelter { cgroup: None, keepers }).unwrap();
        };
        offer("removed");
        let missing_since = Mutex::new(Instant::now().checked_sub(PATIENCE));
        let source = ShelterSource::Unit { file: file.clone(), missing_since };
        assert!(source.current().err().unwrap().to_string().contains("is not running"));

        let source = ShelterSource::new(Some(file.clone()));
        std::thread::scope(|scope| {
            let launch = scope.spawn(|| source.current().unwrap().keepers);
            std::thread::sleep(2 * POLL_EVERY);
            std::fs::create_dir(dir.path().join("new")).unwrap();
            offer("new");
            assert_eq!(launch.join().unwrap(), [dir.path().join("new")]);
        });
    }
}
