//! Resolves user names to uids, for jobs and callers that have none.

use std::time::Duration;

use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, User};
use anthill_transport::blocking::run_blocking;

use super::Records;
use crate::error::Result;
use crate::storage::store::Store;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Looks a user up in this machine's user directory. Returns `None` if there is no such user.
pub async fn look_up_uid(name: &str) -> Result<Option<u32>, ApiError> {
    let name = name.to_owned();
    let lookup = run_blocking(move || nix::unistd::User::from_name(&name));
    match tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await {
        Ok(Ok(entry)) => Ok(entry.map(|user| user.uid.as_raw())),
        Ok(Err(_)) | Err(_) => {
            Err(ApiError::NotNow("the collector's user lookup (NSS) does not answer".into()))
        }
    }
}

impl Store {
    fn first_uid(&self, name: &str) -> Result<Option<u32>> {
        let index = self.journal.job_index.read()?;
        Ok(index.names.find(name).and_then(|user| index.first_uid(user)))
    }

    /// The job's record, with an unknown uid replaced by the one that searches assume for its
    /// owner.
    pub(crate) fn job_with_owner(&self, id: JobId) -> Result<Option<JobRecord>> {
        let Some(mut job) = self.job(id)? else { return Ok(None) };
        if job.user.uid == User::UNKNOWN_UID {
            job.user.uid = self.first_uid(&job.user.name)?.unwrap_or(User::UNKNOWN_UID);
        }
        Ok(Some(job))
    }
}

impl Records {
    /// The user who has this name now: the one that this machine knows, or else the last one who
    /// ran a job under it.
    pub async fn current_user(&self, name: &str) -> Result<Option<User>, ApiError> {
        let wanted = name.to_owned();
        let last_uid = move |store: &Store| -> Result<_> {
            let index = store.journal.job_index.read()?;
            Ok(index.names.find(&wanted).and_then(|user| index.last_uid(user)))
        };
        let uid = look_up_uid(name).await?.or(self.store.blocking(last_uid).await?);
        Ok(uid.map(|uid| User { name: name.into(), uid }))
    }

    /// The uid to record on a job that is imported under this user name. An archive describes the
    /// past, so the first uid that ran a job under the name takes precedence over the name's
    /// current holder.
    pub async fn uid_for_import(&self, name: &str) -> Result<u32, ApiError> {
        let wanted = name.to_owned();
        if let Some(uid) = self.store.blocking(move |store| store.first_uid(&wanted)).await? {
            return Ok(uid);
        }
        Ok(look_up_uid(name).await?.unwrap_or(User::NO_ACCOUNT_UID))
    }
}
