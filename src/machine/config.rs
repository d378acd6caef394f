//! A machine's `anthill.toml`.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anthill_protocol::disk::At;
use anthill_protocol::{Address, Name, units};
use anyhow::{Result, anyhow};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};

pub(crate) const TEMPLATE: &str = include_str!("../../packaging/anthill.toml");
const MIN_SIZE_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    pub(crate) data_dir: Option<PathBuf>,
    pub(crate) collector: CollectorConfig,
    pub(crate) agent: AgentConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CollectorConfig {
    #[serde(deserialize_with = "interface")]
    pub(crate) listen: Option<SocketAddr>,
    #[serde(deserialize_with = "interface")]
    pub(crate) pages: Option<SocketAddr>,
    #[serde(deserialize_with = "size")]
    pub(crate) disk_budget: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AgentConfig {
    #[serde(deserialize_with = "count")]
    pub(crate) cpus: Option<NonZeroU32>,
    #[serde(deserialize_with = "size")]
    pub(crate) memory: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub(crate) spool_size: Option<u64>,
    pub(crate) allow_root_jobs: bool,
    pub(crate) collectors: Vec<Address>,
    pub(crate) credential: Option<PathBuf>,
    pub(crate) name: Option<Name>,
}

/// With or without quotes.
fn as_written<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(value)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    })
}

fn count<'de, D: Deserializer<'de>>(value: D) -> Result<Option<NonZeroU32>, D::Error> {
    let count = as_written(value)?.trim().parse();
    count.map(Some).map_err(|_| D::Error::custom("write a whole number above zero"))
}

fn size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    match units::parse_size(&as_written(value)?).map_err(D::Error::custom)? {
        ..MIN_SIZE_BYTES => Err(D::Error::custom("the size must be at least 1M")),
        bytes => Ok(Some(bytes)),
    }
}

fn interface<'de, D: Deserializer<'de>>(value: D) -> Result<Option<SocketAddr>, D::Error> {
    let Address { host, port } = Address::deserialize(value)?;
    let ip = host.parse::<IpAddr>().map_err(|_| {
        D::Error::custom(
            "write an IP address and a port, such as \"10.0.0.1:7070\" or \"[::]:7070\"",
        )
    })?;
    Ok(Some((ip, port).into()))
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).at(path)?;
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        anyhow!("{}, line {line}: {}", path.display(), error.message().trim().replace('\n', "; "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_in_the_template_is_a_setting() {
        let lines = TEMPLATE.lines().map(|line| match line.strip_prefix('#') {
            Some(example) if example.starts_with(char::is_alphabetic) => example,
            _ => line,
        });
        let config: Config = toml::from_str(&lines.collect::<Vec<_>>().join("\r\n")).unwrap();
        assert_eq!(
            (config.collector.disk_budget, config.agent.collectors.len()),
            (Some(500 << 30), 3)
        );
    }
}
