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
use serde::{Deserialize, Deserializer, Serialize};

use super::Job;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct JobTable(BTreeMap<JobId, Arc<Job>>);

impl JobTable {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains_key(&self, id: &JobId) -> bool {
        self.0.contains_key(id)
    }

    pub fn get(&self, id: &JobId) -> Option<&Job> {
        self.0.get(id).map(Arc::as_ref)
    }

    /// Returns a shared reference to the job as it is now. Later changes to the queue do not affect
    /// it.
    pub fn shared(&self, id: &JobId) -> Option<Arc<Job>> {
        self.0.get(id).cloned()
    }

    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &JobId> + Clone {
        self.0.keys()
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &Job> + Clone {
        self.0.values().map(Arc::as_ref)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> + Clone {
        self.range(..)
    }

    pub fn range<Ids: RangeBounds<JobId>>(
        &self,
        ids: Ids,
    ) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> + Clone {
        self.0.range(ids).map(|(id, job)| (id, job.as_ref()))
    }

    pub(crate) fn get_mut(&mut self, id: &JobId) -> Option<&mut Job> {
        self.0.get_mut(id).map(Arc::make_mut)
    }

    pub(crate) fn insert(&mut self, id: JobId, job: Job) {
        self.0.insert(id, job.into());
    }

    pub(crate) fn remove(&mut self, id: &JobId) -> Option<Job> {
        self.0.remove(id).map(Arc::unwrap_or_clone)
    }

    /// Returns a table that shares the selected jobs with this one.
    pub(crate) fn subset(&self, is_selected: impl Fn(&Job) -> bool) -> Self {
        let selected = self.0.iter().filter(|(_, job)| is_selected(job));
        Self(selected.map(|(&id, job)| (id, job.clone())).collect())
    }
}

impl Index<&JobId> for JobTable {
    type Output = Job;

    fn index(&self, id: &JobId) -> &Job {
        &self.0[id]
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
            if let Some((_, previous)) = table.0.last_key_value() {
                share_if_equal(&mut job.record.resources, &previous.record.resources);
                share_if_equal(&mut job.record.command, &previous.record.command);
                share_if_equal(&mut job.record.dir, &previous.record.dir);
            }
            table.insert(id, job);
        }
        Ok(table)
    }
}

fn share_if_equal<T: PartialEq + ?Sized>(value: &mut Arc<T>, other: &Arc<T>) {
    if value == other {
        *value = other.clone();
    }
}
