//! Configures and runs an agent. On a diskless node, it also enrols the agent at each boot.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_agent::config::{Config, WorkstationConfig};
use anthill_client::deployment::local::LocalCluster;
use anthill_client::deployment::machine::config::AgentConfig;
use anthill_client::deployment::machine::{self, Daemon, Machine};
use anthill_client::lifecycle::settings::node_resources;
use anthill_executor::attempt::attempt_dir::Hooks;
use anthill_executor::containment::allocatable::Allocatable;
use anthill_protocol::Role;
use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::link::JoinToken;
use anthill_transport::tls::credentials::Credentials;
use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use nix::unistd::geteuid;

use super::{init_daemon, local_plugins, logging, shutdown_requested};
use crate::runtime::block_on;

const DEFAULT_SPOOL_BYTES: u64 = 256 << 20;
const DAMAGED_CREDENTIALS_REMEDY: &str =
    "delete the file, and join again with an invitation from `anthill invite NAME --replace`";

/// Runs the agent of an enrolled machine.
pub(crate) fn run_enrolled(delegated_cgroup_file: Option<PathBuf>) -> Result<()> {
    let machine = Machine::find_privileged()?;
    logging::init(machine.config.log.as_deref())?;
    #[allow(unsafe_code)]
    // SAFETY: `main` calls this function directly, and nothing has started a thread yet.
    unsafe {
        logging::export_to_supervisors(machine.config.log.as_deref())
    };
    let AgentConfig { cpus, memory, spool_size, allow_root_jobs, collectors, credential, .. } =
        &machine.config.agent;
    let credentials = match Credentials::load(&machine.dir(Daemon::Agent)) {
        // A diskless node treats damaged credentials as missing, because it can join again
        // automatically.
        Err(error) if error.is_corruption() && credential.is_some() => None,
        Err(error) if error.is_corruption() => bail!("{error}; {DAMAGED_CREDENTIALS_REMEDY}"),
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
            .map_err(|why| anyhow!("cannot use the prolog or epilog: {why}"))?;
    }
    let temporary_dir = tmp_dir.clone().unwrap_or("/tmp".into());
    ensure!(
        temporary_dir.is_absolute() && temporary_dir.is_dir(),
        "tmp_dir {} is not a directory",
        temporary_dir.display()
    );
    let root_cgroup = machine.config.agent.root_cgroup.clone();
    if let Some(dir) = &root_cgroup {
        let is_cgroup = dir.is_absolute() && dir.join("cgroup.procs").exists();
        ensure!(is_cgroup, "root_cgroup {} is not a cgroup's directory", dir.display());
    }
    let config = Config {
        dir: machine.prepare(Daemon::Agent)?,
        bind: (Ipv6Addr::UNSPECIFIED, 0).into(),
        seeds: collectors.clone(),
        host: address.as_ref().map(|address| address.host.clone()),
        allocatable: Allocatable {
            gpus: anthill_agent::offered_gpus(gpus.clone()),
            features: features.clone(),
            max_job_processes: machine.config.agent.max_job_processes,
            ..node_resources(cpus.map(Into::into), *memory)?
        },
        hooks: Hooks { prolog: prolog.clone(), epilog: epilog.clone() },
        temporary_dir,
        plugin_dirs: vec![machine.plugins_dir()],
        spool_bytes: spool_size.unwrap_or(DEFAULT_SPOOL_BYTES),
        has_exporter_series: machine.config.agent.node_exporter_series.unwrap_or(true),
        allows_root_jobs: *allow_root_jobs,
        delegated_cgroup_file,
        root_cgroup,
        may_enforce: true,
        workstation: None,
    };
    let lock = init_daemon(&config.dir)?;
    block_on(async {
        let credentials = match (credentials, credential) {
            (None, Some(file)) => rejoin(&machine, file).await?,
            (credentials, _) => credentials.context("its credentials are missing")?,
        };
        let users = machine.config.agent.owners.clone();
        let owner = WorkstationConfig { users, siblings: Vec::new() };
        let owner = (credentials.identity.role == Role::Workstation).then_some(owner);
        Ok(anthill_agent::run(
            Config { workstation: owner, ..config },
            credentials,
            shutdown_requested(&lock)?,
        )
        .await?)
    })
}

/// Joins the cluster with a diskless credential. The request is retried while the collectors are
/// unreachable, since after a power cut they may boot last.
async fn rejoin(machine: &Machine, file: &Path) -> Result<Credentials> {
    let is_private = file.metadata().at(file)?.mode() & 0o077 == 0;
    ensure!(
        is_private,
        "other users can read {}, and could use it to join the cluster; run `chmod 600` on it",
        file.display()
    );
    let token = std::fs::read_to_string(file).at(file)?.parse::<JoinToken>();
    let mut token = token.with_context(|| file.display().to_string())?;
    token.collectors.extend(machine.config.agent.collectors.iter().cloned());
    ensure!(
        token.is_diskless,
        "{} is a single-use invitation; create a reusable credential with `anthill invite \
         --hosts`",
        file.display()
    );
    let name = machine.config.agent.name.clone().map_or_else(machine::host_name, Ok)?;
    loop {
        match token.redeem(name.clone(), None).await {
            Err(ApiError::Unavailable(why)) => tracing::warn!(why, "cannot join yet"),
            joined => {
                let (credentials, response) = joined?;
                machine.enrol_agent(&credentials, &response.roster)?;
                return Ok(credentials);
            }
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..5000))).await;
    }
}

/// Runs an agent of a local cluster, in `dir`.
pub(crate) fn run_local(dir: &Path) -> Result<()> {
    logging::init(None)?;
    let lock = init_daemon(dir)?;
    let credentials = Credentials::load(dir)?.context("its credentials are missing")?;
    let cluster = LocalCluster::containing(dir);
    let settings = cluster.settings()?;
    let resources = settings.allocatable(&credentials.identity.machine)?;
    let siblings = cluster.node_dirs().filter(|other| other != dir).collect();
    let config = Config {
        dir: dir.into(),
        bind: (Ipv4Addr::LOCALHOST, 0).into(),
        seeds: Vec::new(),
        host: None,
        allocatable: resources,
        hooks: Hooks::default(),
        // Under root, use `/tmp`, because root's own temporary directory may be inaccessible to
        // other users.
        temporary_dir: Some(std::env::temp_dir())
            .filter(|dir| dir.is_absolute() && dir.is_dir() && !geteuid().is_root())
            .unwrap_or("/tmp".into()),
        plugin_dirs: local_plugins(dir),
        spool_bytes: DEFAULT_SPOOL_BYTES,
        has_exporter_series: true,
        allows_root_jobs: true,
        delegated_cgroup_file: None,
        root_cgroup: None,
        // Never enforce reservations here: someone who tries Anthill on a machine has no authority
        // over its other users.
        may_enforce: false,
        workstation: settings
            .workstation
            .then_some(WorkstationConfig { siblings, ..WorkstationConfig::default() }),
    };
    block_on(async {
        Ok(anthill_agent::run(config, credentials, shutdown_requested(&lock)?).await?)
    })
}
