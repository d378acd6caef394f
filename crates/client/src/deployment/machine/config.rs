//! Parses a machine's `anthill.toml`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_executor::containment::allocatable::{Allocatable, GpuDevice};
use anthill_plugins::deserialize_as_text;
use anthill_protocol::{Address, Name, units};
use anyhow::{Result, anyhow};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};

pub(crate) const TEMPLATE: &str = include_str!("../../../../../packaging/anthill.toml");
const MAX_GPUS: u32 = 256;
const MAX_FEATURE_BYTES: usize = 2000;
const MIN_SIZE_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MachineConfig {
    pub(crate) data_dir: Option<PathBuf>,
    /// The log filter, which a daemon parses when it starts.
    pub log: Option<String>,
    pub collector: CollectorConfig,
    pub agent: AgentConfig,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CollectorConfig {
    #[serde(deserialize_with = "interface")]
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "interface")]
    pub pages: Option<SocketAddr>,
    #[serde(deserialize_with = "size")]
    pub disk_budget: Option<u64>,
    #[serde(deserialize_with = "url")]
    pub url: Option<String>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    #[serde(deserialize_with = "ip_addresses")]
    pub proxy_addresses: Vec<IpAddr>,
    pub proxy_secret_file: Option<PathBuf>,
    pub proxy_user_header: Option<String>,
    pub openid: Option<OpenIdSettings>,
    pub slurm_commands: Option<PathBuf>,
    #[serde(deserialize_with = "duration")]
    pub slurm_interval: Option<Duration>,
}

/// How to sign users in through the site's OpenID provider.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OpenIdSettings {
    pub issuer: String,
    #[serde(deserialize_with = "deserialize_as_text")]
    pub client_id: String,
    pub client_secret_file: Option<PathBuf>,
    /// The claim that holds the Unix user name. It has no default, because only the site knows
    /// which claim its users cannot edit.
    pub user_claim: String,
    pub user_domain: Option<String>,
    #[serde(default, deserialize_with = "count")]
    pub min_uid: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "words")]
    pub scopes: BTreeSet<String>,
    #[serde(default, deserialize_with = "duration")]
    pub session_lifetime: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    #[serde(deserialize_with = "count")]
    pub cpus: Option<NonZeroU32>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub spool_size: Option<u64>,
    #[serde(deserialize_with = "process_limit")]
    pub max_job_processes: Option<u32>,
    #[serde(deserialize_with = "gpus")]
    pub gpus: Option<Vec<GpuDevice>>,
    #[serde(deserialize_with = "features")]
    pub features: BTreeSet<String>,
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
    pub tmp_dir: Option<PathBuf>,
    pub root_cgroup: Option<PathBuf>,
    #[serde(deserialize_with = "words")]
    pub owners: BTreeSet<String>,
    pub address: Option<Address>,
    pub allow_root_jobs: bool,
    pub node_exporter_series: Option<bool>,
    pub collectors: Vec<Address>,
    pub credential: Option<PathBuf>,
    pub name: Option<Name>,
}

fn count<'de, D: Deserializer<'de>>(value: D) -> Result<Option<NonZeroU32>, D::Error> {
    let count = deserialize_as_text(value)?.trim().parse();
    count.map(Some).map_err(|_| D::Error::custom("write a whole number above zero"))
}

pub(crate) fn parse_process_limit(text: &str) -> Result<u32> {
    let most = Allocatable::MAX_PROCESS_LIMIT;
    let limit = text.trim().parse().ok().filter(|limit| (1..=most).contains(limit));
    limit.ok_or_else(|| anyhow!("write a whole number from 1 to {most}"))
}

fn process_limit<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u32>, D::Error> {
    parse_process_limit(&deserialize_as_text(value)?).map(Some).map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    match units::parse_size(&deserialize_as_text(value)?).map_err(D::Error::custom)? {
        ..MIN_SIZE_BYTES => Err(D::Error::custom("the size must be at least 1M")),
        bytes => Ok(Some(bytes)),
    }
}

fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = deserialize_as_text(value)?;
    let seconds =
        units::parse_duration(&text).or_else(|_| units::parse_duration(&format!("{text}s")));
    seconds.map(|seconds| Some(Duration::from_secs(seconds))).map_err(D::Error::custom)
}

pub(crate) fn numbered_gpu(number: u32) -> GpuDevice {
    GpuDevice::new(format!("/dev/nvidia{number}").into(), number.to_string())
}

