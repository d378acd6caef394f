//! The commands that show and change the queue's rules. Whatever is not named stays as it is.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anthill_protocol::rota::Coscheduling;
use anthill_protocol::rules::{
    Algorithm, Allowance, Enforcement, Partition, Preemption, QueuePolicy,
};
use anthill_protocol::units::{parse_duration, parse_size, parse_time_limit};
use anthill_protocol::{Name, hosts};
use clap::{Args, Subcommand, value_parser};

use super::job::label;

#[derive(Subcommand)]
pub(crate) enum RulesCommand {
    /// List the partitions, or change one
    #[command(alias = "partitions")]
    Partition {
        #[command(subcommand)]
        edit: Option<Edit<PartitionOptions>>,
    },
    /// List the accounts with their use, or change one
    #[command(alias = "accounts")]
    Account {
        #[command(subcommand)]
        edit: Option<Edit<AccountOptions>>,
    },
    /// List users' use, or change a user's shares and limits; `everyone` sets the defaults
    #[command(alias = "users")]
    User {
        #[command(subcommand)]
        edit: Option<Edit<AllowanceOptions>>,
    },
    /// Show how the queue is ordered and how firm reservations are, or change that
    Policy {
        #[command(flatten)]
        queue: PolicyOptions,
        #[command(flatten)]
        terms: TermsOptions,
    },
}

#[derive(Subcommand)]
pub(crate) enum Edit<Options: Args> {
    /// List them, which is the default
    List,
    /// Create it, or change what is named; `none` lifts a limit or empties a list
    #[command(alias = "add")]
    Set {
        name: String,
        #[command(flatten)]
        options: Options,
    },
    /// Remove it
    Remove { name: String },
}

/// A value, or `none`.
#[derive(Clone, PartialEq)]
pub(crate) struct Setting<T>(Option<T>);

pub(super) fn or_none<T, E: ToString>(
    parse: fn(&str) -> Result<T, E>,
) -> impl Fn(&str) -> Result<Setting<T>, String> + Clone {
    move |text| match text.trim().to_ascii_lowercase().as_str() {
        "" | "none" | "unlimited" | "all" => Ok(Setting(None)),
        _ => parse(text)
            .map(|value| Setting(Some(value)))
            .map_err(|error| format!("{}, or none", error.to_string())),
    }
}

fn count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "write a whole number")
}

pub(super) fn names(text: &str) -> Result<BTreeSet<String>, &'static str> {
    let names = text.split([',', ';', ' ']).filter(|name| !name.is_empty()).map(str::to_owned);
    Some(names.collect::<BTreeSet<_>>())
        .filter(|names| !names.is_empty())
        .ok_or("write names, separated by commas")
}

pub(super) fn set<T>(field: &mut Option<T>, to: Option<Setting<T>>) {
    to.into_iter().for_each(|Setting(value)| *field = value);
}

fn set_list<T: Default>(field: &mut T, to: Option<Setting<T>>) {
    to.into_iter().for_each(|Setting(value)| *field = value.unwrap_or_default());
}

