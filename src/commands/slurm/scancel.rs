//! `scancel`.

use std::ffi::OsString;
use std::process::ExitCode;

use anthill_protocol::JobId;
use anthill_protocol::job::JobState;
use anthill_protocol::request::{Action, Request};
use anthill_protocol::resources::Signal;
use anthill_protocol::search::JobFilter;
use anthill_protocol::view::JobView;
use anyhow::{Result, ensure};

use super::getopt;
use super::listed::Choice;
use crate::cli::job;
use crate::client::Client;
use crate::output::note;

const OPTIONS: &str = "account,A= batch,b ctld full,f hurry,H jobname= me name,n= nodelist,w= \
    partition,p= quiet,Q signal,s= state,t= user,u=";
/// Each is checked on its own, and a request has a deadline.
const JOBS_PER_REQUEST: usize = 2000;

pub(super) async fn act(client: &Client, action: Action, jobs: &[JobId]) -> Result<()> {
    for some in jobs.chunks(JOBS_PER_REQUEST) {
        client.ask::<Vec<JobView>>(Request::act(action, some.into())).await?;
    }
    Ok(())
}

pub(super) async fn run(client: &Client, words: Vec<OsString>) -> Result<ExitCode> {
    let ((options, ids), mut choice) = (getopt::plain(OPTIONS, &[], words)?, Choice::default());
    let get = |name| options.iter().rfind(|option| option.name == name);
    options.iter().try_for_each(|option| choice.take(option).map(drop))?;
    ensure!(
        ids.iter().all(|id| !id.contains('.')),
        "a step cannot be cancelled from here; signal its srun"
    );
    ids.iter().try_for_each(|list| choice.add_ids(list))?;
    ensure!(!(choice.is_open() && choice.ids.is_empty()), "No job identification provided");
    // Others' jobs may be seen, and still not be the caller's to cancel.
    if choice.ids.is_empty() && choice.users.is_empty() && !nix::unistd::geteuid().is_root() {
        choice.users.push(super::own_name());
    }
    let signal = get("signal").map(|option| option.read(job::signal)).transpose()?;
    let signal = signal.filter(|signal| signal.number != nix::libc::SIGKILL);
    let mut jobs = choice.find(client, JobFilter::default()).await?;
    jobs.retain(|job| {
        !job.state.is_finished() && (signal.is_none() || job.state != JobState::Pending)
    });
    let found: Vec<JobId> = jobs.iter().map(|job| job.id).collect();
    let Some(Signal { number, .. }) = signal else {
        return act(client, Action::Cancel, &found).await.map(|()| ExitCode::SUCCESS);
    };
    let (is_full, is_batch) = (get("full").is_some(), get("batch").is_some());
    for to_script in [false, true].into_iter().filter(|&to_script| is_full || to_script == is_batch)
    {
        act(client, Action::Signal(Signal { number, to_script }), &found).await?;
    }
    // As in Slurm, only a signal that reaches nothing is a failure.
    let is_missed = |id: &&JobId| !found.iter().any(|job| job == *id || job.submission() == **id);
    let missed: Vec<&JobId> =
        choice.ids.iter().filter(is_missed).filter(|_| get("quiet").is_none()).collect();
    missed.iter().for_each(|id| note(format_args!("scancel: error: job {id} is not running")));
    Ok(u8::from(!missed.is_empty()).into())
}
