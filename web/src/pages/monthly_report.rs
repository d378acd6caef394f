//! The monthly report: a month's usage as one HTML file, with no scripts, that is laid out for paper.

use anthill_protocol::api::usage::{
    Grouping, Groupings, TableQuery, UsageOrder, UsagePeriod, UsageQuery, UsageReport, UsageRow,
    UsageTable,
};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::{self, format_count};
use askama::Template;
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};
use schemars::JsonSchema;
use serde::Deserialize;

use super::format;
use super::usage::{WHO_NEEDS_HELP, key_text};

const MAX_ROWS: u8 = 12;

/// The month and the jobs to report on.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MonthlyReport {
    /// A month such as `2027-03` or `march`, or `this`, or by default `last`.
    pub month: Option<String>,
    /// The time zone, such as `Europe/Berlin`. The default is the collector's.
    pub zone: Option<String>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
}

/// The title, the note, the keys and the order of each table.
const TABLES: [(&str, &str, Groupings, UsageOrder); 7] = [
    ("Accounts", "", Groupings(Grouping::Account, None), UsageOrder::Allocated),
    ("Partitions", "", Groupings(Grouping::Partition, None), UsageOrder::Allocated),
    ("Users", "", Groupings(Grouping::User, None), UsageOrder::Allocated),
    (
        "Applications",
        "A job counts under the command that used most of its CPU time, or as (unknown) if none was seen.",
        Groupings(Grouping::Application, None),
        UsageOrder::Allocated,
    ),
    (
        "Waste by finding",
        "A job counts under its main finding, as (none) if it has none, or as (unknown) if it was not assessed.",
        Groupings(Grouping::Finding, None),
        UsageOrder::Wasted,
    ),
    ("Who needs help", "Only jobs with a finding count here.", WHO_NEEDS_HELP, UsageOrder::Wasted),
    (
        "The most wasteful jobs",
        "",
        Groupings(Grouping::Job, Some(Grouping::User)),
        UsageOrder::Wasted,
    ),
];

struct Table {
    title: &'static str,
    note: &'static str,
    by: Groupings,
    report: UsageTable,
}

impl Table {
    fn headings(&self) -> Vec<String> {
        self.by.iter().map(|by| by.to_string()).collect()
    }

    fn keys(&self, row: &UsageRow) -> Vec<String> {
        self.by.iter().map(|by| key_text(row, by)).collect()
    }

    fn omitted(&self) -> Option<String> {
        let count = self.report.omitted_rows;
        (count > 0).then(|| format!("Left out: {}.", format_count(count, "smaller row")))
    }
}

