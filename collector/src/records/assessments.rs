//! Stores jobs' assessments, and finds the jobs that await one.

use anthill_protocol::JobId;
use anthill_protocol::api::profile::FindingLabel;
use anthill_protocol::job::JobRecord;
use jiff::{SignedDuration, Timestamp};

use super::Records;
use crate::error::Result;
use crate::storage::assessment::Assessment;
use crate::storage::entry::JournalEntry;
use crate::storage::store::Store;

/// The most waiting jobs that are looked at in one search. A collector looks among them for the
/// jobs that it is responsible for, however long the backlog is.
const MAX_EXAMINED_JOBS: usize = 2000;
const MAX_AWAITED_JOBS: usize = 100;
/// How long after a job's end any collector may assess it.
const TAKEOVER_DELAY: SignedDuration = SignedDuration::from_mins(10);

/// Chooses the jobs that this collector is responsible for or, if there are none, other collectors'
/// overdue jobs. Taking those over matters after an upgrade: a collector does not know that a job
/// awaits an assessment if it indexed the job's summary under release 0.1.
pub(crate) fn share_of(
    waiting: Vec<JobRecord>,
    is_own: impl Fn(&JobRecord) -> bool,
    now: Timestamp,
) -> Vec<JobRecord> {
    let (own, mut others): (Vec<_>, Vec<_>) = waiting.into_iter().partition(is_own);
    if !own.is_empty() {
        return own;
    }
    others.retain(|job| job.ended_at.is_some_and(|end| now.duration_since(end) >= TAKEOVER_DELAY));
    // In a random order, two collectors seldom assess the same job.
    fastrand::shuffle(&mut others);
    others
}

impl Store {
    /// The records of the jobs that lack a current assessment. Others are taken off the list.
    fn unassessed_jobs(&self) -> Result<Vec<JobRecord>> {
        let mut jobs = Vec::new();
        for id in self.catalog.awaiting_assessment().take(MAX_EXAMINED_JOBS) {
            let id = id?;
            // The job's final record may still be on its way from a peer.
            let Some(job) = self.job(id)?.filter(|job| job.state.is_finished()) else { continue };
            let is_assessed = self.catalog.assessment(id)?.is_some_and(|it| it.is_current(&job));
            if is_assessed || job.started_at.is_none() || job.shares.is_empty() {
                self.catalog.stop_awaiting_assessment(id)?;
            } else {
                jobs.push(job);
            }
        }
        Ok(jobs)
    }
}

impl Records {
    /// The finished jobs that this collector should assess now.
    pub async fn jobs_to_assess(&self) -> Result<Vec<JobRecord>> {
        self.store.blocking(|store| store.catalog.expire_announcements(Timestamp::now())).await?;
        // A collector of the first release could not read an assessment in its peer's journal.
        if !self.replicas.are_all_upgraded() {
            return Ok(Vec::new());
        }
        let waiting = self.store.blocking(Store::unassessed_jobs).await?;
        let is_own = |job: &JobRecord| self.replicas.is_responsible_for(&job.shares[0].node);
        Ok(share_of(waiting, is_own, Timestamp::now()))
    }

    /// Repair copies the assessments to the other collectors.
    pub async fn store_assessments(&self, assessments: Vec<Assessment>) -> Result<()> {
        let entries =
            assessments.into_iter().map(|it| JournalEntry::Assessment(it.into())).collect();
        self.store.blocking(|store| store.journal.merge(entries)).await
    }

    /// The finished jobs that await their summary or their assessment, or `None` if there are too
    /// many to wait for.
    pub async fn jobs_being_assessed(&self) -> Result<Option<Vec<JobRecord>>> {
        self.store
            .blocking(move |store| {
                // A job moves from the first list to the second, so this order misses none.
                let mut ids = store.catalog.awaiting_summary()?;
                for id in store.catalog.awaiting_assessment().take(MAX_AWAITED_JOBS + 1) {
                    ids.push(id?);
                }
                if ids.len() > MAX_AWAITED_JOBS {
                    return Ok(None);
                }
                let jobs = ids.into_iter().filter_map(|id| store.job(id).transpose());
                jobs.collect::<Result<_>>().map(Some)
            })
            .await
    }

    pub async fn assessment(&self, job: JobId) -> Result<Option<Assessment>> {
        self.store.blocking(move |store| store.catalog.assessment(job)).await
    }

    /// Each job's findings, or `None` if it has no assessment.
    pub async fn finding_labels(&self, jobs: Vec<JobId>) -> Result<Vec<Option<Vec<FindingLabel>>>> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        self.store
            .blocking(move |store| {
                let index = store.journal.job_index.read()?;
                let labels = |job: &JobId| {
                    let findings = index.jobs.get(job)?.assessment.as_ref()?.findings.iter();
                    let labels = findings.map(|&(kind, severity)| FindingLabel {
                        kind: index.names.text(kind).into(),
                        severity,
                    });
                    Some(labels.collect())
                };
                Ok(jobs.iter().map(labels).collect())
            })
            .await
    }

    /// Up to `limit` recent assessments that this collector's reactions have not seen.
    pub async fn awaiting_reactions(&self, limit: usize) -> Result<Vec<Assessment>> {
        self.store
            .blocking(move |store| store.catalog.awaiting_reactions(Timestamp::now(), limit))
            .await
    }

    pub async fn stop_awaiting_reactions(&self, seen: Vec<Assessment>) -> Result<()> {
        self.store
            .blocking(move |store| {
                seen.iter().try_for_each(|it| store.catalog.stop_awaiting_reactions(it))
            })
            .await
    }
}
