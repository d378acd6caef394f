//! Finds the nodes on which a job must not run, because it would have admin rights there that its
//! submitter lacked.
//!
//! These checks run as log entries are applied, so that no other entry can come between a check and
//! its change. A job from the first release has no origin, so that release's log passes them all.

use std::collections::BTreeSet;

use anthill_protocol::config::settings::{NodeEntry, Settings};
use anthill_protocol::job::JobSpec;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, User};
use anthill_scheduler::{Event, FrameworkEvent, Job, Origin, Scheduler};

/// Whether the job's user is a listed admin, but the job came from a machine that is not trusted.
fn is_unverified_admin(settings: &Settings, user: &User, origin: Origin) -> bool {
    origin.is_untrusted
        && settings.admins.contains(&user.name)
        && settings.admin_uids.get(&user.name).is_none_or(|uid| *uid == user.uid)
}

fn is_closed(settings: &Settings, node: (&Name, &NodeEntry), user: &User, origin: Origin) -> bool {
    let (name, entry) = node;
    let is_collector = settings.collectors.contains_key(name);
    is_collector && origin.is_root_on_collectors
        || (is_collector || entry.is_trusted) && is_unverified_admin(settings, user, origin)
}

/// The nodes on which a job of this user and origin would have rights that its submitter lacked.
pub fn nodes_closed_to(settings: &Settings, user: &User, origin: Origin) -> BTreeSet<Name> {
    if !origin.is_root_on_collectors && !is_unverified_admin(settings, user, origin) {
        return BTreeSet::new();
    }
    let closed = settings.nodes.iter().filter(|&node| is_closed(settings, node, user, origin));
    closed.map(|(name, _)| name.clone()).collect()
}

/// Keeps the jobs that `event` submits or updates off their closed nodes. The collector that
/// proposed the event did so too, but the settings may have changed since.
pub(super) fn exclude_closed_nodes(scheduler: &Scheduler, settings: &Settings, event: &mut Event) {
    let exclude = |spec: &mut JobSpec, user: &User, origin: Option<Origin>| {
        spec.resources.not_on.extend(nodes_closed_to(settings, user, origin.unwrap_or_default()));
    };
    match event {
        Event::Submit(submission) => {
            let submission = &mut **submission;
            exclude(&mut submission.spec, &submission.user, submission.origin);
        }
        Event::UpdateJob(update) => {
            let Some(job) = scheduler.jobs().get(&update.job) else { return };
            let origin = job.origin.merged(update.origin);
            update.closed_nodes = nodes_closed_to(settings, &job.record.user, origin);
        }
        Event::Framework(id, FrameworkEvent::Launch(tasks)) => {
            let Some(framework) = scheduler.frameworks().get(id) else { return };
            for task in tasks {
                exclude(&mut task.spec, &framework.user, task.origin);
            }
        }
        _ => {}
    }
}

/// Refuses a change of the settings that would give a running job rights that its submitter lacked.
pub fn check_running_jobs(
    scheduler: &Scheduler,
    before: &Settings,
    after: &Settings,
) -> Result<(), ApiError> {
    for (name, node) in scheduler.nodes() {
        let has_rights = |settings: &Settings, job: &Job| {
            let entry = settings.nodes.get_key_value(name);
            entry.is_some_and(|entry| is_closed(settings, entry, &job.record.user, job.origin))
        };
        let mut jobs = node.holdings.keys().filter_map(|id| scheduler.jobs().get(id));
        if let Some(job) = jobs.find(|job| has_rights(after, job) && !has_rights(before, job)) {
            return Err(ApiError::Invalid(format!(
                "job {} runs on {name} as {}, and would gain admin rights there that its submitter \
                 lacked; cancel it or wait for its end",
                job.record.id, job.record.user.name
            )));
        }
    }
    Ok(())
}
