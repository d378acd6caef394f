//! Configures an agent, and enrols a diskless node's at each boot.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_agent::keeper::Hooks;
use anthill_agent::owner::Owner;
use anthill_agent::{Config, Offer};
use anthill_protocol::Role;
use anthill_protocol::disk::At;
use anthill_protocol::link::{Credentials, Ticket};
use anthill_protocol::request::Refusal;
use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use nix::unistd::geteuid;

use super::{dismissal, local_plugins, take_over};
use crate::local::LocalCluster;
use crate::machine::config::AgentConfig;
use crate::machine::{self, Daemon, Machine};

const DEFAULT_SPOOL_BYTES: u64 = 256 << 20;
const DAMAGED_CREDENTIALS_REMEDY: &str =
    "delete the file, and join again with an invitation from `anthill invite NAME --replace`";

/// The CPUs and the memory that a node offers.
pub(crate) fn offer(cpus: Option<u32>, memory_bytes: Option<u64>) -> Result<Offer> {
    Ok(Offer {
        cpus: cpus.unwrap_or(std::thread::available_parallelism()?.get() as u32),
        memory_bytes: memory_bytes.unwrap_or_else(|| anthill_agent::hardware().memory_bytes),
        pins_after: Some(0),
        ..Offer::default()
    })
}

pub(crate) fn enrolled(shelter: Option<PathBuf>) -> Result<()> {
    let machine = Machine::find_own()?;
    let AgentConfig { cpus, memory, spool_size, allow_root_jobs, collectors, credential, .. } =
        &machine.config.agent;
    let credentials = match Credentials::load(&machine.dir(Daemon::Agent)) {
        // A diskless node joins again by itself.
        Err(error) if error.is_damage() && credential.is_some() => None,
        Err(error) if error.is_damage() => bail!("{error}; {DAMAGED_CREDENTIALS_REMEDY}"),
        loaded => loaded?,
    };
    let credentials =
        credentials.filter(|own| credential.is_none() || own.expires_at() > Timestamp::now());
    ensure!(
        credentials.is_some() || credential.is_some(),
        "this machine is not a node; see `anthill join`"
    );
    let AgentConfig { gpus, features, prolog, epilog, tmp_dir, address, .. } =
        &machine.config.agent;
    for path in prolog.iter().chain(epilog) {
        anthill_plugins::check_program(path)
            .map_err(|why| anyhow!("a prolog or an epilog runs around every job, and {why}"))?;
    }
    let temporary_dir = tmp_dir.clone().unwrap_or("/tmp".into());
    ensure!(
        temporary_dir.is_absolute() && temporary_dir.is_dir(),
        "tmp_dir {} is not a folder",
        temporary_dir.display()
    );
    let root_cgroup = machine.config.agent.root_cgroup.clone();
    if let Some(dir) = &root_cgroup {
        let is_cgroup = dir.is_absolute() && dir.join("cgroup.procs").exists();
        ensure!(is_cgroup, "root_cgroup {} is not a cgroup's folder", dir.display());
    }
    let config = Config {
        dir: machine.prepare(Daemon::Agent)?,
        bind: (Ipv6Addr::UNSPECIFIED, 0).into(),
        seeds: collectors.clone(),
        host: address.as_ref().map(|address| address.host.clone()),
        offer: Offer {
            gpus: gpus.clone().unwrap_or_else(anthill_agent::find_gpus),
            features: features.clone(),
            max_job_processes: machine.config.agent.max_job_processes,
            ..offer(cpus.map(Into::into), *memory)?
        },
        hooks: Hooks { prolog: prolog.clone(), epilog: epilog.clone() },
        temporary_dir,
        plugins: vec![machine.plugins_dir()],
        spool_bytes: spool_size.unwrap_or(DEFAULT_SPOOL_BYTES),
        allows_root_jobs: *allow_root_jobs,
        shelter,
        root_cgroup,
        may_enforce: true,
        owner: None,
    };
    let lock = take_over(&config.dir)?;
    crate::single_threaded(async {
        let credentials = match (credentials, credential) {
            (None, Some(file)) => rejoin(&machine, file).await?,
            (credentials, _) => credentials.context("its credentials are missing")?,
        };
        let users = machine.config.agent.owners.clone();
        let owner = Owner { users, siblings: Vec::new() };
        let owner = (credentials.identity.role == Role::Workstation).then_some(owner);
        Ok(anthill_agent::run(Config { owner, ..config }, credentials, dismissal(&lock)?).await?)
    })
}

/// Keeps trying while the collectors are away, since after a power cut they may boot last.
async fn rejoin(machine: &Machine, file: &Path) -> Result<Credentials> {
    let is_private = file.metadata().at(file)?.mode() & 0o077 == 0;
    ensure!(
        is_private,
        "others can read {}, and could join with it; run `chmod 600` on it",
        file.display()
    );
    let ticket = std::fs::read_to_string(file).at(file)?.parse::<Ticket>();
    let mut ticket = ticket.with_context(|| file.display().to_string())?;
    ticket.collectors.extend(machine.config.agent.collectors.iter().cloned());
    ensure!(
        ticket.is_diskless,
        "{} is good for one use; make one with `anthill invite --hosts`",
        file.display()
    );
    let name = machine.config.agent.name.clone().map_or_else(machine::host_name, Ok)?;
    loop {
        match ticket.redeem(name.clone(), None).await {
            Err(Refusal::Unavailable(why)) => tracing::warn!(why, "cannot join yet"),
            joined => {
                let (credentials, welcome) = joined?;
                machine.enrol_agent(&credentials, &welcome.roster)?;
                return Ok(credentials);
            }
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..5000))).await;
    }
}

pub(crate) fn local(dir: &Path) -> Result<()> {
    let lock = take_over(dir)?;
    let credentials = Credentials::load(dir)?.context("its credentials are missing")?;
    let cluster = LocalCluster::around(dir);
    let settings = cluster.settings()?;
    let offer = settings.offer(&credentials.identity.machine)?;
    let siblings = cluster.node_dirs().filter(|other| other != dir).collect();
    let config = Config {
        dir: dir.into(),
        bind: (Ipv4Addr::LOCALHOST, 0).into(),
        seeds: Vec::new(),
        host: None,
        offer,
        hooks: Hooks::default(),
        // Root's own may be out of other users' reach.
        temporary_dir: Some(std::env::temp_dir())
            .filter(|dir| dir.is_absolute() && dir.is_dir() && !geteuid().is_root())
            .unwrap_or("/tmp".into()),
        plugins: local_plugins(dir),
        spool_bytes: DEFAULT_SPOOL_BYTES,
        allows_root_jobs: true,
        shelter: None,
        root_cgroup: None,
        // Whoever tries Anthill on a machine has not been put in charge of its other users.
        may_enforce: false,
        owner: settings.workstation.then_some(Owner { siblings, ..Owner::default() }),
    };
    crate::single_threaded(async {
        Ok(anthill_agent::run(config, credentials, dismissal(&lock)?).await?)
    })
}
