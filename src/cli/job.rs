//! The options of a job, on the command line and in a script's directives.

use std::collections::BTreeSet;

use anthill_protocol::placement::Kind;
use anthill_protocol::resources::{Array, Dependency, Resources, Signal};
use anthill_protocol::{JobId, Name, hosts, units, validation};
use clap::{Args, value_parser};

use crate::commands::slurm::Extras;

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Job options")]
pub(crate) struct JobOptions {
    /// The job's name [default: the command's]
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// How many nodes to spread its tasks over [default: as few as will do]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) nodes: Option<u32>,
    /// How many tasks, or MPI ranks, it has [default: one on each node]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) tasks: Option<u32>,
    /// CPUs for each task, or a range such as 2-8 to take as many as are free [default: 1]
    #[arg(long, value_name = "N", value_parser = cpu_range)]
    pub(crate) cpus: Option<(u32, Option<u32>)>,
    /// Its memory limit on each node, such as 512M or 4G [default: the partition's]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub(crate) mem: Option<u64>,
    /// The same, for each of its CPUs
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, conflicts_with = "mem")]
    pub(crate) mem_per_cpu: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    pub(crate) gpus: Option<u32>,
    /// Its time limit, such as 90s, 2h30m or 1-12:00:00; a bare number is minutes [default: the partition's]
    #[arg(long, value_name = "LIMIT", value_parser = units::parse_time_limit)]
    pub(crate) time: Option<u64>,
    /// The nodes that it may run on, such as node[01-04],big
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse)]
    pub(crate) on: Vec<BTreeSet<Name>>,
    /// What each of its nodes must have, separated by commas
    #[arg(long, visible_alias = "feature", value_name = "LIST", value_delimiter = ',', value_parser = label)]
    pub(crate) features: Vec<String>,
    /// Run on people's workstations, whose owners come first and can read all of it
    #[arg(long, alias = "workstation")]
    pub(crate) workstations: bool,
    /// What bounds it: cpu, memory, io or communication [default: as in your last job of this name]
    #[arg(long, value_name = "KIND", value_parser = kind)]
    pub(crate) kind: Option<Kind>,
    /// The nodes that it would rather run on
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse)]
    pub(crate) prefer_nodes: Option<BTreeSet<Name>>,
    /// Prefer the nodes on which this job or array wrote most
    #[arg(long, value_name = "ID")]
    pub(crate) near: Option<JobId>,
    /// How long it waits for the nodes that it prefers [default: 5m]
    #[arg(long, value_name = "D", value_parser = super::wait)]
    pub(crate) prefer_wait: Option<u64>,
    /// Take whole nodes
    #[arg(long)]
    pub(crate) exclusive: bool,
    /// [default: the cluster's]
    #[arg(long, value_name = "NAME", value_parser = label)]
    pub(crate) partition: Option<String>,
    /// What it is charged to [default: yours]
    #[arg(long, value_name = "NAME", value_parser = label)]
    pub(crate) account: Option<String>,
    /// Run it in this reservation, as soon as that has begun
    #[arg(long, value_name = "ID", value_parser = JobId::parse_reservation)]
    pub(crate) reservation: Option<JobId>,
    /// Each step doubles or halves its priority; only admins may go above 0
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = value_parser!(i32).range(validation::PRIORITIES))]
    pub(crate) priority: Option<i32>,
    /// Start once these jobs have completed (ok), failed, or ended in any way
    #[arg(long, value_name = "[ok:|failed:|any:]ID", value_parser = Dependency::parse_list)]
    pub(crate) after: Vec<std::vec::Vec<Dependency>>,
    /// Send a signal so long before the time limit, such as USR1@5m; with B:, always to the script
    #[arg(long, value_name = "[B:]SIGNAL[@TIME]", value_parser = warning)]
    pub(crate) signal: Option<(Signal, u64)>,
    /// Send e-mail when it ends, with its findings: to an address, or to `me`
    #[arg(long, value_name = "ADDRESS|me")]
    pub(crate) mail: Option<String>,
    /// Its log, in which %j stands for its id [default: kept for `anthill logs`]
    #[arg(long, value_name = "FILE")]
    pub(crate) output: Option<String>,
}

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Job options")]
pub(crate) struct SubmitOptions {
    #[command(flatten)]
    pub(crate) job: JobOptions,
    /// One job for each index, such as 1-100; with %N, at most N at once
    #[arg(long, value_name = "INDEXES")]
    pub(crate) array: Option<Array>,
    /// Queue it held, until `anthill release`
    #[arg(long)]
    pub(crate) hold: bool,
    /// Run it again if a node falls silent, although it may still be running there
    #[arg(long)]
    pub(crate) requeue: bool,
    /// Never run it again, even if it is preempted
    #[arg(long, conflicts_with = "requeue")]
    pub(crate) no_requeue: bool,
    #[arg(skip)]
    pub(crate) slurm: Option<Extras>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Step options")]
pub(crate) struct StepOptions {
    /// Begin each line of output with its task's rank
    #[arg(long)]
    pub(crate) label: bool,
    /// Let the other tasks go on when one fails
    #[arg(long)]
    pub(crate) keep_going: bool,
    /// Inside a job, share CPUs with other steps instead of waiting for them
    #[arg(long)]
    pub(crate) overlap: bool,
}

impl JobOptions {
    pub(crate) fn hosts(&self) -> BTreeSet<Name> {
        self.on.iter().flatten().cloned().collect()
    }