fn gpus<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Vec<GpuDevice>>, D::Error> {
    let listed = |(index, item): (usize, &toml::Value)| {
        let device = PathBuf::from(item.as_str().or_else(|| item.get("device")?.as_str())?);
        let number = device.to_str()?.strip_prefix("/dev/nvidia").and_then(|n| n.parse().ok());
        let id = item.get("id").map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned));
        let mut keys = item.as_table().into_iter().flat_map(|table| table.keys());
        (device.is_absolute() && keys.all(|key| key == "device" || key == "id"))
            .then(|| GpuDevice::new(device, id.unwrap_or(number.unwrap_or(index).to_string())))
    };
    let gpus = match toml::Value::deserialize(value)? {
        toml::Value::Array(items) => items.iter().enumerate().map(listed).collect(),
        count => count
            .to_string()
            .trim_matches('"')
            .parse()
            .ok()
            .map(|count: u32| (0..count.min(MAX_GPUS + 1)).map(numbered_gpu).collect()),
    };
    let is_valid = |gpus: &Vec<GpuDevice>| {
        // The MIG slices of one GPU share its device.
        let names = gpus.iter().map(|gpu| (&gpu.device, gpu.is_mig_slice().then_some(&gpu.id)));
        gpus.len() <= MAX_GPUS as usize && names.collect::<BTreeSet<_>>().len() == gpus.len()
    };
    gpus.filter(is_valid).map(Some).ok_or_else(|| {
        D::Error::custom(
            r#"write how many, up to 256, or their devices once each, such as ["/dev/nvidia0"]"#,
        )
    })
}

/// Reads feature names, from a list or a comma-separated string.
fn features<'de, D: Deserializer<'de>>(value: D) -> Result<BTreeSet<String>, D::Error> {
    let text = deserialize_as_text(value)?.to_ascii_lowercase();
    let names = text.split([',', '[', ']', '"', ' ']).filter(|name| !name.is_empty());
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:+".contains(c);
    match names.clone().all(|name| name.chars().all(is_plain)) && text.len() <= MAX_FEATURE_BYTES {
        true => Ok(names.map(str::to_owned).collect()),
        false => {
            Err(D::Error::custom(r#"write up to 2,000 bytes of names, such as ["avx512", "ib"]"#))
        }
    }
}

/// Reads names, from a list or a comma-separated string.
fn words<'de, D: Deserializer<'de>>(value: D) -> Result<BTreeSet<String>, D::Error> {
    let text = deserialize_as_text(value)?;
    let names = text.split([',', ';', '[', ']', '"', ' ']).filter(|name| !name.is_empty());
    Ok(names.map(str::to_owned).collect())
}

/// Reads IP addresses, from a list or a comma-separated string.
fn ip_addresses<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<IpAddr>, D::Error> {
    let addresses = words(value)?.into_iter().map(|word| word.parse::<IpAddr>());
    let addresses = addresses.map(|parsed| parsed.map(|address| address.to_canonical()));
    let wrong = |_| D::Error::custom(r#"write IP addresses, such as ["10.0.0.5", "fd00::5"]"#);
    addresses.collect::<Result<_, _>>().map_err(wrong)
}

fn url<'de, D: Deserializer<'de>>(value: D) -> Result<Option<String>, D::Error> {
    parse_url(&String::deserialize(value)?).map(Some).map_err(D::Error::custom)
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
    anthill_plugins::from_toml(path).map_err(|why| anyhow!(why))
}

pub fn parse_url(text: &str) -> Result<String, &'static str> {
    let url = text.trim().trim_end_matches('/');
    let host = ["http://", "https://"].iter().find_map(|scheme| url.strip_prefix(scheme));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]/~".contains(c);
    (host
        .filter(|host| host.chars().all(is_plain) && !host.contains("//") && !host.starts_with('/'))
        .map(|_| url.into()))
    .ok_or("write a scheme, a host and any path, such as https://hpc.example.org/anthill")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_no_break_space_is_named_as_the_cause() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "[agent]\ncpus =\u{a0}2\n").unwrap();
        let why = read::<MachineConfig>(file.path()).err().unwrap().to_string();
        assert!(why.contains("line 2") && why.contains("no-break space"), "{why}");
    }

    #[test]
    fn every_example_in_the_template_is_a_setting() {
        let lines = TEMPLATE.lines().map(|line| match line.strip_prefix('#') {
            Some(example) if example.starts_with(char::is_alphabetic) => example,
            _ => line,
        });
        let config: MachineConfig =
            toml::from_str(&lines.collect::<Vec<_>>().join("\r\n")).unwrap();
        assert_eq!(
            (config.collector.disk_budget, config.agent.collectors.len()),
            (Some(500 << 30), 3)
        );
    }

    #[test]
    fn a_setting_is_accepted_at_its_limit_and_refused_past_it() {
        let features = |bytes| format!("'{}'", "x".repeat(bytes));
        for (name, at_limit, past_it) in [
            ("gpus", "256".into(), "257".into()),
            ("memory", "'1024K'".into(), "'1023K'".into()),
            ("features", features(2000), features(2001)),
        ] {
            let parses =
                |value| toml::from_str::<MachineConfig>(&format!("[agent]\n{name} = {value}"));
            assert_eq!(
                [at_limit, past_it].map(|value| parses(value).is_ok()),
                [true, false],
                "{name}"
            );
        }
    }
}
