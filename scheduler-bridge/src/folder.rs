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
use crate::state::{Declared, State};

type Result<T> = std::result::Result<T, BridgeError>;

const SETTINGS: &str = "settings";

pub(crate) fn data(dir: &Path) -> PathBuf {
    dir.join("data")
}

pub(crate) fn settings(dir: &Path) -> disk::Result<Settings> {
    let path = dir.join(SETTINGS);
    disk::load(&path)?.ok_or(ErrorKind::NotFound).at(&path)
}

/// Where others reach the collector.
pub fn address(dir: &Path, name: &Name, declared: Option<&Declared>) -> Result<Address> {
    let mut collectors = match declared {
        Some(declared) => declared.collectors.clone(),
        None => settings(dir).map_err(BridgeError::Settings)?.collectors,
    };
    Ok(collectors.remove(name).ok_or(BridgeError::Removed(name.clone()))?.address)
}

pub(crate) fn keep_settings(dir: &Path, newer: &Settings) -> disk::Result<()> {
    if settings(dir).is_ok_and(|kept| kept == *newer) {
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

fn refound(dir: &Path, name: &Name, mut state: State, store: &Store) -> Result<()> {
    begin_epoch(&mut state, store)?;
    state.settings.collectors.retain(|other, _| other == name);
    state.settings.collectors.values_mut().for_each(|us| us.leaving = None);
    founding::found(&data(dir), &state, name)?;
    Ok(keep_settings(dir, &state.settings)?)
}

/// A collector that has lost its log, and has no peer to learn it from, starts again from its
/// settings and its history.
pub(crate) fn refound_if_alone(
    dir: &Path,
    name: &Name,
    settings: &Settings,
    store: &Store,
) -> Result<()> {
    if founding::exists(&data(dir)) || settings.collectors.keys().any(|other| other != name) {
        return Ok(());
    }
    tracing::error!("the queue's log is gone, so unfinished jobs are forgotten");
    refound(dir, name, State::founded_on(settings.clone()), store)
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
    find_running(&Authority::load(dir)?, &settings(dir)?, Some(name)).await
}

/// Makes this collector the cluster's only one, from all that its log has, committed or not.
/// Returns how many unfinished jobs it has.
pub fn recover(dir: &Path, name: &Name) -> Result<usize> {
    check_format(dir)?;
    let (mut state, kept) = (founding::last_known_state(&data(dir))?, settings(dir)?);
    if kept.revision >= state.settings.revision {
        state.settings = kept;
    }
    if !state.settings.collectors.contains_key(name) {
        return Err(BridgeError::Removed(name.clone()));
    }
    let store = Store::open(&data(dir))?;
    let unfinished = state.scheduler.unfinished_jobs();
    refound(dir, name, state, &store)?;
    store.close()?;
    Ok(unfinished)
}
