//! The options of `anthill update`. They are `submit`'s, but have no defaults, and several take a
//! value that removes what the job had.

use std::collections::BTreeSet;

use anthill_client::job::options::{self, parse_label};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::change::{JobChange, TimeChange};
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::job::licenses::{self, LicenseCounts, ParseLicensesError};
use anthill_protocol::job::placement::WorkloadClass;
use anthill_protocol::job::resources::{Array, Dependency, ParseListError, Signal};
use anthill_protocol::rpc::validation;
use anthill_protocol::{JobId, Name, units};
use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use jiff::Timestamp;

#[derive(Args)]
pub(crate) struct UpdateOptions {
    /// The job, an array's task, or a whole array
    #[arg(value_name = "ID")]
    pub(crate) job: JobId,
    /// The job's name
    #[arg(long)]
    name: Option<String>,
    /// The time limit, a change to it such as +2h or -30m, or `unlimited`
    #[arg(long, value_name = "LIMIT", allow_hyphen_values = true)]
    time: Option<TimeChange>,
    /// How many nodes to spread the tasks over, or a range
    #[arg(long, value_name = "N")]
    nodes: Option<NodeRange>,
    /// The number of tasks
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    tasks: Option<u32>,
    /// CPUs for each task, or a range of them
    #[arg(long, value_name = "N", value_parser = options::parse_cpu_range)]
    cpus: Option<(u32, Option<u32>)>,
    /// The memory limit on each node
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    mem: Option<u64>,
    /// The memory limit for each CPU
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, conflicts_with = "mem")]
    mem_per_cpu: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// The licenses that the job needs, or `none`
    #[arg(long, value_name = "NAME[:N],...", value_parser = parse_licenses)]
    licenses: Option<LicenseCounts>,
    /// The temporary disk space that each node must have
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    tmp: Option<u64>,
    /// The nodes that the job may run on, or `none` to name none
    #[arg(long, value_name = "HOSTS", value_parser = parse_hosts)]
    on: Vec<BTreeSet<Name>>,
    /// The features that each node must have, or `none`
    #[arg(long, alias = "feature", value_name = "LIST", value_delimiter = ',', value_parser = parse_label)]
    features: Vec<String>,
    /// Run on workstations; --workstations=no undoes that
    #[arg(long, alias = "workstation", value_name = "yes|no", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "yes", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    workstations: Option<bool>,
    /// Take whole nodes; --exclusive=no undoes that
    #[arg(long, value_name = "yes|no", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "yes", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    exclusive: Option<bool>,
    /// The job's bottleneck: cpu, memory, io or communication
    #[arg(long, value_parser = options::parse_kind)]
    kind: Option<WorkloadClass>,
    /// The nodes to prefer, or `none`
    #[arg(long, value_name = "HOSTS", value_parser = parse_hosts)]
    prefer_nodes: Option<BTreeSet<Name>>,
    /// The job or array to run near
    #[arg(long, value_name = "ID")]
    near: Option<JobId>,
    /// How long to wait for the preferred nodes
    #[arg(long, value_name = "D", value_parser = options::parse_duration_or_zero)]
    prefer_wait: Option<u64>,
    /// The partition to run in
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    partition: Option<String>,
    /// The account to charge
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    account: Option<String>,
    /// The class of service
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    qos: Option<String>,
    /// The reservation to run in, or `none`
    #[arg(long, value_name = "ID", value_parser = parse_reservation)]
    reservation: Option<ReservationChoice>,
    /// The adjustment to the priority, in place of the current one; only admins may go above 0
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i32).range(validation::PRIORITIES))]
    priority: Option<i32>,
    /// The jobs to wait for, in place of the current ones, or `none`
    #[arg(long, value_name = "[ok:|failed:|any:]ID", value_parser = parse_dependencies)]
    after: Vec<std::vec::Vec<Dependency>>,
    /// The earliest start, such as `tomorrow 9:00` or `now`
    #[arg(long, value_name = "T", value_parser = super::parse_instant)]
    begin: Option<Timestamp>,
    /// The signal to send before the time limit, such as USR1@5m
    #[arg(long, value_name = "[B:]SIGNAL[@TIME]", value_parser = options::parse_warning_signal)]
    signal: Option<(Signal, u64)>,
    /// Who gets e-mail about the job: an address, `me` or `none`
    #[arg(long, value_name = "ADDRESS")]
    mail: Option<String>,
    /// The job's log file
    #[arg(long, value_name = "FILE")]
    pub(crate) output: Option<String>,
    /// How many of an array's jobs may run at once; 0 means any number
    #[arg(long, value_name = "N")]
    throttle: Option<u32>,
    /// The array's own indexes with a new throttle, or the throttle alone, such as %10
    #[arg(long, value_name = "[INDEXES]%N", value_parser = parse_array, conflicts_with = "throttle")]
    pub(crate) array: Option<Array>,
    /// Run the job again if a node stops responding
    #[arg(long)]
    requeue: bool,
    /// Never run the job again
    #[arg(long, conflicts_with = "requeue")]
    no_requeue: bool,
    /// Also hold the job, as `anthill hold` does
    #[arg(long)]
    pub(crate) hold: bool,
    /// Put the job ahead of its user's other waiting jobs in the same account and partition
    #[arg(long)]
    pub(crate) top: bool,
}

