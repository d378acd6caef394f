//! Decides whether a job may join the queue, and fills in its defaults.

use std::collections::BTreeSet;

use anthill_protocol::config::rules::{Account, HeldResources, Partition};
use anthill_protocol::config::settings::SchedulerMode;
use anthill_protocol::job::resources::{MIN_MEMORY_BYTES, Resources};
use anthill_protocol::job::{JobSpec, MAX_ARGUMENT_BYTES, MAX_NAME_BYTES, MAX_SCRIPT_BYTES};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::{JobId, User};

use super::choices::{narrow_node_range, reset_choices};
use super::dependencies::check_task_dependencies;
use crate::state::Scheduler;
use crate::state::accounting::{ExceededLimit, exceeded_limit};
use crate::state::demand::{Demand, FitCounter};
use crate::state::event::{Submission, ensure};
use crate::state::node::Node;

const MAX_UNFINISHED_JOBS: usize = 200_000;
const MAX_TASKS: u32 = 1_000_000;
const MAX_DEPENDENCIES: usize = 10_000;
const MAX_PATH_BYTES: usize = 4096;
const MAX_LIST_BYTES: usize = 256 << 10;

/// The nodes and CPUs of a job or reservation, as compared with a partition's limits.
#[derive(Clone, Copy)]
pub(crate) struct JobSize {
    pub(crate) nodes: u32,
    pub(crate) cpus: u64,
}

pub(crate) fn check_partition_limits(
    name: &str,
    partition: &Partition,
    seconds: Option<u64>,
    size: JobSize,
) -> Result<(), ApiError> {
    let at_most = |what: String| format!("a job in the partition {name} may have at most {what}");
    if let Some(most) = partition.max_time_seconds {
        ensure(seconds <= Some(most), || at_most(format_duration(most as f64)))?;
    }
    if let Some(most) = partition.max_nodes {
        ensure(size.nodes <= most, || at_most(format_count(most, "node")))?;
    }
    if let Some(most) = partition.max_cpus {
        ensure(size.cpus <= most.into(), || at_most(format_count(most, "CPU")))?;
    }
    Ok(())
}

pub(super) fn format_names<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<&str> = names.map(String::as_str).take(20).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

impl Scheduler {
    /// Checks whether a submission would be accepted now, so that a rejected one need not be
    /// committed.
    pub fn check_submission(&self, submission: &Submission) -> Result<(), ApiError> {
        if self.is_duplicate_request(submission.request, &submission.user) {
            return Ok(());
        }
        self.admit(submission).map(drop)
    }

    pub(crate) fn ensure_builtin(&self) -> Result<(), ApiError> {
        ensure(self.scheduling == SchedulerMode::Builtin, || match self.scheduling {
            SchedulerMode::Slurm => "Slurm runs this cluster's jobs, so submit to Slurm".into(),
            _ => "the scheduler is switched off; see `anthill settings scheduler`".into(),
        })
    }

    /// Validates a submission and returns its resource request with the defaults filled in.
    pub(crate) fn admit(&self, submission: &Submission) -> Result<Resources, ApiError> {
        let array = submission.spec.array.as_ref();
        self.admit_jobs(submission, array.map_or(1, |array| array.indexes.len()))
    }

    /// Admits `count` jobs that all have the submission's request.
    pub(crate) fn admit_jobs(
        &self,
        submission: &Submission,
        count: usize,
    ) -> Result<Resources, ApiError> {
        let Submission { user, spec, .. } = submission;
        self.ensure_builtin()?;
        check_sizes(spec)?;
        check_spec(spec)?;
        ensure(self.accounting.queued() + count <= MAX_UNFINISHED_JOBS, || {
            format!("the queue is full; it holds {MAX_UNFINISHED_JOBS} jobs")
        })?;
        let mut requested = spec.resources.clone();
        requested.account = self.account_for(&user.name, &requested.account)?;
        requested.qos = self.qos_for(&user.name, &requested)?;
        self.check_licenses(&requested)?;
        reset_choices(&mut requested);
        if let Some(id) = requested.reservation {
            let mut requested = self.admit_to_reservation(id, user, requested)?;
            if submission.origin.is_some()
                && let Some(id) = requested.reservation
                && !self.may_use_reservation(id, user)
            {
                return Err(ApiError::Forbidden(format!(
                    "the reservation {id} is for another user of your name"
                )));
            }
            if submission.is_limited_in_reservation {
                self.check_limits_in_reservation(user, &requested, count as u32)?;
                self.limit_node_range_in_reservation(user, &mut requested);
            }
            return self.admit_to_qos_in_reservation(user, requested, count as u32);
        }
        self.admit_to_partitions(user, requested, count as u32)
    }

