//! A collector's directory, and the operations on it while no collector runs there: creation,
//! enrolment and recovery.
//!
//! The keys and settings are stored outside the `data` subdirectory, so a collector that loses only
//! that can find its peers again by itself.

use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_collector::Store;
use anthill_consensus::state::{ReplicatedState, StaticMembership};
use anthill_consensus::storage::bootstrap;
use anthill_protocol::config::settings::{CollectorEntry, Settings};
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::{Address, JobId, Name, Revision, Role};
use anthill_transport::link::Endpoint;
use anthill_transport::tls::authority::Authority;
use anthill_transport::tls::credentials::Credentials;
use jiff::Timestamp;
use tokio::task::JoinSet;

use crate::error::{BridgeError, Remedy};

pub use anthill_consensus::storage::bootstrap::DataLoss;

type Result<T> = std::result::Result<T, BridgeError>;

const SETTINGS_FILE: &str = "settings";
/// Holds a new authority from before this collector proposes it until the collector switches.
const NEXT_AUTHORITY_FILE: &str = "authority.next";

pub(crate) fn data_path(dir: &Path) -> PathBuf {
    dir.join("data")
}

fn load_settings(dir: &Path) -> disk::Result<Settings> {
    let path = dir.join(SETTINGS_FILE);
    disk::load(&path)?.ok_or(ErrorKind::NotFound).at(&path)
}

/// Loads the settings. If the file is damaged or missing, it is rebuilt from the Raft log.
pub(crate) fn settings(dir: &Path) -> Result<Settings> {
    let error = match load_settings(dir) {
        Ok(settings) => return Ok(settings),
        Err(error) if error.is_corruption() => error,
        Err(error) => return Err(error.into()),
    };
    check_format(dir)?;
    let settings = bootstrap::committed_settings(&data_path(dir));
    let settings = settings.map_err(|_| Remedy::Rejoin.into_error(&error))?;
    tracing::warn!(%error, "taking the settings from the queue's log");
    save_settings(dir, &settings)?;
    Ok(settings)
}

pub(crate) fn authority(dir: &Path) -> Result<Authority> {
    Authority::load(dir).map_err(|error| Remedy::Rejoin.into_error(error))
}

pub(super) fn proposed_authority(dir: &Path) -> Option<Authority> {
    disk::load(&dir.join(NEXT_AUTHORITY_FILE)).ok().flatten()
}

/// Returns a saved successor of `held`. An earlier one is used again, because its proposal may
/// still be committed.
pub(super) fn next_authority(dir: &Path, held: &Authority) -> Result<Authority> {
    if let Some(next) = proposed_authority(dir).filter(|next| next.succeeds(held)) {
        return Ok(next);
    }
    let next = held.successor()?;
    disk::save(&dir.join(NEXT_AUTHORITY_FILE), &next)?;
    Ok(next)
}

fn save_authority(dir: &Path, authority: &Authority) -> Result<()> {
    authority.save(dir)?;
    let next = dir.join(NEXT_AUTHORITY_FILE);
    if next.exists() {
        std::fs::remove_file(&next).at(&next)?;
    }
    Ok(())
}

/// Saves a rotation's authority and returns true, but only once the saved settings name it.
/// Otherwise a collector could restart with the new key, and still trust old certificates.
pub(super) fn replace_authority(dir: &Path, authority: &Authority) -> Result<bool> {
    let rotation = load_settings(dir)?.keys.rotation;
    let is_named = rotation.is_some_and(|rotation| rotation.authority == authority.certificate());
    if is_named {
        save_authority(dir, authority)?;
    }
    Ok(is_named)
}

/// Loads the collector's credentials, or returns `None` if the directory is not enrolled. Damaged
/// credentials are reissued with the cluster's key.
pub fn credentials(dir: &Path) -> Result<Option<Credentials>> {
    let error = match Credentials::load(dir) {
        Err(error) if error.is_corruption() => error,
        other => return Ok(other?),
    };
    let settings = settings(dir)?;
    let name = bootstrap::own_name(&data_path(dir)).ok().flatten();
    let own = name.and_then(|name| settings.collectors.get_key_value(&name));
    let (name, own) = own.ok_or_else(|| Remedy::Rejoin.into_error(&error))?;
    let lifetime = settings.policy.certificate_lifetime_seconds;
    let credentials = authority(dir)?.enrol((Role::Collector, name, own.enrolment), lifetime)?;
    tracing::warn!(%error, "issuing this collector new credentials");
    credentials.save(dir)?;
    Ok(Some(credentials))
}

