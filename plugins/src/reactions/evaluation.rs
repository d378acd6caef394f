//! Evaluates one reaction for one second: tests its condition for each subject, times how long the
//! condition has held, and raises and resolves alerts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anthill_protocol::alert::{Alert, AlertAction, JobOwner, Subject};
use anthill_protocol::{Name, RandomId};

use super::alert_state::AlertTracker;
use super::script::diagnostic::Diagnostic;
use super::script::engine::SubjectInfo;
use super::script::invoker::{Invoker, one_line};
use super::script::{CLEARS, FIRES, ON_FIRE, ON_RECOVER, Reaction};
use super::snapshot::{ClusterSnapshot, JobFacts, JobSnapshot, NodeSnapshot};
use super::windows::{self, TrackedSeries};

/// The longest gap in samples that does not restart a hold, which is the time for which a condition
/// must stay true. An agent's move to another collector causes such a gap.
const MAX_GAP_SECONDS: i64 = 10;
/// How long a subject is skipped after the script has failed on it.
const FAILURE_BACKOFF_SECONDS: i64 = 60;
/// The most subjects on which a script may newly fail in one second. The rest are then skipped,
/// since each failure may have used a call's whole operation budget.
const MAX_FAILURES_PER_SECOND: u32 = 20;
/// The most failures in one second on subjects that have failed before. This limit is separate, so
/// that retries cannot use up the limit for other subjects. Retries are scheduled to use at most
/// half of it.
const MAX_REPEATED_FAILURES_PER_SECOND: u32 = 2 * MAX_FAILURES_PER_SECOND;
/// How long a subject may be missing before its alert is resolved. The first value applies if the
/// node or job is gone, and the second if only the subject's label is.
const GONE_SECONDS: (i64, i64) = (3, 300);
const FAULT: (&str, &str) = ("fault", "script");

/// Assigns the second at which each failed subject is retried, first come, first served.
#[derive(Default)]
pub(super) struct RetrySchedule {
    second: i64,
    booked: u32,
}

impl RetrySchedule {
    fn book(&mut self, earliest: i64) -> i64 {
        if earliest > self.second || self.booked == MAX_FAILURES_PER_SECOND {
            self.second = earliest.max(self.second + 1);
            self.booked = 0;
        }
        self.booked += 1;
        self.second
    }
}

/// The state of one reaction for one subject.
pub(super) struct SubjectState {
    subject_info: Arc<SubjectInfo>,
    /// The last answers to the script's queries. A script has no state, so it need not be run again
    /// until an answer changes.
    answers: Option<Vec<f64>>,
    /// The text of a failing check that went with those answers.
    check_text: String,
    fires: Option<bool>,
    /// The first and the latest second in which the condition called for the alert to change state,
    /// by firing or by resolving.
    held: Option<(i64, i64)>,
    was_firing: bool,
    /// The second until which the subject is skipped, or `None` if the script has never failed on
    /// it.
    skip_until: Option<i64>,
    seen: i64,
}

/// Subject states, keyed by the value of the script's `EACH` label, or by the empty string if it
/// has none.
pub(super) type SubjectStates = BTreeMap<String, SubjectState>;

/// The node, job or cluster being evaluated in this second.
#[derive(Clone, Copy, Default)]
pub(super) struct Target<'a> {
    pub(super) node: Option<&'a NodeSnapshot>,
    pub(super) job: Option<&'a JobSnapshot>,
    pub(super) is_steady: bool,
}

pub(super) struct Evaluation<'a> {
    pub(super) name: &'a str,
    pub(super) reaction: &'a Reaction,
    pub(super) invoker: Invoker<'a>,
    pub(super) snapshot: &'a ClusterSnapshot,
    pub(super) alerts: &'a mut AlertTracker,
    pub(super) agent: Option<&'a Name>,
    pub(super) acts: bool,
    pub(super) is_dry_run: bool,
    /// The firing alerts that no subject has claimed yet in this second.
    pub(super) firing: HashMap<Subject, RandomId>,
    pub(super) failures: (u32, String),
    /// How many of the failures were on subjects that had failed before.
    pub(super) repeated_failures: u32,
    pub(super) retries: &'a mut RetrySchedule,
    pub(super) answers: Vec<f64>,
}

