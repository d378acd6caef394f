//! The page of usage statistics.

use anthill_protocol::api::profile::{Script, ScriptType};
use anthill_protocol::api::search::ANY_FINDING;
use anthill_protocol::api::usage::{
    Grouping, Groupings, UsageOrder, UsageQuery, UsageReport, UsageRow,
};
use anthill_protocol::rpc::request::{ApiError, Request};
use askama::Template;
use axum::Extension;
use jiff::{Timestamp, ToSpan};

use super::form::{FilterForm, FormPageResult};
use super::pager::{self, Pager};
use super::{Frame, Tile, format, render};
use crate::server::parameters::{SearchParameters, UsageParameters};
use crate::server::state::Session;

const ROWS_PER_PAGE: usize = 100;
const OFFERED_MONTHS: usize = 24;
/// The reports that answer the most common questions, each with its title, keys and order.
const VIEWS: [(&str, Groupings, UsageOrder); 4] = [
    ("By user", Groupings(Grouping::User, None), UsageOrder::Allocated),
    ("By application", Groupings(Grouping::Application, None), UsageOrder::Allocated),
    ("Wasted, by finding", Groupings(Grouping::Finding, None), UsageOrder::Wasted),
    ("Who needs help", WHO_NEEDS_HELP, UsageOrder::Wasted),
];
pub(super) const WHO_NEEDS_HELP: Groupings = Groupings(Grouping::User, Some(Grouping::Finding));

#[derive(Template)]
#[template(path = "usage.html")]
struct UsagePage {
    frame: Frame,
    form: FilterForm,
    asked: UsageParameters,
    finding_kinds: Vec<String>,
    /// The report, and the fields that are derived from it, are empty if the form has an error.
    report: UsageReport,
    pager: Pager,
    tiles: [Tile; 4],
    wasteful: Vec<UsageRow>,
}

