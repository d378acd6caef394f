//! Finds the uid behind a user's name, for the jobs and callers that come without one.

use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::JobRecord;
use anthill_protocol::request::Refusal;
use anthill_protocol::{JobId, User};

use crate::{History, Result, Store};

const LOOKUP_DEADLINE: Duration = Duration::from_secs(10);

/// Asks this machine's user directory. Returns `None` if the directory has no such user.
pub async fn look_up_uid(name: &str) -> Result<Option<u32>, Refusal> {
    let name = name.to_owned();
    let lookup = off_thread(move || nix::unistd::User::from_name(&name));
    match tokio::time::timeout(LOOKUP_DEADLINE, lookup).await {
        Ok(Ok(entry)) => Ok(entry.map(|user| user.uid.as_raw())),
        Ok(Err(_)) | Err(_) => {
            Err(Refusal::NotNow("the collector's user directory does not answer".into()))
        }
    }
}

impl Store {
    fn first_uid(&self, name: &str) -> Result<Option<u32>> {
        let lines = self.journal.roll.read()?;
        Ok(lines.words.find(name).and_then(|user| lines.first_uid(user)))
    }

    /// The job's record, with the uid that searches take for its owner's.
    pub(crate) fn job_with_owner(&self, id: JobId) -> Result<Option<JobRecord>> {
        let Some(mut job) = self.job(id)? else { return Ok(None) };
        if job.user.uid == User::UNKNOWN_UID {
            job.user.uid = self.first_uid(&job.user.name)?.unwrap_or(User::UNKNOWN_UID);
        }
        Ok(Some(job))
    }
}

impl History {
    /// The uid to record on a job that is imported under this name. An archive is about the past,
    /// so the first uid that ran a job under the name counts before the name's present holder.
    pub async fn uid_for_import(&self, name: &str) -> Result<u32, Refusal> {
        let wanted = name.to_owned();
        if let Some(uid) = self.with_store(move |store| store.first_uid(&wanted)).await? {
            return Ok(uid);
        }
        Ok(look_up_uid(name).await?.unwrap_or(User::NO_ACCOUNT_UID))
    }
}
