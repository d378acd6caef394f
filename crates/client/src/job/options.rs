//! The options of a job, on the command line and in a script's directives.

use std::collections::BTreeSet;

use anthill_executor::step::MpiSupport;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::job::licenses::{LicenseCounts, parse_licenses};
use anthill_protocol::job::placement::WorkloadClass;
use anthill_protocol::job::resources::{Array, Dependency, Resources, Signal};
use anthill_protocol::rpc::validation;
use anthill_protocol::units::{self, UnitError};
use anthill_protocol::{JobId, Name};
use clap::{Args, value_parser};

use super::slurm_extras::SlurmExtras;

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Job options")]
pub struct JobOptions {
    /// The job's name [default: the command's]
    #[arg(long)]
    pub name: Option<String>,
    /// How many nodes to spread the tasks over, or a range such as 2-4 to take as many as are free
    /// [default: as few as possible]
    #[arg(long, value_name = "N")]
    pub nodes: Option<NodeRange>,
    /// The number of tasks, or MPI ranks [default: one on each node]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub tasks: Option<u32>,
    /// CPUs for each task, or a range such as 2-8 to take as many as are free [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_cpu_range)]
    pub cpus: Option<(u32, Option<u32>)>,
    /// The memory limit on each node, such as 512M or 4G [default: the partition's]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub mem: Option<u64>,
    /// The memory limit for each CPU, instead of --mem
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, conflicts_with = "mem")]
    pub mem_per_cpu: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    pub gpus: Option<u32>,
    /// The licenses that the job needs, such as matlab or ansys:4,matlab
    #[arg(long, value_name = "LIST", value_parser = parse_licenses)]
    pub licenses: Option<LicenseCounts>,
    /// Run only on nodes whose disk for temporary files is at least this large
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub tmp: Option<u64>,
    /// The time limit, such as 90s, 2h30m or 1-12:00:00; a bare number is minutes [default: the
    /// partition's]
    #[arg(long, value_name = "LIMIT", value_parser = units::parse_time_limit)]
    pub time: Option<u64>,
    /// The nodes that the job may run on, such as node[01-04],big
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse)]
    pub on: Vec<BTreeSet<Name>>,
    /// Features that each node must have, separated by commas
    #[arg(long, visible_alias = "feature", value_name = "LIST", value_delimiter = ',', value_parser = parse_label)]
    pub features: Vec<String>,
    /// Run on workstations, whose owners have priority and can read all of the job's data
    #[arg(long, alias = "workstation")]
    pub workstations: bool,
    /// The job's bottleneck: cpu, memory, io or communication [default: that of your last job of
    /// this name]
    #[arg(long, value_name = "KIND", value_parser = parse_kind)]
    pub kind: Option<WorkloadClass>,
    /// The nodes to prefer
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse)]
    pub prefer_nodes: Option<BTreeSet<Name>>,
    /// Prefer the nodes on which the given job or array wrote the most data
    #[arg(long, value_name = "ID")]
    pub near: Option<JobId>,
    /// How long to wait for the preferred nodes [default: 5m]
    #[arg(long, value_name = "D", value_parser = parse_duration_or_zero)]
    pub prefer_wait: Option<u64>,
    /// Take whole nodes
    #[arg(long)]
    pub exclusive: bool,
    /// The partition to run in, or several separated by commas to start in whichever has room first
    /// [default: the cluster's]
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    pub partition: Option<String>,
    /// The account to charge [default: yours]
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    pub account: Option<String>,
    /// The class of service, which sets a priority and limits; see `anthill qos` [default: the
    /// cluster's]
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    pub qos: Option<String>,
    /// Run in this reservation, as soon as it has begun
    #[arg(long, value_name = "ID", value_parser = JobId::parse_reservation)]
    pub reservation: Option<JobId>,
    /// Adjust the priority: +1 doubles it and -1 halves it; only admins may go above 0
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = value_parser!(i32).range(validation::PRIORITIES))]
    pub priority: Option<i32>,
    /// Start once these jobs have completed (ok), failed, or ended in any way. started:ID waits
    /// only for a job's start, and started:ID+10m for ten minutes more. With corresponding:ID, each
    /// task of an array waits for the task with the same index in that array
    #[arg(long, value_name = "[ok:|failed:|any:]ID", value_parser = Dependency::parse_list)]
    pub after: Vec<std::vec::Vec<Dependency>>,
    /// Send a signal this long before the time limit, such as USR1@5m; with B:, always to the
    /// script
    #[arg(long, value_name = "[B:]SIGNAL[@TIME]", value_parser = parse_warning_signal)]
    pub signal: Option<(Signal, u64)>,
    /// E-mail the job's findings when it ends: to an address, or to `me`
    #[arg(long, value_name = "ADDRESS|me")]
    pub mail: Option<String>,
    /// The job's log file, in which %j stands for the job id [default: kept for `anthill logs`]
    #[arg(long, value_name = "FILE")]
    pub output: Option<String>,
}

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Job options")]
pub struct SubmitOptions {
    #[command(flatten)]
    pub job: JobOptions,
    /// One job for each index, such as 1-100; with %N, at most N at once
    #[arg(long, value_name = "INDEXES")]
    pub array: Option<Array>,
    /// Hold the job until `anthill release`
    #[arg(long)]
    pub hold: bool,
    /// Run the job again if a node stops responding, although it may still be running there
    #[arg(long)]
    pub requeue: bool,
    /// Never run the job again, even if it is preempted
    #[arg(long, conflicts_with = "requeue")]
    pub no_requeue: bool,
    #[arg(skip)]
    pub slurm: Option<SlurmExtras>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Step options")]
pub struct StepOptions {
    /// Begin each line of output with its task's rank
    #[arg(long)]
    pub label: bool,
    /// Let the other tasks continue when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Inside a job, share CPUs with other steps instead of waiting for them
    #[arg(long)]
    pub overlap: bool,
    /// How MPI's ranks find each other: pmix (the default, for any MPI), pmi2 (MPICH only) or none
    #[arg(long, value_name = "KIND")]
    pub mpi: Option<MpiSupport>,
}

impl JobOptions {
    pub(crate) fn hosts(&self) -> BTreeSet<Name> {
        self.on.iter().flatten().cloned().collect()
    }

