//! The catalog's alerts: by when they fired, those that are open, and by job.

use anthill_protocol::alert::{Alert, JOB_ENDED};
use anthill_protocol::job::JobRecord;
use anthill_protocol::{JobId, RandomId, codec};
use jiff::Timestamp;

use super::{ALERT, AWAITS_MAIL, Catalog, JOBS_ALERT, OPEN_ALERT, key, last_number};
use crate::Result;
use crate::journal::Entry;

pub(super) fn alert_key(since: Timestamp, spell: RandomId) -> Vec<u8> {
    key(&key(ALERT, since.as_microsecond().max(0) as u64), spell.0)
}

pub(super) fn index(alert: &Alert, batch: &mut sled::Batch) {
    let own = alert_key(alert.since, alert.spell);
    match alert.is_open() {
        true => batch.insert([OPEN_ALERT, &own].concat(), &[]),
        false => batch.remove([OPEN_ALERT, &own].concat()),
    }
    for job in &alert.jobs {
        batch.insert([key(JOBS_ALERT, job.submission().key()), own.clone()].concat(), &[]);
        // Its key sorts after its job's.
        if alert.plugin == JOB_ENDED {
            batch.remove(key(AWAITS_MAIL, job.key()));
        }
    }
}

fn only_alerts(value: sled::Result<Option<sled::IVec>>) -> Option<Result<Alert>> {
    match value.transpose()?.map(|value| codec::decode(&value)) {
        Ok(Ok(Entry::Alert(alert))) => Some(Ok(*alert)),
        Ok(other) => other.err().map(|error| Err(error.into())),
        Err(error) => Some(Err(error.into())),
    }
}

/// Each list is newest first.
impl Catalog {
    /// The alert for a job's e-mail is the same whoever makes it: its spell is the job's id, and it
    /// fires at the job's end. An array has one for all its tasks.
    pub(super) fn index_mail(&self, job: &JobRecord, batch: &mut sled::Batch) -> Result<()> {
        let is_wanted =
            job.resources.mail.is_some() && job.state.is_finished() && job.id.index().is_none();
        if let Some(end) = job.ended_at.filter(|_| is_wanted)
            && !self.db.contains_key(alert_key(end, RandomId(job.id.key())))?
        {
            batch.insert(key(AWAITS_MAIL, job.id.key()), &[]);
        }
        Ok(())
    }

    pub(crate) fn awaiting_mail(&self) -> Result<Vec<JobId>> {
        self.db
            .scan_prefix(AWAITS_MAIL)
            .keys()
            .map(|key| Ok(JobId::from_key(last_number(&key?))))
            .collect()
    }

    fn alerts_under(&self, prefix: Vec<u8>) -> impl Iterator<Item = Result<Alert>> {
        let keys = self.db.scan_prefix(&prefix).keys().rev();
        keys.filter_map(move |key| {
            only_alerts(key.and_then(|key| self.db.get(&key[prefix.len()..])))
        })
    }

    pub(crate) fn open_alerts(&self) -> impl Iterator<Item = Result<Alert>> {
        self.alerts_under(OPEN_ALERT.into())
    }

    pub(crate) fn alerts_of(&self, submission: JobId) -> impl Iterator<Item = Result<Alert>> {
        self.alerts_under(key(JOBS_ALERT, submission.key()))
    }

    pub(crate) fn alerts_before(
        &self,
        end: Option<Timestamp>,
    ) -> impl Iterator<Item = Result<Alert>> {
        let keys = ALERT.to_vec()..alert_key(end.unwrap_or(Timestamp::MAX), RandomId(0));
        self.db.range(keys).values().rev().filter_map(|value| only_alerts(value.map(Some)))
    }
}
