//! Tests how node_exporter's series are named, shared and bounded. The ignored tests in
//! `tests/cluster/ecosystem.rs` compare their values with node_exporter's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_protocol::telemetry::metric::SeriesKey;

use super::*;
use crate::sensors::MAX_DEVICES;
use crate::sensors::tests::FakeRoot;

/// Takes a sample, and returns its series keyed by name and label values, as in `node_a:0:idle`.
fn exported(tree: &mut FakeRoot) -> BTreeMap<String, f64> {
    let groups = tree.read_exported();
    let named = groups.iter().flat_map(SeriesGroup::iter).map(|(key, stored)| {
        let labels: String = key.labels.iter().map(|(_, value)| format!(":{value}")).collect();
        (format!("{}{labels}", key.metric), key.value(stored))
    });
    named.collect()
}

fn group(name: &str, count: usize) -> SeriesGroup {
    let mut writer = GroupWriter::default();
    for number in 0..count {
        writer.put(name, &[("n", &number.to_string())], Some(1));
    }
    writer.finish()
}

#[test]
fn keys_are_shared_until_a_name_or_label_changes() {
    let mut writer = GroupWriter::default();
    let mut read = |series: &[(&str, &str)]| {
        for (value, (name, device)) in (0..).zip(series) {
            writer.put(name, &[("device", device)], Some(value));
        }
        let group = writer.finish();
        let found =
            group.iter().map(|(key, _)| (&key.metric[5..], key.label("device").unwrap_or("")));
        assert_eq!(Vec::from_iter(found), series);
        assert_eq!(group.values.len(), group.keys.len());
        group.keys
    };
    let first = read(&[("a", "x"), ("b", "")]);
    assert!(Arc::ptr_eq(&first, &read(&[("a", "x"), ("b", "")])));
    read(&[("a", "x"), ("b", "y")]);
    read(&[("a", "x"), ("b", "")]);
    read(&[("a", "x"), ("c", ""), ("b", "")]);
    read(&[("a", "x")]);
    read(&[]);
}

#[test]
fn a_cpus_time_does_not_step_back_unless_the_cpu_was_reset() {
    let mut tree = FakeRoot::new();
    let idle_after = |ticks: u32| {
        tree.write("proc/stat", &format!("cpu  1 0 1 {ticks}\ncpu3 1 0 1 {ticks}\n"));
        exported(&mut tree)["node_cpu_seconds_total:3:idle"]
    };
    assert_eq!([1000, 701, 1001, 701].map(idle_after), [10.0, 10.0, 10.01, 7.01]);
}

#[test]
fn containers_add_no_series_and_other_devices_only_up_to_the_limit() {
    let mut tree = FakeRoot::new();
    let mut interfaces = String::from("title\ntitle\n");
    let mut mounts = String::new();
    let mut disks = String::new();
    for n in 0..=MAX_DEVICES {
        for name in [format!("veth{n}"), format!("vlan{n}")] {
            interfaces += &format!("{name}:{}\n", " 1".repeat(16));
        }
        for path in [format!("run/user/{n}"), format!("var/lib/kubelet/pods/{n}"), format!("m{n}")]
        {
            mounts += &format!("tmpfs /{path} tmpfs rw 0 0\n");
        }
        disks += &format!("252 {n} dm-{n}{0}\n7 {n} loop{n}{0}\n", " 1".repeat(11));
    }
    tree.write("sys/class/net/xe0/device", "");
    tree.write("proc/net/dev", &format!("{interfaces}xe0:{}\n", " 1".repeat(16)));
    tree.write("proc/self/mounts", &format!("{mounts}/dev/sda /work ext4 rw 0 0\n"));
    tree.write("proc/diskstats", &format!("{disks}8 0 sda{}\n", " 1".repeat(11)));
    let series = exported(&mut tree);
    for (metric, real, others) in [
        ("node_network_receive_bytes_total:", "xe0", "vlan"),
        ("node_filesystem_readonly:", "/dev/sda:ext4:/work", "tmpfs:tmpfs:/m"),
        ("node_disk_io_now:", "sda", "dm-"),
    ] {
        let labels = Vec::from_iter(series.keys().filter_map(|name| name.strip_prefix(metric)));
        let count = |start| labels.iter().filter(|label| label.starts_with(start)).count();
        assert_eq!((labels.len(), count(real), count(others)), (MAX_DEVICES, 1, MAX_DEVICES - 1));
    }
}

