//! Which jobs may join the queue, and with what defaults.

use std::collections::BTreeSet;

use anthill_protocol::job::{JobSpec, MAX_ARGUMENT_BYTES, MAX_NAME_BYTES, MAX_SCRIPT_BYTES};
use anthill_protocol::request::Refusal;
use anthill_protocol::resources::Resources;
use anthill_protocol::rules::{Account, DEFAULT, Held, Partition};
use anthill_protocol::settings::Scheduling;
use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::{JobId, User};

use crate::ledger::{Limit, limit_in_the_way};
use crate::need::{Need, Tally};
use crate::{Node, Scheduler, Submission};

const MAX_UNFINISHED_JOBS: usize = 200_000;
const MAX_TASKS: u32 = 1_000_000;
const MAX_DEPENDENCIES: usize = 10_000;
const MAX_PATH_BYTES: usize = 4096;
const MAX_LIST_BYTES: usize = 256 << 10;
/// Less cannot hold a shell, and a job that dies before it starts teaches its owner nothing.
pub(crate) const MIN_MEMORY_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) nodes: u32,
    pub(crate) cpus: u64,
}

pub(crate) fn check_partition_limits(
    name: &str,
    partition: &Partition,
    seconds: Option<u64>,
    size: Size,
) -> Result<(), Refusal> {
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

pub(crate) fn ensure(holds: bool, why: impl FnOnce() -> String) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid(why())) }
}

fn listed<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<&str> = names.map(String::as_str).take(20).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

impl Scheduler {
    /// Whether a submission would be accepted now. A refusal found here need not be committed.
    pub fn admits(&self, submission: &Submission) -> Result<(), Refusal> {
        if self.has_taken(submission.request, &submission.user) {
            return Ok(());
        }
        self.admit(submission).map(drop)
    }

    pub(crate) fn ensure_builtin(&self) -> Result<(), Refusal> {
        ensure(self.scheduling == Scheduling::Builtin, || match self.scheduling {
            Scheduling::Slurm => "Slurm runs this cluster's jobs, so submit to Slurm".into(),
            _ => "the scheduler is switched off; see `anthill settings scheduler`".into(),
        })
    }

    /// What the job asks for, with the defaults filled in.
    pub(crate) fn admit(&self, submission: &Submission) -> Result<Resources, Refusal> {
        let Submission { user, spec, .. } = submission;
        self.ensure_builtin()?;
        check_sizes(spec)?;
        check_sense(spec)?;
        let count = spec.array.as_ref().map_or(1, |array| array.indexes.len());
        ensure(self.ledger.queued() + count <= MAX_UNFINISHED_JOBS, || {
            format!("the queue is full; it holds {MAX_UNFINISHED_JOBS} jobs")
        })?;
        let mut wanted = spec.resources.clone();
        wanted.account = self.account_for(&user.name, &wanted.account)?;
        if let Some(id) = wanted.reservation {
            let wanted = self.admit_within(id, user, wanted)?;
            if submission.origin.is_some()
                && let Some(id) = wanted.reservation
                && !self.may_use_reservation(id, user)
            {
                return Err(Refusal::Forbidden(format!(
                    "the reservation {id} is for another user of your name"
                )));
            }
            if submission.is_limited_in_reservation {
                self.check_limits_in_reservation(user, &wanted, count as u32)?;
            }
            return Ok(wanted);
        }
        let partition;
        (wanted.partition, partition) = self.partition_for(&user.name, &wanted)?;
        wanted.time_seconds =
            wanted.time_seconds.or(partition.default_time_seconds).or(partition.max_time_seconds);
        if wanted.memory_bytes.or(wanted.memory_per_cpu_bytes).is_none() {
            wanted.memory_per_cpu_bytes = partition.default_memory_per_cpu_bytes;
        }
        // Slurm takes these, and workflow tools ask for a warning whatever the limit.
        if let Some((_, seconds)) = wanted.warning.filter(|_| wanted.slurm.is_none()) {
            ensure(wanted.time_seconds.is_some_and(|limit| seconds < limit), || {
                "a warning signal needs a time limit that is longer than its notice".into()
            })?;
        }
        let least = self.least_size(user, &wanted, partition)?;
        self.check_limits(user, &wanted, partition, least, count as u32)?;
        Ok(wanted)
    }

