//! Describes this machine's hardware, and what an agent could measure and limit on it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_executor::containment::allocatable::SlotMap;
use anthill_executor::containment::{self, Cgroup};
use anthill_plugins::{CustomSensors, LocalPlugins};
use anthill_protocol::RandomId;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::job::ContainmentTier;
use anthill_protocol::node::{Hardware, Inventory};
use anthill_protocol::telemetry::sample::Sample;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::config::Config;
use crate::sensors::{self, NodeSensors};
use crate::state_file;

pub fn hardware() -> Hardware {
    let wanted = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing())
        .with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted).ok();
    let cpus = system.as_ref().map_or(&[][..], System::cpus);
    Hardware {
        host: System::host_name().ok(),
        system: System::long_os_version().ok(),
        kernel: System::kernel_version().ok(),
        processor: cpus.first().map(|cpu| cpu.brand().trim().to_owned()),
        cpus: cpus.len() as u32,
        memory_bytes: system.as_ref().map_or(0, System::total_memory),
    }
}

/// Loads or creates the id of the directory of attempts. A changed id tells the collectors that
/// this agent has forgotten its attempts, and they then end the node's jobs. The id is therefore
/// stored beside the attempts, in two copies that each repair the other.
fn disk_id(agent_dir: &Path) -> disk::Result<RandomId> {
    const REMEDY: &str = "delete it and any disk.copy beside it, and start the agent again; \
        the jobs that the node was running then end as node_fail";
    let attempts = anthill_executor::attempt::attempt_dir::attempts_root(agent_dir);
    let paths = ["disk", "disk.copy"].map(|name| attempts.join(name));
    let loaded = paths.each_ref().map(|path| disk::load::<RandomId>(path));
    let found = loaded.each_ref().map(|copy| copy.as_ref().ok().copied().flatten());
    let id = match found.into_iter().flatten().next() {
        Some(id) => id,
        None => match loaded.into_iter().find_map(Result::err) {
            Some(error) => return Err(state_file::with_remedy(error, REMEDY)),
            None => {
                let id = RandomId::generate();
                disk::create_dir(&attempts, 0o700)?;
                return paths.iter().try_for_each(|path| disk::save(path, &id)).map(|()| id);
            }
        },
    };
    for (path, _) in paths.iter().zip(found).filter(|(_, copy)| *copy != Some(id)) {
        // One copy is enough to start with, so a full disk must not stop the agent here.
        if let Err(error) = disk::save(path, &id) {
            tracing::warn!(%error, "cannot write a copy of the agent directory's id");
        }
    }
    Ok(id)
}

/// The kernel's id for this boot of the machine.
pub(crate) fn boot_id() -> disk::Result<String> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    Ok(fs::read_to_string(path).at(path)?.trim().to_owned())
}

pub(crate) fn collect(
    config: &Config,
    slots: &SlotMap,
    containment: ContainmentTier,
) -> disk::Result<Inventory> {
    let disk = disk_id(&config.dir)?;
    Ok(Inventory {
        disk,
        boot: boot_id()?,
        offered_cpus: config.allocatable.cpus,
        offered_memory_bytes: config.allocatable.memory_bytes,
        numa_cpus: slots.numa_cpus(),
        gpus: config.allocatable.gpus.len() as u32,
        features: config.allocatable.features.clone(),
        host: config.host.clone(),
        allows_root_jobs: config.allows_root_jobs,
        containment,
        hardware: hardware(),
        version: Some(anthill_protocol::VERSION.into()),
        has_owner: config.workstation.is_some(),
        root_cgroup: config.root_cgroup.clone(),
        tmp_bytes: nix::sys::statvfs::statvfs(&config.temporary_dir)
            .ok()
            .map(|space| space.blocks().saturating_mul(space.fragment_size())),
    })
}

/// What an agent can measure and limit on this machine, as `anthill doctor` reports it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Capabilities {
    pub containment: ContainmentTier,
    /// Why cgroups are unavailable, if they are.
    pub no_cgroups: Option<String>,
    pub limits_cpus: bool,
    pub limits_processes: bool,
    /// The node metrics that have a value here.
    pub metrics: Vec<String>,
    /// Why some of the hardware that is present cannot be measured.
    pub sensor_limitations: Vec<String>,
}

pub struct SensorReading {
    pub sample: Sample,
    /// Errors from the sensors that admins have added.
    pub problems: Vec<String>,
    /// Why some of the hardware that is present cannot be measured.
    pub limitations: Vec<String>,
}

/// Reads every sensor once, including those defined in the `plugins` directories. `root` replaces
/// `/` as the directory that holds `proc` and `sys`.
pub fn read_sensors_once(root: Option<&Path>, plugins: Vec<PathBuf>) -> SensorReading {
    let hardware = root.map_or_else(anthill_executor::os::paths::hardware_root, Path::to_owned);
    let mut built_in = NodeSensors::with_exporter(root.unwrap_or(Path::new("/")), &hardware);
    let mut sample = Sample { second: jiff::Timestamp::now().as_second(), ..Sample::default() };
    let mut custom = CustomSensors::new(LocalPlugins::new(plugins).into());
    built_in.begin(&mut sample);
    built_in.finish(&mut sample, Duration::from_secs(10));
    loop {
        let mut whole = sample.clone();
        let problems = custom.read(&mut whole);
        if custom.have_all_answered() {
            anthill_plugins::stop_programs();
            let mut exported = built_in.exported();
            sensors::fit(&mut exported, &whole);
            for (key, value) in exported.iter().flat_map(|group| group.iter()) {
                whole.values.push((key.clone(), value));
            }
            return SensorReading { sample: whole, problems, limitations: built_in.limitations() };
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Probes what an agent started by this process could do, and leaves nothing changed.
pub fn capabilities() -> Capabilities {
    let cgroup = Cgroup::probe();
    let SensorReading { sample, limitations, .. } = read_sensors_once(None, Vec::new());
    Capabilities {
        containment: containment::tier(cgroup.as_ref().ok()),
        limits_cpus: cgroup.as_ref().is_ok_and(Cgroup::limits_cpus),
        limits_processes: cgroup.as_ref().is_ok_and(Cgroup::can_limit_processes),
        no_cgroups: cgroup.err().map(|why| why.to_string()),
        metrics: sample.values.into_iter().map(|(key, _)| key.metric.into_owned()).collect(),
        sensor_limitations: limitations,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_id_survives_one_damaged_copy_and_reports_a_remedy_for_two() {
        let dir = tempfile::tempdir().unwrap();
        let id = disk_id(dir.path()).unwrap();
        let paths = ["attempts/disk", "attempts/disk.copy"].map(|name| dir.path().join(name));
        for path in paths.iter().cycle().take(3) {
            fs::write(path, "damaged").unwrap();
            assert_eq!(disk_id(dir.path()).unwrap(), id);
        }
        for path in paths.iter() {
            fs::write(path, "damaged").unwrap();
        }
        assert!(disk_id(dir.path()).unwrap_err().to_string().contains("delete it"));
        for path in paths.iter() {
            fs::remove_file(path).unwrap();
        }
        assert_ne!(disk_id(dir.path()).unwrap(), id);
    }
}
