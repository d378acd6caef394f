//! The API routes that list and revoke sessions and tokens, and that sign a browser out.

use anthill_protocol::api::credentials::CredentialView;
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::rpc::request::{ApiError, Request, Revocation};
use axum::Extension;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::admin::change;
use super::{ApiBuilder, NoInput};
use crate::server::auth::KEY_HEADER;
use crate::server::cookies::Cookie;
use crate::server::error::HttpError;
use crate::server::state::Session;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Owner {
    /// Whose credentials are meant, for admins. The default is the caller's.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TokenBody {
    token: String,
}

async fn sign_out(session: Extension<Session>, headers: HeaderMap) -> Response {
    let has_token = headers.contains_key(header::AUTHORIZATION);
    // The key need not be valid. Another origin cannot make a browser send the header at all.
    if !has_token && !headers.contains_key(KEY_HEADER) {
        let why = "signing out with a cookie needs the header X-Anthill-Key";
        return HttpError::new(StatusCode::FORBIDDEN, why).into_response();
    }
    let revoked: Result<String, ApiError> =
        session.request(Request::Revoke(Revocation::Current)).await;
    if has_token || session.is_proxied {
        return revoked.map(|_| StatusCode::NO_CONTENT).map_err(HttpError::from).into_response();
    }
    // Remove the cookie whatever happens, so that nobody has to leave a browser signed in.
    let answer = revoked.map(|_| StatusCode::NO_CONTENT).map_err(|error| {
        let message =
            format!("this browser is signed out, but a copy of its cookie may still work: {error}");
        HttpError { message, ..HttpError::from(error) }
    });
    ([Cookie::session(&session.state).remove(&session.state)], answer).into_response()
}

pub(super) fn routes(api: &mut ApiBuilder) {
    api.json_route::<_, Vec<CredentialView>>(
        "GET /credentials",
        "A user's sessions, tokens and calendar feeds",
        |_, Owner { user }| Ok(Request::Credentials(user)),
    );
    api.command_route(
        "POST /credentials/{id}/revoke",
        "Revoke one session, token or feed by its id",
        |id, Owner { user }| Ok(Request::Revoke(Revocation::Listed { user, id: id.into() })),
    );
    api.route::<NoInput>(
        "POST /sign-out",
        "Revoke the session or token that comes with this request",
        json!({"204": {"description": "The credential has been revoked"}}),
        post(sign_out),
    );
    api.command_route("POST /tokens/revoke", "Revoke one token", |_, TokenBody { token }| {
        Ok(Request::Revoke(Revocation::Token(token)))
    });
    api.command_route(
        "DELETE /users/{name}/tokens",
        "Revoke all of a user's tokens and sign-ins",
        |name, NoInput {}| Ok(Request::Revoke(Revocation::AllOf(Some(name.into())))),
    );
    api.command_route("DELETE /tokens", "Revoke every token and sign-in", |_, NoInput {}| {
        change(SettingsChange::RevokeTokens)
    });
}
