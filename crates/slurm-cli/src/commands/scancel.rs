//! `scancel`, which cancels or signals jobs and steps.

use std::ffi::OsString;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::job::options;
use anthill_client::terminal::output::note;
use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::config::rules::RulesView;
use anthill_protocol::job::JobState;
use anthill_protocol::job::resources::Signal;
use anthill_protocol::rpc::request::{JobAction, Request};
use anyhow::{Context, Result, ensure};

use super::step_rows::{BATCH, NamedSteps};
use crate::args::getopt::{self, ParsedOption};
use crate::cluster::current_user_name;
use crate::selection::JobSelection;

const OPTIONS: &str = "account,A= batch,b ctld full,f hurry,H jobname= me name,n= nodelist,w= \
    partition,p= quiet,Q signal,s= state,t= user,u=";
/// The most jobs in one request. The collector checks each job separately, so a larger request
/// could time out.
const JOBS_PER_REQUEST: usize = 2000;

pub(super) async fn act(client: &Client, action: JobAction, jobs: &[JobId]) -> Result<()> {
    for batch in jobs.chunks(JOBS_PER_REQUEST) {
        client.request::<Vec<JobView>>(Request::act(action, batch.into())).await?;
    }
    Ok(())
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<ExitCode> {
    let (options, ids) = getopt::parse_simple(OPTIONS, &[], args)?;
    let signal = getopt::last(&options, "signal");
    let signal = signal.map(|option| option.read(options::parse_signal)).transpose()?;
    let signal = signal.filter(|signal| signal.number != nix::libc::SIGKILL);
    let (steps, jobs): (Vec<_>, Vec<_>) = NamedSteps::parse(ids.iter().map(String::as_str))?
        .0
        .into_iter()
        .partition(|it| it.1.is_some());
    let mut has_failed = false;
    for (job, label) in &steps {
        let label = label.as_deref().unwrap_or_default();
        if let Err(error) = signal_step(client, *job, label, signal.map(|it| it.number)).await {
            note(format_args!("scancel: error: {error:#}"));
            has_failed = true;
        }
    }
    if steps.is_empty() || !jobs.is_empty() {
        let jobs = jobs.into_iter().map(|(job, _)| job).collect();
        has_failed |= !signal_jobs(client, &options, jobs, signal).await?;
    }
    Ok(u8::from(has_failed).into())
}

/// Signals or cancels one step. Cancelling the script cancels its job.
async fn signal_step(client: &Client, job: JobId, label: &str, number: Option<i32>) -> Result<()> {
    if label == BATCH {
        let signal = number.map(|number| Signal { number, to_script: true });
        return act(client, signal.map_or(JobAction::Cancel, JobAction::Signal), &[job]).await;
    }
    let step = label.parse().ok().with_context(|| format!("job {job} has no step {label}"))?;
    client.request::<String>(Request::signal_step(job, step, number)).await?;
    Ok(())
}

/// Returns those of the named accounts that the caller manages.
async fn managed_accounts(client: &Client, named: &[String]) -> Result<Vec<String>> {
    if named.is_empty() {
        return Ok(Vec::new());
    }
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    let caller = view.restriction.as_ref().map_or_else(current_user_name, |it| it.user.clone());
    let is_managed = |name: &&String| {
        view.rules.accounts.get(*name).is_some_and(|account| account.managers.contains(&caller))
    };
    Ok(named.iter().filter(is_managed).cloned().collect())
}

/// Signals or cancels the jobs that `ids` and `options` select. Returns whether that succeeded.
async fn signal_jobs(
    client: &Client,
    options: &[ParsedOption],
    ids: Vec<JobId>,
    signal: Option<Signal>,
) -> Result<bool> {
    let mut selection = JobSelection::default();
    let get = |name| getopt::last(options, name);
    options.iter().try_for_each(|option| selection.add_option(option).map(drop))?;
    selection.ids = ids;
    ensure!(
        !(selection.is_unfiltered() && selection.ids.is_empty()),
        "No job identification provided"
    );
    // Default to the caller's own jobs, since those of others may be visible without being
    // cancellable. A manager who names an account may also cancel that account's jobs.
    let is_own_by_default =
        selection.ids.is_empty() && selection.users.is_empty() && !nix::unistd::geteuid().is_root();
    let managed = if is_own_by_default && signal.is_none() {
        managed_accounts(client, &selection.accounts).await?
    } else {
        Vec::new()
    };
    let caller = current_user_name();
    if is_own_by_default && managed.is_empty() {
        selection.users.push(caller.clone());
    }
    let mut jobs = selection.find(client, JobFilter::default()).await?;
    jobs.retain(|job| managed.is_empty() || job.user == caller || managed.contains(&job.account));
    jobs.retain(|job| {
        !job.state.is_finished() && (signal.is_none() || job.state != JobState::Pending)
    });
    let found: Vec<JobId> = jobs.iter().map(|job| job.id).collect();
    let Some(Signal { number, .. }) = signal else {
        return act(client, JobAction::Cancel, &found).await.map(|()| true);
    };
    let is_full = get("full").is_some();
    let is_batch = get("batch").is_some();
    for to_script in [false, true].into_iter().filter(|&to_script| is_full || to_script == is_batch)
    {
        act(client, JobAction::Signal(Signal { number, to_script }), &found).await?;
    }
    // As in Slurm, the command fails only if a signal reaches no job for one of the ids.
    let is_missed = |id: &&JobId| !found.iter().any(|job| job == *id || job.submission() == **id);
    let missed: Vec<&JobId> =
        selection.ids.iter().filter(is_missed).filter(|_| get("quiet").is_none()).collect();
    for id in missed.iter() {
        note(format_args!("scancel: error: job {id} is not running"));
    }
    Ok(missed.is_empty())
}
