//! Reads pressure stall information (PSI): the time for which some task waited for a resource.

use std::path::Path;

use anthill_executor::containment::pressure::{RESOURCES, stalled_usec};
use anthill_protocol::telemetry::metric::Metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::Sensor;
use super::exporter::GroupWriter;
use super::kernel_file::KernelFile;

pub(super) struct Pressure {
    /// Each resource's name, file and metric.
    resources: Vec<(&'static str, KernelFile, Option<Metric>)>,
    exported: GroupWriter,
}

impl Pressure {
    pub(super) fn new(root: &Path) -> Self {
        let dir = root.join("proc/pressure");
        // Only some kernels account for the time that interrupts take.
        let irq = dir.join("irq").exists().then_some(("irq", None));
        let names = RESOURCES.map(|(name, metric)| (name, Some(metric))).into_iter().chain(irq);
        let resources = names.map(|(name, metric)| (name, KernelFile::new(dir.join(name)), metric));
        Self { resources: resources.collect(), exported: GroupWriter::default() }
    }
}

fn export(resource: &str, text: &str, out: &mut GroupWriter) {
    for line in text.lines() {
        let state = match line.split(' ').next() {
            Some("some") => "waiting",
            Some("full") if resource != "cpu" => "stalled",
            _ => continue,
        };
        let usec = line.rsplit_once('=').and_then(|(_, total)| total.parse().ok());
        out.put_scaled(&format_args!("pressure_{resource}_{state}_seconds_total"), &[], usec, -6);
    }
}

impl Sensor for Pressure {
    fn read(&mut self, sample: &mut Sample) {
        for (resource, file, metric) in &mut self.resources {
            file.read(|text| {
                export(resource, text, &mut self.exported);
                if let Some(metric) = metric {
                    sample.put(metric.of_node(), stalled_usec(text)?);
                }
                Ok(())
            });
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
