//! Keeps each reaction's windows up to date, and evaluates it for each of its subjects.
//!
//! Every collector does this all the time, but only one acts. A collector that takes over therefore
//! has full windows and holds already in progress.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anthill_protocol::alert::{InstalledScript, Subject};
use anthill_protocol::{JobId, Name, RandomId};

use super::alert_state::AlertTracker;
use super::evaluation::{Evaluation, RetrySchedule, SubjectStates, Target};
use super::script::invoker::Invoker;
use super::script::{Reaction, SubjectKind};
use super::snapshot::{ClusterSnapshot, JobSnapshot};
use super::windows::SeriesSet;

struct RunningReaction {
    installed: InstalledScript,
    reaction: Reaction,
    /// The nodes' names. `series_sets` (samples and facts) and `nodes` have one entry for each, in
    /// the same order.
    names: Vec<Name>,
    series_sets: Vec<[SeriesSet; 2]>,
    nodes: Vec<SubjectStates>,
    /// Each job's attempt number and subject states.
    jobs: HashMap<JobId, (u32, SubjectStates)>,
    cluster: (SeriesSet, SubjectStates),
    missing_since: HashMap<RandomId, i64>,
    failed_at: Option<i64>,
    retries: RetrySchedule,
}

#[derive(Default)]
pub(super) struct Evaluator {
    /// On an agent, its node, which every subject belongs to.
    pub(super) agent: Option<Name>,
    running: BTreeMap<String, RunningReaction>,
}

impl Evaluator {
    pub(super) fn install(&mut self, scripts: &BTreeMap<String, InstalledScript>) {
        self.running.retain(|name, running| {
            let same = scripts.get(name).filter(|script| script.source == running.installed.source);
            same.map(|script| running.installed = script.clone()).is_some()
        });
        for (name, script) in scripts {
            // A compile error is ignored, since the script was checked when it was added.
            if !self.running.contains_key(name)
                && let Ok(reaction) = Reaction::compile(name, &script.source)
            {
                self.running.insert(name.clone(), RunningReaction::new(script.clone(), reaction));
            }
        }
    }

    pub(super) fn metrics(&self) -> BTreeSet<String> {
        self.running.values().flat_map(|running| running.reaction.metrics()).collect()
    }

    pub(super) fn update_windows(&mut self, snapshot: &ClusterSnapshot) {
        for running in self.running.values_mut() {
            running.update_windows(snapshot);
        }
    }

    pub(super) fn evaluate(
        &mut self,
        snapshot: &ClusterSnapshot,
        alerts: &mut AlertTracker,
        acts: bool,
    ) {
        let mut firing = HashMap::<&str, HashMap<_, _>>::new();
        let mut orphans = Vec::new();
        for alert in alerts.firing() {
            let running = self.running.get_key_value(&alert.plugin);
            match running.filter(|(_, running)| running.installed.is_dry_run == alert.is_dry_run) {
                // Resolve a duplicate. Two collectors that could not reach each other may each have
                // raised the alert.
                Some((name, _)) => orphans.extend(
                    firing.entry(name).or_default().insert(alert.subject.clone(), alert.occurrence),
                ),
                None => orphans.push(alert.occurrence),
            }
        }
        let mut firing: HashMap<String, _> =
            firing.into_iter().map(|(name, all)| (name.into(), all)).collect();
        for instance in orphans.into_iter().filter(|_| acts) {
            alerts.resolve(instance, Vec::new(), snapshot.at);
        }
        alerts.confirmed.clear();
        for (name, running) in &mut self.running {
            running.evaluate(
                name,
                (snapshot, alerts),
                (self.agent.as_ref(), acts),
                firing.remove(name).unwrap_or_default(),
            );
        }
    }
}

impl RunningReaction {
    fn new(installed: InstalledScript, reaction: Reaction) -> Self {
        let (names, series_sets, nodes, jobs, cluster, missing_since) = Default::default();
        Self {
            installed,
            reaction,
            names,
            series_sets,
            nodes,
            jobs,
            cluster,
            missing_since,
            failed_at: None,
            retries: RetrySchedule::default(),
        }
    }

