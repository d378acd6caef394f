//! The alerts that are firing, those that have been, and what each has done.

use anthill_protocol::alert::{AlertFilter, AlertState, AlertView, Silence};
use anthill_protocol::profile::{Script, ScriptStatus, ScriptType};
use anthill_protocol::request::Request;
use anthill_protocol::{JobId, Name};
use askama::Template;
use axum::Extension;
use axum::extract::RawQuery;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Frame, Page, shown};
use crate::{Visitor, parameters, words};

const PER_PAGE: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Asked {
    plugin: Option<String>,
    node: Option<Name>,
    job: Option<JobId>,
    to: Option<Timestamp>,
}

#[derive(Template)]
#[template(path = "alerts.html")]
struct AlertsPage {
    frame: Frame,
    asked: Asked,
    firing: Vec<AlertView>,
    past: Vec<AlertView>,
    /// The query of the next page.
    older: Option<String>,
    silences: Vec<Silence>,
    reactions: Vec<Script>,
}

pub(super) async fn page(visitor: Extension<Visitor>, RawQuery(query): RawQuery) -> Page {
    let asked: Asked = parameters::read(query.as_deref())?;
    let Asked { plugin, node, job, to } = asked.clone();
    let filter = AlertFilter { all: false, plugin, node, job, to: None, last: None };
    let firing = visitor.ask(Request::Alerts(filter.clone())).await?;
    let mut past: Vec<AlertView> =
        visitor.ask(Request::Alerts(AlertFilter { all: true, to, ..filter })).await?;
    // Alerts that fired in one round have one time, so a page ends between two rounds.
    let end = past
        .get(PER_PAGE - 1)
        .map(|last| last.since)
        .filter(|end| past.iter().any(|one| one.since < *end));
    past.retain(|alert| {
        alert.state == AlertState::Resolved && end.is_none_or(|end| alert.since >= end)
    });
    let older = end.map(|end| parameters::written(&Asked { to: Some(end), ..asked.clone() }));
    let mut reactions: Vec<Script> = visitor.ask(Request::Scripts).await?;
    reactions
        .retain(|one| one.r#type == ScriptType::Reaction && one.status != ScriptStatus::Example);
    let (frame, silences) =
        (visitor.frame("Alerts", to.is_none()), visitor.ask(Request::Silences).await?);
    shown(AlertsPage { frame, asked, firing, past, older, silences, reactions })
}
