//! Joining a cluster with an invitation.
//!
//! A join token holds the authority's certificate and a guest's credentials, so even a machine's
//! first connection uses mutual TLS. The machine's own key is generated locally and never leaves
//! it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::Duration;

use anthill_protocol::config::settings::{Roster, Settings};
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::rpc::message::MAX_ANSWER_BYTES;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Address, Name, RandomId, Role};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use bytes::Bytes;
use quinn::ConnectionError;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::exchange;
use crate::error::{KEYS_REPLACED, LinkError};
use crate::tls::authority::Authority;
use crate::tls::credentials::{Credentials, Key};

const PREFIX: &str = "anthill1-";
/// How long joining is retried. This is long enough for a leader election.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// An invitation, in the text form that an admin passes to the joining machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinToken {
    pub guest: Credentials,
    pub role: Role,
    /// Whether the host supplies its own name. Otherwise it takes the name in `guest`.
    pub is_diskless: bool,
    pub collectors: Vec<Address>,
}

#[derive(Debug, thiserror::Error)]
pub enum JoinTokenError {
    #[error("that is not an invitation; `anthill invite` prints one, and it begins with {PREFIX}")]
    NotAToken,
    #[error("the invitation has been cut short or altered; copy all of it")]
    Damaged,
}

/// A machine's request to be enrolled, sent with a guest's credentials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    /// An unguessable id, so that only the original sender can repeat the request and get the same
    /// response.
    pub id: RandomId,
    pub name: Name,
    pub public_key: Bytes,
    /// For a joining collector: its address, and the URL of its web interface.
    pub reachable_at: Option<(Address, String)>,
}

/// The certificate and the list of collectors that an enrolled machine receives.
#[derive(Serialize, Deserialize)]
pub struct JoinResponse {
    pub certificate: Bytes,
    pub roster: Roster,
    /// Sent only to a joining collector.
    pub secrets: Option<(Authority, Settings)>,
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut record = Vec::new();
        disk::put_record(&mut record, &codec::encode_compact(self));
        write!(f, "{PREFIX}{}", BASE64.encode(record))
    }
}

impl FromStr for JoinToken {
    type Err = JoinTokenError;

    /// Ignores line breaks and surrounding text, because mail and terminals wrap long lines and
    /// users paste more than the token.
    fn from_str(text: &str) -> Result<Self, JoinTokenError> {
        let (_, text) = text.split_once(PREFIX).ok_or(JoinTokenError::NotAToken)?;
        let is_digit = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
        let digits: String = text.chars().filter(is_digit).collect();
        let read = || {
            // The record's header gives its length, and so the end of the token.
            let length = u32::from_le_bytes(*BASE64.decode(digits.get(..8)?).ok()?.first_chunk()?);
            let record = BASE64.decode(digits.get(..(4 * (length as usize + 8)).div_ceil(3))?);
            codec::decode(disk::records(&record.ok()?).next()??).ok()
        };
        read().ok_or(JoinTokenError::Damaged)
    }
}

impl JoinToken {
    /// Enrols this machine, trying each collector in turn until one accepts or rejects it or the
    /// timeout passes.
    pub async fn redeem(
        &self,
        name: Name,
        reachable_at: Option<(Address, String)>,
    ) -> Result<(Credentials, JoinResponse), ApiError> {
        let failed = |error: LinkError| ApiError::Invalid(error.to_string());
        let endpoint = Endpoint::bind(self.guest.clone(), (Ipv6Addr::UNSPECIFIED, 0).into());
        let endpoint = endpoint.map_err(failed)?;
        let key = Key::generate().map_err(failed)?;
        let public_key = key.public().map_err(failed)?;
        let request = JoinRequest { id: RandomId::generate(), name, public_key, reachable_at };
        let deadline = Instant::now() + JOIN_TIMEOUT;
        loop {
            let mut failures = Vec::new();
            for address in &self.collectors {
                let apply = async {
                    let (connection, _) = endpoint.connect(address).await?;
                    exchange::<Result<JoinResponse, _>>(&connection, &request, MAX_ANSWER_BYTES)
                        .await
                };
                match apply.await {
                    Ok(Ok(response)) => {
                        let authority = self.guest.authority.clone();
                        let own = Credentials::new(authority, response.certificate.clone(), key);
                        endpoint.close().await;
                        return Ok((own.map_err(failed)?, response));
                    }
                    Ok(Err(ApiError::NotNow(why) | ApiError::Unavailable(why))) => {
                        failures.push(why);
                    }
                    Ok(Err(refusal)) => return Err(refusal),
                    Err(LinkError::Connection(ConnectionError::ApplicationClosed(close)))
                        if close.error_code == KEYS_REPLACED =>
                    {
                        return forbidden(String::from_utf8_lossy(&close.reason));
                    }
                    Err(error @ (LinkError::NoAnswer(_) | LinkError::Lookup { .. })) => {
                        failures.push(error.to_string());
                    }
                    Err(error) => failures.push(format!("{address}: {error}")),
                }
            }
            if Instant::now() > deadline {
                failures.dedup();
                let why = failures.join("; ");
                return Err(ApiError::Unavailable(format!(
                    "no collector could enrol this machine: {why}"
                )));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anthill_protocol::Revision;

    #[test]
    fn a_token_survives_line_wrapping_and_a_fuzzed_one_is_rejected_or_unchanged() {
        let authority = Authority::generate("c".parse().unwrap());
        let name = "n1".parse().unwrap();
        let guest =
            authority.unwrap().enrol((Role::Guest, &name, Revision::default()), 60).unwrap();
        let token =
            JoinToken { guest, role: Role::Node, is_diskless: false, collectors: Vec::new() };
        let text = token.to_string();
        let mailed = format!("\u{feff}Run:\r\n> '{}\r\n> {}'\r\nThanks", &text[..70], &text[70..]);
        assert_eq!(mailed.parse::<JoinToken>().unwrap().to_string(), text);
        assert!(matches!(
            text[..text.len() - 1].parse::<JoinToken>(),
            Err(JoinTokenError::Damaged)
        ));
        assert!(matches!("n1".parse::<JoinToken>(), Err(JoinTokenError::NotAToken)));
        anthill_fuzz::fuzz_text(&[&mailed], |changed| {
            changed.parse::<JoinToken>().map(|read| assert_eq!(read.to_string(), text)).is_ok()
        });
    }

    #[tokio::test(start_paused = true)]
    async fn joining_is_tried_for_10_s() {
        let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let name: Name = "n1".parse().unwrap();
        let authority = Authority::generate("c".parse().unwrap()).unwrap();
        let guest = authority.enrol((Role::Guest, &name, Revision::default()), 60).unwrap();
        let collectors = vec![silent.local_addr().unwrap().into()];
        let token = JoinToken { guest, role: Role::Node, is_diskless: false, collectors };
        let since = Instant::now();
        assert!(matches!(token.redeem(name, None).await, Err(ApiError::Unavailable(_))));
        // The last try takes two seconds more.
        assert!((10..=12).contains(&since.elapsed().as_secs()), "{:?}", since.elapsed());
    }
}
