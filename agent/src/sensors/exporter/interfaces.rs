//! Chooses the network interfaces that get node_exporter's series, and writes those series.

use std::path::Path;

use procfs::net::DeviceStatus;

use super::{GroupWriter, parse};
use crate::sensors::{MAX_DEVICES, sysfs};

/// The prefixes of the interfaces that container runtimes and hypervisors create on the host, for
/// each guest and for Docker's networks. These get no series, since each new guest would add 35
/// more to history.
const CONTAINER_PREFIXES: &[&str] = &["veth", "cali", "lxc", "vnet", "tap", "br-", "azv", "gke"];
const NUMBERS: &[(&str, &str, i8)] = &[
    ("address_assign_type", "addr_assign_type", 0),
    ("carrier", "carrier", 0),
    ("carrier_changes_total", "carrier_changes", 0),
    ("carrier_down_changes_total", "carrier_down_count", 0),
    ("carrier_up_changes_total", "carrier_up_count", 0),
    ("device_id", "dev_id", 0),
    ("dormant", "dormant", 0),
    ("iface_id", "ifindex", 0),
    ("iface_link", "iflink", 0),
    ("iface_link_mode", "link_mode", 0),
    ("mtu_bytes", "mtu", 0),
    ("name_assign_type", "name_assign_type", 0),
    ("net_dev_group", "netdev_group", 0),
    ("protocol_type", "type", 0),
    ("receive_nohandler_total", "statistics/rx_nohandler", 0),
    ("transmit_queue_length", "tx_queue_len", 0),
];
const BYTES_PER_MEGABIT: i64 = 125_000;

pub(super) fn is_of_container(name: &str) -> bool {
    CONTAINER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The names of the interfaces that get series. Those with hardware come first.
pub(crate) fn chosen<'a>(
    names: impl Iterator<Item = &'a String>,
    is_hardware: impl Fn(&str) -> bool,
) -> impl Iterator<Item = &'a str> {
    let names = names.filter(|name| !is_of_container(name));
    let mut ranked = Vec::from_iter(names.map(|name| (!is_hardware(name), name.as_str())));
    ranked.sort_unstable();
    ranked.into_iter().take(MAX_DEVICES).map(|(_, name)| name)
}

pub(crate) fn put_traffic(status: &DeviceStatus, out: &mut GroupWriter) {
    for (name, count) in [
        ("network_receive_bytes_total", status.recv_bytes),
        ("network_receive_packets_total", status.recv_packets),
        ("network_receive_errs_total", status.recv_errs),
        ("network_receive_drop_total", status.recv_drop),
        ("network_receive_fifo_total", status.recv_fifo),
        ("network_receive_frame_total", status.recv_frame),
        ("network_receive_compressed_total", status.recv_compressed),
        ("network_receive_multicast_total", status.recv_multicast),
        ("network_transmit_bytes_total", status.sent_bytes),
        ("network_transmit_packets_total", status.sent_packets),
        ("network_transmit_errs_total", status.sent_errs),
        ("network_transmit_drop_total", status.sent_drop),
        ("network_transmit_fifo_total", status.sent_fifo),
        ("network_transmit_colls_total", status.sent_colls),
        ("network_transmit_carrier_total", status.sent_carrier),
        ("network_transmit_compressed_total", status.sent_compressed),
    ] {
        out.put(name, &[("device", &status.name)], count.try_into().ok());
    }
}

/// Reads each interface's settings and the state of its link.
pub(super) fn state(root: &Path, out: &mut GroupWriter) {
    let net = root.join("sys/class/net");
    let entries = sysfs::entries(&net, "");
    let names = entries.iter().filter(|(_, path)| path.is_dir()).map(|(name, _)| name);
    for name in chosen(names, |name| net.join(name).join("device").exists()) {
        let dir = net.join(name);
        let device = ("device", name);
        out.put_files("network", &[device], &dir, NUMBERS);
        let speed = parse::number_in(dir.join("speed"));
        let speed = speed.and_then(|megabits| megabits.checked_mul(BYTES_PER_MEGABIT));
        out.put("network_speed_bytes", &[device], speed);
        let flags = parse::number_in(dir.join("flags"));
        out.put("network_flags", &[device], flags);
        let operstate = parse::text_in(dir.join("operstate"));
        out.put("network_up", &[device], Some((operstate == "up").into()));
        let adminstate = match flags.map(|flags| flags & i64::from(nix::libc::IFF_UP)) {
            Some(0) => "down",
            Some(_) => "up",
            None => "unknown",
        };
        let labels = [device, ("operstate", &operstate), ("adminstate", adminstate)];
        out.put_info("network_info", &labels, &dir, "address broadcast duplex ifalias");
        bond(name, &dir, out);
    }
}

fn bond(name: &str, dir: &Path, out: &mut GroupWriter) {
    if !dir.join("bonding").exists() {
        return;
    }
    let members = parse::text_in(dir.join("bonding/slaves"));
    let members = members.split_ascii_whitespace();
    // Old kernels call the link to a member `slave_NAME`.
    let is_up = |member: &&str| {
        let status = |link| dir.join(format!("{link}_{member}/bonding_slave/mii_status"));
        ["lower", "slave"].iter().any(|link| parse::text_in(status(link)) == "up")
    };
    out.put("bonding_slaves", &[("master", name)], Some(members.clone().count() as i64));
    out.put("bonding_active", &[("master", name)], Some(members.filter(is_up).count() as i64));
}
