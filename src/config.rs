//! The `anthill.toml` in a daemon's folder, which `up` writes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;

use anthill_protocol::Name;
use anthill_protocol::disk::{self, At};
use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const FILE: &str = "anthill.toml";
pub(crate) const CREDENTIALS: &str = "tls";
/// Left by `down` in the collector's folder: no job from before it may start.
pub(crate) const CANCEL_MARK: &str = "cancel-all";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CollectorConfig {
    /// For pages over TCP, and agents over UDP.
    pub(crate) listen: SocketAddr,
    pub(crate) admin_uids: Vec<u32>,
    pub(crate) nodes: BTreeSet<Name>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AgentConfig {
    pub(crate) collector: SocketAddr,
    pub(crate) cpus: u32,
    pub(crate) memory_bytes: u64,
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).at(path)?;
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        anyhow!(
            "{}, line {}: {}",
            path.display(),
            before.matches('\n').count() + 1,
            error.message()
        )
    })
}

pub(crate) fn write(path: &Path, config: &impl Serialize) -> Result<()> {
    let text = format!(
        "# Written by `anthill up`; change it with that command's options.\n{}",
        toml::to_string(config)?
    );
    if std::fs::read_to_string(path).is_ok_and(|present| present == text) {
        return Ok(());
    }
    Ok(disk::replace(path, text.as_bytes())?)
}
