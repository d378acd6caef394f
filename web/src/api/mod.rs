//! `/api/v1`: the same JSON that the command line prints.
//!
//! Each route is stated once, and both the router and the OpenAPI document come from that.

mod admin;
mod downloads;
mod jobs;
mod json;
mod lists;
mod plugins;
mod reservations;
mod series;

use std::sync::Arc;

use anthill_protocol::request::{self, FromResponse, Request};
use anthill_protocol::reservation::Clash;
use anthill_protocol::room::Room;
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

use crate::failure::Failure;
use crate::{Visitor, parameters, uploads};

const ROOT: &str = "/api/v1";
static UPLOADS: Room = Room::for_requests_of(64 << 20);

/// The input of a route that takes none.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

type Render = fn(request::Response) -> Result<Response, Failure>;

struct Api {
    router: Router,
    paths: Value,
    /// Of what is sent to us, and of what we answer, in which every field is present.
    schemas: [SchemaGenerator; 2],
}

/// A route's `place` is its method and its path, such as `GET /jobs/{id}`.
impl Api {
    fn route<Input: JsonSchema>(
        &mut self,
        place: &str,
        summary: &str,
        answer: Value,
        handler: MethodRouter,
    ) {
        let input = Input::json_schema(&mut self.schemas[0]).to_value();
        self.describe(place, summary, input, answer, handler);
    }

    fn describe(
        &mut self,
        place: &str,
        summary: &str,
        input: Value,
        answers: Value,
        handler: MethodRouter,
    ) {
        let (method, path) = place.split_once(' ').unwrap_or_default();
        let in_path = path.split(['{', '}']).nth(1);
        let in_path = in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let mut parameters = Vec::from_iter(in_path);
        let id = place.to_ascii_lowercase().replace(['{', '}', ' '], "").replace('/', "_");
        let mut operation = json!({"operationId": id, "summary": summary, "responses": answers});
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

    fn json_of<Output: JsonSchema>(&mut self) -> Value {
        let schema = self.schemas[1].subschema_for::<Output>();
        json!({"200": {"description": "The answer", "content": {"application/json": {"schema": schema}}}})
    }

    /// `ask` gets what is in the path's braces, and the query or the body.
    fn relay<Input>(
        &mut self,
        place: &str,
        summary: &str,
        answer: Value,
        ask: fn(&str, Input) -> Result<Request, Failure>,
        render: Render,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
    {
        let has_body = place.starts_with('P');
        let read = move |argument: &str, query: Option<&str>, body: &[u8]| {
            let body = if body.is_empty() { b"{}" } else { body };
            ask(argument, if has_body { from_json(body)? } else { parameters::read(query)? })
        };
        self.route::<Input>(place, summary, answer, relay(place, Arc::new(read), render));
    }

    /// A route that answers with JSON.
    fn asks<Input, Output>(
        &mut self,
        place: &str,
        summary: &str,
        ask: fn(&str, Input) -> Result<Request, Failure>,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
        Output: FromResponse + Serialize + JsonSchema,
    {
        let answer = self.json_of::<Output>();
        self.relay(place, summary, answer, ask, |response| {
            Ok(json::whole(&Output::from_response(response)?)?)
        });
    }

    /// One that answers with text.
    fn reads<Input>(
        &mut self,
        place: &str,
        summary: &str,
        ask: fn(&str, Input) -> Result<Request, Failure>,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
    {
        let answer = json!({"200": {"description": "The text", "content": {"text/plain": {}}}});
        self.relay(place, summary, answer, ask, |response| {
            Ok(String::from_response(response)?.into_response())
        });
    }

    /// One that answers with nothing.
    fn orders<Input>(
        &mut self,
        place: &str,
        summary: &str,
        ask: fn(&str, Input) -> Result<Request, Failure>,
    ) where
        Input: DeserializeOwned + JsonSchema + 'static,
    {
        let answer = json!({"202": {"description": "It has been decided"}});
        self.relay(place, summary, answer, ask, |_| Ok(StatusCode::ACCEPTED.into_response()));
    }
}

/// What is replicated must pass over a later release's fields, so a misspelt one is caught here.
fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    let (mut json, mut unknown) = (serde_json::Deserializer::from_slice(body), None);
    let read = serde_ignored::deserialize(&mut json, |field| unknown = Some(field.to_string()));
    match (read.and_then(|input| json.end().map(|()| input)), unknown) {
        (_, Some(field)) => Err(Failure::bad(format!("bad JSON: unknown field `{field}`"))),
        (read, None) => read.map_err(|error| Failure::bad(format!("bad JSON: {error}"))),
    }
}

type Read = dyn Fn(&str, Option<&str>, &[u8]) -> Result<Request, Failure> + Send + Sync;

fn relay(place: &str, read: Arc<Read>, render: Render) -> MethodRouter {
    let method = match place.split(' ').next() {
        Some("POST") => MethodFilter::POST,
        Some("PUT") => MethodFilter::PUT,
        Some("DELETE") => MethodFilter::DELETE,
        _ => MethodFilter::GET,
    };
    on(
        method,
        async move |visitor: Extension<Visitor>, path: RawPathParams, request: extract::Request| {
            let (head, body) = request.into_parts();
            let (body, _room) = uploads::read(&UPLOADS, visitor.caller.name(), body).await?;
            let request =
                read(path.iter().next().map_or("", |(_, value)| value), head.uri.query(), &body)?;
            render(visitor.site.bridge.handle(&visitor.caller, request).await?)
        },
    )
}

pub(crate) fn routes(base: &str) -> Router {
    let settings = SchemaSettings::draft2020_12()
        .with(|all| all.definitions_path = "/components/schemas".into());
    let inputs = settings.clone().with(|all| all.inline_subschemas = true);
    let schemas = [inputs.into_generator(), settings.for_serialize().into_generator()];
    let mut api = Api { router: Router::new(), paths: json!({}), schemas };
    jobs::routes(&mut api);
    lists::routes(&mut api);
    downloads::routes(&mut api);
    admin::routes(&mut api);
    plugins::routes(&mut api);
    reservations::routes(&mut api);
    let clash = api.schemas[1].subschema_for::<Clash>();
    let refusal = json!({"type": "object", "properties": {"error": {"type": "string"}, "clash": clash}, "required": ["error"]});
    let document = json!({
        "openapi": "3.1.0",
        "info": {"title": "Anthill", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": format!("{base}{ROOT}")}],
        "security": [{"token": []}],
        "paths": api.paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "From `anthill token`"}},
            "responses": {"Refusal": {"description": "Why not", "content": {"application/json": {"schema": refusal}}}},
            "schemas": api.schemas[1].take_definitions(true),
        },
    });
    api.router.route(&format!("{ROOT}/openapi.json"), get(Json(document)))
}
