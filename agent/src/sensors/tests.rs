//! Tests the sensors against fake `/proc` and `/sys` trees.

use std::collections::BTreeMap;
use std::fs;

use super::*;

/// A fake `/proc` and `/sys`, with sensors that read them.
pub(super) struct FakeRoot {
    pub(super) second: i64,
    pub(super) root: tempfile::TempDir,
    sensors: NodeSensors,
    timeout: Duration,
}

impl FakeRoot {
    pub(super) fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self {
            second: 0,
            sensors: NodeSensors::with_exporter(root.path(), root.path()),
            root,
            timeout: Duration::from_secs(60),
        }
    }

    pub(super) fn write(&self, path: &str, text: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Takes a sample, and returns node_exporter's series.
    pub(super) fn read_exported(&mut self) -> Vec<SeriesGroup> {
        self.read();
        self.sensors.exported()
    }

    /// Takes a sample, and returns its values keyed by `metric` or `metric:label`.
    fn read(&mut self) -> BTreeMap<String, i64> {
        let mut sample = Sample { second: self.second, ..Sample::default() };
        self.sensors.begin(&mut sample);
        self.sensors.finish(&mut sample, self.timeout);
        // Ignore any real GPU on the test machine.
        sample
            .values
            .retain(|(key, _)| key.label("device").is_none_or(|name| !name.starts_with("nvidia")));
        let named = sample.values.into_iter().map(|(key, value)| match key.labels.first() {
            Some((_, label)) => (format!("{}:{label}", key.metric), value),
            None => (key.metric.into_owned(), value),
        });
        named.collect()
    }
}

#[test]
fn a_missing_or_garbled_source_loses_only_its_own_metrics() {
    let mut tree = FakeRoot::new();
    tree.write("proc/meminfo", "nonsense\n");
    tree.write("proc/pressure/io", "some");
    tree.write("proc/pressure/cpu", "some avg10=0.00 avg60=0.00 avg300=0.00 total=1234\n");
    assert_eq!(tree.read(), [("pressure_cpu_ratio".into(), 1234)].into());
}

#[test]
fn cores_keep_their_numbers_while_one_is_offline() {
    let mut tree = FakeRoot::new();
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
    let mut tree = FakeRoot::new();
    for path in ["sda/size", "sdb/size", "dm-0/slaves/sda1", "bcache0/slaves/sda2"] {
        tree.write(&format!("sys/block/{path}"), "");
    }
    let stats = |names: &[&str], sectors: u64| -> String {
        names.iter().map(|name| format!("8 0 {name} 1 0 0 0 1 0 {sectors} 0 0 0 0\n")).collect()
    };
    tree.write("proc/diskstats", &stats(&["sda", "sda1", "dm-0", "bcache0"], 1000));
    assert_eq!(tree.read()["io_written_bytes_per_second"], 1000 * 512);
    tree.write("proc/diskstats", &stats(&["sda", "sda1", "dm-0", "bcache0", "sdb"], 1002));
    assert_eq!(tree.read()["io_written_bytes_per_second"], 1002 * 512);
}

#[test]
fn network_totals_leave_out_bonds_containers_and_loopback() {
    let mut tree = FakeRoot::new();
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
    assert_eq!(values["network_received_bytes_per_second"], 600);
    assert!(!values.contains_key("interface_received_bytes_per_second:veth1"));
    assert_eq!(after(3)["network_received_bytes_per_second"], 600, "a reset makes no step");
}

#[test]
fn infiniband_counts_words_and_a_port_without_counters_has_none() {
    let mut tree = FakeRoot::new();
    tree.write("sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data", "10\n");
    tree.write("sys/class/infiniband/i40iw0/ports/1/counters/port_rcv_data", "N/A (no PMA)\n");
    assert_eq!(tree.read(), [("infiniband_received_bytes_per_second:mlx5_0:1".into(), 40)].into());
}

#[test]
fn energy_counts_packages_and_memory_once_through_a_wrap_and_a_reset() {
    let mut tree = FakeRoot::new();
    let zones = [
        ("intel-rapl:0", "package-0"),
        ("intel-rapl:0:0", "core"),
        ("intel-rapl:0:1", "dram"),
        ("intel-rapl:1", "psys"),
        ("intel-rapl-mmio:0", "package-0"),
    ];
    let mut after = |microjoules: u64| {
        for (zone, name) in zones {
            for (file, text) in [
                ("name", name),
                ("energy_uj", &microjoules.to_string()),
                ("max_energy_range_uj", "262000000000"),
            ] {
                tree.write(&format!("sys/class/powercap/{zone}/{file}"), text);
            }
        }
        tree.read()["power_watts"]
    };
    let totals = [261_999_999_990, 5, 1000, 0].map(&mut after);
    assert_eq!(totals.map(|total| total - 2 * 261_999_999_990), [0, 30, 2020, 2020]);
}

