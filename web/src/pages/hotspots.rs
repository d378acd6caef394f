//! The admins' page of the cluster's busiest functions and libraries.

use anthill_protocol::api::usage::{Hotspot, Hotspots, UsageQuery};
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;

use super::form::{FilterForm, FormPageResult};
use super::{Frame, format, render, usage};
use crate::server::parameters::HotspotParameters;
use crate::server::state::Session;

#[derive(Template)]
#[template(path = "hotspots.html")]
struct HotspotsPage {
    frame: Frame,
    form: FilterForm,
    asked: HotspotParameters,
    finding_kinds: Vec<String>,
    hotspots: Option<Hotspots>,
}

/// Each of the page's lists, with its id and title.
fn lists(hotspots: &Hotspots) -> [(&'static str, &'static str, &[Hotspot]); 2] {
    [
        ("functions", "Functions", &hotspots.functions),
        ("libraries", "Libraries", &hotspots.libraries),
    ]
}

pub(super) async fn page(session: Extension<Session>, mut form: FilterForm) -> FormPageResult {
    let asked: HotspotParameters = form.read();
    let [from, to] = form.period(Some("-30d"));
    let query = UsageQuery { from, to, ..asked.clone().query()? };
    let page = HotspotsPage {
        frame: session.frame("Functions and libraries", false),
        hotspots: form.request(&session, Request::Hotspots(query)).await?,
        finding_kinds: usage::finding_kinds(&session).await?,
        form,
        asked,
    };
    Ok((page.form.status(), render(page)?))
}
