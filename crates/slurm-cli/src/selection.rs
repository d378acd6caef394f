//! Selects the jobs that a command refers to.

use std::collections::BTreeSet;

use anthill_client::client::Client;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobState;
use anthill_protocol::job::resources::Array;
use anthill_protocol::rpc::request::{ApiError, Request};
use anthill_protocol::{JobId, Name};
use anthill_slurm::job_state;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use nix::unistd::{Uid, User};

use crate::args::getopt::ParsedOption;
use crate::cluster::{MIN_JOB_AGE_SECONDS, current_user_name};
use crate::job_row::qos_name;

/// Parses `12`, `12_3` or `12_[1-5]` into job ids.
pub(super) fn ids(word: &str) -> Result<Vec<JobId>> {
    match word.split_once("_[") {
        None => Ok(vec![word.parse()?]),
        Some((array, tasks)) => {
            let array: JobId = array.parse()?;
            let tasks: Array = tasks.trim_end_matches(']').parse().map_err(anyhow::Error::msg)?;
            Ok(tasks.indexes.into_iter().map(|index| array.task(index)).collect())
        }
    }
}

/// Splits a list at commas and whitespace, except within brackets.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let items = list.split(move |next: char| {
        is_inside = next == '[' || is_inside && next != ']';
        !is_inside && (next == ',' || next.is_whitespace())
    });
    items.filter(|item| !item.is_empty())
}

/// Returns the earliest end time of the finished jobs that are still listed.
pub(super) fn min_job_age_cutoff() -> Timestamp {
    Timestamp::now() - SignedDuration::from_secs(MIN_JOB_AGE_SECONDS)
}

/// The criteria that select jobs. A job must match every list that is not empty.
#[derive(Default)]
pub(super) struct JobSelection {
    pub(super) ids: Vec<JobId>,
    pub(super) users: Vec<String>,
    pub(super) states: Option<Vec<JobState>>,
    names: Vec<String>,
    partitions: Vec<String>,
    pub(super) accounts: Vec<String>,
    classes: Vec<String>,
    nodes: BTreeSet<Name>,
}

impl JobSelection {
    /// Adds an option to the criteria. Returns whether it is an option that selects jobs.
    pub(super) fn add_option(&mut self, option: &ParsedOption) -> Result<bool> {
        let lower = option.list().map(|name| name.to_ascii_lowercase());
        match option.name {
            "me" => self.users.push(current_user_name()),
            "user" | "users" | "uid" => self.users.extend(option.list().map(|name| {
                let known =
                    name.parse().ok().and_then(|uid| User::from_uid(Uid::from_raw(uid)).ok()?);
                known.map_or(name, |user| user.name)
            })),
            "name" | "jobname" => self.names.extend(option.list()),
            "partition" => self.partitions.extend(lower),
            "qos" => self.classes.extend(lower),
            "account" | "accounts" => self.accounts.extend(lower),
            "nodelist" => self.nodes = option.read(hosts::parse)?,
            "state" | "states" => self.states = Some(option.read(job_state::parse_filter)?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn add_ids(&mut self, list: &str) -> Result<()> {
        items(list).try_for_each(|item| ids(item).map(|ids| self.ids.extend(ids)))
    }

    /// Returns whether there are no criteria, apart from any ids.
    pub(super) fn is_unfiltered(&self) -> bool {
        [&self.users, &self.names, &self.partitions, &self.accounts, &self.classes]
            .iter()
            .all(|all| all.is_empty())
            && self.nodes.is_empty()
            && self.states.is_none()
    }

    fn matches(&self, job: &JobView) -> bool {
        let lists =
            [(&self.users, &job.user), (&self.names, &job.name), (&self.accounts, &job.account)];
        lists.iter().all(|(wanted, own)| wanted.is_empty() || wanted.contains(own))
            && (self.partitions.is_empty()
                || job.partition.split(',').any(|own| self.partitions.iter().any(|it| it == own)))
            && (self.classes.is_empty() || self.classes.iter().any(|it| it == qos_name(job)))
            && self.states.as_ref().is_none_or(|states| states.contains(&job.state))
            && (self.nodes.is_empty() || job.nodes.iter().any(|node| self.nodes.contains(node)))
    }

    /// Returns the selected jobs, oldest first, with arrays expanded into their tasks. `filter`
    /// narrows the search when no ids are given. Unknown ids are skipped.
    pub(super) async fn find(&self, client: &Client, filter: JobFilter) -> Result<Vec<JobView>> {
        let only = |list: &[String]| list.first().filter(|_| list.len() == 1).cloned();
        let mut jobs = Vec::new();
        for &id in &BTreeSet::from_iter(self.ids.iter().copied()) {
            match client.request::<Box<JobView>>(Request::Record(id)).await {
                Err(ApiError::NoSuchJob(_)) if filter.includes_others => {
                    jobs.extend(others_jobs(client, id).await?);
                }
                Err(ApiError::NoSuchJob(_)) => {}
                Ok(job) if job.array.is_some() => {
                    jobs.extend(
                        client
                            .jobs(JobFilter { all: true, array: Some(id), ..JobFilter::default() })
                            .await?,
                    );
                }
                job => jobs.push(*job?),
            }
        }
        if self.ids.is_empty() {
            let user = only(&self.users);
            let name = only(&self.names);
            let partition = only(&self.partitions);
            jobs = client.jobs(JobFilter { user, name, partition, ..filter }).await?;
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        jobs.retain(|job| self.matches(job));
        Ok(jobs)
    }
}

/// Returns what the queue shows of another user's job, or of the tasks of their array.
async fn others_jobs(client: &Client, id: JobId) -> Result<Vec<JobView>> {
    let tasks = JobFilter { array: Some(id), includes_others: true, ..JobFilter::default() };
    if id.index().is_none() {
        return Ok(client.jobs(tasks).await?);
    }
    let one = JobFilter { before: Some(JobId::from_key(id.key() + 1)), limit: Some(1), ..tasks };
    let mut jobs = client.jobs(one).await?;
    jobs.retain(|job| job.id == id);
    Ok(jobs)
}
