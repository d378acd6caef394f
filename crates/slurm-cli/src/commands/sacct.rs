//! `sacct`, which lists jobs and their steps.

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_client::terminal::output::note;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::JobState;
use anthill_slurm::CLUSTER;
use anthill_slurm::exit::ExitStatus;
use anthill_slurm::size::format_size;
use anthill_slurm::time::{cpu_time, format_instant, long_time, parse_instant};
use anyhow::{Result, bail};

use super::step_rows::{self, BATCH, NamedSteps, StepRow};
use crate::args::getopt::{self, ParsedOption};
use crate::cluster::current_user_name;
use crate::format::columns::{FieldOf, TableLayout, field};
use crate::format::print;
use crate::job_row::{self, JobRow, non_empty_or};
use crate::json;
use crate::selection::JobSelection;

const OPTIONS: &str = "accounts,A= allclusters,L allocations,X allusers,a array brief,b delimiter= \
    duplicates,D endtime,E= fields= format,o= helpformat,e json? jobs,j= long,l name= noconvert nodelist,N= \
    noheader,n parsable,p parsable2,P partition,r= qos,q= starttime,S= state,s= uid= units= user,u=";
const DEFAULT_FORMAT: &str = "jobid,jobname,partition,account,alloccpus,state,exitcode";
const BRIEF_FORMAT: &str = "jobid,state,exitcode";
const LONG_FORMAT: &str = "jobid,jobidraw,jobname,partition,maxrss,ntasks,alloccpus,elapsed,state,exitcode,\
    reqmem,consumedenergy,maxdiskread,maxdiskwrite,reqtres,alloctres";

struct Row {
    /// The job or, in a step's row, the step described as a job.
    job: JobRow,
    step: Option<Box<StepRow>>,
    /// The worst exit status of the job's numbered steps.
    derived_exit: ExitStatus,
    /// The unit for sizes, as a power of 1024, if `--units` gave one.
    unit: Option<usize>,
}

const UNITS: &str = " KMGTP";

impl Row {
    fn job_only(&self, text: impl ToString) -> String {
        if self.step.is_some() { String::new() } else { text.to_string() }
    }

    fn with_step(&self, id: String) -> String {
        match &self.step {
            Some(step) => format!("{id}.{}", step.label),
            None => id,
        }
    }

    fn size(&self, bytes: u64, otherwise: impl Fn(u64) -> String) -> String {
        let Some(power) = self.unit else { return otherwise(bytes) };
        let count = format!("{:.2}", bytes as f64 / 1024_f64.powi(power as i32));
        format!("{}{}", count.strip_suffix(".00").unwrap_or(&count), &UNITS[power..=power])
    }

    /// Formats a measured size. Only a step's row shows these.
    fn used(&self, bytes: Option<u64>) -> String {
        let bytes = bytes.filter(|_| self.step.is_some());
        bytes.map_or(String::new(), |bytes| self.size(bytes, |bytes| format!("{}K", bytes >> 10)))
    }

    fn tres(&self) -> String {
        let mut tres = self.job.tres();
        tres.retain(|amount| !(self.step.is_some() && amount.starts_with("billing")));
        tres.sort();
        tres.join(",")
    }

    fn state(&self) -> String {
        self.step.as_ref().map_or_else(|| self.job.state_name(), |step| step.state_name())
    }

    fn exit(&self) -> String {
        self.step.as_ref().map_or_else(|| self.job.exit(), |step| step.exit()).to_string()
    }

    fn cpu_seconds_held(&self) -> u64 {
        self.job.seconds() * self.job.cpus()
    }

    fn limit(&self, shown: fn(u64) -> String) -> String {
        self.job_only(self.job.requested.time_seconds.map_or("UNLIMITED".into(), shown))
    }

