//! Where a collector is reached.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::BadId;

pub const DEFAULT_PORT: u16 = 7070;

/// A host's name or IP address, and a port. A name is looked up afresh for each connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = BadId;

    fn from_str(written: &str) -> Result<Self, BadId> {
        let text = written.trim().to_ascii_lowercase();
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(&text);
        let numeric = bare.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, DEFAULT_PORT));
        let named = || {
            let (host, port) = match text.split_once(':') {
                Some((host, port)) => (host, port.parse().ok()?),
                None => (&*text, DEFAULT_PORT),
            };
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
            ((1..=253).contains(&host.len()) && host.bytes().all(is_plain))
                .then(|| Self { host: host.into(), port })
        };
        (numeric.or(text.parse()).ok().map(Self::from).or_else(named))
            .filter(|address| address.port != 0)
            .ok_or_else(|| BadId::Address(written.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl TryFrom<String> for Address {
    type Error = BadId;

    fn try_from(text: String) -> Result<Self, BadId> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_both_kinds_of_ip_address_take_the_default_port() {
        for (text, shown) in [
            ("Head.Example.org", "head.example.org:7070"),
            (" head:81 ", "head:81"),
            ("10.0.0.1", "10.0.0.1:7070"),
            ("FD00::1", "[fd00::1]:7070"),
            ("[fd00::1]", "[fd00::1]:7070"),
            ("[fd00::1]:81", "[fd00::1]:81"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["", "head:", "head:0", "head:99999", "http://head", "a b", "[head]:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
