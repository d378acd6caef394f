//! The API routes that return files.

use anthill_formats::clustercockpit;
use anthill_formats::export::{self, UsageFormat};
use anthill_protocol::JobId;
use anthill_protocol::api::import::ImportOutcome;
use anthill_protocol::api::profile::{Profile, Series};
use anthill_protocol::api::usage::{
    Grouping, Hotspots, UsageOrder, UsageQuery, UsageReport, UsageRow,
};
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::request::{Query, Request};
use anthill_protocol::rpc::validation::MAX_TOP_ROWS;
use anthill_transport::blocking::run_blocking;
use axum::extract::{Path, RawQuery};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ApiBuilder, NoInput, file_names, series};
use crate::pages::monthly_report::MonthlyReport;
use crate::server::error::HttpError;
use crate::server::parameters::{self, HotspotParameters, UsageParameters, period};
use crate::server::state::Session;

pub(super) const JSON: &str = "application/json";
pub(super) const CSV: &str = "text/csv";
const PARQUET: &str = "application/vnd.apache.parquet";
pub(super) const TEXT: &str = "text/plain";

pub(super) fn download(name: &str, kind: &str, body: impl IntoResponse) -> Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(header::CONTENT_TYPE, kind), (header::CONTENT_DISPOSITION, &disposition)], body)
        .into_response()
}

/// Fetches a complete usage report. A file cannot say that it is truncated, so without `top` it has
/// every row, or the request is rejected.
async fn complete_usage(session: &Session, query: UsageQuery) -> Result<UsageReport, HttpError> {
    let ranks_all_jobs = query.groupings().contains(Grouping::Job)
        && query.sort != UsageOrder::Key
        && query.top.is_none();
    let query = UsageQuery { top: query.top.or(ranks_all_jobs.then_some(MAX_TOP_ROWS)), ..query };
    let report =
        export::fetch_all_usage(query, |query| session.request(Request::Usage(query))).await?;
    let rows = report.rows.len() as u64 + report.omitted_rows;
    if ranks_all_jobs && rows > MAX_TOP_ROWS as u64 {
        return Err(HttpError::bad_request(format!(
            "the result has {rows} rows, and at most {MAX_TOP_ROWS} can be ranked; give `top`, \
             or sort by key"
        )));
    }
    Ok(report)
}

async fn usage(
    session: Extension<Session>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    let parameters: UsageParameters = parameters::read(query.as_deref())?;
    let format = parameters.format.unwrap_or(UsageFormat::Json);
    let query = parameters.query()?;
    let query = if format == UsageFormat::Swf { export::for_trace(query) } else { query };
    let by = query.groupings();
    let name = file_names::usage(&query, Timestamp::now());
    let report = complete_usage(&session, query).await?;
    let bytes = run_blocking(move || export::usage(&report, by, format)).await?;
    let (extension, kind) = match format {
        UsageFormat::Json => ("json", JSON),
        UsageFormat::Csv => ("csv", CSV),
        UsageFormat::Parquet => ("parquet", PARQUET),
        UsageFormat::Swf => ("swf", TEXT),
    };
    Ok(download(&format!("{name}.{extension}"), kind, bytes))
}

