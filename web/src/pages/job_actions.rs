//! The buttons that act on a job or an array. Each is offered only to a user who may use it, and
//! only while it would have an effect. `assets/actions.js` sends their requests to the API.

use anthill_protocol::api::view::{JobView, PendingReason};
use anthill_protocol::job::JobState;
use anthill_protocol::units::format_count;
use anthill_scheduler_bridge::JobRights;
use askama::Template;

use super::format;
use crate::server::state::Session;

#[derive(Template)]
#[template(path = "job_actions.html")]
struct JobActions<'a> {
    job: &'a JobView,
    rights: JobRights,
    is_admin: bool,
}

impl JobActions<'_> {
    fn noun(&self) -> &'static str {
        if self.job.array.is_some() { "array" } else { "job" }
    }

    /// Names the job in full, since an admin may have many users' jobs open.
    fn subject(&self) -> String {
        format!("{} {} ({}) of {}", self.noun(), self.job.id, self.job.name, self.job.user)
    }

    /// Counts the waiting tasks. A job that is not an array counts as one task.
    fn waiting(&self) -> u32 {
        match self.job.array {
            Some(all) => all.tasks.saturating_sub(all.running + all.completed + all.failed),
            None => (self.job.state == JobState::Pending).into(),
        }
    }

    fn running(&self) -> u32 {
        self.job.array.map_or_else(|| 1 - self.waiting(), |all| all.running)
    }

    fn may_change(&self) -> bool {
        self.rights == JobRights::All && self.job.slurm_id.is_none()
    }

    fn controls_waiting_tasks(&self) -> bool {
        self.waiting() > 0 && (self.may_change() || self.is_admin)
    }

    /// An array's tasks may be held one by one, so an array offers both holding and releasing.
    fn may_hold(&self) -> bool {
        let is_held =
            matches!(self.job.waits_for, Some(PendingReason::Hold | PendingReason::AdminHold));
        self.controls_waiting_tasks() && (self.job.array.is_some() || !is_held)
    }

    fn may_release(&self) -> bool {
        self.controls_waiting_tasks()
            && match self.job.waits_for {
                Some(PendingReason::Hold) => true,
                Some(PendingReason::AdminHold) => self.is_admin,
                _ => self.job.array.is_some() || self.job.slurm_id.is_some(),
            }
    }

    fn may_requeue(&self) -> bool {
        self.rights == JobRights::All && self.running() > 0 && self.job.requested.may_requeue
    }

    fn cancel_detail(&self) -> String {
        if self.job.array.is_some() {
            let running = self.running_part();
            let waiting = format_count(self.waiting(), "waiting task");
            return format!("This stops {running}, and takes {waiting} off the queue.");
        }
        if self.waiting() > 0 {
            return "This takes the job off the queue, and it will not run.".into();
        }
        format!("This stops {}. Unsaved work is lost.", self.running_part())
    }

    fn requeue_detail(&self) -> String {
        let running = self.running_part();
        format!("This stops {running}. Unsaved work is lost, and is done again from the beginning.")
    }

    fn running_part(&self) -> String {
        if self.job.array.is_some() {
            return format_count(self.running(), "running task");
        }
        let elapsed = format::duration(self.job.elapsed_seconds);
        format!("the job, which has run for {elapsed} on {}", format::nodes(&self.job.nodes))
    }
}

/// Renders the buttons for a job's page, which are none if the user may not act on the job.
pub(super) async fn render(session: &Session, job: &JobView) -> askama::Result<String> {
    if job.state.is_finished() || job.id.is_reservation() {
        return Ok(String::new());
    }
    let bridge = &session.state.bridge;
    let Some(rights) = bridge.job_rights(&session.caller, job.id).await else {
        return Ok(String::new());
    };
    JobActions { job, rights, is_admin: bridge.is_admin(&session.caller) }.render()
}