/// The kinds of finding that a form's filter offers.
pub(super) async fn finding_kinds(session: &Session) -> Result<Vec<String>, ApiError> {
    let scripts: Vec<Script> = session.request(Request::Scripts).await?;
    let findings = scripts.into_iter().filter(|script| script.r#type == ScriptType::Finding);
    let mut kinds = Vec::from_iter(findings.map(|script| script.kind));
    kinds.sort();
    Ok(kinds)
}

/// A row's key for one grouping, as pages show it.
pub(super) fn key_text(row: &UsageRow, by: Grouping) -> String {
    match (by, &row.job) {
        (Grouping::Job, Some(job)) => format!("{} {}", row.key_for(by), job.name),
        (Grouping::Finding, _) => format::term(row.key_for(by)),
        _ => row.key_for(by).into(),
    }
}

impl UsagePage {
    /// The title and the query string of each of the [`VIEWS`], and whether it is the one shown.
    fn views(&self) -> Vec<(&'static str, String, bool)> {
        let views = VIEWS.into_iter().map(|(title, by, sort)| {
            let finding = (by == WHO_NEEDS_HELP).then(|| ANY_FINDING.into());
            let asked = UsageParameters {
                by,
                sort: Some(sort),
                finding,
                every: None,
                ..self.asked.clone()
            };
            (title, self.form.link(&asked), by == self.asked.by)
        });
        views.collect()
    }

    /// The query string of the page of hotspots, for the same jobs.
    fn hotspots_link(&self) -> String {
        let UsageParameters { user, account, partition, finding, .. } = &self.asked;
        self.form.link(&[
            ("user", user),
            ("account", account),
            ("partition", partition),
            ("finding", finding),
        ])
    }

    fn groupings(&self) -> Vec<String> {
        self.asked.by.iter().map(|by| by.to_string()).collect()
    }

    fn second_grouping(&self) -> String {
        self.asked.by.1.map(|by| by.to_string()).unwrap_or_default()
    }

    /// The text of each of a row's keys, with the path of the page that it links to.
    fn keys(&self, row: &UsageRow) -> Vec<(String, Option<String>)> {
        self.asked.by.iter().map(|by| (key_text(row, by), self.key_path(row, by))).collect()
    }

    fn key_path(&self, row: &UsageRow, by: Grouping) -> Option<String> {
        let key = row.key_for(by);
        let UsageParameters { user, account, partition, finding, .. } = self.asked.clone();
        let mut search =
            SearchParameters { user, account, partition, finding, ..Default::default() };
        // A key in brackets stands for what is unknown, or for a former user, so no search finds it.
        let is_searchable = |by| by == Grouping::Name || !row.key_for(by).ends_with(')');
        match by {
            Grouping::Job => return Some(format!("jobs/{key}")),
            Grouping::Association | Grouping::Application => return None,
            _ if !is_searchable(by) => return None,
            Grouping::User if self.asked.by.1.is_none() => {
                let name: String = form_urlencoded::byte_serialize(key.as_bytes()).collect();
                return Some(format!("users/{}", name.replace('+', "%20")));
            }
            _ => {}
        }
        for by in self.asked.by.iter().filter(|by| is_searchable(*by)) {
            let key = row.key_for(by);
            match by {
                Grouping::User => search.user = Some(key.into()),
                Grouping::Account => search.account = Some(key.into()),
                Grouping::Partition => search.partition = Some(key.into()),
                Grouping::Node => search.node = key.parse().ok(),
                Grouping::Name => search.name = Some(key.into()),
                Grouping::Finding => search.finding = Some(key.into()),
                Grouping::Association | Grouping::Job | Grouping::Application => {}
            }
        }
        Some(format!("jobs?{}", self.form.link(&search)))
    }

    /// The latest months, as values and names, from the current one back.
    fn months(&self) -> Vec<(String, String)> {
        let first = self.form.zone().to_datetime(Timestamp::now()).date().first_of_month();
        let months = first.series((-1).months()).take(OFFERED_MONTHS);
        months
            .map(|day| (day.strftime("%Y-%m").to_string(), day.strftime("%B %Y").to_string()))
            .collect()
    }

    /// Returns a bar's height, as a percentage of the largest period's.
    fn height(&self, cpu_seconds: Option<f64>) -> String {
        let most = self
            .report
            .totals
            .iter()
            .map(|row| row.cpu_seconds_allocated.max(row.cpu_seconds.unwrap_or(0.0)));
        format!("{:.1}%", 100.0 * cpu_seconds.unwrap_or(0.0) / most.fold(1e-9, f64::max))
    }
}

/// Builds the headline figures of a report that has a single period.
pub(super) fn tiles(report: &UsageReport) -> [Tile; 4] {
    let total = report.totals.first().cloned().unwrap_or_default();
    [
        Tile {
            name: "Jobs",
            used: total.jobs.to_string(),
            against: "ran".into(),
            share: None,
            detail: format!("with {} GPU-hours", format::hours(Some(total.gpu_seconds_allocated))),
        },
        Tile {
            name: "Allocated",
            used: format::hours(Some(total.cpu_seconds_allocated)),
            against: "core-hours".into(),
            share: total.utilization,
            detail: format!("{} of the cluster", format::percent(total.utilization)),
        },
        Tile {
            name: "Used",
            used: format::hours(total.cpu_seconds),
            against: "core-hours".into(),
            share: total.efficiency,
            detail: format!(
                "{} efficiency, and {} wasted",
                format::percent(total.efficiency),
                format::hours(total.cpu_seconds_wasted)
            ),
        },
        Tile {
            name: "Wait, on average",
            used: format::duration(total.mean_wait_seconds),
            against: String::new(),
            share: None,
            detail: format!("and {} at most", format::duration(total.max_wait_seconds)),
        },
    ]
}

pub(super) fn wasteful(report: &UsageReport) -> Vec<UsageRow> {
    let rows = report.most_wasteful.iter();
    rows.filter(|row| row.cpu_seconds_wasted >= Some(1.0)).cloned().collect()
}

pub(super) async fn page(session: Extension<Session>, mut form: FilterForm) -> FormPageResult {
    let page_number = form.take_page_number();
    let first_row = pager::offset(page_number, ROWS_PER_PAGE);
    let typed: UsageParameters = form.read();
    let [from, to] = form.period(Some("-30d"));
    let query = UsageQuery {
        from,
        to,
        zone: Some(form.zone_name()),
        top: None,
        page: Some(first_row..first_row.saturating_add(ROWS_PER_PAGE)),
        lists_most_wasteful: true,
        sort: typed.sort.unwrap_or(UsageOrder::Allocated),
        ..typed.clone().query()?
    };
    let asked =
        UsageParameters { by: query.groupings(), then_by: None, format: None, top: None, ..typed };
    // The tiles and the most wasteful rows cover the whole range, so a report that is divided into
    // periods needs a second one.
    let undivided =
        query.every.map(|_| UsageQuery { every: None, page: Some(0..0), ..query.clone() });
    let report: Option<UsageReport> = form.request(&session, Request::Usage(query)).await?;
    let undivided: Option<UsageReport> = match undivided.filter(|_| report.is_some()) {
        Some(query) => Some(session.request(Request::Usage(query)).await?),
        None => None,
    };
    let report = report.unwrap_or_default();
    let whole = undivided.as_ref().unwrap_or(&report);
    // The table already starts with the most wasteful rows, if it is sorted by waste.
    let is_redundant = asked.sort == Some(UsageOrder::Wasted) && asked.every.is_none();
    let row_count = report.rows.len() + report.omitted_rows as usize;
    let link = |page| format!("{}&page={page}#rows", form.link(&asked));
    let page = UsagePage {
        pager: Pager::new(page_number, ROWS_PER_PAGE, row_count, link),
        frame: session.frame("Usage", false),
        finding_kinds: finding_kinds(&session).await?,
        tiles: tiles(whole),
        wasteful: if is_redundant { Vec::new() } else { wasteful(whole) },
        form,
        asked,
        report,
    };
    Ok((page.form.status(), render(page)?))
}
