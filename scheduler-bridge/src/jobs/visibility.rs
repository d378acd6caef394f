//! Decides how much of each job a caller sees in a list.
//!
//! Owners and admins see all of a job. Its account's managers see it redacted, and so does everyone
//! if the setting `open-jobs` is on. Other users see only its outline, while it is in the queue.

use anthill_protocol::api::search::{JobFilter, Viewer};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::slurm::SlurmCompat;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::{JobId, User};

use super::views::JobViews;
use crate::auth::caller::Caller;

/// What a user may do to a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobRights {
    /// The right of a manager of the job's account.
    Cancel,
    /// The rights of the job's owner and of admins.
    All,
}

/// Whether other users may see the job's outline. A job that Slurm runs is left out, because the
/// site may have set Slurm up to hide it.
pub(crate) fn is_in_public_queue(job: &JobRecord) -> bool {
    !job.state.is_finished() && !job.is_external()
}

/// Returns only what explains the job's place in the queue. This lists the fields to keep, so that
/// a new field is private until it is added here.
fn outline(job: &JobRecord) -> JobRecord {
    let requested = &job.resources;
    let slurm = requested
        .slurm
        .as_ref()
        .map(|slurm| SlurmCompat { last_index: slurm.last_index, ..SlurmCompat::default() }.into());
    let resources = Resources {
        partition: requested.partition.clone(),
        account: requested.account.clone(),
        qos: requested.qos.clone(),
        nodes: requested.nodes,
        tasks: requested.tasks,
        cpus: requested.cpus,
        memory_bytes: requested.memory_bytes,
        memory_per_cpu_bytes: requested.memory_per_cpu_bytes,
        gpus: requested.gpus,
        licenses: requested.licenses.clone(),
        exclusive: requested.exclusive,
        time_seconds: requested.longest_time_seconds(),
        not_before: requested.not_before,
        reservation: requested.reservation,
        slurm,
        ..Resources::default()
    };
    let shares = job.shares.iter().map(|share| NodeShare { outcome: None, ..share.clone() });
    JobRecord {
        name: "private".into(),
        state: job.state,
        attempt: job.attempt,
        shares: shares.collect(),
        cpus_per_task: job.cpus_per_task,
        array: job.array,
        started_at: job.started_at,
        suspended_ms: job.suspended_ms,
        // A suspended job's run time is worked out from these. They are not shown themselves.
        events: job.events.clone(),
        ..JobRecord::new(job.id, job.user.clone(), resources.into(), job.submitted_at)
    }
}

impl JobViews {
    /// Returns whose jobs the caller may see in detail, or `None` if that is everyone's.
    pub(crate) fn viewer(&self, caller: &Caller) -> Option<Viewer> {
        (!self.auth.sees_all_jobs(caller)).then(|| self.restricted_viewer(&caller.user))
    }

    /// The user's own jobs and those of the accounts that they manage, whatever else they may see.
    pub(crate) fn restricted_viewer(&self, user: &User) -> Viewer {
        let scheduler = self.consensus.scheduler();
        let accounts = scheduler.rules().accounts.iter();
        let managed = accounts.filter(|(_, account)| account.is_managed_by(user));
        let managed_accounts = managed.map(|(name, _)| name.clone()).collect();
        Viewer { user: user.clone(), managed_accounts }
    }

    pub(crate) async fn rights(&self, caller: &Caller, id: JobId) -> Option<JobRights> {
        let record = self.cancellable_record(caller, id).await.ok()?;
        Some(if self.is_owner_or_admin(caller, &record) {
            JobRights::All
        } else {
            JobRights::Cancel
        })
    }

    pub(crate) fn is_manager(&self, caller: &Caller, account: &str) -> bool {
        let scheduler = self.consensus.scheduler();
        scheduler.rules().accounts.get(account).is_some_and(|one| one.is_managed_by(&caller.user))
    }

    /// Whether the caller manages the account of each of an array's unfinished tasks. An update can
    /// move a task to an account other than its array's.
    pub(super) fn manages_every_task(&self, caller: &Caller, array: JobId) -> bool {
        let scheduler = self.consensus.scheduler();
        let accounts = &scheduler.rules().accounts;
        let ids = JobFilter { array: Some(array), ..JobFilter::default() }.ids();
        let tasks = scheduler.jobs().range(ids).map(|(_, job)| &job.record);
        tasks.filter(|task| !task.state.is_finished()).all(|task| {
            accounts.get(&task.resources.account).is_some_and(|one| one.is_managed_by(&caller.user))
        })
    }

    /// Builds the view of each job in a list. With `is_live`, the views of the jobs that the viewer
    /// may see in detail include their usage so far.
    pub(crate) async fn listed_views(
        &self,
        caller: &Caller,
        viewer: Option<&Viewer>,
        page: Vec<JobRecord>,
        is_live: bool,
    ) -> Vec<JobView> {
        let mut open = Vec::new();
        let mut outlines = Vec::new();
        for record in page {
            if viewer.is_none_or(|viewer| viewer.sees_record(&record)) {
                open.push(record);
                outlines.push(None);
            } else {
                outlines.push(Some(self.outline_view(caller, &record)));
            }
        }
        let open: Vec<JobView> = if is_live {
            self.live_views(caller, &open).await
        } else {
            open.iter().map(|record| self.view_for(caller, record)).collect()
        };
        let mut open = open.into_iter();
        outlines.into_iter().filter_map(|outline| outline.or_else(|| open.next())).collect()
    }

    fn outline_view(&self, caller: &Caller, record: &JobRecord) -> JobView {
        let mut view = self.view_for(caller, &outline(record));
        view.is_private = true;
        if view.reason.is_none() && view.waits_for.is_some() {
            view.reason = Some("held".into());
        }
        view
    }
}
