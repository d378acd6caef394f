//! `squeue`, which lists the queue.

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobState;
use anthill_slurm::{CLUSTER, job_state};

use anthill_slurm::time::{date_line, format_instant, short_time};
use anyhow::{Result, ensure};

use crate::args::getopt::{self, ParsedOption};
use crate::format::columns::{FieldOf, TableLayout, by_letter, field};
use crate::format::{await_next_iteration, print, sort_by_letters};
use crate::job_row::{self, JobRow, non_empty_or};
use crate::selection::{self, JobSelection};
use crate::{json, priority};

const OPTIONS: &str = "account,A= all,a array,r format,o= Format,O= expand-patterns iterate,i= json? only-job-state jobs,j? long,l me \
    name,n= noconvert nodelist,w= noheader,h partition,p= qos,q= sort,S= start states,t= steps,s? user,u=";
const VARIABLES: [(&str, &str); 6] = [
    ("SQUEUE_FORMAT", "format"),
    ("SQUEUE_FORMAT2", "Format"),
    ("SQUEUE_PARTITION", "partition"),
    ("SQUEUE_SORT", "sort"),
    ("SQUEUE_STATES", "states"),
    ("SQUEUE_USERS", "user"),
];
const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

fn limit(seconds: Option<u64>) -> String {
    seconds.map_or("UNLIMITED".into(), short_time)
}

fn nodes_or_reason(job: &JobRow) -> String {
    match job.state {
        JobState::Pending | JobState::Failed | JobState::Timeout | JobState::OutOfMemory => {
            format!("({})", job.reason_name())
        }
        _ => job.node_list(),
    }
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<JobRow>] = &[
    field("i jobarrayid", "JOBID", 0, JobRow::display_id),
    field("A jobid", "JOBID", 0, JobRow::raw_id),
    field("a account", "ACCOUNT", 0, |job| non_empty_or(&job.account, "(null)")),
    field("F arrayjobid", "ARRAY_JOB_ID", 0, |job| job.id.number().to_string()),
    field("K arraytaskid", "ARRAY_TASK_ID", 0, |job| job.task().unwrap_or("N/A".into())),
    field("B batchhost", "EXEC_HOST", 0, |job| job.nodes.first().map_or("n/a".into(), ToString::to_string)),
    field("cluster", "CLUSTER", 0, |_| CLUSTER.into()),
    field("o command", "COMMAND", 0, |job| non_empty_or(&job.command, "(null)")),
    field("k comment", "COMMENT", 0, |job| non_empty_or(job.comment(), "(null)")),
    field("cpus-per-task", "CPUS_PER_TASK", 0, |job| job.requested.cpus_per_task.to_string()),
    field("E dependency", "DEPENDENCY", 0, JobRow::dependencies),
    field("e endtime", "END_TIME", 0, |job| format_instant(job.end(), if job.start().is_some() { "NONE" } else { "N/A" })),
    field("x excnodes", "EXC_NODES", 0, |job| hosts::fold(&job.requested.not_on)),
    field("exit_code", "EXIT_CODE", 0, |job| job.exit().to_string()),
    field("f feature", "FEATURES", 0, JobRow::features),
    field("G groupid", "GROUP", 0, |job| job.owner()[1].clone()),
    field("g groupname", "GROUP", 0, |job| job.owner()[2].clone()),
    field("c mincpus", "MIN_CPUS", 0, |job| job.requested.cpus_per_task.to_string()),
    field("m minmemory", "MIN_MEMORY", 0, JobRow::min_memory),
    field("j name", "NAME", 0, |job| job.name.clone()),
    field("N nodelist", "NODELIST", 0, JobRow::node_list),
    field("C numcpus", "CPUS", 0, |job| job.cpus().to_string()),
    field("D numnodes", "NODES", 0, |job| job.node_count.to_string()),
    field("numtasks", "TASKS", 0, |job| job.requested.tasks.to_string()),
    field("h oversubscribe", "OVER_SUBSCRIBE", 0, |job| if job.requested.exclusive { "NO" } else { "OK" }.into()),
    field("P partition", "PARTITION", 0, |job| job.partition.clone()),
    field("p priority", "PRIORITY", 0, |job| job.priority().map_or("N/A".into(), priority::normalised)),
    field("Q prioritylong", "PRIORITY", 0, |job| job.priority().map_or("N/A".into(), |it| it.to_string())),
    field("q qos", "QOS", 0, |job| job_row::qos_name(job).into()),
    field("W licenses", "LICENSES", 0, JobRow::licenses),
    field("d mintmpdisk", "MIN_TMP_DISK", 0, JobRow::min_tmp_disk),
    field("maxnodes", "MAX_NODES", 0, |job| job.requested.max_nodes.unwrap_or(job.requested.nodes).to_string()),
    field("r reason", "REASON", 0, JobRow::reason_name),
    field("R reasonlist", "NODELIST(REASON)", 0, nodes_or_reason),
    field("n reqnodes", "REQ_NODES", 0, |job| hosts::fold(&job.requested.on)),
    field("v reservation", "RESERVATION", 0, |job| job.reservation.clone().unwrap_or("(null)".into())),
    field("restartcnt", "RESTART_COUNT", 0, |job| job.earlier_attempts.len().to_string()),
    field("Y schednodes", "SCHEDNODES", 0, |_| "(null)".into()),
    field("S starttime", "START_TIME", 0, |job| format_instant(job.start(), "N/A")),
    field("T state", "STATE", 0, JobRow::state_name),
    field("t statecompact", "ST", 0, |job| job_state::name_and_code(job.state).1.into()),
    field("stderr", "STDERR", 0, |job| job.errors.clone().or(job.output.clone()).unwrap_or("N/A".into())),
    field("stdout", "STDOUT", 0, |job| job.output.clone().unwrap_or("N/A".into())),
    field("V submittime", "SUBMIT_TIME", 0, |job| format_instant(Some(job.submitted_at), "")),
    field("L timeleft", "TIME_LEFT", 0, |job| limit(job.requested.time_seconds.map(|all| all.saturating_sub(job.seconds())))),
    field("l timelimit", "TIME_LIMIT", 0, |job| limit(job.requested.time_seconds)),
    field("M timeused", "TIME", 0, |job| short_time(job.seconds())),
    field("tres-alloc tres", "TRES_ALLOC", 0, |job| job.tres().join(",")),
    field("b tres-per-node gres", "TRES_PER_NODE", 0, |job| job.gres().unwrap_or("N/A".into())),
    field("U userid", "UID", 0, |job| job.owner()[0].clone()),
    field("u username", "USER", 0, |job| job.user.clone()),
    field("Z workdir", "WORK_DIR", 0, |job| job.folder.clone()),
];

