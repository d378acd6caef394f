//! The `cancel` and `signal` commands, which take steps as well as jobs.

use anthill_client::client::Client;
use anthill_protocol::job::resources::Signal;
use anthill_protocol::job::steps::JobOrStep;
use anthill_protocol::rpc::request::{JobAction, Request};
use anyhow::{Result, ensure};

use super::jobs;

/// Sends `signal` to jobs and steps, or cancels them if it is `None`.
pub(super) async fn signal_or_cancel(
    client: &Client,
    signal: Option<Signal>,
    targets: Vec<JobOrStep>,
) -> Result<()> {
    let whole = Vec::from_iter(targets.iter().filter(|it| it.step.is_none()).map(|it| it.job));
    ensure!(
        whole.len() == targets.len() || !signal.is_some_and(|signal| signal.to_script),
        "B: sends a signal to a job's script, so name the job and not one of its steps"
    );
    if !whole.is_empty() {
        jobs::act(client, signal.map_or(JobAction::Cancel, JobAction::Signal), whole).await?;
    }
    let mut failures = Vec::new();
    for JobOrStep { job, step } in targets {
        let Some(step) = step else { continue };
        let request = Request::signal_step(job, step, signal.map(|signal| signal.number));
        failures.extend(client.request::<String>(request).await.err().map(|why| why.to_string()));
    }
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
