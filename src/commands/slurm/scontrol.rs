//! `scontrol`: `show`, `hold`, `release` and `requeue`.

use std::ffi::OsString;
use std::process::ExitCode;

use anthill_protocol::request::{Action, Request};
use anthill_protocol::search::JobFilter;
use anthill_protocol::{JobId, Name, hosts};
use anyhow::{Context, Result, bail, ensure};

use super::listed::{self, Choice};
use super::{getopt, print, scancel, show};
use crate::client::Client;
use crate::output::note;

const OPTIONS: &str = "all,a details,d oneliner,o quiet,Q";
const CAN: &str = "it can show job, node, partition, config, hostnames and hostlist; hold, release, \
    requeue and ping; and write batch_script";

/// Slurm takes the start of a word for it, in either case.
fn meant(typed: &str, words: &[&'static str]) -> Option<&'static str> {
    let typed = typed.to_ascii_lowercase();
    let whole = words.iter().find(|word| **word == typed);
    whole.or(words.iter().find(|word| !typed.is_empty() && word.starts_with(&typed))).copied()
}

async fn act(client: &Client, action: Action, lists: &[String]) -> Result<ExitCode> {
    let (mut status, ids) = (ExitCode::SUCCESS, lists.iter().flat_map(|list| listed::items(list)));
    ensure!(!lists.is_empty(), "name a job");
    for word in ids {
        let mut choice = Choice::default();
        choice.add_ids(
            word.split_once('=')
                .filter(|(key, _)| key.eq_ignore_ascii_case("jobid"))
                .map_or(word, |it| it.1),
        )?;
        let jobs = choice.find(client, JobFilter::default()).await?;
        let open: Vec<JobId> =
            jobs.iter().filter(|job| !job.state.is_finished()).map(|job| job.id).collect();
        if open.is_empty() {
            let why = if jobs.is_empty() {
                "Invalid job id specified"
            } else {
                "Job has already finished"
            };
            note(format_args!("{why} for job {word}"));
            status = ExitCode::FAILURE;
        }
        scancel::act(client, action, &open).await?;
    }
    Ok(status)
}

async fn show(client: &Client, words: &[String], is_one_line: bool) -> Result<()> {
    let (kind, rest) = words.split_first().context(CAN)?;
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
        "config",
        "hostnames",
        "hostlist",
        "hostlistsorted",
    ];
    let records =
        match meant(kind, &kinds).with_context(|| format!("cannot show {kind:.50}; {CAN}"))? {
            "jobs" | "jobid" => show::jobs(client, named).await?,
            "nodes" | "nodename" => show::nodes(client, named).await?,
            "partitions" | "partitionname" => show::partitions(client, named).await?,
            "config" => return print(show::config(client).await?),
            kind => {
                let own = std::env::var("SLURM_JOB_NODELIST").ok();
                let mut names: Vec<String> =
                    hosts::in_order(named.or(own.as_deref()).context("the host list is empty")?)?;
                if kind == "hostnames" {
                    return print(names);
                }
                let mut names: Vec<Name> =
                    names.drain(..).map(|name| hosts::name_of(&name)).collect::<Result<_, _>>()?;
                (kind == "hostlistsorted").then(|| names.sort());
                return print([hosts::fold(&names)]);
            }
        };
    let (between, end) = if is_one_line { (" ", "") } else { ("\n   ", "\n") };
    let printable = |lines: Vec<String>| {
        lines.iter().map(|it| anthill_web::files::printable(it)).collect::<Vec<_>>()
    };
    print(records.into_iter().map(|lines| printable(lines).join(between) + end))
}

pub(super) async fn run(client: &Client, words: Vec<OsString>) -> Result<ExitCode> {
    let (options, words) = getopt::plain(OPTIONS, &[], words)?;
    let (verb, rest) = words.split_first().context(CAN)?;
    match meant(verb, &["show", "hold", "uhold", "release", "requeue", "ping", "write"]) {
        Some("hold" | "uhold") => return act(client, Action::Hold, rest).await,
        Some("release") => return act(client, Action::Release, rest).await,
        Some("requeue") => return act(client, Action::Requeue, rest).await,
        Some("show") => show(client, rest, options.iter().any(|it| it.name == "oneliner")).await?,
        Some("ping") => print([show::controller(client).await?])?,
        Some(_) if rest.len() >= 2 && rest[0] == "batch_script" => {
            let script: String = client.ask(Request::Script(rest[1].parse()?)).await?;
            let path = rest.get(2).cloned().unwrap_or(format!("slurm-{}.sh", rest[1]));
            crate::output::save(path.as_ref(), script.as_bytes())?;
        }
        _ => bail!(
            "Anthill's scontrol cannot {verb:.50}; {CAN}. Admins have `anthill node` and `anthill partition`"
        ),
    }
    Ok(ExitCode::SUCCESS)
}
