//! Prometheus's HTTP API under `/prometheus/api/v1`, as Grafana and `promtool` use it, and the
//! page `/metrics`, which Prometheus scrapes.
//!
//! As in Prometheus, parameters come from the query string or a form's body, and unknown ones are
//! ignored.

use anthill_formats::prometheus::api;
use anthill_promql::parse_duration_ms;
use anthill_protocol::api::promql::{
    PromqlError, PromqlOutcome, PromqlQuestion, PromqlRequest, ScrapedSeries, SeriesSearch,
};
use anthill_protocol::rpc::request::Request;
use anthill_transport::blocking::run_blocking;
use anthill_transport::memory_budget::MemoryBudget;
use axum::extract::{self, RawPathParams, RawQuery};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, get, on};
use axum::{Extension, Json, Router};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::server::error::{HttpError, PROMETHEUS_ROOT};
use crate::server::state::Session;
use crate::server::uploads;

/// The release of Prometheus whose language and API this follows. Clients choose features by it.
const PROMETHEUS_VERSION: &str = "3.0.0";
const GET_OR_POST: MethodFilter = MethodFilter::GET.or(MethodFilter::POST);
static FORMS: MemoryBudget = MemoryBudget::new(1 << 20);

struct Parameters(Vec<(String, String)>);

fn invalid(name: &str, why: impl std::fmt::Display) -> HttpError {
    HttpError::bad_request(format!("invalid parameter \"{name}\": {why}"))
}

fn seconds_as_ms(text: &str) -> Option<i64> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| seconds.is_finite())?;
    Some((seconds * 1000.0).round() as i64)
}

/// Reads Unix seconds or RFC 3339. Go's clients write "no start" and "no end" as times in years
/// that RFC 3339 does not allow.
fn parse_time_ms(text: &str) -> Option<i64> {
    match text {
        "-292273086-05-16T16:47:06Z" => Some(i64::MIN),
        "292277025-08-18T07:12:54.999999999Z" => Some(i64::MAX),
        // A zone's plus sign becomes a space in a URL that was typed by hand.
        _ => seconds_as_ms(text).or_else(|| {
            let at = text.parse().or_else(|_| text.replace(' ', "+").parse::<Timestamp>());
            at.ok().map(Timestamp::as_millisecond)
        }),
    }
}

impl Parameters {
    /// A parameter in the body takes precedence.
    fn new(query: Option<&str>, body: &[u8]) -> Self {
        let both = [body, query.unwrap_or_default().as_bytes()];
        Self(both.into_iter().flat_map(|part| form_urlencoded::parse(part).into_owned()).collect())
    }

    fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        let named = self.0.iter().filter(move |(known, _)| known == name);
        named.map(|(_, value)| value.trim()).filter(|value| !value.is_empty())
    }

    fn parsed<T>(
        &self,
        name: &str,
        kind: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, HttpError> {
        let refusal = |text| invalid(name, format!("cannot parse {text:.100?} to a valid {kind}"));
        self.all(name).next().map(|text| parse(text).ok_or_else(|| refusal(text))).transpose()
    }

    fn time_ms(&self, name: &str) -> Result<Option<i64>, HttpError> {
        self.parsed(name, "timestamp", parse_time_ms)
    }

    fn duration_ms(&self, name: &str) -> Result<Option<i64>, HttpError> {
        self.parsed(name, "duration", |text| {
            seconds_as_ms(text).or_else(|| parse_duration_ms(text))
        })
    }

    fn query(&self) -> Result<String, HttpError> {
        required("query", self.all("query").next().map(String::from))
    }

    fn search(&self) -> Result<SeriesSearch, HttpError> {
        Ok(SeriesSearch {
            selectors: self.all("match[]").map(String::from).collect(),
            start_ms: self.time_ms("start")?,
            end_ms: self.time_ms("end")?,
        })
    }

    fn request(&self, question: PromqlQuestion) -> Result<PromqlRequest, HttpError> {
        let timeout_ms = self.duration_ms("timeout")?.filter(|&ms| ms > 0).map(i64::unsigned_abs);
        // For metadata, a negative limit means none.
        let limit = self.parsed("limit", "number", |text| text.parse::<i64>().ok())?;
        Ok(PromqlRequest { question, timeout_ms, limit: limit.and_then(|it| it.try_into().ok()) })
    }
}

fn required<T>(name: &str, value: Option<T>) -> Result<T, HttpError> {
    value.ok_or_else(|| invalid(name, "it is required"))
}

