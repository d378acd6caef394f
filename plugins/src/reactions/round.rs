//! One second of one reaction: judges its condition for each subject, times how long that has held,
//! and raises and resolves its alerts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anthill_protocol::alert::{Action, Alert, Owner, Subject};
use anthill_protocol::{Name, RandomId};

use super::book::Book;
use super::caller::{Caller, one_line};
use super::engine::About;
use super::lines::{self, Line};
use super::script::{CLEARS, FIRES, ON_FIRE, ON_RECOVER};
use super::{JobFacts, JobNow, NodeNow, Reaction, World};

/// A hold runs on through a gap as long as this, such as an agent's move to another collector.
const GAP_SECONDS: i64 = 10;
/// A subject on which the script has failed is left alone for so long.
const REST_SECONDS: i64 = 60;
/// Each may have taken all the operations that a call is allowed.
const MAX_FAILURES_PER_SECOND: u32 = 20;
/// Subjects that have failed before have an allowance of their own, so that they cannot use up the
/// others'. Their retries are spaced to take at most half of it.
const MAX_REPEATED_FAILURES_PER_SECOND: u32 = 2 * MAX_FAILURES_PER_SECOND;
/// Before an alert is resolved because its node or job is gone, and because its label is.
const GONE_SECONDS: (i64, i64) = (3, 300);
const FAULT: (&str, &str) = ("fault", "script");

/// Gives out the seconds at which failed subjects are tried again, first come, first served.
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

/// One subject of one reaction.
pub(super) struct Track {
    about: Arc<About>,
    /// A script has no state, so while these stay the same, so does its verdict.
    answers: Option<Vec<f64>>,
    fires: Option<bool>,
    /// Since when the change that is due next has been called for, and when it last was.
    held: Option<(i64, i64)>,
    was_firing: bool,
    /// `None` if the script has never failed on it.
    rests_until: Option<i64>,
    seen: i64,
}

/// By the value of the label that the script tells them apart by. Without one, that is empty.
pub(super) type Tracks = BTreeMap<String, Track>;

/// A node, a job or the cluster, in this second.
#[derive(Clone, Copy, Default)]
pub(super) struct Sight<'a> {
    pub(super) node: Option<&'a NodeNow>,
    pub(super) job: Option<&'a JobNow>,
    pub(super) is_steady: bool,
}

pub(super) struct Round<'a> {
    pub(super) name: &'a str,
    pub(super) reaction: &'a Reaction,
    pub(super) caller: Caller<'a>,
    pub(super) world: &'a World,
    pub(super) book: &'a mut Book,
    pub(super) agent: Option<&'a Name>,
    pub(super) acts: bool,
    pub(super) is_dry_run: bool,
    /// Those that no track has claimed yet.
    pub(super) firing: HashMap<Subject, RandomId>,
    pub(super) failures: (u32, String),
    /// How many of the failures were on subjects that had failed before.
    pub(super) repeated_failures: u32,
    pub(super) retries: &'a mut RetrySchedule,
    pub(super) answers: Vec<f64>,
}

