//! Reads disks, software RAID arrays, tapes, and the counters of XFS and Btrfs.

use std::path::Path;

use super::{GroupWriter, parse};
use crate::sensors::MAX_DEVICES;
use crate::sensors::disks::{SECTOR_BYTES, is_virtual};

const SECTOR: i64 = SECTOR_BYTES as i64;
/// For each count in a line of `/proc/diskstats`: its metric, its factor and its exponent.
const DISK_COUNTS: [(&str, i64, i8); 17] = [
    ("disk_reads_completed_total", 1, 0),
    ("disk_reads_merged_total", 1, 0),
    ("disk_read_bytes_total", SECTOR, 0),
    ("disk_read_time_seconds_total", 1, -3),
    ("disk_writes_completed_total", 1, 0),
    ("disk_writes_merged_total", 1, 0),
    ("disk_written_bytes_total", SECTOR, 0),
    ("disk_write_time_seconds_total", 1, -3),
    ("disk_io_now", 1, 0),
    ("disk_io_time_seconds_total", 1, -3),
    ("disk_io_time_weighted_seconds_total", 1, -3),
    ("disk_discards_completed_total", 1, 0),
    ("disk_discards_merged_total", 1, 0),
    ("disk_discarded_sectors_total", 1, 0),
    ("disk_discard_time_seconds_total", 1, -3),
    ("disk_flush_requests_total", 1, 0),
    ("disk_flush_requests_time_seconds_total", 1, -3),
];
const BTREE_COUNTS: &str = "lookups compares records_inserted records_deleted";
/// For each line of an XFS file system's statistics: its key, and its metrics' prefix and names.
const XFS_LINES: [(&str, &str, &str); 8] = [
    (
        "extent_alloc",
        "extent_allocation_",
        "extents_allocated blocks_allocated extents_freed blocks_freed",
    ),
    ("abt", "allocation_btree_", BTREE_COUNTS),
    ("bmbt", "block_map_btree_", BTREE_COUNTS),
    (
        "blk_map",
        "block_mapping_",
        "reads writes unmaps extent_list_insertions extent_list_deletions extent_list_lookups \
         extent_list_compares",
    ),
    ("dir", "directory_operation_", "lookup create remove getdents"),
    (
        "ig",
        "inode_operation_",
        "attempts found recycled missed duplicates reclaims attribute_changes",
    ),
    ("rw", "", "write_calls read_calls"),
    ("vnodes", "vnode_", "active allocate get hold release reclaim remove"),
];
const TAPE: &[(&str, &str, i8)] = &[
    ("io_now", "in_flight", 0),
    ("io_others_total", "other_cnt", 0),
    ("io_time_seconds_total", "io_ns", -9),
    ("read_bytes_total", "read_byte_cnt", 0),
    ("read_time_seconds_total", "read_ns", -9),
    ("reads_completed_total", "read_cnt", 0),
    ("residual_total", "resid_cnt", 0),
    ("write_time_seconds_total", "write_ns", -9),
    ("writes_completed_total", "write_cnt", 0),
    ("written_bytes_total", "write_byte_cnt", 0),
];

/// Whether node_exporter leaves the device out: a RAM disk, a loop device or a partition.
fn is_ignored(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_partition = match stem.as_bytes() {
        [b'h' | b's' | b'v', b'd', _] | [b'x', b'v', b'd', _] => true,
        _ => stem.starts_with("nvme") && stem.ends_with('p'),
    };
    stem != name && (is_partition || ["ram", "zram", "loop", "fd"].contains(&stem))
}

/// The names and lines of the devices in `/proc/diskstats` that get series. Real disks come first.
fn chosen_disks(diskstats: &str) -> impl Iterator<Item = (&str, &str)> {
    let named =
        diskstats.lines().filter_map(|line| Some((line.split_ascii_whitespace().nth(2)?, line)));
    let mut disks = Vec::from_iter(named.filter(|(name, _)| !is_ignored(name)));
    disks.sort_by_key(|(name, _)| is_virtual(name));
    disks.into_iter().take(MAX_DEVICES)
}

