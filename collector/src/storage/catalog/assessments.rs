//! The catalog's assessments, with its lists of the jobs that await one and of the assessments that
//! await the reactions.

use anthill_protocol::JobId;
use jiff::Timestamp;

use super::{ASSESSMENT, AWAITS_ASSESSMENT, AWAITS_REACTIONS, Catalog, key, last_number};
use crate::error::Result;
use crate::storage::assessment::Assessment;
use crate::storage::entry::JournalEntry;

/// How long an assessment waits for the reactions. Every collector keeps it waiting this long, in
/// case the collector that runs the reactions fails.
const REACTION_WINDOW_SECONDS: i64 = 15 * 60;

fn oldest_announcement(now: Timestamp) -> Vec<u8> {
    key(AWAITS_REACTIONS, (now.as_second() - REACTION_WINDOW_SECONDS).max(0) as u64)
}

fn announcement_key(assessment: &Assessment) -> Option<Vec<u8>> {
    let second = assessment.announced_at?.as_second().max(0) as u64;
    Some(key(&key(AWAITS_REACTIONS, second), assessment.job.key()))
}

pub(super) fn index(assessment: &Assessment, batch: &mut sled::Batch) {
    batch.remove(key(AWAITS_ASSESSMENT, assessment.job.key()));
    if let Some(key) = announcement_key(assessment)
        && key >= oldest_announcement(Timestamp::now())
    {
        batch.insert(key, &[]);
    }
}

impl Catalog {
    pub(crate) fn assessment(&self, job: JobId) -> Result<Option<Assessment>> {
        Ok(match self.get(&key(ASSESSMENT, job.key()))? {
            Some(JournalEntry::Assessment(assessment)) => Some(*assessment),
            _ => None,
        })
    }

    pub(crate) fn all_assessments(&self) -> impl Iterator<Item = Result<Assessment>> + use<> {
        self.scan_entries(ASSESSMENT).filter_map(|entry| match entry {
            Ok(JournalEntry::Assessment(assessment)) => Some(Ok(*assessment)),
            other => other.err().map(Err),
        })
    }

    /// The jobs that have a summary or imported metrics, and may lack an assessment. The highest id
    /// comes first.
    pub(crate) fn awaiting_assessment(&self) -> impl Iterator<Item = Result<JobId>> + use<> {
        let keys = self.db.scan_prefix(AWAITS_ASSESSMENT).keys().rev();
        keys.map(|key| Ok(JobId::from_key(last_number(&key?))))
    }

    pub(crate) fn stop_awaiting_assessment(&self, job: JobId) -> Result<()> {
        Ok(self.db.remove(key(AWAITS_ASSESSMENT, job.key())).map(drop)?)
    }

    /// The recent assessments that this collector's reactions have not seen, oldest first.
    pub(crate) fn awaiting_reactions(
        &self,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<Assessment>> {
        let keys = self.db.range(oldest_announcement(now)..key(AWAITS_REACTIONS, u64::MAX)).keys();
        let mut assessments = Vec::new();
        for key in keys.take(limit) {
            let key = key?;
            let assessment = self.assessment(JobId::from_key(last_number(&key)))?;
            match assessment.filter(|it| announcement_key(it).is_some_and(|own| own == *key)) {
                Some(assessment) => assessments.push(assessment),
                // The assessment of a later run has replaced this one.
                None => drop(self.db.remove(key)?),
            }
        }
        Ok(assessments)
    }

    pub(crate) fn stop_awaiting_reactions(&self, assessment: &Assessment) -> Result<()> {
        announcement_key(assessment).map(|key| self.db.remove(key)).transpose()?;
        Ok(())
    }

    pub(crate) fn expire_announcements(&self, now: Timestamp) -> Result<()> {
        for key in self.db.range(AWAITS_REACTIONS.to_vec()..oldest_announcement(now)).keys() {
            self.db.remove(key?)?;
        }
        Ok(())
    }
}