#[test]
fn lustre_and_amds_gpus_are_read() {
    let mut tree = FakeRoot::new();
    let stats = "snapshot_time 1.5 secs.nsecs\nread_bytes 2 samples [bytes] 4096 8192 12288 83886080\n\
                 read 2 samples [usecs] 1 2 3 5\nopen 7 samples [usecs] 1 2 9 20\ngetattr 3 samples [regs]\n";
    tree.write("sys/kernel/debug/lustre/llite/my-scratch-ffff8800/stats", stats);
    for (file, text) in [
        ("gpu_busy_percent", "42"),
        ("mem_info_vram_total", "64"),
        ("unique_id", "ab12"),
        ("hwmon/hwmon3/power1_input", "95000000"),
    ] {
        tree.write(&format!("sys/class/drm/renderD129/device/{file}"), text);
    }
    tree.write("sys/class/drm/renderD128/device/vendor", "0x8086");
    let wanted = [
        ("gpu_memory_total_bytes:renderD129", 64),
        ("gpu_power_watts:renderD129", 95_000),
        ("gpu_utilization_ratio:renderD129", 42),
        ("lustre_metadata_operations_per_second:my-scratch", 10),
        ("lustre_read_bytes_per_second:my-scratch", 12288),
        ("lustre_written_bytes_per_second:my-scratch", 0),
    ];
    assert_eq!(tree.read(), wanted.map(|(name, value)| (name.into(), value)).into());
}

#[test]
fn a_driver_that_hangs_loses_only_its_own_metrics() {
    let mut tree = FakeRoot::new();
    tree.write("sys/devices/system/edac/mc/mc0/ce_count", "3");
    tree.write("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE");
    assert_eq!(tree.read()["infiniband_active:mlx5_0:1"], 1);
    // Opening a FIFO that has no writer blocks forever.
    let state = tree.root.path().join("sys/class/infiniband/mlx5_0/ports/1/state");
    fs::remove_file(&state).unwrap();
    nix::unistd::mkfifo(&state, nix::sys::stat::Mode::S_IRWXU).unwrap();
    tree.timeout = Duration::from_secs(1);
    let last = (0..4).map(|_| tree.read()).last().unwrap();
    assert_eq!(last, [("ecc_corrected_errors_per_second:0".into(), 3)].into());
}

#[test]
fn idle_time_that_steps_back_changes_nothing_and_churn_is_bounded() {
    let mut tree = FakeRoot::new();
    let mut after = |idle: u64| {
        tree.write(
            "proc/stat",
            &format!("cpu  30 0 10 {idle} {idle} 0 0 0 0 0\nctxt 1\nbtime 1\nprocesses 1\n"),
        );
        let lines: String = (0..500)
            .map(|n| format!("veth{idle}x{n}: 1 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n"))
            .collect();
        tree.write("proc/net/dev", &format!("title\ntitle\n{lines}"));
        let values = tree.read();
        (
            values["cpu_used_cores"],
            values.keys().filter(|name| name.starts_with("interface_sent")).count(),
        )
    };
    assert_eq!([900, 800].map(&mut after), [(400_000, MAX_DEVICES); 2]);
}

#[test]
fn fuzzed_nfs_and_lustre_counters_do_not_panic() {
    let root = FakeRoot::new();
    let mut sample = Sample::default();
    let mut nfs = nfs::Nfs::new(root.root.path());
    let mut lustre = lustre::Lustre::new(root.root.path());
    let seed = "rpc 9 1 9\ndevice a:/b mounted on /c with fstype nfs\nbytes: 1 2 3 4 5 6 7 8\n\
                read_bytes 12 samples [bytes] 1 9 50\nopen 3 samples [regs]\n";
    anthill_fuzz::fuzz_text(&[seed], |text| {
        for path in
            ["proc/net/rpc/nfs", "proc/self/mountstats", "proc/fs/lustre/llite/work-1/stats"]
        {
            root.write(path, text);
        }
        sample.values.clear();
        nfs.read(&mut sample);
        nfs.exported();
        lustre.read(&mut sample);
        sample.values.len() == 7
    });
}

