//! The alerts that are firing, those that have been, and what each has done.

use anthill_protocol::alert::{AlertFilter, AlertView, Silence};
use anthill_protocol::listing::AlertCursor;
use anthill_protocol::profile::{Script, ScriptStatus, ScriptType};
use anthill_protocol::request::{Refusal, Request};
use anthill_protocol::{JobId, Name};
use askama::Template;
use axum::Extension;
use axum::extract::RawQuery;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::pager::Pager;
use super::{Frame, Page, shown};
use crate::{Visitor, parameters, words};

const PER_PAGE: usize = 100;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Asked {
    plugin: Option<String>,
    node: Option<Name>,
    job: Option<JobId>,
    /// These two select resolved alerts.
    to: Option<Timestamp>,
    before: Option<AlertCursor>,
    /// Of the firing alerts.
    page: Option<usize>,
}

#[derive(Template)]
#[template(path = "alerts.html")]
struct AlertsPage {
    frame: Frame,
    asked: Asked,
    firing: Vec<AlertView>,
    /// The part of `firing` that is shown.
    pager: Pager,
    past: Vec<AlertView>,
    /// The query of the next page.
    older: Option<String>,
    silences: Vec<Silence>,
    reactions: Vec<Script>,
}

impl AlertsPage {
    fn shown_firing(&self) -> &[AlertView] {
        &self.firing[self.pager.rows.clone()]
    }
}

impl Visitor {
    /// One page of alerts, and if there are older ones, the `before` that selects them.
    pub(crate) async fn alert_page(
        &self,
        filter: AlertFilter,
    ) -> Result<(Vec<AlertView>, Option<AlertCursor>), Refusal> {
        let alerts: Vec<AlertView> = self.ask(Request::Alerts(filter.clone())).await?;
        let Some(next) = filter.after_page(&alerts) else { return Ok((alerts, None)) };
        let one_more = AlertFilter { last: Some(1), ..next.clone() };
        let older: Vec<AlertView> = self.ask(Request::Alerts(one_more)).await?;
        Ok((alerts, next.before.filter(|_| !older.is_empty())))
    }
}

pub(super) async fn page(visitor: Extension<Visitor>, RawQuery(query): RawQuery) -> Page {
    let asked: Asked = parameters::read(query.as_deref())?;
    let Asked { plugin, node, job, to, before, page } = asked.clone();
    let filter = AlertFilter { plugin, node, job, ..AlertFilter::every_firing() };
    let firing: Vec<AlertView> = visitor.ask(Request::Alerts(filter.clone())).await?;
    let pager = Pager::new(page, PER_PAGE, firing.len(), |page| {
        parameters::written(&Asked { page: Some(page), ..asked.clone() })
    });
    let resolved =
        AlertFilter { all: true, only_resolved: true, to, before, last: Some(PER_PAGE), ..filter };
    let (past, older) = visitor.alert_page(resolved).await?;
    let older = older.map(|_| parameters::written(&Asked { before: older, ..asked.clone() }));
    let mut reactions: Vec<Script> = visitor.ask(Request::Scripts).await?;
    reactions
        .retain(|one| one.r#type == ScriptType::Reaction && one.status != ScriptStatus::Example);
    let (frame, silences) = (
        visitor.frame("Alerts", to.is_none() && before.is_none()),
        visitor.ask(Request::Silences).await?,
    );
    shown(AlertsPage { frame, asked, firing, pager, past, older, silences, reactions })
}
