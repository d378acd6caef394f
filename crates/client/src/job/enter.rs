//! Enters a running job from outside it, for `anthill shell --job` and `srun --jobid`.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anthill_executor::step::{JobRoute, StepSettings};
use anthill_protocol::JobId;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::JobState;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::rpc::request::Request;
use anyhow::{Result, bail};

use super::options::{JobOptions, StepOptions};
use super::step::{self, StepLaunch, StepRole};
use super::{submit, summary};
use crate::client::Client;

/// How long to keep asking for the address of a running job's step daemon. A job counts as running
/// from a moment before its supervisor can answer.
const ENTRY_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the route to one of the caller's running jobs.
pub async fn route_to(client: &Client, id: JobId) -> Result<JobRoute> {
    let since = Instant::now();
    loop {
        let job: Box<JobView> = client.request(Request::Record(id)).await?;
        if job.array.is_some() {
            bail!("job {id} is an array; name one of its tasks, as in {id}_0");
        }
        // A step needs no agent, so a job with step daemons can be entered while it is unreachable.
        if !matches!(job.state, JobState::Running | JobState::Unreachable) {
            bail!(
                "only a running job can be entered, and job {id} {}",
                summary::state_phrase(&job)
            );
        }
        if let Some(layout) = client.request::<Option<Layout>>(Request::Attach(job.id)).await? {
            return Ok(JobRoute::without_ownership(layout)?);
        }
        if since.elapsed() > ENTRY_TIMEOUT {
            bail!(
                "job {id} cannot be entered: it is still starting, its node does not answer, or an \
                 earlier release of Anthill started it"
            );
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Runs `command` in a running job, with a terminal if this process has one.
pub async fn shell(
    client: &Client,
    id: JobId,
    options: JobOptions,
    command: Vec<OsString>,
) -> Result<ExitCode> {
    let launch = StepLaunch {
        program: submit::program_from_this_shell(command)?,
        options: StepOptions::default(),
        role: StepRole::Shell,
        srun: None,
        settings: StepSettings { is_visitor: true, ..StepSettings::default() },
    };
    step::run_inside_job(&route_to(client, id).await?, options, launch).await
}
