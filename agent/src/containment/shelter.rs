//! Where keepers and jobs live, if not beneath the agent.
//!
//! systemd kills a unit's whole tree when it restarts it, and cannot start it again while its
//! cgroup has children with controllers. So jobs go in a second, delegated unit, whose one process
//! does nothing but say where that is.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::disk::{self, At};
use serde::{Deserialize, Serialize};

use super::cgroup::set;
use super::{Cgroup, probe};

const PATIENCE_TENTHS: u32 = 300;

#[derive(Serialize, Deserialize)]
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

impl Shelter {
    /// The one that `file` describes, or else our own cgroup.
    pub(crate) async fn find(file: Option<&Path>) -> disk::Result<Self> {
        let Some(file) = file else {
            return Ok(Self { cgroup: Cgroup::prepare(), keepers: Vec::new() });
        };
        for _ in 0..PATIENCE_TENTHS {
            if let Some(shelter) = disk::load(file)? {
                return Ok(shelter);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(std::io::Error::other("anthill-jobs.service has not started")).at(file)
    }

    pub(crate) fn is_beneath(&self, cgroup: &Path) -> bool {
        let dirs = if self.keepers.is_empty() { &probe::own_dirs() } else { &self.keepers };
        dirs.iter().any(|dir| dir.starts_with(cgroup))
    }
}

pub(crate) fn enter(cgroups: &[PathBuf]) -> disk::Result<()> {
    cgroups.iter().try_for_each(|dir| set(dir, "cgroup.procs", 0))
}
