//! Finds the nodes on which a job must not run, because it would have admin rights there that its
//! submitter lacked.

use std::collections::BTreeSet;

use anthill_protocol::config::settings::Settings;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, User};
use anthill_scheduler::{Job, Origin, Scheduler};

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

pub(super) fn jobs_on<'a>(
    scheduler: &'a Scheduler,
    name: &Name,
) -> impl Iterator<Item = &'a Job> + use<'a> {
    let held = scheduler.nodes().get(name).into_iter().flat_map(|node| node.holdings.keys());
    held.filter_map(|id| scheduler.jobs().get(id))
}

fn refusal(job: &Job, node: &Name) -> ApiError {
    ApiError::Invalid(format!(
        "job {} runs on {node} as {}, and would gain admin rights there that its submitter lacked; \
         cancel it or wait for its end",
        job.record.id, job.record.user.name
    ))
}

/// Refuses to make a user an admin while a running job would thereby gain admin rights.
///
/// This is checked before the change is proposed, not when it is applied, because the first release
/// knows no origins and would apply it regardless.
pub fn check_new_admin(
    scheduler: &Scheduler,
    settings: &Settings,
    name: &str,
    uid: Option<u32>,
) -> Result<(), ApiError> {
    let uid = uid.or(settings.admin_uids.get(name).copied());
    let would_gain = |job: &&Job| {
        let user = &job.record.user;
        job.origin.is_untrusted
            && user.name == name
            && uid.is_none_or(|uid| uid == user.uid)
            && !would_gain_admin_rights(settings, user, job.origin)
    };
    for (node, entry) in &settings.nodes {
        if (entry.is_trusted || settings.collectors.contains_key(node))
            && let Some(job) = jobs_on(scheduler, node).find(would_gain)
        {
            return Err(refusal(job, node));
        }
    }
    Ok(())
}

/// Refuses to add a collector on a node while a job there would thereby gain admin rights. Like
/// [`check_new_admin`], this is checked before the change is proposed.
pub fn check_new_collector(
    scheduler: &Scheduler,
    settings: &Settings,
    name: &Name,
) -> Result<(), ApiError> {
    if settings.collectors.contains_key(name) {
        return Ok(());
    }
    let would_gain = |job: &&Job| {
        job.origin.is_root_on_collectors
            || would_gain_admin_rights(settings, &job.record.user, job.origin)
    };
    jobs_on(scheduler, name).find(would_gain).map_or(Ok(()), |job| Err(refusal(job, name)))
}
