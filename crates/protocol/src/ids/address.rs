//! The network address of a collector.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{ParseIdError, written_as_text};

pub const DEFAULT_PORT: u16 = 7070;

/// A host name or IP address, and a port. A host name is resolved again for each connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Extracts the host and port from an `http://` or `https://` URL. Unlike the `url` crate,
    /// this accepts exactly the hosts that an `Address` does, and does not rewrite them.
    pub fn from_url(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let authority = rest.split('/').next()?;
        let default_port = if scheme == "https" { 443 } else { 80 };
        format!("{authority}:{default_port}").parse().or_else(|_| authority.parse()).ok()
    }

    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

/// Upgrades an `http://` URL to `https://` if it points at a collector's web port on a non-loopback
/// host, because a collector rejects plain HTTP from the network. Any other port belongs to a
/// proxy, so such a URL is left unchanged.
pub fn https_url(url: &str, web_port: u16) -> String {
    let is_direct = |address: &Address| address.port == web_port && !address.is_loopback();
    match (url.strip_prefix("http://"), Address::from_url(url).filter(is_direct)) {
        (Some(rest), Some(address)) => {
            format!("https://{address}{}", rest.find('/').map_or("", |start| &rest[start..]))
        }
        _ => url.into(),
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = ParseIdError;

    fn from_str(written: &str) -> Result<Self, ParseIdError> {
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
            .ok_or_else(|| ParseIdError::Address(written.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

written_as_text!(Address);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_links_that_cross_a_network_to_the_collector_become_https() {
        for (url, port, expected) in [
            ("http://head:7070", 7070, "https://head:7070"),
            ("http://[fd00::1]:7070/anthill", 7070, "https://[fd00::1]:7070/anthill"),
            ("http://10.0.0.1", 80, "https://10.0.0.1:80"),
            ("http://[fd00::1]", 80, "https://[fd00::1]:80"),
            ("http://proxy/anthill", 7070, "http://proxy/anthill"),
            ("http://127.0.0.1:7070", 7070, "http://127.0.0.1:7070"),
            ("http://[::1]:7070", 7070, "http://[::1]:7070"),
            ("https://head", 443, "https://head"),
        ] {
            assert_eq!(https_url(url, port), expected);
        }
    }

    #[test]
    fn host_names_and_ip_addresses_get_the_default_port() {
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
