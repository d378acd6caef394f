//! Lists alerts for the callers who may see them, validates the alerts that agents report, and
//! commits alerts' actions on the queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_collector::{HistoryError, Profiles, QueryEngine, Records};
use anthill_consensus::raft::Consensus;
use anthill_plugins::reactions::{self, Reaction};
use anthill_plugins::{Findings, LocalPlugins};
use anthill_protocol::Name;
use anthill_protocol::alert::{
    ActionOutcome, Alert, AlertFilter, AlertReport, AlertView, JOB_ENDED, JobOwner,
    MAX_OPEN_PER_AGENT, MAX_REPORTED_BYTES, QueueAction, Reactions, Remediation, ReplayRequest,
    WEEKLY_DIGEST, is_builtin_notification,
};
use anthill_protocol::api::listing::AlertCursor;
use anthill_protocol::api::profile::{Script, ScriptType};
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_scheduler::Event;
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::auth::Authenticator;
use crate::auth::caller::Caller;
use crate::jobs::records::JobLookup;
use crate::jobs::views::JobViews;
use crate::slurm::await_slurm_requests;

const MAX_ALERTS_PER_REPORT: usize = 100;
/// The interval between searches for the alerts of revoked agents.
const SWEEP_INTERVAL_SECONDS: i64 = 30;

/// A cache of compiled reactions, so that each version of a
/// script is compiled only once.
#[derive(Default)]
pub(crate) struct CompiledReactions(Mutex<BTreeMap<String, Arc<Reaction>>>);

impl CompiledReactions {
    pub(super) fn get(&self, installed: &Reactions, name: &str) -> Option<Arc<Reaction>> {
        let source = &installed.scripts.get(name)?.source;
        let mut compiled = self.0.lock();
        if compiled.get(name).is_none_or(|reaction| reaction.source() != &source[..]) {
            compiled.retain(|name, _| installed.scripts.contains_key(name));
            compiled.insert(name.into(), Reaction::compile(name, source).ok()?.into());
        }
        compiled.get(name).cloned()
    }
}

/// Resolves an alert that no agent tracks any more, and skips its pending actions.
fn abandon(mut alert: Alert) -> Alert {
    alert.resolved_at.get_or_insert_with(Timestamp::now);
    alert.version += 1;
    for action in alert.actions.iter_mut().filter(|action| action.outcome == ActionOutcome::Waiting)
    {
        action.outcome = ActionOutcome::Skipped;
        action.detail = Some("the node's agent no longer has this alert".into());
    }
    alert
}

