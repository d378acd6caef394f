//! Finds the jobs that a command means, and says what Slurm would of each.

use std::collections::BTreeSet;
use std::ops::Deref;

use anthill_protocol::job::JobState;
use anthill_protocol::request::{Refusal, Request};
use anthill_protocol::resources::{Array, Condition};
use anthill_protocol::search::JobFilter;
use anthill_protocol::view::{JobView, Obstacle};
use anthill_protocol::{JobId, Name, hosts, slurm};
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use nix::unistd::{Group, Uid, User};

use super::getopt::Given;
use super::{MIN_JOB_AGE_SECONDS, own_name, words};
use crate::client::Client;

/// `12`, `12_3` or `12_[1-5]`.
pub(super) fn ids(word: &str) -> Result<Vec<JobId>> {
    match word.split_once("_[") {
        None => Ok(vec![word.parse()?]),
        Some((array, tasks)) => {
            let (array, tasks): (JobId, Array) =
                (array.parse()?, tasks.trim_end_matches(']').parse().map_err(anyhow::Error::msg)?);
            Ok(tasks.indexes.into_iter().map(|index| array.task(index)).collect())
        }
    }
}

/// The words of a list, whose commas may also be within brackets.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let items = list.split(move |next: char| {
        is_inside = next == '[' || is_inside && next != ']';
        !is_inside && (next == ',' || next.is_whitespace())
    });
    items.filter(|item| !item.is_empty())
}

pub(super) fn recently() -> Timestamp {
    Timestamp::now() - SignedDuration::from_secs(MIN_JOB_AGE_SECONDS)
}

/// Each list that is not empty must match.
#[derive(Default)]
pub(super) struct Choice {
    pub(super) ids: Vec<JobId>,
    pub(super) users: Vec<String>,
    pub(super) states: Option<Vec<JobState>>,
    names: Vec<String>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    nodes: BTreeSet<Name>,
}

