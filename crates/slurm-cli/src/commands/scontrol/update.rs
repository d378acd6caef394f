//! `scontrol update`, for jobs and nodes.

use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::terminal::output::note;
use anthill_protocol::api::view::{JobView, MachineState, NodeView, UpdatedJob};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::change::{JobChange, TimeChange};
use anthill_protocol::rpc::request::{AdminRequest, ApiError, DrainState, JobAction, Request};
use anthill_protocol::rpc::validation::PRIORITIES;
use anthill_protocol::{JobId, RandomId};
use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use crate::args::getopt::{ParsedOption, resolve_keyword};
use crate::args::translate::JobArgs;
use crate::priority::{POINTS_PER_DOUBLING, SITE_POINTS};
use crate::selection;

/// The keys of a job, each with the option of `sbatch` that takes the same values, if there is one.
/// An abbreviation means the first key that begins with it.
const JOB_KEYS: [(&str, Option<&str>); 31] = [
    ("jobid", None),
    ("jobname", Some("job-name")),
    ("name", Some("job-name")),
    ("timelimit", None),
    ("partition", Some("partition")),
    ("priority", None),
    ("nice", Some("nice")),
    ("account", Some("account")),
    ("arraytaskthrottle", None),
    ("qos", Some("qos")),
    ("licenses", Some("licenses")),
    ("numnodes", Some("nodes")),
    ("numtasks", Some("ntasks")),
    ("numcpus", None),
    ("cpuspertask", Some("cpus-per-task")),
    ("minmemorynode", Some("mem")),
    ("minmemorycpu", Some("mem-per-cpu")),
    ("mintmpdisknode", Some("tmp")),
    ("gres", Some("gres")),
    ("trespernode", Some("gres")),
    ("features", Some("constraint")),
    ("requeue", None),
    ("reqnodelist", Some("nodelist")),
    ("excnodelist", Some("exclude")),
    ("reservationname", Some("reservation")),
    ("dependency", Some("dependency")),
    ("starttime", Some("begin")),
    ("eligibletime", Some("begin")),
    ("comment", Some("comment")),
    ("mailuser", None),
    ("stdout", Some("output")),
];

