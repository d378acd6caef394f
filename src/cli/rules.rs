//! Arguments of the commands that show and change the queue's rules. Omitted options keep their
//! values.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use anthill_client::job::options::parse_named_variant;
use anthill_protocol::Name;
use anthill_protocol::config::budget::{Budget, BudgetPeriod};
use anthill_protocol::config::rules::{
    Account, Algorithm, Enforcement, Limits, Partition, Preemption, QueuePolicy,
};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::time_sharing::Coscheduling;
use anthill_protocol::units::{parse_duration, parse_size, parse_time_limit};
use clap::{Args, Subcommand, value_parser};

use super::qos::{LicenseOptions, QosOptions};

#[derive(Subcommand)]
pub(crate) enum RulesCommand {
    /// List the partitions, or change one
    #[command(alias = "partitions")]
    Partition {
        #[command(subcommand)]
        edit: Option<Edit<PartitionOptions>>,
    },
    /// List the accounts with their usage, or change one
    #[command(alias = "accounts")]
    Account {
        #[command(subcommand)]
        edit: Option<Edit<AccountOptions>>,
    },
    /// Show what is left of each account's budget, and when it will run out
    #[command(alias = "budget")]
    Budgets,
    /// List users' usage, or change a user's shares and limits; `everyone` sets the defaults
    #[command(alias = "users")]
    User {
        #[command(subcommand)]
        edit: Option<Edit<LimitsOptions>>,
    },
    /// List the classes of service, or change one
    Qos {
        #[command(subcommand)]
        edit: Option<Edit<QosOptions>>,
    },
    /// List the licenses with their use, or change one
    #[command(alias = "licenses")]
    License {
        #[command(subcommand)]
        edit: Option<Edit<LicenseOptions>>,
    },
    /// Show or change how the queue is ordered and how reservations are enforced
    Policy {
        #[command(flatten)]
        queue: PolicyOptions,
        #[command(flatten)]
        terms: ReservationPolicyOptions,
    },
}

#[derive(Subcommand)]
pub(crate) enum Edit<Options: Args> {
    /// List all entries (the default)
    List,
    /// Create an entry, or change the given options; `none` lifts a limit or empties a list
    #[command(alias = "add")]
    Set {
        name: String,
        #[command(flatten)]
        options: Options,
    },
    /// Remove an entry
    Remove { name: String },
}

/// An option's value, where the word `none` clears the setting.
#[derive(Clone, PartialEq)]
pub(crate) struct Clearable<T>(Option<T>);

/// Wraps a parser so that it also accepts `none`, `unlimited`, `all` and empty text, which clear
/// the setting.
pub(super) fn or_none<T, E: Display>(
    parse: fn(&str) -> Result<T, E>,
) -> impl Fn(&str) -> anyhow::Result<Clearable<T>> + Clone {
    move |text| match text.trim().to_ascii_lowercase().as_str() {
        "" | "none" | "unlimited" | "all" => Ok(Clearable(None)),
        _ => parse(text)
            .map(|value| Clearable(Some(value)))
            .map_err(|error| anyhow::anyhow!("{error}, or none")),
    }
}

pub(super) fn parse_count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "write a whole number")
}

fn parse_amount(text: &str) -> Result<f64, &'static str> {
    let amount = text.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
    amount.ok_or("write a number that is not negative, such as 5000 or 0.5")
}

fn parse_period(text: &str) -> Result<BudgetPeriod, &'static str> {
    parse_named_variant(text).ok_or("write day, week, month, quarter, year or once")
}

pub(super) fn names(text: &str) -> Result<BTreeSet<String>, &'static str> {
    let names = text.split([',', ';', ' ']).filter(|name| !name.is_empty()).map(str::to_owned);
    Some(names.collect::<BTreeSet<_>>())
        .filter(|names| !names.is_empty())
        .ok_or("write names, separated by commas")
}

/// Stores the option's value in `field`, if the option was given.
pub(super) fn set_if_given<T>(field: &mut Option<T>, to: Option<Clearable<T>>) {
    if let Some(Clearable(value)) = to {
        *field = value;
    }
}

pub(super) fn set_list_if_given<T: Default>(field: &mut T, to: Option<Clearable<T>>) {
    if let Some(Clearable(value)) = to {
        *field = value.unwrap_or_default();
    }
}

