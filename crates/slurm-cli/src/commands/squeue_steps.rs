//! `squeue -s`, which lists the running steps.

use anthill_client::client::Client;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::job::JobState;
use anthill_slurm::CLUSTER;
use anthill_slurm::time::{format_instant, short_time};
use anyhow::{Result, ensure};

use super::step_rows::{self, BATCH, NamedSteps, StepRow};
use crate::args::getopt::{self, ParsedOption};
use crate::format::columns::{FieldOf, TableLayout, by_letter, field};
use crate::format::{await_next_iteration, sort_by_letters};
use crate::job_row;
use crate::selection::JobSelection;

const DEFAULT_FORMAT: &str = "%.15i %.8j %.9P %.8u %.9M %N";

#[rustfmt::skip]
static FIELDS: &[FieldOf<StepRow>] = &[
    field("i stepid", "STEPID", 0, StepRow::id),
    field("j stepname", "NAME", 0, |step| step.job.name.clone()),
    field("stepstate", "STATE", 0, StepRow::state_name),
    field("arrayjobid", "ARRAY_JOB_ID", 0, |step| step.job.id.number().to_string()),
    field("arraytaskid", "ARRAY_TASK_ID", 0, |step| step.job.task().unwrap_or("N/A".into())),
    field("cluster", "CLUSTER", 0, |_| CLUSTER.into()),
    field("jobid", "JOB_ID", 0, |step| step.job.raw_id()),
    field("N nodes", "NODELIST", 0, |step| step.job.node_list()),
    field("numcpus", "NUM_CPUS", 0, |step| step.job.cpus().to_string()),
    field("A numtasks", "TASKS", 0, |step| step.job.requested.tasks.to_string()),
    field("P partition", "PARTITION", 0, |step| step.job.partition.clone()),
    field("S starttime", "START_TIME", 0, |step| format_instant(step.job.started_at, "N/A")),
    field("l timelimit", "TIME_LIMIT", 0, |step| step.job.requested.time_seconds.filter(|_| step.label != BATCH).map_or("UNLIMITED".into(), short_time)),
    field("M timeused", "TIME", 0, |step| short_time(step.job.seconds())),
    field("U userid", "UID", 0, |step| step.job.owner()[0].clone()),
    field("u username", "USER", 0, |step| step.job.user.clone()),
];

/// Sorts by a list of fields such as `P,-i`. As in Slurm, a job's script comes after its other steps.
fn sort(steps: &mut [StepRow], order: &str) -> Result<()> {
    sort_by_letters(steps, order, |letter| {
        let value = by_letter(FIELDS, &letter.to_string())?.value;
        Ok(move |step: &StepRow| match letter {
            'i' => (step.job.id.key(), step.label.parse().unwrap_or(u64::MAX), String::new()),
            'A' | 'l' | 'M' | 'U' => (value(step).len() as u64, 0, value(step)),
            _ => (0, 0, value(step)),
        })
    })
}

pub(super) async fn run(client: &Client, options: &[ParsedOption], ids: &[String]) -> Result<()> {
    let get = |name| getopt::last(options, name);
    ensure!(get("json").is_none(), "--json cannot list steps; `anthill job ID --json` has them");
    let mut selection = JobSelection::default();
    options.iter().try_for_each(|option| selection.add_option(option).map(drop))?;
    let lists = options.iter().filter(|option| ["jobs", "steps"].contains(&option.name));
    let named =
        NamedSteps::parse(lists.map(ParsedOption::text).chain(ids.iter().map(String::as_str)))?;
    selection.ids.extend(named.jobs());
    // `SQUEUE_FORMAT` is meant for jobs, whose fields steps do not have.
    let typed = options.iter().rfind(|it| it.name.ends_with("ormat") && it.location.is_empty());
    let layout = match typed {
        Some(option) if option.name == "Format" => TableLayout::from_names(FIELDS, option.text()),
        _ => TableLayout::from_letters(FIELDS, typed.map_or(DEFAULT_FORMAT, ParsedOption::text)),
    }?;
    let order = get("sort").filter(|it| it.location.is_empty()).map_or("P,i", ParsedOption::text);
    loop {
        // Asking for each state in turn keeps the waiting jobs from being sent.
        let mut jobs = Vec::new();
        for state in [JobState::Running, JobState::Suspended] {
            let filter = JobFilter { state: Some(state), ..JobFilter::default() };
            jobs.extend(selection.find(client, filter).await?);
        }
        jobs.sort_by_key(|job| job.id);
        jobs.dedup_by_key(|job| job.id);
        jobs.retain(|job| job.started_at.is_some() && !job.state.is_finished());
        let found = step_rows::fetch(client, &jobs).await?;
        let jobs = job_row::rows(client, jobs, &[], false).await?;
        let mut steps =
            Vec::from_iter(jobs.iter().flat_map(|job| step_rows::of_job(job, found.get(&job.id))));
        steps.retain(|step| step.is_running() && named.includes(step));
        sort(&mut steps, order)?;
        layout.print_all(options, &steps)?;
        if !await_next_iteration(get("iterate")).await? {
            return Ok(());
        }
    }
}