    /// A reservation that is over stands for its next occurrence.
    fn admit_within(
        &self,
        id: JobId,
        user: &User,
        wanted: Resources,
    ) -> Result<Resources, Refusal> {
        self.reservations.get(&id).ok_or(Refusal::NoSuchJob(id))?;
        let one = self.onward(id).find(|one| !one.state.is_over());
        let one = one.ok_or_else(|| Refusal::Invalid(format!("the reservation {id} is over")))?;
        let id = one.id;
        if !self.is_tenant(id, &user.name) {
            let holder = &one.holder.name;
            return Err(Refusal::Forbidden(format!("the reservation {id} is {holder}'s")));
        }
        let length = one.until.duration_since(one.from).as_secs_f64();
        ensure(wanted.time_seconds.is_none_or(|seconds| seconds as f64 <= length), || {
            format!("the reservation {id} lasts only {}", format_duration(length))
        })?;
        let (need, mut tally) = (Need::of(&wanted), Tally::default());
        self.check_named(&wanted, &need)?;
        let mut berths = one.berths.iter().filter_map(|(name, &amount)| {
            let node = self.nodes.get(name).filter(|node| node.is_allowed(name, user, &wanted))?;
            Some(need.fit(amount, node.inventory.offered_cpus))
        });
        ensure(berths.any(|fit| tally.change(&need, 0, fit)), || {
            let view = one.view();
            format!(
                "the job does not fit in the reservation {id}: {} ({})",
                view.nodes(),
                view.size()
            )
        })?;
        let mut partitions = self.rules.partitions.iter();
        let partition = partitions.find(|(_, one)| one.is_default).map(|(name, _)| name.clone());
        Ok(Resources { reservation: Some(id), partition: partition.unwrap_or_default(), ..wanted })
    }

    /// By default, the first account that lists the user, or else the one that is open to all.
    pub(crate) fn account_for(&self, user: &str, named: &str) -> Result<String, Refusal> {
        let all = &self.rules.accounts;
        let is_open = |account: &Account| account.users.is_empty() || account.users.contains(user);
        let own = || all.iter().find(|(_, account)| account.users.contains(user));
        let name = match named {
            "" => own().map_or(DEFAULT, |(name, _)| name),
            named => named,
        };
        ensure(all.get(name).is_some_and(is_open), || {
            let open = listed(all.iter().filter(|(_, one)| is_open(one)).map(|(name, _)| name));
            format!("{user} has no account {name:.70}; those that they may use are: {open}")
        })?;
        Ok(name.into())
    }

    pub(crate) fn partition_for(
        &self,
        user: &str,
        wanted: &Resources,
    ) -> Result<(String, &Partition), Refusal> {
        let (all, Resources { partition: named, account, .. }) = (&self.rules.partitions, wanted);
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
        Err(Refusal::Invalid(format!("{why}; those that are open are: {}", listed(open))))
    }

    fn check_limits(
        &self,
        user: &User,
        wanted: &Resources,
        partition: &Partition,
        least: Size,
        count: u32,
    ) -> Result<(), Refusal> {
        check_partition_limits(&wanted.partition, partition, wanted.time_seconds, least)?;
        let entitlements = self.entitlements(&user.name, &wanted.account);
        for ((held, allowance), who) in entitlements.iter().zip(["", "the account "]) {
            let name = if who.is_empty() { &user.name } else { &wanted.account };
            let queued = allowance.max_queued.filter(|&most| held.queued + count > most);
            let limit = queued.map(|most| Limit { noun: "unfinished job", most }).or_else(|| {
                limit_in_the_way(
                    &Held::default(),
                    allowance,
                    least.cpus,
                    u64::from(least.nodes) * u64::from(wanted.gpus),
                )
            });
            if let Some(Limit { noun, most }) = limit {
                let limit = format_count(most, noun);
                return Err(Refusal::Invalid(format!(
                    "{who}{name} may have at most {limit} at once"
                )));
            }
        }
        Ok(())
    }

