//! The user and groups that a job runs as, according to this node's NSS.

use std::ffi::CString;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anthill_protocol::User;
use nix::unistd::{self, Gid, Uid};

const LOOKUP_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub(super) enum AccountError {
    #[error("the node's agent is not root, so it cannot run jobs as {0}")]
    NotRoot(String),
    #[error("the node knows no user {0}")]
    Unknown(String),
    #[error("{name} has uid {here} on the node, but {there} where the job was submitted")]
    OtherUid { name: String, here: Uid, there: u32 },
    #[error("the node's user directory failed: {0}")]
    Directory(#[from] nix::Error),
}

impl AccountError {
    /// A user who is unknown on every node must not be able to drain them all.
    pub(super) fn is_the_nodes_fault(&self) -> bool {
        matches!(self, Self::Directory(_))
    }
}

pub(super) enum Account {
    /// The keeper is not root, and the job is its own user's.
    Ours,
    Other {
        uid: Uid,
        gid: Gid,
        groups: Vec<Gid>,
    },
}

impl Account {
    /// On success, the thread that did the lookup has ended.
    pub(super) fn resolve(user: &User) -> Result<Self, AccountError> {
        match unistd::geteuid() {
            us if us.is_root() => {}
            us if us.as_raw() == user.uid => return Ok(Self::Ours),
            _ => return Err(AccountError::NotRoot(user.name.clone())),
        }
        let user = user.clone();
        Self::await_lookup(move || Self::look_up(user))
    }

    /// Runs the lookup on another thread, because a user directory can hang.
    fn await_lookup(
        look_up: impl FnOnce() -> Result<Self, AccountError> + Send + 'static,
    ) -> Result<Self, AccountError> {
        let (answer, answered) = mpsc::sync_channel(1);
        let lookup = thread::spawn(move || answer.send(look_up()));
        let account = answered.recv_timeout(LOOKUP_DEADLINE).map_err(|_| nix::Error::ETIMEDOUT)?;
        let _ = lookup.join();
        account
    }

    fn look_up(User { name, uid: there }: User) -> Result<Self, AccountError> {
        let (Some(entry), Ok(c_name)) = (unistd::User::from_name(&name)?, CString::new(&*name))
        else {
            return Err(AccountError::Unknown(name));
        };
        if entry.uid.as_raw() != there {
            return Err(AccountError::OtherUid { name, here: entry.uid, there });
        }
        let groups = unistd::getgrouplist(&c_name, entry.gid)?;
        Ok(Self::Other { uid: entry.uid, gid: entry.gid, groups })
    }

    /// Gives up root for good.
    pub(super) fn assume(&self) -> nix::Result<()> {
        let Self::Other { uid, gid, groups } = self else { return Ok(()) };
        match unistd::setgroups(groups) {
            // Root in a user namespace may not set groups, and has nobody else to become.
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
    fn a_lookup_of_over_30_s_is_the_nodes_fault() {
        let after = |seconds| {
            Account::await_lookup(move || {
                thread::sleep(Duration::from_secs(seconds));
                Ok(Account::Ours)
            })
        };
        let lookups = [27, 33].map(|seconds| thread::spawn(move || after(seconds)));
        let faults = lookups
            .map(|lookup| lookup.join().unwrap().err().map(|error| error.is_the_nodes_fault()));
        assert_eq!(faults, [None, Some(true)]);
    }
}