#[test]
fn a_multipath_nvme_disk_counts_once_whether_or_not_the_kernel_counts_it() {
    for counts_disk in [false, true] {
        let mut tree = FakeRoot::new();
        for (name, hidden) in [("nvme0n1", "0"), ("nvme0c0n1", "1"), ("nvme0c12n1", "1")] {
            tree.write(&format!("sys/block/{name}/hidden"), hidden);
        }
        let line = |name: &str, sectors: u64, busy_ms: u64| {
            format!("259 0 {name} {} 0 {sectors} 0 0 0 0 0 0 {busy_ms} 0\n", sectors / 10)
        };
        let mut read = |(sectors, busy_ms), paths: String| {
            let disk =
                if counts_disk { line("nvme0n1", sectors, busy_ms) } else { line("nvme0n1", 0, 0) };
            tree.write("proc/diskstats", &[paths, disk].concat());
            let values = tree.read();
            assert!(!values.keys().any(|name| name.contains("nvme0c")));
            [
                values["io_read_bytes_per_second"] / 512,
                values["disk_read_bytes_per_second:nvme0n1"] / 512,
                values["disk_reads_per_second:nvme0n1"],
                values["disk_busy_ratio:nvme0n1"],
            ]
        };
        let both = [line("nvme0c0n1", 100, 900), line("nvme0c12n1", 200, 800)].concat();
        assert_eq!(read((300, 900), both), [300, 300, 30, 900]);
        let after_failover = line("nvme0c12n1", 250, 850);
        assert_eq!(read((350, 950), after_failover), [350, 350, 35, 950]);
    }
}

/// Returns the bytes read per mount point, given each mount's export, mount point, device and
/// bytes.
fn nfs_reads(mounts: &[(&str, &str, Option<u32>, u64)]) -> Vec<(String, i64)> {
    let mut tree = FakeRoot::new();
    let mut stats = String::new();
    let mut info = String::new();
    for (export, path, device, bytes) in mounts {
        stats += &format!("device {export} mounted on {path} with fstype nfs4 statvers=1.1\n");
        stats += &format!("\tbytes:\t0 0 0 0 {bytes} 0 0 0\n");
        if let Some(device) = device {
            info += &format!("40 20 0:{device} / {path} rw shared:7 - nfs4 {export} rw\n");
            info += &format!("39 20 0:9 / {path} rw - autofs auto.home rw\n");
        }
    }
    tree.write("proc/net/rpc/nfs", "rpc 1 0 1");
    tree.write("proc/self/mountstats", &stats);
    tree.write("proc/self/mountinfo", &info);
    let values = tree.read().into_iter();
    let reads = values.filter_map(|(name, bytes)| {
        Some((name.strip_prefix("nfs_read_bytes_per_second:")?.to_owned(), bytes))
    });
    reads.collect()
}

#[test]
fn nfs_mounts_count_once_for_each_superblock() {
    // Counters move while the file is read, so those of one superblock can differ.
    let reads = nfs_reads(&[
        ("files:/home/a", "/a", Some(50), 700),
        ("files:/home/b", "/b", Some(50), 704),
        ("files:/home/a", "/c", Some(51), 700),
    ]);
    assert_eq!(reads, [("/a".into(), 700), ("/c".into(), 700)]);
}

#[test]
fn without_mountinfo_equal_counters_of_one_nfs_server_count_once() {
    let reads = nfs_reads(&[
        ("files:/home/a", "/a", None, 700),
        ("files:/home/b", "/b", None, 700),
        ("files:/data", "/c", None, 30),
        ("other:/home/a", "/d", None, 700),
    ]);
    assert_eq!(reads, [("/a".into(), 700), ("/c".into(), 30), ("/d".into(), 700)]);
}

#[test]
fn an_rdma_port_falls_back_on_its_drivers_counters() {
    let mut tree = FakeRoot::new();
    for (device, file, value) in [
        ("efa_0", "hw_counters/rx_bytes", "11"),
        ("efa_0", "hw_counters/tx_bytes", "12"),
        ("efa_0", "hw_counters/rx_drops", "13"),
        ("irdma0", "counters/port_rcv_data", "N/A (no PMA)"),
        ("irdma0", "hw_counters/ip4InOctets", "20"),
        ("irdma0", "hw_counters/ip6InOctets", "1"),
        ("bnxt_re0", "counters/port_rcv_data", "10"),
        ("bnxt_re0", "hw_counters/rx_bytes", "41"),
    ] {
        tree.write(&format!("sys/class/infiniband/{device}/ports/1/{file}"), value);
    }
    let wanted = [
        ("infiniband_received_bytes_per_second:efa_0:1", 11),
        ("infiniband_sent_bytes_per_second:efa_0:1", 12),
        ("infiniband_errors_per_second:efa_0:1", 13),
        ("infiniband_received_bytes_per_second:irdma0:1", 21),
        ("infiniband_received_bytes_per_second:bnxt_re0:1", 40),
    ];
    assert_eq!(tree.read(), wanted.map(|(name, value)| (name.into(), value)).into());
}

