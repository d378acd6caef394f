//! Applies the actions that reactions take on nodes and jobs, within the cap on how many they may
//! take out of service.
//!
//! A drain or suspension belongs to the alerts that requested it, and lasts until the last of them
//! releases it. An admin's action belongs to no alert, so no alert can undo it.

use anthill_protocol::alert::{QueueAction, Remediation, alert_id};
use anthill_protocol::config::settings::ReactionCap;
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::{ApiError, DrainState, JobAction};
use anthill_protocol::units::format_count;
use anthill_protocol::{JobId, Name};

use crate::state::external::SlurmRequest;
use crate::state::transition::Transition;
use crate::state::{RemediationTarget, StopReason};

/// The uid under which reactions' requests are deduplicated. No real user has it.
const REACTION_UID: u32 = u32::MAX - 1;

fn nothing_to_do<T>(why: impl ToString) -> Result<T, ApiError> {
    Err(ApiError::Invalid(why.to_string()))
}

impl Transition<'_> {
    /// Applies a reaction's action. An `Invalid` error means that there was nothing to do, and
    /// `Forbidden` that the cap was reached.
    pub(crate) fn on_remediation(
        &mut self,
        remediation: Remediation,
        cap: ReactionCap,
    ) -> Result<(), ApiError> {
        let Remediation { request, plugin, subject, action, jobs } = remediation;
        if self.state.requests.contains_key(&(REACTION_UID, request)) {
            return Ok(());
        }
        let alert = alert_id(&plugin, &subject);
        match (action, &subject.node) {
            (QueueAction::Drain(why), Some(node)) => {
                self.drain(node, alert, format!("{plugin}: {why}"), cap)?
            }
            (QueueAction::Drain(_), None) => {
                return nothing_to_do("the alert is not about a single node");
            }
            (QueueAction::Resume, node) => self.release_for_alert(&alert, node.as_ref(), &jobs)?,
            (action, _) => {
                let mut count = 0_u32;
                for id in jobs {
                    let taken = self.act_on_job(id, &action, (&plugin, &alert), cap);
                    let cut_short = |why| {
                        ApiError::Forbidden(format!(
                            "the action was applied to {}, and then {why}",
                            format_count(count, "job")
                        ))
                    };
                    count += u32::from(taken.map_err(cut_short)?);
                }
                if count == 0 {
                    return nothing_to_do(
                        "the alert has no running job to which that action applies",
                    );
                }
            }
        }
        self.remember_request((REACTION_UID, request), None);
        Ok(())
    }

    fn count_against_cap(
        &mut self,
        cap: ReactionCap,
        kind: RemediationTarget,
    ) -> Result<(), ApiError> {
        let now = self.stamp.at;
        let taken = &mut self.state.recent_remediations;
        taken.retain(|(at, _)| now.duration_since(*at).as_secs_f64() < cap.period_seconds as f64);
        let most = if kind == RemediationTarget::Node { cap.nodes } else { cap.jobs };
        if taken.iter().filter(|(_, other)| *other == kind).count() >= most as usize {
            return Err(ApiError::Forbidden(format!(
                "reactions have reached their cap of {cap}; see `anthill settings reaction-cap`"
            )));
        }
        taken.push((now, kind));
        Ok(())
    }

    fn drain(
        &mut self,
        name: &Name,
        by: String,
        reason: String,
        cap: ReactionCap,
    ) -> Result<(), ApiError> {
        match self.state.nodes.get(name).map(|node| (&node.drain_state, node.drained_by.is_empty()))
        {
            None => return nothing_to_do(ApiError::NoSuchNode(name.clone())),
            Some((Some(_), true)) => {
                return nothing_to_do(format!("{name} is out of service already"));
            }
            Some((Some(_), false)) => {}
            Some((None, _)) => self.count_against_cap(cap, RemediationTarget::Node)?,
        }
        if let Some(node) = self.state.nodes.get_mut(name) {
            let drain_state = DrainState { is_down: false, reason: reason.clone() };
            node.set_drain_state(Some(drain_state), self.stamp.at);
            node.drained_by.insert(by, reason);
            let slurm_request = SlurmRequest::Node(name.clone(), node.drain_state.clone());
            self.queue_slurm_request(slurm_request);
        }
        Ok(())
    }

    fn release_for_alert(
        &mut self,
        alert: &str,
        node: Option<&Name>,
        jobs: &[JobId],
    ) -> Result<(), ApiError> {
        let mut had_any = false;
        if let Some(name) = node
            && let Some(node) = self.state.nodes.get_mut(name)
            && node.drained_by.remove(alert).is_some()
        {
            let reason = node.drained_by.values().next().cloned();
            let drain_state = reason.map(|reason| DrainState { is_down: false, reason });
            node.set_drain_state(drain_state, self.stamp.at);
            had_any = true;
            let slurm_request = SlurmRequest::Node(name.clone(), node.drain_state.clone());
            self.queue_slurm_request(slurm_request);
        }
        for &id in jobs {
            if self.active_attempt(id).is_some_and(|run| run.suspended_by.remove(alert)) {
                let job = &self.state.jobs[&id];
                let name = job.record.slurm_id.clone().filter(|_| !job.is_kept_suspended());
                if let Some(name) = name {
                    self.queue_slurm_request(SlurmRequest::Resume(name));
                }
                had_any = true;
            }
        }
        if had_any {
            Ok(())
        } else {
            nothing_to_do("nothing is drained or suspended by this alert")
        }
    }

    /// Applies an action to one job. Returns `false` if the action does not apply to that job.
    fn act_on_job(
        &mut self,
        id: JobId,
        action: &QueueAction,
        (plugin, alert): (&str, &str),
        cap: ReactionCap,
    ) -> Result<bool, ApiError> {
        let job = self.state.jobs.get(&id).filter(|job| job.run.is_some() && !job.is_stopping());
        let job = job.filter(|_| !id.is_reservation());
        let Some(job) = job.filter(|_| *action != QueueAction::Requeue || self.may_rerun(id))
        else {
            return Ok(false);
        };
        let by = format!("the plugin {plugin}");
        let is_running = job.record.state == JobState::Running;
        let slurm_id = job.record.slurm_id.clone();
        self.count_against_cap(cap, RemediationTarget::Job)?;
        match (action, slurm_id) {
            (QueueAction::Requeue, Some(name)) => {
                self.queue_slurm_request(SlurmRequest::Act(name, JobAction::Requeue))
            }
            (QueueAction::Cancel, Some(name)) => {
                self.queue_slurm_request(SlurmRequest::Act(name, JobAction::Cancel))
            }
            (QueueAction::Requeue, None) => self.stop(id, StopReason::Requeue),
            (QueueAction::Cancel, None) => self.stop(id, StopReason::Cancel { by }),
            (_, slurm_id) => {
                if let Some(run) = self.active_attempt(id) {
                    run.suspended_by.insert(alert.into());
                }
                match slurm_id {
                    _ if !is_running => {}
                    Some(name) => self.queue_slurm_request(SlurmRequest::Suspend(name)),
                    None => self.suspend(id, format!("suspended by {by}")),
                }
            }
        }
        Ok(true)
    }
}