#[derive(Args)]
pub(crate) struct PartitionOptions {
    /// Its nodes, such as node[01-64], or all
    #[arg(long, value_name = "HOSTS", value_parser = or_none(hosts::parse))]
    nodes: Option<Setting<BTreeSet<Name>>>,
    /// Make it the partition of jobs that name none
    #[arg(long)]
    default: bool,
    /// A higher tier's jobs go first, and may preempt a lower tier's
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    tier: Option<i32>,
    /// What becomes of its jobs when a higher tier needs their room: off, suspend or requeue
    #[arg(long, value_name = "HOW", value_parser = preemption)]
    preemption: Option<Preemption>,
    /// For jobs that name no time limit [default: the longest]
    #[arg(long, value_name = "LIMIT", value_parser = or_none(parse_time_limit))]
    default_time: Option<Setting<u64>>,
    /// For jobs that name no memory
    #[arg(long, value_name = "SIZE", value_parser = or_none(parse_size))]
    default_mem_per_cpu: Option<Setting<u64>>,
    /// The longest time limit of one job
    #[arg(long, value_name = "LIMIT", value_parser = or_none(parse_time_limit))]
    max_time: Option<Setting<u64>>,
    /// The most nodes of one job
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_nodes: Option<Setting<u32>>,
    /// The most CPUs of one job
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_cpus: Option<Setting<u32>>,
    /// Who may use it; with no users and no accounts, everyone may
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    users: Option<Setting<BTreeSet<String>>>,
    /// The accounts whose jobs may use it
    #[arg(long, value_name = "LIST", value_parser = or_none(|text| names(&text.to_ascii_lowercase())))]
    accounts: Option<Setting<BTreeSet<String>>>,
    /// How many of its jobs may share a CPU when none is free [default: 1]
    #[arg(long, value_name = "N", value_parser = count)]
    jobs_per_cpu: Option<u32>,
    /// How they take turns: none, explicit or implicit [default: none]
    #[arg(long, value_name = "HOW", value_parser = coscheduling)]
    coscheduling: Option<Coscheduling>,
    /// The longest turn, such as 100ms or 2s [default: 100ms]
    #[arg(long, value_name = "D", value_parser = milliseconds)]
    slice: Option<u32>,
    /// With coscheduling, the time kept for other work on its nodes; jobs go first in the rest [default: 0%]
    #[arg(long, value_name = "PERCENT", value_parser = |text: &str| count(text.trim().trim_end_matches('%')))]
    local_share: Option<u32>,
}

impl PartitionOptions {
    pub(crate) fn change(self, partition: &mut Partition) {
        partition.is_default |= self.default;
        partition.tier = self.tier.unwrap_or(partition.tier);
        partition.preemption = self.preemption.unwrap_or(partition.preemption);
        set_list(&mut partition.nodes, self.nodes);
        set_list(&mut partition.users, self.users);
        set_list(&mut partition.accounts, self.accounts);
        set(&mut partition.default_time_seconds, self.default_time);
        set(&mut partition.default_memory_per_cpu_bytes, self.default_mem_per_cpu);
        set(&mut partition.max_time_seconds, self.max_time);
        set(&mut partition.max_nodes, self.max_nodes);
        set(&mut partition.max_cpus, self.max_cpus);
        let terms = &mut partition.time_sharing;
        terms.jobs_per_cpu = self.jobs_per_cpu.unwrap_or(terms.jobs_per_cpu);
        terms.coscheduling = self.coscheduling.unwrap_or(terms.coscheduling);
        terms.slice_ms = self.slice.unwrap_or(terms.slice_ms);
        terms.local_percent = self.local_share.unwrap_or(terms.local_percent);
    }
}

#[derive(Args)]
pub(crate) struct AccountOptions {
    /// Its members; with none, everyone may use it
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    users: Option<Setting<BTreeSet<String>>>,
    #[command(flatten)]
    allowance: AllowanceOptions,
}

impl AccountOptions {
    pub(crate) fn change(self, account: &mut anthill_protocol::rules::Account) {
        set_list(&mut account.users, self.users);
        self.allowance.change(&mut account.allowance);
    }
}

#[derive(Args)]
pub(crate) struct AllowanceOptions {
    /// Its part of the cluster, against the others' shares [default: 1]
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    shares: Option<Setting<u32>>,
    /// The most jobs that may run at once
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_jobs: Option<Setting<u32>>,
    /// The most CPUs that they may hold
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_cpus: Option<Setting<u32>>,
    /// The most GPUs that they may hold
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_gpus: Option<Setting<u32>>,
    /// The most jobs that may be running or waiting
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_queued: Option<Setting<u32>>,
    /// The most reservations that may have yet to end, counting each repeat
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_reservations: Option<Setting<u32>>,
    /// The most CPU-hours that those may have left
    #[arg(long, value_name = "N", value_parser = or_none(count))]
    max_reserved_cpu_hours: Option<Setting<u32>>,
}

impl AllowanceOptions {
    pub(crate) fn change(self, allowance: &mut Allowance) {
        set(&mut allowance.shares, self.shares);
        set(&mut allowance.max_jobs, self.max_jobs);
        set(&mut allowance.max_cpus, self.max_cpus);
        set(&mut allowance.max_gpus, self.max_gpus);
        set(&mut allowance.max_queued, self.max_queued);
        set(&mut allowance.max_reservations, self.max_reservations);
        set(&mut allowance.max_reserved_cpu_hours, self.max_reserved_cpu_hours);
    }
}