#[derive(Args)]
pub(crate) struct PartitionOptions {
    /// The partition's nodes, such as node[01-64], or all
    #[arg(long, value_name = "HOSTS", value_parser = or_none(hosts::parse))]
    nodes: Option<Clearable<BTreeSet<Name>>>,
    /// Make this the partition of jobs that name none
    #[arg(long)]
    default: bool,
    /// A higher tier's jobs go first, and may preempt a lower tier's
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    tier: Option<i32>,
    /// What happens to its jobs when a higher tier needs their resources: off, suspend or requeue
    #[arg(long, value_name = "HOW", value_parser = parse_preemption)]
    preemption: Option<Preemption>,
    /// The time limit of jobs that give none [default: the maximum]
    #[arg(long, value_name = "LIMIT", value_parser = or_none(parse_time_limit))]
    default_time: Option<Clearable<u64>>,
    /// The memory per CPU of jobs that give none
    #[arg(long, value_name = "SIZE", value_parser = or_none(parse_size))]
    default_mem_per_cpu: Option<Clearable<u64>>,
    /// The longest time limit of one job
    #[arg(long, value_name = "LIMIT", value_parser = or_none(parse_time_limit))]
    max_time: Option<Clearable<u64>>,
    /// The most nodes of one job
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_nodes: Option<Clearable<u32>>,
    /// The most CPUs of one job
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_cpus: Option<Clearable<u32>>,
    /// The users who may use the partition; with no users and no accounts, everyone may
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    users: Option<Clearable<BTreeSet<String>>>,
    /// The accounts whose jobs may use the partition
    #[arg(long, value_name = "LIST", value_parser = or_none(|text| names(&text.to_ascii_lowercase())))]
    accounts: Option<Clearable<BTreeSet<String>>>,
    /// How many of its jobs may share a CPU when none is free [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    jobs_per_cpu: Option<u32>,
    /// How jobs that share CPUs take turns: none, explicit or implicit [default: none]
    #[arg(long, value_name = "HOW", value_parser = parse_coscheduling)]
    coscheduling: Option<Coscheduling>,
    /// The longest time slice, such as 100ms or 2s [default: 100ms]
    #[arg(long, value_name = "D", value_parser = parse_milliseconds)]
    slice: Option<u32>,
    /// With coscheduling, the share of time kept for other work on the nodes; jobs have priority in
    /// the rest [default: 0%]
    #[arg(long, value_name = "PERCENT", value_parser = |text: &str| parse_count(text.trim().trim_end_matches('%')))]
    local_share: Option<u32>,
}

impl PartitionOptions {
    pub(crate) fn apply_to(self, partition: &mut Partition) {
        partition.is_default |= self.default;
        partition.tier = self.tier.unwrap_or(partition.tier);
        partition.preemption = self.preemption.unwrap_or(partition.preemption);
        set_list_if_given(&mut partition.nodes, self.nodes);
        set_list_if_given(&mut partition.users, self.users);
        set_list_if_given(&mut partition.accounts, self.accounts);
        set_if_given(&mut partition.default_time_seconds, self.default_time);
        set_if_given(&mut partition.default_memory_per_cpu_bytes, self.default_mem_per_cpu);
        set_if_given(&mut partition.max_time_seconds, self.max_time);
        set_if_given(&mut partition.max_nodes, self.max_nodes);
        set_if_given(&mut partition.max_cpus, self.max_cpus);
        let terms = &mut partition.time_sharing;
        terms.jobs_per_cpu = self.jobs_per_cpu.unwrap_or(terms.jobs_per_cpu);
        terms.coscheduling = self.coscheduling.unwrap_or(terms.coscheduling);
        terms.slice_ms = self.slice.unwrap_or(terms.slice_ms);
        terms.local_percent = self.local_share.unwrap_or(terms.local_percent);
    }
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct AccountOptions {
    /// The account's members; with none, everyone may use it
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    users: Option<Clearable<BTreeSet<String>>>,
    /// The members whose jobs are charged to this account unless they name another
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    default_for: Option<Clearable<BTreeSet<String>>>,
    /// The users who see and may cancel the account's jobs, and who may change its members
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    managers: Option<Clearable<BTreeSet<String>>>,
    /// The CPU-hours that the account's jobs and reservations may hold in each period
    #[arg(long, value_name = "CPU_HOURS", value_parser = or_none(parse_amount))]
    budget: Option<Clearable<f64>>,
    /// When the budget is renewed: day, week, month, quarter or year, or once for never
    /// [default: once]
    #[arg(long, visible_alias = "period", value_name = "PERIOD", value_parser = parse_period)]
    budget_period: Option<BudgetPeriod>,
    /// How many CPUs a GPU counts as in the budget [default: 0]
    #[arg(long, value_name = "W", value_parser = parse_amount)]
    gpu_weight: Option<f64>,
    /// How many CPUs a GiB of memory counts as in the budget [default: 0]
    #[arg(long, value_name = "W", value_parser = parse_amount)]
    memory_weight: Option<f64>,
    #[command(flatten)]
    allowance: LimitsOptions,
}

impl AccountOptions {
    /// Returns the new members, if they are all that these options change.
    pub(crate) fn only_members(&self) -> Option<BTreeSet<String>> {
        let Clearable(members) = self.users.clone()?;
        let alone = Self { users: self.users.clone(), ..Self::default() };
        (*self == alone).then(|| members.unwrap_or_default())
    }

