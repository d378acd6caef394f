//! Reads the ports of InfiniBand and Fibre Channel adapters.

use std::path::Path;

use super::{GroupWriter, parse};
use crate::sensors::infiniband::WORD_BYTES;

/// Each counter's name between `infiniband_` and `_total`, and its file.
const INFINIBAND_COUNTERS: &[(&str, &str)] = &[
    ("excessive_buffer_overrun_errors", "counters/excessive_buffer_overrun_errors"),
    ("link_downed", "counters/link_downed"),
    ("link_error_recovery", "counters/link_error_recovery"),
    ("local_link_integrity_errors", "counters/local_link_integrity_errors"),
    ("multicast_packets_received", "counters/multicast_rcv_packets"),
    ("multicast_packets_transmitted", "counters/multicast_xmit_packets"),
    ("port_constraint_errors_received", "counters/port_rcv_constraint_errors"),
    ("port_constraint_errors_transmitted", "counters/port_xmit_constraint_errors"),
    ("port_data_received_bytes", "counters/port_rcv_data"),
    ("port_data_transmitted_bytes", "counters/port_xmit_data"),
    ("port_discards_received", "counters/port_rcv_discards"),
    ("port_discards_transmitted", "counters/port_xmit_discards"),
    ("port_errors_received", "counters/port_rcv_errors"),
    ("port_packets_received", "counters/port_rcv_packets"),
    ("port_packets_transmitted", "counters/port_xmit_packets"),
    ("port_receive_remote_physical_errors", "counters/port_rcv_remote_physical_errors"),
    ("port_receive_switch_relay_errors", "counters/port_rcv_switch_relay_errors"),
    ("port_transmit_wait", "counters/port_xmit_wait"),
    ("symbol_error", "counters/symbol_error"),
    ("unicast_packets_received", "counters/unicast_rcv_packets"),
    ("unicast_packets_transmitted", "counters/unicast_xmit_packets"),
    ("vl15_dropped", "counters/VL15_dropped"),
    ("legacy_data_received_bytes", "counters_ext/port_rcv_data_64"),
    ("legacy_data_transmitted_bytes", "counters_ext/port_xmit_data_64"),
    ("legacy_multicast_packets_received", "counters_ext/port_multicast_rcv_packets"),
    ("legacy_multicast_packets_transmitted", "counters_ext/port_multicast_xmit_packets"),
    ("legacy_packets_received", "counters_ext/port_rcv_packets_64"),
    ("legacy_packets_transmitted", "counters_ext/port_xmit_packets_64"),
    ("legacy_unicast_packets_received", "counters_ext/port_unicast_rcv_packets"),
    ("legacy_unicast_packets_transmitted", "counters_ext/port_unicast_xmit_packets"),
];
const FIBRE_CHANNEL_COUNTERS: &[(&str, &str, i8)] = &[
    ("dumped_frames_total", "dumped_frames", 0),
    ("error_frames_total", "error_frames", 0),
    ("fcp_packet_aborts_total", "fcp_packet_aborts", 0),
    ("invalid_crc_total", "invalid_crc_count", 0),
    ("invalid_tx_words_total", "invalid_tx_word_count", 0),
    ("link_failure_total", "link_failure_count", 0),
    ("loss_of_signal_total", "loss_of_signal_count", 0),
    ("loss_of_sync_total", "loss_of_sync_count", 0),
    ("nos_total", "nos_count", 0),
    ("rx_frames_total", "rx_frames", 0),
    ("rx_words_total", "rx_words", 0),
    ("seconds_since_last_reset_total", "seconds_since_last_reset", 0),
    ("tx_frames_total", "tx_frames", 0),
    ("tx_words_total", "tx_words", 0),
];

pub(super) fn infiniband(root: &Path, out: &mut GroupWriter) {
    for (device, dir) in parse::devices(root.join("sys/class/infiniband"), "") {
        let files = "board_id firmware_version=fw_ver hca_type";
        out.put_info("infiniband_info", &[("device", &device)], &dir, files);
        for (port, dir) in parse::numbered(dir.join("ports"), "") {
            let labels = [("device", device.as_str()), ("port", &port)];
            // These files hold texts such as `4: ACTIVE` and `2.5 Gb/sec (1X SDR)`.
            for (name, file, unit) in [
                ("infiniband_state_id", "state", 1.0),
                ("infiniband_physical_state_id", "phys_state", 1.0),
                ("infiniband_rate_bytes_per_second", "rate", 1e9 / 8.0),
            ] {
                let text = parse::text_in(dir.join(file));
                let number = text.split([':', ' ']).next().and_then(|it| it.parse::<f64>().ok());
                out.put(name, &labels, number.map(|number| (number * unit) as i64));
            }
            for (name, file) in INFINIBAND_COUNTERS {
                let unit = if name.ends_with("bytes") { WORD_BYTES } else { 1 };
                let count = parse::number_in(dir.join(file));
                let count = count.and_then(|count| count.checked_mul(unit as i64));
                out.put(format_args!("infiniband_{name}_total"), &labels, count);
            }
        }
    }
}

pub(super) fn fibre_channel(root: &Path, out: &mut GroupWriter) {
    for (host, dir) in parse::devices(root.join("sys/class/fc_host"), "host") {
        let host = ("fc_host", host.as_str());
        out.put_files("fibrechannel", &[host], &dir.join("statistics"), FIBRE_CHANNEL_COUNTERS);
        let ids = ["fabric_name", "port_id", "port_name"]
            .map(|name| (name, parse::text_in(dir.join(name))));
        let ids = ids.iter().map(|(name, id)| (*name, id.strip_prefix("0x").unwrap_or(id)));
        let files = "dev_loss_tmo port_state port_type speed supported_classes supported_speeds \
            symbolic_name";
        out.put_info("fibrechannel_info", &Vec::from_iter(ids.chain([host])), &dir, files);
    }
}