    /// Admits `count` jobs to their partition, and fills in its defaults.
    pub(super) fn admit_to_partition(
        &self,
        user: &User,
        mut requested: Resources,
        count: u32,
    ) -> Result<Resources, ApiError> {
        let partition;
        (requested.partition, partition) = self.partition_for(&user.name, &requested)?;
        let defaults = [
            partition.default_time_seconds.or(partition.max_time_seconds),
            self.max_time_in_qos(&requested),
        ];
        requested.time_seconds = requested.time_seconds.or(defaults.into_iter().flatten().min());
        if requested.memory_bytes.or(requested.memory_per_cpu_bytes).is_none() {
            requested.memory_per_cpu_bytes = partition.default_memory_per_cpu_bytes;
        }
        // A job's warning signal must come before its time limit runs out. Jobs submitted through
        // Slurm's commands skip this check. Slurm accepts such jobs, and workflow tools ask for a
        // warning whatever the limit.
        if let Some((_, seconds)) = requested.warning.filter(|_| requested.slurm.is_none()) {
            ensure(requested.time_seconds.is_some_and(|limit| seconds < limit), || {
                "a warning signal needs a time limit that is longer than the warning time".into()
            })?;
        }
        narrow_node_range(&mut requested, |requested| {
            let demand = Demand::of(requested);
            let allowed = self.nodes.iter().filter(|(name, node)| {
                partition.contains(name) && node.is_allowed(name, user, requested)
            });
            allowed
                .map(|(_, node)| demand.fit(node.offered(), node.inventory.offered_cpus))
                .collect()
        });
        let least = self.minimum_size(user, &requested, partition)?;
        self.check_qos_limits(user, &requested, least, count)?;
        self.check_limits(user, &requested, partition, least, count)?;
        Ok(requested)
    }

    /// Admits a job to a reservation. If that reservation is over, its next occurrence is used.
    pub(super) fn admit_to_reservation(
        &self,
        id: JobId,
        user: &User,
        mut requested: Resources,
    ) -> Result<Resources, ApiError> {
        self.reservations.get(&id).ok_or(ApiError::NoSuchJob(id))?;
        let one = self.occurrences_from(id).find(|one| !one.state.is_over());
        let one =
            one.ok_or_else(|| ApiError::Invalid(format!("the reservation {id} has ended")))?;
        let id = one.id;
        if !self.is_reservation_member(id, &user.name) {
            let holder = &one.holder.name;
            return Err(ApiError::Forbidden(format!("the reservation {id} belongs to {holder}")));
        }
        let length = one.until.duration_since(one.from).as_secs_f64();
        ensure(requested.time_seconds.is_none_or(|seconds| seconds as f64 <= length), || {
            format!("the reservation {id} lasts only {}", format_duration(length))
        })?;
        let fits = |requested: &Resources| -> Vec<u32> {
            let demand = Demand::of(requested);
            let each = one.allocations.iter().filter_map(|(name, &amount)| {
                let node =
                    self.nodes.get(name).filter(|node| node.is_allowed(name, user, requested))?;
                Some(demand.fit(amount, node.inventory.offered_cpus))
            });
            each.collect()
        };
        narrow_node_range(&mut requested, fits);
        let demand = Demand::of(&requested);
        let mut fit_counter = FitCounter::default();
        self.check_named_nodes(&requested, &demand)?;
        let mut node_fits = fits(&requested).into_iter();
        ensure(node_fits.any(|fit| fit_counter.update(&demand, 0, fit)), || {
            let view = one.view();
            format!(
                "the job does not fit in the reservation {id}: {} ({})",
                view.nodes(),
                view.describe_size()
            )
        })?;
        let mut partitions = self.rules.partitions.iter();
        let partition = partitions.find(|(_, one)| one.is_default).map(|(name, _)| name.clone());
        Ok(Resources {
            reservation: Some(id),
            partition: partition.unwrap_or_default(),
            ..requested
        })
    }

