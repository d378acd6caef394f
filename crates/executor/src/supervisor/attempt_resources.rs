//! Creates and removes an attempt's cgroup, job directory and temporary directory.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::job::time_sharing::Coscheduling;

use crate::attempt::attempt_dir::{AttemptResources, AttemptSpec};

/// Creates the resources. Returns the supervisor's socket, and whether the job is denied access to
/// the node's other GPUs.
pub(super) fn create(spec: &AttemptSpec) -> disk::Result<(UnixListener, bool)> {
    let AttemptSpec {
        launch,
        grant,
        binary,
        node_resources: AttemptResources { cgroup, dir, temporary, user, .. },
        ..
    } = spec;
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
    let terms = launch.time_share.as_ref().map(|share| share.terms).unwrap_or_default();
    if spec.is_guest {
        cgroup.set_idle_priority();
    } else if terms.coscheduling != Coscheduling::None && terms.local_percent > 0 {
        cgroup.set_high_priority();
    }
    Ok((listener, cgroup.deny_devices(grant.denied_devices().into_iter())?))
}

/// Removes the job's temporary directory by running `rm` as the job's user.
///
/// `rm` copes with any depth, whereas `remove_dir_all` could overflow the stack on a tree that a
/// job built. Only the user's rights are used, whoever owns the directory by now. The user may have
/// moved, mounted or substituted something there that they could not delete themselves.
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
    // The user may lack permission on the parent directory, so the supervisor removes the emptied
    // directory itself.
    let remove = || run(&["/bin/rm", "-rf"]) || fs::remove_dir(dir).is_ok();
    if !(remove() || found.is_dir() && run(&["/bin/chmod", "-R", "u+rwx"]) && remove()) {
        tracing::warn!(dir = %dir.display(), "cannot remove a job's temporary directory");
    }
}

pub(super) fn remove(AttemptResources { cgroup, dir, temporary, user, .. }: &AttemptResources) {
    let _ = fs::remove_dir_all(&dir.0);
    remove_temporary(temporary, *user);
    let Some(cgroup) = cgroup else { return };
    // Retry, since a killed process leaves `cgroup.procs` a moment before it releases its cgroup.
    let deadline = Instant::now() + Duration::from_secs(2);
    while let Err(error) = cgroup.remove() {
        if Instant::now() > deadline {
            return tracing::warn!(%error, "cannot remove a job's cgroup");
        }
        thread::sleep(Duration::from_millis(10));
    }
}
