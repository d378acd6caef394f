//! Selects the jobs that a command refers to, and describes each one in Slurm's terms.

use std::collections::BTreeSet;
use std::ops::Deref;

use anthill_client::client::Client;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::{JobView, PendingReason};
use anthill_protocol::config::qos::NORMAL;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::licenses::format_licenses;
use anthill_protocol::job::resources::{Array, DependencyCondition};
use anthill_protocol::job::{JobState, slurm};
use anthill_protocol::rpc::request::{ApiError, Request};
use anthill_protocol::{JobId, Name};
use anthill_slurm::exit::ExitStatus;
use anthill_slurm::job_state;
use anthill_slurm::size::format_size;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use nix::unistd::{Group, Uid, User};

use crate::args::getopt::ParsedOption;
use crate::cluster::{MIN_JOB_AGE_SECONDS, current_user_name};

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

/// One row of a job listing.
#[derive(Clone)]
pub(super) struct JobRow {
    pub(super) job: JobView,
    /// The indexes, such as `1-5%2`, if this row stands for an array's pending tasks.
    pub(super) tasks: Option<String>,
    /// The priority of a job that is eligible to start, once `priority::fill_in` has been called.
    pub(super) priority: Option<i64>,
}

impl Deref for JobRow {
    type Target = JobView;

    fn deref(&self) -> &JobView {
        &self.job
    }
}

/// Whether one row can describe two of an array's tasks, either of which may have been updated.
fn ask_for_the_same(a: &JobView, b: &JobView) -> bool {
    let size = |job: &JobView| {
        let requested = &job.requested;
        let memory = (requested.memory_bytes, requested.memory_per_cpu_bytes);
        (requested.nodes, job.cpus(), memory, requested.gpus, requested.time_seconds)
    };
    (&a.name, &a.partition, &a.account, &a.requested.qos, size(a))
        == (&b.name, &b.partition, &b.account, &b.requested.qos, size(b))
}

/// Turns jobs into rows. With `folds`, the tasks of an array that have not started share a row. As
/// in Slurm, a task that is in `named` and would be alone in that row keeps its own id.
pub(super) async fn rows(
    client: &Client,
    jobs: Vec<JobView>,
    named: &[JobId],
    folds: bool,
) -> Result<Vec<JobRow>> {
    let mut rows = Vec::new();
    for tasks in jobs.chunk_by(|a, b| a.id.number() == b.id.number()) {
        let is_folded = |job: &&JobView| {
            folds && job.id.index().is_some() && job.state == JobState::Pending && job.attempt == 0
        };
        let (waiting, rest): (Vec<&JobView>, Vec<&JobView>) = tasks.iter().partition(is_folded);
        rows.extend(rest.into_iter().map(|job| JobRow {
            job: job.clone(),
            tasks: None,
            priority: None,
        }));
        for waiting in waiting.chunk_by(|a, b| ask_for_the_same(a, b)) {
            let first = waiting[0];
            let is_named = named.contains(&first.id);
            if is_named && waiting.len() == 1 {
                rows.push(JobRow { job: first.clone(), tasks: None, priority: None });
            } else {
                let mut throttle = None;
                if !is_named && !first.is_private {
                    let array: Box<JobView> =
                        client.request(Request::Record(first.id.submission())).await?;
                    throttle = array.array.and_then(|it| it.throttle);
                }
                let throttle = throttle.map_or(String::new(), |n| format!("%{n}"));
                let indexes = slurm::format_indexes(
                    &waiting.iter().filter_map(|job| job.id.index()).collect(),
                );
                rows.push(JobRow {
                    job: first.clone(),
                    tasks: Some(format!("{indexes}{throttle}")),
                    priority: None,
                });
            }
        }
    }
    Ok(rows)
}

pub(super) fn qos_name(job: &JobView) -> &str {
    job.requested.qos.as_deref().unwrap_or(NORMAL)
}

/// Returns `text`, or `otherwise` if that is empty.
pub(super) fn non_empty_or(text: impl Into<String>, otherwise: &str) -> String {
    Some(text.into()).filter(|text| !text.is_empty()).unwrap_or(otherwise.into())
}

impl JobRow {
    pub(super) fn display_id(&self) -> String {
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
        job_state::name_and_code(self.state).0.into()
    }

    pub(super) fn reason_name(&self) -> String {
        match (self.waits_for, self.state) {
            (Some(PendingReason::Resources), _) => "Resources",
            (Some(PendingReason::Priority), _) => "Priority",
            (Some(PendingReason::Nodes), _) => "ReqNodeNotAvail",
            (Some(PendingReason::Dependency), _) => "Dependency",
            (Some(PendingReason::Begin), _) => "BeginTime",
            (Some(PendingReason::Throttle), _) => "JobArrayTaskLimit",
            (Some(PendingReason::Limit), _) if self.waits_for_budget => "AssocGrpCPUMinutesLimit",
            (Some(PendingReason::Limit), _) => "AssociationResourceLimit",
            (Some(PendingReason::Partition), _) => "PartitionConfig",
            (Some(PendingReason::Reservation), _) => "Reservation",
            (Some(PendingReason::Licenses), _) => "Licenses",
            (Some(PendingReason::Qos), _) => "QOSResourceLimit",
            (Some(PendingReason::QosAccess), _) => "QOSNotAllowed",
            (Some(PendingReason::Hold), _) => "JobHeldUser",
            (Some(PendingReason::AdminHold), _) => "JobHeldAdmin",
            (_, JobState::Failed) if self.signal.is_some() => "JobLaunchFailure",
            (_, JobState::Failed) => "NonZeroExitCode",
            (_, JobState::Timeout) => "TimeLimit",
            (_, JobState::OutOfMemory) => "OutOfMemory",
            (_, JobState::NodeFail) => "NodeDown",
            _ => "None",
        }
        .into()
    }

