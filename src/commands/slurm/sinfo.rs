//! `sinfo`. Nodes share a line while every field that is shown is the same for them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use anthill_protocol::hosts;
use anthill_protocol::request::Request;
use anthill_protocol::rules::{Partition, RulesView};
use anthill_protocol::view::{MachineState, NodeView};
use anyhow::{Result, bail};

use self::Value::{Alike, Least, Summed};
use super::columns::{Field, Layout, field};
use super::listed::or;
use super::words::{self, short_time};
use super::{getopt, print};
use crate::client::Client;

const OPTIONS: &str = "all,a exact,e format,o= Format,O= list-reasons,R long,l Node,N nodes,n= \
    noconvert noheader,h partition,p= responding,r states,t= summarize,s";

/// A node in a partition.
#[derive(Clone, Copy)]
struct Seat<'a> {
    name: &'a str,
    partition: &'a Partition,
    node: &'a NodeView,
}

enum Value {
    Alike(fn(&Seat) -> String),
    /// With `+` if some have more, unless `--exact` keeps them apart.
    Least(fn(&NodeView) -> u64),
    Summed(fn(&[&NodeView]) -> String),
}

/// Its long name and its short one.
pub(super) fn fullness(node: &NodeView) -> (&'static str, &'static str) {
    match node.cpus_allocated {
        0 => ("idle", "idle"),
        held if held < node.cpus => ("mixed", "mix"),
        _ => ("allocated", "alloc"),
    }
}

fn state(node: &NodeView) -> (&'static str, &'static str) {
    match node.state {
        MachineState::Up => fullness(node),
        MachineState::Draining => ("draining", "drng"),
        MachineState::Drained => ("drained", "drain"),
        MachineState::Unreachable => ("down*", "down*"),
        MachineState::Down => ("down", "down"),
    }
}