#[test]
fn a_node_with_256_cpus_keeps_every_series() {
    let mut tree = FakeRoot::new();
    let each = |line: fn(u32) -> String| (0..256).map(line).collect::<String>();
    tree.write("proc/stat", &each(|n| format!("cpu{n}{}\n", " 1".repeat(10))));
    tree.write("proc/schedstat", &each(|n| format!("cpu{n}{}\n", " 1".repeat(9))));
    tree.write("proc/net/softnet_stat", &each(|n| format!("{}{n:x}\n", "1 ".repeat(12))));
    let mut groups = tree.read_exported();
    groups.push(group("cpu_scaling", 256 * 8));
    assert_eq!(fit(&mut groups, &Sample::default()), 0);
    let last_cpu = groups
        .iter()
        .flat_map(SeriesGroup::iter)
        .filter(|(key, _)| key.label("cpu") == Some("255"));
    assert_eq!(last_cpu.count(), 10 + 3 + 7);
}

#[test]
fn a_group_beyond_the_limit_is_dropped_whole_and_never_displaces_the_samples_own_series() {
    let kept = |own: usize, sizes: [usize; 3]| {
        let own = vec![(SeriesKey::external("own", Vec::new()), 0); own];
        let mut groups = sizes.map(|size| group("a", size)).to_vec();
        let dropped = fit(&mut groups, &Sample { values: own, ..Sample::default() });
        (Vec::from_iter(groups.iter().map(|group| group.keys.len())), dropped)
    };
    assert_eq!(kept(0, [9000, 999, 1]), (vec![9000, 999, 1], 0));
    assert_eq!(kept(0, [9000, 1001, 1]), (vec![9000, 1], 1001));
    assert_eq!(kept(19_990, [8, 3, 2]), (vec![8, 2], 3));
}

#[test]
fn an_added_sensors_metric_replaces_the_one_of_the_same_name() {
    let mut sample = Sample::default();
    sample.put_float(SeriesKey::external("node_a", Vec::new()), 1.0);
    let mut groups = vec![group("a", 2), group("b", 1)];
    fit(&mut groups, &sample);
    let names = groups.iter().flat_map(SeriesGroup::iter).map(|(key, _)| &*key.metric);
    assert_eq!(Vec::from_iter(names), ["node_b"]);
}

#[test]
fn slow_counters_are_read_in_the_seconds_that_their_keys_state() {
    let mut tree = FakeRoot::new();
    for second in 1003..1012 {
        tree.second = second;
        tree.write("proc/net/snmp", &format!("Tcp: InSegs MaxConn\nTcp: {second} -1\n"));
        tree.write("proc/vmstat", &format!("pgfault {second}\nnr_dirty 1\n"));
        let groups = tree.read_exported();
        let is_tested = |key: &SeriesKey| key.metric.contains("stat_");
        let series = Vec::from_iter(
            groups.iter().flat_map(SeriesGroup::iter).filter(|(key, _)| is_tested(key)),
        );
        assert_eq!(Vec::from_iter(series.iter().map(|(key, _)| key.interval_seconds())), [1, 5]);
        for (key, read_at) in series {
            assert_eq!(read_at, (second - second % key.interval_seconds()).max(1003), "{key:?}");
        }
    }
}

#[test]
fn fuzzed_files_do_not_panic() {
    let tree = FakeRoot::new();
    let seed = "x\nmd0 : active raid1 a[0] b[1](F)\n 9 blocks [2/1]\n recovery (1/9)\nIp6InOctets 1\n\
        TCP: mem 2\nproc3 2 1 1\ncpu0 1 1 1 1 1 1 1 1 1\n8 0 sda 1 2 3\n0: a b c 1:2\n";
    let files = "mdstat schedstat diskstats net/snmp net/snmp6 net/sockstat net/udp net/rpc/nfsd \
        spl/kstat/zfs/zil";
    let sources: [Source; 7] = [
        storage::raid,
        storage::disk_info,
        cpus::schedstat,
        network_stack::counters,
        network_stack::tables,
        nfs::server,
        zfs::read,
    ];
    for file in files.split_ascii_whitespace() {
        let path = tree.root.path().join("proc").join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(tree.root.path().join("text"), path).unwrap();
    }
    let mut out = GroupWriter::default();
    anthill_fuzz::fuzz_text(&[seed], |text| {
        tree.write("text", text);
        for source in sources {
            source(tree.root.path(), &mut out);
        }
        out.finish().keys.iter().any(|key| key.metric == "node_md_blocks")
    });
}