    fn energy(&self) -> String {
        self.job.usage.energy_joules.map_or(String::new(), |joules| format!("{joules:.0}"))
    }
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<Row>] = &[
    field("account", "Account", 10, |row| row.job.account.clone()),
    field("alloccpus", "AllocCPUS", 10, |row| row.job.cpus().to_string()),
    field("allocnodes", "AllocNodes", 10, |row| row.job.nodes.len().to_string()),
    field("alloctres", "AllocTRES", 10, |row| if row.job.nodes.is_empty() { String::new() } else { row.tres() }),
    field("avecpu", "AveCPU", 10, |row| row.step.as_ref().and_then(|step| step.mean_cpu_seconds()).map_or(String::new(), long_time)),
    field("averss", "AveRSS", 10, |row| row.used(row.step.as_ref().and_then(|step| step.mean_rss_bytes))),
    field("cluster", "Cluster", 10, |row| row.job.origin.as_ref().map_or(CLUSTER, |it| &it.cluster).into()),
    field("comment", "Comment", 14, |row| row.job_only(row.job.comment())),
    field("constraints", "Constraints", 19, |row| row.job_only(row.job.features().replace("(null)", ""))),
    field("consumedenergy", "ConsumedEnergy", 14, Row::energy),
    field("consumedenergyraw", "ConsumedEnergyRaw", 17, Row::energy),
    field("cputime", "CPUTime", 10, |row| long_time(row.cpu_seconds_held())),
    field("cputimeraw", "CPUTimeRAW", 10, |row| row.cpu_seconds_held().to_string()),
    field("derivedexitcode", "DerivedExitCode", 15, |row| row.job_only(row.derived_exit)),
    field("elapsed", "Elapsed", 10, |row| long_time(row.job.seconds())),
    field("elapsedraw", "ElapsedRaw", 10, |row| row.job.seconds().to_string()),
    field("eligible", "Eligible", 19, |row| format_instant(row.job.requested.not_before.max(Some(row.job.submitted_at)), "")),
    field("end", "End", 19, |row| format_instant(row.job.ended_at, "Unknown")),
    field("exitcode", "ExitCode", 8, Row::exit),
    field("gid", "GID", 6, |row| row.job_only(&row.job.owner()[1])),
    field("group", "Group", 9, |row| row.job_only(&row.job.owner()[2])),
    field("jobid", "JobID", -12, |row| row.with_step(row.job.display_id())),
    field("jobidraw", "JobIDRaw", -12, |row| row.with_step(row.job.raw_id())),
    field("jobname", "JobName", 10, |row| row.job.name.clone()),
    field("maxdiskread", "MaxDiskRead", 12, |row| row.used(row.job.usage.read_bytes)),
    field("maxdiskwrite", "MaxDiskWrite", 12, |row| row.used(row.job.usage.written_bytes)),
    field("maxrss", "MaxRSS", 10, |row| row.used(row.step.as_ref().and_then(|step| step.max_rss_bytes))),
    field("ncpus", "NCPUS", 10, |row| row.job.cpus().to_string()),
    field("nnodes", "NNodes", 8, |row| row.job.requested.nodes.to_string()),
    field("nodelist", "NodeList", 15, |row| non_empty_or(row.job.node_list(), "None assigned")),
    field("ntasks", "NTasks", 8, |row| if row.step.is_some() { row.job.requested.tasks.to_string() } else { String::new() }),
    field("partition", "Partition", 10, |row| row.job_only(&row.job.partition)),
    field("qos", "QOS", 10, |row| row.job_only(job_row::qos_name(&row.job))),
    field("reason", "Reason", 22, |row| row.job_only(if row.job.state.is_finished() { "None".into() } else { row.job.reason_name() })),
    field("reqcpus", "ReqCPUS", 8, |row| (u64::from(row.job.requested.tasks) * u64::from(row.job.requested.cpus_per_task)).to_string()),
    field("reqmem", "ReqMem", 10, |row| row.job_only(row.job.memory_bytes().map_or(String::new(), |all| row.size(all, format_size)))),
    field("reqnodes", "ReqNodes", 8, |row| row.job.requested.nodes.to_string()),
    field("reqtres", "ReqTRES", 10, |row| row.job_only(row.tres())),
    field("reservation", "Reservation", 20, |row| row.job_only(row.job.reservation.as_deref().unwrap_or_default())),
    field("start", "Start", 19, |row| format_instant(row.job.started_at, if row.job.state.is_finished() { "None" } else { "Unknown" })),
    field("state", "State", 10, Row::state),
    field("submit", "Submit", 19, |row| format_instant(Some(row.job.submitted_at), "")),
    field("submitline", "SubmitLine", 20, |row| row.job_only(&row.job.command)),
    field("suspended", "Suspended", 10, |row| long_time(row.job.suspended_seconds as u64)),
    field("timelimit", "Timelimit", 10, |row| row.limit(long_time)),
    field("timelimitraw", "TimelimitRaw", 12, |row| row.limit(|seconds| seconds.div_ceil(60).to_string())),
    field("totalcpu", "TotalCPU", 10, |row| cpu_time(row.job.usage.cpu_seconds.unwrap_or(0.0))),
    field("uid", "UID", 6, |row| row.job_only(&row.job.owner()[0])),
    field("user", "User", 9, |row| row.job_only(&row.job.user)),
    field("workdir", "WorkDir", 20, |row| row.job_only(&row.job.folder)),
    // These fields are unknown, but are accepted so that scripts which ask for them still run.
    field("avediskread", "AveDiskRead", 14, |_| String::new()),
    field("avediskwrite", "AveDiskWrite", 14, |_| String::new()),
    field("avevmsize", "AveVMSize", 10, |_| String::new()),
    field("maxvmsize", "MaxVMSize", 10, |_| String::new()),
    field("priority", "Priority", 10, |_| String::new()),
    field("systemcpu", "SystemCPU", 10, |_| String::new()),
    field("usercpu", "UserCPU", 10, |_| String::new()),
    field("wckey", "WCKey", 10, |_| String::new()),
];