/// One day of the chart. Positions and heights are percentages.
struct Column {
    day: usize,
    left: f64,
    width: f64,
    middle: f64,
    /// The class and the height of each bar.
    bars: [(&'static str, f64); 2],
}

#[derive(Template)]
#[template(path = "monthly_report.html")]
struct ReportPage {
    title: String,
    scope: String,
    /// The names of the month and of the one before.
    months: [String; 2],
    totals: [UsageRow; 2],
    days: Vec<UsageRow>,
    tables: Vec<Table>,
}

impl ReportPage {
    /// Each headline figure's name, and its value in the month and in the one before.
    fn figures(&self) -> Vec<(&'static str, String, String)> {
        type Figure = fn(&UsageRow) -> String;
        let figures: [(&str, Figure); 8] = [
            ("Jobs", |row| row.jobs.to_string()),
            ("Core-hours held", |row| format::hours(Some(row.cpu_seconds_allocated))),
            ("Core-hours wasted", |row| format::hours(row.cpu_seconds_wasted)),
            ("Efficiency", |row| format::percent(row.efficiency)),
            ("Share of capacity", |row| format::percent(row.utilization)),
            ("GPU-hours held", |row| format::hours(Some(row.gpu_seconds_allocated))),
            ("Mean wait", |row| format::duration(row.mean_wait_seconds)),
            ("Energy, estimated", |row| format::energy(row.energy_joules)),
        ];
        let [now, before] = &self.totals;
        figures.into_iter().map(|(name, figure)| (name, figure(now), figure(before))).collect()
    }

    /// The CPU seconds at the top of the chart.
    fn busiest_day(&self) -> f64 {
        let days = self.days.iter();
        days.map(|it| it.cpu_seconds_allocated.max(it.cpu_seconds.unwrap_or(0.0)))
            .fold(0.0, f64::max)
    }

    fn columns(&self) -> Vec<Column> {
        let step = 100.0 / self.days.len() as f64;
        let scale = 100.0 / self.busiest_day().max(1e-9);
        let columns = self.days.iter().enumerate().map(|(place, row)| Column {
            day: place + 1,
            left: step * (place as f64 + 0.1),
            width: step * 0.8,
            middle: step * (place as f64 + 0.5),
            bars: [
                ("held", scale * row.cpu_seconds_allocated),
                ("used", scale * row.cpu_seconds.unwrap_or(0.0)),
            ],
        });
        columns.collect()
    }
}

/// Returns the first day of the month that a user typed. A bare name means the latest such month.
fn parse_month(text: &str, today: Date) -> Option<Date> {
    let text = text.trim().to_ascii_lowercase();
    let mut recent = today.first_of_month().series((-1).months()).take(12);
    let is_named = |month: &Date, name: &str| {
        name.len() >= 3 && month.strftime("%B").to_string().to_ascii_lowercase().starts_with(name)
    };
    let number = |name: &str| {
        let named = (1..=12).find(|&month| is_named(&Date::constant(2000, month, 1), name));
        named.or_else(|| name.parse().ok())
    };
    let words = text.split([' ', '-', '/', '.', ',']).filter(|word| !word.is_empty());
    match words.collect::<Vec<_>>()[..] {
        ["this" | "current" | "now"] | ["this", "month"] => recent.next(),
        ["last" | "previous"] | ["last", "month"] => recent.nth(1),
        [name] => recent.find(|month| is_named(month, name)),
        [year, month] | [month, year] if year.len() == 4 && year.starts_with(['1', '2']) => {
            Date::new(year.parse().ok()?, number(month)?, 1).ok()
        }
        _ => None,
    }
}

impl MonthlyReport {
    /// Says which jobs and which time the report covers.
    fn scope(&self, report: &UsageReport, written_at: &str, is_complete: bool) -> String {
        let filters =
            [("user", &self.user), ("account", &self.account), ("partition", &self.partition)];
        let filters = filters
            .into_iter()
            .filter_map(|(kind, name)| Some(format!("the {kind} {}", name.as_ref()?)));
        let mut text = match &filters.collect::<Vec<_>>().join(" and ")[..] {
            "" if report.is_restricted => "Only the jobs that its author may see.".to_owned(),
            "" => "All jobs.".to_owned(),
            filters if report.is_restricted => {
                format!("The jobs of {filters}, as far as its author may see them.")
            }
            filters => format!("The jobs of {filters}."),
        };
        text += &format!(" Days are in {}. Written on {written_at}", report.zone);
        text + if is_complete { "." } else { ", before the month's end." }
    }

    /// Returns a name for the file, and its text. `usage` answers a query with the caller's rights.
    pub async fn render<Answer>(
        &self,
        usage: impl Fn(UsageQuery) -> Answer,
    ) -> Result<(String, String), ApiError>
    where
        Answer: Future<Output = Result<UsageReport, ApiError>>,
    {
        let invalid = |error: &dyn std::fmt::Display| ApiError::Invalid(error.to_string());
        let zone = units::parse_zone(self.zone.as_deref()).map_err(|error| invalid(&error))?;
        let now = zone.to_datetime(Timestamp::now());
        let month = parse_month(self.month.as_deref().unwrap_or("last"), now.date())
            .ok_or_else(|| invalid(&"write a month such as 2027-03, march, last or this"))?;
        if month > now.date() {
            return Err(invalid(&format!("{} has not begun", month.strftime("%B %Y"))));
        }
        let months = [month, month - 1.month()];
        let whole_month = |first: Date| -> Result<UsageQuery, ApiError> {
            let start = |day: Date| zone.to_timestamp(day.into()).map_err(|error| invalid(&error));
            Ok(UsageQuery {
                from: Some(start(first)?),
                to: Some(start(first + 1.month())?),
                zone: self.zone.clone(),
                user: self.user.clone(),
                account: self.account.clone(),
                partition: self.partition.clone(),
                // Only the totals and the extra tables are used.
                by: Grouping::Partition,
                top: Some(0),
                ..UsageQuery::default()
            })
        };
        let query = whole_month(month)?;
        let before = usage(whole_month(months[1])?).await?;
        let daily = usage(UsageQuery { every: Some(UsagePeriod::Day), ..query.clone() }).await?;
        let extra_tables = TABLES.map(|(_, _, by, sort)| TableQuery {
            by,
            sort,
            top: MAX_ROWS,
            requires_finding: by == WHO_NEEDS_HELP,
        });
        let whole = usage(UsageQuery { extra_tables: extra_tables.into(), ..query }).await?;
        let total = |report: &UsageReport| report.totals.first().cloned().unwrap_or_default();
        let totals = [total(&whole), total(&before)];
        // A table whose only row is the total again says nothing.
        let is_informative = |table: &Table| match table.by.0 {
            Grouping::Account | Grouping::Partition => table.report.rows.len() > 1,
            _ => !table.report.rows.is_empty(),
        };
        let tables = TABLES.into_iter().zip(whole.extra_tables);
        let tables = tables.map(|((title, note, by, _), report)| Table { title, note, by, report });
        let tables = tables.filter(is_informative).collect();
        let is_complete = month.last_of_month() < now.date();
        let page = ReportPage {
            title: format!("Cluster usage in {}", month.strftime("%B %Y")),
            scope: self.scope(&daily, &now.strftime("%F at %R").to_string(), is_complete),
            months: months.map(|first| first.strftime("%B").to_string()),
            totals,
            days: daily.totals,
            tables,
        };
        let text = page.render().map_err(|error| invalid(&error))?;
        Ok((format!("usage-{}.html", month.strftime("%Y-%m")), text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_is_read_as_people_type_it() {
        let read = |text| parse_month(text, Date::constant(2027, 1, 31)).map(|day| day.to_string());
        for text in ["2026-12", "2026/12", "12.2026", "Dec 2026", " december", "last", "Last month"]
        {
            assert_eq!(read(text).as_deref(), Some("2026-12-01"), "{text}");
        }
        assert_eq!(read("this").unwrap(), "2027-01-01");
        assert_eq!(read("June 2026").unwrap(), "2026-06-01");
        assert_eq!(["", "2027", "2027-13", "ju", "2027-01-05"].map(read), [const { None }; 5]);
    }
}