pub(crate) fn put_disks(diskstats: &str, out: &mut GroupWriter) {
    for (device, line) in chosen_disks(diskstats) {
        let counts = line.split_ascii_whitespace().skip(3);
        for ((name, factor, exponent), count) in DISK_COUNTS.into_iter().zip(counts) {
            let count = count.parse::<i64>().ok().and_then(|count| count.checked_mul(factor));
            out.put_scaled(&name, &[("device", device)], count, exponent);
        }
    }
}

/// Reads what each disk is, mostly from udev's database.
pub(super) fn disk_info(root: &Path, out: &mut GroupWriter) {
    for (device, line) in chosen_disks(&parse::text_in(root.join("proc/diskstats"))) {
        let mut numbers = line.split_ascii_whitespace();
        let [major, minor] = [(); 2].map(|()| numbers.next().unwrap_or_default());
        let udev = parse::text_in(root.join(format!("run/udev/data/b{major}:{minor}")));
        let property = |name: &str| {
            let mut values =
                udev.lines().filter_map(|line| line.strip_prefix("E:")?.split_once('='));
            values.find(|(key, _)| *key == name).map_or("", |(_, value)| value)
        };
        let serial = Some(property("SCSI_IDENT_SERIAL")).filter(|serial| !serial.is_empty());
        let rotational = root.join("sys/block").join(device).join("queue/rotational");
        let labels = [
            ("device", device),
            ("major", major),
            ("minor", minor),
            ("path", property("ID_PATH")),
            ("wwn", property("ID_WWN")),
            ("model", property("ID_MODEL")),
            ("serial", serial.unwrap_or(property("ID_SERIAL_SHORT"))),
            ("revision", property("ID_REVISION")),
            ("rotational", if parse::number_in(rotational) == Some(1) { "1" } else { "0" }),
        ];
        out.put("disk_info", &labels, Some(1));
        let file_system = [
            ("type", "ID_FS_TYPE"),
            ("usage", "ID_FS_USAGE"),
            ("uuid", "ID_FS_UUID"),
            ("version", "ID_FS_VERSION"),
        ];
        let mapping = [
            ("name", "DM_NAME"),
            ("uuid", "DM_UUID"),
            ("vg_name", "DM_VG_NAME"),
            ("lv_name", "DM_LV_NAME"),
            ("lv_layer", "DM_LV_LAYER"),
        ];
        for (name, keys) in
            [("disk_filesystem_info", &file_system[..]), ("disk_device_mapper_info", &mapping)]
        {
            let found = keys.iter().map(|&(label, key)| (label, property(key)));
            let labels = Vec::from_iter(found.chain([("device", device)]));
            out.put(name, &labels, (!labels[0].1.is_empty()).then_some(1));
        }
    }
}

/// The two numbers of the first word such as `[2/1]` or `(16/195)` that has these brackets.
fn fraction(text: &str, open: char, close: char) -> Option<(i64, i64)> {
    text.split_ascii_whitespace().find_map(|word| {
        let (first, second) = word.strip_prefix(open)?.strip_suffix(close)?.split_once('/')?;
        first.parse().ok().zip(second.parse().ok())
    })
}

