//! The jobs in the queue, by id.
//!
//! Jobs are shared and copied on write. A snapshot, a forecast and the list of records waiting to
//! be written to history all hold the same jobs. Without sharing, an array of 100,000 tasks would
//! be in memory once for each of them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, RangeBounds};
use std::sync::Arc;

use anthill_protocol::JobId;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Job;
use super::queue_index::QueueIndex;

#[derive(Clone, Default)]
pub struct JobTable {
    by_id: BTreeMap<JobId, Arc<Job>>,
    queue: QueueIndex,
    /// The jobs that the current event has changed. They are missing from `queue` until its end.
    changed: Vec<JobId>,
}

impl JobTable {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn contains_key(&self, id: &JobId) -> bool {
        self.by_id.contains_key(id)
    }

    pub fn get(&self, id: &JobId) -> Option<&Job> {
        self.by_id.get(id).map(Arc::as_ref)
    }

    /// Returns a shared reference to the job as it is now. Later changes to the queue do not affect
    /// it.
    pub fn shared(&self, id: &JobId) -> Option<Arc<Job>> {
        self.by_id.get(id).cloned()
    }

    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &JobId> + Clone {
        self.by_id.keys()
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &Job> + Clone {
        self.by_id.values().map(Arc::as_ref)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> + Clone {
        self.range(..)
    }

    pub fn range<Ids: RangeBounds<JobId>>(
        &self,
        ids: Ids,
    ) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> + Clone {
        self.by_id.range(ids).map(|(id, job)| (id, job.as_ref()))
    }

    /// Returns the jobs that are waiting to start or to resume. This may be called only between
    /// events.
    pub(crate) fn queue(&self) -> &QueueIndex {
        debug_assert!(self.changed.is_empty());
        &self.queue
    }

    fn note_change(&mut self, id: JobId) {
        if self.changed.last() != Some(&id) {
            self.queue.remove(&id);
            self.changed.push(id);
        }
    }

    /// Brings the list of waiting jobs up to date. Every public method of the scheduler that
    /// changes jobs must call this before it returns, or no pass would see those jobs.
    pub(crate) fn index_changed_jobs(&mut self) {
        for id in std::mem::take(&mut self.changed) {
            if let Some(job) = self.by_id.get(&id) {
                self.queue.add(id, job);
            }
        }
    }

    pub(crate) fn get_mut(&mut self, id: &JobId) -> Option<&mut Job> {
        self.note_change(*id);
        self.by_id.get_mut(id).map(Arc::make_mut)
    }

    pub(crate) fn insert(&mut self, id: JobId, job: Job) {
        self.note_change(id);
        self.by_id.insert(id, job.into());
    }

    pub(crate) fn remove(&mut self, id: &JobId) -> Option<Job> {
        self.queue.remove(id);
        self.by_id.remove(id).map(Arc::unwrap_or_clone)
    }

    /// Returns a table that shares the selected jobs with this one.
    pub(crate) fn subset(&self, is_selected: impl Fn(&Job) -> bool) -> Self {
        let selected = self.by_id.iter().filter(|(_, job)| is_selected(job));
        let by_id: BTreeMap<_, _> = selected.map(|(&id, job)| (id, job.clone())).collect();
        let mut queue = QueueIndex::default();
        for (&id, job) in &by_id {
            queue.add(id, job);
        }
        Self { by_id, queue, changed: Vec::new() }
    }
}

impl PartialEq for JobTable {
    fn eq(&self, other: &Self) -> bool {
        self.by_id == other.by_id
    }
}

impl fmt::Debug for JobTable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.by_id.fmt(formatter)
    }
}

impl Serialize for JobTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.by_id.serialize(serializer)
    }
}

impl Index<&JobId> for JobTable {
    type Output = Job;

    fn index(&self, id: &JobId) -> &Job {
        &self.by_id[id]
    }
}

impl<'de> Deserialize<'de> for JobTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SharingVisitor)
    }
}

/// Deserializes a job table and restores sharing between array tasks, since a snapshot repeats the
/// array's request for each task.
struct SharingVisitor;

impl<'de> Visitor<'de> for SharingVisitor {
    type Value = JobTable;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of jobs by id")
    }

    fn visit_map<Entries: MapAccess<'de>>(
        self,
        mut entries: Entries,
    ) -> Result<JobTable, Entries::Error> {
        let mut table = JobTable::default();
        while let Some((id, mut job)) = entries.next_entry::<JobId, Job>()? {
            if let Some((_, previous)) = table.by_id.last_key_value() {
                share_if_equal(&mut job.record.resources, &previous.record.resources);
                share_if_equal(&mut job.record.command, &previous.record.command);
                share_if_equal(&mut job.record.dir, &previous.record.dir);
            }
            table.insert(id, job);
        }
        table.index_changed_jobs();
        Ok(table)
    }
}

fn share_if_equal<T: PartialEq + ?Sized>(value: &mut Arc<T>, other: &Arc<T>) {
    if value == other {
        *value = other.clone();
    }
}
