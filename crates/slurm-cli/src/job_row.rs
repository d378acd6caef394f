//! Describes a job, or the waiting tasks of an array, in Slurm's terms.

use std::collections::BTreeMap;
use std::ops::Deref;

use anthill_client::client::Client;
use anthill_protocol::JobId;
use anthill_protocol::api::view::{JobView, NodeView, PendingReason};
use anthill_protocol::config::qos::NORMAL;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::licenses::format_licenses;
use anthill_protocol::job::resources::DependencyCondition;
use anthill_protocol::job::{JobState, slurm};
use anthill_protocol::rpc::request::Request;
use anthill_slurm::exit::ExitStatus;
use anthill_slurm::job_state;
use anthill_slurm::size::format_size;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use nix::unistd::{Group, User};

use crate::args::reservation_names::ReservationNames;

/// One row of a job listing.
#[derive(Clone)]
pub(super) struct JobRow {
    pub(super) job: JobView,
    /// The indexes, such as `1-5%2`, if this row stands for an array's pending tasks.
    pub(super) tasks: Option<String>,
    /// The priority of a job that is eligible to start, once `priority::fill_in` has been called.
    pub(super) priority: Option<i64>,
    /// The name of the job's reservation.
    pub(super) reservation: Option<String>,
    /// The job's number of nodes. While it waits, this is the fewest that could hold its tasks.
    pub(super) node_count: u32,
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
        rows.extend(rest.into_iter().map(|job| JobRow::new(job.clone())));
        for waiting in waiting.chunk_by(|a, b| ask_for_the_same(a, b)) {
            let first = waiting[0];
            let is_named = named.contains(&first.id);
            if is_named && waiting.len() == 1 {
                rows.push(JobRow::new(first.clone()));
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
                    tasks: Some(format!("{indexes}{throttle}")),
                    ..JobRow::new(first.clone())
                });
            }
        }
    }
    let reserved = rows.iter().filter(|row| row.requested.reservation.is_some());
    let earliest = reserved.map(|row| row.submitted_at).min();
    let names = ReservationNames::fetch(client, earliest).await?;
    for row in &mut rows {
        row.reservation = row.requested.reservation.map(|id| names.get(id));
    }
    estimate_node_counts(client, &mut rows).await?;
    Ok(rows)
}

/// Raises each waiting job's node count to what its CPUs need. As in Slurm, the estimate supposes
/// that every node is as large as the largest in the job's partition.
async fn estimate_node_counts(client: &Client, rows: &mut [JobRow]) -> Result<()> {
    let may_need_more = |row: &JobRow| {
        let is_waiting = row.state == JobState::Pending && row.slurm_id.is_none();
        is_waiting && row.requested.tasks > row.requested.nodes
    };
    if !rows.iter().any(may_need_more) {
        return Ok(());
    }
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    let mut largest = BTreeMap::<&str, u32>::new();
    for node in &nodes {
        for partition in &node.partitions {
            let cpus = largest.entry(partition.as_str()).or_default();
            *cpus = node.cpus.max(*cpus);
        }
    }
    for row in rows.iter_mut().filter(|row| may_need_more(row)) {
        let cpus = row.partition.split(',').filter_map(|name| largest.get(name).copied()).max();
        if let Some(cpus) = cpus.filter(|&cpus| cpus > 0) {
            let needed = row.cpus().div_ceil(cpus.into()).min(row.requested.tasks.into());
            row.node_count = row.node_count.max(needed as u32);
        }
    }
    Ok(())
}

pub(super) fn qos_name(job: &JobView) -> &str {
    job.requested.qos.as_deref().unwrap_or(NORMAL)
}

/// Returns `text`, or `otherwise` if that is empty.
pub(super) fn non_empty_or(text: impl Into<String>, otherwise: &str) -> String {
    Some(text.into()).filter(|text| !text.is_empty()).unwrap_or(otherwise.into())
}

impl JobRow {
    pub(super) fn new(job: JobView) -> Self {
        let reservation = job.requested.reservation.map(|id| id.to_string());
        Self { node_count: job.requested.nodes, job, tasks: None, priority: None, reservation }
    }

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