#[derive(Args, Default, PartialEq)]
pub(crate) struct PolicyOptions {
    /// fcfs, easy (fcfs with backfill) or default (priorities with backfill)
    #[arg(long = "policy", visible_alias = "algorithm", value_name = "NAME", value_parser = algorithm)]
    algorithm: Option<Algorithm>,
    /// How often a job's priority is halved for being twice as large [default: 1]
    #[arg(long, value_name = "W", allow_negative_numbers = true)]
    size_weight: Option<f64>,
    /// And for its owner having used twice as much [default: 1]
    #[arg(long, value_name = "W")]
    fair_share_weight: Option<f64>,
    /// Waiting for this long doubles a job's priority [default: 1d]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    ageing: Option<u64>,
    /// After waiting for this long, a job goes first [default: 2d]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    overdue: Option<u64>,
    /// Past use counts half after this long [default: 7d]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    half_life: Option<u64>,
    /// Whether jobs that compete are kept apart, and those that complement each other paired [default: on]
    #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new())]
    by_kind: Option<bool>,
}

impl PolicyOptions {
    pub(crate) fn over(&self, old: QueuePolicy) -> QueuePolicy {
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
pub(crate) struct TermsOptions {
    /// What happens to someone who intrudes or overstays: tell, confine or stop [default: tell]
    #[arg(long, value_name = "HOW", value_parser = enforcement)]
    enforcement: Option<Enforcement>,
    /// From telling them to confining or stopping them [default: 1m]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    warning: Option<u64>,
    /// Release a reservation that nobody has used after this long [default: none]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    no_show: Option<Setting<u64>>,
    /// Remind people this long before a start and an end [default: 15m]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    reminder: Option<Setting<u64>>,
    /// The longest reservation that anyone but an admin may book [default: 7d]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    max_reservation: Option<Setting<u64>>,
    /// How far ahead theirs may begin [default: 180d]
    #[arg(long, value_name = "D", value_parser = or_none(parse_duration))]
    booking_horizon: Option<Setting<u64>>,
    /// How long a framework may keep an offer [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    offer_timeout: Option<u64>,
}

impl TermsOptions {
    pub(crate) fn over(self, mut policy: QueuePolicy) -> QueuePolicy {
        policy.enforcement = self.enforcement.unwrap_or(policy.enforcement);
        policy.warning_seconds = self.warning.unwrap_or(policy.warning_seconds);
        policy.offer_seconds = self.offer_timeout.unwrap_or(policy.offer_seconds);
        set(&mut policy.no_show_seconds, self.no_show);
        set(&mut policy.reminder_seconds, self.reminder);
        set(&mut policy.max_reservation_seconds, self.max_reservation);
        set(&mut policy.booking_horizon_seconds, self.booking_horizon);
        policy
    }
}

#[derive(Args)]
pub(crate) struct Simulate {
    /// A file in the Standard Workload Format, gzipped or not, or - for standard input
    pub(crate) trace: PathBuf,
    /// The machine's processors [default: the trace's MaxProcs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(crate) procs: Option<u32>,
    #[command(flatten)]
    pub(crate) policy: PolicyOptions,
    /// Write the replayed jobs, with their waits, in the same format
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}

pub(super) fn named<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_value(label(text).ok()?.into()).ok()
}

fn algorithm(text: &str) -> Result<Algorithm, &'static str> {
    named(text).ok_or("write fcfs, easy or default")
}

fn preemption(text: &str) -> Result<Preemption, &'static str> {
    named(text).ok_or("write off, suspend or requeue")
}

fn enforcement(text: &str) -> Result<Enforcement, &'static str> {
    named(text).ok_or("write tell, confine or stop")
}

fn coscheduling(text: &str) -> Result<Coscheduling, &'static str> {
    named(text).ok_or("write none, explicit or implicit")
}

fn milliseconds(text: &str) -> Result<u32, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let in_seconds = || parse_duration(&text).ok()?.saturating_mul(1000).try_into().ok();
    let read = text.strip_suffix("ms").map_or_else(in_seconds, |ms| count(ms).ok());
    read.ok_or("write a time such as 100ms or 2s")
}