/// Validates a script that is being added, and records whether a reaction runs on agents.
pub(crate) fn validate_script(change: &mut SettingsChange) -> Result<(), ApiError> {
    let invalid = |error: anthill_plugins::ScriptError| ApiError::Invalid(error.to_string());
    match change {
        SettingsChange::Script(kind, Some(source)) => {
            Findings::single(kind, source).map(drop).map_err(invalid)
        }
        SettingsChange::Reaction(name, script) => {
            script.runs_on_agents =
                Reaction::check(name, &script.source).map_err(invalid)?.is_on_agents;
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Handles alerts, their actions on the queue, and e-mail notifications.
pub(crate) struct Alerting {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) history: Arc<Records>,
    pub(crate) query_engine: Arc<QueryEngine>,
    pub(crate) profiles: Arc<Profiles>,
    pub(crate) plugins: Arc<LocalPlugins>,
    pub(crate) auth: Arc<Authenticator>,
    pub(crate) lookup: Arc<JobLookup>,
    pub(crate) views: Arc<JobViews>,
    pub(crate) compiled_reactions: CompiledReactions,
}

impl Alerting {
    pub(crate) fn scripts(&self, caller: &Caller) -> Vec<Script> {
        let settings = self.mesh.settings();
        let is_admin = self.auth.is_admin(caller);
        let mut all =
            [reactions::scripts(&settings.reactions), Findings::scripts(&settings.scripts)]
                .concat();
        let hidden = all
            .iter_mut()
            .filter(|one| one.r#type == ScriptType::Reaction && !(is_admin || one.shipped));
        for script in hidden {
            script.source.clear();
        }
        all
    }

    pub(crate) async fn alerts(
        &self,
        caller: &Caller,
        filter: AlertFilter,
    ) -> Result<Vec<AlertView>, ApiError> {
        let sees_all = self.auth.sees_all_jobs(caller);
        let is_admin = self.auth.is_admin(caller);
        let user = caller.user.name.clone();
        // Filtering by job would reveal where it ran, so the caller must be allowed to see the job.
        if let Some(job) = filter.job {
            self.views.record(caller, job).await?;
        }
        let may_see = move |alert: &Alert| match &alert.owner {
            Some(owner) if alert.plugin == WEEKLY_DIGEST => owner.user == user || is_admin,
            Some(owner) => owner.user == user || is_admin || sees_all && alert.plugin != JOB_ENDED,
            None => alert.subject.job.is_none() || sees_all,
        };
        let alerts = self.history.alerts(filter, may_see).await?;
        let settings = self.mesh.settings();
        let now = Timestamp::now();
        let alerts = self.without_former_users_alerts(caller, alerts).await?;
        let views = alerts.iter().map(|alert| {
            let mut view = AlertView {
                silenced: alert.is_open() && settings.reactions.silences(alert, now),
                cursor: Some(AlertCursor { since: alert.since, occurrence: alert.occurrence }),
                ..alert.view()
            };
            let hidden = view.actions.iter_mut().filter(|_| !is_admin && alert.plugin != JOB_ENDED);
            for action in hidden {
                action.target = None;
                action.detail = None;
            }
            view
        });
        Ok(views.collect())
    }

    /// Removes the alerts about jobs of an earlier user who had the caller's name. An alert stores
    /// no uid, so the job's record is checked.
    async fn without_former_users_alerts(
        &self,
        caller: &Caller,
        alerts: Vec<Alert>,
    ) -> Result<Vec<Alert>, ApiError> {
        if self.auth.is_admin(caller) {
            return Ok(alerts);
        }
        let sees_all = self.auth.sees_all_jobs(caller);
        let mut shown = Vec::new();
        for alert in alerts {
            let is_public = sees_all && alert.plugin != JOB_ENDED;
            if let Some(id) = alert.subject.job.filter(|_| !is_public)
                && let Some(job) = self.lookup.find_record(id).await?
                && job.user.name == caller.user.name
                && !caller.user.owns(&job.user)
            {
                continue;
            }
            shown.push(alert);
        }
        Ok(shown)
    }

    pub(crate) async fn replay(
        &self,
        mut replay: ReplayRequest,
    ) -> Result<Vec<AlertView>, ApiError> {
        let settings = self.mesh.settings();
        if !settings.policy.history {
            return Err(ApiError::Invalid("sample history is switched off".into()));
        }
        let is_unknown = |node: &&Name| {
            !settings.nodes.contains_key(node) && !settings.former_nodes.contains(node)
        };
        if let Some(unknown) = replay.nodes.iter().find(is_unknown) {
            return Err(ApiError::NoSuchNode(unknown.clone()));
        } else if replay.nodes.is_empty() {
            replay.nodes = settings.nodes.keys().cloned().collect();
        }
        Ok(self.query_engine.replay(replay).await?.iter().map(Alert::view).collect())
    }

    /// Commits a reaction's action. Without a quorum this fails at once, so that the reaction's
    /// condition is evaluated again before each retry.
    pub(crate) async fn remediate(&self, remediation: Remediation) -> Result<(), ApiError> {
        self.consensus.quorum_error().map_or(Ok(()), Err)?;
        let cap = self.mesh.settings().policy.reaction_cap;
        let applied = self.consensus.commit(Event::Intervene(remediation.into(), cap)).await?;
        await_slurm_requests(&self.consensus, applied.revision).await
    }

    /// Checks that an agent's action concerns its own node and is one that an agent-side reaction
    /// can take.
    pub(crate) fn check_remediation(
        &self,
        node: &Name,
        remediation: &Remediation,
    ) -> Result<(), ApiError> {
        let settings = self.mesh.settings();
        let script = settings.reactions.scripts.get(&remediation.plugin);
        let is_scripted = script.is_some_and(|one| {
            one.runs_on_agents
                && !one.is_dry_run
                && self
                    .compiled_reactions
                    .get(&settings.reactions, &remediation.plugin)
                    .is_some_and(|reaction| reaction.can_take(&remediation.action))
        });
        let is_valid = remediation.subject.node.as_ref() == Some(node)
            && codec::encode(remediation).len() < 8 << 10;
        // A script that has been removed may still undo its own drains and suspensions.
        let is_undoing = remediation.action == QueueAction::Resume
            && script.is_none_or(|one| one.runs_on_agents);
        if !is_valid || !(is_scripted || is_undoing) {
            return forbidden("no reaction that runs on agents uses that action");
        }
        Ok(())
    }

    /// Carries out an agent's authorised action, limited to the jobs that its node holds.
    pub(crate) async fn remediate_for_node(
        &self,
        node: &Name,
        mut remediation: Remediation,
    ) -> Result<(), ApiError> {
        {
            let scheduler = self.consensus.scheduler();
            remediation.jobs.retain(|job| {
                scheduler.nodes().get(node).is_some_and(|node| node.holdings.contains_key(job))
            });
        }
        self.remediate(remediation).await
    }

    /// Validates and stores the alerts that an agent reports. An alert about a job counts only if
    /// the job has run on that node.
    pub(crate) async fn on_alert_report(
        &self,
        node: &Name,
        AlertReport { changed, open }: AlertReport,
    ) -> Result<(), ApiError> {
        let is_its_own =
            |alert: &Alert| alert.is_raised_by_agent && alert.subject.node.as_ref() == Some(node);
        let is_valid = |alert: &Alert| {
            is_its_own(alert)
                && !is_builtin_notification(&alert.plugin)
                && codec::encode(alert).len() <= MAX_REPORTED_BYTES
        };
        let settings = self.mesh.settings();
        let mut held = self.history.open_alerts().await?;
        held.retain(is_its_own);
        // The agent chooses an alert's key, so the key must be new or already belong to this agent.
        let is_held = |alert: &Alert| {
            held.iter().any(|one| (one.since, one.occurrence) == (alert.since, alert.occurrence))
        };
        let (mut alerts, mut new): (Vec<Alert>, Vec<Alert>) = changed
            .into_iter()
            .take(MAX_ALERTS_PER_REPORT)
            .map(Alert::shortened)
            .filter(is_valid)
            .partition(is_held);
        new.retain(|alert| {
            settings.reactions.scripts.get(&alert.plugin).is_some_and(|one| one.runs_on_agents)
        });
        let stays_open = |one: &&Alert| {
            open.contains(&one.occurrence)
                && !alerts
                    .iter()
                    .any(|newer| newer.occurrence == one.occurrence && !newer.is_open())
        };
        let room = MAX_OPEN_PER_AGENT.saturating_sub(held.iter().filter(stays_open).count());
        let new = self.history.unknown_alerts(new).await?;
        let (new_open, new_closed): (Vec<_>, Vec<_>) = new.into_iter().partition(Alert::is_open);
        let all_fit = new_open.len() <= room;
        alerts.extend(new_closed.into_iter().chain(new_open.into_iter().take(room)));
        for alert in &mut alerts {
            alert.owner = None;
            alert.nodes.clear();
            for id in std::mem::take(&mut alert.jobs) {
                let record = match self.consensus.record(id) {
                    None => self.history.job(id).await?,
                    record => record,
                };
                let Some(job) = record else { continue };
                let earlier = job.past_attempts.iter().flat_map(|attempt| &attempt.shares);
                if job.shares.iter().chain(earlier).any(|share| share.node == *node) {
                    alert.jobs.push(id);
                    alert.owner = (alert.subject.job == Some(id))
                        .then_some(JobOwner { user: job.user.name, job_name: job.name });
                }
            }
        }
        alerts.retain(|alert| alert.subject.job.is_none_or(|job| alert.jobs.contains(&job)));
        alerts.extend(
            held.into_iter().filter(|alert| !open.contains(&alert.occurrence)).map(abandon),
        );
        self.history.store_alerts(alerts).await?;
        if !all_fit {
            // The agent keeps the rejected alerts, and reports them again.
            return Err(ApiError::NotNow(format!("{node} has {MAX_OPEN_PER_AGENT} open alerts")));
        }
        Ok(())
    }

    /// Creates due notifications, runs the reactions about finished jobs, and resolves the alerts of revoked agents. The collector that runs
    /// reactions calls this once a second.
    pub(crate) async fn maintain_alerts(&self) -> Result<(), HistoryError> {
        let mut alerts = [self.notices().await?, self.reminders().await?].concat();
        if Timestamp::now().as_second() % SWEEP_INTERVAL_SECONDS == 0 {
            let nodes = &self.mesh.settings().nodes;
            let is_orphan = |alert: &Alert| {
                alert.is_raised_by_agent
                    && alert.subject.node.as_ref().is_some_and(|node| !nodes.contains_key(node))
            };
            alerts.extend(
                self.history.open_alerts().await?.into_iter().filter(is_orphan).map(abandon),
            );
        }
        if !alerts.is_empty() {
            self.history.store_alerts(alerts).await?;
        }
        self.react_to_finished_jobs().await
    }
}
