//! Decides whether a caller is an admin, which jobs they may see, and which nodes their jobs may use.

use std::collections::BTreeSet;

use anthill_consensus::state::closed_nodes::nodes_closed_to;
use anthill_protocol::Name;
use anthill_protocol::job::JobRecord;
pub(crate) use anthill_protocol::node::is_first_release;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_scheduler::Origin;

use super::Authenticator;
use super::caller::Caller;

/// Whether jobs' origins may be written to the log, given each collector's version if it is known.
///
/// A collector of the first release drops the origin from its copy of an entry, so its state would
/// permanently diverge from that of the others. A collector that has not been heard from is
/// ignored, because one dead collector must not switch the protection off.
fn can_record_origins(mut versions: impl Iterator<Item = Option<String>>) -> bool {
    !versions.any(|version| version.is_some_and(|version| is_first_release(&version)))
}

impl Authenticator {
    pub(crate) fn is_admin(&self, caller: &Caller) -> bool {
        caller.is_collectors_root
            || self.mesh.settings().admins.contains(caller.name())
                && self.why_not_admin(caller).is_none()
    }

    /// Returns the reason and the remedy if the caller is a listed admin but has no admin rights in
    /// this request.
    pub(crate) fn why_not_admin(&self, caller: &Caller) -> Option<String> {
        let settings = self.mesh.settings();
        if caller.is_collectors_root || !settings.admins.contains(caller.name()) {
            return None;
        }
        caller.why_not_admin(&settings, self.is_local_cluster)
    }

    /// Adds an explanation to a `Forbidden` error for a listed admin who was treated as an ordinary
    /// user.
    pub(crate) fn explain_error(&self, caller: &Caller, error: ApiError) -> ApiError {
        match (error, self.why_not_admin(caller)) {
            (ApiError::Forbidden(usual), Some(why)) if usual != why => {
                ApiError::Forbidden(format!("{usual} ({why})"))
            }
            (error, _) => error,
        }
    }

    pub(crate) fn require_admin(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.is_admin(caller) {
            return Ok(());
        }
        forbidden(self.why_not_admin(caller).unwrap_or_else(|| {
            format!(
                "{} is not an admin; admins are root on a collector's machine, and those that \
                 `anthill admin add` has listed",
                caller.name()
            )
        }))
    }

    pub(crate) fn is_trusted_node(&self, name: &Name) -> bool {
        self.is_local_cluster
            || self.mesh.settings().nodes.get(name).is_some_and(|node| node.is_trusted)
    }

    /// Returns the nodes on which the caller's job would have admin rights that the caller lacks.
    /// Without this restriction, root on any node could gain those rights by submitting a job.
    pub(crate) fn nodes_closed_to(&self, caller: &Caller) -> BTreeSet<Name> {
        nodes_closed_to(&self.mesh.settings(), &caller.user, self.origin_of(caller))
    }

    /// Returns the origin to record in the caller's job, so that nodes which become privileged later
    /// can be closed to it too.
    pub(crate) fn origin_to_record(&self, caller: &Caller) -> Option<Origin> {
        self.has_no_known_old_collector().then(|| self.origin_of(caller))
    }

    fn has_no_known_old_collector(&self) -> bool {
        let settings = self.mesh.settings();
        can_record_origins(settings.active_collectors().map(|name| self.mesh.version_of(name)))
    }

    /// Refuses a request whose log entry a collector of the first release could not read. `what`
    /// is the subject of the error's sentence.
    pub(crate) fn require_upgraded_collectors(&self, what: &str) -> Result<(), ApiError> {
        if self.has_no_known_old_collector() {
            return Ok(());
        }
        Err(ApiError::Invalid(format!("{what} needs every collector to be upgraded first")))
    }

    pub(crate) fn origin_of(&self, caller: &Caller) -> Origin {
        if self.is_admin(caller) {
            return Origin::default();
        }
        let is_local_cluster = self.is_local_cluster;
        Origin {
            is_untrusted: !is_local_cluster && !caller.voucher.is_trusted(&self.mesh.settings()),
            is_root_on_collectors: [0, self.owner_uid].contains(&caller.user.uid),
        }
    }

    /// Rejects starting a process on any of `nodes` that [`Self::nodes_closed_to`] returns.
    pub(crate) fn check_nodes_open<'a>(
        &self,
        caller: &Caller,
        mut nodes: impl Iterator<Item = &'a Name>,
    ) -> Result<(), ApiError> {
        let closed = self.nodes_closed_to(caller);
        match nodes.find(|node| closed.contains(node)) {
            None => Ok(()),
            Some(node) => forbidden(format!(
                "a job of {}'s would have admin rights on {node}, so it must come from a \
                 collector's machine or a trusted node",
                caller.name()
            )),
        }
    }

    pub(crate) fn sees_all_jobs(&self, caller: &Caller) -> bool {
        self.is_admin(caller) || self.mesh.settings().policy.open_jobs
    }

    pub(crate) fn may_see(&self, caller: &Caller) -> impl Fn(&JobRecord) -> bool + use<> {
        let sees_all_jobs = self.sees_all_jobs(caller);
        let user = caller.user.clone();
        move |job| sees_all_jobs || user.owns(&job.user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_are_recorded_unless_a_collector_is_known_to_run_the_first_release() {
        let beside = |peer: Option<&str>| {
            let versions = [Some(anthill_protocol::VERSION), peer];
            can_record_origins(versions.into_iter().map(|version| version.map(String::from)))
        };
        assert_eq!([Some("0.1.0"), Some("0.10.0"), None].map(beside), [false, true, true]);
    }
}
