//! `sstat`, which shows what running steps have used so far.

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_client::terminal::output::note;
use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::request::Request;
use anthill_slurm::time::long_time;
use anyhow::{Result, ensure};

use super::step_rows::{self, BATCH, NamedSteps, StepRow};
use crate::args::getopt::{self, ParsedOption};
use crate::format::columns::{FieldOf, TableLayout, field};
use crate::format::print;
use crate::job_row::{self, non_empty_or};
use crate::selection::JobSelection;

const OPTIONS: &str =
    "allsteps,a fields= format,o= helpformat,e jobs,j= noconvert noheader,n parsable,p parsable2,P";
const DEFAULT_FORMAT: &str = "jobid,maxrss,averss,avecpu,ntasks,nodelist";

fn kibibytes(bytes: Option<u64>) -> String {
    bytes.map_or(String::new(), |bytes| format!("{}K", bytes >> 10))
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<StepRow>] = &[
    field("alloctres", "AllocTRES", 10, |step| step.job.tres().into_iter().filter(|it| !it.starts_with("billing")).collect::<Vec<_>>().join(",")),
    field("avecpu", "AveCPU", 10, |step| step.mean_cpu_seconds().map_or(String::new(), long_time)),
    field("averss", "AveRSS", 10, |step| kibibytes(step.mean_rss_bytes)),
    field("jobid", "JobID", -12, StepRow::id),
    field("maxdiskread", "MaxDiskRead", 12, |step| kibibytes(step.job.usage.read_bytes)),
    field("maxdiskwrite", "MaxDiskWrite", 12, |step| kibibytes(step.job.usage.written_bytes)),
    field("maxrss", "MaxRSS", 10, |step| kibibytes(step.max_rss_bytes)),
    field("nodelist", "Nodelist", 20, |step| step.job.node_list()),
    field("ntasks", "NTasks", 8, |step| step.job.requested.tasks.to_string()),
    field("tresusageintot", "TRESUsageInTot", 14, |step| step.job.usage.cpu_seconds.map_or(String::new(), |seconds| format!("cpu={}", long_time(seconds as u64)))),
    // These fields are unknown, but are accepted so that scripts which ask for them still run.
    field("avecpufreq", "AveCPUFreq", 10, |_| String::new()),
    field("avediskread", "AveDiskRead", 12, |_| String::new()),
    field("avediskwrite", "AveDiskWrite", 12, |_| String::new()),
    field("avepages", "AvePages", 10, |_| String::new()),
    field("avevmsize", "AveVMSize", 10, |_| String::new()),
    field("consumedenergy", "ConsumedEnergy", 14, |_| String::new()),
    field("consumedenergyraw", "ConsumedEnergyRaw", 17, |_| String::new()),
    field("maxdiskreadnode", "MaxDiskReadNode", 15, |_| String::new()),
    field("maxdiskreadtask", "MaxDiskReadTask", 15, |_| String::new()),
    field("maxdiskwritenode", "MaxDiskWriteNode", 16, |_| String::new()),
    field("maxdiskwritetask", "MaxDiskWriteTask", 16, |_| String::new()),
    field("maxpages", "MaxPages", 8, |_| String::new()),
    field("maxpagesnode", "MaxPagesNode", 12, |_| String::new()),
    field("maxpagestask", "MaxPagesTask", 14, |_| String::new()),
    field("maxrssnode", "MaxRSSNode", 10, |_| String::new()),
    field("maxrsstask", "MaxRSSTask", 10, |_| String::new()),
    field("maxvmsize", "MaxVMSize", 10, |_| String::new()),
    field("maxvmsizenode", "MaxVMSizeNode", 14, |_| String::new()),
    field("maxvmsizetask", "MaxVMSizeTask", 14, |_| String::new()),
    field("mincpu", "MinCPU", 10, |_| String::new()),
    field("mincpunode", "MinCPUNode", 10, |_| String::new()),
    field("mincputask", "MinCPUTask", 10, |_| String::new()),
    field("pids", "Pids", 20, |_| String::new()),
    field("tresusageinave", "TRESUsageInAve", 14, |_| String::new()),
    field("tresusageinmax", "TRESUsageInMax", 14, |_| String::new()),
    field("tresusageinmin", "TRESUsageInMin", 14, |_| String::new()),
    field("tresusageoutave", "TRESUsageOutAve", 15, |_| String::new()),
    field("tresusageoutmax", "TRESUsageOutMax", 15, |_| String::new()),
    field("tresusageoutmin", "TRESUsageOutMin", 15, |_| String::new()),
    field("tresusageouttot", "TRESUsageOutTot", 15, |_| String::new()),
];

/// The running steps of a job, or of each task of an array. With `shows_script`, the usage of each
/// job is fetched too, since the script's is what remains of it. Also returns whether the steps of
/// all those jobs are known.
async fn running_steps(
    client: &Client,
    id: JobId,
    shows_script: bool,
) -> Result<(Vec<StepRow>, bool)> {
    let mut selection = JobSelection::default();
    selection.ids.push(id);
    let mut jobs = selection.find(client, JobFilter::default()).await?;
    jobs.retain(|job| job.started_at.is_some() && !job.state.is_finished());
    if shows_script {
        for job in &mut jobs {
            job.usage = client.request::<Box<JobView>>(Request::Job(job.id)).await?.usage;
        }
    }
    let found = step_rows::fetch(client, &jobs).await?;
    let jobs = job_row::rows(client, jobs, &[], false).await?;
    let steps = jobs.iter().flat_map(|job| step_rows::of_job(job, found.get(&job.id)));
    let are_known = found.values().all(|steps| !steps.are_missing);
    Ok((steps.filter(StepRow::is_running).collect(), are_known))
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let (options, ids) = getopt::parse_simple(OPTIONS, &[], args)?;
    let has = |name| options.iter().any(|option| option.name == name);
    if has("helpformat") {
        return print(FIELDS.iter().map(|field| field.title.into()));
    }
    let formats = options.iter().filter(|option| ["format", "fields"].contains(&option.name));
    let format = Vec::from_iter(formats.map(ParsedOption::text)).join(",");
    let layout = TableLayout::ruled(FIELDS, &non_empty_or(format, DEFAULT_FORMAT), &options)?;
    let lists = options.iter().filter(|option| option.name == "jobs").map(ParsedOption::text);
    let named = NamedSteps::parse(lists.chain(ids.iter().map(String::as_str)))?;
    ensure!(!named.0.is_empty(), "name a job or a step with --jobs");
    let mut rows = Vec::new();
    for (id, label) in named.0 {
        let shows_script = has("allsteps") || label.as_deref() == Some(BATCH);
        let (mut steps, are_known) = running_steps(client, id, shows_script).await?;
        match &label {
            Some(label) => steps.retain(|step| step.label == *label),
            None if has("allsteps") => {}
            // As in Slurm, a job stands for its first running step, and never for its script.
            None => {
                steps.retain(|step| step.label != BATCH);
                steps.dedup_by_key(|step| step.job.id);
            }
        }
        if steps.is_empty() && are_known {
            note(match label {
                Some(label) => format!("sstat: error: step {id}.{label} is not running"),
                None => format!("sstat: job {id} has no step running; its script is {id}.batch"),
            });
        }
        rows.extend(steps);
    }
    layout.print_all(&options, &rows)
}
