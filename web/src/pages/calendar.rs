//! The reservations: a calendar that `assets/calendar.js` draws, a list, and a feed.

use std::sync::Arc;

use anthill_protocol::request::Request;
use anthill_protocol::reservation::ReservationView;
use anthill_scheduler_bridge::Purpose;
use askama::Template;
use axum::Extension;
use axum::extract::{RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::pager::Pager;
use super::{Frame, Page, shown};
use crate::failure::Failure;
use crate::{Site, Visitor, answers, files, parameters};

const LISTED: usize = 100;
/// For so long, one that is over stays on the list.
const LINGER: SignedDuration = SignedDuration::from_hours(2);

#[derive(Template)]
#[template(path = "calendar.html")]
struct CalendarPage {
    frame: Frame,
    /// Whoever the proxy signs in has followed no link that would have brought one.
    key: String,
    is_admin: bool,
    listed: Vec<ReservationView>,
    pager: Pager,
}

pub(super) async fn page(visitor: Extension<Visitor>, RawQuery(query): RawQuery) -> Page {
    let period = Timestamp::now() - LINGER..Timestamp::MAX;
    let mut listed: Vec<ReservationView> = visitor.ask(Request::Reservations(period)).await?;
    listed.retain(|one| !(one.state.is_over() && one.changed_at <= one.from));
    let pager = Pager::from_query(query.as_deref(), LISTED, listed.len())?;
    let listed = listed.drain(pager.rows.clone()).collect();
    let (bridge, caller) = (&visitor.site.bridge, &visitor.caller);
    let key = if visitor.is_proxied { bridge.booking_key(caller) } else { String::new() };
    let (frame, is_admin) = (visitor.frame("Calendar", true), bridge.is_admin(caller));
    shown(CalendarPage { frame, key, is_admin, listed, pager })
}

#[derive(Deserialize)]
struct Subscription {
    #[serde(default)]
    key: String,
    /// Only those that they hold or share.
    user: Option<String>,
}

/// A calendar program can send no header, so its key is in the link.
pub(crate) async fn feed(
    site: State<Arc<Site>>,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, Failure> {
    let Subscription { key, user } = parameters::read(query.as_deref())?;
    let unknown = || {
        Failure::new(
            StatusCode::UNAUTHORIZED,
            "this needs a link from `anthill reservations --feed`",
        )
    };
    let caller = site.bridge.authenticate(Purpose::Feed, &key).ok_or_else(unknown)?;
    site.pace.admit(caller.name(), std::time::Instant::now())?;
    let visitor = Visitor { site: site.0, caller, is_proxied: false };
    let mut all: Vec<ReservationView> =
        visitor.ask(Request::Reservations(Timestamp::MIN..Timestamp::MAX)).await?;
    all.retain(|one| user.as_ref().is_none_or(|user| one.is_for(user)));
    let text = files::icalendar(visitor.site.bridge.cluster(), &all);
    let feed = ([(header::CONTENT_TYPE, "text/calendar; charset=utf-8")], text).into_response();
    Ok(answers::within(&visitor.site.answers, visitor.caller.name(), false, async { feed }).await)
}
