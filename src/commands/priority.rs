//! The `priority` command, which shows why waiting jobs are in the order that they are.

use anthill_client::client::Client;
use anthill_client::job::priorities;
use anthill_client::terminal::output::{self, Format, note};
use anthill_protocol::JobId;
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::format_duration;
use anyhow::Result;

const CSV_COLUMNS: &str = "id user account partition qos tier is_overdue waited_seconds priority \
    terms.age terms.size terms.fair_share terms.qos terms.requested";

fn line(job: &JobPriority) -> Vec<String> {
    // Adding zero turns a negative zero into a positive one.
    let number = |value: f64| format!("{:.2}", (value * 100.0).round() / 100.0 + 0.0);
    vec![
        job.id.to_string(),
        job.user.clone(),
        job.account.clone(),
        job.partition.clone(),
        if job.tier == i32::MAX { "reserved".into() } else { job.tier.to_string() },
        format_duration(job.waited_seconds),
        if job.is_overdue { "overdue".into() } else { number(job.priority) },
        number(job.terms.age),
        number(job.terms.size),
        number(job.terms.fair_share),
        number(job.terms.qos),
        number(job.terms.requested),
    ]
}

pub(super) async fn priority(
    client: &Client,
    named: Vec<JobId>,
    user: Option<String>,
    format: Format,
) -> Result<()> {
    let query = PriorityQuery { jobs: named.clone(), user, after: None };
    let mut jobs = priorities::fetch(client, query).await?;
    for id in named {
        if jobs.iter().all(|job| job.id != id && job.id.submission() != id) {
            let job: Box<JobView> = client.request(Request::Record(id)).await?;
            let why = job.reason.as_ref().filter(|_| job.state == JobState::Pending);
            let why = why.map_or(job.state.to_string(), |why| {
                format!("pending: {}", output::with_local_times(why))
            });
            note(format_args!("Job {id} is not listed; it is {why}."));
        }
    }
    jobs.sort_by(JobPriority::queue_order);
    match format {
        Format::Json => output::json(&jobs),
        Format::Csv => output::csv(CSV_COLUMNS, &jobs),
        Format::Table => output::table(
            "ID USER ACCOUNT PARTITION TIER WAITED PRIORITY AGE SIZE FAIR-SHARE QOS REQUESTED",
            jobs.iter().map(line),
        ),
    }
}
