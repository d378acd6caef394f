//! Checks the range of each value in a request, in one place for every interface.
//!
//! A collector validates a request before proposing it, and never while applying a log entry.
//! Otherwise, replaying a log that an older release accepted could produce a different state.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use jiff::Timestamp;

use super::request::{AdminRequest, ApiError, JobAction, Request};
use crate::api::credentials::MAX_TOKEN_NAME_BYTES;
use crate::api::steps::MAX_JOBS_PER_STEP_QUERY;
use crate::api::utilization::JobSizeQuery;
use crate::config::rules::RuleChange;
use crate::config::settings::{Setting, SettingsChange};
use crate::job::change::JobChange;
use crate::job::resources::{Resources, Signal};
use crate::job::{JobSpec, Program, pattern};
use crate::units::MAX_DURATION_SECONDS;

pub const PRIORITIES: RangeInclusive<i64> = -1000..=1000;
/// The most that changes to the rules may take if they are made at once. They form one entry of Raft's
/// log, which must fit in a message together with the entries before it.
const MAX_RULE_CHANGES_BYTES: usize = 8 << 20;
pub const SIGNALS: RangeInclusive<i32> = 1..=64;
/// The most rows that a usage report can rank.
pub const MAX_TOP_ROWS: usize = 50_000;
const MAX_EXTRA_TABLES: usize = 8;
/// The limit on each of the texts that a job only carries for Slurm's commands to show.
const MAX_SLURM_TEXT_BYTES: usize = 4096;

