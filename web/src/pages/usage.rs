//! Usage statistics.

use anthill_protocol::request::Request;
use anthill_protocol::usage::{Every, Grouping, Ranking, UsageQuery, UsageReport, UsageRow};
use askama::Template;
use axum::Extension;
use axum::extract::RawQuery;

use super::{Frame, Page, Tile, shown};
use crate::parameters::{self, UsageParameters};
use crate::{Visitor, words};

const SHOWN_ROWS: usize = 500;
const SHOWN_WASTERS: usize = 5;
const GROUPINGS: [(Grouping, &str); 5] = [
    (Grouping::User, "user"),
    (Grouping::Account, "account"),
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

    /// Against the largest period's.
    fn height(&self, cpu_seconds: Option<f64>) -> String {
        let most = self
            .report
            .totals
            .iter()
            .map(|row| row.cpu_seconds_allocated.max(row.cpu_seconds.unwrap_or(0.0)));
        format!("{:.1}%", 100.0 * cpu_seconds.unwrap_or(0.0) / most.fold(1e-9, f64::max))
    }
}

/// Of a report that has one period.
pub(super) fn tiles(report: &UsageReport) -> [Tile; 4] {
    let total = report.totals.first().cloned().unwrap_or_default();
    [
        Tile {
            name: "Jobs",
            used: total.jobs.to_string(),
            against: "ran".into(),
            share: None,
            detail: format!("with {} GPU-hours", words::hours(Some(total.gpu_seconds_allocated))),
        },
        Tile {
            name: "Allocated",
            used: words::hours(Some(total.cpu_seconds_allocated)),
            against: "core-hours".into(),
            share: total.utilization,
            detail: format!("{} of the cluster", words::percent(total.utilization)),
        },
        Tile {
            name: "Used",
            used: words::hours(total.cpu_seconds),
            against: "core-hours".into(),
            share: words::efficiency(&total),
            detail: format!("and {} wasted", words::hours(total.cpu_seconds_wasted)),
        },
        Tile {
            name: "Wait, on average",
            used: words::duration(total.mean_wait_seconds),
            against: String::new(),
            share: None,
            detail: format!("and {} at most", words::duration(total.max_wait_seconds)),
        },
    ]
}

pub(super) fn wasteful(mut report: UsageReport) -> Vec<UsageRow> {
    report.rows.retain(|row| row.cpu_seconds_wasted >= Some(1.0));
    report.rows
}

pub(super) async fn page(visitor: Extension<Visitor>, RawQuery(query): RawQuery) -> Page {
    let mut asked: UsageParameters = parameters::read(query.as_deref())?;
    if query.is_none() {
        (asked.from, asked.every) = (Some("-30d".into()), None);
    }
    (asked.format, asked.top) = (None, None);
    let query = UsageQuery {
        top: Some(SHOWN_ROWS),
        sort: asked.sort.take().unwrap_or(Ranking::Allocated),
        ..asked.clone().query()?
    };
    let whole = UsageQuery {
        every: None,
        sort: Ranking::Wasted,
        top: Some(SHOWN_WASTERS),
        ..query.clone()
    };
    let (report, whole) =
        tokio::try_join!(visitor.ask(Request::Usage(query)), visitor.ask(Request::Usage(whole)))?;
    shown(UsagePage {
        frame: visitor.frame("Usage", false),
        asked,
        tiles: tiles(&whole),
        report,
        wasteful: wasteful(whole),
    })
}