async fn monthly_report(
    session: Extension<Session>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    let asked: MonthlyReport = parameters::read(query.as_deref())?;
    let usage = |query| session.request(Request::Usage(query));
    let (name, page) = asked.render(usage).await?;
    Ok(download(&name, "text/html", page))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum DataFormat {
    #[default]
    Json,
    Csv,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct DataParameters {
    format: DataFormat,
    from: Option<String>,
    /// The end of the period, exclusive.
    to: Option<String>,
}

async fn data(
    session: Extension<Session>,
    id: Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    let id: JobId = id.parse()?;
    let DataParameters { format, from, to } = parameters::read(query.as_deref())?;
    let [from, to] = period(&from, &to, None)?;
    let series: Vec<Series> = session
        .request(Request::Query(Query { job: Some(id), from, to, ..Query::default() }))
        .await?;
    Ok(match format {
        DataFormat::Csv => download(&format!("job-{id}.csv"), CSV, series::streamed_csv(series)),
        DataFormat::Json => download(&format!("job-{id}.json"), JSON, series::streamed(series)),
    })
}

async fn report(session: Extension<Session>, id: Path<String>) -> Result<Response, HttpError> {
    let id: JobId = id.parse()?;
    let profile: Box<Profile> = session.request(Request::Profile(id, None)).await?;
    let stacks = |selection| session.request(Request::StackReport { job: id, selection });
    let page =
        crate::pages::job::report(*profile, session.request(Request::ArrayTasks(id)), stacks)
            .await?;
    Ok(download(&format!("job-{id}.html"), "text/html", page))
}

/// One job's files from a ClusterCockpit archive.
#[derive(Serialize, Deserialize, JsonSchema)]
struct ArchivedJob {
    meta: Value,
    #[serde(default)]
    data: Value,
    /// The archive's `cluster.json`, if available.
    #[serde(default, skip_serializing)]
    cluster: Value,
}

async fn export(
    session: Extension<Session>,
    id: Path<String>,
) -> Result<Json<ArchivedJob>, HttpError> {
    let job: Box<JobView> = session.request(Request::Job(id.parse()?)).await?;
    let series = session.request(Request::Query(clustercockpit::export_query(&job))).await?;
    let script: Option<String> = session.request(Request::Script(job.id)).await.ok();
    let files = anthill_formats::clustercockpit::write(
        &job,
        series,
        script.as_deref(),
        session.state.bridge.cluster().as_str(),
    );
    let files = files.ok_or_else(|| {
        HttpError::bad_request(format!("job {} has not finished running", job.id))
    })?;
    Ok(Json(ArchivedJob { meta: files.meta, data: files.data, cluster: Value::Null }))
}

/// Adds media types to the description of a route's answer.
pub(super) fn with_kinds(mut responses: Value, kinds: &[&str]) -> Value {
    for kind in kinds {
        responses["200"]["content"][kind] = json!({});
    }
    responses
}

pub(super) fn routes(api: &mut ApiBuilder) {
    let html_file = || with_kinds(json!({"200": {"description": "The file"}}), &["text/html"]);
    let responses = with_kinds(api.json_responses::<Vec<UsageRow>>(), &[CSV, PARQUET, TEXT]);
    api.route::<UsageParameters>("GET /usage", "Usage statistics", responses, get(usage));
    api.json_route::<HotspotParameters, Hotspots>(
        "GET /usage/hotspots",
        "The functions and libraries with the most CPU time, for admins",
        |_, asked| Ok(Request::Hotspots(asked.query()?)),
    );
    api.text_route::<NoInput>("GET /usage/digest", "Your digest of the last week", |_, _| {
        Ok(Request::WeeklyDigest)
    });
    api.route::<MonthlyReport>(
        "GET /usage/report",
        "A month's usage as one file",
        html_file(),
        get(monthly_report),
    );
    let responses = with_kinds(api.json_responses::<Vec<Series>>(), &[CSV]);
    api.route::<DataParameters>(
        "GET /jobs/{id}/data",
        "All of a job's series",
        responses,
        get(data),
    );
    api.route::<NoInput>(
        "GET /jobs/{id}/report",
        "A job's page as one file",
        html_file(),
        get(report),
    );
    let responses = api.json_responses::<ArchivedJob>();
    api.route::<NoInput>(
        "GET /jobs/{id}/clustercockpit",
        "A job as ClusterCockpit archives it",
        responses,
        get(export),
    );
    api.json_route::<_, ImportOutcome>(
        "POST /imports/clustercockpit",
        "Import a job",
        |_, ArchivedJob { meta, data, cluster }| {
            Ok(Request::Import(vec![
                anthill_formats::clustercockpit::read(&meta, &data, &cluster)
                    .map_err(HttpError::bad_request)?,
            ]))
        },
    );
}
