//! The page that lists a user's sessions, tokens and calendar feeds, and revokes them.

use anthill_protocol::api::credentials::{CredentialView, full_list_warning};
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;

use super::{Frame, PageResult, render};
use crate::server::state::Session;

#[derive(Template)]
#[template(path = "sessions.html")]
struct SessionsPage {
    frame: Frame,
    user: String,
    is_proxied: bool,
    warning: Option<String>,
    listed: Vec<CredentialView>,
}

pub(super) async fn page(session: Extension<Session>) -> PageResult {
    let listed: Vec<CredentialView> = session.request(Request::Credentials(None)).await?;
    render(SessionsPage {
        frame: session.frame("Sessions and tokens", true),
        user: session.caller.name().into(),
        is_proxied: session.is_proxied,
        warning: full_list_warning(&listed),
        listed,
    })
}