    pub(crate) fn apply_to(self, account: &mut Account) -> anyhow::Result<()> {
        if self.users.is_some() {
            account.added_by_managers.clear();
        }
        if self.managers.is_some() {
            account.manager_uids.clear();
        }
        set_list_if_given(&mut account.users, self.users);
        set_list_if_given(&mut account.default_for, self.default_for);
        set_list_if_given(&mut account.managers, self.managers);
        self.allowance.apply_to(&mut account.allowance);
        if let Some(Clearable(hours)) = self.budget {
            let old = account.budget.unwrap_or_default();
            account.budget = hours.map(|cpu_hours| Budget { cpu_hours, ..old });
        }
        if self.budget_period.is_some() || self.gpu_weight.or(self.memory_weight).is_some() {
            let Some(budget) = &mut account.budget else {
                anyhow::bail!("the account has no budget; give it one with --budget");
            };
            budget.period = self.budget_period.unwrap_or(budget.period);
            budget.gpu_weight = self.gpu_weight.unwrap_or(budget.gpu_weight);
            budget.memory_weight = self.memory_weight.unwrap_or(budget.memory_weight);
        }
        Ok(())
    }
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct LimitsOptions {
    /// The fair-share weight, relative to the shares of others [default: 1]
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    shares: Option<Clearable<u32>>,
    /// The most jobs that may run at once
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_jobs: Option<Clearable<u32>>,
    /// The most CPUs that running jobs may hold in total
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_cpus: Option<Clearable<u32>>,
    /// The most GPUs that running jobs may hold in total
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_gpus: Option<Clearable<u32>>,
    /// The most jobs that may be running or waiting
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_queued: Option<Clearable<u32>>,
    /// The most reservations that have not ended, counting each occurrence
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_reservations: Option<Clearable<u32>>,
    /// The most CPU-hours that may remain in those reservations
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_reserved_cpu_hours: Option<Clearable<u32>>,
}

impl LimitsOptions {
    pub(crate) fn apply_to(self, allowance: &mut Limits) {
        set_if_given(&mut allowance.shares, self.shares);
        set_if_given(&mut allowance.max_jobs, self.max_jobs);
        set_if_given(&mut allowance.max_cpus, self.max_cpus);
        set_if_given(&mut allowance.max_gpus, self.max_gpus);
        set_if_given(&mut allowance.max_queued, self.max_queued);
        set_if_given(&mut allowance.max_reservations, self.max_reservations);
        set_if_given(&mut allowance.max_reserved_cpu_hours, self.max_reserved_cpu_hours);
    }
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct PolicyOptions {
    /// The algorithm: fcfs, easy (fcfs with backfill) or default (priorities with backfill)
    #[arg(long = "policy", visible_alias = "algorithm", value_name = "NAME", value_parser = parse_algorithm)]
    algorithm: Option<Algorithm>,
    /// How many times a job's priority is halved when the job is twice as large [default: 1]
    #[arg(long, value_name = "W", allow_negative_numbers = true)]
    size_weight: Option<f64>,
    /// How many times a job's priority is halved when its owner has used twice as much [default: 1]
    #[arg(long, value_name = "W")]
    fair_share_weight: Option<f64>,
    /// Waiting for this long doubles a job's priority [default: 1d]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    ageing: Option<u64>,
    /// After waiting for this long, a job goes first. One that needs over three quarters of the
    /// cluster does so in a quarter of the time [default: 2d]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    overdue: Option<u64>,
    /// Past usage counts half after this long [default: 7d]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    half_life: Option<u64>,
    /// Whether to separate jobs with the same bottleneck, and pair those with different ones
    /// [default: on]
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    by_kind: Option<bool>,
}

impl PolicyOptions {
    pub(crate) fn applied_to(&self, old: QueuePolicy) -> QueuePolicy {
        QueuePolicy {
            algorithm: self.algorithm.unwrap_or(old.algorithm),
            size_weight: self.size_weight.unwrap_or(old.size_weight),
            fair_share_weight: self.fair_share_weight.unwrap_or(old.fair_share_weight),
            ageing_seconds: self.ageing.unwrap_or(old.ageing_seconds),
            overdue_seconds: self.overdue.unwrap_or(old.overdue_seconds),
            half_life_seconds: self.half_life.unwrap_or(old.half_life_seconds),
            places_by_kind: self.by_kind.unwrap_or(old.places_by_kind),
            ..old
        }
    }
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Reservations and offers")]
pub(crate) struct ReservationPolicyOptions {
    /// What happens to a user who intrudes on a reservation or overstays one: tell, confine or stop
    /// [default: tell]
    #[arg(long, value_name = "HOW", value_parser = parse_enforcement)]
    enforcement: Option<Enforcement>,
    /// The delay between warning that user and confining or stopping them [default: 1m]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    warning: Option<u64>,
    /// Release a reservation that nobody has used after this long [default: none]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    no_show: Option<Clearable<u64>>,
    /// Remind users this long before a reservation starts and ends [default: 15m]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    reminder: Option<Clearable<u64>>,
    /// The longest reservation that anyone but an admin may book [default: 7d]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    max_reservation: Option<Clearable<u64>>,
    /// How far ahead anyone but an admin may book [default: 180d]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    booking_horizon: Option<Clearable<u64>>,
    /// How long a framework may keep an offer [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    offer_timeout: Option<u64>,
    /// Whether users see each other's unfinished jobs, without their private details [default: on]
    #[arg(long, value_name = "on|off", hide_possible_values = true, help_heading = "Privacy")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    public_queue: Option<bool>,
}

impl ReservationPolicyOptions {
    pub(crate) fn applied_to(self, mut policy: QueuePolicy) -> QueuePolicy {
        policy.enforcement = self.enforcement.unwrap_or(policy.enforcement);
        policy.warning_seconds = self.warning.unwrap_or(policy.warning_seconds);
        policy.offer_seconds = self.offer_timeout.unwrap_or(policy.offer_seconds);
        policy.public_queue = self.public_queue.unwrap_or(policy.public_queue);
        set_if_given(&mut policy.no_show_seconds, self.no_show);
        set_if_given(&mut policy.reminder_seconds, self.reminder);
        set_if_given(&mut policy.max_reservation_seconds, self.max_reservation);
        set_if_given(&mut policy.booking_horizon_seconds, self.booking_horizon);
        policy
    }
}

#[derive(Args)]
pub(crate) struct Simulate {
    /// A file in the Standard Workload Format, gzipped or not, or - for standard input
    pub(crate) trace: PathBuf,
    /// The number of processors to simulate [default: the trace's MaxProcs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(crate) procs: Option<u32>,
    #[command(flatten)]
    pub(crate) policy: PolicyOptions,
    /// Write the replayed jobs, with their waits, in the same format
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}

fn parse_algorithm(text: &str) -> Result<Algorithm, &'static str> {
    parse_named_variant(text).ok_or("write fcfs, easy or default")
}

fn parse_preemption(text: &str) -> Result<Preemption, &'static str> {
    parse_named_variant(text).ok_or("write off, suspend or requeue")
}

fn parse_enforcement(text: &str) -> Result<Enforcement, &'static str> {
    parse_named_variant(text).ok_or("write tell, confine or stop")
}

fn parse_coscheduling(text: &str) -> Result<Coscheduling, &'static str> {
    parse_named_variant(text).ok_or("write none, explicit or implicit")
}

fn parse_milliseconds(text: &str) -> Result<u32, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let in_seconds = || parse_duration(&text).ok()?.saturating_mul(1000).try_into().ok();
    let read = text.strip_suffix("ms").map_or_else(in_seconds, |ms| parse_count(ms).ok());
    read.ok_or("write a time such as 100ms or 2s")
}
