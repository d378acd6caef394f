//! `sinfo`. Nodes share a line when they agree on every field that is shown.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::config::rules::{Partition, RulesView};
use anthill_protocol::ids::hosts;
use anthill_protocol::rpc::request::Request;
use anthill_slurm::node_state;
use anthill_slurm::time::{date_line, format_instant, short_time};
use anyhow::{Result, bail};

use self::Aggregation::{Combined, Minimum, Shared};
use crate::args::getopt;
use crate::args::reservation_names::ReservationNames;
use crate::format::columns::{Field, TableLayout, field};
use crate::format::print;
use crate::job_row::non_empty_or;
use crate::json;

const OPTIONS: &str = "all,a exact,e format,o= Format,O= json? list-reasons,R long,l Node,N nodes,n= \
    noconvert noheader,h partition,p= responding,r states,t= summarize,s";

/// The fields on which the nodes of one item of `--json` agree.
const SHARED_IN_JSON: &str = "partitionname,statelong,features,gres,gresused,reason,user,timestamp";

/// A node, as a member of one partition.
#[derive(Clone, Copy)]
struct PartitionNode<'a> {
    name: &'a str,
    partition: &'a Partition,
    node: &'a NodeView,
    reservations: &'a ReservationNames,
}

/// How a field's value is derived from the nodes on a line.
enum Aggregation {
    Shared(fn(&PartitionNode) -> String),
    /// The smallest value among the line's nodes, with `+` if some have more. `--exact` puts such
    /// nodes on separate lines.
    Minimum(fn(&NodeView) -> u64),
    Combined(fn(&[&NodeView]) -> String),
}

pub(super) fn features(node: &NodeView) -> String {
    non_empty_or(Vec::from_iter(node.features.iter().cloned()).join(","), "(null)")
}

pub(super) fn gres(node: &NodeView) -> String {
    if node.gpus > 0 { format!("gpu:{}", node.gpus) } else { "(null)".into() }
}

pub(super) fn load(node: &NodeView) -> String {
    node.cpu_used_cores.map_or("N/A".into(), |cores| format!("{cores:.2}"))
}

pub(super) fn free_memory(node: &NodeView) -> String {
    node.memory_available_bytes.map_or("N/A".into(), |bytes| (bytes >> 20).to_string())
}

/// Sums the allocated, idle, other and total counts. `each` gives a node's allocated and total
/// counts.
fn state_counts(nodes: &[&NodeView], each: fn(&NodeView) -> (u32, u32)) -> [u64; 4] {
    let mut sums = [0_u64; 4];
    for node in nodes {
        let (held, all) = each(node);
        sums[if node.state == MachineState::Up { 1 } else { 2 }] +=
            u64::from(all.saturating_sub(held));
        sums[0] += u64::from(held);
        sums[3] += u64::from(all);
    }
    sums
}

fn cpu_counts(nodes: &[&NodeView]) -> [u64; 4] {
    state_counts(nodes, |node| (node.cpus_allocated, node.cpus))
}

fn slashed(counts: &[u64]) -> String {
    counts.iter().map(u64::to_string).collect::<Vec<_>>().join("/")
}

fn reason_user(node: &NodeView) -> String {
    node_state::reason_author(node).map_or("Unknown", |(user, _)| user).into()
}

fn reason_user_with_uid(node: &NodeView) -> String {
    let name = reason_user(node);
    let user = node.drained_by.as_ref().and_then(|name| nix::unistd::User::from_name(name).ok()?);
    user.map_or(name.clone(), |user| format!("{name}({})", user.uid))
}

fn node_counts(nodes: &[&NodeView]) -> [u64; 4] {
    state_counts(nodes, |node| (node.cpus_allocated.min(1), 1))
}

/// Formats the range of a value over the nodes, as `lowest-highest`.
fn range(nodes: &[&NodeView], each: fn(&NodeView) -> String) -> String {
    let all: BTreeSet<_> = nodes.iter().map(|node| each(node)).map(|it| (it.len(), it)).collect();
    let ends = all.first().into_iter().chain(all.iter().skip(1).next_back());
    ends.map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("-")
}

