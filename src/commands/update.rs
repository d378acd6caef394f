//! The `update` command, which changes a job that has been submitted.

use anthill_client::client::Client;
use anthill_client::job::submit::check_new_log;
use anthill_client::terminal::output::{self, Format, note};
use anthill_protocol::api::listing::TaskSummary;
use anthill_protocol::api::view::{JobView, UpdatedJob};
use anthill_protocol::job::resources::Array;
use anthill_protocol::rpc::request::{JobAction, Request};
use anthill_protocol::{JobId, RandomId};
use anyhow::{Result, ensure};

use super::jobs::{self, CSV_COLUMNS};
use crate::cli::update::UpdateOptions;

/// Refuses indexes other than the array's own, since an array can neither gain nor lose tasks.
async fn check_indexes(client: &Client, id: JobId, array: &Array) -> Result<()> {
    let tasks: Vec<TaskSummary> = client.request(Request::ArrayTasks(id)).await?;
    ensure!(
        tasks.iter().filter_map(|task| task.id.index()).eq(array.indexes.iter().copied()),
        "an array's indexes cannot change; --throttle N sets how many of its jobs run at once"
    );
    Ok(())
}

pub(super) async fn update(client: &Client, options: UpdateOptions, format: Format) -> Result<()> {
    let id = options.job;
    let mut change = options.change();
    ensure!(
        !change.is_empty() || options.hold || options.top,
        "say what to change, as in `anthill update {id} --time 2h`"
    );
    if let Some(array) = options.array.as_ref().filter(|array| !array.indexes.is_empty()) {
        check_indexes(client, id, array).await?;
    }
    change.output = change.output.map(|pattern| check_new_log(&pattern, id)).transpose()?;
    // Hold the job first, because the change may let it start at once.
    if options.hold {
        jobs::act(client, JobAction::Hold, vec![id]).await?;
    }
    if !change.is_empty() {
        let request =
            Request::UpdateJob { id: RandomId::generate(), job: id, change: change.into() };
        for warning in client.request::<Box<UpdatedJob>>(request).await?.warnings {
            note(format_args!("anthill: warning: {warning}"));
        }
    }
    if options.top {
        jobs::act(client, JobAction::Top, vec![id]).await?;
    }
    if format == Format::Table {
        return Ok(());
    }
    let job: Box<JobView> = client.request(Request::Record(id)).await?;
    if format == Format::Json { output::json(&job) } else { output::csv(CSV_COLUMNS, [job]) }
}
