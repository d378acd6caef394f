//! `sreport`, whose reports are views of the usage statistics.

mod amounts;
mod conditions;
mod job_sizes;
mod utilization;

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_client::lifecycle::lease::lease_existing_cluster;
use anthill_formats::export::fetch_all_usage;
use anthill_protocol::api::usage::{Grouping, UsageQuery, UsageReport};
use anthill_protocol::rpc::request::Request;
use anthill_slurm::time::format_instant;
use anyhow::{Result, bail};
use jiff::SignedDuration;

use crate::args::getopt::{self, ParsedOption, resolve_keyword};
use crate::format::print;
use amounts::{TimeFormat, Tres};
use conditions::Conditions;
use utilization::Report;

const OPTIONS: &str =
    "all_clusters,a federation noheader,n parsable,p parsable2,P quiet,Q time,t= tres,T=";
const SUPPORTED: &str = "Anthill's sreport has the reports `cluster Utilization`, `cluster \
    AccountUtilizationByUser`, `cluster UserUtilizationByAccount`, `user TopUsage` and `job \
    SizesByAccount`; `anthill usage` has more";

/// What the command line asks of a report.
struct Invocation {
    options: Vec<ParsedOption>,
    conditions: Conditions,
    time_format: TimeFormat,
    /// The resources that `--tres` names, if it was given.
    tres: Vec<Tres>,
}

impl Invocation {
    async fn usage(&self, client: &Client, by: Grouping) -> Result<UsageReport> {
        let Conditions { from, to, .. } = self.conditions;
        let query = UsageQuery { by, from: Some(from), to: Some(to), ..UsageQuery::default() };
        Ok(fetch_all_usage(query, |query| client.request(Request::Usage(query))).await?)
    }

    /// Formats the period, from its first second to its last.
    fn period(&self) -> String {
        let Conditions { from, to, .. } = self.conditions;
        let last = to - SignedDuration::from_secs(1);
        format!("{} - {}", format_instant(Some(from), ""), format_instant(Some(last), ""))
    }

    fn period_and_length(&self) -> String {
        format!("{} ({} secs)", self.period(), self.conditions.seconds())
    }

    fn print_heading(&self, title: &str, units: String) -> Result<()> {
        if self.options.iter().any(|option| option.name == "noheader") {
            return Ok(());
        }
        print(["-".repeat(80), title.into(), units, "-".repeat(80)])
    }
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let (options, words) = getopt::parse_simple(OPTIONS, &[("SREPORT_TRES", "tres")], args)?;
    let [kind, name, conditions @ ..] = &words[..] else { bail!(SUPPORTED) };
    let kind = resolve_keyword(kind, &["cluster", "job", "user"]);
    let names: &[&str] = match kind {
        Some("cluster") => &["utilization", "accountutilizationbyuser", "userutilizationbyaccount"],
        Some("job") => &["sizesbyaccount"],
        Some(_) => &["topusage"],
        None => &[],
    };
    let report = match resolve_keyword(name, names) {
        Some("utilization") => Some(Report::Cluster),
        Some("accountutilizationbyuser") => Some(Report::AccountsByUser),
        Some("userutilizationbyaccount") => Some(Report::UsersByAccount),
        Some("topusage") => Some(Report::TopUsers),
        Some(_) => None,
        None => bail!(SUPPORTED),
    };
    let get = |name| getopt::last(&options, name);
    let time_format = get("time").map(|option| option.read(TimeFormat::parse)).transpose()?;
    let tres = get("tres").map(|option| option.read(amounts::parse_tres)).transpose()?;
    let invocation = Invocation {
        conditions: Conditions::parse(conditions)?,
        time_format: time_format.unwrap_or_default(),
        tres: tres.unwrap_or_default(),
        options,
    };
    let _lease = lease_existing_cluster(client).await?;
    match report {
        Some(report) => utilization::print(client, report, &invocation).await,
        None => job_sizes::print(client, &invocation).await,
    }
}