/// Returns the address at which others reach the collector.
pub fn address(
    dir: &Path,
    name: &Name,
    static_membership: Option<&StaticMembership>,
) -> Result<Address> {
    let mut collectors = match static_membership {
        Some(static_membership) => static_membership.collectors.clone(),
        None => settings(dir)?.collectors,
    };
    Ok(collectors.remove(name).ok_or(BridgeError::Removed(name.clone()))?.address)
}

pub(crate) fn save_settings(dir: &Path, newer: &Settings) -> disk::Result<()> {
    if load_settings(dir).is_ok_and(|saved| saved == *newer) {
        return Ok(());
    }
    disk::save(&dir.join(SETTINGS_FILE), newer)
}

/// Sets up `dir` as a collector that will join its peers as a learner. Any history in it is kept.
pub fn enrol(
    dir: &Path,
    credentials: &Credentials,
    authority: &Authority,
    settings: &Settings,
) -> Result<()> {
    discard_raft_state(dir)?;
    save_authority(dir, authority)?;
    save_settings(dir, settings)?;
    // Save the credentials last, since they mark the directory as enrolled.
    Ok(credentials.save(dir)?)
}

/// Rejects data that is in another release's format.
pub fn check_format(dir: &Path) -> Result<()> {
    Ok(disk::check_format(&data_path(dir)).map(drop)?)
}

/// Whether a collector has ever been created or started in `dir`.
pub fn has_run(dir: &Path) -> bool {
    data_path(dir).exists()
}

pub fn has_raft_state(dir: &Path) -> bool {
    bootstrap::exists(&data_path(dir))
}

/// Discards the Raft state, so that the collector rejoins as a new member.
pub fn discard_raft_state(dir: &Path) -> Result<()> {
    check_format(dir)?;
    Ok(bootstrap::discard(&data_path(dir))?)
}

/// Sets up `dir` as the only collector of a cluster that has the given state.
pub(crate) fn bootstrap_with_state(
    dir: &Path,
    authority: &Authority,
    mut state: ReplicatedState,
    name: &Name,
    (address, url): (Address, String),
) -> Result<()> {
    check_format(dir)?;
    let enrolment = if state.static_membership.is_some() {
        Revision::default()
    } else {
        state.settings.revision
    };
    let lifetime = state.settings.policy.certificate_lifetime_seconds;
    let credentials = authority.enrol((Role::Collector, name, enrolment), lifetime)?;
    state.settings.collectors =
        [(name.clone(), CollectorEntry { enrolment, address, url, leaving: None })].into();
    authority.save(dir)?;
    bootstrap::create_group(&data_path(dir), &state, name)?;
    save_settings(dir, &state.settings)?;
    Ok(credentials.save(dir)?)
}

/// Sets up `dir` as the first collector of a new cluster.
pub fn bootstrap(
    dir: &Path,
    authority: &Authority,
    name: &Name,
    reachable_at: (Address, String),
) -> Result<()> {
    bootstrap_with_state(dir, authority, ReplicatedState::default(), name, reachable_at)
}

/// Starts a new epoch in a recovered state, using history's knowledge of jobs and job ends that the
/// state may lack.
pub(crate) fn begin_epoch(state: &mut ReplicatedState, store: &Store) -> Result<()> {
    let mut finished = Vec::new();
    for &id in state.scheduler.jobs().keys() {
        finished.extend(
            store.job(id)?.filter(|job| job.state.is_finished()).map(|job| (job.id, job.state)),
        );
    }
    state.begin_epoch(store.highest_job()?.unwrap_or(JobId::new(0)), finished, Timestamp::now());
    Ok(())
}

