//! The API routes that return paginated lists. Every page but the last has a `Link` header to the
//! next.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::rpc::request::Request;
use axum::Extension;
use axum::http::{HeaderValue, Uri, header};
use axum::response::Response;
use axum::routing::get;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ApiBuilder, json};
use crate::server::error::HttpError;
use crate::server::parameters::{self, SearchParameters};
use crate::server::state::Session;

const ADMIN_LOG_PAGE: usize = 1000;

/// Builds the response for one page. `next` is the name and value of the query parameter that turns
/// `uri` into the next page's address.
fn page(
    session: &Session,
    uri: &Uri,
    items: &[impl Serialize],
    next: Option<(&str, String)>,
) -> Result<Response, HttpError> {
    let mut response = json::to_response(&items)?;
    if let Some((name, value)) = next {
        let given = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given.filter(|(other, _)| other != name))
            .append_pair(name, &value)
            .finish();
        let link = format!("<{}{}?{query}>; rel=\"next\"", session.state.base, uri.path());
        let link = HeaderValue::try_from(link).map_err(std::io::Error::other)?;
        response.headers_mut().insert(header::LINK, link);
    }
    Ok(response)
}

async fn jobs(session: Extension<Session>, uri: Uri) -> Result<Response, HttpError> {
    let filter = parameters::read::<SearchParameters>(uri.query())?.filter()?;
    let with_usage_so_far = JobFilter { is_live: true, ..filter.clone() };
    let jobs: Vec<JobView> = session.request(Request::Jobs(with_usage_so_far)).await?;
    let mut next = None;
    if let Some(last) = jobs.last().filter(|_| jobs.len() == filter.page_size()) {
        let one_more = JobFilter { before: Some(last.id), limit: Some(1), ..filter };
        if !session.request::<Vec<JobView>>(Request::Jobs(one_more)).await?.is_empty() {
            next = Some(("before", last.id.to_string()));
        }
    }
    page(&session, &uri, &jobs, next)
}

async fn alerts(session: Extension<Session>, uri: Uri) -> Result<Response, HttpError> {
    let filter: AlertFilter = parameters::read(uri.query())?;
    let (alerts, older) = session.alert_page(filter).await?;
    page(&session, &uri, &alerts, older.map(|cursor| ("before", cursor.into())))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct AdminLogPage {
    /// How many of the newest entries to return. The default is 1,000.
    last: Option<usize>,
    /// How many of the newest entries to skip first.
    #[serde(default)]
    skip: usize,
}

async fn admin_log(session: Extension<Session>, uri: Uri) -> Result<Response, HttpError> {
    let AdminLogPage { last, skip } = parameters::read(uri.query())?;
    let depth = last.unwrap_or(ADMIN_LOG_PAGE).saturating_add(skip);
    let actions: Vec<AdminAction> =
        session.request(Request::AdminLog(depth.saturating_add(1))).await?;
    let shown = actions.len().saturating_sub(depth)..actions.len().saturating_sub(skip);
    let has_older = shown.start > 0 && !shown.is_empty();
    page(&session, &uri, &actions[shown], has_older.then(|| ("skip", depth.to_string())))
}

fn paged<Item: JsonSchema>(api: &mut ApiBuilder) -> Value {
    let mut responses = api.json_responses::<Vec<Item>>();
    let link =
        json!({"description": "The next page, if there is one", "schema": {"type": "string"}});
    responses["200"]["headers"] = json!({"Link": link});
    responses
}

pub(super) fn routes(api: &mut ApiBuilder) {
    let responses = paged::<JobView>(api);
    let summary = "Search jobs, newest first, without their analysis";
    api.route::<SearchParameters>("GET /jobs", summary, responses, get(jobs));
    let responses = paged::<AlertView>(api);
    let summary = "Alerts and their actions, newest first";
    api.route::<AlertFilter>("GET /alerts", summary, responses, get(alerts));
    let responses = paged::<AdminAction>(api);
    api.route::<AdminLogPage>("GET /admin-log", "What admins have done", responses, get(admin_log));
}