    pub(crate) fn resources(&self) -> Resources {
        Resources {
            nodes: self.nodes,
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
    /// With `others` for whatever these leave unsaid. Dependencies add up.
    pub(crate) fn or(mut self, others: Self) -> Self {
        let (job, more) = (&mut self.job, others.job);
        macro_rules! fill {
            ($($field:ident)*) => { $(job.$field = job.$field.take().or(more.$field);)* };
        }
        fill!(name nodes tasks cpus gpus time partition account reservation priority signal mail output);
        fill!(kind prefer_nodes near prefer_wait);
        if job.mem.or(job.mem_per_cpu).is_none() {
            fill!(mem mem_per_cpu);
        }
        job.on.extend(more.on.into_iter().take(if job.on.is_empty() { usize::MAX } else { 0 }));
        job.features.extend(more.features.into_iter().take(if job.features.is_empty() {
            usize::MAX
        } else {
            0
        }));
        job.after.extend(more.after);
        job.exclusive |= more.exclusive;
        job.workstations |= more.workstations;
        if !(self.requeue || self.no_requeue) {
            (self.requeue, self.no_requeue) = (others.requeue, others.no_requeue);
        }
        let (array, slurm) = (self.array.or(others.array), self.slurm.or(others.slurm));
        Self { array, slurm, hold: self.hold || others.hold, ..self }
    }
}

/// The name of a partition, an account or a feature, in which case does not count.
pub(crate) fn label(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_ascii_lowercase()).filter(|name| !name.is_empty()).ok_or("write a name")
}

fn kind(text: &str) -> Result<Kind, &'static str> {
    let text = text.to_ascii_lowercase().replace(['/', '-', ' '], "");
    super::rules::named(text.trim_end_matches("bound"))
        .ok_or("write cpu, memory, io or communication")
}

fn cpu_range(text: &str) -> Result<(u32, Option<u32>), &'static str> {
    let count = |text: &str| text.trim().parse().ok().filter(|&count: &u32| count > 0);
    let range = match text.split_once('-') {
        Some((fewest, most)) => {
            count(fewest).zip(count(most)).filter(|(a, b)| a <= b).map(|(a, b)| (a, Some(b)))
        }
        None => count(text).map(|count| (count, None)),
    };
    range.ok_or("write a number above zero, or a range such as 2-8")
}

pub(crate) fn signal(text: &str) -> Result<Signal, &'static str> {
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

/// As in Slurm, a bare number is seconds here, and the default is a minute.
pub(crate) fn warning(text: &str) -> Result<(Signal, u64), String> {
    let (name, notice) = text.split_once('@').unwrap_or((text, "60"));
    let seconds = notice.trim().parse().or_else(|_| units::parse_duration(notice));
    Ok((signal(name)?, seconds.map_err(|error| error.to_string())?))
}