/// A value that is out of range. Messages name fields as they appear in JSON.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidValue {
    #[error("`{0}` must be from one second to 100 years")]
    Duration(&'static str),
    #[error("`{0}` must be at most 100 years")]
    Delay(&'static str),
    #[error("`{0}` must be below 8 EiB")]
    Size(&'static str),
    #[error("`priority` must be from -1000 to 1000")]
    Priority,
    #[error("a signal's number is from 1 to 64")]
    Signal,
    #[error("`{0}` cannot be empty")]
    Empty(&'static str),
    #[error("`{0}` cannot hold a NUL character")]
    Nul(&'static str),
    #[error("{0:?} cannot be the name of an environment variable")]
    VariableName(String),
    #[error("{0:?} is not a valid user name")]
    UserName(String),
    #[error("the array's tasks would overwrite each other's log; put %j or %a in --output")]
    SharedLog,
    #[error("a job's log cannot be {0}; `anthill run` shows output as it comes")]
    LogIsStream(String),
    #[error("a credential for a list of hosts (--hosts) cannot also replace a machine (--replace)")]
    ReplaceWithHosts,
    #[error("`top` can be at most {MAX_TOP_ROWS}; leave it out and sort by key to get every row")]
    TooManyTopRows,
    #[error("pages reach only the first {MAX_TOP_ROWS} rows; download the report to get every row")]
    PageTooFar,
    #[error("a usage report can have at most {MAX_EXTRA_TABLES} extra tables")]
    TooManyTables,
    #[error("`{0}` can be at most {MAX_SLURM_TEXT_BYTES} bytes long")]
    TooLong(&'static str),
    #[error("the range ends before it starts")]
    BackwardRange,
    #[error("one request may ask for the steps of at most {MAX_JOBS_PER_STEP_QUERY} jobs")]
    TooManyJobsForSteps,
    #[error("a token's name must be one line of 1 to {MAX_TOKEN_NAME_BYTES} bytes")]
    TokenName,
    #[error("changes to the rules that are made at once may take at most 8 MiB")]
    TooManyRuleChanges,
}

impl From<InvalidValue> for ApiError {
    fn from(error: InvalidValue) -> Self {
        Self::Invalid(error.to_string())
    }
}

type Checked = Result<(), InvalidValue>;

fn require(holds: bool, otherwise: InvalidValue) -> Checked {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn duration(field: &'static str, seconds: impl Into<Option<u64>>) -> Checked {
    let is_in_range =
        seconds.into().is_none_or(|seconds| (1..=MAX_DURATION_SECONDS).contains(&seconds));
    require(is_in_range, InvalidValue::Duration(field))
}

/// Checks a duration that may be zero.
fn delay(field: &'static str, seconds: Option<u64>) -> Checked {
    require(
        seconds.is_none_or(|seconds| seconds <= MAX_DURATION_SECONDS),
        InvalidValue::Delay(field),
    )
}

fn size(field: &'static str, bytes: Option<u64>) -> Checked {
    require(bytes.is_none_or(|bytes| bytes < i64::MAX as u64), InvalidValue::Size(field))
}

fn signal(signal: Signal) -> Checked {
    require(SIGNALS.contains(&signal.number), InvalidValue::Signal)
}

/// Rejects NUL, at which the kernel would cut off an argument, variable or path.
fn no_nul(field: &'static str, text: &[u8]) -> Checked {
    require(!text.contains(&0), InvalidValue::Nul(field))
}

fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}

/// Rejects names that contain a list separator. The command line splits lists at these characters,
/// so such a name is a mistyped list.
fn user_names(names: &BTreeSet<String>) -> Checked {
    match names.iter().find(|name| name.is_empty() || name.contains([',', ';', ' '])) {
        Some(name) => Err(InvalidValue::UserName(excerpt(name))),
        None => Ok(()),
    }
}

fn resources(wanted: &Resources) -> Checked {
    duration("time_seconds", wanted.time_seconds)?;
    delay("prefer_wait_seconds", wanted.prefer_seconds)?;
    size("memory_bytes", wanted.memory_bytes)?;
    size("tmp_bytes", wanted.tmp_bytes)?;
    size("memory_per_cpu_bytes", wanted.memory_per_cpu_bytes)?;
    require(PRIORITIES.contains(&wanted.priority.into()), InvalidValue::Priority)?;
    if let Some(slurm) = &wanted.slurm {
        for (field, text) in [("extra", &slurm.extra), ("mail_user", &slurm.mail_user)] {
            let fits = text.as_ref().is_none_or(|text| text.len() <= MAX_SLURM_TEXT_BYTES);
            require(fits, InvalidValue::TooLong(field))?;
        }
    }
    if let Some((warning, notice_seconds)) = wanted.warning {
        signal(warning)?;
        delay("signal", Some(notice_seconds))?;
    }
    Ok(())
}

/// Rejects a log path that would refer to one of the supervisor's own file descriptors.
pub fn log_path(path: &Path) -> Checked {
    let streams = ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self"];
    if streams.iter().any(|stream| path.starts_with(stream)) {
        return Err(InvalidValue::LogIsStream(excerpt(&path.to_string_lossy())));
    }
    Ok(())
}

fn program(program: &Program) -> Checked {
    if let Some(script) = &program.script {
        require(!script.trim_ascii().is_empty(), InvalidValue::Empty("script"))?;
    }
    no_nul("folder", program.dir.as_bytes())?;
    for argument in &program.arguments {
        no_nul("command", argument.as_bytes())?;
    }
    for (name, value) in &program.environment {
        no_nul("environment", name.as_bytes())?;
        no_nul("environment", value.as_bytes())?;
        // A variable's name may contain `=` only as its first character.
        if name.as_bytes().get(1..).is_none_or(|rest| rest.contains(&b'=')) {
            return Err(InvalidValue::VariableName(excerpt(&name.to_string_lossy())));
        }
    }
    for log in program.output.iter().chain(&program.errors) {
        require(!log.is_empty(), InvalidValue::Empty("output"))?;
        no_nul("output", log.as_bytes())?;
        log_path(&Path::new(&program.dir).join(log))?;
    }
    Ok(())
}

/// Validates a job's values. The scheduler decides separately whether the job fits the cluster and
/// its limits.
pub fn job(spec: &JobSpec) -> Checked {
    resources(&spec.resources)?;
    program(&spec.program)?;
    spec.after.iter().try_for_each(|one| delay("after", one.delay_seconds))?;
    let has_many_tasks = spec.array.as_ref().is_some_and(|array| array.indexes.len() > 1);
    let is_shared = |path: &String| !pattern::has_placeholder(path, "ja") && path != "/dev/null";
    // An array's tasks would overwrite each other's output in a shared log. That is allowed only in
    // a job written for Slurm, because Slurm allows it and the script may intend it.
    if has_many_tasks && spec.resources.slurm.is_none() && spec.program.output.iter().any(is_shared)
    {
        return Err(InvalidValue::SharedLog);
    }
    Ok(())
}

fn job_change(change: &JobChange) -> Checked {
    require(!change.is_empty(), InvalidValue::Empty("change"))?;
    let is_blank = |name: &String| name.trim().is_empty();
    require(!change.name.iter().any(is_blank), InvalidValue::Empty("name"))?;
    no_nul("name", change.name.as_deref().unwrap_or_default().as_bytes())?;
    let seconds = change.time.and_then(|mut time| time.seconds_mut().copied());
    duration("time_seconds", seconds)?;
    change.after.iter().flatten().try_for_each(|one| delay("after", one.delay_seconds))?;
    require(change.nodes.is_none_or(|it| it.fewest <= it.most), InvalidValue::BackwardRange)?;
    // Check the other values by applying them to an empty request. The time limit and the comment
    // are left out, because they cannot be applied to one.
    let absolute = JobChange { time: None, comment: None, ..change.clone() };
    resources(&absolute.applied_to(&Resources::default()).unwrap_or_default())
}

/// Validates the values of a change to the queue's rules.
pub fn rule_change(rule_change: &RuleChange) -> Checked {
    match rule_change {
        RuleChange::Policy(policy) => {
            duration("ageing_seconds", policy.ageing_seconds)?;
            duration("overdue_seconds", policy.overdue_seconds)?;
            duration("max_reservation_seconds", policy.max_reservation_seconds)?;
            duration("booking_horizon_seconds", policy.booking_horizon_seconds)?;
            duration("half_life_seconds", policy.half_life_seconds)
        }
        RuleChange::Partition(_, Some(partition)) => {
            duration("default_time_seconds", partition.default_time_seconds)?;
            duration("max_time_seconds", partition.max_time_seconds)?;
            size("default_memory_per_cpu_bytes", partition.default_memory_per_cpu_bytes)?;
            user_names(&partition.users)
        }
        RuleChange::Account(_, Some(account)) => {
            user_names(&account.users).and(user_names(&account.default_for))
        }
        RuleChange::Members(_, users) => user_names(users),
        RuleChange::Qos(_, Some(qos)) => {
            duration("max_time_seconds", qos.max_time_seconds)?;
            require(PRIORITIES.contains(&qos.priority.into()), InvalidValue::Priority)?;
            user_names(&qos.users)
        }
        RuleChange::Qos(_, None)
        | RuleChange::License(..)
        | RuleChange::Partition(_, None)
        | RuleChange::Account(_, None)
        | RuleChange::User(..) => Ok(()),
    }
}

fn change(change: &SettingsChange, now: Timestamp) -> Checked {
    match change {
        SettingsChange::Set(Setting::Retention(seconds)) => duration("retention_seconds", *seconds),
        SettingsChange::Set(Setting::RollupRetention(seconds)) => {
            duration("rollup_retention_seconds", *seconds)
        }
        SettingsChange::Set(Setting::NodeTimeout(seconds)) => {
            duration("node_timeout_seconds", *seconds)
        }
        SettingsChange::Set(Setting::CertificateLifetime(seconds)) => {
            duration("certificate_lifetime_seconds", *seconds)
        }
        SettingsChange::Set(Setting::ReactionCap(cap)) => {
            duration("period_seconds", cap.period_seconds)
        }
        SettingsChange::Invite { hosts, replaces, lifetime_seconds, .. } => {
            duration("lifetime_seconds", *lifetime_seconds)?;
            let is_empty = hosts.as_ref().is_some_and(BTreeSet::is_empty);
            require(!is_empty, InvalidValue::Empty("hosts"))?;
            require(hosts.is_none() || !replaces, InvalidValue::ReplaceWithHosts)
        }
        SettingsChange::Silence(silence) => {
            delay("until", u64::try_from(silence.until.duration_since(now).as_secs()).ok())
        }
        _ => Ok(()),
    }
}

fn rule_changes(all: &[RuleChange]) -> Checked {
    all.iter().try_for_each(rule_change)?;
    let bytes = crate::encoding::codec::encode(&all).len();
    require(bytes <= MAX_RULE_CHANGES_BYTES, InvalidValue::TooManyRuleChanges)
}

impl Request {
    /// Rejects values that are out of range regardless of the cluster's state.
    pub fn validate(&self, now: Timestamp) -> Checked {
        match self {
            Self::Submit { spec, .. } | Self::DryRun(spec) => job(spec),
            Self::UpdateJob { change, .. } => job_change(change),
            Self::Act { action: JobAction::Signal(sent), .. } => signal(*sent),
            Self::Administer { order: AdminRequest::Rule(order), .. } => rule_change(order),
            Self::Administer { order: AdminRequest::Rules(all), .. } => rule_changes(all),
            Self::Administer { order: AdminRequest::Change(order), .. } => change(order, now),
            Self::Token { lifetime_seconds, name, .. } => {
                let is_plain = |name: &str| {
                    (1..=MAX_TOKEN_NAME_BYTES).contains(&name.len())
                        && !name.contains(char::is_control)
                };
                require(name.as_deref().is_none_or(is_plain), InvalidValue::TokenName)?;
                duration("lifetime_seconds", *lifetime_seconds)
            }
            Self::Steps(jobs) => {
                require(jobs.len() <= MAX_JOBS_PER_STEP_QUERY, InvalidValue::TooManyJobsForSteps)
            }
            Self::SignalStep { signal, .. } => {
                require(signal.number.is_none_or(|it| SIGNALS.contains(&it)), InvalidValue::Signal)
            }
            Self::Timeline(period)
            | Self::Utilization(period)
            | Self::JobSizes(JobSizeQuery { period, .. }) => {
                require(period.start < period.end, InvalidValue::BackwardRange)
            }
            Self::Query(query) => duration("interval", query.interval_seconds),
            Self::StackReport { selection, .. } => {
                let range = selection.from.zip(selection.to);
                require(range.is_none_or(|(from, to)| from <= to), InvalidValue::BackwardRange)
            }
            Self::Usage(query) | Self::Hotspots(query) => {
                let end = query.page.as_ref().map(|page| page.end);
                require(end <= Some(MAX_TOP_ROWS), InvalidValue::PageTooFar)?;
                require(query.extra_tables.len() <= MAX_EXTRA_TABLES, InvalidValue::TooManyTables)?;
                require(query.top <= Some(MAX_TOP_ROWS), InvalidValue::TooManyTopRows)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{parse_duration, parse_time_limit};

    fn check(wanted: Resources) -> Checked {
        job(&JobSpec { resources: wanted, ..JobSpec::default() })
    }

    #[test]
    fn a_duration_is_accepted_exactly_when_the_command_line_accepts_it() {
        for seconds in [0, 1, MAX_DURATION_SECONDS, MAX_DURATION_SECONDS + 1, u64::MAX] {
            let typed = format!("{seconds}s");
            let limit = check(Resources { time_seconds: Some(seconds), ..Resources::default() });
            assert_eq!(limit.is_ok(), parse_time_limit(&typed).is_ok(), "{seconds}");
            let setting =
                change(&SettingsChange::Set(Setting::NodeTimeout(seconds)), Timestamp::now());
            assert_eq!(setting.is_ok(), parse_duration(&typed).is_ok(), "{seconds}");
        }
    }

    #[test]
    fn one_request_may_ask_for_the_steps_of_200_jobs() {
        let is_accepted = |count| {
            Request::Steps(vec![crate::ids::JobId::new(1); count])
                .validate(Timestamp::now())
                .is_ok()
        };
        assert_eq!([200, 201].map(is_accepted), [true, false]);
    }

    #[test]
    fn a_priority_must_be_within_plus_or_minus_1000() {
        let is_accepted = |priority| check(Resources { priority, ..Resources::default() }).is_ok();
        let priorities = [i32::MIN, -1001, -1000, 1000, 1001];
        assert_eq!(priorities.map(is_accepted), [false, false, true, true, false]);
    }

    #[test]
    fn a_jobs_extra_text_is_accepted_up_to_its_limit() {
        let is_accepted = |bytes| {
            let extra = Some("x".repeat(bytes));
            let slurm = crate::job::slurm::SlurmCompat { extra, ..Default::default() };
            check(Resources { slurm: Some(slurm.into()), ..Resources::default() }).is_ok()
        };
        assert_eq!(
            [MAX_SLURM_TEXT_BYTES, MAX_SLURM_TEXT_BYTES + 1].map(is_accepted),
            [true, false]
        );
    }

    #[test]
    fn changes_to_the_rules_that_are_made_at_once_take_up_to_8_mib() {
        let check = |bytes| rule_changes(&[RuleChange::User("u".repeat(bytes), None)]);
        assert_eq!(check(MAX_RULE_CHANGES_BYTES - 100), Ok(()));
        assert_eq!(check(MAX_RULE_CHANGES_BYTES), Err(InvalidValue::TooManyRuleChanges));
    }

    #[test]
    fn a_usage_report_ranks_up_to_its_limit() {
        use crate::api::usage::{TableQuery, UsageOrder, UsageQuery};
        let is_accepted = |query| Request::Usage(query).validate(Timestamp::now()).is_ok();
        let ends = [None, Some(MAX_TOP_ROWS), Some(MAX_TOP_ROWS + 1)];
        let ranked = ends.map(|top| UsageQuery { top, ..Default::default() });
        assert_eq!(ranked.map(is_accepted), [true, true, false]);
        let paged =
            ends.map(|end| UsageQuery { page: end.map(|end| 0..end), ..Default::default() });
        assert_eq!(paged.map(is_accepted), [true, true, false]);
        let table = TableQuery {
            by: Default::default(),
            sort: UsageOrder::Key,
            top: 1,
            requires_finding: false,
        };
        let with_tables =
            |count| UsageQuery { extra_tables: vec![table; count], ..Default::default() };
        assert_eq!([8, 9].map(with_tables).map(is_accepted), [true, false]);
    }
}
