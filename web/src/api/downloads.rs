//! The routes that give files.

use anthill_collector::clustercockpit;
use anthill_protocol::JobId;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::import::Imported;
use anthill_protocol::profile::Series;
use anthill_protocol::request::{Query, Request};
use anthill_protocol::usage::{Grouping, Ranking, UsageQuery, UsageReport, UsageRow};
use anthill_protocol::validation::MAX_TOP_ROWS;
use anthill_protocol::view::JobView;
use axum::extract::{Path, RawQuery};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Api, Nothing, series};
use crate::Visitor;
use crate::failure::Failure;
use crate::files::{self, UsageFormat};
use crate::parameters::{self, UsageParameters, period};

const JSON: &str = "application/json";
const CSV: &str = "text/csv";
const PARQUET: &str = "application/vnd.apache.parquet";
const TEXT: &str = "text/plain";

fn download(name: &str, kind: &str, body: impl IntoResponse) -> Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(header::CONTENT_TYPE, kind), (header::CONTENT_DISPOSITION, &disposition)], body)
        .into_response()
}

/// A file has no place to say that it is cut, so without `top` it has every row or is refused.
async fn uncut_usage(visitor: &Visitor, query: UsageQuery) -> Result<UsageReport, Failure> {
    let ranks_all_jobs =
        query.by == Grouping::Job && query.sort != Ranking::Key && query.top.is_none();
    let query = UsageQuery { top: query.top.or(ranks_all_jobs.then_some(MAX_TOP_ROWS)), ..query };
    let report = files::whole_usage(query, |query| visitor.ask(Request::Usage(query))).await?;
    let rows: u64 = report.totals.iter().map(|total| total.jobs).sum();
    if ranks_all_jobs && rows > MAX_TOP_ROWS as u64 {
        return Err(Failure::bad(format!(
            "that is {rows} rows, and only {MAX_TOP_ROWS} can be ranked; give `top`, or sort by key"
        )));
    }
    Ok(report)
}

async fn usage(
    visitor: Extension<Visitor>,
    RawQuery(query): RawQuery,
) -> Result<Response, Failure> {
    let parameters: UsageParameters = parameters::read(query.as_deref())?;
    let (format, query) = (parameters.format.unwrap_or(UsageFormat::Json), parameters.query()?);
    let query = if format == UsageFormat::Swf { files::for_trace(query) } else { query };
    let by = query.by;
    let report = uncut_usage(&visitor, query).await?;
    let bytes = off_thread(move || files::usage(&report, by, format)).await?;
    Ok(match format {
        UsageFormat::Json => download("usage.json", JSON, bytes),
        UsageFormat::Csv => download("usage.csv", CSV, bytes),
        UsageFormat::Parquet => download("usage.parquet", PARQUET, bytes),
        UsageFormat::Swf => download("usage.swf", TEXT, bytes),
    })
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
    /// Exclusive.
    to: Option<String>,
}

async fn data(
    visitor: Extension<Visitor>,
    id: Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, Failure> {
    let (id, DataParameters { format, from, to }): (JobId, _) =
        (id.parse()?, parameters::read(query.as_deref())?);
    let [from, to] = period(&from, &to, None)?;
    let series: Vec<Series> =
        visitor.ask(Request::Query(Query { job: Some(id), from, to, ..Query::default() })).await?;
    Ok(match format {
        DataFormat::Csv => download(&format!("job-{id}.csv"), CSV, series::streamed_csv(series)),
        DataFormat::Json => download(&format!("job-{id}.json"), JSON, series::streamed(series)),
    })
}

async fn report(visitor: Extension<Visitor>, id: Path<String>) -> Result<Response, Failure> {
    let id: JobId = id.parse()?;
    let page = crate::report(&*visitor.ask::<Box<_>>(Request::Profile(id, None)).await?)?;
    Ok(download(&format!("job-{id}.html"), "text/html", page))
}

/// One job's files from a ClusterCockpit archive.
#[derive(Serialize, Deserialize, JsonSchema)]
struct Archived {
    meta: Value,
    #[serde(default)]
    data: Value,
    /// Its `cluster.json`, if at hand.
    #[serde(default, skip_serializing)]
    cluster: Value,
}

async fn export(visitor: Extension<Visitor>, id: Path<String>) -> Result<Json<Archived>, Failure> {
    let job: Box<JobView> = visitor.ask(Request::Job(id.parse()?)).await?;
    let series = visitor.ask(Request::Query(clustercockpit::export_query(&job))).await?;
    let script: Option<String> = visitor.ask(Request::Script(job.id)).await.ok();
    let files = clustercockpit::write(
        &job,
        series,
        script.as_deref(),
        visitor.site.bridge.cluster().as_str(),
    );
    let files =
        files.ok_or_else(|| Failure::bad(format!("job {} has not run to an end", job.id)))?;
    Ok(Json(Archived { meta: files.meta, data: files.data, cluster: Value::Null }))
}

pub(super) fn routes(api: &mut Api) {
    let with = |mut answer: Value, kinds: &[&str]| {
        kinds.iter().for_each(|kind| answer["200"]["content"][kind] = json!({}));
        answer
    };
    let answer = with(api.json_of::<Vec<UsageRow>>(), &[CSV, PARQUET, TEXT]);
    api.route::<UsageParameters>("GET /usage", "Usage statistics", answer, get(usage));
    let answer = with(api.json_of::<Vec<Series>>(), &[CSV]);
    api.route::<DataParameters>("GET /jobs/{id}/data", "All of a job's series", answer, get(data));
    let answer = with(json!({"200": {"description": "The file"}}), &["text/html"]);
    api.route::<Nothing>("GET /jobs/{id}/report", "A job's page as one file", answer, get(report));
    let answer = api.json_of::<Archived>();
    api.route::<Nothing>(
        "GET /jobs/{id}/clustercockpit",
        "A job as ClusterCockpit archives it",
        answer,
        get(export),
    );
    api.asks::<_, Imported>(
        "POST /imports/clustercockpit",
        "Import a job",
        |_, Archived { meta, data, cluster }| {
            Ok(Request::Import(vec![
                clustercockpit::read(&meta, &data, &cluster).map_err(Failure::bad)?,
            ]))
        },
    );
}
