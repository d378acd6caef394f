//! A collector's folder, and what can be done to it while no collector runs there.
//!
//! Its keys and the settings lie outside `data`, so a collector that has lost only that finds its
//! peers again by itself.

use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_collector::Store;
use anthill_protocol::disk::{self, At};
use anthill_protocol::link::{Authority, Credentials, Endpoint};
use anthill_protocol::settings::{Collector, Settings};
use anthill_protocol::{Address, JobId, Name, Revision, Role};
use jiff::Timestamp;
use tokio::task::JoinSet;

use crate::BridgeError;
use crate::raft::founding;
pub use crate::raft::founding::Loss;
use crate::state::{Declared, State};

type Result<T> = std::result::Result<T, BridgeError>;

const SETTINGS: &str = "settings";

pub(crate) fn data(dir: &Path) -> PathBuf {
    dir.join("data")
}

/// What an admin can do about a file that the collector cannot replace by itself.
#[derive(Debug, thiserror::Error)]
pub enum Remedy {
    #[error(
        "if it is damaged, move the folder data/raft away, and the queue is copied from the other \
         collectors; if they have no quorum without this one, see `anthill recover`"
    )]
    CopyQueue,
    #[error(
        "no other collector has the queue, with its partitions, accounts, limits and reservations; \
         `anthill recover --yes --without-queue` keeps what can be read and says what is lost, or \
         use `anthill restore`"
    )]
    SalvageQueue,
    #[error("use another survivor, or add --without-queue to go on with what can be read")]
    ChooseSurvivor,
    #[error(
        "if it is damaged, move that file away and join again with `anthill invite --replace`; with \
         no other collector, use `anthill restore`"
    )]
    Rejoin,
}

impl Remedy {
    /// For a Raft folder that does not open.
    pub(crate) fn for_queue(settings: &Settings) -> Self {
        if settings.collectors.len() > 1 { Self::CopyQueue } else { Self::SalvageQueue }
    }

    pub(crate) fn after(self, cause: impl ToString) -> BridgeError {
        BridgeError::Damaged { cause: cause.to_string(), remedy: self }
    }
}

fn load_settings(dir: &Path) -> disk::Result<Settings> {
    let path = dir.join(SETTINGS);
    disk::load(&path)?.ok_or(ErrorKind::NotFound).at(&path)
}

/// A file that is damaged or missing is written again from the queue's log.
pub(crate) fn settings(dir: &Path) -> Result<Settings> {
    let error = match load_settings(dir) {
        Ok(settings) => return Ok(settings),
        Err(error) if error.is_damage() => error,
        Err(error) => return Err(error.into()),
    };
    check_format(dir)?;
    let settings = founding::committed_settings(&data(dir));
    let settings = settings.map_err(|_| Remedy::Rejoin.after(&error))?;
    tracing::warn!(%error, "taking the settings from the queue's log");
    keep_settings(dir, &settings)?;
    Ok(settings)
}

pub(crate) fn authority(dir: &Path) -> Result<Authority> {
    Authority::load(dir).map_err(|error| Remedy::Rejoin.after(error))
}

/// `None` if the folder is not enrolled. Damaged credentials are issued again with the cluster's
/// key.
pub fn credentials(dir: &Path) -> Result<Option<Credentials>> {
    let error = match Credentials::load(dir) {
        Err(error) if error.is_damage() => error,
        other => return Ok(other?),
    };
    let settings = settings(dir)?;
    let name = founding::own_name(&data(dir)).ok().flatten();
    let us = name.and_then(|name| settings.collectors.get_key_value(&name));
    let (name, us) = us.ok_or_else(|| Remedy::Rejoin.after(&error))?;
    let lifetime = settings.policy.certificate_lifetime_seconds;
    let credentials = authority(dir)?.enrol((Role::Collector, name, us.enrolment), lifetime)?;
    tracing::warn!(%error, "issuing this collector new credentials");
    credentials.save(dir)?;
    Ok(Some(credentials))
}

/// Where others reach the collector.
pub fn address(dir: &Path, name: &Name, declared: Option<&Declared>) -> Result<Address> {
    let mut collectors = match declared {
        Some(declared) => declared.collectors.clone(),
        None => settings(dir)?.collectors,
    };
    Ok(collectors.remove(name).ok_or(BridgeError::Removed(name.clone()))?.address)
}

pub(crate) fn keep_settings(dir: &Path, newer: &Settings) -> disk::Result<()> {
    if load_settings(dir).is_ok_and(|kept| kept == *newer) {
        return Ok(());
    }
    disk::save(&dir.join(SETTINGS), newer)
}

/// Makes `dir` a collector that will join its peers as a learner. History that is there stays.
pub fn enrol(
    dir: &Path,
    credentials: &Credentials,
    authority: &Authority,
    settings: &Settings,
) -> Result<()> {
    forget_decisions(dir)?;
    authority.save(dir)?;
    keep_settings(dir, settings)?;
    // Last, since they mark the folder as enrolled.
    Ok(credentials.save(dir)?)
}

/// Refuses data that another release's format has claimed.
pub fn check_format(dir: &Path) -> Result<()> {
    Ok(disk::check_format(&data(dir)).map(drop)?)
}

/// Whether a collector has ever been founded or started in `dir`.
pub fn has_run(dir: &Path) -> bool {
    data(dir).exists()
}

pub fn has_decisions(dir: &Path) -> bool {
    founding::exists(&data(dir))
}