    pub(crate) fn resources(&self) -> Resources {
        Resources {
            nodes: self.nodes.map(|range| range.fewest),
            node_range: self.nodes.filter(|range| !range.is_exact()),
            qos: self.qos.clone().unwrap_or_default(),
            licenses: self.licenses.clone().unwrap_or_default(),
            tmp_bytes: self.tmp,
            tasks: self.tasks,
            cpus: self.cpus.map(|(fewest, _)| fewest),
            max_cpus: self.cpus.and_then(|(_, most)| most),
            memory_bytes: self.mem,
            memory_per_cpu_bytes: self.mem_per_cpu,
            gpus: self.gpus.unwrap_or(0),
            time_seconds: self.time,
            on: self.hosts(),
            features: self.features.iter().cloned().collect(),
            exclusive: self.exclusive,
            partition: self.partition.clone().unwrap_or_default(),
            account: self.account.clone().unwrap_or_default(),
            priority: self.priority.unwrap_or(0),
            reservation: self.reservation,
            workstations: self.workstations,
            kind: self.kind,
            prefer: self.prefer_nodes.clone().unwrap_or_default(),
            near: self.near,
            prefer_seconds: self.prefer_wait,
            warning: self.signal,
            mail: self.mail.as_ref().map(|to| to.trim().into()),
            ..Resources::default()
        }
    }
}

impl SubmitOptions {
    /// Fills in the options that are unset from `others`. The dependencies of both are combined.
    pub fn with_defaults(mut self, others: Self) -> Self {
        let job = &mut self.job;
        let more = others.job;
        macro_rules! fill {
            ($($field:ident)*) => { $(job.$field = job.$field.take().or(more.$field);)* };
        }
        fill!(name nodes tasks cpus gpus time partition account reservation priority signal mail output);
        fill!(kind prefer_nodes near prefer_wait qos licenses tmp);
        if job.mem.or(job.mem_per_cpu).is_none() {
            fill!(mem mem_per_cpu);
        }
        if job.on.is_empty() {
            job.on = more.on;
        }
        if job.features.is_empty() {
            job.features = more.features;
        }
        job.after.extend(more.after);
        job.exclusive |= more.exclusive;
        job.workstations |= more.workstations;
        if !(self.requeue || self.no_requeue) {
            self.requeue = others.requeue;
            self.no_requeue = others.no_requeue;
        }
        let array = self.array.or(others.array);
        let slurm = self.slurm.or(others.slurm);
        Self { array, slurm, hold: self.hold || others.hold, ..self }
    }
}

/// Parses the name of a partition, an account or a feature. Such names are case-insensitive.
pub fn parse_label(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_ascii_lowercase()).filter(|name| !name.is_empty()).ok_or("write a name")
}

