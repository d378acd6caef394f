//! The agent, which runs on every node. Internal to Anthill.
//!
//! History flows from `sensors` through the `sampler` and the `spool` to the `uplink`. Orders
//! arrive on `control`, and `attempts` gives each job a [`keeper`] process, which puts it in
//! its `containment`. Local users reach the cluster through the [`socket`].

mod attempt_dir;
mod attempts;
mod containment;
mod control;
pub mod foreground;
mod inherit;
mod inventory;
pub mod keeper;
mod redial;
mod sampler;
mod sensors;
pub mod socket;
mod spool;
mod sys;
mod uplink;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::disk::{self, FileError};
use anthill_protocol::link::{Credentials, Dialer, LinkError};

pub use attempt_dir::{running_jobs, stop_jobs};
pub use inherit::own_limits;
pub use inventory::{Abilities, abilities, hardware};
pub use sys::{detach, seal_descriptors};

use crate::attempts::Attempts;
use crate::control::Control;
use crate::spool::Spool;

const SPOOL_BUDGET_BYTES: u64 = 256 << 20;
/// How long a stopping agent waits for its last samples to be safe. The spool keeps the rest.
const LAST_UPLOAD: Duration = Duration::from_secs(2);

pub struct Config {
    pub dir: PathBuf,
    pub collector: SocketAddr,
    pub offered_cpus: u32,
    pub offered_memory_bytes: u64,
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
    let cgroup = containment::Cgroup::prepare();
    let inventory = inventory::take(&config, containment::tier(cgroup.as_ref()))?;
    tracing::info!(containment = %inventory.containment, "agent starting");

    let dialer = Dialer::new(&credentials, config.collector)?;
    let listener = socket::bind(&config.dir)?;
    let attempts = Attempts::adopt(&config.dir, &credentials.identity, cgroup)?;
    let spool = Arc::new(Spool::open(config.dir.join("spool"), SPOOL_BUDGET_BYTES)?);
    let sampling = sampler::start(spool.clone(), attempts.clone());
    let control = Arc::new(Control::new(inventory, attempts));

    let to_redial = control.clone();
    let uplink =
        tokio::spawn(uplink::run(dialer.clone(), spool.clone(), move || to_redial.hang_up()));
    tokio::select! {
        () = control.run(&dialer) => {}
        () = socket::serve(listener, control.clone()) => {}
        () = stop => {}
    }

    drop(sampling);
    let _ = tokio::time::timeout(LAST_UPLOAD, spool.drained()).await;
    uplink.abort();
    spool.close();
    dialer.close();
    Ok(())
}
