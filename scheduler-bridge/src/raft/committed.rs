//! This collector's copy of the committed state, and word of its effects for those who carry
//! them out.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anthill_protocol::job::JobRecord;
use anthill_protocol::settings::{AdminAction, Settings};
use anthill_protocol::{JobId, Name, Revision};
use anthill_scheduler::{Effect, Event, Job, Scheduler};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::lock::{Guard, Lock};
use crate::state::{Decision, Declared, Proposal, Reply, State};

/// So many records of archived jobs may wait for history. A collector that replays or catches up
/// applies entries faster than it can write, and would otherwise hold every job since its snapshot.
const MAX_ARCHIVED_BACKLOG: usize = 20_000;

type Unpublished = (BTreeMap<JobId, Arc<Job>>, Vec<AdminAction>);

pub(crate) struct Committed {
    state: Lock<State>,
    pub(super) declared: Option<Declared>,
    /// The newest that we know. They may have come from a file or a peer, ahead of `state`.
    settings: watch::Sender<Arc<Settings>>,
    applied: watch::Sender<Option<Revision>>,
    /// What history has yet to get. A job's record outlasts its place in `state` here.
    unpublished: Mutex<Unpublished>,
    departed_jobs: AtomicUsize,
    nodes: Mutex<BTreeMap<Name, watch::Sender<()>>>,
}

impl Committed {
    pub(crate) fn new(mut settings: Settings, declared: Option<Declared>) -> Arc<Self> {
        declared.iter().for_each(|declared| declared.lay_over(&mut settings));
        let (state, applied, unpublished, departed_jobs, nodes) = Default::default();
        let settings = watch::Sender::new(settings.into());
        Arc::new(Self { state, declared, settings, applied, unpublished, departed_jobs, nodes })
    }

