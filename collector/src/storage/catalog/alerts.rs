//! The catalog's indexes of alerts: by firing time, by job, and of those that are open.

use anthill_protocol::alert::{Alert, JOB_ENDED};
use anthill_protocol::api::listing::AlertCursor;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::JobRecord;
use anthill_protocol::{JobId, RandomId};
use jiff::Timestamp;

use super::{ALERT, AWAITS_MAIL, Catalog, JOB_ALERT, OPEN_ALERT, key, last_number};
use crate::error::Result;
use crate::storage::entry::JournalEntry;

pub(super) fn alert_key(since: Timestamp, occurrence: RandomId) -> Vec<u8> {
    key(&key(ALERT, since.as_microsecond().max(0) as u64), occurrence.0)
}

/// The exclusive end of a range of alert keys.
fn end_key(before: Option<AlertCursor>) -> Vec<u8> {
    let end = before.unwrap_or(AlertCursor { since: Timestamp::MAX, occurrence: RandomId(0) });
    alert_key(end.since, end.occurrence)
}

fn mail_key(job: JobId, occurrence: RandomId) -> Vec<u8> {
    key(&key(AWAITS_MAIL, job.key()), occurrence.0)
}

pub(super) fn index(alert: &Alert, batch: &mut sled::Batch) {
    let own = alert_key(alert.since, alert.occurrence);
    if alert.is_open() {
        batch.insert([OPEN_ALERT, &own].concat(), &[]);
    } else {
        batch.remove([OPEN_ALERT, &own].concat());
    }
    for job in &alert.jobs {
        batch.insert([key(JOB_ALERT, job.submission().key()), own.clone()].concat(), &[]);
        // The e-mail no longer needs an alert. A batch is applied in key order, with jobs before
        // alerts, so this removal comes after the job's entry has added the key.
        if alert.plugin == JOB_ENDED {
            batch.remove(mail_key(*job, alert.occurrence));
        }
    }
}

fn only_alerts(value: sled::Result<Option<sled::IVec>>) -> Option<Result<Alert>> {
    match value.transpose()?.map(|value| codec::decode(&value)) {
        Ok(Ok(JournalEntry::Alert(alert))) => Some(Ok(*alert)),
        Ok(other) => other.err().map(|error| Err(error.into())),
        Err(error) => Some(Err(error.into())),
    }
}

/// Every list of alerts is newest first.
impl Catalog {
    pub(super) fn index_mail(&self, job: &JobRecord, batch: &mut sled::Batch) -> Result<()> {
        for (since, occurrence) in
            job.due_emails().into_iter().map(|email| job.email_alert_key(email))
        {
            if !self.db.contains_key(alert_key(since, occurrence))? {
                batch.insert(mail_key(job.id, occurrence), &[]);
            }
        }
        Ok(())
    }

    pub(crate) fn has_alert(&self, alert: &Alert) -> Result<bool> {
        Ok(self.db.contains_key(alert_key(alert.since, alert.occurrence))?)
    }

    /// The e-mails that are due, each as its job and the occurrence id of its alert.
    pub(crate) fn awaiting_mail(&self) -> Result<Vec<(JobId, RandomId)>> {
        let emails = self.db.scan_prefix(AWAITS_MAIL).keys().map(|key| {
            let key = key?;
            let job = last_number(&key[..key.len() - size_of::<u64>()]);
            Ok((JobId::from_key(job), RandomId(last_number(&key))))
        });
        emails.collect()
    }

    fn alerts_under(
        &self,
        prefix: Vec<u8>,
        before: Option<AlertCursor>,
    ) -> impl Iterator<Item = Result<Alert>> {
        let keys = self.db.range(prefix.clone()..[&prefix[..], &end_key(before)].concat()).keys();
        keys.rev().filter_map(move |key| {
            only_alerts(key.and_then(|key| self.db.get(&key[prefix.len()..])))
        })
    }

    pub(crate) fn open_alerts(
        &self,
        before: Option<AlertCursor>,
    ) -> impl Iterator<Item = Result<Alert>> {
        self.alerts_under(OPEN_ALERT.into(), before)
    }

    pub(crate) fn alerts_of(
        &self,
        submission: JobId,
        before: Option<AlertCursor>,
    ) -> impl Iterator<Item = Result<Alert>> {
        self.alerts_under(key(JOB_ALERT, submission.key()), before)
    }

    pub(crate) fn alerts_before(
        &self,
        before: Option<AlertCursor>,
    ) -> impl Iterator<Item = Result<Alert>> {
        let keys = ALERT.to_vec()..end_key(before);
        self.db.range(keys).values().rev().filter_map(|value| only_alerts(value.map(Some)))
    }
}