    fn update_windows(&mut self, snapshot: &ClusterSnapshot) {
        if !self.names.iter().eq(snapshot.nodes.iter().map(|node| &node.name)) {
            let states = self.series_sets.drain(..).zip(self.nodes.drain(..));
            let mut known: HashMap<Name, _> = self.names.drain(..).zip(states).collect();
            self.names = snapshot.nodes.iter().map(|node| node.name.clone()).collect();
            (self.series_sets, self.nodes) =
                self.names.iter().map(|name| known.remove(name).unwrap_or_default()).unzip();
        }
        let selection = self.reaction.selection();
        let now = snapshot.second;
        let has_facts = selection.queries.iter().any(|term| term.is_fact);
        for ([samples, facts], node) in self.series_sets.iter_mut().zip(&snapshot.nodes) {
            samples.update(node.samples.as_ref(), selection, now);
            facts.update(node.facts.as_ref().filter(|_| has_facts), selection, now);
        }
        self.cluster.0.update(snapshot.facts.as_ref(), selection, now);
        let mut before = std::mem::take(&mut self.jobs);
        for JobSnapshot { facts, nodes, .. } in
            snapshot.jobs.iter().filter(|_| selection.is_for_jobs)
        {
            let known = before.remove(&facts.id).filter(|(attempt, _)| *attempt == facts.attempt);
            if known.is_none() && facts.attempt > 1 {
                for &node in nodes.iter() {
                    self.series_sets[node][0].forget(facts.id);
                }
            }
            self.jobs.insert(facts.id, known.unwrap_or((facts.attempt, SubjectStates::new())));
        }
    }

    fn evaluate(
        &mut self,
        name: &str,
        (snapshot, alerts): (&ClusterSnapshot, &mut AlertTracker),
        (agent, acts): (Option<&Name>, bool),
        firing: HashMap<Subject, RandomId>,
    ) {
        self.update_windows(snapshot);
        let Self {
            installed, reaction, series_sets, nodes, jobs, cluster: (facts, cluster), ..
        } = self;
        let failures = Default::default();
        let answers = Vec::new();
        let is_dry_run = installed.is_dry_run;
        let mut evaluation = Evaluation {
            name,
            reaction,
            invoker: Invoker::new(reaction),
            snapshot,
            alerts,
            agent,
            acts,
            is_dry_run,
            firing,
            failures,
            repeated_failures: 0,
            retries: &mut self.retries,
            answers,
        };
        let series_of =
            |node: usize| series_sets[node][0].series().chain(series_sets[node][1].series());
        let is_steady = |node: usize| series_sets[node][0].is_steady(snapshot.second);
        match reaction.kind {
            SubjectKind::Node => {
                for (place, (states, node)) in nodes.iter_mut().zip(&snapshot.nodes).enumerate() {
                    let target =
                        Target { node: Some(node), job: None, is_steady: is_steady(place) };
                    evaluation.evaluate_target(
                        states,
                        target,
                        series_of(place).chain(facts.series()),
                    );
                }
            }
            SubjectKind::Job => {
                for job in &snapshot.jobs {
                    let Some((_, states)) = jobs.get_mut(&job.facts.id) else { continue };
                    let own = job.nodes.iter().flat_map(|&node| series_of(node));
                    let own = own.filter(|line| line.job.is_none_or(|id| id == job.facts.id));
                    let target = Target {
                        node: None,
                        job: Some(job),
                        is_steady: job.nodes.iter().copied().all(is_steady),
                    };
                    evaluation.evaluate_target(states, target, own.chain(facts.series()));
                }
            }
            SubjectKind::FinishedJob => {}
            SubjectKind::Cluster => {
                let is_steady = (0..series_sets.len()).any(is_steady);
                let all = (0..series_sets.len()).flat_map(series_of).chain(facts.series());
                evaluation.evaluate_target(cluster, Target { is_steady, ..Target::default() }, all);
            }
        }
        evaluation.report_failures(&mut self.failed_at);
        evaluation.resolve_missing(&mut self.missing_since);
    }
}
