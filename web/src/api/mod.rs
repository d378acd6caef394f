//! The HTTP API under `/api/v1`, which returns the same JSON that the command line prints.
//!
//! Each route is declared once, and both the router and the OpenAPI document are built from that.

mod admin;
mod credentials;
mod downloads;
mod file_names;
mod job_updates;
mod jobs;
mod json;
mod lists;
pub(crate) mod mesos;
mod plugins;
pub(crate) mod prometheus;
mod reservations;
mod series;
mod stacks;
mod timeline;

use std::sync::Arc;

use anthill_protocol::reservation::Conflict;
use anthill_protocol::rpc::request::{self, FromResponse, Request};
use anthill_transport::memory_budget::MemoryBudget;
use axum::extract::{self, RawPathParams};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, get, on};
use axum::{Extension, Json, Router};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::server::error::HttpError;
use crate::server::state::Session;
use crate::server::{parameters, uploads};

const ROOT: &str = "/api/v1";
static UPLOADS: MemoryBudget = MemoryBudget::new(64 << 20);

/// The input of a route that takes none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NoInput {}

type Render = fn(request::Response) -> Result<Response, HttpError>;

/// Builds the router and the OpenAPI document together.
struct ApiBuilder {
    router: Router,
    paths: Value,
    /// The schema generators for requests and for responses. In a response, every field is present.
    schemas: [SchemaGenerator; 2],
}

/// In these methods, `endpoint` is a route's method and path, such as `GET /jobs/{id}`.
impl ApiBuilder {
    fn route<Input: JsonSchema>(
        &mut self,
        endpoint: &str,
        summary: &str,
        responses: Value,
        handler: MethodRouter,
    ) {
        let input = Input::json_schema(&mut self.schemas[0]).to_value();
        self.describe(endpoint, summary, input, responses, handler);
    }

    fn describe(
        &mut self,
        endpoint: &str,
        summary: &str,
        input: Value,
        responses: Value,
        handler: MethodRouter,
    ) {
        let (method, path) = endpoint.split_once(' ').unwrap_or_default();
        let in_path = path.split(['{', '}']).nth(1);
        let in_path = in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let mut parameters = Vec::from_iter(in_path);
        let id = endpoint.to_ascii_lowercase().replace(['{', '}', ' '], "").replace('/', "_");
        let mut operation = json!({"operationId": id, "summary": summary, "responses": responses});
        operation["responses"]["default"] = json!({"$ref": "#/components/responses/Refusal"});
        if matches!(method, "GET" | "DELETE") {
            let is_required = |name: &str| {
                input["required"].as_array().is_some_and(|all| all.contains(&name.into()))
            };
            let fields = input["properties"].as_object().into_iter().flatten();
            parameters.extend(fields.map(|(name, schema)| json!({"name": name, "in": "query", "required": is_required(name), "schema": schema})));
        } else if input.get("properties").is_some() {
            operation["requestBody"] = json!({"content": {"application/json": {"schema": input}}});
        }
        operation["parameters"] = parameters.into();
        self.paths[path][method.to_ascii_lowercase()] = operation;
        self.router = std::mem::take(&mut self.router).route(&format!("{ROOT}{path}"), handler);
    }

    fn json_responses<Output: JsonSchema>(&mut self) -> Value {
        let schema = self.schemas[1].subschema_for::<Output>();
        json!({"200": {"description": "The answer", "content": {"application/json": {"schema": schema}}}})
    }

