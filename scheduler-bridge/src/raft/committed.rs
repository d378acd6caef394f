//! This collector's copy of the committed state, and word of its effects for those who carry
//! them out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::job::JobRecord;
use anthill_protocol::settings::{AdminAction, Settings};
use anthill_protocol::{JobId, Name, Revision};
use anthill_scheduler::{Effect, Scheduler};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::lock::{Guard, Lock};
use crate::state::{Declared, Proposal, Reply, State};

pub(crate) struct Committed {
    state: Lock<State>,
    pub(super) declared: Option<Declared>,
    /// The newest that we know. They may have come from a file or a peer, ahead of `state`.
    settings: watch::Sender<Arc<Settings>>,
    applied: watch::Sender<Option<Revision>>,
    /// What history has yet to get. A job's record outlasts its place in `state` here.
    unpublished: Mutex<(BTreeMap<JobId, JobRecord>, Vec<AdminAction>)>,
    nodes: Mutex<BTreeMap<Name, watch::Sender<()>>>,
}

impl Committed {
    pub(crate) fn new(mut settings: Settings, declared: Option<Declared>) -> Arc<Self> {
        declared.iter().for_each(|declared| declared.lay_over(&mut settings));
        let (state, applied, unpublished, nodes) = Default::default();
        let settings = watch::Sender::new(settings.into());
        Arc::new(Self { state, declared, settings, applied, unpublished, nodes })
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
        current.or_else(|| self.unpublished.lock().0.get(&id).cloned())
    }

    pub(crate) fn unpublished(&self) -> (Vec<JobRecord>, Vec<AdminAction>) {
        let (jobs, actions) = &*self.unpublished.lock();
        (jobs.values().cloned().collect(), actions.clone())
    }

    /// History now has these records and actions. Publications can overlap, so each removes only
    /// what it wrote itself.
    pub(crate) fn mark_published(&self, records: &[JobRecord], published: &[AdminAction]) {
        let (jobs, actions) = &mut *self.unpublished.lock();
        for record in records {
            if jobs.get(&record.id).is_some_and(|latest| latest.revision == record.revision) {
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
        let (reply, effects) = self.state.write().apply(index, proposal);
        let is_first = reply.as_ref().is_ok_and(|decided| decided.revision.index == index);
        self.unpublished.lock().1.extend(action.filter(|_| is_first));
        self.announce(effects, index);
        reply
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
                    let record =
                        state.scheduler.jobs().get(&id).map(|job| (id, job.record.clone()));
                    self.unpublished.lock().0.extend(record);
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
    use anthill_protocol::RandomId;
    use anthill_protocol::settings::Change;
    use jiff::Timestamp;

    use super::*;
    use crate::amendment::Amendment;
    use crate::state::Decision;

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
        let (_, first) = committed.unpublished();
        let (_, second) = committed.unpublished();
        committed.mark_published(&[], &first);
        add_admin(2, "bob");
        committed.mark_published(&[], &second);
        let waiting: Vec<String> =
            committed.unpublished().1.into_iter().map(|entry| entry.action).collect();
        assert_eq!(waiting, ["bob"]);
    }
}