/// Parses the value of `--units` into a power of 1024.
fn parse_unit(text: &str) -> Result<usize, &'static str> {
    let power = (1..UNITS.len()).find(|&power| UNITS[power..=power].eq_ignore_ascii_case(text));
    power.ok_or("write K, M, G, T or P")
}

fn format(options: &[ParsedOption]) -> String {
    let named = options.iter().filter_map(|option| match option.name {
        "format" | "fields" if option.text().eq_ignore_ascii_case("all") => {
            Some(FIELDS.iter().map(|field| field.names).collect::<Vec<_>>().join(","))
        }
        "format" | "fields" => Some(option.text().into()),
        "brief" => Some(BRIEF_FORMAT.into()),
        "long" => Some(LONG_FORMAT.into()),
        _ => None,
    });
    non_empty_or(named.collect::<Vec<_>>().join(","), DEFAULT_FORMAT)
}

/// Prints each job with its steps, which follow it in `rows`.
fn print_json(rows: &[Row]) -> Result<()> {
    let mut owners = json::jobs::Owners::default();
    let jobs = rows.chunk_by(|_, next| next.step.is_some()).map(|rows| {
        let steps = rows.iter().filter_map(|row| row.step.as_deref()).map(|step| {
            json::jobs::step(
                &step.job,
                step.id(),
                step.state_name(),
                step.exit(),
                step.max_rss_bytes,
            )
        });
        json::jobs::accounted(&rows[0].job, steps.collect(), &mut owners)
    });
    json::print("jobs", jobs)
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let (options, stray) = getopt::parse_simple(OPTIONS, &[("SACCT_FORMAT", "format")], args)?;
    let get = |name| getopt::last(&options, name);
    if let Some(word) = stray.first() {
        bail!("{word:.100?} is not an option; jobs are named with --jobs");
    } else if get("helpformat").is_some() {
        return print(FIELDS.iter().map(|field| field.title.into()));
    }
    let layout = TableLayout::ruled(FIELDS, &format(&options), &options)?;
    let mut selection = JobSelection::default();
    options.iter().try_for_each(|option| selection.add_option(option).map(drop))?;
    let named =
        NamedSteps::parse(options.iter().filter(|it| it.name == "jobs").map(ParsedOption::text))?;
    selection.ids.extend(named.jobs());
    if selection.users.is_empty()
        && selection.ids.is_empty()
        && get("allusers").is_none()
        && !nix::unistd::geteuid().is_root()
    {
        selection.users.push(current_user_name());
    }
    let instant = |name| get(name).map(|it| it.read(|text| parse_instant(text, false))).transpose();
    let from = instant("starttime")?;
    let to = instant("endtime")?;
    // When a period is given, `--state` matches jobs that were in that state at any time during it.
    let states = selection.states.take_if(|_| from.or(to).is_some());
    let from = from.or(parse_instant("today", false).ok().filter(|_| selection.ids.is_empty()));
    // The end time includes the whole of its last second.
    let to = to.map(|to| to + jiff::SignedDuration::from_secs(1));
    let unit = get("units").map(|option| option.read(parse_unit)).transpose()?;

    let _lease = anthill_client::lifecycle::lease::lease_existing_cluster(client).await?;
    let mut jobs =
        selection.find(client, JobFilter { all: true, from, to, ..JobFilter::default() }).await?;
    let was_in = |job: &JobView, state: &JobState| match state {
        JobState::Pending => job.started_at.is_none_or(|start| Some(start) >= from),
        JobState::Running => job.started_at.is_some_and(|start| to.is_none_or(|to| start < to)),
        _ => job.state == *state && job.ended_at.zip(to).is_none_or(|(end, to)| end < to),
    };
    jobs.retain(|job| states.as_ref().is_none_or(|all| all.iter().any(|state| was_in(job, state))));
    jobs.retain(|job| {
        job.ended_at.is_none_or(|end| Some(end) >= from)
            && to.is_none_or(|to| job.submitted_at < to)
    });
    let is_json = json::is_wanted(&options)?;
    let shows_steps = get("allocations").is_none();
    let needs_steps =
        shows_steps || layout.columns.iter().any(|it| it.field.names == "derivedexitcode");
    let found = step_rows::fetch(client, if needs_steps { &jobs[..] } else { &[] }).await?;
    let mut rows = Vec::new();
    for job in job_row::rows(client, jobs, &selection.ids, get("array").is_none()).await? {
        let own = found.get(&job.id);
        let mut steps = if needs_steps { step_rows::of_job(&job, own) } else { Vec::new() };
        let exits = steps.iter().filter(|step| step.label != BATCH).map(StepRow::exit);
        let derived_exit = exits.max_by_key(|exit| exit.to_wait_status());
        let derived_exit = derived_exit.unwrap_or(ExitStatus { code: 0, signal: 0 });
        if let Some(omitted) = own.filter(|_| shows_steps).and_then(|own| own.omitted.describe()) {
            note(format_args!("sacct: in job {}, {omitted}", job.id));
        }
        steps.retain(|step| shows_steps && named.includes(step));
        if is_json || !shows_steps || !named.has_only_steps_of(job.id) {
            rows.push(Row { job, step: None, derived_exit, unit });
        }
        rows.extend(steps.into_iter().map(|step| Row {
            job: step.job.clone(),
            step: Some(step.into()),
            derived_exit,
            unit,
        }));
    }
    if is_json { print_json(&rows) } else { layout.print_all(&options, &rows) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_one_letter() {
        let units = ["K", "g", "P", "KM", "", "B"].map(|text| parse_unit(text).ok());
        assert_eq!(units, [Some(1), Some(3), Some(5), None, None, None]);
    }
}