    /// Resolves the account for a job. If none is named, this is the user's default account.
    pub(crate) fn account_for(&self, user: &str, named: &str) -> Result<String, ApiError> {
        let all = &self.rules.accounts;
        let is_open = |account: &Account| account.is_open_to(user);
        let name = match named {
            "" => self.rules.default_account(user),
            named => named,
        };
        ensure(all.get(name).is_some_and(is_open), || {
            let open =
                format_names(all.iter().filter(|(_, one)| is_open(one)).map(|(name, _)| name));
            format!("{user} has no account {name:.70}; the accounts that they may use are: {open}")
        })?;
        Ok(name.into())
    }

    pub(crate) fn partition_for(
        &self,
        user: &str,
        requested: &Resources,
    ) -> Result<(String, &Partition), ApiError> {
        let all = &self.rules.partitions;
        let Resources { partition: named, account, .. } = requested;
        let is_meant = |(name, one): &(&String, &Partition)| match named.is_empty() {
            true => one.is_default,
            false => *name == named,
        };
        let why = match all.iter().find(is_meant) {
            Some((name, one)) if one.admits(user, account) => return Ok((name.clone(), one)),
            Some((name, _)) => {
                format!("the partition {name} is closed to {user} in the account {account}")
            }
            None => format!("there is no partition {named:.70}"),
        };
        let open = all.iter().filter(|(_, one)| one.admits(user, account)).map(|(name, _)| name);
        Err(ApiError::Invalid(format!(
            "{why}; the partitions open to this user and account are: {}",
            format_names(open)
        )))
    }

    fn check_limits(
        &self,
        user: &User,
        requested: &Resources,
        partition: &Partition,
        least: JobSize,
        count: u32,
    ) -> Result<(), ApiError> {
        check_partition_limits(&requested.partition, partition, requested.time_seconds, least)?;
        let usage_and_limits = self.usage_and_limits(&user.name, &requested.account);
        for ((held, limits), who) in usage_and_limits.iter().zip(["", "the account "]) {
            let name = if who.is_empty() { &user.name } else { &requested.account };
            let queued = limits.max_queued.filter(|&most| held.queued + count > most);
            let limit = queued
                .map(|most| ExceededLimit { noun: "unfinished job", max: most })
                .or_else(|| {
                    exceeded_limit(
                        &HeldResources::default(),
                        limits,
                        least.cpus,
                        u64::from(least.nodes) * u64::from(requested.gpus),
                    )
                });
            if let Some(ExceededLimit { noun, max: most }) = limit {
                let limit = format_count(most, noun);
                return Err(ApiError::Invalid(format!(
                    "{who}{name} may have at most {limit} at once"
                )));
            }
        }
        Ok(())
    }

    fn check_named_nodes(&self, requested: &Resources, demand: &Demand) -> Result<(), ApiError> {
        if let Some(unknown) =
            requested.on.iter().chain(&requested.prefer).find(|name| !self.nodes.contains_key(name))
        {
            return Err(ApiError::NoSuchNode(unknown.clone()));
        }
        let workstations =
            requested.on.iter().filter(|name| self.nodes[name].is_workstation).count();
        ensure(demand.tasks == 1 || [0, requested.on.len()].contains(&workstations), || {
            "a job with several tasks cannot mix workstations with managed nodes".into()
        })
    }