/// A command's `KEY=VALUE` words, with each key spelt out in lower case.
struct Assignments(Vec<(&'static str, String)>);

impl Assignments {
    /// Reads `KEY=VALUE`, `KEY VALUE`, and `KEY+=VALUE` as another way to write `KEY=+VALUE`.
    fn parse(words: &[String], keys: &[&'static str]) -> Result<Self> {
        let mut all = Vec::new();
        let mut words = words.iter().map(String::as_str);
        while let Some(word) = words.next() {
            let (typed, value) = match word.split_once('=') {
                Some(pair) => pair,
                None => (word, words.next().with_context(|| format!("{word:.50} needs a value"))?),
            };
            let name = typed.trim_end_matches(['+', '-']);
            let key = resolve_keyword(name, keys).with_context(|| {
                format!("cannot update {name:.50}; the keys are {}", keys.join(", "))
            })?;
            let sign = &typed[name.len()..];
            ensure!(sign.is_empty() || key == "timelimit", "only TimeLimit takes += and -=");
            all.push((key, format!("{sign}{value}")));
        }
        Ok(Self(all))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(other, _)| *other == key).map(|(_, value)| value.as_str())
    }

    fn number(&self, key: &str) -> Result<Option<u32>> {
        let parse =
            |text: &str| text.parse::<u32>().with_context(|| format!("{key} needs a number"));
        self.get(key).map(parse).transpose()
    }
}

/// Parses a time limit, or a change to one, and rounds it up to whole minutes as Slurm does.
fn parse_time(text: &str) -> Result<TimeChange> {
    let mut time = if text == "0" { TimeChange::Unlimited } else { text.parse()? };
    if let Some(seconds) = time.seconds_mut() {
        *seconds = seconds.next_multiple_of(60);
    }
    Ok(time)
}

/// Returns the adjustment that gives an ordinary job about this priority, on `sprio`'s scale.
fn doublings(priority: u32) -> i32 {
    let doublings =
        ((i64::from(priority) - SITE_POINTS) as f64 / POINTS_PER_DOUBLING).round() as i64;
    doublings.clamp(*PRIORITIES.start(), *PRIORITIES.end()) as i32
}

/// Builds the part of a change that `sbatch` has options for. An empty value clears its key.
async fn change_from_options(
    client: &Client,
    given: &Assignments,
    job: &JobView,
) -> Result<JobChange> {
    let as_option = |(key, value): &(&str, String)| {
        let name = JOB_KEYS.iter().find(|(other, _)| other == key)?.1?;
        Some(ParsedOption::new(name, value))
    };
    let options: Vec<ParsedOption> = given.0.iter().filter_map(as_option).collect();
    let has = |name: &str| options.iter().any(|option| option.name == name);
    let arguments = JobArgs::new("scontrol", options.clone(), "")?;
    let submit = arguments.to_submit_options(client, &job.name).await?;
    let extras = submit.slurm.unwrap_or_default();
    let new = submit.job;
    Ok(JobChange {
        name: new.name,
        nodes: new.nodes,
        tasks: new.tasks,
        cpus: new.cpus,
        memory_bytes: new.mem,
        memory_per_cpu_bytes: new.mem_per_cpu,
        gpus: has("gres").then(|| new.gpus.unwrap_or(0)),
        licenses: has("licenses").then(|| new.licenses.unwrap_or_default()),
        tmp_bytes: new.tmp,
        on: (has("nodelist") || !new.on.is_empty()).then(|| new.on.into_iter().flatten().collect()),
        not_on: has("exclude").then_some(extras.not_on),
        features: (has("constraint") || !new.features.is_empty())
            .then(|| new.features.into_iter().collect()),
        partition: new.partition,
        account: new.account,
        qos: has("qos").then(|| new.qos.unwrap_or_default()),
        reservation: new.reservation,
        leaves_reservation: has("reservation") && new.reservation.is_none(),
        priority: new.priority,
        not_before: has("begin").then(|| extras.not_before.unwrap_or_else(Timestamp::now)),
        comment: has("comment").then(|| extras.comment.unwrap_or_default()),
        output: new.output,
        after: has("dependency").then(|| new.after.concat()),
        ..JobChange::default()
    })
}

async fn update_job(client: &Client, given: &Assignments, id: JobId) -> Result<()> {
    let job: Box<JobView> = client.request(Request::Record(id)).await?;
    let priority = given.number("priority")?;
    let mut change = change_from_options(client, given, &job).await?;
    change.time = given.get("timelimit").map(parse_time).transpose().context("TimeLimit")?;
    change.priority = priority.filter(|&number| number > 0).map(doublings).or(change.priority);
    change.throttle = given.number("arraytaskthrottle")?;
    change.requeue = given.number("requeue")?.map(|number| number != 0);
    change.mail = given.get("mailuser").map(Into::into);
    if let Some(cpus) = given.number("numcpus")?.filter(|_| change.cpus.is_none()) {
        change.cpus =
            Some((cpus.div_ceil(change.tasks.unwrap_or(job.requested.tasks).max(1)), None));
    }
    ensure!(!change.is_empty() || priority.is_some(), "No changes specified");
    if !change.is_empty() {
        let request =
            Request::UpdateJob { id: RandomId::generate(), job: id, change: change.into() };
        for warning in client.request::<Box<UpdatedJob>>(request).await?.warnings {
            note(format_args!("scontrol: warning: {warning}"));
        }
    }
    // In Slurm, a held job is one whose priority is zero.
    if let Some(priority) = priority {
        let action = if priority == 0 { JobAction::Hold } else { JobAction::Release };
        client.request::<Vec<JobView>>(Request::act(action, vec![id])).await?;
    }
    Ok(())
}

async fn update_jobs(client: &Client, words: &[String]) -> Result<ExitCode> {
    let given = Assignments::parse(words, &JOB_KEYS.map(|(key, _)| key))?;
    let list = given.get("jobid").context("name a job with JobId=, or nodes with NodeName=")?;
    let mut status = ExitCode::SUCCESS;
    ensure!(selection::items(list).next().is_some(), "JobId needs a value");
    for word in selection::items(list) {
        for id in selection::ids(word)? {
            if let Err(error) = update_job(client, &given, id).await {
                note(format_args!("scontrol: error: job {id}: {error:#}"));
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}

/// Returns the state that a node is to have. If only `Reason` is given, a node that is out of
/// service keeps its state and gets the new reason.
fn drain_state(given: &Assignments, node: &NodeView) -> Result<Option<DrainState>> {
    let states = ["drain", "down", "fail", "resume", "undrain", "idle"];
    let resolve = |typed| {
        resolve_keyword(typed, &states)
            .context("State is DRAIN, DOWN, FAIL, RESUME, UNDRAIN or IDLE")
    };
    let is_down = match (given.get("state").map(resolve).transpose()?, node.state) {
        (Some("down"), _) | (None, MachineState::Down) => true,
        (Some("drain" | "fail"), _) | (None, MachineState::Draining | MachineState::Drained) => {
            false
        }
        (Some(_), _) => return Ok(None),
        (None, _) => bail!("{} is not drained or down, so give a State", node.name),
    };
    let reason = given.get("reason").map(|text| text.trim().trim_matches('"'));
    let reason = reason.filter(|text| !text.is_empty());
    let reason = reason.context("You must specify a reason when DOWNING or DRAINING a node")?;
    Ok(Some(DrainState { is_down, reason: reason.into() }))
}

async fn update_nodes(client: &Client, words: &[String]) -> Result<()> {
    let given = Assignments::parse(words, &["nodename", "state", "reason"])?;
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    let names = match given.get("nodename").unwrap_or_default() {
        all if all.eq_ignore_ascii_case("all") => nodes.iter().map(|it| it.name.clone()).collect(),
        list => hosts::parse(list)?,
    };
    ensure!(!names.is_empty(), "NodeName needs a value");
    // Check every node before changing the first.
    let mut orders = Vec::new();
    for name in names {
        let node = nodes.iter().find(|node| node.name == name);
        let node = node.ok_or_else(|| ApiError::NoSuchNode(name.clone()))?;
        orders.push(AdminRequest::Node(name, drain_state(&given, node)?));
    }
    for order in orders {
        client.request::<String>(Request::Administer { id: RandomId::generate(), order }).await?;
    }
    Ok(())
}

pub(super) async fn run(client: &Client, words: &[String]) -> Result<ExitCode> {
    let has_key = |key| {
        let mut typed = words.iter().filter_map(|word| word.split('=').next());
        typed.any(|typed| typed.len() >= 3 && resolve_keyword(typed, &[key]).is_some())
    };
    if has_key("jobid") {
        return update_jobs(client, words).await;
    }
    ensure!(
        has_key("nodename"),
        "name a job with JobId=, or nodes with NodeName=; partitions and reservations are changed \
         with `anthill partition` and `anthill reservation`"
    );
    update_nodes(client, words).await.map(|()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_limit_may_be_abbreviated_and_relative_and_is_rounded_up() {
        let time = |words: &str| {
            let words: Vec<String> = words.split(' ').map(Into::into).collect();
            let given = Assignments::parse(&words, &JOB_KEYS.map(|(key, _)| key)).ok()?;
            parse_time(given.get("timelimit")?).ok()
        };
        assert_eq!(time("job 7 TimeLimit=1:01"), Some(TimeChange::Set(120)));
        assert_eq!(time("JobId=7 timel+=1-0"), Some(TimeChange::Extend(86_400)));
        assert_eq!(time("JobId=7 TimeLimit=-5"), Some(TimeChange::Shorten(300)));
        assert_eq!(time("JobId=7 TimeLimit=UNLIMITED"), Some(TimeChange::Unlimited));
        for words in ["TimeLimit+=-5", "TimeLimit", "TimeLimit=5 Colour=red", "Nice+=1 TimeLimit=5"]
        {
            assert_eq!(time(words), None, "{words}");
        }
    }
}
