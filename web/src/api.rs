//! `/api/v1`: the same JSON that the command line prints.

use anthill_protocol::profile::{Profile, Series};
use anthill_protocol::request::{self, Action, JobFilter, Request};
use anthill_protocol::status::Status;
use anthill_protocol::units::{self, UnitError};
use anthill_protocol::view::{JobView, NodeView};
use anthill_protocol::{JobId, Name};
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::{Extension, Json};
use jiff::ZonedDateTime;
use serde::Deserialize;

use crate::Visitor;
use crate::failure::Failure;

type Reply<T> = Result<Json<T>, Failure>;

pub(crate) async fn status(visitor: Extension<Visitor>) -> Reply<Status> {
    Ok(Json(visitor.ask(Request::Status).await?))
}

pub(crate) async fn nodes(visitor: Extension<Visitor>) -> Reply<Vec<NodeView>> {
    Ok(Json(visitor.ask(Request::Nodes).await?))
}

pub(crate) async fn jobs(
    visitor: Extension<Visitor>,
    filter: Result<Query<JobFilter>, QueryRejection>,
) -> Reply<Vec<JobView>> {
    Ok(Json(visitor.ask(Request::Jobs(filter?.0)).await?))
}

pub(crate) async fn job(visitor: Extension<Visitor>, id: Path<String>) -> Reply<Box<JobView>> {
    Ok(Json(visitor.ask(Request::Job(id.parse()?)).await?))
}

pub(crate) async fn profile(visitor: Extension<Visitor>, id: Path<String>) -> Reply<Box<Profile>> {
    Ok(Json(visitor.ask(Request::Profile(id.parse()?)).await?))
}

pub(crate) async fn cancel(
    visitor: Extension<Visitor>,
    id: Path<String>,
) -> Result<StatusCode, Failure> {
    visitor.ask::<Vec<JobView>>(Request::act(Action::Cancel, vec![id.parse()?])).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parameters {
    metric: String,
    node: Option<Name>,
    job: Option<JobId>,
    from: Option<String>,
    to: Option<String>,
    interval: Option<String>,
}

fn parsed<T>(
    name: &str,
    text: Option<String>,
    parse: impl Fn(&str) -> Result<T, UnitError>,
) -> Result<Option<T>, Failure> {
    let refused = |error| Failure::new(StatusCode::BAD_REQUEST, format!("for `{name}`, {error}"));
    text.as_deref().map(parse).transpose().map_err(refused)
}

pub(crate) async fn query(
    visitor: Extension<Visitor>,
    parameters: Result<Query<Parameters>, QueryRejection>,
) -> Reply<Vec<Series>> {
    let Parameters { metric, node, job, from, to, interval } = parameters?.0;
    let now = ZonedDateTime::now();
    let instant = |text: &str| units::parse_instant(text, &now);
    let query = request::Query {
        metrics: vec![metric],
        node,
        job,
        from: parsed("from", from, instant)?,
        to: parsed("to", to, instant)?,
        interval_seconds: parsed("interval", interval, units::parse_duration)?,
    };
    Ok(Json(visitor.ask(Request::Query(query)).await?))
}
