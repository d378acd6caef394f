//! Reads the counters and tables of the kernel's network protocols.

use std::collections::BTreeMap;
use std::path::Path;

use super::{GroupWriter, interfaces, parse};
use crate::sensors::MAX_DEVICES;

/// Whether node_exporter gives this one of the several hundred protocol counters by default.
fn is_default_counter(protocol: &str, field: &str) -> bool {
    let fields: &[&str] = match protocol {
        "Ip" => &["Forwarding"],
        "Ip6" | "IpExt" => &["InOctets", "OutOctets"],
        "Icmp" | "Icmp6" => &["InErrors", "InMsgs", "OutMsgs"],
        "Tcp" => &[
            "ActiveOpens",
            "CurrEstab",
            "InErrs",
            "InSegs",
            "OutRsts",
            "OutSegs",
            "PassiveOpens",
            "RetransSegs",
        ],
        "TcpExt" if field.starts_with("Listen") || field.starts_with("Syncookies") => return true,
        "TcpExt" => &["TCPOFOQueue", "TCPRcvQDrop", "TCPSynRetrans", "TCPTimeouts"],
        "Udp" | "Udp6" => {
            &["InDatagrams", "InErrors", "NoPorts", "OutDatagrams", "RcvbufErrors", "SndbufErrors"]
        }
        _ => &["InErrors"],
    };
    fields.contains(&field)
}

fn protocols(net: &Path, out: &mut GroupWriter) {
    let mut put = |protocol: &str, field: &str, count: &str| {
        if is_default_counter(protocol, field) {
            out.put(format_args!("netstat_{protocol}_{field}"), &[], count.parse().ok());
        }
    };
    // These files have a line of names and then a line of values for each protocol.
    for file in ["snmp", "netstat"] {
        let text = parse::text_in(net.join(file));
        let mut lines = text.lines().filter_map(|line| line.split_once(':'));
        while let Some(((protocol, names), (_, counts))) = lines.next().zip(lines.next()) {
            for (field, count) in parse::columns(names, counts) {
                put(protocol, field, count);
            }
        }
    }
    // This file has lines such as `Ip6InOctets 128`.
    for line in parse::text_in(net.join("snmp6")).lines() {
        if let Some((name, count)) = line.split_once([' ', '\t'])
            && let Some(six) = name.find('6')
        {
            put(&name[..=six], &name[six + 1..], count.trim_ascii_start());
        }
    }
}

fn sockets(net: &Path, out: &mut GroupWriter) {
    for file in ["sockstat", "sockstat6"] {
        let text = parse::text_in(net.join(file));
        for (protocol, pairs) in text.lines().filter_map(|line| line.split_once(':')) {
            let mut words = pairs.split_ascii_whitespace();
            while let Some((field, count)) = words.next().zip(words.next()) {
                let count: Option<i64> = count.parse().ok();
                out.put(format_args!("sockstat_{protocol}_{field}"), &[], count);
                if field == "mem" {
                    let bytes = count.and_then(|n| n.checked_mul(procfs::page_size() as i64));
                    out.put(format_args!("sockstat_{protocol}_mem_bytes"), &[], bytes);
                }
            }
        }
    }
}

fn conntrack(root: &Path, out: &mut GroupWriter) {
    let sizes = [("entries", "nf_conntrack_count", 0), ("entries_limit", "nf_conntrack_max", 0)];
    out.put_files("nf_conntrack", &[], &root.join("proc/sys/net/netfilter"), &sizes);
    let names = "_ _ found _ invalid ignore _ _ insert insert_failed drop early_drop _ _ _ _ \
        search_restart";
    let mut totals = BTreeMap::<&str, i64>::new();
    let text = parse::text_in(root.join("proc/net/stat/nf_conntrack"));
    for (name, count) in text.lines().skip(1).flat_map(|cpu| parse::columns(names, cpu)) {
        let total = totals.entry(name).or_default();
        *total = total.saturating_add(parse::hexadecimal(count).unwrap_or(0));
    }
    for (name, total) in totals {
        out.put(format_args!("nf_conntrack_stat_{name}"), &[], Some(total));
    }
}

pub(super) fn counters(root: &Path, out: &mut GroupWriter) {
    let net = root.join("proc/net");
    protocols(&net, out);
    sockets(&net, out);
    conntrack(root, out);
    let names = "connections incoming_packets outgoing_packets incoming_bytes outgoing_bytes";
    let ipvs = parse::text_in(net.join("ip_vs_stats"));
    for (name, count) in parse::columns(names, ipvs.lines().nth(2).unwrap_or_default()) {
        out.put(format_args!("ipvs_{name}_total"), &[], parse::hexadecimal(count));
    }
}

/// Reads the tables that have a line for each neighbour or socket, and so may be long.
pub(super) fn tables(root: &Path, out: &mut GroupWriter) {
    let arp = parse::text_in(root.join("proc/net/arp"));
    let devices = arp.lines().skip(1).filter_map(|line| line.split_ascii_whitespace().nth(5));
    let mut neighbours = BTreeMap::<&str, i64>::new();
    for device in devices.filter(|name| !interfaces::is_of_container(name)) {
        *neighbours.entry(device).or_default() += 1;
    }
    for (device, count) in neighbours.into_iter().take(MAX_DEVICES) {
        out.put("arp_entries", &[("device", device)], Some(count));
    }
    for (ip, file) in [("v4", "proc/net/udp"), ("v6", "proc/net/udp6")] {
        let text = parse::text_in(root.join(file));
        if text.is_empty() {
            continue;
        }
        let queues = text.lines().skip(1).filter_map(|socket| {
            let (tx, rx) = socket.split_ascii_whitespace().nth(4)?.split_once(':')?;
            parse::hexadecimal(tx).zip(parse::hexadecimal(rx))
        });
        let (tx, rx) = queues.fold((0_i64, 0_i64), |sums, (tx, rx)| {
            (sums.0.saturating_add(tx), sums.1.saturating_add(rx))
        });
        out.put("udp_queues", &[("ip", ip), ("queue", "tx")], Some(tx));
        out.put("udp_queues", &[("ip", ip), ("queue", "rx")], Some(rx));
    }
}
