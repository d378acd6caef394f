//! The routes whose lists come in pages. A page that is not the last has a `Link` header to the next.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::request::Request;
use anthill_protocol::search::JobFilter;
use anthill_protocol::settings::AdminAction;
use anthill_protocol::view::JobView;
use axum::Extension;
use axum::http::{HeaderValue, Uri, header};
use axum::response::Response;
use axum::routing::get;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Api, json};
use crate::Visitor;
use crate::failure::Failure;
use crate::parameters::{self, Search};

const ADMIN_LOG_PAGE: usize = 1000;

/// `next` is the parameter in which the next page's address differs from `uri`, with its value.
fn page(
    visitor: &Visitor,
    uri: &Uri,
    items: &[impl Serialize],
    next: Option<(&str, String)>,
) -> Result<Response, Failure> {
    let mut response = json::whole(&items)?;
    if let Some((name, value)) = next {
        let given = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given.filter(|(other, _)| other != name))
            .append_pair(name, &value)
            .finish();
        let link = format!("<{}{}?{query}>; rel=\"next\"", visitor.site.base, uri.path());
        let link = HeaderValue::try_from(link).map_err(std::io::Error::other)?;
        response.headers_mut().insert(header::LINK, link);
    }
    Ok(response)
}

async fn jobs(visitor: Extension<Visitor>, uri: Uri) -> Result<Response, Failure> {
    let filter = parameters::read::<Search>(uri.query())?.filter()?;
    let with_usage_so_far = JobFilter { is_live: true, ..filter.clone() };
    let jobs: Vec<JobView> = visitor.ask(Request::Jobs(with_usage_so_far)).await?;
    let mut next = None;
    if let Some(last) = jobs.last().filter(|_| jobs.len() == filter.page_size()) {
        let one_more = JobFilter { before: Some(last.id), limit: Some(1), ..filter };
        if !visitor.ask::<Vec<JobView>>(Request::Jobs(one_more)).await?.is_empty() {
            next = Some(("before", last.id.to_string()));
        }
    }
    page(&visitor, &uri, &jobs, next)
}

async fn alerts(visitor: Extension<Visitor>, uri: Uri) -> Result<Response, Failure> {
    let filter: AlertFilter = parameters::read(uri.query())?;
    let (alerts, older) = visitor.alert_page(filter).await?;
    page(&visitor, &uri, &alerts, older.map(|cursor| ("before", cursor.into())))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct AdminLogPage {
    /// The newest so many; by default 1,000.
    last: Option<usize>,
    /// Leaves out this many of the newest first.
    #[serde(default)]
    skip: usize,
}

async fn admin_log(visitor: Extension<Visitor>, uri: Uri) -> Result<Response, Failure> {
    let AdminLogPage { last, skip } = parameters::read(uri.query())?;
    let depth = last.unwrap_or(ADMIN_LOG_PAGE).saturating_add(skip);
    let actions: Vec<AdminAction> = visitor.ask(Request::AdminLog(depth.saturating_add(1))).await?;
    let shown = actions.len().saturating_sub(depth)..actions.len().saturating_sub(skip);
    let has_older = shown.start > 0 && !shown.is_empty();
    page(&visitor, &uri, &actions[shown], has_older.then(|| ("skip", depth.to_string())))
}

fn paged<Item: JsonSchema>(api: &mut Api) -> Value {
    let mut answer = api.json_of::<Vec<Item>>();
    let link =
        json!({"description": "The next page, if there is one", "schema": {"type": "string"}});
    answer["200"]["headers"] = json!({"Link": link});
    answer
}

pub(super) fn routes(api: &mut Api) {
    let answer = paged::<JobView>(api);
    let summary = "Search jobs, newest first, without their analysis";
    api.route::<Search>("GET /jobs", summary, answer, get(jobs));
    let answer = paged::<AlertView>(api);
    let summary = "Alerts and their actions, newest first";
    api.route::<AlertFilter>("GET /alerts", summary, answer, get(alerts));
    let answer = paged::<AdminAction>(api);
    api.route::<AdminLogPage>("GET /admin-log", "What admins have done", answer, get(admin_log));
}
