//! The `usage` command, which prints or exports usage statistics.

use std::io::IsTerminal;
use std::path::Path;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, or_dash};
use anthill_formats::export::{self, UsageFormat};
use anthill_protocol::api::usage::{Grouping, UsageQuery, UsageReport, UsageRow};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{self, format_duration, format_hours, format_size};
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::cli::FormatArg;
use crate::cli::history::{OwnerFilter, UsageOptions};

fn table(report: &UsageReport, query: &UsageQuery) -> Result<Vec<u8>> {
    let line = |row: &UsageRow| {
        let key = row.job.as_ref().map_or(row.key.clone(), |job| {
            format!("{} {}", row.key, units::format_name(&job.name, 30))
        });
        let cells = [
            key,
            row.jobs.to_string(),
            format_hours(row.cpu_seconds_allocated),
            or_dash(row.cpu_seconds.map(format_hours)),
            or_dash(row.cpu_seconds_wasted.map(format_hours)),
            or_dash(row.utilization.map(|share| format!("{:.1}%", 100.0 * share))),
            or_dash(row.memory_peak_bytes.map(format_size)),
            format_hours(row.gpu_seconds_allocated),
            or_dash(row.mean_wait_seconds.map(format_duration)),
        ];
        row.period.iter().cloned().chain(cells).collect()
    };
    let by = format!("{:?}", query.by).to_ascii_uppercase();
    let names = [
        &*by,
        "JOBS",
        "CORE-HOURS",
        "USED",
        "WASTED",
        "UTILISATION",
        "PEAK MEMORY",
        "GPU-HOURS",
        "MEAN WAIT",
    ];
    let header = query.every.map(|_| "PERIOD").into_iter().chain(names).map(Into::into).collect();
    let total = report.totals.iter().filter(|_| query.every.is_none() && report.rows.len() > 1);
    let mut text = Vec::new();
    output::aligned(
        &mut text,
        [header].into_iter().chain(report.rows.iter().chain(total).map(line)),
    )?;
    Ok(text)
}

pub(super) async fn usage(
    client: &Client,
    options: UsageOptions,
    format: Option<FormatArg>,
) -> Result<()> {
    let UsageOptions {
        by,
        from,
        to,
        every,
        zone,
        owners: OwnerFilter { user, account, partition },
        sort,
        top,
        output,
    } = options;
    let own_zone = || TimeZone::system().iana_name().map(Into::into).or(std::env::var("TZ").ok());
    let zone = zone.or_else(|| own_zone().filter(|name| units::parse_zone(Some(name)).is_ok()));
    let now = Timestamp::now()
        .to_zoned_datetime(units::parse_zone(zone.as_deref()).context("for --zone")?);
    let instant =
        |text: Option<String>| text.map(|text| units::parse_instant(&text, &now)).transpose();
    let from = instant(from).context("for --from")?;
    let to = instant(to).context("for --to")?;
    let mut query = UsageQuery {
        by,
        from,
        to,
        every,
        zone,
        user,
        account,
        partition,
        sort,
        top,
        ..UsageQuery::default()
    };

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
    let jobs: u64 = report.totals.iter().map(|total| total.jobs).sum();
    let shown = report.rows.len() as u64;
    if query.by == Grouping::Job && query.top.is_none() && shown < jobs {
        output::note(format_args!("These are the first {shown} of {jobs} rows; --top shows more."));
    }
    let bytes = match format {
        Some(format) => export::usage(&report, query.by, format)?,
        None => table(&report, &query)?,
    };
    output::save(path, &bytes)
}
