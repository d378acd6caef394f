//! What reactions do to nodes and jobs, within the cap on how many they may take out.
//!
//! A drain or a suspension belongs to the alerts that asked for it, and lasts until the last of them
//! lets go. What an admin did belongs to no alert, so none can undo it.

use anthill_protocol::alert::{Intervention, Measure, alert_id};
use anthill_protocol::job::JobState;
use anthill_protocol::request::{Action, Closure, Refusal};
use anthill_protocol::settings::Cap;
use anthill_protocol::units::format_count;
use anthill_protocol::{JobId, Name};
use serde::{Deserialize, Serialize};

use crate::Errand;
use crate::change::Change;
use crate::state::Stop;

/// No user has this uid.
const REQUESTER: u32 = u32::MAX - 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum TakenOut {
    Node,
    Job,
}

fn needless<T>(why: impl ToString) -> Result<T, Refusal> {
    Err(Refusal::Invalid(why.to_string()))
}

impl Change<'_> {
    /// `Invalid` means that there was nothing to do, and `Forbidden` that the cap was in the way.
    pub(crate) fn on_intervention(&mut self, order: Intervention, cap: Cap) -> Result<(), Refusal> {
        let Intervention { request, plugin, subject, measure, jobs } = order;
        if self.state.requests.contains_key(&(REQUESTER, request)) {
            return Ok(());
        }
        let alert = alert_id(&plugin, &subject);
        match (measure, &subject.node) {
            (Measure::Drain(why), Some(node)) => {
                self.drain(node, alert, format!("{plugin}: {why}"), cap)?
            }
            (Measure::Drain(_), None) => return needless("the alert is about no one node"),
            (Measure::Resume, node) => self.let_go(&alert, node.as_ref(), &jobs)?,
            (measure, _) => {
                let mut count = 0_u32;
                for id in jobs {
                    let taken = self.take_job(id, &measure, (&plugin, &alert), cap);
                    let cut_short = |why| {
                        Refusal::Forbidden(format!(
                            "it was done to {}, and {why}",
                            format_count(count, "job")
                        ))
                    };
                    count += u32::from(taken.map_err(cut_short)?);
                }
                if count == 0 {
                    return needless("it has no running job to which that can be done");
                }
            }
        }
        self.remember((REQUESTER, request), None);
        Ok(())
    }

    fn count_against(&mut self, cap: Cap, kind: TakenOut) -> Result<(), Refusal> {
        let (now, taken) = (self.stamp.at, &mut self.state.taken_out);
        taken.retain(|(at, _)| now.duration_since(*at).as_secs_f64() < cap.period_seconds as f64);
        let most = if kind == TakenOut::Node { cap.nodes } else { cap.jobs };
        if taken.iter().filter(|(_, other)| *other == kind).count() >= most as usize {
            return Err(Refusal::Forbidden(format!("reactions have reached their cap of {cap}")));
        }
        taken.push((now, kind));
        Ok(())
    }

    fn drain(&mut self, name: &Name, by: String, reason: String, cap: Cap) -> Result<(), Refusal> {
        match self.state.nodes.get(name).map(|node| (&node.closure, node.drained_by.is_empty())) {
            None => return needless(Refusal::NoSuchNode(name.clone())),
            Some((Some(_), true)) => return needless(format!("{name} is out of service already")),
            Some((Some(_), false)) => {}
            Some((None, _)) => self.count_against(cap, TakenOut::Node)?,
        }
        if let Some(node) = self.state.nodes.get_mut(name) {
            node.closure = Some(Closure { is_down: false, reason: reason.clone() });
            node.drained_by.insert(by, reason);
            let errand = Errand::Node(name.clone(), node.closure.clone());
            self.ask_slurm(errand);
        }
        Ok(())
    }

    fn let_go(&mut self, alert: &str, node: Option<&Name>, jobs: &[JobId]) -> Result<(), Refusal> {
        let mut had_any = false;
        if let Some(name) = node
            && let Some(node) = self.state.nodes.get_mut(name)
            && node.drained_by.remove(alert).is_some()
        {
            let reason = node.drained_by.values().next().cloned();
            (node.closure, had_any) =
                (reason.map(|reason| Closure { is_down: false, reason }), true);
            let errand = Errand::Node(name.clone(), node.closure.clone());
            self.ask_slurm(errand);
        }
        for &id in jobs {
            if self.run(id).is_some_and(|run| run.suspended_by.remove(alert)) {
                let job = &self.state.jobs[&id];
                let name = job.record.slurm_id.clone().filter(|_| !job.is_kept_suspended());
                name.into_iter().for_each(|name| self.ask_slurm(Errand::Resume(name)));
                had_any = true;
            }
        }
        if had_any { Ok(()) } else { needless("nothing is drained or suspended by this alert") }
    }

    /// Returns whether the job was one to which the measure applies.
    fn take_job(
        &mut self,
        id: JobId,
        measure: &Measure,
        (plugin, alert): (&str, &str),
        cap: Cap,
    ) -> Result<bool, Refusal> {
        let job = self.state.jobs.get(&id).filter(|job| job.run.is_some() && !job.is_stopping());
        let job = job.filter(|_| !id.is_reservation());
        let Some(job) = job.filter(|_| *measure != Measure::Requeue || self.may_rerun(id)) else {
            return Ok(false);
        };
        let (by, is_running) =
            (format!("the plugin {plugin}"), job.record.state == JobState::Running);
        let slurm_id = job.record.slurm_id.clone();
        self.count_against(cap, TakenOut::Job)?;
        match (measure, slurm_id) {
            (Measure::Requeue, Some(name)) => self.ask_slurm(Errand::Act(name, Action::Requeue)),
            (Measure::Cancel, Some(name)) => self.ask_slurm(Errand::Act(name, Action::Cancel)),
            (Measure::Requeue, None) => self.stop(id, Stop::Requeue),
            (Measure::Cancel, None) => self.stop(id, Stop::Cancel { by }),
            (_, slurm_id) => {
                self.run(id).into_iter().for_each(|run| _ = run.suspended_by.insert(alert.into()));
                match slurm_id {
                    _ if !is_running => {}
                    Some(name) => self.ask_slurm(Errand::Suspend(name)),
                    None => self.suspend(id, format!("suspended by {by}")),
                }
            }
        }
        Ok(true)
    }
}
