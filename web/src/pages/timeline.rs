//! The page of the whole cluster over time.

use anthill_protocol::api::timeline::ClusterTimeline;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units;
use askama::Template;
use axum::Extension;
use jiff::Timestamp;

use super::form::{FilterForm, FormPageResult};
use super::{Frame, format, render};
use crate::charts::{self, Chart};
use crate::server::state::Session;

/// The periods that the page offers, and their values for From.
const SPANS: [(&str, &str); 5] =
    [("day", "-1d"), ("week", "-7d"), ("month", "-30d"), ("quarter", "-91d"), ("year", "-365d")];
/// A page with a longer interval than this changes too slowly to be worth refreshing.
const MAX_LIVE_INTERVAL_SECONDS: u64 = 300;

#[derive(Template)]
#[template(path = "timeline.html")]
struct TimelinePage {
    frame: Frame,
    form: FilterForm,
    timeline: Option<Box<ClusterTimeline>>,
    /// Whether the period begins before the cluster's first record.
    starts_late: bool,
    charts: Vec<Chart>,
}

impl TimelinePage {
    fn json_link(&self) -> String {
        self.form.api_link(&())
    }
}

pub(super) async fn page(session: Extension<Session>, mut form: FilterForm) -> FormPageResult {
    let [from, to] = form.period(Some(SPANS[0].1));
    let period = from.unwrap_or(Timestamp::UNIX_EPOCH)..to.unwrap_or(Timestamp::MAX);
    let timeline: Option<Box<ClusterTimeline>> =
        form.request(&session, Request::Timeline(period)).await?;
    let is_live = timeline.as_ref().is_some_and(|timeline| {
        to.is_none() && timeline.interval_seconds <= MAX_LIVE_INTERVAL_SECONDS
            || !timeline.warnings.is_empty()
    });
    let starts_late =
        timeline.as_ref().zip(from).is_some_and(|(it, from)| it.from > from.as_second());
    let charts = timeline.as_deref().map(charts::timeline::charts).unwrap_or_default();
    let frame = session.frame("The cluster over time", is_live);
    Ok((form.status(), render(TimelinePage { frame, form, timeline, starts_late, charts })?))
}