pub fn parse_kind(text: &str) -> Result<WorkloadClass, &'static str> {
    let text = text.to_ascii_lowercase().replace(['/', '-', ' '], "");
    parse_named_variant(text.trim_end_matches("bound"))
        .ok_or("write cpu, memory, io or communication")
}

pub fn parse_cpu_range(text: &str) -> Result<(u32, Option<u32>), &'static str> {
    let count = |text: &str| text.trim().parse().ok().filter(|&count: &u32| count > 0);
    let range = match text.split_once('-') {
        Some((fewest, most)) => {
            count(fewest).zip(count(most)).filter(|(a, b)| a <= b).map(|(a, b)| (a, Some(b)))
        }
        None => count(text).map(|count| (count, None)),
    };
    range.ok_or("write a number above zero, or a range such as 2-8")
}

pub fn parse_signal(text: &str) -> Result<Signal, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let name = text.strip_prefix("B:").unwrap_or(&text);
    let named =
        format!("SIG{}", name.trim_start_matches("SIG")).parse::<nix::sys::signal::Signal>();
    let number = named
        .ok()
        .map(|signal| signal as i32)
        .or(name.parse().ok().filter(|n| validation::SIGNALS.contains(n)));
    let number = number.ok_or("write a signal such as USR1, TERM or 10")?;
    Ok(Signal { number, to_script: name.len() < text.len() })
}

/// Parses `SIGNAL[@TIME]`. As in Slurm, a bare number is seconds here, and the default is one
/// minute.
pub fn parse_warning_signal(text: &str) -> anyhow::Result<(Signal, u64)> {
    let (name, notice) = text.split_once('@').unwrap_or((text, "60"));
    let seconds = notice.trim().parse().or_else(|_| units::parse_duration(notice));
    Ok((parse_signal(name).map_err(anyhow::Error::msg)?, seconds?))
}

/// Parses a duration that may be zero.
pub fn parse_duration_or_zero(text: &str) -> Result<u64, UnitError> {
    let is_zero = text.trim().trim_end_matches(char::is_alphabetic).parse() == Ok(0_u8);
    if is_zero { Ok(0) } else { units::parse_duration(text) }
}

/// Reduces a clap error to its message and spelling suggestion, without the usage text.
pub fn short_clap_error(message: &str) -> String {
    let (fault, rest) = message.split_once("\n\n").unwrap_or((message, ""));
    let fault: Vec<&str> = fault.trim_start_matches("error: ").lines().map(str::trim).collect();
    let tip = rest
        .lines()
        .filter(|line| line.contains("similar"))
        .find_map(|line| line.split_once("tip: "));
    format!("{}; {}", fault.join(" "), tip.map_or("see --help", |(_, tip)| tip))
}

/// Parses an enum variant by its JSON name, ignoring case.
pub fn parse_named_variant<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_value(parse_label(text).ok()?.into()).ok()
}