    /// Adds a route that sends one request to the bridge. `to_request` gets the path's parameter,
    /// and the query or the body.
    fn relay<Input>(
        &mut self,
        endpoint: &str,
        summary: &str,
        responses: Value,
        to_request: fn(&str, Input) -> Result<Request, HttpError>,
        render: Render,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
    {
        let has_body = endpoint.starts_with('P');
        let read = move |argument: &str, query: Option<&str>, body: &[u8]| {
            let body = if body.is_empty() { b"{}" } else { body };
            to_request(argument, if has_body { from_json(body)? } else { parameters::read(query)? })
        };
        self.route::<Input>(endpoint, summary, responses, relay(endpoint, Arc::new(read), render));
    }

    /// Adds a route that responds with JSON.
    fn json_route<Input, Output>(
        &mut self,
        endpoint: &str,
        summary: &str,
        to_request: fn(&str, Input) -> Result<Request, HttpError>,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
        Output: FromResponse + Serialize + JsonSchema,
    {
        let responses = self.json_responses::<Output>();
        self.relay(endpoint, summary, responses, to_request, |response| {
            Ok(json::to_response(&Output::from_response(response)?)?)
        });
    }

    /// Adds a route that responds with plain text.
    fn text_route<Input>(
        &mut self,
        endpoint: &str,
        summary: &str,
        to_request: fn(&str, Input) -> Result<Request, HttpError>,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
    {
        let responses = json!({"200": {"description": "The text", "content": {"text/plain": {}}}});
        self.relay(endpoint, summary, responses, to_request, |response| {
            Ok(String::from_response(response)?.into_response())
        });
    }

    /// Adds a route that responds with 202 and no body.
    fn command_route<Input>(
        &mut self,
        endpoint: &str,
        summary: &str,
        to_request: fn(&str, Input) -> Result<Request, HttpError>,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
    {
        let responses = json!({"202": {"description": "The change has been committed"}});
        self.relay(endpoint, summary, responses, to_request, |_| {
            Ok(StatusCode::ACCEPTED.into_response())
        });
    }
}

/// Parses a JSON body, and rejects unknown fields. The types that Raft replicates must ignore the
/// fields of later releases, so they cannot reject a misspelt field themselves.
fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, HttpError> {
    let mut json = serde_json::Deserializer::from_slice(body);
    let mut unknown = None;
    let read = serde_ignored::deserialize(&mut json, |field| unknown = Some(field.to_string()));
    match (read.and_then(|input| json.end().map(|()| input)), unknown) {
        (_, Some(field)) => {
            Err(HttpError::bad_request(format!("bad JSON: unknown field `{field}`")))
        }
        (read, None) => read.map_err(|error| HttpError::bad_request(format!("bad JSON: {error}"))),
    }
}

type ParseRequest = dyn Fn(&str, Option<&str>, &[u8]) -> Result<Request, HttpError> + Send + Sync;

fn relay(endpoint: &str, read: Arc<ParseRequest>, render: Render) -> MethodRouter {
    let method = match endpoint.split(' ').next() {
        Some("POST") => MethodFilter::POST,
        Some("PUT") => MethodFilter::PUT,
        Some("DELETE") => MethodFilter::DELETE,
        _ => MethodFilter::GET,
    };
    on(
        method,
        async move |session: Extension<Session>, path: RawPathParams, request: extract::Request| {
            let (head, body) = request.into_parts();
            let (body, _budget) = uploads::read(&UPLOADS, session.caller.name(), body).await?;
            let request =
                read(path.iter().next().map_or("", |(_, value)| value), head.uri.query(), &body)?;
            render(session.state.bridge.handle(&session.caller, request).await?)
        },
    )
}

pub(crate) fn routes(base: &str) -> Router {
    let settings = SchemaSettings::draft2020_12()
        .with(|all| all.definitions_path = "/components/schemas".into());
    let inputs = settings.clone().with(|all| all.inline_subschemas = true);
    let schemas = [inputs.into_generator(), settings.for_serialize().into_generator()];
    let mut api = ApiBuilder { router: Router::new(), paths: json!({}), schemas };
    jobs::routes(&mut api);
    job_updates::routes(&mut api);
    lists::routes(&mut api);
    downloads::routes(&mut api);
    stacks::routes(&mut api);
    timeline::routes(&mut api);
    admin::routes(&mut api);
    credentials::routes(&mut api);
    plugins::routes(&mut api);
    reservations::routes(&mut api);
    let conflict = api.schemas[1].subschema_for::<Conflict>();
    let refusal = json!({"type": "object", "properties": {"error": {"type": "string"}, "clash": conflict, "needs_sign_in": {"type": "boolean"}}, "required": ["error"]});
    let document = json!({
        "openapi": "3.1.0",
        "info": {"title": "Anthill", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": format!("{base}{ROOT}")}],
        "security": [{"token": []}],
        "paths": api.paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "From `anthill token`"}},
            "responses": {"Refusal": {"description": "Why the request failed", "content": {"application/json": {"schema": refusal}}}},
            "schemas": api.schemas[1].take_definitions(true),
        },
    });
    api.router.route(&format!("{ROOT}/openapi.json"), get(Json(document)))
}