    pub(super) fn exit(&self) -> ExitStatus {
        ExitStatus::of_job(self.state, self.exit_code, self.signal)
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

    /// Returns when the job ended, or else the latest that it can end.
    pub(super) fn end(&self) -> Option<Timestamp> {
        if self.ended_at.is_some() {
            return self.ended_at;
        }
        let limit = SignedDuration::from_secs(
            (self.requested.time_seconds? as f64 + self.suspended_seconds) as i64,
        );
        self.start()?.checked_add(limit).ok()
    }

    /// Returns the job's memory, summed over its nodes.
    pub(super) fn memory_bytes(&self) -> Option<u64> {
        let held = self.allocation.iter().map(|share| share.memory_bytes).sum::<Option<u64>>();
        let each =
            self.requested.memory_per_cpu_bytes.map(|bytes| bytes.saturating_mul(self.cpus()));
        let whole =
            self.requested.memory_bytes.map(|it| it.saturating_mul(self.requested.nodes.into()));
        held.filter(|&bytes| bytes > 0).or(each).or(whole)
    }

    /// Formats the memory as it was requested: per CPU, or else per node.
    pub(super) fn min_memory(&self) -> String {
        self.requested
            .memory_per_cpu_bytes
            .or(self.requested.memory_bytes)
            .map_or("0".into(), format_size)
    }

    /// Returns the job's trackable resources (TRES), such as `cpu=6`, in `squeue`'s order.
    pub(super) fn tres(&self) -> Vec<String> {
        let gpus = u64::from(self.requested.gpus) * u64::from(self.requested.nodes);
        let all = [
            Some(format!("cpu={}", self.cpus())),
            self.memory_bytes().map(|bytes| format!("mem={}", format_size(bytes))),
            Some(format!("node={}", self.requested.nodes)),
            Some(format!("billing={}", self.cpus())),
            (gpus > 0).then(|| format!("gres/gpu={gpus}")),
        ];
        all.into_iter().flatten().collect()
    }

    pub(super) fn gres(&self) -> Option<String> {
        (self.requested.gpus > 0).then(|| format!("gres/gpu:{}", self.requested.gpus))
    }

    pub(super) fn licenses(&self) -> String {
        non_empty_or(format_licenses(&self.requested.licenses), "(null)")
    }

    pub(super) fn min_tmp_disk(&self) -> String {
        self.requested.tmp_bytes.map_or("0".into(), format_size)
    }

    pub(super) fn features(&self) -> String {
        non_empty_or(Vec::from_iter(self.requested.features.iter().cloned()).join("&"), "(null)")
    }

    pub(super) fn dependencies(&self) -> String {
        let each = self.after.iter().map(|one| {
            let kind = match one.condition {
                DependencyCondition::Ok => "ok",
                DependencyCondition::Failed => "notok",
                DependencyCondition::Any => "any",
                DependencyCondition::Started => "",
                DependencyCondition::Corresponding => "corr",
            };
            let delay = one.delay_seconds.map(|seconds| format!("+{}", seconds.div_ceil(60)));
            let job = match one.condition {
                DependencyCondition::Corresponding => format!("{}_*", one.job.submission()),
                _ => one.job.to_string(),
            };
            format!("after{kind}:{job}{}(unfulfilled)", delay.unwrap_or_default())
        });
        non_empty_or(each.collect::<Vec<_>>().join(","), "(null)")
    }

    pub(super) fn comment(&self) -> String {
        self.requested.slurm.as_ref().and_then(|it| it.comment.clone()).unwrap_or_default()
    }

    pub(super) fn extra(&self) -> String {
        self.requested.slurm.as_ref().and_then(|it| it.extra.clone()).unwrap_or_default()
    }

    pub(super) fn eligible_at(&self) -> Option<Timestamp> {
        self.requested.not_before.max(Some(self.submitted_at))
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.waits_for, Some(PendingReason::Hold | PendingReason::AdminHold))
    }

    /// Returns the job's priority, if it has one. As in Slurm, that of a held job is zero.
    pub(super) fn priority(&self) -> Option<i64> {
        self.priority.or(self.is_held().then_some(0))
    }

    /// Returns the job's mail types, in Slurm's order.
    pub(super) fn mail_types(&self) -> Vec<String> {
        let mut types = Vec::from_iter(self.requested.mail_on.iter().map(|it| it.to_uppercase()));
        types.sort();
        types
    }

    pub(super) fn mail_user(&self) -> &str {
        let named = self.requested.slurm.as_ref().and_then(|it| it.mail_user.as_ref());
        named.or(self.requested.mail_to.as_ref()).unwrap_or(&self.user)
    }

    /// Returns the uid, gid and group name of the job's user, as this machine knows them.
    pub(super) fn owner(&self) -> [String; 3] {
        let Ok(Some(user)) = User::from_name(&self.user) else { return Default::default() };
        let group =
            Group::from_gid(user.gid).ok().flatten().map_or(user.gid.to_string(), |it| it.name);
        [user.uid.to_string(), user.gid.to_string(), group]
    }
}
