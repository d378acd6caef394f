//! Starts and stops a machine's daemons through systemd, where it has that.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Daemon, Machine, publish};
use crate::daemon::pid_lock;

const UNIT_DIR: &str = "/etc/systemd/system";
/// Where a package would have put them.
const PACKAGED_UNIT_DIRS: [&str; 3] =
    ["/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const PACKAGED_BINARY: &str = "/usr/bin/anthill";

macro_rules! unit {
    ($name:literal) => {
        ($name, include_str!(concat!("../../packaging/systemd/", $name)))
    };
}

/// The daemon's own comes first.
fn units(daemon: Daemon) -> &'static [(&'static str, &'static str)] {
    match daemon {
        Daemon::Collector => &[unit!("anthill-collector.service")],
        Daemon::Agent => &[unit!("anthill-agent.service"), unit!("anthill-jobs.service")],
    }
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let done =
        Command::new("systemctl").args(arguments).output().context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    ensure!(
        done.status.success(),
        "`systemctl {}` failed: {}",
        arguments.join(" "),
        complaint.trim()
    );
    Ok(())
}

impl Machine {
    pub(crate) fn has_systemd(&self) -> bool {
        self.is_systems() && Path::new("/run/systemd/system").exists()
    }

    pub(crate) fn runs(&self, daemon: Daemon) -> bool {
        pid_lock::holder(&self.dir(daemon)).is_some()
    }

    /// Fails now if [`Self::stop`] would later.
    pub(crate) fn check_stoppable(&self, daemon: Daemon) -> Result<()> {
        let name = daemon.name();
        ensure!(
            self.has_systemd() || !self.runs(daemon),
            "this machine's {name} is running; stop it first"
        );
        Ok(())
    }

    /// Whoever could replace this binary would be root at the next boot.
    pub(crate) fn check_startable(&self, is_wanted: bool) -> Result<()> {
        let binary = std::env::current_exe()?;
        let is_roots = |path: &Path| {
            path.metadata().is_ok_and(|found| {
                // Debian's group `staff`, which is for admins, may have /usr/local.
                let shared = if found.gid() < 100 { 0o002 } else { 0o022 };
                found.uid() == 0 && (found.mode() & shared == 0 || found.mode() & 0o1000 != 0)
            })
        };
        ensure!(
            !(is_wanted && self.has_systemd()) || binary.ancestors().all(is_roots),
            "systemd would run {0} as root, and others can change it; run `install {0} /usr/local/bin/`, and use that copy",
            binary.display()
        );
        Ok(())
    }

    pub(crate) fn stop(&self, daemon: Daemon) -> Result<()> {
        self.check_stoppable(daemon)?;
        let (name, _) = units(daemon)[0];
        // A unit between two restarts holds no lock, and one that was never installed is no error.
        let stopped = if self.has_systemd() { systemctl(&["stop", name]) } else { Ok(()) };
        if self.runs(daemon) { stopped } else { Ok(()) }
    }

    /// Installs whichever of the daemon's units are missing, and starts it now and at each boot.
    pub(crate) fn start(&self, daemon: Daemon) -> Result<()> {
        let binary = std::env::current_exe()?.display().to_string();
        let binary =
            format!("\"{}\"", binary.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"));
        for (name, text) in units(daemon) {
            let mut dirs = PACKAGED_UNIT_DIRS.into_iter().chain([UNIT_DIR]);
            if !dirs.any(|dir| Path::new(dir).join(name).exists()) {
                publish(&Path::new(UNIT_DIR).join(name), &text.replace(PACKAGED_BINARY, &binary))?;
            }
        }
        systemctl(&["daemon-reload"])?;
        systemctl(&["enable", "--now", units(daemon)[0].0])
    }
}
