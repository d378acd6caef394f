//! Alerts: who may see them, what agents may say of theirs, and their actions on the queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_collector::HistoryError;
use anthill_plugins::Findings;
use anthill_plugins::reactions::{self, Reaction};
use anthill_protocol::alert::{
    Alert, AlertFilter, AlertView, Bulletin, DeedOutcome, Intervention, JOB_ENDED,
    MAX_OPEN_PER_AGENT, MAX_REPORTED_BYTES, Measure, Owner, Reactions, Replay, is_notice,
};
use anthill_protocol::listing::AlertCursor;
use anthill_protocol::profile::{Script, ScriptType};
use anthill_protocol::request::Refusal;
use anthill_protocol::settings::Change;
use anthill_protocol::{Name, codec};
use anthill_scheduler::Event;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::door::forbidden;
use crate::{Bridge, Caller};

const MAX_BULLETIN_ALERTS: usize = 100;
/// Between looks for the alerts of agents that have been revoked.
const SWEEP_SECONDS: i64 = 30;

/// The reactions that agents have acted for, compiled once for each version of their source.
#[derive(Default)]
pub(crate) struct CompiledReactions(Mutex<BTreeMap<String, Arc<Reaction>>>);

impl CompiledReactions {
    fn get(&self, installed: &Reactions, name: &str) -> Option<Arc<Reaction>> {
        let source = &installed.scripts.get(name)?.source;
        let mut compiled = self.0.lock();
        if compiled.get(name).is_none_or(|reaction| reaction.source() != &source[..]) {
            compiled.retain(|name, _| installed.scripts.contains_key(name));
            compiled.insert(name.into(), Reaction::compile(name, source).ok()?.into());
        }
        compiled.get(name).cloned()
    }
}

/// For an alert that nobody looks after any more.
fn abandon(mut alert: Alert) -> Alert {
    (alert.resolved_at, alert.version) =
        (alert.resolved_at.or(Some(Timestamp::now())), alert.version + 1);
    for deed in alert.deeds.iter_mut().filter(|deed| deed.outcome == DeedOutcome::Waiting) {
        (deed.outcome, deed.detail) =
            (DeedOutcome::Skipped, Some("its agent has forgotten it".into()));
    }
    alert
}

/// Checks a script that is to be added, and notes where a reaction runs.
pub(crate) fn vet_script(change: &mut Change) -> Result<(), Refusal> {
    let invalid = |error: anthill_plugins::ScriptError| Refusal::Invalid(error.to_string());
    match change {
        Change::Script(kind, Some(source)) => {
            Findings::only(kind, source).map(drop).map_err(invalid)
        }
        Change::Reaction(name, script) => {
            script.is_on_agents =
                Reaction::check(name, &script.source).map_err(invalid)?.is_on_agents;
            Ok(())
        }
        _ => Ok(()),
    }
}