impl Evaluation<'_> {
    pub(super) fn evaluate_target<'l>(
        &mut self,
        states: &mut SubjectStates,
        target: Target,
        series: impl Iterator<Item = &'l TrackedSeries> + Clone,
    ) {
        if self.reaction.each.is_none() {
            return self.evaluate_subject(states, "", target, series);
        }
        let mut parts = BTreeMap::<Option<&str>, Vec<&TrackedSeries>>::new();
        for tracked in series.filter(|tracked| tracked.is_recent(self.snapshot.second)) {
            parts.entry(tracked.label_value.as_deref()).or_default().push(tracked);
        }
        let shared = parts.remove(&None).unwrap_or_default();
        for (part, own) in parts {
            self.evaluate_subject(
                states,
                part.unwrap_or_default(),
                target,
                own.iter().chain(&shared).copied(),
            );
        }
        states.retain(|_, state| self.snapshot.second - state.seen <= MAX_GAP_SECONDS);
    }

    fn evaluate_subject<'l>(
        &mut self,
        states: &mut SubjectStates,
        part: &str,
        target: Target,
        series: impl Iterator<Item = &'l TrackedSeries> + Clone,
    ) {
        windows::answer(
            &self.reaction.queries,
            series.clone(),
            (self.snapshot.second, target.is_steady),
            &mut self.answers,
        );
        windows::check_text(&self.reaction.queries, series)
            .clone_into(&mut self.invoker.check_text);
        let state = match states.get_mut(part) {
            Some(state) => state,
            None => states.entry(part.into()).or_insert(self.new_state(part, target)),
        };
        state.seen = self.snapshot.second;
        if state.check_text != self.invoker.check_text {
            state.check_text.clone_from(&self.invoker.check_text);
            state.answers = None;
        }
        let instance = if self.firing.is_empty() {
            None
        } else {
            self.firing.remove(&state.subject_info.subject)
        };
        let may_run = match state.skip_until {
            Some(second) => {
                second <= self.snapshot.second
                    && self.repeated_failures < MAX_REPEATED_FAILURES_PER_SECOND
            }
            None => self.failures.0 - self.repeated_failures < MAX_FAILURES_PER_SECOND,
        };
        if may_run && let Err(why) = self.update_alert(state, instance, target) {
            self.repeated_failures += u32::from(state.skip_until.is_some());
            state.skip_until =
                Some(self.retries.book(self.snapshot.second + FAILURE_BACKOFF_SECONDS));
            state.answers = None;
            self.failures =
                (self.failures.0 + 1, format!("for {}, {why}", state.subject_info.subject));
        }
    }

    fn new_state(&self, part: &str, Target { node, job, .. }: Target) -> SubjectState {
        let subject = Subject {
            node: node.map(|node| &node.name).or(self.agent).cloned(),
            job: job.map(|job| job.facts.id),
            label: self.reaction.each.clone().map(|label| (label, part.into())),
        };
        let subject_info = SubjectInfo { subject, job: job.map(|job| job.facts.clone()) }.into();
        SubjectState {
            subject_info,
            answers: None,
            check_text: String::new(),
            fires: None,
            held: None,
            was_firing: false,
            skip_until: None,
            seen: 0,
        }
    }

    fn update_alert(
        &mut self,
        state: &mut SubjectState,
        instance: Option<RandomId>,
        target: Target,
    ) -> Result<(), Diagnostic> {
        let reaction = self.reaction;
        let now = self.snapshot.second;
        let attempts = instance.and_then(|instance| self.alerts.get(instance)).zip(target.job);
        if let Some((alert, _)) = attempts.filter(|(alert, job)| alert.attempt != job.facts.attempt)
        {
            // The attempt that the alert was about has ended, so resolve the alert.
            return if self.acts {
                self.recover(alert.occurrence, &state.subject_info)
            } else {
                Ok(())
            };
        }
        let is_same = |known: &Vec<f64>| {
            known.iter().zip(&self.answers).all(|(a, b)| a.to_bits() == b.to_bits())
        };
        if !state.answers.as_ref().is_some_and(is_same) {
            state.answers.get_or_insert_default().clone_from(&self.answers);
            state.fires =
                self.invoker.evaluate_condition(FIRES, &state.subject_info, &self.answers)?;
        }
        if std::mem::replace(&mut state.was_firing, instance.is_some()) != instance.is_some() {
            state.held = None;
        }
        self.alerts.confirmed.extend(instance.filter(|_| state.fires == Some(true)));
        let (is_called_for, hold) = match (instance, state.fires) {
            (None, fires) => (
                fires.map(|fires| fires && !target.job.is_some_and(|job| job.is_suspended)),
                reaction.hold_seconds,
            ),
            (Some(_), Some(false) | None) if reaction.defines(CLEARS) => (
                self.invoker.evaluate_condition(CLEARS, &state.subject_info, &self.answers)?,
                reaction.clear_hold_seconds,
            ),
            (Some(_), fires) => (fires.map(|fires| !fires), reaction.clear_hold_seconds),
        };
        state.held = state
            .held
            .filter(|(_, last)| is_called_for != Some(false) && now - last <= MAX_GAP_SECONDS);
        if is_called_for != Some(true) {
            return Ok(());
        }
        let since = state.held.map_or(now, |(since, _)| since);
        state.held = Some((since, now));
        match instance {
            _ if !self.acts || now - since < hold => Ok(()),
            Some(instance) => self.recover(instance, &state.subject_info),
            None => self.fire(&state.subject_info, target),
        }
    }

    fn alert(&self, subject: Subject, message: String) -> Alert {
        Alert {
            occurrence: RandomId::generate(),
            version: 0,
            plugin: self.name.into(),
            subject,
            jobs: Vec::new(),
            owner: None,
            attempt: 0,
            nodes: Vec::new(),
            message,
            since: self.snapshot.at,
            resolved_at: None,
            is_dry_run: self.is_dry_run,
            is_raised_by_agent: self.agent.is_some(),
            actions: Vec::new(),
        }
    }

    /// Raises an alert, even if the script's `message` or `on_fire` fails.
    fn fire(
        &mut self,
        subject_info: &Arc<SubjectInfo>,
        Target { node, job, .. }: Target,
    ) -> Result<(), Diagnostic> {
        let worded = self.invoker.message(subject_info, &self.answers);
        let subject = &subject_info.subject;
        let plain = || match self.invoker.check_text.as_str() {
            "" => one_line(&format!("the condition of {} is met for {subject}", self.name)),
            text => one_line(&format!("{text} ({subject})")),
        };
        let message = worded.clone().ok().flatten().unwrap_or_else(plain);
        let (actions, ended) = self.invoker.actions(ON_FIRE, subject_info, &self.answers, &message);
        let mut alert = self.alert(subject_info.subject.clone(), message);
        alert.jobs =
            node.map_or(Vec::from_iter(subject_info.subject.job), |node| node.jobs.clone());
        if let Some(JobSnapshot { facts, nodes, .. }) = job {
            alert.owner = Some(JobOwner { user: facts.user.clone(), job_name: facts.name.clone() });
            alert.nodes =
                nodes.iter().map(|&node| self.snapshot.nodes[node].name.clone()).collect();
            alert.attempt = facts.attempt;
        }
        self.alerts.raise(alert, actions);
        worded.and(ended)
    }

    /// Resolves an alert, even if the script's `on_recover` fails.
    fn recover(
        &mut self,
        instance: RandomId,
        subject_info: &Arc<SubjectInfo>,
    ) -> Result<(), Diagnostic> {
        let message =
            format!("the condition of {} is no longer met for {}", self.name, subject_info.subject);
        let (actions, ended) =
            self.invoker.actions(ON_RECOVER, subject_info, &self.answers, &message);
        self.alerts.resolve(instance, actions, self.snapshot.at);
        ended
    }

    /// Raises a separate alert for a failing script, which lasts until the script is replaced or
    /// stops failing.
    pub(super) fn report_failures(&mut self, failed_at: &mut Option<i64>) {
        let label = Some((FAULT.0.into(), FAULT.1.into()));
        let subject = Subject { node: self.agent.cloned(), job: None, label };
        let instance = self.firing.remove(&subject);
        let (count, why) = &self.failures;
        failed_at.take_if(|at| self.snapshot.second - *at > 2 * FAILURE_BACKOFF_SECONDS);
        *failed_at = (*count > 0).then_some(self.snapshot.second).or(*failed_at);
        match instance {
            None if self.acts && *count > 0 => {
                let message = format!("the script was stopped {why:.400}");
                self.alerts
                    .raise(self.alert(subject, message.clone()), vec![AlertAction::Log(message)]);
            }
            Some(instance) if self.acts && failed_at.is_none() => {
                self.alerts.resolve(instance, Vec::new(), self.snapshot.at)
            }
            _ => {}
        }
    }

    /// Resolves the alerts whose subject has disappeared.
    pub(super) fn resolve_missing(&mut self, missing_since: &mut HashMap<RandomId, i64>) {
        let before = std::mem::take(missing_since);
        let snapshot = self.snapshot;
        for (subject, instance) in std::mem::take(&mut self.firing) {
            let place =
                |name: &Name| snapshot.nodes.binary_search_by(|node| node.name.cmp(name)).ok();
            let nodes: Option<Vec<usize>> = match (subject.job, &subject.node) {
                (Some(id), _) => {
                    snapshot.jobs.iter().find(|job| job.facts.id == id).map(|job| job.nodes.clone())
                }
                (None, Some(name)) => place(name).map(|place| vec![place]),
                (None, None) => Some(Vec::new()),
            };
            let delay = match nodes {
                None if snapshot.is_partial => continue,
                None => GONE_SECONDS.0,
                Some(nodes) if nodes.iter().all(|&node| snapshot.nodes[node].samples.is_some()) => {
                    GONE_SECONDS.1
                }
                Some(_) => continue,
            };
            let since = *missing_since
                .entry(instance)
                .or_insert(*before.get(&instance).unwrap_or(&snapshot.second));
            if self.acts && snapshot.second - since >= delay {
                let owner = self.alerts.get(instance).and_then(|alert| alert.owner.clone());
                let job = subject.job.zip(owner).map(|(id, owner)| {
                    JobFacts::placeholder(id, owner.user, owner.job_name).into()
                });
                self.invoker.check_text.clear();
                self.answers = vec![f64::NAN; self.reaction.queries.len()];
                if let Err(why) = self.recover(instance, &SubjectInfo { subject, job }.into()) {
                    tracing::warn!(
                        plugin = self.name,
                        why = why.to_string(),
                        "a script has failed"
                    );
                }
            }
        }
    }
}