    fn check_named(&self, wanted: &Resources, need: &Need) -> Result<(), Refusal> {
        if let Some(unknown) =
            wanted.on.iter().chain(&wanted.prefer).find(|name| !self.nodes.contains_key(name))
        {
            return Err(Refusal::NoSuchNode(unknown.clone()));
        }
        let workstations = wanted.on.iter().filter(|name| self.nodes[name].is_workstation).count();
        ensure(need.tasks == 1 || [0, wanted.on.len()].contains(&workstations), || {
            "a job with several tasks cannot mix workstations with managed nodes".into()
        })
    }

    /// What the job would hold on an empty cluster, if it would fit there at all.
    fn least_size(
        &self,
        user: &User,
        wanted: &Resources,
        partition: &Partition,
    ) -> Result<Size, Refusal> {
        let need = Need::of(wanted);
        self.check_named(wanted, &need)?;
        let fit = |node: &Node| need.fit(node.offered(), node.inventory.offered_cpus);
        let allowed = (self.nodes.iter())
            .filter(|(name, node)| partition.has(name) && node.is_allowed(name, user, wanted))
            .map(|(_, node)| node);
        let mut tally = Tally::default();
        if !allowed.clone().any(|node| tally.change(&need, 0, fit(node))) {
            return Err(Refusal::Invalid(match allowed.clone().next() {
                None => self.why_no_node(user, wanted, partition),
                Some(_) => why_never(&need, &allowed.collect::<Vec<_>>()),
            }));
        }
        if let Some(nodes) = need.nodes.filter(|_| !wanted.exclusive) {
            return Ok(Size { nodes, cpus: need.fewest_cpus() });
        }
        let mut offers: Vec<(u32, u32)> =
            allowed.map(|node| (node.inventory.offered_cpus, fit(node))).collect();
        offers.sort_unstable();
        let chosen =
            need.arrange(offers.iter().map(|&(_, fit)| fit).enumerate()).unwrap_or_default();
        let cpus =
            chosen.iter().map(|&(node, tasks)| need.amount(tasks, offers[node].0).cpus as u64);
        Ok(Size { nodes: chosen.len() as u32, cpus: cpus.sum() })
    }

    fn why_no_node(&self, user: &User, wanted: &Resources, partition: &Partition) -> String {
        let named = self.nodes.iter().filter(|(name, _)| {
            let is_named = wanted.on.is_empty() || wanted.on.contains(name);
            partition.has(name) && is_named && !wanted.not_on.contains(name)
        });
        let features = named.clone().map(|(_, node)| &node.inventory.features);
        if self.nodes.is_empty() {
            "the cluster has no nodes yet".into()
        } else if named.count() == 0 {
            let which = match (wanted.on.is_empty(), wanted.not_on.is_empty()) {
                (true, true) => "no nodes",
                (true, false) => "no other nodes",
                (false, _) => "none of those nodes",
            };
            format!("the partition {} has {which}", wanted.partition)
        } else if !features.clone().any(|has| wanted.features.is_subset(has)) {
            let known = listed(features.flatten().collect::<BTreeSet<_>>().into_iter());
            let wanted = listed(wanted.features.iter());
            format!("no node that the job may use has {wanted:.200}; their features are: {known}")
        } else if wanted.workstations && !self.nodes.values().any(|node| node.is_workstation) {
            "the cluster has no workstations".into()
        } else if user.uid == 0 {
            "root's jobs run only on managed nodes with `allow_root_jobs = true` in anthill.toml"
                .into()
        } else if wanted.workstations {
            "none of the nodes that the job may use is a workstation".into()
        } else {
            "it has only workstations to go on, which run only jobs that ask for --workstations"
                .into()
        }
    }
}

