//! `sreport`, whose reports are views of the usage statistics.

mod amounts;
mod associations;
mod conditions;
mod job_sizes;
mod utilization;

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_client::lifecycle::lease::lease_existing_cluster;
use anthill_formats::export::fetch_all_usage;
use anthill_protocol::api::usage::{Grouping, UsageQuery, UsageReport};
use anthill_protocol::api::utilization::Utilization;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::rpc::request::Request;
use anthill_slurm::time::format_instant;
use anyhow::{Result, bail, ensure};
use jiff::SignedDuration;

use crate::args::getopt::{self, ParsedOption, resolve_keyword};
use crate::format::print;
use amounts::{CPU, TimeFormat, Tres};
use associations::Report;
use conditions::Conditions;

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

    async fn utilization(&self, client: &Client) -> Result<Utilization> {
        let request = Request::Utilization(self.conditions.from..self.conditions.to);
        Ok(*client.request::<Box<Utilization>>(request).await?)
    }

    /// The resources to report on, each with how much of it the nodes offer today.
    async fn counted_tres(&self, client: &Client) -> Result<Vec<(Tres, f64)>> {
        let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
        let tres = if self.tres.is_empty() { &[CPU][..] } else { &self.tres[..] };
        let count = |tres: &Tres| nodes.iter().map(tres.offered).fold(0.0, |a, b| a + b);
        Ok(tres.iter().map(|tres| (*tres, count(tres))).collect())
    }

    fn usage_units(&self) -> String {
        let resource = if self.tres.is_empty() { "CPU " } else { "TRES " };
        format!("Usage reported in {}", self.time_format.describe(resource))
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
    let Some(name) = resolve_keyword(name, names) else { bail!(SUPPORTED) };
    let get = |name| getopt::last(&options, name);
    let time_format = get("time").map(|option| option.read(TimeFormat::parse)).transpose()?;
    let tres = get("tres").map(|option| option.read(amounts::parse_tres)).transpose()?;
    let invocation = Invocation {
        conditions: Conditions::parse(conditions)?,
        time_format: time_format.unwrap_or_default(),
        tres: tres.unwrap_or_default(),
        options,
    };
    ensure!(
        name == "sizesbyaccount" || invocation.conditions.partitions.is_empty(),
        "only `job SizesByAccount` can choose by partition"
    );
    let _lease = lease_existing_cluster(client).await?;
    let report = match name {
        "utilization" => return utilization::print(client, &invocation).await,
        "sizesbyaccount" => return job_sizes::print(client, &invocation).await,
        "accountutilizationbyuser" => Report::AccountsByUser,
        "userutilizationbyaccount" => Report::UsersByAccount,
        _ => Report::TopUsers,
    };
    associations::print(client, report, &invocation).await
}