/// A reservation, or none. clap would read a bare `Option` as an option with an optional value.
#[derive(Clone, Copy, PartialEq)]
struct ReservationChoice(Option<JobId>);

fn is_none(text: &str) -> bool {
    text.trim().is_empty() || text.trim().eq_ignore_ascii_case("none")
}

fn parse_hosts(text: &str) -> anyhow::Result<BTreeSet<Name>> {
    Ok(if is_none(text) { BTreeSet::new() } else { hosts::parse(text)? })
}

fn parse_reservation(text: &str) -> anyhow::Result<ReservationChoice> {
    Ok(ReservationChoice((!is_none(text)).then(|| JobId::parse_reservation(text)).transpose()?))
}

fn parse_dependencies(text: &str) -> Result<Vec<Dependency>, ParseListError> {
    if is_none(text) { Ok(Vec::new()) } else { Dependency::parse_list(text) }
}

fn parse_licenses(text: &str) -> Result<LicenseCounts, ParseLicensesError> {
    if is_none(text) { Ok(LicenseCounts::new()) } else { licenses::parse_licenses(text) }
}

fn parse_array(text: &str) -> Result<Array, ParseListError> {
    let Some(throttle) = text.trim().strip_prefix('%') else { return text.parse() };
    let throttle = throttle.parse().map_err(|_| ParseListError::Array)?;
    Ok(Array { indexes: BTreeSet::new(), throttle: Some(throttle) })
}

impl UpdateOptions {
    pub(crate) fn change(&self) -> JobChange {
        let features = self.features.iter().filter(|name| !is_none(name)).cloned();
        let mail = |to: &String| if is_none(to) { String::new() } else { to.trim().into() };
        JobChange {
            name: self.name.clone(),
            time: self.time,
            nodes: self.nodes,
            tasks: self.tasks,
            cpus: self.cpus,
            memory_bytes: self.mem,
            memory_per_cpu_bytes: self.mem_per_cpu,
            gpus: self.gpus,
            licenses: self.licenses.clone(),
            tmp_bytes: self.tmp,
            qos: self.qos.clone(),
            on: (!self.on.is_empty()).then(|| self.on.iter().flatten().cloned().collect()),
            features: (!self.features.is_empty()).then(|| features.collect()),
            exclusive: self.exclusive,
            workstations: self.workstations,
            kind: self.kind,
            prefer: self.prefer_nodes.clone(),
            near: self.near,
            prefer_seconds: self.prefer_wait,
            partition: self.partition.clone(),
            account: self.account.clone(),
            reservation: self.reservation.and_then(|choice| choice.0),
            leaves_reservation: self.reservation == Some(ReservationChoice(None)),
            priority: self.priority,
            warning: self.signal,
            mail: self.mail.as_ref().map(mail),
            requeue: (self.requeue || self.no_requeue).then_some(self.requeue),
            not_before: self.begin,
            output: self.output.clone(),
            after: (!self.after.is_empty()).then(|| self.after.concat()),
            throttle: self.array.as_ref().map(|it| it.throttle.unwrap_or(0)).or(self.throttle),
            ..JobChange::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Command;

    use super::*;

    fn long_names<T: Args>() -> BTreeSet<String> {
        let command = T::augment_args(Command::new("test"));
        command.get_arguments().filter_map(|arg| arg.get_long().map(String::from)).collect()
    }

    #[test]
    fn every_option_that_describes_a_submitted_job_can_be_updated() {
        let missing = &long_names::<options::SubmitOptions>() - &long_names::<UpdateOptions>();
        assert_eq!(missing, BTreeSet::new());
    }
}