    /// Returns the nodes and CPUs that the job would hold on an empty cluster, or an error if it
    /// could never fit.
    pub(super) fn minimum_size(
        &self,
        user: &User,
        requested: &Resources,
        partition: &Partition,
    ) -> Result<JobSize, ApiError> {
        let demand = Demand::of(requested);
        self.check_named_nodes(requested, &demand)?;
        let fit = |node: &Node| demand.fit(node.offered(), node.inventory.offered_cpus);
        let allowed = (self.nodes.iter())
            .filter(|(name, node)| {
                partition.contains(name) && node.is_allowed(name, user, requested)
            })
            .map(|(_, node)| node);
        let mut fit_counter = FitCounter::default();
        if !allowed.clone().any(|node| fit_counter.update(&demand, 0, fit(node))) {
            return Err(ApiError::Invalid(match allowed.clone().next() {
                None => self.explain_no_eligible_node(user, requested, partition),
                Some(_) => explain_never_fits(&demand, &allowed.collect::<Vec<_>>()),
            }));
        }
        if let Some(nodes) = demand.nodes.filter(|_| !requested.exclusive) {
            return Ok(JobSize { nodes, cpus: demand.min_cpus() });
        }
        let mut offers: Vec<(u32, u32)> =
            allowed.map(|node| (node.inventory.offered_cpus, fit(node))).collect();
        offers.sort_unstable();
        let chosen =
            demand.arrange(offers.iter().map(|&(_, fit)| fit).enumerate()).unwrap_or_default();
        let cpus =
            chosen.iter().map(|&(node, tasks)| demand.amount(tasks, offers[node].0).cpus as u64);
        Ok(JobSize { nodes: chosen.len() as u32, cpus: cpus.sum() })
    }

    fn explain_no_eligible_node(
        &self,
        user: &User,
        requested: &Resources,
        partition: &Partition,
    ) -> String {
        let named = self.nodes.iter().filter(|(name, _)| {
            let is_named = requested.on.is_empty() || requested.on.contains(name);
            partition.contains(name) && is_named && !requested.not_on.contains(name)
        });
        let features = named.clone().map(|(_, node)| &node.inventory.features);
        let most_tmp = named.clone().filter_map(|(_, node)| node.inventory.tmp_bytes).max();
        if self.nodes.is_empty() {
            "the cluster has no nodes yet".into()
        } else if named.count() == 0 {
            let which = match (requested.on.is_empty(), requested.not_on.is_empty()) {
                (true, true) => "no nodes",
                (true, false) => "no other nodes",
                (false, _) => "none of those nodes",
            };
            format!("the partition {} has {which}", requested.partition)
        } else if !features.clone().any(|has| requested.features.is_subset(has)) {
            let known = format_names(features.flatten().collect::<BTreeSet<_>>().into_iter());
            let requested = format_names(requested.features.iter());
            format!(
                "no node that the job may use has {requested:.200}; their features are: {known}"
            )
        } else if let Some(bytes) = requested.tmp_bytes.filter(|&bytes| Some(bytes) > most_tmp) {
            format!(
                "the job needs {} of temporary disk space, but the largest node that it may use \
                 has {}",
                format_size(bytes),
                most_tmp.map_or("reported none".into(), format_size)
            )
        } else if requested.workstations && !self.nodes.values().any(|node| node.is_workstation) {
            "the cluster has no workstations".into()
        } else if user.uid == 0 {
            "root's jobs run only on managed nodes with `allow_root_jobs = true` in anthill.toml"
                .into()
        } else if requested.workstations {
            "none of the nodes that the job may use is a workstation".into()
        } else {
            "the only nodes available to the job are workstations, which run only jobs that \
             ask for --workstations"
                .into()
        }
    }
}

/// Explains why the job can never fit, by naming the first resource that the nodes lack.
fn explain_never_fits(demand: &Demand, nodes: &[&Node]) -> String {
    let tasks = demand.nodes.map_or(1, |count| demand.tasks.div_ceil(count));
    let cpus = i64::from(tasks) * i64::from(demand.cpus);
    let on_one = demand.amount(tasks, 0);
    let offers = nodes.iter().map(|node| node.offered());
    let wide = offers.clone().filter(|offer| offer.cpus >= cpus);
    let with_gpus = wide.clone().filter(|offer| offer.gpus >= on_one.gpus);
    let fits = nodes.iter().map(|node| demand.fit(node.offered(), node.inventory.offered_cpus));
    let size = |bytes: i64| format_size(bytes as u64);
    let (requested, largest) = match with_gpus.map(|offer| offer.memory_bytes).max() {
        Some(most) if most < on_one.memory_bytes => {
            (format!("{} of memory", size(on_one.memory_bytes)), size(most))
        }
        Some(_) => {
            return match demand.nodes {
                Some(count) => format!(
                    "the job needs {count} nodes, but only {} could hold it",
                    fits.filter(|&fit| fit >= tasks).count()
                ),
                None => format!(
                    "the job has {} tasks, but the nodes that it may use have room for {}",
                    demand.tasks,
                    fits.map(u64::from).sum::<u64>()
                ),
            };
        }
        None => match wide.map(|offer| offer.gpus).max() {
            Some(most) => (format_count(demand.gpus, "GPU"), most.to_string()),
            None => {
                let most = offers.map(|offer| offer.cpus).max().unwrap_or(0);
                (format_count(cpus as u64, "CPU"), most.to_string())
            }
        },
    };
    let each = if demand.tasks > 1 { " on one node" } else { "" };
    format!("the job needs {requested}{each}, but the largest node that it may use has {largest}")
}

