//! `sacctmgr show qos` and `scontrol show licenses`.

use anthill_client::client::Client;
use anthill_protocol::config::qos::{NORMAL, Qos, QosLimits};
use anthill_protocol::config::rules::{Rules, RulesView};
use anthill_protocol::rpc::request::Request;
use anthill_slurm::time::long_time;
use anyhow::Result;

use super::accounts::number;
use crate::args::getopt::ParsedOption;
use crate::format::columns::{FieldOf, TableLayout, field};
use crate::format::print;

const DEFAULT_FORMAT: &str = "name,priority,grptres,grpjobs,grpsubmit,maxtres,maxwall,maxtrespu,\
    maxjobspu,maxsubmitpu,maxtrespa,maxjobspa,maxsubmitpa";

struct Row {
    name: String,
    qos: Qos,
}

/// Formats limits on trackable resources, such as `cpu=8,gres/gpu=2`.
pub(super) fn tres_limits(cpus: Option<u32>, gpus: Option<u32>, nodes: Option<u32>) -> String {
    let all = [("cpu", cpus), ("gres/gpu", gpus), ("node", nodes)].into_iter();
    Vec::from_iter(all.filter_map(|(name, most)| Some(format!("{name}={}", most?)))).join(",")
}

fn tres(limits: QosLimits) -> String {
    tres_limits(limits.max_cpus, limits.max_gpus, None)
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<Row>] = &[
    field("name", "Name", 10, |row| row.name.clone()),
    field("description", "Descr", 20, |row| row.name.clone()),
    field("flags", "Flags", 20, |_| String::new()),
    field("priority", "Priority", 10, |row| row.qos.priority.to_string()),
    field("grpjobs", "GrpJobs", 7, |row| number(row.qos.total.max_jobs)),
    field("grpsubmit grpsubmitjobs", "GrpSubmit", 9, |row| number(row.qos.total.max_queued)),
    field("grptres", "GrpTRES", 13, |row| tres(row.qos.total)),
    field("maxtres maxtrespj maxtresperjob", "MaxTRES", 13, |row| tres_limits(row.qos.max_cpus, row.qos.max_gpus, row.qos.max_nodes)),
    field("maxwall maxwalldurationperjob", "MaxWall", 11, |row| row.qos.max_time_seconds.map_or(String::new(), long_time)),
    field("maxjobs maxjobspu maxjobsperuser", "MaxJobsPU", 9, |row| number(row.qos.per_user.max_jobs)),
    field("maxsubmit maxsubmitpu maxsubmitjobspu maxsubmitjobsperuser", "MaxSubmitPU", 11, |row| number(row.qos.per_user.max_queued)),
    field("maxtrespu maxtresperuser", "MaxTRESPU", 13, |row| tres(row.qos.per_user)),
    field("maxjobspa maxjobsperaccount", "MaxJobsPA", 9, |row| number(row.qos.per_account.max_jobs)),
    field("maxsubmitpa maxsubmitjobspa maxsubmitjobsperaccount", "MaxSubmitPA", 11, |row| number(row.qos.per_account.max_queued)),
    field("maxtrespa maxtresperaccount", "MaxTRESPA", 13, |row| tres(row.qos.per_account)),
];

/// Returns the classes of service. Without a default class, the jobs that have none are shown as
/// being in `normal`, so that name is listed too.
fn rows(rules: &Rules) -> Vec<Row> {
    let mut all = rules.qos.clone();
    if !all.values().any(|qos| qos.is_default) {
        all.entry(NORMAL.into()).or_default();
    }
    all.into_iter().map(|(name, qos)| Row { name, qos }).collect()
}

/// Lists the classes that are open to a user in an account, separated by commas.
pub(super) fn open_to(rules: &Rules, user: &str, account: &str) -> String {
    let has_default = rules.qos.values().any(|qos| qos.is_default);
    let open = rules.qos.iter().filter(|(_, qos)| qos.admits(user, account));
    let mut names: Vec<&str> = open.map(|(name, _)| name.as_str()).collect();
    names.extend((!has_default && !rules.qos.contains_key(NORMAL)).then_some(NORMAL));
    names.sort_unstable();
    names.join(",")
}

/// Prints the classes of service, limited to `named` unless that is empty.
pub(super) fn print_classes(
    rules: &Rules,
    named: &[String],
    format: Option<&str>,
    options: &[ParsedOption],
) -> Result<()> {
    let mut rows = rows(rules);
    rows.retain(|row| {
        named.is_empty() || named.iter().any(|it| it.eq_ignore_ascii_case(&row.name))
    });
    TableLayout::ruled(FIELDS, format.unwrap_or(DEFAULT_FORMAT), options)?.print_all(options, &rows)
}

pub(super) async fn print_licenses(
    client: &Client,
    named: Option<&str>,
    is_one_line: bool,
) -> Result<()> {
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    if view.rules.licenses.is_empty() {
        return print(["No licenses configured in Slurm.".to_owned()]);
    }
    let shown = view
        .license_uses()
        .filter(|it| named.is_none_or(|name| it.name.eq_ignore_ascii_case(name)));
    let lines = shown.flat_map(|it| {
        let name = format!("LicenseName={}", it.name);
        let counts =
            format!("Total={} Used={} Free={} Reserved=0 Remote=no", it.count, it.used, it.free);
        if is_one_line {
            vec![format!("{name} {counts}")]
        } else {
            vec![name, format!("    {counts}")]
        }
    });
    print(lines)
}
