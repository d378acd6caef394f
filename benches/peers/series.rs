//! Compares the agent's `node_*` series with node_exporter's, on this machine and on node_exporter's
//! test tree.

use std::collections::{BTreeMap, BTreeSet};

use anthill_formats::prometheus::parse;
use anthill_test_support::harness::{Cluster, number, succeeded, text};

use crate::servers::{Server, fetch};

/// A series' name and its labels that are not empty.
type Key = (String, BTreeMap<String, String>);
type Values = BTreeMap<Key, f64>;

/// The series that describe the exporter, and not the node.
const EXPORTERS_OWN: [&str; 3] = ["node_scrape_", "node_exporter_", "node_textfile_"];
/// The series that node_exporter reads from this machine, even when it is pointed at a saved copy
/// of `/proc` and `/sys`.
const NOT_FROM_THE_TREE: [&str; 4] =
    ["node_network_receive_", "node_network_transmit_", "node_filesystem_", "node_os_"];

fn scrape(exporter: &Server, left_out: &[&str]) -> Values {
    let page = text(&fetch(exporter.get("/metrics")));
    let all = parse::parse_lines(&page).flatten().filter(|(key, _)| {
        let mut prefixes = EXPORTERS_OWN.iter().chain(left_out);
        key.metric.starts_with("node_") && !prefixes.any(|prefix| key.metric.starts_with(prefix))
    });
    let keyed = all.map(|(key, value)| {
        let labels = key.labels.into_iter().filter(|(_, value)| !value.is_empty());
        let labels = labels.map(|(name, value)| (name.into_owned(), value)).collect();
        ((key.metric.into_owned(), labels), value)
    });
    keyed.collect()
}

fn read_sensors(scratch: &Cluster, options: &[&str]) -> Values {
    let all = scratch.json(&[&["sensors"], options].concat());
    let keyed = all.as_array().unwrap().iter().map(|one| {
        let labels = serde_json::from_value(one["labels"].clone()).unwrap();
        ((one["metric"].as_str().unwrap().into(), labels), number(&one["value"]))
    });
    keyed.collect()
}

/// Reads the sensors between two scrapes. A value agrees if it lies between the scrapes' values.
fn compare(place: &str, scrape: impl Fn() -> Values, read_sensors: impl Fn() -> Values) {
    let before = scrape();
    let ours = read_sensors();
    let after = scrape();
    let mut missing = Vec::new();
    let mut different = Vec::new();
    for (key, &first) in &before {
        let last = after.get(key).copied().unwrap_or(first);
        // The agent's `node_time_seconds` is its sample's whole second.
        let slack = if key.0 == "node_time_seconds" { 1.0 } else { 1e-12 * first.abs() };
        match ours.get(key) {
            None => missing.push(&key.0),
            Some(value) if (first.min(last) - slack..=first.max(last) + slack).contains(value) => {}
            Some(_) => different.push(&key.0),
        }
    }
    let all = before.len();
    let present = all - missing.len();
    let equal = present - different.len();
    let verdict = if 10 * equal >= 9 * all { "met" } else { "MISSED" };
    println!(
        "{place}: {present} of node_exporter's {all} series, {equal} equal; target 90%, {verdict}"
    );
    println!("  Missing: {:?}", BTreeSet::from_iter(missing));
    println!("  Different: {:?}", BTreeSet::from_iter(different));
}

pub(crate) fn measure() {
    let scratch = Cluster::stopped();
    let exporter = Server::node_exporter(&scratch, "");
    compare("This machine", || scrape(&exporter, &[]), || read_sensors(&scratch, &[]));

    let data = std::env::var("ANTHILL_TEST_DATA").expect("ANTHILL_TEST_DATA must be set");
    let unpack = format!("mkdir tree; tar -C tree -xf {data}/node-trees/node_exporter.tar.gz");
    succeeded(scratch.shell(&unpack).output().unwrap());
    let options = "--path.procfs tree/proc --path.sysfs tree/sys --no-collector.arp.netlink";
    let exporter = Server::node_exporter(&scratch, options);
    let read_tree = || read_sensors(&scratch, &["--root", "tree"]);
    compare("The test tree", || scrape(&exporter, &NOT_FROM_THE_TREE), read_tree);
}
