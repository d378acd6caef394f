//! Looks up the user and groups that a job runs as in this node's NSS, and switches to them.

use std::ffi::CString;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anthill_profiler::process::{read_kernel_file, status_ids};
use anthill_protocol::User;
use nix::unistd::{self, Gid, Uid};

use crate::usage::login_processes::PROFILER_GID;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub(super) enum UserLookupError {
    #[error("the node's agent is not root, so it cannot run jobs as {0}")]
    NotRoot(String),
    #[error("the node knows no user {0}")]
    Unknown(String),
    #[error("{name} has uid {here} on the node, but {there} where the job was submitted")]
    OtherUid { name: String, here: Uid, there: u32 },
    #[error("the node's user lookup (NSS) failed: {0}")]
    Directory(#[from] nix::Error),
}

impl UserLookupError {
    /// Whether the error should drain the node. An unknown user does not, or one user's jobs could
    /// drain every node.
    pub(super) fn is_node_fault(&self) -> bool {
        matches!(self, Self::Directory(_))
    }
}

pub(super) enum JobCredentials {
    /// The supervisor is not root, and already runs as the job's user.
    Unchanged,
    Other {
        uid: Uid,
        gid: Gid,
        groups: Vec<Gid>,
    },
}

impl JobCredentials {
    /// Looks up `user` with a timeout. On success the lookup thread has ended, so the caller can
    /// still fork.
    pub(super) fn resolve(user: &User) -> Result<Self, UserLookupError> {
        match unistd::geteuid() {
            us if us.is_root() => {}
            us if us.as_raw() == user.uid => return Ok(Self::Unchanged),
            _ => return Err(UserLookupError::NotRoot(user.name.clone())),
        }
        let user = user.clone();
        Self::await_lookup(move || Self::look_up(user))
    }

    /// Runs the lookup on another thread, because a user directory can hang.
    fn await_lookup(
        look_up: impl FnOnce() -> Result<Self, UserLookupError> + Send + 'static,
    ) -> Result<Self, UserLookupError> {
        let (answer, answered) = mpsc::sync_channel(1);
        let lookup = thread::spawn(move || answer.send(look_up()));
        let account = answered.recv_timeout(LOOKUP_TIMEOUT).map_err(|_| nix::Error::ETIMEDOUT)?;
        let _ = lookup.join();
        account
    }

    fn look_up(User { name, uid: there }: User) -> Result<Self, UserLookupError> {
        let (Some(entry), Ok(c_name)) = (unistd::User::from_name(&name)?, CString::new(&*name))
        else {
            return Err(UserLookupError::Unknown(name));
        };
        if entry.uid.as_raw() != there {
            return Err(UserLookupError::OtherUid { name, here: entry.uid, there });
        }
        let groups = unistd::getgrouplist(&c_name, entry.gid)?;
        Ok(Self::Other { uid: entry.uid, gid: entry.gid, groups })
    }

    /// The credentials of a running process of the user `uid`, which need no lookup.
    pub(super) fn of_process(pid: i32, uid: u32) -> Option<Self> {
        if !unistd::geteuid().is_root() {
            return (unistd::geteuid().as_raw() == uid).then_some(Self::Unchanged);
        }
        let status = read_kernel_file(format!("/proc/{pid}/status"))?;
        let ids = |name| status_ids(&status, name);
        // Use the ids only if the real, effective, saved and file system ids all agree. A
        // set-user-id or set-group-id program has ids that the user does not have.
        let gid = *ids("Gid:").first()?;
        let is_plain = ids("Uid:") == [uid; 4] && ids("Gid:") == [gid; 4];
        let groups = ids("Groups:").into_iter().map(Gid::from_raw).collect();
        is_plain.then_some(Self::Other { uid: uid.into(), gid: gid.into(), groups })
    }

    pub(super) fn uid(&self) -> u32 {
        match self {
            Self::Unchanged => unistd::geteuid().as_raw(),
            Self::Other { uid, .. } => uid.as_raw(),
        }
    }

    /// The same credentials, with the group that marks a profiler process.
    pub(super) fn for_profiler(&self) -> Self {
        let Self::Other { uid, gid, groups } = self else { return Self::Unchanged };
        // Add the group only if every group id is mapped. In a user namespace, it may not exist.
        let exists = read_kernel_file("/proc/self/gid_map")
            .is_none_or(|map| map.contains(&u32::MAX.to_string()));
        let groups = groups.iter().copied().chain(exists.then_some(PROFILER_GID.into())).collect();
        Self::Other { uid: *uid, gid: *gid, groups }
    }

    /// Switches to the job's user, giving up root permanently.
    pub(super) fn drop_privileges(&self) -> nix::Result<()> {
        let Self::Other { uid, gid, groups } = self else { return Ok(()) };
        match unistd::setgroups(groups) {
            // Root in a user namespace may not set groups, and has no other user to switch to.
            Err(nix::Error::EPERM) if uid.is_root() => {}
            other => other?,
        }
        unistd::setresgid(*gid, *gid, *gid)?;
        unistd::setresuid(*uid, *uid, *uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "takes 30 s"]
    fn a_user_lookup_of_over_30_s_is_the_nodes_fault() {
        let after = |seconds| {
            JobCredentials::await_lookup(move || {
                thread::sleep(Duration::from_secs(seconds));
                Ok(JobCredentials::Unchanged)
            })
        };
        let lookups = [27, 33].map(|seconds| thread::spawn(move || after(seconds)));
        let faults =
            lookups.map(|lookup| lookup.join().unwrap().err().map(|error| error.is_node_fault()));
        assert_eq!(faults, [None, Some(true)]);
    }
}
