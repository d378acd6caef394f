//! The reservations page, with a calendar that `assets/calendar.js` draws and a list, and the
//! iCalendar feed.

use std::sync::Arc;

use anthill_protocol::reservation::ReservationView;
use anthill_protocol::rpc::request::Request;
use anthill_scheduler_bridge::TokenPurpose;
use askama::Template;
use axum::Extension;
use axum::extract::{RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::pager::Pager;
use super::{Frame, PageResult, render};
use crate::server::error::HttpError;
use crate::server::state::{AppState, Session};
use crate::server::{parameters, response_limits};

const RESERVATIONS_PER_PAGE: usize = 100;
/// How long a reservation stays on the list after it is over.
const LINGER: SignedDuration = SignedDuration::from_hours(2);

#[derive(Template)]
#[template(path = "calendar.html")]
struct CalendarPage {
    frame: Frame,
    listed: Vec<ReservationView>,
    pager: Pager,
}

pub(super) async fn page(session: Extension<Session>, RawQuery(query): RawQuery) -> PageResult {
    let period = Timestamp::now() - LINGER..Timestamp::MAX;
    let mut listed: Vec<ReservationView> = session.request(Request::Reservations(period)).await?;
    listed.retain(|one| !(one.state.is_over() && one.changed_at <= one.from));
    let pager = Pager::from_query(query.as_deref(), RESERVATIONS_PER_PAGE, listed.len())?;
    let listed = listed.drain(pager.rows.clone()).collect();
    render(CalendarPage { frame: session.frame("Calendar", true), listed, pager })
}

#[derive(Deserialize)]
struct FeedParameters {
    #[serde(default)]
    key: String,
    /// Only reservations that this user holds or shares.
    user: Option<String>,
}

/// Serves the iCalendar feed. A calendar program cannot send headers, so its key is in the URL.
pub(crate) async fn feed(
    state: State<Arc<AppState>>,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, HttpError> {
    let FeedParameters { key, user } = parameters::read(query.as_deref())?;
    let unknown = || {
        HttpError::new(
            StatusCode::UNAUTHORIZED,
            "this needs a link from `anthill reservations --feed`",
        )
    };
    let caller = state.bridge.authenticate(TokenPurpose::Feed, &key).ok_or_else(unknown)?;
    state.rate_limiter.admit(caller.name(), std::time::Instant::now())?;
    let session = Session { state: state.0, caller, is_proxied: false };
    let mut all: Vec<ReservationView> =
        session.request(Request::Reservations(Timestamp::MIN..Timestamp::MAX)).await?;
    all.retain(|one| user.as_ref().is_none_or(|user| one.is_for(user)));
    let text = anthill_formats::export::icalendar(session.state.bridge.cluster(), &all);
    let feed = ([(header::CONTENT_TYPE, "text/calendar; charset=utf-8")], text).into_response();
    Ok(response_limits::within_budget(
        &session.state.response_budget,
        session.caller.name(),
        false,
        async { feed },
    )
    .await)
}
