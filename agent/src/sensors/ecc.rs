//! Reads counts of memory errors from the EDAC drivers.

use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;

use super::{Sensor, sysfs};

pub(super) struct Ecc(PathBuf);

impl Ecc {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("sys/devices/system/edac/mc"))
    }
}

impl Sensor for Ecc {
    fn read(&mut self, sample: &mut Sample) {
        for (name, dir) in sysfs::entries(&self.0, "mc") {
            for (metric, file) in
                [(metric::ECC_CORRECTED, "ce_count"), (metric::ECC_UNCORRECTED, "ue_count")]
            {
                sample.put_if_known(
                    metric.labelled("controller", &name[2..]),
                    sysfs::count(dir.join(file)),
                );
            }
        }
    }
}