/// Sorts by a list of fields such as `P,-t`. Ids, counts and times compare as numbers, so the
/// shorter text comes first.
fn sort(jobs: &mut [JobRow], order: &str) -> Result<()> {
    sort_by_letters(jobs, order, |letter| {
        let value = by_letter(FIELDS, &letter.to_string())?.value;
        Ok(move |job: &JobRow| match letter {
            'i' | 'A' => (job.id.key(), String::new()),
            'C' | 'c' | 'D' | 'M' | 'L' | 'l' | 'U' | 'F' => (value(job).len() as u64, value(job)),
            'p' | 'Q' => (job.priority().unwrap_or(0) as u64, String::new()),
            'm' => (job.memory_bytes().unwrap_or(0), String::new()),
            _ => (0, value(job)),
        })
    })
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let (options, ids) = getopt::parse_simple(OPTIONS, &VARIABLES, args)?;
    if options.iter().any(|option| option.name == "steps") {
        return super::squeue_steps::run(client, &options, &ids).await;
    }
    let mut selection = JobSelection::default();
    let get = |name| getopt::last(&options, name);
    options.iter().try_for_each(|option| selection.add_option(option).map(drop))?;
    let named = options.iter().filter(|option| option.name == "jobs").map(ParsedOption::text);
    named.chain(ids.iter().map(String::as_str)).try_for_each(|list| selection.add_ids(list))?;
    let shape = options.iter().rfind(|it| ["format", "Format", "long", "start"].contains(&it.name));
    let own = shape.filter(|_| {
        options.iter().all(|it| !it.name.ends_with("ormat") || !it.location.is_empty())
    });
    let layout = match own.or(options.iter().rfind(|it| it.name.ends_with("ormat"))) {
        Some(option) if option.name == "Format" => TableLayout::from_names(FIELDS, option.text()),
        Some(option) if option.name == "format" => TableLayout::from_letters(FIELDS, option.text()),
        Some(option) => TableLayout::from_letters(
            FIELDS,
            if option.name == "long" { LONG_FORMAT } else { START_FORMAT },
        ),
        None => TableLayout::from_letters(FIELDS, DEFAULT_FORMAT),
    }?;
    let states = selection.states.take().or(get("start").map(|_| vec![JobState::Pending]));
    let is_shown =
        |state: &JobState| states.as_ref().map_or(!state.is_finished(), |all| all.contains(state));
    loop {
        let all = states.iter().flatten().any(|state| state.is_finished());
        let filter = JobFilter {
            all,
            includes_others: true,
            from: Some(selection::min_job_age_cutoff()),
            ..JobFilter::default()
        };
        let mut jobs = selection.find(client, filter).await?;
        jobs.retain(|job| job.ended_at.is_none_or(|end| end >= selection::min_job_age_cutoff()));
        ensure!(
            selection.ids.len() != 1 || !jobs.is_empty() || !selection.is_unfiltered(),
            "Invalid job id specified"
        );
        jobs.retain(|job| is_shown(&job.state));
        let mut jobs = job_row::rows(client, jobs, &selection.ids, get("array").is_none()).await?;
        let order = get("sort").map_or("P,t", ParsedOption::text);
        let is_json = json::is_wanted(&options)?;
        let shows_priority = layout.columns.iter().any(|column| column.field.title == "PRIORITY");
        if is_json || shows_priority || order.contains(['p', 'Q']) {
            priority::fill_in(client, &mut jobs).await?;
        }
        sort(&mut jobs, order)?;
        if is_json {
            let mut owners = json::jobs::Owners::default();
            return json::print(
                "jobs",
                jobs.iter().map(|job| json::jobs::queued(job, &mut owners)),
            );
        }
        print(
            (get("long").or(get("iterate")).is_some() && get("noheader").is_none()).then(date_line),
        )?;
        layout.print_all(&options, &jobs)?;
        if !await_next_iteration(get("iterate")).await? {
            return Ok(());
        }
    }
}
