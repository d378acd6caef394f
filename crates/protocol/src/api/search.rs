//! The filter that selects which jobs to list.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ids::{JobId, Name, User};
use crate::job::{JobRecord, JobState};

pub const MAX_JOBS_PER_PAGE: usize = 1000;
/// In a filter, stands for a finding of any kind.
pub const ANY_FINDING: &str = "any";

/// A user who may see the details of only their own jobs, and of the jobs of the accounts that they
/// manage.
#[derive(Debug, Clone)]
pub struct Viewer {
    pub user: User,
    pub managed_accounts: BTreeSet<String>,
}

impl Viewer {
    pub fn sees(&self, owner: &str, owner_uid: u32, account: &str) -> bool {
        self.user.name == owner && User::uid_matches(self.user.uid, owner_uid)
            || self.managed_accounts.contains(account)
    }

    pub fn sees_record(&self, job: &JobRecord) -> bool {
        self.sees(&job.user.name, job.user.uid, &job.resources.account)
    }
}

/// Selects jobs, newest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFilter {
    /// Include finished jobs.
    pub all: bool,
    pub user: Option<String>,
    /// With `user`, leaves out the jobs of other users who have had that name.
    pub uid: Option<u32>,
    pub account: Option<String>,
    pub partition: Option<String>,
    /// A case-insensitive substring of the name.
    pub name: Option<String>,
    pub state: Option<JobState>,
    pub node: Option<Name>,
    /// Only finished jobs that have this kind of finding, or [`ANY_FINDING`]. Findings are not in a
    /// job's record, so only the job index can apply this.
    pub finding: Option<String>,
    /// Only jobs that had not ended by this time.
    pub from: Option<Timestamp>,
    /// Only jobs that were submitted before this time.
    pub to: Option<Timestamp>,
    /// Only the tasks of this array.
    pub array: Option<JobId>,
    /// Only jobs with an id below this one, for paging.
    pub before: Option<JobId>,
    pub limit: Option<usize>,
    /// Whether to ask the nodes what running jobs have used so far.
    pub is_live: bool,
    /// Whether to add the finished jobs' findings, as a filter by finding also does. Findings
    /// arrive a few seconds after a job's end. They are optional so that a plain list does not
    /// change when they arrive.
    pub includes_findings: bool,
    /// Whether to list an array once, in place of all its matching tasks.
    pub folds_arrays: bool,
    /// Whether to include other users' unfinished jobs, without their private details. A filter by
    /// name never matches those, since it would reveal their names.
    pub includes_others: bool,
    /// Only the jobs whose details this user may see. The collector that answers fills this in.
    #[serde(skip)]
    pub viewer: Option<Viewer>,
}

/// The fields of a job that a [`JobFilter`] examines.
pub struct FilterFields<'a, Nodes> {
    pub user: &'a str,
    pub uid: u32,
    pub account: &'a str,
    pub partition: &'a str,
    pub name: &'a str,
    pub state: JobState,
    pub nodes: Nodes,
    pub submitted_ms: i64,
    pub ended_ms: Option<i64>,
}

impl JobFilter {
    pub fn wants_finished(&self) -> bool {
        self.state.map_or(self.all || self.finding.is_some(), JobState::is_finished)
    }

    pub fn matches<'a>(&self, mut job: FilterFields<'a, impl Iterator<Item = &'a str>>) -> bool {
        let is =
            |wanted: &Option<String>, found| wanted.as_ref().is_none_or(|wanted| wanted == found);
        let is_in_name = |part: &String| match part.is_ascii() {
            true => job
                .name
                .as_bytes()
                .windows(part.len().max(1))
                .any(|some| some.eq_ignore_ascii_case(part.as_bytes())),
            false => job.name.to_lowercase().contains(&part.to_lowercase()),
        };
        // A record never has the state `Unreachable`, so a filter for that state must match records
        // that are `Running`.
        let stored = |state| if state == JobState::Unreachable { JobState::Running } else { state };
        let is_listed = self.wants_finished() || !job.state.is_finished();
        self.state.map_or(is_listed, |state| stored(state) == job.state)
            && self.to.is_none_or(|to| job.submitted_ms < to.as_millisecond())
            && self.from.zip(job.ended_ms).is_none_or(|(from, end)| end >= from.as_millisecond())
            && is(&self.user, job.user)
            && self.uid.is_none_or(|uid| User::uid_matches(uid, job.uid))
            && self.viewer.as_ref().is_none_or(|it| it.sees(job.user, job.uid, job.account))
            && is(&self.account, job.account)
            && self
                .partition
                .as_ref()
                .is_none_or(|wanted| job.partition.split(',').any(|one| one == wanted))
            && self.name.as_ref().is_none_or(is_in_name)
            && self.node.as_ref().is_none_or(|wanted| job.nodes.any(|node| node == wanted.as_str()))
    }

    /// Whether the filter matches a record. An array's own record never matches.
    pub fn matches_record(&self, job: &JobRecord) -> bool {
        job.array.is_none()
            && self.finding.is_none()
            && self.matches(FilterFields {
                user: &job.user.name,
                uid: job.user.uid,
                account: &job.resources.account,
                partition: &job.resources.partition,
                name: &job.name,
                state: job.state,
                nodes: job.shares.iter().map(|share| share.node.as_str()),
                submitted_ms: job.submitted_at.as_millisecond(),
                ended_ms: job.ended_at.map(Timestamp::as_millisecond),
            })
    }

    pub fn ids(&self) -> std::ops::Range<JobId> {
        let ids = match self.array.map(JobId::submission) {
            Some(array) => array..JobId::from_key(array.task(JobId::MAX_INDEX).key() + 1),
            None => JobId::new(0)..JobId::reservation(0),
        };
        ids.start..self.before.unwrap_or(ids.end).clamp(ids.start, ids.end)
    }

    /// Takes the first page from jobs that are ordered newest first. A collapsed array is
    /// represented by one task.
    pub fn page<T>(
        &self,
        jobs: impl Iterator<Item = T>,
        id: impl Fn(&T) -> JobId,
    ) -> impl Iterator<Item = T> {
        let mut last = None;
        let folds = self.folds_arrays;
        jobs.filter(move |job| !folds || last.replace(id(job).number()) != Some(id(job).number()))
            .take(self.page_size())
    }

    pub fn page_size(&self) -> usize {
        self.limit.unwrap_or(MAX_JOBS_PER_PAGE).min(MAX_JOBS_PER_PAGE)
    }
}
