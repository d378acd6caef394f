//! Finds the nodes on which a job must not run, because it would have admin rights there that its
//! submitter lacked.

use std::collections::BTreeSet;

use anthill_protocol::config::settings::Settings;
use anthill_protocol::{Name, User};
use anthill_scheduler::Origin;

/// Whether a job with this user and origin would have admin rights on a trusted node, although its
/// submitter had none.
pub(crate) fn would_gain_admin_rights(settings: &Settings, user: &User, origin: Origin) -> bool {
    origin.is_untrusted
        && settings.admins.contains(&user.name)
        && settings.admin_uids.get(&user.name).is_none_or(|uid| *uid == user.uid)
}

/// The nodes on which a job of this user and origin would have rights that its submitter lacked.
pub fn nodes_closed_to(settings: &Settings, user: &User, origin: Origin) -> BTreeSet<Name> {
    let is_listed = would_gain_admin_rights(settings, user, origin);
    if !is_listed && !origin.is_root_on_collectors {
        return BTreeSet::new();
    }
    let closed = settings.nodes.iter().filter(|(name, node)| {
        settings.collectors.contains_key(name) || is_listed && node.is_trusted
    });
    closed.map(|(name, _)| name.clone()).collect()
}