/// Names the first thing that the nodes lack.
fn why_never(need: &Need, nodes: &[&Node]) -> String {
    let tasks = need.nodes.map_or(1, |count| need.tasks.div_ceil(count));
    let (cpus, on_one) = (i64::from(tasks) * i64::from(need.cpus), need.amount(tasks, 0));
    let offers = nodes.iter().map(|node| node.offered());
    let wide = offers.clone().filter(|offer| offer.cpus >= cpus);
    let with_gpus = wide.clone().filter(|offer| offer.gpus >= on_one.gpus);
    let fits = nodes.iter().map(|node| need.fit(node.offered(), node.inventory.offered_cpus));
    let size = |bytes: i64| format_size(bytes as u64);
    let (wanted, largest) = match with_gpus.map(|offer| offer.memory_bytes).max() {
        Some(most) if most < on_one.memory_bytes => {
            (format!("{} of memory", size(on_one.memory_bytes)), size(most))
        }
        Some(_) => {
            return match need.nodes {
                Some(count) => format!(
                    "the job needs {count} nodes, but only {} could hold it",
                    fits.filter(|&fit| fit >= tasks).count()
                ),
                None => format!(
                    "the job has {} tasks, but the nodes that it may use have room for {}",
                    need.tasks,
                    fits.map(u64::from).sum::<u64>()
                ),
            };
        }
        None => match wide.map(|offer| offer.gpus).max() {
            Some(most) => (format_count(need.gpus, "GPU"), most.to_string()),
            None => {
                let most = offers.map(|offer| offer.cpus).max().unwrap_or(0);
                (format_count(cpus as u64, "CPU"), most.to_string())
            }
        },
    };
    let each = if need.tasks > 1 { " on one node" } else { "" };
    format!("the job needs {wanted}{each}, but the largest node that it may use has {largest}")
}

fn check_sense(
    JobSpec { resources: wanted, program, array, after, .. }: &JobSpec,
) -> Result<(), Refusal> {
    let memory = [wanted.memory_bytes, wanted.memory_per_cpu_bytes];
    let faults = [
        (program.arguments.is_empty(), "the job has no command"),
        (wanted.cpus == Some(0), "the job must ask for at least one CPU"),
        (wanted.counted_cpus() > MAX_TASKS, "a task may have at most 1,000,000 CPUs"),
        (
            wanted.max_cpus.is_some_and(|most| most < wanted.counted_cpus()),
            "the range of CPUs ends before it starts",
        ),
        (!(1..=MAX_TASKS).contains(&wanted.counted_tasks()), "a job has from 1 to 1,000,000 tasks"),
        (
            wanted.nodes.is_some_and(|nodes| !(1..=wanted.counted_tasks()).contains(&nodes)),
            "the job must have at least one task for each node",
        ),
        (
            memory.iter().flatten().any(|&bytes| bytes < MIN_MEMORY_BYTES),
            "the job must ask for at least 4 MiB of memory",
        ),
        (memory.iter().all(Option::is_some), "ask for memory either on each node or for each CPU"),
        (
            array.as_ref().is_some_and(|array| !array.is_valid()),
            "an array has from 1 to 100,000 tasks",
        ),
        (array.is_some() && program.foreground.is_some(), "an array cannot run in the foreground"),
        (after.len() > MAX_DEPENDENCIES, "a job may wait for at most 10,000 others"),
    ];
    faults.into_iter().try_for_each(|(is_wrong, why)| ensure(!is_wrong, || why.into()))
}

fn check_sizes(JobSpec { name, resources, program, .. }: &JobSpec) -> Result<(), Refusal> {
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
        ("folder's path", program.folder.len(), MAX_PATH_BYTES),
        ("output path", files.map(String::len).max().unwrap_or(0), MAX_PATH_BYTES),
        ("comment", comment.map_or(0, String::len), MAX_PATH_BYTES),
    ];
    sizes.into_iter().try_for_each(|(part, size, limit)| {
        ensure(size <= limit, || {
            format!("the job's {part} is over the limit of {}", format_size(limit as u64))
        })
    })
}
