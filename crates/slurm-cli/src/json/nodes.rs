//! The items of `sinfo --json`.

use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::config::rules::Partition;
use anthill_protocol::ids::hosts;
use anthill_slurm::node_state;
use serde_json::{Value, json};

use super::{limit, minutes, number, object, unix_seconds};

/// Describes a partition, of which `nodes` are the members.
pub(crate) fn partition(name: &str, partition: &Partition, nodes: &[&NodeView]) -> Value {
    let accounts = Vec::from_iter(partition.accounts.iter().map(String::as_str));
    object([
        ("name", json!(name)),
        ("accounts/allowed", json!(accounts.join(","))),
        ("cpus/total", json!(nodes.iter().map(|node| u64::from(node.cpus)).sum::<u64>())),
        ("defaults/time", number(minutes(partition.default_time_seconds))),
        ("maximums/nodes", limit(partition.max_nodes)),
        ("maximums/time", limit(minutes(partition.max_time_seconds))),
        ("nodes/configured", json!(hosts::fold(nodes.iter().map(|node| &node.name)))),
        ("nodes/total", json!(nodes.len())),
        ("partition/state", json!(["UP"])),
        ("priority/tier", json!(partition.tier)),
    ])
}

/// Describes nodes of one partition that have the same state, features, GPUs and reason. `counts`
/// has the allocated, idle, other and total counts of the nodes, and then those of their CPUs.
pub(crate) fn group(nodes: &[&NodeView], counts: [[u64; 4]; 2], partition: Value) -> Value {
    let first = nodes[0];
    let names = json!(Vec::from_iter(nodes.iter().map(|node| &node.name)));
    let features = Vec::from_iter(first.features.iter().map(String::as_str)).join(",");
    let gpus = |count: u32| if first.gpus > 0 { format!("gpu:{count}") } else { String::new() };
    let reason = first.reason.as_deref().filter(|_| first.state != MachineState::Up);
    let (user, since) = node_state::reason_author(first).unzip();
    let allocated_bytes = nodes.iter().map(|node| node.memory_allocated_bytes).max();
    let mut group = object([
        ("node/state", json!(node_state::flags(first))),
        ("nodes/nodes", names.clone()),
        ("nodes/hostnames", names),
        ("features/total", json!(features)),
        ("features/active", json!(features)),
        ("gres/total", json!(gpus(first.gpus))),
        ("gres/used", json!(gpus(first.gpus_allocated))),
        ("memory/allocated", json!(allocated_bytes.unwrap_or(0) >> 20)),
        ("reason/description", json!(reason.unwrap_or_default())),
        ("reason/time", json!(unix_seconds(since))),
        ("reason/user", json!(user.unwrap_or_default())),
        ("partition", partition),
    ]);
    for (kind, counts) in ["nodes", "cpus"].into_iter().zip(counts) {
        for (name, count) in ["allocated", "idle", "other", "total"].into_iter().zip(counts) {
            group[kind][name] = count.into();
        }
    }
    let picks: [fn(u64, u64) -> u64; 2] = [u64::min, u64::max];
    for (end, pick) in ["minimum", "maximum"].into_iter().zip(picks) {
        let extreme = |each: fn(&NodeView) -> Option<u64>| {
            nodes.iter().filter_map(|node| each(node)).reduce(pick)
        };
        group["cpus"][end] = json!(extreme(|node| Some(node.cpus.into())));
        // Slurm gives the load in hundredths.
        let load = extreme(|node| Some((node.cpu_used_cores? * 100.0).round() as u64));
        group["cpus"]["load"][end] = json!(load.unwrap_or(0));
        group["memory"][end] = json!(extreme(|node| Some(node.memory_bytes >> 20)));
        group["memory"]["free"][end] =
            number(extreme(|node| Some(node.memory_available_bytes? >> 20)));
    }
    group
}