/// Has the collector come back as a new member.
pub fn forget_decisions(dir: &Path) -> Result<()> {
    check_format(dir)?;
    Ok(founding::forget(&data(dir))?)
}

/// Makes `dir` the one collector of the cluster whose `state` this is.
pub(crate) fn found_on(
    dir: &Path,
    authority: &Authority,
    mut state: State,
    name: &Name,
    (address, url): (Address, String),
) -> Result<()> {
    check_format(dir)?;
    let enrolment =
        if state.declared.is_some() { Revision::default() } else { state.settings.revision };
    let lifetime = state.settings.policy.certificate_lifetime_seconds;
    let credentials = authority.enrol((Role::Collector, name, enrolment), lifetime)?;
    state.settings.collectors =
        [(name.clone(), Collector { enrolment, address, url, leaving: None })].into();
    authority.save(dir)?;
    founding::found(&data(dir), &state, name)?;
    keep_settings(dir, &state.settings)?;
    Ok(credentials.save(dir)?)
}

/// Makes `dir` the first collector of a new cluster.
pub fn found(
    dir: &Path,
    authority: &Authority,
    name: &Name,
    reachable_at: (Address, String),
) -> Result<()> {
    found_on(dir, authority, State::default(), name, reachable_at)
}

/// History may know of jobs, and of their ends, that the state does not.
pub(crate) fn begin_epoch(state: &mut State, store: &Store) -> Result<()> {
    let mut finished = Vec::new();
    for &id in state.scheduler.jobs().keys() {
        finished.extend(
            store.job(id)?.filter(|job| job.state.is_finished()).map(|job| (job.id, job.state)),
        );
    }
    state.begin_epoch(store.highest_job()?.unwrap_or(JobId::new(0)), finished, Timestamp::now());
    Ok(())
}

/// Returns how many jobs are unfinished.
fn refound(dir: &Path, name: &Name, mut state: State, store: &Store) -> Result<usize> {
    begin_epoch(&mut state, store)?;
    state.settings.collectors.retain(|other, _| other == name);
    state.settings.collectors.values_mut().for_each(|us| us.leaving = None);
    founding::found(&data(dir), &state, name)?;
    keep_settings(dir, &state.settings)?;
    Ok(state.scheduler.unfinished_jobs())
}

/// A collector with no peer to copy the queue from does not start without all of it, since it would
/// run jobs with no limits and no reservations.
pub(crate) fn prepare_if_alone(
    dir: &Path,
    name: &Name,
    settings: &Settings,
    store: &Store,
) -> Result<()> {
    if settings.collectors.keys().any(|other| other != name) {
        return Ok(());
    }
    // `anthill up` enrols a local collector with empty settings if its whole folder is gone.
    if !has_decisions(dir) && self::settings(dir)?.collectors.is_empty() {
        return refound(dir, name, State::founded_on(settings.clone()), store).map(drop);
    }
    founding::prepare_sole_member(&data(dir), name, settings)
        .map_err(|error| Remedy::SalvageQueue.after(error))
}

/// One of the cluster's other collectors that is running, if any can be reached.
pub(crate) async fn find_running(
    authority: &Authority,
    settings: &Settings,
    us: Option<&Name>,
) -> Result<Option<Name>> {
    let guest = authority.enrol((Role::Guest, authority.cluster(), Revision::default()), 3600)?;
    let endpoint = Arc::new(Endpoint::bind(guest, (Ipv6Addr::UNSPECIFIED, 0).into())?);
    let others = settings.collectors.iter().filter(|(name, _)| Some(*name) != us);
    let mut calls = JoinSet::from_iter(others.map(|(_, Collector { address, .. })| {
        let (endpoint, address) = (endpoint.clone(), address.clone());
        async move { endpoint.connect(&address).await.map(|(_, found)| found.machine) }
    }));
    while let Some(call) = calls.join_next().await {
        if let Ok(Ok(name)) = call {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// A peer that is running, and would go on deciding beside this collector if it were recovered.
pub async fn running_peer(dir: &Path, name: &Name) -> Result<Option<Name>> {
    find_running(&authority(dir)?, &settings(dir)?, Some(name)).await
}

pub struct Recovered {
    pub unfinished_jobs: usize,
    pub loss: Option<Loss>,
}

/// Makes this collector the cluster's only one, from all that its log has, committed or not.
///
/// `downs` is a local cluster's count of `anthill down`. The one that a recovery needs must not
/// cancel the jobs that the recovery holds.
pub fn recover(
    dir: &Path,
    name: &Name,
    accepts_loss: bool,
    downs: Option<u64>,
) -> Result<Recovered> {
    check_format(dir)?;
    let kept = settings(dir)?;
    let (mut state, actions, loss) = founding::last_known_state(&data(dir), &kept)?;
    if let Some(loss) = loss.as_ref().filter(|_| !accepts_loss) {
        return Err(Remedy::ChooseSurvivor.after(loss));
    }
    if kept.revision >= state.settings.revision {
        state.settings = kept;
    }
    if !state.settings.collectors.contains_key(name) {
        return Err(BridgeError::Removed(name.clone()));
    }
    if let Some((declared, downs)) = state.declared.as_mut().zip(downs) {
        declared.downs = downs;
    }
    let store = Store::open(&data(dir))?;
    store.record_actions(actions)?;
    let unfinished_jobs = refound(dir, name, state, &store)?;
    store.close()?;
    Ok(Recovered { unfinished_jobs, loss })
}
