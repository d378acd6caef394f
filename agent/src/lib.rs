//! The agent, which runs on every node. This crate is internal to Anthill. Start reading at
//! [`run`].
//!
//! - `sensors` reads the node's counters. The `sampler` does so once a second, and `metering` adds
//!   each job's series. The `sample_writer` passes each sample on to its consumers.
//! - `connection` spools the samples and uploads them to a collector. It also receives the
//!   collector's orders, and relays local users' requests.
//! - `jobs` carries out those orders. It starts a supervisor (see the executor crate) for each
//!   attempt, uploads its stack profile, and ends a job whose supervisor hangs. It also notices when
//!   the node's clock is set during an attempt.
//! - `external_jobs` measures processes that Anthill did not start: Slurm's jobs, and the logins of
//!   a reservation's users.
//! - `reservations`, `coscheduling` and `workstation` are the node's policies. They enforce
//!   reservations, time-share CPUs, and put a workstation's owner first.
//! - `local_reactions` runs the reaction scripts that are marked for agents.
//! - `config`, `inventory` and `state_file` hold the agent's settings, its description of the
//!   machine, and the loading of its small files.

pub mod config;
pub mod connection;
mod coscheduling;
mod external_jobs;
mod inventory;
pub mod jobs;
mod local_reactions;
mod metering;
mod reservations;
mod sample_writer;
mod sampler;
mod sensors;
mod state_file;
pub mod workstation;

use std::sync::Arc;
use std::time::Duration;

use anthill_executor::containment::delegated_cgroup::CgroupSource;
use anthill_executor::containment::{self, allocatable};
use anthill_protocol::encoding::disk::{self, FileError};
use anthill_transport::blocking::run_blocking;
use anthill_transport::error::LinkError;
use anthill_transport::link::Endpoint;
use anthill_transport::tls::credentials::Credentials;

use config::Config;
use connection::local_socket;
use jobs::attempts::Attempts;
use local_reactions::LocalReactions;

pub use connection::collector_client::{CollectorClient, enrol, has_roster};
pub use connection::control::{HeldAttempts, JobRunner};
pub use connection::spool::Spool;
pub use inventory::{Capabilities, capabilities, hardware, read_sensors_once};
pub use jobs::watchdog::{running_jobs, stop_jobs};
pub use sensors::offered_gpus;

/// How long a stopping agent waits for its last samples to be replicated. The rest stay in the
/// spool.
const FINAL_UPLOAD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Link(#[from] LinkError),
}

/// Runs the agent until `stop` completes. Running jobs outlive the agent.
pub async fn run(
    config: Config,
    credentials: Credentials,
    stop: impl Future<Output = ()>,
) -> Result<(), AgentError> {
    disk::ensure_format(&config.dir)?;
    // Drop supplementary groups, or a sensor that reads files as another user would keep root's.
    // The call fails harmlessly if the agent is not root.
    let _ = nix::unistd::setgroups(&[]);
    let cgroup_source = Arc::new(CgroupSource::new(config.delegated_cgroup_file.clone()));
    let source = cgroup_source.clone();
    let delegated = run_blocking(move || source.current()).await?;
    // Jobs are not pinned on a workstation, since a pinned job would wait behind the owner's work
    // while another CPU was idle.
    let pin_offset = config.allocatable.pin_offset.filter(|_| config.workstation.is_none());
    let slots = allocatable::SlotMap::of(&allocatable::Allocatable {
        pin_offset,
        ..config.allocatable.clone()
    });
    let inventory =
        inventory::collect(&config, &slots, containment::tier(delegated.cgroup.as_ref()))?;
    tracing::info!(containment = %inventory.containment, "agent starting");

    let endpoint = Endpoint::bind(credentials, config.bind)?;
    let listener = local_socket::bind(&config.dir)?;
    let owner_policy = workstation::OwnerPolicy::open(&config, &delegated)?;
    let attempts =
        Attempts::adopt(&config, endpoint.identity(), cgroup_source.clone(), &delegated, slots)?;
    let node = endpoint.identity().machine.clone();
    let client = Arc::new(CollectorClient::open(&config, endpoint, inventory, attempts.clone())?);
    let local_reactions = LocalReactions::open(&config, node, client.clone(), attempts.clone());
    let spool = client.spool().clone();
    let (sampling, samples) =
        sampler::start(attempts.clone(), config.has_exporter_series, move || spool.count_lost());
    let writer_ended = sample_writer::start(
        samples,
        client.clone(),
        attempts.clone(),
        local_reactions.clone(),
        owner_policy.clone(),
    );

    let relay = client.clone();
    let relay = move |relayed| {
        let client = relay.clone();
        async move { client.relay(relayed).await }
    };
    let until_stopped = async {
        tokio::select! {
            () = local_socket::serve(listener, relay) => {}
            () = stop => {}
        }
        drop(sampling);
        let all_are_safe = async {
            // A sample that is being taken, or is still queued, has yet to reach the spool.
            let _ = writer_ended.await;
            client.spool().drained().await;
        };
        let _ = tokio::time::timeout(FINAL_UPLOAD_TIMEOUT, all_are_safe).await;
    };
    tokio::select! {
        never = client.run() => match never {},
        never = anthill_plugins::reactions::run_reactions(local_reactions.clone()) => match never {},
        never = attempts.run_external_jobs(client.follows_slurm.subscribe()) => match never {},
        never = attempts.run_watchdog() => match never {},
        never = jobs::stack_checkpoints::run(&attempts, &client) => match never {},
        never = jobs::step_checkpoints::run(&attempts, &client) => match never {},
        never = cgroup_source.keep_running() => match never {},
        failure = workstation::serve(owner_policy, attempts.clone()) => return Err(failure.into()),
        never = attempts.coscheduler.sync_clock(&client) => match never {},
        never = local_reactions.report_alerts() => match never {},
        () = until_stopped => {}
    }
    attempts.coscheduler.resume_all();
    anthill_plugins::stop_programs();
    client.close().await;
    Ok(())
}