/// Writes the series of one paragraph of `/proc/mdstat`, whose first line lists the array's disks.
fn put_array(device: &str, summary: &str, details: &str, out: &mut GroupWriter) {
    let count = |mark| summary.matches(mark).count() as i64;
    let is_active = summary.starts_with("active");
    let (required, active) = match fraction(details, '[', ']') {
        _ if !is_active => (0, 0),
        Some(counts) => counts,
        None => (count("["), count("[")),
    };
    let device = ("device", device);
    out.put("md_disks_required", &[device], Some(required));
    for (state, disks) in [("active", active), ("failed", count("(F)")), ("spare", count("(S)"))] {
        out.put("md_disks", &[device, ("state", state)], Some(disks));
    }
    let tasks = [("recovery", "recovering"), ("resync", "resync"), ("check", "check")];
    let task = tasks.into_iter().find(|(word, _)| details.contains(word)).map(|(_, state)| state);
    let current = task.unwrap_or(if is_active { "active" } else { "inactive" });
    for state in ["active", "inactive", "recovering", "resync", "check"] {
        out.put("md_state", &[device, ("state", state)], Some((state == current).into()));
    }
    let blocks = details.split_ascii_whitespace().next().and_then(|word| word.parse().ok());
    let synced = task.map(|_| fraction(details, '(', ')').map_or(0, |(done, _)| done));
    out.put("md_blocks", &[device], blocks);
    out.put("md_blocks_synced", &[device], synced.or(blocks));
}

pub(super) fn raid(root: &Path, out: &mut GroupWriter) {
    for array in parse::text_in(root.join("proc/mdstat")).split("\nmd").skip(1).take(MAX_DEVICES) {
        if let Some((number, rest)) = array.split_once(" : ")
            && let Some((summary, details)) = rest.split_once('\n')
        {
            put_array(&format!("md{number}"), summary, details, out);
        }
    }
}

pub(super) fn tapes(root: &Path, out: &mut GroupWriter) {
    for (number, dir) in parse::numbered(root.join("sys/class/scsi_tape"), "st") {
        out.put_files("tape", &[("device", &format!("st{number}"))], &dir.join("stats"), TAPE);
    }
}

pub(super) fn xfs(root: &Path, out: &mut GroupWriter) {
    for (device, dir) in parse::devices(root.join("sys/fs/xfs"), "") {
        let text = parse::text_in(dir.join("stats/stats"));
        for (key, prefix, names) in XFS_LINES {
            for (name, count) in parse::columns(names, parse::line_after(&text, key)) {
                let name = format_args!("xfs_{prefix}{name}_total");
                out.put(name, &[("device", &device)], count.parse().ok());
            }
        }
    }
}

pub(super) fn btrfs(root: &Path, out: &mut GroupWriter) {
    for (uuid, dir) in parse::devices(root.join("sys/fs/btrfs"), "") {
        let allocation = dir.join("allocation");
        if !allocation.exists() {
            continue;
        }
        let uuid = ("uuid", uuid.as_str());
        out.put_info("btrfs_info", &[uuid], &dir, "label");
        out.put_files(
            "btrfs",
            &[uuid],
            &allocation,
            &[("global_rsv_size_bytes", "global_rsv_size", 0)],
        );
        let commits = parse::text_in(dir.join("commit_stats"));
        for (name, key, exponent) in [
            ("btrfs_commits_total", "commits", 0),
            ("btrfs_commit_seconds_total", "total_commit_ms", -3),
            ("btrfs_last_commit_seconds", "last_commit_ms", -3),
            ("btrfs_max_commit_seconds", "max_commit_ms", -3),
        ] {
            out.put_scaled(&name, &[uuid], parse::line_after(&commits, key).parse().ok(), exponent);
        }
        for (device, dir) in parse::devices(dir.join("devices"), "") {
            let bytes = parse::number_in(dir.join("size")).and_then(|n| n.checked_mul(SECTOR));
            out.put("btrfs_device_size_bytes", &[uuid, ("device", &device)], bytes);
        }
        for kind in ["data", "metadata", "system"] {
            let group = ("block_group_type", kind);
            let dir = allocation.join(kind);
            out.put_files(
                "btrfs",
                &[uuid, group],
                &dir,
                &[("reserved_bytes", "bytes_reserved", 0)],
            );
            for (mode, dir) in parse::devices(dir, "") {
                let sizes = [("size_bytes", "total_bytes", 0), ("used_bytes", "used_bytes", 0)];
                out.put_files("btrfs", &[uuid, group, ("mode", &mode)], &dir, &sizes);
            }
        }
    }
}