pub(super) fn features(node: &NodeView) -> String {
    or(Vec::from_iter(node.features.iter().cloned()).join(","), "(null)")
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

/// Allocated, idle, other and total, from each node's first and last of those.
fn shares(nodes: &[&NodeView], each: fn(&NodeView) -> (u32, u32)) -> [String; 4] {
    let mut sums = [0_u64; 4];
    for node in nodes {
        let (held, all) = each(node);
        sums[if node.state == MachineState::Up { 1 } else { 2 }] +=
            u64::from(all.saturating_sub(held));
        (sums[0], sums[3]) = (sums[0] + u64::from(held), sums[3] + u64::from(all));
    }
    sums.map(|sum| sum.to_string())
}

fn whole_nodes(nodes: &[&NodeView]) -> [String; 4] {
    shares(nodes, |node| (node.cpus_allocated.min(1), 1))
}

/// From the lowest to the highest.
fn range(nodes: &[&NodeView], each: fn(&NodeView) -> String) -> String {
    let all: BTreeSet<_> = nodes.iter().map(|node| each(node)).map(|it| (it.len(), it)).collect();
    let ends = all.first().into_iter().chain(all.iter().skip(1).next_back());
    ends.map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("-")
}

#[rustfmt::skip]
static FIELDS: &[Field<Value>] = &[
    field("P partition", "PARTITION", 0, Alike(|it| format!("{}{}", it.name, if it.partition.is_default { "*" } else { "" }))),
    field("R partitionname", "PARTITION", 0, Alike(|it| it.name.into())),
    field("a available", "AVAIL", 0, Alike(|_| "up".into())),
    field("l time", "TIMELIMIT", 0, Alike(|it| it.partition.max_time_seconds.map_or("infinite".into(), short_time))),
    field("L defaulttime", "DEFAULTTIME", 0, Alike(|it| it.partition.default_time_seconds.map_or("n/a".into(), short_time))),
    field("s size", "JOB_SIZE", 0, Alike(|it| format!("1-{}", it.partition.max_nodes.map_or("infinite".into(), |n| n.to_string())))),
    field("r root", "ROOT", 0, Alike(|_| "no".into())),
    field("h oversubscribe", "OVERSUBSCRIBE", 0, Alike(|_| "NO".into())),
    field("g groups", "GROUPS", 0, Alike(|_| "all".into())),
    field("p prioritytier", "PRIO_TIER", 0, Alike(|it| it.partition.tier.to_string())),
    field("t statecompact", "STATE", 0, Alike(|it| state(it.node).1.into())),
    field("T statelong", "STATE", 0, Alike(|it| state(it.node).0.into())),
    field("E reason", "REASON", 0, Alike(|it| it.node.reason.clone().unwrap_or("none".into()))),
    field("u user", "USER", 0, Alike(|_| "Unknown".into())),
    field("H timestamp", "TIMESTAMP", 0, Alike(|_| "Unknown".into())),
    field("f features", "AVAIL_FEATURES", 0, Alike(|it| features(it.node))),
    field("b features_act", "ACTIVE_FEATURES", 0, Alike(|it| features(it.node))),
    field("G gres", "GRES", 0, Alike(|it| gres(it.node))),
    field("gresused", "GRES_USED", 0, Alike(|it| format!("gpu:{}", it.node.gpus_allocated))),
    field("allocmem", "ALLOCMEM", 0, Alike(|it| (it.node.memory_allocated_bytes >> 20).to_string())),
    field("n nodehost", "HOSTNAMES", 0, Alike(|it| it.node.name.to_string())),
    field("o nodeaddr", "NODE_ADDR", 0, Alike(|it| it.node.name.to_string())),
    field("z socketcorethread", "S:C:T", 0, Alike(|it| format!("{}:1:1", it.node.cpus))),
    field("c cpus", "CPUS", 0, Least(|node| node.cpus.into())),
    field("m memory", "MEMORY", 0, Least(|node| node.memory_bytes >> 20)),
    field("d disk", "TMP_DISK", 0, Least(|_| 0)),
    field("w weight", "WEIGHT", 0, Least(|_| 1)),
    field("D nodes", "NODES", 0, Summed(|nodes| nodes.len().to_string())),
    field("N nodelist", "NODELIST", 0, Summed(|nodes| hosts::fold(nodes.iter().map(|node| &node.name)))),
    field("C cpusstate", "CPUS(A/I/O/T)", 0, Summed(|nodes| shares(nodes, |node| (node.cpus_allocated, node.cpus)).join("/"))),
    field("F nodeaiot", "NODES(A/I/O/T)", 0, Summed(|nodes| whole_nodes(nodes).join("/"))),
    field("A nodeai", "NODES(A/I)", 0, Summed(|nodes| whole_nodes(nodes)[..2].join("/"))),
    field("O cpusload", "CPU_LOAD", 0, Summed(|nodes| range(nodes, load))),
    field("e freemem", "FREE_MEM", 0, Summed(|nodes| range(nodes, free_memory))),
];

fn default_format(has: impl Fn(&str) -> bool, seats: &[Seat]) -> String {
    let widest =
        |least: usize, each: fn(&Seat) -> usize| seats.iter().map(each).fold(least, usize::max);
    let (p, n) =
        (widest(9, |it| it.name.len() + 1), widest(8, |it| it.node.name.as_str().len()) + 1);
    match (has("Node"), has("long")) {
        _ if has("list-reasons") => "%20E %9u %19H %N".into(),
        _ if has("summarize") => format!("%{p}P %.5a %.10l %.16F %N"),
        (true, true) => format!("%{n}N %.6D %.{p}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, false) => format!("%{n}N %.6D %.{p}P %6t"),
        (false, true) => format!("%{p}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        (false, false) => format!("%{p}P %.5a %.10l %.6D %.6t %N"),
    }
}

pub(super) async fn run(client: &Client, words: Vec<OsString>) -> Result<()> {
    let variables = [("SINFO_FORMAT", "format"), ("SINFO_PARTITION", "partition")];
    let (options, stray) = getopt::plain(OPTIONS, &variables, words)?;
    let get = |name: &str| options.iter().rfind(|option| option.name == name);
    if let Some(word) = stray.first() {
        bail!("{word:.100?} is not an option");
    }
    let (view, nodes): (Box<RulesView>, Vec<NodeView>) =
        (client.ask(Request::Rules).await?, client.ask(Request::Nodes).await?);
    let named = get("nodes").map(|option| option.read(hosts::parse)).transpose()?;
    let lists = |name, has: &dyn Fn(&str) -> bool| {
        get(name).is_none_or(|it| it.list().any(|one| has(&one.to_lowercase())))
    };
    let mut seats = Vec::new();
    for (name, partition) in &view.rules.partitions {
        seats.extend(nodes.iter().filter(|it| partition.has(&it.name)).map(|node| Seat {
            name,
            partition,
            node,
        }));
    }
    seats.retain(|Seat { name, node, .. }| {
        let (long, short) = state(node);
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
        true => seats.sort_by_key(|it| &it.node.name),
        false => seats.sort_by_key(|it| {
            (
                !it.partition.is_default,
                it.name,
                it.node.state == MachineState::Up,
                it.node.cpus_allocated == 0,
            )
        }),
    }
    let layout = match options.iter().rfind(|it| it.name.ends_with("ormat")) {
        Some(option) if option.name == "Format" => Layout::of_names(FIELDS, option.text()),
        Some(option) => Layout::of_letters(FIELDS, option.text()),
        None => Layout::of_letters(FIELDS, &default_format(|name| get(name).is_some(), &seats)),
    }?;
    let mut groups = BTreeMap::<Vec<String>, (usize, Seat, Vec<&NodeView>)>::new();
    for (place, seat) in seats.into_iter().enumerate() {
        let key = layout.columns.iter().filter_map(|column| match column.field.value {
            Alike(value) => Some(value(&seat)),
            Least(value) => get("exact").map(|_| value(seat.node).to_string()),
            Summed(_) => None,
        });
        let key = key.chain(by_node.then(|| place.to_string())).collect();
        groups.entry(key).or_insert((place, seat, Vec::new())).2.push(seat.node);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|(place, ..)| *place);
    let rows = groups.into_iter().map(|(_, seat, mut nodes)| {
        nodes.sort_by_key(|node| &node.name);
        nodes.dedup_by_key(|node| &node.name);
        let cells = layout.columns.iter().map(|column| match column.field.value {
            Alike(value) => value(&seat),
            Summed(value) => value(&nodes),
            Least(value) => {
                let all: BTreeSet<u64> = nodes.iter().map(|node| value(node)).collect();
                format!("{}{}", all.first().unwrap_or(&0), if all.len() > 1 { "+" } else { "" })
            }
        });
        cells.collect()
    });
    print((get("long").is_some() && get("noheader").is_none()).then(words::date_line))?;
    layout.print(&options, rows)
}
