//! This collector's copy of the committed state, with notifications of changes for the tasks that
//! act on them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anthill_protocol::config::settings::{AdminAction, Settings};
use anthill_protocol::job::JobRecord;
use anthill_protocol::{JobId, Name, Revision};
use anthill_scheduler::{Effect, Event, Job, Scheduler};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use tokio::sync::watch;

use super::{Command, CommandResult, Proposal, ReplicatedState, StaticMembership};

/// The most records of archived jobs that may wait to be written to history. A collector that is
/// replaying or catching up applies entries faster than it can write, and would otherwise hold
/// every job since its snapshot.
const MAX_ARCHIVED_BACKLOG: usize = 20_000;

type Unpublished = (BTreeMap<JobId, Arc<Job>>, Vec<AdminAction>);

/// The state that results from the log entries that this collector has applied.
pub struct CommittedState {
    /// Lock order: take this before the other locks here.
    state: RwLock<ReplicatedState>,
    pub(crate) static_membership: Option<StaticMembership>,
    /// The newest known settings. They may come from a file or a peer, and so be ahead of `state`.
    settings: watch::Sender<Arc<Settings>>,
    applied: watch::Sender<Option<Revision>>,
    /// The records and actions not yet written to history. A job's record stays here after the job
    /// leaves `state`.
    unpublished: Mutex<Unpublished>,
    departed_jobs: AtomicUsize,
    nodes: Mutex<BTreeMap<Name, watch::Sender<()>>>,
}

impl CommittedState {
    pub fn new(mut settings: Settings, static_membership: Option<StaticMembership>) -> Arc<Self> {
        if let Some(static_membership) = &static_membership {
            static_membership.apply_to(&mut settings);
        }
        Arc::new(Self {
            state: RwLock::default(),
            static_membership,
            settings: watch::Sender::new(settings.into()),
            applied: watch::Sender::default(),
            unpublished: Mutex::default(),
            departed_jobs: AtomicUsize::new(0),
            nodes: Mutex::default(),
        })
    }