#[rustfmt::skip]
static FIELDS: &[Field<Aggregation>] = &[
    field("P partition", "PARTITION", 0, Shared(|it| format!("{}{}", it.name, if it.partition.is_default { "*" } else { "" }))),
    field("R partitionname", "PARTITION", 0, Shared(|it| it.name.into())),
    field("a available", "AVAIL", 0, Shared(|_| "up".into())),
    field("l time", "TIMELIMIT", 0, Shared(|it| it.partition.max_time_seconds.map_or("infinite".into(), short_time))),
    field("L defaulttime", "DEFAULTTIME", 0, Shared(|it| it.partition.default_time_seconds.map_or("n/a".into(), short_time))),
    field("s size", "JOB_SIZE", 0, Shared(|it| format!("1-{}", it.partition.max_nodes.map_or("infinite".into(), |n| n.to_string())))),
    field("r root", "ROOT", 0, Shared(|_| "no".into())),
    field("h oversubscribe", "OVERSUBSCRIBE", 0, Shared(|_| "NO".into())),
    field("g groups", "GROUPS", 0, Shared(|_| "all".into())),
    field("p prioritytier", "PRIO_TIER", 0, Shared(|it| it.partition.tier.to_string())),
    field("t statecompact", "STATE", 0, Shared(|it| node_state::names(it.node).1.into())),
    field("T statelong", "STATE", 0, Shared(|it| node_state::names(it.node).0.into())),
    field("E reason", "REASON", 0, Shared(|it| it.node.reason.clone().unwrap_or("none".into()))),
    field("u user", "USER", 0, Shared(|it| reason_user(it.node))),
    field("U userlong", "USER", 0, Shared(|it| reason_user_with_uid(it.node))),
    field("i reservation", "RESERVATION", 0, Shared(|it| it.node.reservations.first().map_or(String::new(), |&id| it.reservations.get(id)))),
    field("H timestamp", "TIMESTAMP", 0, Shared(|it| format_instant(node_state::reason_author(it.node).map(|(_, at)| at), "Unknown"))),
    field("f features", "AVAIL_FEATURES", 0, Shared(|it| features(it.node))),
    field("b features_act", "ACTIVE_FEATURES", 0, Shared(|it| features(it.node))),
    field("G gres", "GRES", 0, Shared(|it| gres(it.node))),
    field("gresused", "GRES_USED", 0, Shared(|it| format!("gpu:{}", it.node.gpus_allocated))),
    field("allocmem", "ALLOCMEM", 0, Shared(|it| (it.node.memory_allocated_bytes >> 20).to_string())),
    field("n nodehost", "HOSTNAMES", 0, Shared(|it| it.node.name.to_string())),
    field("o nodeaddr", "NODE_ADDR", 0, Shared(|it| it.node.name.to_string())),
    field("z socketcorethread", "S:C:T", 0, Shared(|it| format!("{}:1:1", it.node.cpus))),
    field("c cpus", "CPUS", 0, Minimum(|node| node.cpus.into())),
    field("m memory", "MEMORY", 0, Minimum(|node| node.memory_bytes >> 20)),
    field("d disk", "TMP_DISK", 0, Minimum(|node| node.tmp_bytes.unwrap_or(0) >> 20)),
    field("w weight", "WEIGHT", 0, Minimum(|_| 1)),
    field("D nodes", "NODES", 0, Combined(|nodes| nodes.len().to_string())),
    field("N nodelist", "NODELIST", 0, Combined(|nodes| hosts::fold(nodes.iter().map(|node| &node.name)))),
    field("C cpusstate", "CPUS(A/I/O/T)", 0, Combined(|nodes| slashed(&cpu_counts(nodes)))),
    field("F nodeaiot", "NODES(A/I/O/T)", 0, Combined(|nodes| slashed(&node_counts(nodes)))),
    field("A nodeai", "NODES(A/I)", 0, Combined(|nodes| slashed(&node_counts(nodes)[..2]))),
    field("O cpusload", "CPU_LOAD", 0, Combined(|nodes| range(nodes, load))),
    field("e freemem", "FREE_MEM", 0, Combined(|nodes| range(nodes, free_memory))),
];

