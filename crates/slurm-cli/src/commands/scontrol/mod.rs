//! `scontrol`, which shows and changes jobs and nodes, and shows the cluster's other records.

mod reservations;
mod show;
mod update;

use std::ffi::OsString;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::terminal::output::note;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::{JobAction, Request};
use anthill_protocol::{JobId, Name};
use anyhow::{Context, Result, bail, ensure};

use super::scancel;
use crate::args::getopt::{self, resolve_keyword};
use crate::format::print;
use crate::selection::{self, JobSelection};

const OPTIONS: &str = "all,a details,d oneliner,o quiet,Q";
const SUPPORTED: &str = "it can show job, node, partition, reservation, config, hostnames and hostlist; \
    update jobs and nodes; hold, release, requeue, suspend, resume, top and ping; and write batch_script";

/// Says why Slurm would refuse the action on a job in this state, if it would.
fn why_unaffected(action: JobAction, state: JobState) -> Option<&'static str> {
    match (action, state) {
        _ if state.is_finished() => Some("Job has already finished"),
        (JobAction::Suspend | JobAction::Resume, JobState::Pending) => {
            Some("Job is pending execution")
        }
        (JobAction::Resume, JobState::Running) => Some("Job is not suspended"),
        (JobAction::Top, _) if state != JobState::Pending => Some("Job is no longer pending"),
        _ => None,
    }
}

async fn act(client: &Client, action: JobAction, lists: &[String]) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    let mut ids: Vec<&str> = lists.iter().flat_map(|list| selection::items(list)).collect();
    // The job that is moved last ends up in front.
    if action == JobAction::Top {
        ids.reverse();
    }
    ensure!(!lists.is_empty(), "name a job");
    for word in ids {
        let mut selection = JobSelection::default();
        selection.add_ids(
            word.split_once('=')
                .filter(|(key, _)| key.eq_ignore_ascii_case("jobid"))
                .map_or(word, |it| it.1),
        )?;
        let jobs = selection.find(client, JobFilter::default()).await?;
        let affected = jobs.iter().filter(|job| why_unaffected(action, job.state).is_none());
        let affected: Vec<JobId> = affected.map(|job| job.id).collect();
        if affected.is_empty() {
            let why = jobs.last().and_then(|job| why_unaffected(action, job.state));
            let why = why.unwrap_or("Invalid job id specified");
            note(format_args!("{why} for job {word}"));
            status = ExitCode::FAILURE;
        }
        scancel::act(client, action, &affected).await?;
    }
    Ok(status)
}

async fn show(client: &Client, words: &[String], is_one_line: bool) -> Result<()> {
    let (kind, rest) = words.split_first().context(SUPPORTED)?;
    let (kind, named) = match kind.split_once('=') {
        Some((kind, named)) => (kind, Some(named)),
        None => (&**kind, rest.first().map(String::as_str)),
    };
    let kinds = [
        "jobs",
        "jobid",
        "nodes",
        "nodename",
        "partitions",
        "partitionname",
        "reservations",
        "reservationname",
        "config",
        "hostnames",
        "hostlist",
        "hostlistsorted",
        "licenses",
    ];
    let records = match resolve_keyword(kind, &kinds)
        .with_context(|| format!("cannot show {kind:.50}; {SUPPORTED}"))?
    {
        "jobs" | "jobid" => show::jobs(client, named).await?,
        "nodes" | "nodename" => show::nodes(client, named).await?,
        "partitions" | "partitionname" => show::partitions(client, named).await?,
        "reservations" | "reservationname" => {
            let records = reservations::records(client, named).await?;
            if records.is_empty() {
                return print([String::from("No reservations in the system")]);
            }
            records
        }
        "licenses" => return super::qos::print_licenses(client, named, is_one_line).await,
        "config" => return print(show::config(client).await?),
        kind => {
            let own = std::env::var("SLURM_JOB_NODELIST").ok();
            let mut names: Vec<String> = hosts::expand_in_order(
                named.or(own.as_deref()).context("the host list is empty")?,
            )?;
            if kind == "hostnames" {
                return print(names);
            }
            let mut names: Vec<Name> =
                names.drain(..).map(|name| hosts::machine_name(&name)).collect::<Result<_, _>>()?;
            if kind == "hostlistsorted" {
                names.sort();
            }
            return print([hosts::fold(&names)]);
        }
    };
    let (between, end) = if is_one_line { (" ", "") } else { ("\n   ", "\n") };
    let printable = |lines: Vec<String>| {
        lines.iter().map(|it| anthill_formats::export::printable(it)).collect::<Vec<_>>()
    };
    print(records.into_iter().map(|lines| printable(lines).join(between) + end))
}

pub(crate) async fn run(client: &Client, words: Vec<OsString>) -> Result<ExitCode> {
    let (options, words) = getopt::parse_simple(OPTIONS, &[], words)?;
    let (verb, rest) = words.split_first().context(SUPPORTED)?;
    let verbs = [
        "show", "hold", "update", "uhold", "release", "requeue", "resume", "suspend", "top",
        "ping", "write",
    ];
    match resolve_keyword(verb, &verbs) {
        Some("update") => return update::run(client, rest).await,
        Some("suspend") => return act(client, JobAction::Suspend, rest).await,
        Some("resume") => return act(client, JobAction::Resume, rest).await,
        Some("top") => return act(client, JobAction::Top, rest).await,
        Some("hold" | "uhold") => return act(client, JobAction::Hold, rest).await,
        Some("release") => return act(client, JobAction::Release, rest).await,
        Some("requeue") => return act(client, JobAction::Requeue, rest).await,
        Some("show") => show(client, rest, options.iter().any(|it| it.name == "oneliner")).await?,
        Some("ping") => print([show::controller(client).await?])?,
        Some(_) if rest.len() >= 2 && rest[0] == "batch_script" => {
            let script: String = client.request(Request::Script(rest[1].parse()?)).await?;
            let path = rest.get(2).cloned().unwrap_or(format!("slurm-{}.sh", rest[1]));
            anthill_client::terminal::output::save(path.as_ref(), script.as_bytes())?;
        }
        _ => bail!(
            "Anthill's scontrol cannot {verb:.50}; {SUPPORTED}. Admins have `anthill node` and `anthill partition`"
        ),
    }
    Ok(ExitCode::SUCCESS)
}
