//! The agent, which runs on every node. Internal to Anthill.
//!
//! The [`Tether`] holds a connection to the collector that `choice` finds best. History flows to
//! it from `sensors` through the `sampler`, the `spool` and the `uplink`. Orders arrive on
//! `control`, and `attempts` gives each job a [`keeper`] process, which puts it in its
//! `containment`, with its part of the node's `offer`. A job's processes start
//! each [`step`] through their `job_dir`. Local users reach the cluster through the [`socket`].
//! The `watchdog` ends a job whose keeper does not.
//!
//! `metering` adds each job's series, with its `portion` of the hardware's and those that it has
//! `published`. The `outpost` runs the reactions that are marked for agents. What we did not
//! start is measured by `shadows`: the jobs of `slurm`, and the people of a `tenancy`.
//!
//! On a workstation, jobs give way to its [`owner`]. Those that share CPUs take `turns`.

mod attempt_dir;
mod attempts;
mod choice;
mod containment;
mod control;
mod files;
pub mod foreground;
mod inherit;
mod inventory;
mod job_dir;
pub mod keeper;
mod kept;
mod metering;
#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;
mod offer;
mod outpost;
pub mod owner;
mod portion;
mod published;
mod sampler;
mod sensors;
mod shadows;
mod slurm;
pub mod socket;
mod spool;
mod state_file;
pub mod step;
mod sys;
mod tenancy;
mod tether;
mod turns;
mod uplink;
mod variables;
mod watchdog;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Address;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::disk::{self, FileError};
use anthill_protocol::link::{Credentials, Endpoint, LinkError};

pub use attempt_dir::{running_jobs, stop_jobs};
pub use containment::shelter::offer_shelter;
pub use control::{Held, Jobs};
pub use files::open_log;
pub use inherit::own_limits;
pub use inventory::{Abilities, abilities, hardware, read_once};
pub use job_dir::{JobDir, REMOTE_SHELL};
pub use offer::{Gpu, Offer};
pub use sensors::find_gpus;
pub use slurm::slurm_layout;
pub use spool::Spool;
pub use sys::{detach, seal_descriptors, window_size};
pub use tether::{Tether, enrol, has_roster};
pub use variables::own_environment;

use crate::attempts::Attempts;
use crate::containment::shelter::ShelterSource;
use crate::outpost::Outpost;

/// How long a stopping agent waits for its last samples to be safe. The spool keeps the rest.
const LAST_UPLOAD: Duration = Duration::from_secs(2);
const STARTED_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Config {
    pub dir: PathBuf,
    /// The local end of its connections.
    pub bind: SocketAddr,
    /// Collectors to try besides those that it has learned of.
    pub seeds: Vec<Address>,
    /// Where other nodes reach it, if not where collectors see it.
    pub host: Option<String>,
    pub offer: Offer,
    pub hooks: keeper::Hooks,
    /// Where each job gets a temporary folder.
    pub temporary_dir: PathBuf,
    /// The folders that hold the machine's own sensors and commands.
    pub plugins: Vec<PathBuf>,
    pub spool_bytes: u64,
    pub allows_root_jobs: bool,
    /// The file of [`offer_shelter`], if jobs are not to go beneath the agent.
    pub shelter: Option<PathBuf>,
    /// The cgroup whose processes are the node's. Without it, all are.
    pub root_cgroup: Option<PathBuf>,
    /// Whether it may confine or stop those who intrude on a reservation.
    pub may_enforce: bool,
    /// For a workstation.
    pub owner: Option<owner::Owner>,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Link(#[from] LinkError),
}

/// Runs the agent until `stop` completes. Its jobs go on without it.
pub async fn run(
    config: Config,
    credentials: Credentials,
    stop: impl Future<Output = ()>,
) -> Result<(), AgentError> {
    disk::claim_format(&config.dir)?;
    // A sensor that reads files as another user would keep root's groups. Only root can drop them.
    let _ = nix::unistd::setgroups(&[]);
    let shelter_source = Arc::new(ShelterSource::new(config.shelter.clone()));
    let source = shelter_source.clone();
    let shelter = off_thread(move || source.current()).await?;
    // A pinned job would wait behind the owner while another CPU was idle.
    let pins_after = config.offer.pins_after.filter(|_| config.owner.is_none());
    let slots = offer::Slots::of(&Offer { pins_after, ..config.offer.clone() });
    let inventory = inventory::take(&config, &slots, containment::tier(shelter.cgroup.as_ref()))?;
    tracing::info!(containment = %inventory.containment, "agent starting");

    let endpoint = Endpoint::bind(credentials, config.bind)?;
    let listener = socket::bind(&config.dir)?;
    let steward = owner::Steward::open(&config, &shelter)?;
    let attempts =
        Attempts::adopt(&config, endpoint.identity(), shelter_source.clone(), &shelter, slots)?;
    let node = endpoint.identity().machine.clone();
    let tether = Arc::new(Tether::open(&config, endpoint, inventory, attempts.clone())?);
    let outpost = Outpost::open(&config, node, tether.clone(), attempts.clone());
    let sampling =
        sampler::start(tether.clone(), attempts.clone(), outpost.clone(), steward.clone());

    // Most of the code that starting up has run, the handshake's included, is not needed again.
    tokio::spawn(async {
        tokio::time::sleep(STARTED_AFTER).await;
        sys::release_code();
    });

    let relay = tether.clone();
    let relay = move |relayed| {
        let tether = relay.clone();
        async move { tether.relay(relayed).await }
    };
    let until_stopped = async {
        tokio::select! {
            () = socket::serve(listener, relay) => {}
            () = stop => {}
        }
        drop(sampling);
        let _ = tokio::time::timeout(LAST_UPLOAD, tether.spool().drained()).await;
    };
    tokio::select! {
        never = tether.run() => match never {},
        never = anthill_plugins::reactions::react(outpost.clone()) => match never {},
        never = attempts.tend_shadows(tether.follows_slurm.subscribe()) => match never {},
        never = attempts.watch_keepers() => match never {},
        never = shelter_source.keep_running() => match never {},
        failure = owner::serve(steward, attempts.clone()) => return Err(failure.into()),
        never = attempts.turns.keep_time(&tether) => match never {},
        never = outpost.report() => match never {},
        () = until_stopped => {}
    }
    attempts.turns.let_all_go();
    anthill_plugins::stop_programs();
    tether.close().await;
    Ok(())
}