impl Choice {
    /// Returns whether the option is one that chooses jobs.
    pub(super) fn take(&mut self, option: &Given) -> Result<bool> {
        let lower = option.list().map(|name| name.to_ascii_lowercase());
        match option.name {
            "me" => self.users.push(own_name()),
            "user" | "users" | "uid" => self.users.extend(option.list().map(|name| {
                let known =
                    name.parse().ok().and_then(|uid| User::from_uid(Uid::from_raw(uid)).ok()?);
                known.map_or(name, |user| user.name)
            })),
            "name" | "jobname" => self.names.extend(option.list()),
            "partition" => self.partitions.extend(lower),
            "account" | "accounts" => self.accounts.extend(lower),
            "nodelist" => self.nodes = option.read(hosts::parse)?,
            "state" | "states" => self.states = Some(option.read(words::states)?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn add_ids(&mut self, list: &str) -> Result<()> {
        items(list).try_for_each(|item| ids(item).map(|ids| self.ids.extend(ids)))
    }

    pub(super) fn is_open(&self) -> bool {
        [&self.users, &self.names, &self.partitions, &self.accounts]
            .iter()
            .all(|all| all.is_empty())
            && self.nodes.is_empty()
            && self.states.is_none()
    }

    fn has(&self, job: &JobView) -> bool {
        let lists = [
            (&self.users, &job.user),
            (&self.names, &job.name),
            (&self.partitions, &job.partition),
            (&self.accounts, &job.account),
        ];
        lists.iter().all(|(wanted, own)| wanted.is_empty() || wanted.contains(own))
            && self.states.as_ref().is_none_or(|states| states.contains(&job.state))
            && (self.nodes.is_empty() || job.nodes.iter().any(|node| self.nodes.contains(node)))
    }

    /// With arrays as their tasks, oldest first. `filter` narrows the search where there are no
    /// ids, and an id that is unknown is passed over.
    pub(super) async fn find(&self, client: &Client, filter: JobFilter) -> Result<Vec<JobView>> {
        let only = |list: &[String]| list.first().filter(|_| list.len() == 1).cloned();
        let mut jobs = Vec::new();
        for &id in &BTreeSet::from_iter(self.ids.iter().copied()) {
            match client.ask::<Box<JobView>>(Request::Record(id)).await {
                Err(Refusal::NoSuchJob(_)) => {}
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
            let (user, name, partition) =
                (only(&self.users), only(&self.names), only(&self.partitions));
            jobs = client.jobs(JobFilter { user, name, partition, ..filter }).await?;
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        jobs.retain(|job| self.has(job));
        Ok(jobs)
    }
}

/// One line of a list.
#[derive(Clone)]
pub(super) struct Listed {
    pub(super) job: JobView,
    /// Such as `1-5%2`, where it stands for an array's tasks that are waiting.
    pub(super) tasks: Option<String>,
}

impl Deref for Listed {
    type Target = JobView;

    fn deref(&self) -> &JobView {
        &self.job
    }
}

/// With `folds`, the tasks of an array that have yet to start share a line. As in Slurm, a task
/// that is `named` and has no other to share with keeps its own id.
pub(super) async fn lines(
    client: &Client,
    jobs: Vec<JobView>,
    named: &[JobId],
    folds: bool,
) -> Result<Vec<Listed>> {
    let mut lines = Vec::new();
    for tasks in jobs.chunk_by(|a, b| a.id.number() == b.id.number()) {
        let is_folded = |job: &&JobView| {
            folds && job.id.index().is_some() && job.state == JobState::Pending && job.attempt == 0
        };
        let (waiting, rest): (Vec<&JobView>, Vec<&JobView>) = tasks.iter().partition(is_folded);
        lines.extend(rest.into_iter().map(|job| Listed { job: job.clone(), tasks: None }));
        let Some(&first) = waiting.first() else { continue };
        let is_named = named.contains(&first.id);
        if is_named && waiting.len() == 1 {
            lines.push(Listed { job: first.clone(), tasks: None });
        } else {
            let array: Box<JobView> = client.ask(Request::Record(first.id.submission())).await?;
            let throttle = array.array.and_then(|it| it.throttle).filter(|_| !is_named);
            let throttle = throttle.map_or(String::new(), |n| format!("%{n}"));
            let indexes =
                slurm::indexes(&waiting.iter().filter_map(|job| job.id.index()).collect());
            lines.push(Listed { job: first.clone(), tasks: Some(format!("{indexes}{throttle}")) });
        }
    }
    Ok(lines)
}

pub(super) fn or(text: impl Into<String>, otherwise: &str) -> String {
    Some(text.into()).filter(|text| !text.is_empty()).unwrap_or(otherwise.into())
}

impl Listed {
    pub(super) fn name_of_id(&self) -> String {
        match &self.tasks {
            Some(tasks) => format!("{}_[{tasks}]", self.id.number()),
            None => self.slurm_id.clone().unwrap_or(self.id.to_string()),
        }
    }

    pub(super) fn raw_id(&self) -> String {
        match &self.tasks {
            Some(_) => self.id.number().to_string(),
            None => self.requested.slurm.clone().unwrap_or_default().number(self.id).to_string(),
        }
    }

    pub(super) fn task(&self) -> Option<String> {
        self.tasks.clone().or(self.id.index().map(|index| index.to_string()))
    }

    pub(super) fn state_name(&self) -> String {
        words::state(self.state).0.into()
    }

    pub(super) fn why(&self) -> String {
        match (self.waits_for, self.state) {
            (Some(Obstacle::Resources), _) => "Resources",
            (Some(Obstacle::Priority), _) => "Priority",
            (Some(Obstacle::Nodes), _) => "ReqNodeNotAvail",
            (Some(Obstacle::Dependency), _) => "Dependency",
            (Some(Obstacle::Begin), _) => "BeginTime",
            (Some(Obstacle::Throttle), _) => "JobArrayTaskLimit",
            (Some(Obstacle::Limit), _) => "AssociationResourceLimit",
            (Some(Obstacle::Partition), _) => "PartitionConfig",
            (Some(Obstacle::Reservation), _) => "Reservation",
            (Some(Obstacle::Hold), _) => "JobHeldUser",
            (Some(Obstacle::AdminHold), _) => "JobHeldAdmin",
            (_, JobState::Failed) if self.signal.is_some() => "JobLaunchFailure",
            (_, JobState::Failed) => "NonZeroExitCode",
            (_, JobState::Timeout) => "TimeLimit",
            (_, JobState::OutOfMemory) => "OutOfMemory",
            (_, JobState::NodeFail) => "NodeDown",
            _ => "None",
        }
        .into()
    }

    /// For a job that Slurm has stopped, the code is its own, and the script's signal is left out.
    pub(super) fn exit(&self) -> (i32, i32) {
        match (self.state, self.signal) {
            (JobState::OutOfMemory, _) => (0, 125),
            (JobState::Cancelled | JobState::Timeout, _) => (0, 0),
            (_, Some(signal)) => (0, signal),
            _ => (self.exit_code.unwrap_or(0), 0),
        }
    }

    pub(super) fn exit_pair(&self) -> String {
        format!("{}:{}", self.exit().0, self.exit().1)
    }

    pub(super) fn seconds(&self) -> u64 {
        self.elapsed_seconds.unwrap_or(0.0) as u64
    }

    pub(super) fn node_list(&self) -> String {
        hosts::fold(&self.nodes)
    }

    pub(super) fn start(&self) -> Option<Timestamp> {
        self.started_at.or(self.requested.not_before.max(self.expected_start_at))
    }

    /// When it ended, or at the latest will.
    pub(super) fn end(&self) -> Option<Timestamp> {
        if self.ended_at.is_some() {
            return self.ended_at;
        }
        let limit = SignedDuration::from_secs(
            (self.requested.time_seconds? as f64 + self.suspended_seconds) as i64,
        );
        self.start()?.checked_add(limit).ok()
    }

    /// On all its nodes.
    pub(super) fn memory_bytes(&self) -> Option<u64> {
        let held = self.allocation.iter().map(|share| share.memory_bytes).sum::<Option<u64>>();
        let each =
            self.requested.memory_per_cpu_bytes.map(|bytes| bytes.saturating_mul(self.cpus()));
        let whole =
            self.requested.memory_bytes.map(|it| it.saturating_mul(self.requested.nodes.into()));
        held.filter(|&bytes| bytes > 0).or(each).or(whole)
    }

    /// As it was asked for: for each CPU, or else each node.
    pub(super) fn least_memory(&self) -> String {
        self.requested
            .memory_per_cpu_bytes
            .or(self.requested.memory_bytes)
            .map_or("0".into(), words::size)
    }

    /// Such as `cpu=6`, in the order that `squeue` has them.
    pub(super) fn amounts(&self) -> Vec<String> {
        let gpus = u64::from(self.requested.gpus) * u64::from(self.requested.nodes);
        let all = [
            Some(format!("cpu={}", self.cpus())),
            self.memory_bytes().map(|bytes| format!("mem={}", words::size(bytes))),
            Some(format!("node={}", self.requested.nodes)),
            Some(format!("billing={}", self.cpus())),
            (gpus > 0).then(|| format!("gres/gpu={gpus}")),
        ];
        all.into_iter().flatten().collect()
    }

    pub(super) fn gres(&self) -> Option<String> {
        (self.requested.gpus > 0).then(|| format!("gres:gpu:{}", self.requested.gpus))
    }

    pub(super) fn features(&self) -> String {
        or(Vec::from_iter(self.requested.features.iter().cloned()).join("&"), "(null)")
    }

    pub(super) fn dependencies(&self) -> String {
        let each = self.after.iter().map(|one| {
            let kind = match one.condition {
                Condition::Ok => "ok",
                Condition::Failed => "notok",
                Condition::Any => "any",
            };
            format!("after{kind}:{}(unfulfilled)", one.job)
        });
        or(each.collect::<Vec<_>>().join(","), "(null)")
    }

    pub(super) fn comment(&self) -> String {
        self.requested.slurm.as_ref().and_then(|it| it.comment.clone()).unwrap_or_default()
    }

    /// Its user's uid, gid and group, as this machine knows them.
    pub(super) fn owner(&self) -> [String; 3] {
        let Ok(Some(user)) = User::from_name(&self.user) else { return Default::default() };
        let group =
            Group::from_gid(user.gid).ok().flatten().map_or(user.gid.to_string(), |it| it.name);
        [user.uid.to_string(), user.gid.to_string(), group]
    }
}