pub(super) fn check_resources(requested: &Resources) -> Result<(), ApiError> {
    let memory = [requested.memory_bytes, requested.memory_per_cpu_bytes];
    let faults = [
        (requested.cpus == Some(0), "the job must ask for at least one CPU"),
        (requested.counted_cpus() > MAX_TASKS, "a task may have at most 1,000,000 CPUs"),
        (
            requested.max_cpus.is_some_and(|most| most < requested.counted_cpus()),
            "the range of CPUs ends before it starts",
        ),
        (
            !(1..=MAX_TASKS).contains(&requested.counted_tasks()),
            "a job has from 1 to 1,000,000 tasks",
        ),
        (
            requested.nodes.is_some_and(|nodes| !(1..=requested.counted_tasks()).contains(&nodes)),
            "the job must have at least one task for each node",
        ),
        (
            memory.iter().flatten().any(|&bytes| bytes < MIN_MEMORY_BYTES),
            "the job must ask for at least 4 MiB of memory",
        ),
        (memory.iter().all(Option::is_some), "ask for memory either on each node or for each CPU"),
    ];
    refuse_first(faults)
}

pub(crate) fn check_spec(
    JobSpec { resources, program, array, after, .. }: &JobSpec,
) -> Result<(), ApiError> {
    check_resources(resources)?;
    check_task_dependencies(after, array.as_ref().map_or(0, |array| array.indexes.len()))?;
    let faults = [
        (program.arguments.is_empty(), "the job has no command"),
        (
            array.as_ref().is_some_and(|array| !array.is_valid()),
            "an array has from 1 to 100,000 tasks",
        ),
        (array.is_some() && program.foreground.is_some(), "an array cannot run in the foreground"),
        (after.len() > MAX_DEPENDENCIES, "a job may depend on at most 10,000 other jobs"),
    ];
    refuse_first(faults)
}

fn refuse_first(faults: impl IntoIterator<Item = (bool, &'static str)>) -> Result<(), ApiError> {
    faults.into_iter().try_for_each(|(is_wrong, why)| ensure(!is_wrong, || why.into()))
}

pub(crate) fn check_sizes(
    JobSpec { name, resources, program, .. }: &JobSpec,
) -> Result<(), ApiError> {
    let variables = program.environment.iter().flat_map(|(name, value)| [name, value]);
    let arguments = program.arguments.iter().chain(variables).map(|text| text.len() + 1).sum();
    let hosts = [&resources.on, &resources.not_on, &resources.prefer].into_iter().flatten();
    let hosts = hosts.map(|n| n.as_str().len() + 1).sum();
    let files = [&program.output, &program.errors, &program.input].into_iter().flatten();
    let comment = resources.slurm.as_ref().and_then(|slurm| slurm.comment.as_ref());
    let sizes = [
        ("name", name.len(), MAX_NAME_BYTES),
        ("script", program.script.as_ref().map_or(0, |script| script.len()), MAX_SCRIPT_BYTES),
        ("command with its environment", arguments, MAX_ARGUMENT_BYTES),
        ("list of nodes", hosts, MAX_LIST_BYTES),
        ("working directory's path", program.dir.len(), MAX_PATH_BYTES),
        ("output path", files.map(String::len).max().unwrap_or(0), MAX_PATH_BYTES),
        ("comment", comment.map_or(0, String::len), MAX_PATH_BYTES),
    ];
    sizes.into_iter().try_for_each(|(part, size, limit)| {
        ensure(size <= limit, || {
            format!("the job's {part} is over the limit of {}", format_size(limit as u64))
        })
    })
}