fn default_format(has: impl Fn(&str) -> bool, members: &[PartitionNode]) -> String {
    let widest = |least: usize, each: fn(&PartitionNode) -> usize| {
        members.iter().map(each).fold(least, usize::max)
    };
    let p = widest(9, |it| it.name.len() + 1);
    let n = widest(8, |it| it.node.name.as_str().len()) + 1;
    match (has("Node"), has("long")) {
        (_, true) if has("list-reasons") => "%20E %12U %19H %6t %N".into(),
        _ if has("list-reasons") => "%20E %9u %19H %N".into(),
        _ if has("summarize") => format!("%{p}P %.5a %.10l %.16F %N"),
        (true, true) => format!("%{n}N %.6D %.{p}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, false) => format!("%{n}N %.6D %.{p}P %6t"),
        (false, true) => format!("%{p}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N"),
        (false, false) => format!("%{p}P %.5a %.10l %.6D %.6t %N"),
    }
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let variables = [("SINFO_FORMAT", "format"), ("SINFO_PARTITION", "partition")];
    let (options, stray) = getopt::parse_simple(OPTIONS, &variables, args)?;
    let get = |name: &str| getopt::last(&options, name);
    if let Some(word) = stray.first() {
        bail!("{word:.100?} is not an option");
    }
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    let named = get("nodes").map(|option| option.read(hosts::parse)).transpose()?;
    let lists = |name, has: &dyn Fn(&str) -> bool| {
        get(name).is_none_or(|it| it.list().any(|one| has(&one.to_lowercase())))
    };
    let is_any_reserved = nodes.iter().any(|node| !node.reservations.is_empty());
    let reservations =
        &ReservationNames::fetch(client, is_any_reserved.then(jiff::Timestamp::now)).await?;
    let mut members = Vec::new();
    for (name, partition) in &view.rules.partitions {
        members.extend(
            nodes.iter().filter(|it| partition.contains(&it.name)).map(|node| PartitionNode {
                name,
                partition,
                node,
                reservations,
            }),
        );
    }
    members.retain(|PartitionNode { name, node, .. }| {
        let (long, short) = node_state::names(node);
        lists("partition", &|wanted| wanted == *name)
            && lists("states", &|wanted| {
                wanted == "all" || wanted == short || long.starts_with(wanted)
            })
            && named.as_ref().is_none_or(|names| names.contains(&node.name))
            && (get("list-reasons").is_none() || node.state != MachineState::Up)
            && (get("responding").is_none() || node.state != MachineState::Unreachable)
    });
    let by_node = get("Node").is_some();
    match by_node {
        true => members.sort_by_key(|it| &it.node.name),
        false => members.sort_by_key(|it| {
            (
                !it.partition.is_default,
                it.name,
                it.node.state == MachineState::Up,
                it.node.cpus_allocated == 0,
            )
        }),
    }
    let is_json = json::is_wanted(&options)?;
    let layout = match options.iter().rfind(|it| it.name.ends_with("ormat")) {
        _ if is_json => TableLayout::from_names(FIELDS, SHARED_IN_JSON),
        Some(option) if option.name == "Format" => TableLayout::from_names(FIELDS, option.text()),
        Some(option) => TableLayout::from_letters(FIELDS, option.text()),
        None => {
            TableLayout::from_letters(FIELDS, &default_format(|name| get(name).is_some(), &members))
        }
    }?;
    let mut groups = BTreeMap::<Vec<String>, (usize, PartitionNode, Vec<&NodeView>)>::new();
    for (position, member) in members.into_iter().enumerate() {
        let key = layout.columns.iter().filter_map(|column| match column.field.value {
            Shared(value) => Some(value(&member)),
            Minimum(value) => get("exact").map(|_| value(member.node).to_string()),
            Combined(_) => None,
        });
        let key = key.chain(by_node.then(|| position.to_string())).collect();
        groups.entry(key).or_insert((position, member, Vec::new())).2.push(member.node);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|(position, ..)| *position);
    if is_json {
        let partitions =
            BTreeMap::from_iter(view.rules.partitions.iter().map(|(name, partition)| {
                let members =
                    Vec::from_iter(nodes.iter().filter(|it| partition.contains(&it.name)));
                (name.as_str(), json::nodes::partition(name, partition, &members))
            }));
        let items = groups.iter().map(|(_, member, nodes)| {
            let counts = [node_counts(nodes), cpu_counts(nodes)];
            json::nodes::group(nodes, counts, partitions[member.name].clone())
        });
        return json::print("sinfo", items);
    }
    let rows = groups.into_iter().map(|(_, member, mut nodes)| {
        nodes.sort_by_key(|node| &node.name);
        nodes.dedup_by_key(|node| &node.name);
        let cells = layout.columns.iter().map(|column| match column.field.value {
            Shared(value) => value(&member),
            Combined(value) => value(&nodes),
            Minimum(value) => {
                let all: BTreeSet<u64> = nodes.iter().map(|node| value(node)).collect();
                format!("{}{}", all.first().unwrap_or(&0), if all.len() > 1 { "+" } else { "" })
            }
        });
        cells.collect()
    });
    print((get("long").is_some() && get("noheader").is_none()).then(date_line))?;
    layout.print(&options, rows)
}