#[test]
fn unreadable_lustre_statistics_are_explained() {
    let tree = FakeRoot::new();
    let mut lustre = lustre::Lustre::new(tree.root.path());
    let mut limitation = || {
        lustre.read(&mut Sample::default());
        lustre.limitation().unwrap_or_default()
    };
    assert_eq!(limitation(), "");
    tree.write("sys/fs/lustre/llite/work-ffff8800/uuid", "");
    tree.write("sys/kernel/security/lockdown", "[none] integrity confidentiality");
    assert!(limitation().contains("needs root"));
    tree.write("sys/kernel/security/lockdown", "none [integrity] confidentiality");
    assert!(limitation().contains("lockdown"));
    tree.write("sys/kernel/debug/lustre/llite/work-ffff8800/stats", "open 1 samples [regs]");
    assert_eq!(limitation(), "");
}

#[test]
fn disks_beyond_the_series_limit_are_still_in_the_total() {
    for count in [MAX_DEVICES, MAX_DEVICES + 1] {
        let mut tree = FakeRoot::new();
        let mut stats = String::new();
        for disk in 0..count {
            tree.write(&format!("sys/block/vd{disk}/size"), "");
            stats += &format!("8 0 vd{disk} 1 0 1 0 0 0 0 0 0 0 0\n");
        }
        tree.write("proc/diskstats", &stats);
        let values = tree.read();
        assert_eq!(values["io_read_bytes_per_second"], count as i64 * 512);
        assert_eq!(values.keys().filter(|name| name.starts_with("disk_busy")).count(), MAX_DEVICES);
    }
}

#[test]
fn nfs_mounts_beyond_the_series_limit_are_counted_together() {
    for count in [MAX_DEVICES, MAX_DEVICES + 2] {
        let paths = Vec::from_iter((0..count).map(|number| format!("/m{number}")));
        let mounts = (0..).zip(&paths).map(|(device, path)| ("files:/", &**path, Some(device), 10));
        let reads = nfs_reads(&Vec::from_iter(mounts));
        assert_eq!(reads.iter().map(|(_, bytes)| bytes).sum::<i64>(), 10 * count as i64);
        assert_eq!(reads.len(), count.min(MAX_DEVICES + 1));
    }
}

#[test]
fn every_mount_of_a_lustre_file_system_is_in_its_total() {
    for count in [MAX_DEVICES, MAX_DEVICES + 1] {
        let mut tree = FakeRoot::new();
        for mount in 0..count {
            let path = format!("proc/fs/lustre/llite/scratch-{mount:x}/stats");
            tree.write(&path, "read_bytes 1 samples [bytes] 10 10 10\n");
        }
        assert_eq!(tree.read()["lustre_read_bytes_per_second:scratch"], 10 * count as i64);
    }
}

#[test]
fn ports_and_temperatures_get_series_up_to_their_limits() {
    for excess in [0, 1] {
        let mut tree = FakeRoot::new();
        for port in 0..MAX_DEVICES + excess {
            tree.write(&format!("sys/class/infiniband/mlx5_0/ports/{port}/state"), "4: ACTIVE");
        }
        for zone in 0..512 + excess {
            tree.write(&format!("sys/class/thermal/thermal_zone{zone}/type"), &format!("t{zone}"));
            tree.write(&format!("sys/class/thermal/thermal_zone{zone}/temp"), "40000");
        }
        let values = tree.read();
        let count = |metric| values.keys().filter(|name| name.starts_with(metric)).count();
        assert_eq!([count("infiniband_active"), count("temperature")], [MAX_DEVICES, 512]);
    }
}

#[test]
fn file_systems_get_series_up_to_the_limit() {
    for count in [MAX_DEVICES, MAX_DEVICES + 1] {
        let mut tree = FakeRoot::new();
        let mut table = String::new();
        for number in 0..count {
            tree.write(&format!("m{number}/file"), "");
            table += &format!("/dev/d{number} /m{number} ext4 rw 0 0\n");
        }
        tree.write("proc/self/mounts", &table);
        let sizes = tree.read().into_keys().filter(|name| name.starts_with("filesystem_size"));
        assert_eq!(sizes.count(), MAX_DEVICES);
    }
}