    /// Locks the state for reading. Pass the borrowed state to callees, and never lock it again
    /// while the guard lives: the second read would wait for any writer that had arrived meanwhile,
    /// which in turn waits for the first.
    pub fn state(&self) -> RwLockReadGuard<'_, ReplicatedState> {
        self.state.read()
    }

    /// Locks the queue for reading. This takes the same lock as [`Self::state`].
    pub fn scheduler(&self) -> MappedRwLockReadGuard<'_, Scheduler> {
        RwLockReadGuard::map(self.state(), |state| &state.scheduler)
    }

    pub fn settings(&self) -> watch::Receiver<Arc<Settings>> {
        self.settings.subscribe()
    }

    /// Subscribes to the revision of the last applied entry.
    pub fn changes(&self) -> watch::Receiver<Option<Revision>> {
        self.applied.subscribe()
    }

    pub fn applied(&self) -> Option<Revision> {
        *self.applied.borrow()
    }

    /// Subscribes to changes in what `node` should be running.
    pub fn changes_on(&self, node: &Name) -> watch::Receiver<()> {
        self.nodes.lock().entry(node.clone()).or_default().subscribe()
    }

    /// Returns a job's record, unless only history has it. This locks the state.
    pub fn record(&self, id: JobId) -> Option<JobRecord> {
        let current = self.scheduler().jobs().get(&id).map(|job| job.record.clone());
        current.or_else(|| self.unpublished.lock().0.get(&id).map(|job| job.record.clone()))
    }

    /// Returns the jobs whose records have not been written to history, by id.
    pub fn unpublished_jobs(&self) -> Vec<Arc<Job>> {
        self.unpublished.lock().0.values().cloned().collect()
    }

    /// Returns up to `count` unpublished jobs whose ids come after `last`.
    pub fn unpublished_batch(&self, last: Option<JobId>, count: usize) -> Vec<Arc<Job>> {
        let later = (last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.unpublished.lock().0.range(later).take(count).map(|(_, job)| job.clone()).collect()
    }

    pub fn unpublished_actions(&self) -> Vec<AdminAction> {
        self.unpublished.lock().1.clone()
    }

    /// Returns the number of jobs that have left the queue since this collector started.
    pub(crate) fn departed_jobs(&self) -> usize {
        self.departed_jobs.load(Ordering::Relaxed)
    }

    /// Records that history now has these records and actions. Publications can overlap, so each
    /// removes only what it wrote itself.
    pub fn mark_published(&self, written: &[Arc<Job>], published: &[AdminAction]) {
        let (jobs, actions) = &mut *self.unpublished.lock();
        for record in written.iter().map(|job| &job.record) {
            if jobs.get(&record.id).is_some_and(|job| job.record.revision == record.revision) {
                jobs.remove(&record.id);
            }
        }
        let published: BTreeSet<_> = published.iter().map(|one| (one.at, one.id)).collect();
        actions.retain(|one| !published.contains(&(one.at, one.id)));
    }

    /// Adopts the settings if they are newer than the known ones.
    pub(crate) fn update_settings(&self, newer: &Settings) {
        self.settings.send_if_modified(|known| {
            let is_newer = newer.revision > known.revision;
            if is_newer {
                let mut newer = newer.clone();
                if let Some(static_membership) = &self.static_membership {
                    static_membership.apply_to(&mut newer);
                }
                *known = newer.into();
            }
            is_newer
        });
    }

    pub(crate) fn apply(&self, index: u64, proposal: Proposal) -> CommandResult {
        let action = proposal.action.clone();
        let archived = match &proposal.command {
            Command::Queue(Event::Archived(jobs)) => jobs.clone(),
            _ => Vec::new(),
        };
        let unshared = match &proposal.command {
            Command::Queue(Event::Act { jobs, .. }) => self.unshare(jobs),
            _ => Vec::new(),
        };
        let (reply, mut effects) = self.state.write().apply(index, proposal);
        tracing::trace!(index, is_rejected = reply.is_err(), "applied a log entry");
        effects.extend(unshared.into_iter().map(Effect::Publish));
        self.departed_jobs.fetch_add(archived.len(), Ordering::Relaxed);
        self.shed_backlog(&archived);
        let is_first =
            reply.as_ref().is_ok_and(|applied_command| applied_command.revision.index == index);
        self.unpublished.lock().1.extend(action.filter(|_| is_first));
        self.notify_effects(effects, index);
        reply
    }

    /// Removes these jobs and their tasks from the unpublished list, and returns their ids so that
    /// they can be put back after a change. The list shares its jobs with the queue, so a change to
    /// a large array would otherwise copy every task.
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

    /// Drops archived jobs from an oversized backlog. Their records are safe on enough collectors,
    /// so repair will fetch them.
    fn shed_backlog(&self, archived: &[JobId]) {
        let scheduler = self.scheduler();
        let backlog = &mut self.unpublished.lock().0;
        if backlog.len() > scheduler.jobs().len() + MAX_ARCHIVED_BACKLOG {
            for id in archived.iter().filter(|id| !scheduler.jobs().contains_key(id)) {
                backlog.remove(id);
            }
        }
    }

    pub(crate) fn replace(&self, state: ReplicatedState, index: u64) {
        let jobs = state.scheduler.jobs().keys().copied().map(Effect::Publish);
        let nodes: Vec<Name> = self.nodes.lock().keys().cloned().collect();
        let effects = jobs.chain(nodes.into_iter().map(Effect::Dispatch)).collect();
        *self.state.write() = state;
        self.notify_effects(effects, index);
    }

    /// Advances the applied index past an entry that is internal to Raft.
    pub(crate) fn advance_to(&self, index: u64) {
        self.notify_effects(Vec::new(), index);
    }

    fn notify_effects(&self, effects: Vec<Effect>, index: u64) {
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
        self.update_settings(&state.settings);
        let epoch = state.settings.revision.epoch;
        // Release the state first. A `wait_for` on `applied` holds that channel's lock while its
        // condition reads the state, so sending under this guard would invert the lock order, and
        // deadlock as soon as a writer queued between the two readers.
        drop(state);
        self.applied.send_replace(Some(Revision { epoch, index }));
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::SettingsChange;
    use anthill_protocol::job::{JobSpec, Program};
    use anthill_protocol::node::Inventory;
    use anthill_protocol::rpc::request::JobAction;
    use anthill_protocol::{RandomId, User};
    use anthill_scheduler::{EventStamp, Submission};
    use jiff::Timestamp;

    use super::*;
    use crate::state::settings_change::SettingsCommand;

    /// Submits, cancels and archives an array, and returns how many records are then unpublished.
    fn backlog_after_archiving(tasks: u32) -> usize {
        let committed = CommittedState::new(Settings::default(), None);
        let node: Name = "a".parse().unwrap();
        let inventory = Inventory { offered_cpus: 1, ..Inventory::default() }.into();
        let stamp = EventStamp { revision: Revision::default(), at: Timestamp::UNIX_EPOCH };
        let joined = Event::Joined { node, inventory, is_workstation: false };
        committed.state.write().scheduler.apply(stamp, joined).0.unwrap();
        let apply = |event| {
            let proposal = Proposal { at: stamp.at, command: Command::Queue(event), action: None };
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
            action: JobAction::Cancel,
            by: user,
        });
        let address = || std::ptr::from_ref(&committed.scheduler().jobs()[&id.task(1)]);
        let before = address();
        let by = User { name: "u1".into(), uid: 1 };
        apply(Event::Act { request: RandomId(2), jobs: vec![id], action: JobAction::Cancel, by });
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
        let committed = CommittedState::new(Settings::default(), None);
        let add_admin = |index: u64, name: &str| {
            let at = Timestamp::UNIX_EPOCH;
            let command =
                Command::Settings(SettingsCommand::Change(SettingsChange::AddAdmin(name.into())));
            let action = crate::state::test_admin_action(index, name);
            committed.apply(index, Proposal { at, command, action: Some(action) }).unwrap();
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
