//! The API routes for a job's call stacks.

use std::io::ErrorKind;

use anthill_formats::export::stacks::{self, StackFormat};
use anthill_protocol::api::stacks::{Clock, Snapshot, StackGroup, StackReport, StackSelection};
use anthill_protocol::rpc::request::{FromResponse, Request};
use anthill_protocol::{JobId, Name};
use anthill_transport::blocking::run_blocking;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use axum::response::Response;
use axum::routing::get;
use schemars::JsonSchema;
use serde::Deserialize;

use super::downloads::{CSV, JSON, TEXT, download, with_kinds};
use super::{ApiBuilder, NoInput, json};
use crate::server::error::HttpError;
use crate::server::parameters::{self, period};
use crate::server::state::Session;

const GZIP: &str = "application/gzip";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct FunctionParameters {
    rank: Option<u32>,
    /// The thread's place in its process, in order of creation. The main thread is 0.
    thread: Option<u32>,
    step: Option<String>,
    command: Option<String>,
    node: Option<Name>,
    from: Option<String>,
    /// The end of the period, exclusive.
    to: Option<String>,
    clock: Clock,
    format: StackFormat,
}

async fn functions(
    session: Extension<Session>,
    id: Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    let job: JobId = id.parse()?;
    let FunctionParameters { rank, thread, step, command, node, from, to, clock, format } =
        parameters::read(query.as_deref())?;
    let [from, to] = period(&from, &to, None)?;
    let tree = format.tree_size();
    let selection = StackSelection { rank, thread, step, command, node, from, to, clock, tree };
    let report: Box<StackReport> = session.request(Request::StackReport { job, selection }).await?;
    let written = run_blocking(move || stacks::write(&report, &format!("Job {job}"), format)).await;
    let bytes = written.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => HttpError::bad_request(error),
        _ => error.into(),
    })?;
    let kind = match format {
        StackFormat::Json | StackFormat::Speedscope => JSON,
        StackFormat::Csv => CSV,
        StackFormat::Folded => TEXT,
        StackFormat::Pprof => GZIP,
    };
    Ok(download(&format!("job-{job}-{clock}.{}", format.extension()), kind, bytes))
}

pub(super) fn routes(api: &mut ApiBuilder) {
    let responses = with_kinds(api.json_responses::<StackReport>(), &[CSV, TEXT, GZIP]);
    api.route::<FunctionParameters>(
        "GET /jobs/{id}/functions",
        "A job's functions, files and MPI calls, or its call stacks for another tool",
        responses,
        get(functions),
    );
    let responses = api.json_responses::<Vec<StackGroup>>();
    api.relay(
        "GET /jobs/{id}/stacks",
        "Where a running job's ranks are, or where an ended job's were at its last snapshot",
        responses,
        |id, NoInput {}| Ok(Request::Stacks(id.parse()?)),
        |response| Ok(json::to_response(&Box::<Snapshot>::from_response(response)?.groups)?),
    );
}