/// Restarts the cluster with this collector as its only member. Returns the number of unfinished
/// jobs.
fn rebootstrap(
    dir: &Path,
    name: &Name,
    mut state: ReplicatedState,
    store: &Store,
) -> Result<usize> {
    begin_epoch(&mut state, store)?;
    state.settings.collectors.retain(|other, _| other == name);
    for own in state.settings.collectors.values_mut() {
        own.leaving = None;
    }
    bootstrap::create_group(&data_path(dir), &state, name)?;
    save_settings(dir, &state.settings)?;
    Ok(state.scheduler.unfinished_jobs())
}

/// Checks the Raft state of a collector that has no peer to copy it from. Such a collector must not
/// start with an incomplete state, or it would run jobs without their limits and reservations.
pub(crate) fn prepare_if_alone(
    dir: &Path,
    name: &Name,
    settings: &Settings,
    store: &Store,
) -> Result<()> {
    if settings.collectors.keys().any(|other| other != name) {
        return Ok(());
    }
    // If a local collector's whole directory is gone, `anthill up` enrols it with empty settings.
    if !has_raft_state(dir) && self::settings(dir)?.collectors.is_empty() {
        return rebootstrap(dir, name, ReplicatedState::with_settings(settings.clone()), store)
            .map(drop);
    }
    bootstrap::prepare_sole_member(&data_path(dir), name, settings)
        .map_err(|error| Remedy::SalvageQueue.into_error(error))
}

/// Returns one of the cluster's other collectors that is running, if any can be reached.
pub(crate) async fn find_running(
    authority: &Authority,
    settings: &Settings,
    own: Option<&Name>,
) -> Result<Option<Name>> {
    let guest = authority.enrol((Role::Guest, authority.cluster(), Revision::default()), 3600)?;
    let endpoint = Arc::new(Endpoint::bind(guest, (Ipv6Addr::UNSPECIFIED, 0).into())?);
    let others = settings.collectors.iter().filter(|(name, _)| Some(*name) != own);
    let mut calls = JoinSet::from_iter(others.map(|(_, CollectorEntry { address, .. })| {
        let endpoint = endpoint.clone();
        let address = address.clone();
        async move { endpoint.connect(&address).await.map(|(_, found)| found.machine) }
    }));
    while let Some(call) = calls.join_next().await {
        if let Ok(Ok(name)) = call {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Returns a running peer, if there is one. It would keep committing independently if this
/// collector were recovered.
pub async fn running_peer(dir: &Path, name: &Name) -> Result<Option<Name>> {
    find_running(&authority(dir)?, &settings(dir)?, Some(name)).await
}

pub struct Recovered {
    pub unfinished_jobs: usize,
    pub loss: Option<DataLoss>,
}

/// Makes this collector the cluster's only one, using every entry in its log, committed or not.
///
/// `stop_count` is a local cluster's count of `anthill down` runs. It is recorded so that the `down`
/// that precedes a recovery does not cancel the jobs that the recovery holds.
pub fn recover(
    dir: &Path,
    name: &Name,
    accepts_loss: bool,
    stop_count: Option<u64>,
) -> Result<Recovered> {
    check_format(dir)?;
    let saved = settings(dir)?;
    let (mut state, actions, loss) = bootstrap::last_known_state(&data_path(dir), &saved)?;
    if let Some(loss) = loss.as_ref().filter(|_| !accepts_loss) {
        return Err(Remedy::ChooseSurvivor.into_error(loss));
    }
    if saved.revision >= state.settings.revision {
        state.settings = saved;
    }
    if !state.settings.collectors.contains_key(name) {
        return Err(BridgeError::Removed(name.clone()));
    }
    if let Some((static_membership, stop_count)) = state.static_membership.as_mut().zip(stop_count)
    {
        static_membership.stop_count = stop_count;
    }
    let store = Store::open(&data_path(dir))?;
    store.record_actions(actions)?;
    let unfinished_jobs = rebootstrap(dir, name, state, &store)?;
    store.close()?;
    Ok(Recovered { unfinished_jobs, loss })
}

/// Whether `dir` has enough disk space for a collector to start. sled cannot be opened on a full
/// disk.
pub fn has_disk_space(dir: &Path) -> bool {
    disk::has_free_space(dir, 2 << 20)
}
