//! The `report` command, which writes a job's profile or a month's usage as one HTML file.

use std::path::PathBuf;

use anthill_client::client::Client;
use anthill_client::terminal::output;
use anthill_protocol::JobId;
use anthill_protocol::api::profile::Profile;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::own_zone_name;
use anthill_web::MonthlyReport;
use anyhow::Result;

use crate::cli::history::{OwnerFilter, ReportOptions};

async fn job_report(client: &Client, id: JobId, path: Option<PathBuf>) -> Result<()> {
    let profile: Box<Profile> = client.request(Request::Profile(id, None)).await?;
    let stacks = |selection| client.request(Request::StackReport { job: id, selection });
    let page =
        anthill_web::report(*profile, client.request(Request::ArrayTasks(id)), stacks).await?;
    output::save(&path.unwrap_or_else(|| format!("job-{id}.html").into()), page.as_bytes())
}

pub(super) async fn report(client: &Client, options: ReportOptions) -> Result<()> {
    let ReportOptions { id, month, zone, owners, output } = options;
    if let Some(id) = id {
        return job_report(client, id, output).await;
    }
    let OwnerFilter { user, account, partition } = owners;
    let asked =
        MonthlyReport { month, zone: zone.or_else(own_zone_name), user, account, partition };
    let usage = |query| client.request(Request::Usage(query));
    let (file_name, page) = asked.render(usage).await?;
    output::save(&output.unwrap_or_else(|| file_name.into()), page.as_bytes())
}
