//! The `usage` command, which prints or exports usage statistics, and the `digest` command.

use std::io::IsTerminal;
use std::path::Path;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, or_dash};
use anthill_formats::export::{self, UsageFormat};
use anthill_protocol::api::usage::{Grouping, Groupings, UsageQuery, UsageReport, UsageRow};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{self, format_duration, format_hours, format_size};
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use jiff::Timestamp;

use crate::cli::FormatArg;
use crate::cli::history::{OwnerFilter, UsageOptions, UsageScope};

fn table(report: &UsageReport, query: &UsageQuery) -> Result<Vec<u8>> {
    let by = query.groupings();
    let percent = |share: Option<f64>| or_dash(share.map(|it| format!("{:.1}%", 100.0 * it)));
    let line = |row: &UsageRow| {
        let keys = by.iter().map(|grouping| match (grouping, &row.job) {
            (Grouping::Job, Some(job)) => {
                format!("{} {}", row.key_for(grouping), units::format_name(&job.name, 30))
            }
            // The total has only one key.
            _ if grouping != by.0 && row.keys.is_empty() => String::new(),
            _ => units::format_name(row.key_for(grouping), 80),
        });
        let cells = [
            row.jobs.to_string(),
            format_hours(row.cpu_seconds_allocated),
            or_dash(row.cpu_seconds.map(format_hours)),
            or_dash(row.cpu_seconds_wasted.map(format_hours)),
            percent(row.efficiency),
            or_dash(row.memory_peak_bytes.map(format_size)),
            format_hours(row.gpu_seconds_allocated),
            or_dash(row.mean_wait_seconds.map(format_duration)),
            percent(row.utilization),
        ];
        row.period.iter().cloned().chain(keys).chain(cells).collect()
    };
    let names = [
        "JOBS",
        "CORE-HOURS",
        "USED",
        "WASTED",
        "EFFICIENCY",
        "PEAK MEMORY",
        "GPU-HOURS",
        "MEAN WAIT",
        "OF CAPACITY",
    ];
    let keys = by.iter().map(|grouping| grouping.to_string().to_ascii_uppercase());
    let period = query.every.map(|_| String::from("PERIOD"));
    let header = period.into_iter().chain(keys).chain(names.map(String::from)).collect();
    let total = report.totals.iter().filter(|_| query.every.is_none() && report.rows.len() > 1);
    let mut text = Vec::new();
    output::aligned(
        &mut text,
        [header].into_iter().chain(report.rows.iter().chain(total).map(line)),
    )?;
    Ok(text)
}

/// Builds a query that has only a period and filters.
pub(super) fn scope_query(scope: UsageScope) -> Result<UsageQuery> {
    let UsageScope { from, to, zone, owners: OwnerFilter { user, account, partition }, finding } =
        scope;
    let zone = zone.or_else(units::own_zone_name);
    let now = Timestamp::now()
        .to_zoned_datetime(units::parse_zone(zone.as_deref()).context("for --zone")?);
    let instant =
        |text: Option<String>| text.map(|text| units::parse_instant(&text, &now)).transpose();
    let from = instant(from).context("for --from")?;
    let to = instant(to).context("for --to")?;
    Ok(UsageQuery { from, to, zone, user, account, partition, finding, ..UsageQuery::default() })
}

pub(super) async fn digest(client: &Client, format: Format) -> Result<()> {
    let text: String = client.request(Request::WeeklyDigest).await?;
    let lines = Vec::from_iter(text.lines().map(export::printable));
    output::single(format, "text", lines.join("\n"))
}

pub(super) async fn usage(
    client: &Client,
    options: UsageOptions,
    format: Option<FormatArg>,
) -> Result<()> {
    let UsageOptions { by: Groupings(by, then_by), every, scope, sort, top, output } = options;
    let mut query = UsageQuery { by, then_by, every, sort, top, ..scope_query(scope)? };

    let extension = output.as_deref().and_then(|path| path.extension()?.to_str());
    let format = format.or_else(|| match extension {
        None | Some("txt") => Some(FormatArg::Table),
        Some(extension) => FormatArg::from_str(extension, true).ok(),
    });
    let advice = "give --format, or a file that ends in .csv, .json, .parquet, .swf or .txt";
    let format = match format.context(advice)? {
        FormatArg::Table => None,
        FormatArg::Csv => Some(UsageFormat::Csv),
        FormatArg::Json => Some(UsageFormat::Json),
        FormatArg::Parquet => Some(UsageFormat::Parquet),
        FormatArg::Swf => Some(UsageFormat::Swf),
        FormatArg::Folded | FormatArg::Pprof | FormatArg::Speedscope => bail!(advice),
    };
    let path = output.as_deref().unwrap_or(Path::new("-"));
    ensure!(
        format != Some(UsageFormat::Parquet) || path != "-" || !std::io::stdout().is_terminal(),
        "Parquet is not text, so name a file with -o"
    );
    if format == Some(UsageFormat::Swf) {
        query = export::for_trace(query);
    }
    let report =
        export::fetch_all_usage(query.clone(), |query| client.request(Request::Usage(query)))
            .await?;
    if query.top.is_none() && report.omitted_rows > 0 {
        let shown = report.rows.len() as u64;
        let all = shown + report.omitted_rows;
        output::note(format_args!("These are the first {shown} of {all} rows; --top shows more."));
    }
    if report.is_restricted && report.rows.is_empty() && format.is_none() {
        output::note("No job that you may see matches; other users' jobs are not counted.");
    }
    let bytes = match format {
        Some(format) => export::usage(&report, query.groupings(), format)?,
        None => table(&report, &query)?,
    };
    output::save(path, &bytes)
}
