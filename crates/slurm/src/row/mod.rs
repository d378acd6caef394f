//! Parses one row of `squeue` or `sacct` output. Columns are addressed by their `sacct` names.

pub mod dates;
mod error;
mod gpus;

use anthill_protocol::ids::hosts;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobRecord, JobState, MAX_NAME_BYTES, NodeShare, Outcome, Usage};
use anthill_protocol::{JobId, Name, User, units};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::exit::ExitStatus;
use crate::time::parse_duration;
use dates::{DateError, DateOrder};

pub use crate::job_state::Phase;
pub use error::RowError;

const MAX_TEXT_BYTES: usize = 4096;
/// The texts that Slurm prints for a missing value.
const BLANKS: [&str; 8] =
    ["", "Unknown", "None", "N/A", "(null)", "None assigned", "UNLIMITED", "NOT_SET"];

pub struct SlurmRow<'a> {
    /// The column names, in lower case.
    pub columns: &'a [String],
    pub cells: Vec<String>,
    pub zone: &'a TimeZone,
    pub date_order: DateOrder,
}

type ParseResult<T> = Result<T, RowError>;

fn truncate(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].into()
}

/// Parses a job id: `12`, `12_3`, or `12+1` for a component of a heterogeneous job, which has the
/// next number.
fn number(text: &str) -> Option<u64> {
    let (id, part) = text.split_once('+').unwrap_or((text, "0"));
    let id = id.split_once("_[").map_or(id, |(array, _)| array);
    Some(id.parse::<JobId>().ok()?.to_numeric() + u64::from(part.parse::<u16>().ok()?))
}

/// Parses an integer, which a spreadsheet or a data frame may have saved as `8.0` or `8.00E+00`.
fn whole_number(text: &str) -> Option<u64> {
    // Reject `1.000`, in which the point may be a thousands separator.
    let is_whole =
        |number: &f64| *number >= 0.0 && number.fract() == 0.0 && !text.ends_with(".000");
    text.parse().ok().or_else(|| text.parse().ok().filter(is_whole).map(|it| it as u64))
}

pub(super) fn is_job_or_step(id: &str) -> bool {
    number(id.split_once('.').map_or(id, |(job, _)| job)).is_some()
}