impl Bridge {
    pub(crate) fn scripts(&self, caller: &Caller) -> Vec<Script> {
        let (settings, is_admin) = (self.settings(), self.is_admin(caller));
        let mut all =
            [reactions::scripts(&settings.reactions), Findings::scripts(&settings.scripts)]
                .concat();
        let hidden = all
            .iter_mut()
            .filter(|one| one.r#type == ScriptType::Reaction && !(is_admin || one.shipped));
        hidden.for_each(|script| script.source.clear());
        all
    }

    pub(crate) async fn alerts(
        &self,
        caller: &Caller,
        filter: AlertFilter,
    ) -> Result<Vec<AlertView>, Refusal> {
        let (sees_all, is_admin, user) =
            (self.sees_all(caller), self.is_admin(caller), caller.user.name.clone());
        // Which jobs were on a node is for those who may see them.
        if let Some(job) = filter.job {
            self.record(caller, job).await?;
        }
        let may_see = move |alert: &Alert| match &alert.owner {
            Some(owner) => owner.user == user || is_admin || sees_all && alert.plugin != JOB_ENDED,
            None => alert.subject.job.is_none() || sees_all,
        };
        let (alerts, settings, now) =
            (self.history.alerts(filter, may_see).await?, self.settings(), Timestamp::now());
        let alerts = self.without_namesakes(caller, alerts).await?;
        let views = alerts.iter().map(|alert| {
            let mut view = AlertView {
                silenced: alert.is_open() && settings.reactions.silences(alert, now),
                cursor: Some(AlertCursor { since: alert.since, spell: alert.spell }),
                ..alert.view()
            };
            let hidden = view.actions.iter_mut().filter(|_| !is_admin && alert.plugin != JOB_ENDED);
            hidden.for_each(|deed| (deed.target, deed.detail) = (None, None));
            view
        });
        Ok(views.collect())
    }

    /// An alert names its job's owner without a uid, so the job's record says whether the alert is
    /// the caller's, or that of someone who had the caller's name before.
    async fn without_namesakes(
        &self,
        caller: &Caller,
        alerts: Vec<Alert>,
    ) -> Result<Vec<Alert>, Refusal> {
        if self.is_admin(caller) {
            return Ok(alerts);
        }
        let sees_all = self.sees_all(caller);
        let mut shown = Vec::new();
        for alert in alerts {
            let is_public = sees_all && alert.plugin != JOB_ENDED;
            if let Some(id) = alert.subject.job.filter(|_| !is_public)
                && let Some(job) = self.find(id).await?
                && job.user.name == caller.user.name
                && !caller.user.owns(&job.user)
            {
                continue;
            }
            shown.push(alert);
        }
        Ok(shown)
    }

    pub(crate) async fn replay(&self, mut replay: Replay) -> Result<Vec<AlertView>, Refusal> {
        let settings = self.settings();
        if !settings.policy.history {
            return Err(Refusal::Invalid("sample history is switched off".into()));
        }
        let is_unknown = |node: &&Name| {
            !settings.nodes.contains_key(node) && !settings.former_nodes.contains(node)
        };
        if let Some(unknown) = replay.nodes.iter().find(is_unknown) {
            return Err(Refusal::NoSuchNode(unknown.clone()));
        } else if replay.nodes.is_empty() {
            replay.nodes = settings.nodes.keys().cloned().collect();
        }
        Ok(self.history.replay(replay).await?.iter().map(Alert::view).collect())
    }

    /// Refused at once without a quorum, so that the condition is judged again before each try.
    pub(crate) async fn intervene(&self, order: Intervention) -> Result<(), Refusal> {
        self.decisions.lack_of_quorum().map_or(Ok(()), Err)?;
        let cap = self.settings().policy.reaction_cap;
        let decided = self.decisions.commit(Event::Intervene(order.into(), cap)).await?;
        self.await_errands(decided.revision).await
    }

    /// An agent may act on its own node and the jobs on it, as a script that it was given says.
    pub(crate) fn check_intervention(
        &self,
        node: &Name,
        order: &Intervention,
    ) -> Result<(), Refusal> {
        let settings = self.settings();
        let script = settings.reactions.scripts.get(&order.plugin);
        let is_scripted = script.is_some_and(|one| {
            one.is_on_agents
                && !one.is_dry_run
                && self
                    .compiled_reactions
                    .get(&settings.reactions, &order.plugin)
                    .is_some_and(|reaction| reaction.can_take(&order.measure))
        });
        let is_sound =
            order.subject.node.as_ref() == Some(node) && codec::encode(order).len() < 8 << 10;
        // A script that has been removed still lets go of what it held.
        let is_undoing =
            order.measure == Measure::Resume && script.is_none_or(|one| one.is_on_agents);
        if !is_sound || !(is_scripted || is_undoing) {
            return forbidden("no reaction that agents run asks for that");
        }
        Ok(())
    }

    /// Carries out an agent's authorised order, on those of its jobs that the node holds.
    pub(crate) async fn intervene_for(
        &self,
        node: &Name,
        mut order: Intervention,
    ) -> Result<(), Refusal> {
        {
            let scheduler = self.decisions.scheduler();
            order.jobs.retain(|job| {
                scheduler.nodes().get(node).is_some_and(|node| node.holdings.contains_key(job))
            });
        }
        self.intervene(order).await
    }

    /// An agent's word on a job counts only if the job has been on its node.
    pub(crate) async fn take_bulletin(
        &self,
        node: &Name,
        Bulletin { changed, open }: Bulletin,
    ) -> Result<(), Refusal> {
        let is_its_own =
            |alert: &Alert| alert.is_agents && alert.subject.node.as_ref() == Some(node);
        let is_sound = |alert: &Alert| {
            is_its_own(alert)
                && !is_notice(&alert.plugin)
                && codec::encode(alert).len() <= MAX_REPORTED_BYTES
        };
        let (settings, mut held) = (self.settings(), self.history.open_alerts().await?);
        held.retain(is_its_own);
        // The key is the agent's choice, so it must be new or the agent's own.
        let is_held = |alert: &Alert| {
            held.iter().any(|one| (one.since, one.spell) == (alert.since, alert.spell))
        };
        let (mut alerts, mut new): (Vec<Alert>, Vec<Alert>) = changed
            .into_iter()
            .take(MAX_BULLETIN_ALERTS)
            .map(Alert::shortened)
            .filter(is_sound)
            .partition(is_held);
        new.retain(|alert| {
            settings.reactions.scripts.get(&alert.plugin).is_some_and(|one| one.is_on_agents)
        });
        let stays_open = |one: &&Alert| {
            open.contains(&one.spell)
                && !alerts.iter().any(|newer| newer.spell == one.spell && !newer.is_open())
        };
        let room = MAX_OPEN_PER_AGENT.saturating_sub(held.iter().filter(stays_open).count());
        let new = self.history.unknown_alerts(new).await?;
        let (new_open, new_closed): (Vec<_>, Vec<_>) = new.into_iter().partition(Alert::is_open);
        let all_fit = new_open.len() <= room;
        alerts.extend(new_closed.into_iter().chain(new_open.into_iter().take(room)));
        for alert in &mut alerts {
            (alert.owner, alert.nodes) = (None, Vec::new());
            for id in std::mem::take(&mut alert.jobs) {
                let record = match self.decisions.record(id) {
                    None => self.history.job(id).await?,
                    record => record,
                };
                let Some(job) = record else { continue };
                let earlier = job.earlier.iter().flat_map(|stint| &stint.shares);
                if job.shares.iter().chain(earlier).any(|share| share.node == *node) {
                    alert.jobs.push(id);
                    alert.owner = (alert.subject.job == Some(id))
                        .then_some(Owner { user: job.user.name, job_name: job.name });
                }
            }
        }
        alerts.retain(|alert| alert.subject.job.is_none_or(|job| alert.jobs.contains(&job)));
        alerts.extend(held.into_iter().filter(|alert| !open.contains(&alert.spell)).map(abandon));
        self.history.keep_alerts(alerts).await?;
        if !all_fit {
            // The agent keeps what is refused, and reports it again.
            return Err(Refusal::NotNow(format!("{node} has {MAX_OPEN_PER_AGENT} open alerts")));
        }
        Ok(())
    }

    /// For the collector in charge, once a second.
    pub(crate) async fn tend_alerts(&self) -> Result<(), HistoryError> {
        let mut alerts = [self.notices().await?, self.reminders().await?].concat();
        if Timestamp::now().as_second() % SWEEP_SECONDS == 0 {
            let nodes = &self.settings().nodes;
            let is_orphan = |alert: &Alert| {
                alert.is_agents
                    && alert.subject.node.as_ref().is_some_and(|node| !nodes.contains_key(node))
            };
            alerts.extend(
                self.history.open_alerts().await?.into_iter().filter(is_orphan).map(abandon),
            );
        }
        if alerts.is_empty() { Ok(()) } else { self.history.keep_alerts(alerts).await }
    }
}
