//! Reads network interface counters. Only physical interfaces count, so that bonds and bridges do
//! not count a byte twice.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;
use procfs::FromBufRead;
use procfs::net::{DeviceStatus, InterfaceDeviceStatus};

use super::device_totals::DeviceTotals;
use super::exporter::{GroupWriter, interfaces};
use super::kernel_file::KernelFile;
use super::{MAX_DEVICES, Sensor};

#[derive(Clone, Copy, PartialEq, Eq)]
enum InterfaceClass {
    Hardware,
    /// A virtual interface, which is counted only where there is no physical one, as in a
    /// container.
    Virtual,
    /// The loopback interface, or one that is built on others.
    Internal,
}

pub(super) struct Network {
    stats: KernelFile,
    net: PathBuf,
    classes: HashMap<String, InterfaceClass>,
    totals: DeviceTotals,
    exported: GroupWriter,
}

impl Network {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            stats: KernelFile::new(root.join("proc/net/dev")),
            net: root.join("sys/class/net"),
            classes: HashMap::new(),
            totals: DeviceTotals::default(),
            exported: GroupWriter::default(),
        }
    }
}

fn classify(net: &Path, name: &str) -> InterfaceClass {
    let dir = net.join(name);
    let mut entries = fs::read_dir(&dir).into_iter().flatten().flatten();
    if name == "lo" || entries.any(|e| e.file_name().as_encoded_bytes().starts_with(b"lower_")) {
        InterfaceClass::Internal
    } else if dir.join("device").exists() {
        InterfaceClass::Hardware
    } else {
        InterfaceClass::Virtual
    }
}

impl Sensor for Network {
    fn read(&mut self, sample: &mut Sample) {
        let all = self.stats.read(|text| InterfaceDeviceStatus::from_buf_read(text.as_bytes()));
        let Some(InterfaceDeviceStatus(all)) = all else { return };
        self.classes.retain(|name, _| all.contains_key(name));
        for name in all.keys() {
            self.classes.entry(name.clone()).or_insert_with(|| classify(&self.net, name));
        }
        let is_hardware = |name: &str| self.classes[name] == InterfaceClass::Hardware;
        for name in interfaces::chosen(all.keys(), is_hardware) {
            interfaces::put_traffic(&all[name], &mut self.exported);
        }
        let has_hardware = self.classes.values().any(|&class| class == InterfaceClass::Hardware);
        let wanted = if has_hardware { InterfaceClass::Hardware } else { InterfaceClass::Virtual };
        let mut counted: Vec<&DeviceStatus> =
            all.values().filter(|status| self.classes[&status.name] == wanted).collect();
        counted.sort_unstable_by_key(|status| &status.name);

        for status in counted.iter().copied().take(MAX_DEVICES).chain(all.get("lo")) {
            for (metric, value) in [
                (metric::INTERFACE_RECEIVED, status.recv_bytes),
                (metric::INTERFACE_SENT, status.sent_bytes),
                (metric::INTERFACE_ERRORS, status.recv_errs + status.sent_errs),
            ] {
                sample.put(metric.labelled("interface", &status.name), value);
            }
        }
        let counters = counted.iter().map(|s| (s.name.clone(), [s.recv_bytes, s.sent_bytes]));
        if let Some([received, sent]) = self.totals.advance(counters.collect()) {
            sample.put(metric::NETWORK_RECEIVED.of_node(), received);
            sample.put(metric::NETWORK_SENT.of_node(), sent);
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