    pub(crate) fn state(&self) -> Guard<'_, State> {
        self.state.read(|state| state)
    }

    pub(crate) fn scheduler(&self) -> Guard<'_, Scheduler> {
        self.state.read(|state| &state.scheduler)
    }

    pub(crate) fn settings(&self) -> watch::Receiver<Arc<Settings>> {
        self.settings.subscribe()
    }

    /// Changes with every decision.
    pub(crate) fn changes(&self) -> watch::Receiver<Option<Revision>> {
        self.applied.subscribe()
    }

    pub(super) fn applied(&self) -> Option<Revision> {
        *self.applied.borrow()
    }

    /// Changes whenever what `node` should be running does.
    pub(crate) fn changes_on(&self, node: &Name) -> watch::Receiver<()> {
        self.nodes.lock().entry(node.clone()).or_default().subscribe()
    }

    /// A job's record, unless only history has it.
    pub(crate) fn record(&self, id: JobId) -> Option<JobRecord> {
        let current = self.scheduler().jobs().get(&id).map(|job| job.record.clone());
        current.or_else(|| self.unpublished.lock().0.get(&id).map(|job| job.record.clone()))
    }

    /// The jobs whose records history has yet to get, by id.
    pub(crate) fn unpublished_jobs(&self) -> Vec<Arc<Job>> {
        self.unpublished.lock().0.values().cloned().collect()
    }

    /// The first so many of those that come after `last`.
    pub(crate) fn unpublished_batch(&self, last: Option<JobId>, count: usize) -> Vec<Arc<Job>> {
        let later = (last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.unpublished.lock().0.range(later).take(count).map(|(_, job)| job.clone()).collect()
    }

    pub(crate) fn unpublished_actions(&self) -> Vec<AdminAction> {
        self.unpublished.lock().1.clone()
    }

    /// How many jobs have left the queue since this collector started.
    pub(super) fn departed_jobs(&self) -> usize {
        self.departed_jobs.load(Ordering::Relaxed)
    }

    /// History now has these records and actions. Publications can overlap, so each removes only
    /// what it wrote itself.
    pub(crate) fn mark_published(&self, written: &[Arc<Job>], published: &[AdminAction]) {
        let (jobs, actions) = &mut *self.unpublished.lock();
        for record in written.iter().map(|job| &job.record) {
            if jobs.get(&record.id).is_some_and(|job| job.record.revision == record.revision) {
                jobs.remove(&record.id);
            }
        }
        let published: BTreeSet<_> = published.iter().map(|one| (one.at, one.id)).collect();
        actions.retain(|one| !published.contains(&(one.at, one.id)));
    }

    pub(super) fn learn(&self, newer: &Settings) {
        self.settings.send_if_modified(|known| {
            let is_news = newer.revision > known.revision;
            if is_news {
                let mut newer = newer.clone();
                self.declared.iter().for_each(|declared| declared.lay_over(&mut newer));
                *known = newer.into();
            }
            is_news
        });
    }

    pub(super) fn apply(&self, index: u64, proposal: Proposal) -> Reply {
        let action = proposal.action.clone();
        let archived = match &proposal.decision {
            Decision::Queue(Event::Archived(jobs)) => jobs.clone(),
            _ => Vec::new(),
        };
        let unshared = match &proposal.decision {
            Decision::Queue(Event::Act { jobs, .. }) => self.unshare(jobs),
            _ => Vec::new(),
        };
        let (reply, mut effects) = self.state.write().apply(index, proposal);
        effects.extend(unshared.into_iter().map(Effect::Publish));
        self.departed_jobs.fetch_add(archived.len(), Ordering::Relaxed);
        self.shed_backlog(&archived);
        let is_first = reply.as_ref().is_ok_and(|decided| decided.revision.index == index);
        self.unpublished.lock().1.extend(action.filter(|_| is_first));
        self.announce(effects, index);
        reply
    }

    /// Takes these jobs and their tasks off the list for history, and returns the ids to put back.
    /// An action on a large array whose records still wait would otherwise copy every task.
    fn unshare(&self, ids: &[JobId]) -> Vec<JobId> {
        let scheduler = self.scheduler();
        let backlog = &mut self.unpublished.lock().0;
        let mut taken = Vec::new();
        for &id in ids.iter().filter(|id| id.index().is_none() && !id.is_reservation()) {
            let tasks = id..=id.task(JobId::MAX_INDEX);
            let in_queue = backlog.extract_if(tasks, |id, _| scheduler.jobs().contains_key(id));
            taken.extend(in_queue.map(|(id, _)| id));
        }
        taken
    }

    /// An archived job's record is safe with enough collectors, so if we lack it, repair brings it.
    fn shed_backlog(&self, archived: &[JobId]) {
        let scheduler = self.scheduler();
        let backlog = &mut self.unpublished.lock().0;
        if backlog.len() > scheduler.jobs().len() + MAX_ARCHIVED_BACKLOG {
            for id in archived.iter().filter(|id| !scheduler.jobs().contains_key(id)) {
                backlog.remove(id);
            }
        }
    }

    pub(super) fn replace(&self, state: State, index: u64) {
        let jobs = state.scheduler.jobs().keys().copied().map(Effect::Publish);
        let nodes: Vec<Name> = self.nodes.lock().keys().cloned().collect();
        let effects = jobs.chain(nodes.into_iter().map(Effect::Dispatch)).collect();
        *self.state.write() = state;
        self.announce(effects, index);
    }

    /// For an entry that is Raft's own business.
    pub(super) fn reach(&self, index: u64) {
        self.announce(Vec::new(), index);
    }

    fn announce(&self, effects: Vec<Effect>, index: u64) {
        let state = self.state();
        for effect in effects {
            match effect {
                Effect::Publish(id) => {
                    let job = state.scheduler.jobs().shared(&id).map(|job| (id, job));
                    self.unpublished.lock().0.extend(job);
                }
                Effect::Dispatch(node) => {
                    self.nodes.lock().entry(node).or_default().send_replace(())
                }
            }
        }
        self.learn(&state.settings);
        let epoch = state.settings.revision.epoch;
        drop(state);
        self.applied.send_replace(Some(Revision { epoch, index }));
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::{JobSpec, Program};
    use anthill_protocol::node::Inventory;
    use anthill_protocol::request::Action;
    use anthill_protocol::settings::Change;
    use anthill_protocol::{RandomId, User};
    use anthill_scheduler::{Stamp, Submission};
    use jiff::Timestamp;

    use super::*;
    use crate::amendment::Amendment;

    /// Submits an array, cancels it and archives it, and returns how many records then wait.
    fn backlog_after_archiving(tasks: u32) -> usize {
        let committed = Committed::new(Settings::default(), None);
        let node: Name = "a".parse().unwrap();
        let inventory = Inventory { offered_cpus: 1, ..Inventory::default() }.into();
        let stamp = Stamp { revision: Revision::default(), at: Timestamp::UNIX_EPOCH };
        let joined = Event::Joined { node, inventory, is_workstation: false };
        committed.state.write().scheduler.apply(stamp, joined).0.unwrap();
        let apply = |event| {
            let proposal =
                Proposal { at: stamp.at, decision: Decision::Queue(event), action: None };
            committed.apply(1, proposal).unwrap()
        };
        let user = User { name: "u1".into(), uid: 1 };
        let program = Program { arguments: vec!["true".into()], ..Program::default() }.into();
        let array = Some(format!("1-{tasks}").parse().unwrap());
        let spec = JobSpec { program, array, ..JobSpec::default() };
        let submission = Submission::new(RandomId(1), user.clone(), spec);
        let id = apply(Event::Submit(submission.into())).job.unwrap();
        apply(Event::Act {
            request: RandomId(2),
            jobs: vec![id],
            action: Action::Cancel,
            by: user,
        });
        let address = || std::ptr::from_ref(&committed.scheduler().jobs()[&id.task(1)]);
        let before = address();
        let by = User { name: "u1".into(), uid: 1 };
        apply(Event::Act { request: RandomId(2), jobs: vec![id], action: Action::Cancel, by });
        assert_eq!(address(), before, "a repeated action copies no task");
        let ids: Vec<JobId> = committed.scheduler().jobs().keys().copied().collect();
        for job in committed.unpublished_jobs() {
            let in_queue = committed.scheduler().jobs().shared(&job.record.id).unwrap();
            assert!(Arc::ptr_eq(&job, &in_queue), "a waiting record is no copy");
        }
        apply(Event::Archived(ids));
        committed.unpublished_jobs().len()
    }

    #[test]
    fn records_of_archived_jobs_wait_for_history_only_up_to_a_bound() {
        let most = MAX_ARCHIVED_BACKLOG as u32;
        assert_eq!([most - 1, most].map(backlog_after_archiving), [MAX_ARCHIVED_BACKLOG, 0]);
    }

    #[test]
    fn two_overlapping_publications_lose_no_audit_entry() {
        let committed = Committed::new(Settings::default(), None);
        let add_admin = |index: u64, name: &str| {
            let at = Timestamp::UNIX_EPOCH;
            let decision = Decision::Amend(Amendment::Change(Change::AddAdmin(name.into())));
            let action =
                crate::Caller::behind_proxy("root".into()).action(RandomId(index), name.into());
            committed.apply(index, Proposal { at, decision, action: Some(action) }).unwrap();
        };
        add_admin(1, "alice");
        let first = committed.unpublished_actions();
        let second = committed.unpublished_actions();
        committed.mark_published(&[], &first);
        add_admin(2, "bob");
        committed.mark_published(&[], &second);
        let waiting: Vec<String> =
            committed.unpublished_actions().into_iter().map(|entry| entry.action).collect();
        assert_eq!(waiting, ["bob"]);
    }
}
