//! Finds the cgroup that holds supervisors and jobs, which under systemd is not the agent's.
//!
//! systemd kills a unit's whole tree when it restarts it, and cannot start it again while its
//! cgroup has children with controllers. So jobs go in a second, delegated unit, whose only process
//! writes the unit's cgroup paths to a file.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anthill_protocol::encoding::disk::{self, PathContext};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cgroup::{Cgroup, write_control};
use super::probe;

const UNIT: &str = "anthill-jobs.service";
const UNIT_RUNTIME_DIR: &str = "/run/anthill-jobs";
/// How long a launch waits for the systemd unit that holds jobs to start or restart.
const UNIT_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The cgroups in which an agent's jobs and supervisors run.
#[derive(Clone, Serialize, Deserialize)]
pub struct DelegatedCgroup {
    /// The parent of the jobs' cgroups.
    pub cgroup: Option<Cgroup>,
    /// The cgroups that each supervisor moves into. Empty if supervisors stay in the agent's.
    #[serde(rename = "keepers")]
    pub supervisors: Vec<PathBuf>,
}

/// Prepares this process's cgroup for jobs, and describes it in `file` for the agent.
pub fn publish_delegated_cgroup(file: &Path) -> disk::Result<()> {
    let cgroup = Cgroup::prepare();
    disk::save(file, &DelegatedCgroup { cgroup, supervisors: probe::own_dirs() })
}

/// Where the agent gets the [`DelegatedCgroup`] from. The unit's cgroups are removed when it stops
/// and are new after a restart, so its file is read for each launch.
pub enum CgroupSource {
    OwnCgroup(DelegatedCgroup),
    Unit { file: PathBuf, missing_since: Mutex<Option<Instant>> },
}

impl CgroupSource {
    pub fn new(file: Option<PathBuf>) -> Self {
        match file {
            Some(file) => Self::Unit { file, missing_since: Mutex::default() },
            None => Self::OwnCgroup(DelegatedCgroup {
                cgroup: Cgroup::prepare(),
                supervisors: Vec::new(),
            }),
        }
    }

    /// Returns the current cgroups. Blocks while the unit is down, and fails once it has been down
    /// for [`UNIT_TIMEOUT`].
    pub fn current(&self) -> disk::Result<DelegatedCgroup> {
        let (file, missing_since) = match self {
            Self::OwnCgroup(delegated) => return Ok(delegated.clone()),
            Self::Unit { file, missing_since } => (file, missing_since),
        };
        loop {
            if let Some(mut delegated) = DelegatedCgroup::load(file) {
                *missing_since.lock() = None;
                // Enable the `pids` controller here too. An upgrade does not restart the unit, so
                // it may have been set up by an older version that did not enable it.
                if let Some(cgroup) = &mut delegated.cgroup {
                    cgroup.enable_pids(&delegated.supervisors);
                }
                return Ok(delegated);
            }
            if missing_since.lock().get_or_insert_with(Instant::now).elapsed() >= UNIT_TIMEOUT {
                let why = format!("{UNIT} is not running; see `systemctl status {UNIT}`");
                return Err(std::io::Error::other(why)).at(file);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Restarts the unit whenever it is down. A unit file that `anthill join` wrote is never
    /// replaced, and may lack `Restart=`.
    pub async fn keep_running(&self) -> Infallible {
        let Self::Unit { file, missing_since } = self else { return std::future::pending().await };
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if DelegatedCgroup::load(file).is_some() {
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

impl DelegatedCgroup {
    /// Reads `file`. Returns `None` unless the cgroups that it describes exist.
    fn load(file: &Path) -> Option<Self> {
        let delegated: Self = disk::load(file).ok()??;
        delegated.supervisors.iter().all(|dir| dir.exists()).then_some(delegated)
    }

    pub fn is_beneath(&self, cgroup: &Path) -> bool {
        let dirs = if self.supervisors.is_empty() { &probe::own_dirs() } else { &self.supervisors };
        dirs.iter().any(|dir| dir.starts_with(cgroup))
    }
}

pub(crate) fn join_cgroups(cgroups: &[PathBuf]) -> disk::Result<()> {
    cgroups.iter().try_for_each(|dir| write_control(dir, "cgroup.procs", 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_waits_for_a_missing_unit_until_the_timeout() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("shelter");
        let offer = |name: &str| {
            let supervisors = vec![dir.path().join(name)];
            disk::save(&file, &DelegatedCgroup { cgroup: None, supervisors }).unwrap();
        };
        offer("removed");
        let missing_since = Mutex::new(Instant::now().checked_sub(UNIT_TIMEOUT));
        let source = CgroupSource::Unit { file: file.clone(), missing_since };
        assert!(source.current().err().unwrap().to_string().contains("is not running"));

        let source = CgroupSource::new(Some(file.clone()));
        std::thread::scope(|scope| {
            let launch = scope.spawn(|| source.current().unwrap().supervisors);
            std::thread::sleep(2 * POLL_INTERVAL);
            std::fs::create_dir(dir.path().join("new")).unwrap();
            offer("new");
            assert_eq!(launch.join().unwrap(), [dir.path().join("new")]);
        });
    }
}