impl SlurmRow<'_> {
    /// Returns the text of the first of these space-separated columns that has a value.
    pub(super) fn text(&self, names: &str) -> Option<&str> {
        names.split(' ').find_map(|name| {
            let place = self.columns.iter().position(|column| column.eq_ignore_ascii_case(name))?;
            let text = self.cells.get(place)?.trim();
            let is_blank = BLANKS.iter().any(|blank| blank.eq_ignore_ascii_case(text));
            (!is_blank || name == "JobName").then_some(text)
        })
    }

    fn value<T>(&self, names: &str, read: impl Fn(&str) -> Option<T>) -> ParseResult<Option<T>> {
        let name = names.split(' ').find(|name| self.text(name).is_some()).unwrap_or(names);
        let value = |text: &str| {
            read(text).ok_or_else(|| RowError::BadValue { column: name.into(), text: text.into() })
        };
        self.text(names).map(value).transpose()
    }

    fn required<T>(&self, names: &str, read: impl Fn(&str) -> Option<T>) -> ParseResult<T> {
        let name = names.split(' ').next().unwrap_or(names);
        self.value(names, read)?.ok_or_else(|| RowError::Missing(name.into()))
    }

    /// If this row is a step, returns its job's id.
    pub(super) fn parent_job_id(&self) -> Option<&str> {
        Some(self.text("JobIDRaw JobID")?.split_once('.')?.0)
    }

    pub fn number(&self) -> ParseResult<u64> {
        self.required("JobIDRaw JobID", number)
    }

    pub fn phase(&self) -> ParseResult<Phase> {
        self.required("State", Phase::parse)
    }

    /// Returns the earlier and the later instant that a time may mean. They differ only in the hour
    /// that a daylight-saving change repeats.
    pub(super) fn instants(&self, name: &str) -> ParseResult<Option<[Timestamp; 2]>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let second = text.parse().ok().filter(|&second: &i64| second >= 100_000_000);
        let exact = second.and_then(|second| Timestamp::from_second(second).ok());
        if let Some(at) = exact.or_else(|| text.parse().ok()) {
            return Ok(Some([at; 2]));
        }
        let fault = |why: &dyn std::fmt::Display| RowError::BadTime {
            column: name.into(),
            text: text.into(),
            why: why.to_string(),
        };
        let local = self.date_order.parse(text).map_err(|why| fault(&why))?;
        let both = self.zone.to_ambiguous_timestamp(local);
        let earlier = both.earlier().map_err(|why| fault(&why))?;
        Ok(Some([earlier, both.later().map_err(|why| fault(&why))?]))
    }

    /// Whether the column is blank or holds a time, even one whose order of day and month is
    /// ambiguous.
    pub(super) fn may_be_time(&self, name: &str) -> bool {
        let is_ambiguous = |text| self.date_order.parse(text) == Err(DateError::Ambiguous);
        self.instants(name).is_ok() || self.text(name).is_some_and(is_ambiguous)
    }

    pub(super) fn instant(&self, name: &str) -> ParseResult<Option<Timestamp>> {
        Ok(self.instants(name)?.map(|[earlier, _]| earlier))
    }

    pub(super) fn seconds(&self, name: &str) -> ParseResult<Option<f64>> {
        self.value(name, parse_duration)
    }

    /// Returns the start and the end. `Elapsed` supplies a missing end, and resolves ambiguous
    /// times.
    pub(super) fn span(&self) -> ParseResult<Option<(Timestamp, Timestamp)>> {
        let starts = self.instants("Start")?;
        let ends = self.instants("End")?;
        let raw = self
            .value("ElapsedRaw", |text| u32::try_from(whole_number(text)?).ok().map(f64::from))?;
        let suspended = self.seconds("Suspended")?.unwrap_or(0.0);
        let lasted = raw.or(self.seconds("Elapsed")?).map(|ran| (ran + suspended) as i64);
        let Some(starts) = starts else { return Ok(None) };
        let after = |start: Timestamp| Timestamp::from_second(start.as_second() + lasted?).ok();
        let ends = ends
            .or(after(starts[0]).map(|end| [end; 2]))
            .ok_or_else(|| RowError::Missing("End".into()))?;
        let spans = starts.into_iter().flat_map(|start| ends.map(|end| (start, end)));
        let elapsed_error = |(start, end): &(Timestamp, Timestamp)| {
            (end.as_second() - start.as_second()).abs_diff(lasted.unwrap_or(0))
        };
        let span = spans.filter(|(start, end)| start <= end).min_by_key(elapsed_error);
        span.map(Some).ok_or(RowError::EndsBeforeStart)
    }

    /// Returns one amount from a TRES list such as `cpu=6,mem=400M,gres/gpu=2`.
    fn resource(&self, name: &str) -> Option<&str> {
        let mut amounts =
            self.text("AllocTRES ReqTRES")?.split(',').filter_map(|it| it.split_once('='));
        Some(amounts.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?.1.trim())
    }

    pub(super) fn count(&self, names: &str) -> ParseResult<Option<u64>> {
        self.value(names, |text| {
            // Slurm abbreviates some counts, as in `2K`.
            if text.ends_with(['K', 'M', 'k', 'm']) {
                return units::parse_size(text).ok();
            }
            whole_number(text)
        })
    }

    /// Parses a size, in which a bare number means bytes.
    pub(super) fn bytes(&self, name: &str) -> ParseResult<Option<u64>> {
        self.value(name, |text| match text.trim_end_matches(char::is_alphabetic).parse::<f64>() {
            Ok(0.0) => Some(0),
            _ => whole_number(text).or(units::parse_size(&text.replace(',', ".")).ok()),
        })
    }

    pub(super) fn cpus(&self) -> ParseResult<u32> {
        let listed = self.resource("cpu").and_then(|cpus| cpus.parse().ok());
        let cpus = self.count("AllocCPUS NCPUS")?.or(listed).unwrap_or(0);
        u32::try_from(cpus).map_err(|_| RowError::TooManyCpus(cpus))
    }

    /// Returns the nodes and their CPU counts. Slurm gives only the total, so the CPUs are spread
    /// evenly.
    pub(super) fn nodes(&self) -> ParseResult<Vec<(Name, u32)>> {
        let names = self.value("NodeList", |text| hosts::parse(&text.replace('_', "-")).ok())?;
        let names = names.unwrap_or_default();
        let cpus = self.cpus()?;
        let count = names.len() as u32;
        Ok(names.into_iter().zip(0..).map(|(name, n)| (name, part(cpus, count, n))).collect())
    }

    /// Returns the memory per node. Before Slurm 21.08, `ReqMem` ended in `n` (per node) or `c`
    /// (per CPU).
    pub(super) fn memory_bytes(&self, nodes: usize) -> ParseResult<Option<u64>> {
        let nodes = nodes.max(1) as u64;
        let whole = self.resource("mem").and_then(|size| units::parse_size(size).ok());
        let asked = self.text("ReqMem").and_then(|text| {
            let size = units::parse_size(text.trim_end_matches(['n', 'c'])).ok()?;
            Some(size.saturating_mul(match text.chars().last() {
                Some('n') => nodes,
                Some('c') => self.cpus().ok()?.into(),
                _ => 1,
            }))
        });
        Ok(whole.or(asked).map(|bytes| bytes / nodes))
    }

    /// Returns the GPUs per node. An allocation lists them only if the site has them in
    /// `AccountingStorageTRES`; otherwise they are derived from the job's request.
    pub(super) fn gpus(&self, nodes: usize) -> u32 {
        let nodes = nodes.max(1) as u32;
        let listed = |names| gpus::count(self.text(names)?);
        let times = |name| self.text(name).and_then(|it| it.parse::<u32>().ok()).unwrap_or(1);
        let in_all = listed("AllocTRES ReqTRES").or_else(|| listed("TresPerJob"));
        let for_tasks = || Some(listed("TresPerTask")?.saturating_mul(times("NTasks")));
        let for_sockets = || Some(listed("TresPerSocket")?.saturating_mul(times("Sockets")));
        let on_each = in_all.or_else(for_tasks).map(|all| all.div_ceil(nodes));
        on_each.or_else(|| listed("TresPerNode")).or_else(for_sockets).unwrap_or(0)
    }

    /// Whether the job has its nodes exclusively. Slurm 26.05 added `Exclusive`, and from that
    /// version most jobs show `OverSubscribe=NO`.
    fn is_exclusive(&self) -> bool {
        match self.text("Exclusive") {
            Some(scope) => ["NODE", "TOPO"].contains(&scope),
            None => matches!(self.text("OverSubscribe"), Some("NO" | "TOPO")),
        }
    }

    pub(super) fn time_limit(&self) -> Option<u64> {
        let raw = || whole_number(self.text("TimelimitRaw")?)?.checked_mul(60);
        self.text("Timelimit").and_then(parse_duration).map(|seconds| seconds as u64).or_else(raw)
    }

    /// Checks that the time limit and the memory request can be parsed, if present.
    pub(super) fn check_limits(&self) -> ParseResult<()> {
        let is_inherited =
            |text: &str| ["partition_limit", "invalid"].contains(&&*text.to_ascii_lowercase());
        self.value("Timelimit", |text| {
            (is_inherited(text) || parse_duration(text).is_some()).then_some(())
        })?;
        let is_size = |text: &str| {
            text.starts_with('0') || units::parse_size(text.trim_end_matches(['n', 'c'])).is_ok()
        };
        self.value("ReqMem", |text| is_size(text).then_some(())).map(drop)
    }

    pub(super) fn exit_status(&self) -> Option<ExitStatus> {
        match self.text("WaitStatus").map(str::parse) {
            Some(Ok(status)) => Some(ExitStatus::from_wait_status(status)),
            _ => ExitStatus::parse(self.text("WaitStatus ExitCode")?),
        }
    }

    /// Returns `TotalCPU`, or else the sum of `UserCPU` and `SystemCPU`, since a file may have either.
    fn cpu_seconds(&self) -> ParseResult<Option<f64>> {
        if let Some(total) = self.seconds("TotalCPU")? {
            return Ok(Some(total));
        }
        let parts = [self.seconds("UserCPU")?, self.seconds("SystemCPU")?];
        Ok(parts.into_iter().flatten().reduce(|user, system| user + system))
    }

    /// Returns the row's usage. `MaxRSS` is for a step's largest task, so it is multiplied by the tasks
    /// per node.
    pub(super) fn usage(&self) -> ParseResult<Usage> {
        let tasks = self.count("NTasks")?.unwrap_or(1).max(1);
        let on_one_node = tasks.div_ceil(self.count("NNodes")?.unwrap_or(tasks).max(1));
        let all =
            |name| Ok::<_, RowError>(self.bytes(name)?.map(|each| each.saturating_mul(tasks)));
        let peak = self.bytes("MaxRSS")?.filter(|&bytes| bytes > 0);
        Ok(Usage {
            cpu_seconds: self.cpu_seconds()?,
            memory_peak_bytes: peak.map(|bytes| bytes.saturating_mul(on_one_node)),
            read_bytes: all("AveDiskRead")?,
            written_bytes: all("AveDiskWrite")?,
            energy_joules: None,
        })
    }

    pub(super) fn user(&self) -> ParseResult<String> {
        self.required("User UID", |name| Some(truncate(name, MAX_NAME_BYTES)))
    }

    pub(super) fn short_text(&self, name: &str) -> String {
        truncate(self.text(name).unwrap_or_default(), MAX_NAME_BYTES)
    }

    /// Builds the record of a mirrored job, without a revision or attempt number.
    pub fn record(&self, state: JobState) -> ParseResult<JobRecord> {
        let number = self.number()?;
        let nodes = if state == JobState::Pending { Vec::new() } else { self.nodes()? };
        let count = self.resource("node").and_then(|n| n.parse().ok()).unwrap_or(1);
        let count = if nodes.is_empty() { count } else { nodes.len() as u32 };
        let cpus = self.cpus()?;
        let memory_bytes = self.memory_bytes(count as usize)?;
        let tasks = (self.count("NTasks")?.unwrap_or(0) as u32).clamp(count, cpus.max(count));
        let resources = Resources {
            nodes: Some(count),
            tasks: Some(tasks),
            cpus: Some((cpus / tasks.max(1)).max(1)),
            memory_bytes,
            gpus: self.gpus(count as usize),
            time_seconds: self.time_limit(),
            exclusive: self.is_exclusive(),
            partition: self.short_text("Partition").to_ascii_lowercase(),
            account: self.short_text("Account").to_ascii_lowercase(),
            ..Resources::default()
        };
        let submitted_at =
            self.instant("Submit")?.ok_or_else(|| RowError::Missing("Submit".into()))?;
        let has_run = !nodes.is_empty();
        let exit = self.exit_status().filter(|_| has_run && state.is_finished());
        let ended_at = self.instant("End")?.filter(|_| state.is_finished());
        let end = ended_at.map(|at| Outcome {
            was_signalled: exit.is_some_and(|exit| exit.signal != 0),
            ..Outcome::unmeasured(state, "", at)
        });
        let shares = nodes.into_iter().zip(0..).map(|((node, cpus), n)| NodeShare {
            node,
            tasks: part(tasks, count, n),
            cpus,
            memory_bytes,
            outcome: end.clone().map(Box::new),
        });
        let uid = self.count("UID")?.map_or(u32::MAX, |uid| uid as u32);
        let user = User { name: self.user()?, uid };
        let long = |name| self.text(name).map(|text| truncate(text, MAX_TEXT_BYTES));
        let reason = (state == JobState::Pending).then(|| match long("Reason") {
            Some(why) => format!("waiting in Slurm's queue: {why}"),
            None => "waiting in Slurm's queue".into(),
        });
        Ok(JobRecord {
            name: self.short_text("JobName"),
            command: long("Command").unwrap_or_default().into(),
            dir: long("WorkDir").unwrap_or_default().into(),
            state,
            shares: shares.collect(),
            exit_code: exit.map(ExitStatus::shell_code),
            reason,
            started_at: self.instant("Start")?.filter(|_| has_run),
            ended_at: ended_at.or(state.is_finished().then_some(submitted_at)),
            slurm_id: long("JobID")
                .filter(|id| id.len() < MAX_TEXT_BYTES)
                .or(Some(number.to_string())),
            ..JobRecord::new(JobId::new(number), user, resources.into(), submitted_at)
        })
    }
}

/// Returns the `n`th share when `whole` is divided as evenly as possible into `parts`.
fn part(whole: u32, parts: u32, n: u32) -> u32 {
    whole / parts + u32::from(n < whole % parts)
}
