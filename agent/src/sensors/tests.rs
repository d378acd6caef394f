use std::collections::BTreeMap;
use std::fs;

use super::*;

/// A made-up `/proc` and `/sys`.
struct Tree {
    root: tempfile::TempDir,
    sensors: NodeSensors,
}

impl Tree {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { sensors: NodeSensors::new(root.path()), root }
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Values by `metric` or `metric:label`.
    fn read(&mut self) -> BTreeMap<String, i64> {
        let mut sample = Sample::default();
        self.sensors.read(&mut sample);
        let named = sample.values.into_iter().map(|(key, value)| match key.labels.first() {
            Some((_, label)) => (format!("{}:{label}", key.metric), value),
            None => (key.metric.into_owned(), value),
        });
        named.collect()
    }
}

#[test]
fn a_missing_or_garbled_source_loses_only_its_own_metrics() {
    let mut tree = Tree::new();
    tree.write("proc/meminfo", "nonsense\n");
    tree.write("proc/pressure/io", "some");
    tree.write("proc/pressure/cpu", "some avg10=0.00 avg60=0.00 avg300=0.00 total=1234\n");
    assert_eq!(tree.read(), [("pressure_cpu_ratio".into(), 1234)].into());
}

#[test]
fn cores_keep_their_numbers_while_one_is_offline() {
    let mut tree = Tree::new();
    tree.write(
        "proc/stat",
        "cpu  30 0 10 900 5 0 0 0 0 0\ncpu0 10 0 5 400 0 0 0 0 0 0\ncpu2 20 0 5 500 5 0 0 0 0 0\n\
         ctxt 1\nbtime 1\nprocesses 1\n",
    );
    let values = tree.read();
    assert_eq!(values["cpu_used_cores"], 400_000);
    assert_eq!(values["cpu_core_used_ratio:2"], 25);
    assert!(!values.contains_key("cpu_core_used_ratio:1"));
}

#[test]
fn disk_totals_count_each_byte_once_and_ignore_a_new_disks_past() {
    let mut tree = Tree::new();
    for path in ["sda/size", "sdb/size", "dm-0/slaves/sda1", "bcache0/slaves/sda2"] {
        tree.write(&format!("sys/block/{path}"), "");
    }
    let stats = |names: &[&str], sectors: u64| -> String {
        names.iter().map(|name| format!("8 0 {name} 1 0 0 0 1 0 {sectors} 0 0 0 0\n")).collect()
    };
    tree.write("proc/diskstats", &stats(&["sda", "sda1", "dm-0", "bcache0"], 1000));
    assert_eq!(tree.read()["io_written_bytes_per_second"], 0);
    tree.write("proc/diskstats", &stats(&["sda", "sda1", "dm-0", "bcache0", "sdb"], 1002));
    assert_eq!(tree.read()["io_written_bytes_per_second"], 1024);
}

#[test]
fn network_totals_leave_out_bonds_containers_and_loopback() {
    let mut tree = Tree::new();
    for path in ["eth0/device", "bond0/lower_eth0", "veth1/mtu", "lo/mtu"] {
        tree.write(&format!("sys/class/net/{path}"), "");
    }
    let mut after = |bytes: u64| {
        let line = |name| format!("{name}: {bytes} 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n");
        let lines = ["eth0", "bond0", "veth1", "lo"].map(line).concat();
        tree.write("proc/net/dev", &format!("title\ntitle\n{lines}"));
        tree.read()
    };
    after(500);
    let values = after(600);
    assert_eq!(values["network_received_bytes_per_second"], 100);
    assert!(!values.contains_key("interface_received_bytes_per_second:veth1"));
    assert_eq!(after(3)["network_received_bytes_per_second"], 100, "a reset makes no step");
}