#[test]
fn rdma_ports_beyond_the_series_limit_are_counted_together() {
    for count in [MAX_DEVICES, MAX_DEVICES + 2] {
        let mut tree = FakeRoot::new();
        for words in [10, 25] {
            for device in 0..count {
                let path = format!("sys/class/infiniband/mlx5_{device}/ports/1/counters");
                tree.write(&format!("{path}/port_rcv_data"), &words.to_string());
            }
            let values = tree.read();
            assert_eq!(values.values().sum::<i64>(), 4 * words * count as i64);
            assert_eq!(values.len(), count.min(MAX_DEVICES + 1));
        }
    }
}

#[test]
fn interfaces_amd_gpus_rapl_zones_and_lustre_file_systems_get_series_up_to_64() {
    use anthill_protocol::telemetry::metric::{
        GPU_MEMORY_TOTAL, INTERFACE_SENT, LUSTRE_READ, NETWORK_SENT, RAPL_POWER,
    };

    for count in [64, 65] {
        let mut tree = FakeRoot::new();
        let mut interfaces = String::from("title\ntitle\n");
        for n in 0..count {
            interfaces += &format!("eth{n}: 0 0 0 0 0 0 0 0 1 0 0 0 0 0 0 0\n");
            tree.write(&format!("sys/class/drm/renderD{n}/device/mem_info_vram_total"), "1");
            tree.write(&format!("sys/class/drm/renderD{n}/device/unique_id"), &n.to_string());
            tree.write(&format!("sys/class/powercap/intel-rapl:{n}/name"), &format!("package-{n}"));
            tree.write(&format!("sys/class/powercap/intel-rapl:{n}/energy_uj"), "1");
            tree.write(
                &format!("proc/fs/lustre/llite/fs{n}-ffff/stats"),
                "read_bytes 1 samples [bytes] 1 1 1\n",
            );
        }
        tree.write("proc/net/dev", &interfaces);
        let values = tree.read();
        for metric in [INTERFACE_SENT, GPU_MEMORY_TOTAL, RAPL_POWER, LUSTRE_READ] {
            let prefix = format!("{}:", metric.name);
            assert_eq!(
                values.keys().filter(|name| name.starts_with(&prefix)).count(),
                64,
                "{prefix}"
            );
        }
        assert_eq!(values[NETWORK_SENT.name], count, "the total leaves no interface out");
    }
}

#[test]
fn an_infiniband_link_is_down_only_if_it_has_a_cable_and_keeps_its_best_speed() {
    let mut tree = FakeRoot::new();
    let set = |tree: &FakeRoot, device: &str, state: &str, rate: &str| {
        tree.write(&format!("sys/class/infiniband/{device}/device/vendor"), "0x15b3");
        tree.write(&format!("sys/class/infiniband/{device}/ports/1/state"), state);
        tree.write(&format!("sys/class/infiniband/{device}/ports/1/rate"), rate);
    };
    let link = |values: &BTreeMap<String, i64>, device: &str| {
        ["link_down", "speed_bytes_per_second", "best_speed_bytes_per_second"]
            .map(|metric| values.get(&format!("infiniband_{metric}:{device}:1")).copied())
    };
    let full = Some(25_000_000_000);
    let idle_rate = "10 Gb/sec (4X SDR)";
    for device in ["used", "virtual"] {
        set(&tree, device, "4: ACTIVE", "200 Gb/sec (4X HDR)");
    }
    set(&tree, "spare", "1: DOWN", idle_rate);
    set(&tree, "failed", "1: DOWN", idle_rate);
    set(&tree, "unmanaged", "2: INIT", idle_rate);
    tree.write("sys/class/infiniband/virtual/device/physfn", "");
    tree.write("sys/class/infiniband/spare/ports/1/counters/port_rcv_data", "0");
    tree.write("sys/class/infiniband/failed/ports/1/counters/port_rcv_data", "72");
    let values = tree.read();
    assert_eq!(link(&values, "used"), [Some(0), full, full]);
    assert_eq!(link(&values, "spare"), [Some(0), None, None]);
    assert_eq!(link(&values, "failed"), [Some(1), None, None]);
    assert_eq!(link(&values, "unmanaged"), [Some(1), None, None]);

    set(&tree, "used", "1: DOWN", idle_rate);
    assert_eq!(link(&tree.read(), "used"), [Some(1), None, full]);
    set(&tree, "used", "4: ACTIVE", "2.5 Gb/sec (1X SDR)");
    assert_eq!(link(&tree.read(), "used"), [Some(0), Some(312_500_000), full]);

    fs::remove_dir_all(tree.root.path().join("sys/class/infiniband")).unwrap();
    let values = tree.read();
    assert_eq!(link(&values, "used"), [Some(1), None, None]);
    assert_eq!(link(&values, "virtual"), [None; 3]);
    assert_eq!(link(&values, "spare"), [None; 3]);
}