impl Round<'_> {
    pub(super) fn visit<'l>(
        &mut self,
        tracks: &mut Tracks,
        sight: Sight,
        lines: impl Iterator<Item = &'l Line> + Clone,
    ) {
        if self.reaction.each.is_none() {
            return self.visit_part(tracks, "", sight, lines);
        }
        let mut parts = BTreeMap::<Option<&str>, Vec<&Line>>::new();
        lines
            .filter(|line| line.is_recent(self.world.second))
            .for_each(|line| parts.entry(line.part.as_deref()).or_default().push(line));
        let shared = parts.remove(&None).unwrap_or_default();
        for (part, own) in parts {
            self.visit_part(
                tracks,
                part.unwrap_or_default(),
                sight,
                own.iter().chain(&shared).copied(),
            );
        }
        tracks.retain(|_, track| self.world.second - track.seen <= GAP_SECONDS);
    }

    fn visit_part<'l>(
        &mut self,
        tracks: &mut Tracks,
        part: &str,
        sight: Sight,
        lines: impl Iterator<Item = &'l Line> + Clone,
    ) {
        lines::answer(
            &self.reaction.terms,
            lines,
            (self.world.second, sight.is_steady),
            &mut self.answers,
        );
        let track = match tracks.get_mut(part) {
            Some(track) => track,
            None => tracks.entry(part.into()).or_insert(self.new_track(part, sight)),
        };
        track.seen = self.world.second;
        let spell =
            if self.firing.is_empty() { None } else { self.firing.remove(&track.about.subject) };
        let may_run = match track.rests_until {
            Some(second) => {
                second <= self.world.second
                    && self.repeated_failures < MAX_REPEATED_FAILURES_PER_SECOND
            }
            None => self.failures.0 - self.repeated_failures < MAX_FAILURES_PER_SECOND,
        };
        if may_run && let Err(why) = self.judge(track, spell, sight) {
            self.repeated_failures += u32::from(track.rests_until.is_some());
            track.rests_until = Some(self.retries.book(self.world.second + REST_SECONDS));
            track.answers = None;
            self.failures = (self.failures.0 + 1, format!("for {}, {why}", track.about.subject));
        }
    }

    fn new_track(&self, part: &str, Sight { node, job, .. }: Sight) -> Track {
        let subject = Subject {
            node: node.map(|node| &node.name).or(self.agent).cloned(),
            job: job.map(|job| job.facts.id),
            label: self.reaction.each.clone().map(|label| (label, part.into())),
        };
        let about = About { subject, job: job.map(|job| job.facts.clone()) }.into();
        Track {
            about,
            answers: None,
            fires: None,
            held: None,
            was_firing: false,
            rests_until: None,
            seen: 0,
        }
    }

    fn judge(
        &mut self,
        track: &mut Track,
        spell: Option<RandomId>,
        sight: Sight,
    ) -> Result<(), String> {
        let (reaction, now) = (self.reaction, self.world.second);
        let attempts = spell.and_then(|spell| self.book.get(spell)).zip(sight.job);
        if let Some((alert, _)) = attempts.filter(|(alert, job)| alert.attempt != job.facts.attempt)
        {
            // The attempt that it was about has ended.
            return if self.acts { self.recover(alert.spell, &track.about) } else { Ok(()) };
        }
        let is_same = |known: &Vec<f64>| {
            known.iter().zip(&self.answers).all(|(a, b)| a.to_bits() == b.to_bits())
        };
        if !track.answers.as_ref().is_some_and(is_same) {
            track.answers.get_or_insert_default().clone_from(&self.answers);
            track.fires = self.caller.judge(FIRES, &track.about, &self.answers)?;
        }
        if std::mem::replace(&mut track.was_firing, spell.is_some()) != spell.is_some() {
            track.held = None;
        }
        self.book.confirmed.extend(spell.filter(|_| track.fires == Some(true)));
        let (is_called_for, hold) = match (spell, track.fires) {
            (None, fires) => (
                fires.map(|fires| fires && !sight.job.is_some_and(|job| job.is_suspended)),
                reaction.hold_seconds,
            ),
            (Some(_), Some(false) | None) if reaction.has(CLEARS) => (
                self.caller.judge(CLEARS, &track.about, &self.answers)?,
                reaction.clear_hold_seconds,
            ),
            (Some(_), fires) => (fires.map(|fires| !fires), reaction.clear_hold_seconds),
        };
        track.held = track
            .held
            .filter(|(_, last)| is_called_for != Some(false) && now - last <= GAP_SECONDS);
        if is_called_for != Some(true) {
            return Ok(());
        }
        let since = track.held.map_or(now, |(since, _)| since);
        track.held = Some((since, now));
        match spell {
            _ if !self.acts || now - since < hold => Ok(()),
            Some(spell) => self.recover(spell, &track.about),
            None => self.fire(&track.about, sight),
        }
    }

    fn alert(&self, subject: Subject, message: String) -> Alert {
        Alert {
            spell: RandomId::generate(),
            version: 0,
            plugin: self.name.into(),
            subject,
            jobs: Vec::new(),
            owner: None,
            attempt: 0,
            nodes: Vec::new(),
            message,
            since: self.world.at,
            resolved_at: None,
            is_dry_run: self.is_dry_run,
            is_agents: self.agent.is_some(),
            deeds: Vec::new(),
        }
    }

    /// The alert is raised even if the script then fails.
    fn fire(&mut self, about: &Arc<About>, Sight { node, job, .. }: Sight) -> Result<(), String> {
        let worded = self.caller.message(about, &self.answers);
        let plain = || one_line(&format!("{} holds for {}", self.name, about.subject));
        let message = worded.clone().ok().flatten().unwrap_or_else(plain);
        let (actions, ended) = self.caller.actions(ON_FIRE, about, &self.answers, &message);
        let mut alert = self.alert(about.subject.clone(), message);
        alert.jobs = node.map_or(Vec::from_iter(about.subject.job), |node| node.jobs.clone());
        if let Some(JobNow { facts, nodes, .. }) = job {
            alert.owner = Some(Owner { user: facts.user.clone(), job_name: facts.name.clone() });
            alert.nodes = nodes.iter().map(|&node| self.world.nodes[node].name.clone()).collect();
            alert.attempt = facts.attempt;
        }
        self.book.raise(alert, actions);
        worded.and(ended)
    }

    /// The alert is resolved even if the script fails.
    fn recover(&mut self, spell: RandomId, about: &Arc<About>) -> Result<(), String> {
        let message = format!("{} no longer holds for {}", self.name, about.subject);
        let (actions, ended) = self.caller.actions(ON_RECOVER, about, &self.answers, &message);
        self.book.resolve(spell, actions, self.world.at);
        ended
    }

    /// A script that fails has an alert of its own, until it is replaced or has stopped failing.
    pub(super) fn report_failures(&mut self, failed_at: &mut Option<i64>) {
        let label = Some((FAULT.0.into(), FAULT.1.into()));
        let subject = Subject { node: self.agent.cloned(), job: None, label };
        let (spell, (count, why)) = (self.firing.remove(&subject), &self.failures);
        failed_at.take_if(|at| self.world.second - *at > 2 * REST_SECONDS);
        *failed_at = (*count > 0).then_some(self.world.second).or(*failed_at);
        match spell {
            None if self.acts && *count > 0 => {
                let message = format!("the script was stopped {why:.400}");
                self.book.raise(self.alert(subject, message.clone()), vec![Action::Log(message)]);
            }
            Some(spell) if self.acts && failed_at.is_none() => {
                self.book.resolve(spell, Vec::new(), self.world.at)
            }
            _ => {}
        }
    }

    pub(super) fn resolve_missing(&mut self, missing_since: &mut HashMap<RandomId, i64>) {
        let (before, world) = (std::mem::take(missing_since), self.world);
        for (subject, spell) in std::mem::take(&mut self.firing) {
            let place = |name: &Name| world.nodes.binary_search_by(|node| node.name.cmp(name)).ok();
            let nodes: Option<Vec<usize>> = match (subject.job, &subject.node) {
                (Some(id), _) => {
                    world.jobs.iter().find(|job| job.facts.id == id).map(|job| job.nodes.clone())
                }
                (None, Some(name)) => place(name).map(|place| vec![place]),
                (None, None) => Some(Vec::new()),
            };
            let patience = match nodes {
                None if world.is_partial => continue,
                None => GONE_SECONDS.0,
                Some(nodes) if nodes.iter().all(|&node| world.nodes[node].samples.is_some()) => {
                    GONE_SECONDS.1
                }
                Some(_) => continue,
            };
            let since =
                *missing_since.entry(spell).or_insert(*before.get(&spell).unwrap_or(&world.second));
            if self.acts && world.second - since >= patience {
                let owner = self.book.get(spell).and_then(|alert| alert.owner.clone());
                let job = subject
                    .job
                    .zip(owner)
                    .map(|(id, owner)| JobFacts::bare(id, owner.user, owner.job_name).into());
                self.answers = vec![f64::NAN; self.reaction.terms.len()];
                if let Err(why) = self.recover(spell, &About { subject, job }.into()) {
                    tracing::warn!(plugin = self.name, why, "a script has failed");
                }
            }
        }
    }
}
