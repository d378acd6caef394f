//! Keeps each reaction's lines up to date, and takes it through its subjects.
//!
//! Every collector does so all the time, and only one acts. The next in line thus takes over with
//! its windows full and its holds half run.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anthill_protocol::alert::{Installed, Subject};
use anthill_protocol::{JobId, Name, RandomId};

use super::book::Book;
use super::caller::Caller;
use super::lines::Feed;
use super::round::{RetrySchedule, Round, Sight, Tracks};
use super::script::Kind;
use super::{JobNow, Reaction, World};

struct Running {
    installed: Installed,
    reaction: Reaction,
    /// The names of the nodes, and for each, its samples and facts, and its tracks.
    names: Vec<Name>,
    feeds: Vec<[Feed; 2]>,
    nodes: Vec<Tracks>,
    /// Each with its attempt.
    jobs: HashMap<JobId, (u32, Tracks)>,
    cluster: (Feed, Tracks),
    missing_since: HashMap<RandomId, i64>,
    failed_at: Option<i64>,
    retries: RetrySchedule,
}

#[derive(Default)]
pub(super) struct Watcher {
    /// On an agent, its node, which every subject is on.
    pub(super) agent: Option<Name>,
    running: BTreeMap<String, Running>,
}

impl Watcher {
    pub(super) fn install(&mut self, scripts: &BTreeMap<String, Installed>) {
        self.running.retain(|name, running| {
            let same = scripts.get(name).filter(|script| script.source == running.installed.source);
            same.map(|script| running.installed = script.clone()).is_some()
        });
        for (name, script) in scripts {
            // It was checked when it was added.
            if !self.running.contains_key(name)
                && let Ok(reaction) = Reaction::compile(name, &script.source)
            {
                self.running.insert(name.clone(), Running::new(script.clone(), reaction));
            }
        }
    }

    pub(super) fn metrics(&self) -> BTreeSet<String> {
        self.running.values().flat_map(|running| running.reaction.metrics()).collect()
    }

    pub(super) fn follow(&mut self, world: &World) {
        self.running.values_mut().for_each(|running| running.follow(world));
    }

    pub(super) fn watch(&mut self, world: &World, book: &mut Book, acts: bool) {
        let (mut firing, mut orphans) = (HashMap::<&str, HashMap<_, _>>::new(), Vec::new());
        for alert in book.firing() {
            let running = self.running.get_key_value(&alert.plugin);
            match running.filter(|(_, running)| running.installed.is_dry_run == alert.is_dry_run) {
                // Two collectors that could not reach each other may each have raised it.
                Some((name, _)) => orphans.extend(
                    firing.entry(name).or_default().insert(alert.subject.clone(), alert.spell),
                ),
                None => orphans.push(alert.spell),
            }
        }
        let mut firing: HashMap<String, _> =
            firing.into_iter().map(|(name, all)| (name.into(), all)).collect();
        orphans
            .into_iter()
            .filter(|_| acts)
            .for_each(|spell| book.resolve(spell, Vec::new(), world.at));
        book.confirmed.clear();
        for (name, running) in &mut self.running {
            running.watch(
                name,
                (world, book),
                (self.agent.as_ref(), acts),
                firing.remove(name).unwrap_or_default(),
            );
        }
    }
}

impl Running {
    fn new(installed: Installed, reaction: Reaction) -> Self {
        let (names, feeds, nodes, jobs, cluster, missing_since) = Default::default();
        Self {
            installed,
            reaction,
            names,
            feeds,
            nodes,
            jobs,
            cluster,
            missing_since,
            failed_at: None,
            retries: RetrySchedule::default(),
        }
    }

    fn follow(&mut self, world: &World) {
        if !self.names.iter().eq(world.nodes.iter().map(|node| &node.name)) {
            let states = self.feeds.drain(..).zip(self.nodes.drain(..));
            let mut known: HashMap<Name, _> = self.names.drain(..).zip(states).collect();
            self.names = world.nodes.iter().map(|node| node.name.clone()).collect();
            (self.feeds, self.nodes) =
                self.names.iter().map(|name| known.remove(name).unwrap_or_default()).unzip();
        }
        let (interest, now) = (self.reaction.interest(), world.second);
        let has_facts = interest.terms.iter().any(|term| term.is_fact);
        for ([samples, facts], node) in self.feeds.iter_mut().zip(&world.nodes) {
            samples.follow(node.samples.as_ref(), interest, now);
            facts.follow(node.facts.as_ref().filter(|_| has_facts), interest, now);
        }
        self.cluster.0.follow(world.facts.as_ref(), interest, now);
        let mut before = std::mem::take(&mut self.jobs);
        for JobNow { facts, nodes, .. } in world.jobs.iter().filter(|_| interest.is_for_jobs) {
            let known = before.remove(&facts.id).filter(|(attempt, _)| *attempt == facts.attempt);
            if known.is_none() && facts.attempt > 1 {
                nodes.iter().for_each(|&node| self.feeds[node][0].forget(facts.id));
            }
            self.jobs.insert(facts.id, known.unwrap_or((facts.attempt, Tracks::new())));
        }
    }

    fn watch(
        &mut self,
        name: &str,
        (world, book): (&World, &mut Book),
        (agent, acts): (Option<&Name>, bool),
        firing: HashMap<Subject, RandomId>,
    ) {
        self.follow(world);
        let Self { installed, reaction, feeds, nodes, jobs, cluster: (facts, cluster), .. } = self;
        let (failures, answers, is_dry_run) =
            (Default::default(), Vec::new(), installed.is_dry_run);
        let mut round = Round {
            name,
            reaction,
            caller: Caller::new(reaction),
            world,
            book,
            agent,
            acts,
            is_dry_run,
            firing,
            failures,
            repeated_failures: 0,
            retries: &mut self.retries,
            answers,
        };
        let lines_of = |node: usize| feeds[node][0].lines().chain(feeds[node][1].lines());
        let is_steady = |node: usize| feeds[node][0].is_steady(world.second);
        match reaction.kind {
            Kind::Node => {
                for (place, (tracks, node)) in nodes.iter_mut().zip(&world.nodes).enumerate() {
                    let sight = Sight { node: Some(node), job: None, is_steady: is_steady(place) };
                    round.visit(tracks, sight, lines_of(place).chain(facts.lines()));
                }
            }
            Kind::Job => {
                for job in &world.jobs {
                    let Some((_, tracks)) = jobs.get_mut(&job.facts.id) else { continue };
                    let own = job.nodes.iter().flat_map(|&node| lines_of(node));
                    let own = own.filter(|line| line.job.is_none_or(|id| id == job.facts.id));
                    let sight = Sight {
                        node: None,
                        job: Some(job),
                        is_steady: job.nodes.iter().copied().all(is_steady),
                    };
                    round.visit(tracks, sight, own.chain(facts.lines()));
                }
            }
            Kind::Cluster => {
                let is_steady = (0..feeds.len()).any(is_steady);
                let all = (0..feeds.len()).flat_map(lines_of).chain(facts.lines());
                round.visit(cluster, Sight { is_steady, ..Sight::default() }, all);
            }
        }
        round.report_failures(&mut self.failed_at);
        round.resolve_missing(&mut self.missing_since);
    }
}
