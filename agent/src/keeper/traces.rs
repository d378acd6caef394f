//! Makes and removes what an attempt has on the node: its cgroup and its two folders.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anthill_protocol::disk::{self, At};
use anthill_protocol::rota::Coscheduling;

use crate::attempt_dir::{Brief, Traces};

/// Returns the keeper's socket, and whether the node's other GPUs are denied to the job.
pub(super) fn create(brief: &Brief) -> disk::Result<(UnixListener, bool)> {
    let Brief {
        launch, grant, binary, traces: Traces { cgroup, dir, temporary, user, .. }, ..
    } = brief;
    let listener = dir.create(launch, binary)?;
    DirBuilder::new().mode(0o700).create(temporary).at(temporary)?;
    if let Some((uid, gid)) = *user {
        lchown(temporary, Some(uid), Some(gid)).at(temporary)?;
    }
    let Some(cgroup) = cgroup else { return Ok((listener, false)) };
    let share = launch.own_share();
    cgroup.create(
        share.memory_bytes,
        launch.resources.cpus.and(Some(share.cpus)).filter(|&cpus| cpus > 0),
        &grant.cpus,
    )?;
    if let Some(limit) = grant.max_processes {
        cgroup.limit_processes(limit)?;
    }
    let terms = launch.rota.as_ref().map(|rota| rota.terms).unwrap_or_default();
    if brief.is_guest {
        cgroup.go_last();
    } else if terms.coscheduling != Coscheduling::None && terms.local_percent > 0 {
        cgroup.go_first();
    }
    Ok((listener, cgroup.deny(grant.others_gpus.iter().map(|gpu| gpu.device.as_path()))?))
}

/// `rm` copes with any depth, where `remove_dir_all` would run out of stack on what a job built. It
/// runs as the job's user, whoever owns the folder now: they may have moved in, mounted, or put in
/// its place what they could not delete.
fn remove_temporary(dir: &Path, user: Option<(u32, u32)>) {
    let Some(found) = fs::remove_dir(dir).err().and_then(|_| dir.symlink_metadata().ok()) else {
        return;
    };
    let run = |words: &[&str]| {
        let mut command = Command::new(words[0]);
        if let Some((uid, gid)) = user {
            command.uid(uid).gid(gid);
        } else if nix::unistd::geteuid().is_root() {
            return false;
        }
        command.args(&words[1..]).arg(dir).env_clear().stdin(Stdio::null()).stderr(Stdio::null());
        command.status().is_ok_and(|status| status.success())
    };
    // The folder around it may be closed to the user.
    let remove = || run(&["/bin/rm", "-rf"]) || fs::remove_dir(dir).is_ok();
    if !(remove() || found.is_dir() && run(&["/bin/chmod", "-R", "u+rwx"]) && remove()) {
        tracing::warn!(dir = %dir.display(), "cannot remove a job's temporary folder");
    }
}

pub(super) fn remove(Traces { cgroup, dir, temporary, user, .. }: &Traces) {
    let _ = fs::remove_dir_all(&dir.0);
    remove_temporary(temporary, *user);
    let Some(cgroup) = cgroup else { return };
    // A killed process leaves the list a moment before it lets go of its cgroup.
    let deadline = Instant::now() + Duration::from_secs(2);
    while let Err(error) = cgroup.remove() {
        if Instant::now() > deadline {
            return tracing::warn!(%error, "cannot remove a job's cgroup");
        }
        thread::sleep(Duration::from_millis(10));
    }
}
