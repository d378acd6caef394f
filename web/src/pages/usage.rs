//! The page of usage statistics.

use anthill_protocol::api::usage::{
    Grouping, UsageOrder, UsagePeriod, UsageQuery, UsageReport, UsageRow,
};
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;
use axum::extract::RawQuery;

use super::{Frame, PageResult, Tile, format, render};
use crate::server::parameters::{self, UsageParameters};
use crate::server::state::Session;

const SHOWN_ROWS: usize = 500;
const MAX_WASTEFUL_ROWS: usize = 5;
const GROUPINGS: [(Grouping, &str); 6] = [
    (Grouping::User, "user"),
    (Grouping::Account, "account"),
    (Grouping::Association, "association"),
    (Grouping::Partition, "partition"),
    (Grouping::Node, "node"),
    (Grouping::Job, "job"),
];

#[derive(Template)]
#[template(path = "usage.html")]
struct UsagePage {
    frame: Frame,
    asked: UsageParameters,
    tiles: [Tile; 4],
    report: UsageReport,
    wasteful: Vec<UsageRow>,
}

impl UsagePage {
    fn grouping(&self) -> &'static str {
        GROUPINGS.iter().find(|(by, _)| *by == self.asked.by).map_or("", |(_, name)| name)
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
            share: format::efficiency(&total),
            detail: format!("and {} wasted", format::hours(total.cpu_seconds_wasted)),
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

pub(super) fn wasteful(mut report: UsageReport) -> Vec<UsageRow> {
    report.rows.retain(|row| row.cpu_seconds_wasted >= Some(1.0));
    report.rows
}

pub(super) async fn page(session: Extension<Session>, RawQuery(query): RawQuery) -> PageResult {
    let mut asked: UsageParameters = parameters::read(query.as_deref())?;
    if query.is_none() {
        asked.from = Some("-30d".into());
        asked.every = None;
    }
    asked.format = None;
    asked.top = None;
    let query = UsageQuery {
        top: Some(SHOWN_ROWS),
        sort: asked.sort.take().unwrap_or(UsageOrder::Allocated),
        ..asked.clone().query()?
    };
    let whole = UsageQuery {
        every: None,
        sort: UsageOrder::Wasted,
        top: Some(MAX_WASTEFUL_ROWS),
        ..query.clone()
    };
    let (report, whole) = tokio::try_join!(
        session.request(Request::Usage(query)),
        session.request(Request::Usage(whole))
    )?;
    render(UsagePage {
        frame: session.frame("Usage", false),
        asked,
        tiles: tiles(&whole),
        report,
        wasteful: wasteful(whole),
    })
}
