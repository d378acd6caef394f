//! Fetches the priorities of waiting jobs.

use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::api::search::MAX_JOBS_PER_PAGE;
use anthill_protocol::rpc::request::Request;
use anyhow::Result;

use crate::client::Client;

/// Returns every page of the answer, ordered by id.
pub async fn fetch(client: &Client, mut query: PriorityQuery) -> Result<Vec<JobPriority>> {
    let mut all = Vec::new();
    loop {
        let page: Vec<JobPriority> = client.request(Request::Priorities(query.clone())).await?;
        query.after = page.get(MAX_JOBS_PER_PAGE - 1).map(|job| job.id);
        all.extend(page);
        if query.after.is_none() {
            return Ok(all);
        }
    }
}