fn range(parameters: &Parameters) -> Result<PromqlQuestion, HttpError> {
    let start_ms = required("start", parameters.time_ms("start")?)?;
    let end_ms = required("end", parameters.time_ms("end")?)?;
    let step_ms = required("step", parameters.duration_ms("step")?)?;
    Ok(PromqlQuestion::Range { query: parameters.query()?, times_ms: start_ms..=end_ms, step_ms })
}

fn failure(error: PromqlError) -> HttpError {
    let status = match error {
        PromqlError::BadData(_) => StatusCode::BAD_REQUEST,
        PromqlError::Execution(_) => StatusCode::UNPROCESSABLE_ENTITY,
        PromqlError::Timeout(_) | PromqlError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let is_timeout = matches!(error, PromqlError::Timeout(_));
    HttpError { is_timeout, ..HttpError::new(status, error) }
}

/// A route that asks one question. `question` also gets the path's parameter, if there is one.
fn asking(question: fn(&Parameters, &str) -> Result<PromqlQuestion, HttpError>) -> MethodRouter {
    let handler = async move |session: Extension<Session>,
                              path: RawPathParams,
                              request: extract::Request|
                -> Result<Response, HttpError> {
        let (head, body) = request.into_parts();
        let (body, _budget) = uploads::read(&FORMS, session.caller.name(), body).await?;
        let parameters = Parameters::new(head.uri.query(), &body);
        let in_path = path.iter().next().map_or("", |(_, value)| value);
        let request = parameters.request(question(&parameters, in_path)?)?;
        let outcome: PromqlOutcome = session.request(Request::Promql(request)).await?;
        let answer = outcome.map_err(failure)?;
        let text = run_blocking(move || api::success(&answer)).await?;
        Ok(super::json::response(text.into()))
    };
    on(GET_OR_POST, handler)
}

/// A route whose answer never changes.
fn constant(data: Value) -> MethodRouter {
    on(GET_OR_POST, Json(json!({"status": "success", "data": data})))
}

async fn scrape(
    session: Extension<Session>,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, HttpError> {
    let choice = |text: &str| match &*text.to_ascii_lowercase() {
        "all" => Some(ScrapedSeries::All),
        "anthill" => Some(ScrapedSeries::Anthill),
        _ => None,
    };
    let parameters = Parameters::new(query.as_deref(), b"");
    let wanted = parameters.parsed("series", "choice; use all or anthill", choice)?;
    let request = Request::Exposition(wanted.unwrap_or(ScrapedSeries::Automatic));
    let text: String = session.request(request).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

pub(crate) fn routes() -> Router {
    // Leave out `features`. Grafana would otherwise assume that the server is Mimir, and expect
    // Mimir's API for rules.
    let build = json!({
        "version": PROMETHEUS_VERSION,
        "revision": concat!("anthill-", env!("CARGO_PKG_VERSION")),
        "branch": "", "buildUser": "", "buildDate": "", "goVersion": "",
    });
    let routes = [
        (
            "query",
            asking(|all, _| {
                Ok(PromqlQuestion::Instant { query: all.query()?, time_ms: all.time_ms("time")? })
            }),
        ),
        ("query_range", asking(|all, _| range(all))),
        ("series", asking(|all, _| Ok(PromqlQuestion::Series(all.search()?)))),
        ("labels", asking(|all, _| Ok(PromqlQuestion::LabelNames(all.search()?)))),
        (
            "label/{name}/values",
            asking(|all, name| Ok(PromqlQuestion::LabelValues(name.into(), all.search()?))),
        ),
        (
            "metadata",
            asking(|all, _| Ok(PromqlQuestion::Metadata(all.all("metric").next().map(Into::into)))),
        ),
        ("status/buildinfo", constant(build)),
        ("rules", constant(json!({"groups": []}))),
        ("query_exemplars", constant(json!([]))),
    ];
    routes
        .into_iter()
        .fold(Router::new().route("/metrics", get(scrape)), |router, (path, route)| {
            router.route(&format!("{PROMETHEUS_ROOT}api/v1/{path}"), route)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_durations_are_read_in_each_form_that_clients_send() {
        let time = |query: &str| Parameters::new(Some(query), b"").time_ms("time").ok();
        for text in ["1.5", "15e-1", "1970-01-01T00:00:01.5Z", "1970-01-01T01:00:01.5+01:00"] {
            assert_eq!(time(&format!("time={text}")), Some(Some(1500)), "{text}");
        }
        assert_eq!([time("time="), time("time=NaN"), time("time=soon")], [Some(None), None, None]);
        let step =
            |body: &str| Parameters::new(Some("step=9"), body.as_bytes()).duration_ms("step");
        let steps = ["", "step=0.25", "step=1m30s"].map(|body| step(body).ok().flatten());
        assert_eq!(steps, [9000, 250, 90_000].map(Some));
    }
}
