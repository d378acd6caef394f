//! The page of firing and resolved alerts, with their actions.

use anthill_protocol::alert::{AlertFilter, AlertView, Silence};
use anthill_protocol::api::listing::AlertCursor;
use anthill_protocol::api::profile::{Script, ScriptStatus, ScriptType};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::{JobId, Name};
use askama::Template;
use axum::Extension;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::form::{FilterForm, FormPageResult};
use super::pager::Pager;
use super::{Frame, format, render};
use crate::server::state::Session;

const PER_PAGE: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AlertParameters {
    plugin: Option<String>,
    node: Option<Name>,
    job: Option<JobId>,
    /// Selects which resolved alerts are shown.
    before: Option<AlertCursor>,
    /// The page number within the firing alerts.
    page: Option<usize>,
}

#[derive(Template)]
#[template(path = "alerts.html")]
struct AlertsPage {
    frame: Frame,
    form: FilterForm,
    is_filtered: bool,
    firing: Vec<AlertView>,
    /// The part of `firing` that is shown.
    pager: Pager,
    past: Vec<AlertView>,
    /// The query string of the next page of resolved alerts.
    older: Option<String>,
    silences: Vec<Silence>,
    reactions: Vec<Script>,
}

impl AlertsPage {
    fn may_silence(&self, alert: &AlertView) -> bool {
        self.frame.is_admin && alert.resolved_at.is_none() && !alert.silenced
    }

    /// Returns the fields of a request for the narrowest silence that covers an alert.
    fn silence_of(&self, alert: &AlertView) -> serde_json::Value {
        let nodes = alert.node.as_slice();
        serde_json::json!({"plugin": alert.plugin, "nodes": nodes, "job": alert.job})
    }

    fn shown_firing(&self) -> &[AlertView] {
        &self.firing[self.pager.rows.clone()]
    }
}

pub(super) async fn page(session: Extension<Session>, mut form: FilterForm) -> FormPageResult {
    let asked: AlertParameters = form.read();
    // `to` selects which resolved alerts are shown.
    let to = form.parse("to", str::parse::<Timestamp>);
    let AlertParameters { plugin, node, job, before, page } = asked.clone();
    let is_filtered = plugin.is_some() || node.is_some() || job.is_some();
    let filter = AlertFilter { plugin, node, job, ..AlertFilter::all_firing() };
    let firing: Vec<AlertView> =
        form.request(&session, Request::Alerts(filter.clone())).await?.unwrap_or_default();
    let pager = Pager::new(page, PER_PAGE, firing.len(), |page| {
        form.link(&AlertParameters { page: Some(page), ..asked.clone() })
    });
    let resolved =
        AlertFilter { all: true, only_resolved: true, to, before, last: Some(PER_PAGE), ..filter };
    let (past, older) =
        if form.is_valid() { session.alert_page(resolved).await? } else { Default::default() };
    let older = older.map(|_| form.link(&AlertParameters { before: older, ..asked }));
    let mut reactions: Vec<Script> = session.request(Request::Scripts).await?;
    reactions
        .retain(|one| one.r#type == ScriptType::Reaction && one.status != ScriptStatus::Example);
    let frame = session.frame("Alerts", form.is_valid() && to.is_none() && before.is_none());
    let silences = session.request(Request::Silences).await?;
    let status = form.status();
    let page =
        AlertsPage { frame, form, is_filtered, firing, pager, past, older, silences, reactions };
    Ok((status, render(page)?))
}
