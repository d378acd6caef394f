//! Joining a cluster with an invitation.
//!
//! An invitation holds the authority's certificate and a guest's credentials, so even a machine's
//! first link is mutual TLS. Its own key is made here and never leaves it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::credentials::Key;
use super::{Authority, Credentials, Endpoint, LinkError, exchange};
use crate::message::MAX_ANSWER_BYTES;
use crate::request::Refusal;
use crate::settings::{Roster, Settings};
use crate::{Address, Name, RandomId, Role, codec, disk};

const PREFIX: &str = "anthill1-";
/// Long enough for an election.
const PATIENCE: Duration = Duration::from_secs(10);

/// An invitation, as the text that an admin passes on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub guest: Credentials,
    pub role: Role,
    /// Whether the host gives its own name. Otherwise it takes the guest's.
    pub is_diskless: bool,
    pub collectors: Vec<Address>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadTicket {
    #[error("that is not an invitation, which `anthill invite` prints and which begins {PREFIX}")]
    Foreign,
    #[error("the invitation has been cut short or altered; copy all of it")]
    Damaged,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Application {
    /// Unguessable, so that only the applicant can repeat the request and get the same answer.
    pub id: RandomId,
    pub name: Name,
    pub public_key: Bytes,
    /// A collector's address, and its pages'.
    pub reachable_at: Option<(Address, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub certificate: Bytes,
    pub roster: Roster,
    /// For a collector alone.
    pub secrets: Option<(Authority, Settings)>,
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut record = Vec::new();
        disk::put_record(&mut record, &codec::encode_compact(self));
        write!(f, "{PREFIX}{}", BASE64.encode(record))
    }
}

impl FromStr for Ticket {
    type Err = BadTicket;

    /// Mail and terminals wrap long lines, and people paste what is around them too.
    fn from_str(text: &str) -> Result<Self, BadTicket> {
        let (_, text) = text.split_once(PREFIX).ok_or(BadTicket::Foreign)?;
        let is_digit = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
        let digits: String = text.chars().filter(is_digit).collect();
        let read = || {
            // The record's header says where it ends.
            let length = u32::from_le_bytes(*BASE64.decode(digits.get(..8)?).ok()?.first_chunk()?);
            let record = BASE64.decode(digits.get(..(4 * (length as usize + 8)).div_ceil(3))?);
            codec::decode(disk::records(&record.ok()?).next()??).ok()
        };
        read().ok_or(BadTicket::Damaged)
    }
}

impl Ticket {
    /// Applies to each collector in turn.
    pub async fn redeem(
        &self,
        name: Name,
        reachable_at: Option<(Address, String)>,
    ) -> Result<(Credentials, Welcome), Refusal> {
        let failed = |error: LinkError| Refusal::Invalid(error.to_string());
        let endpoint = Endpoint::bind(self.guest.clone(), (Ipv6Addr::UNSPECIFIED, 0).into());
        let (endpoint, key) = (endpoint.map_err(failed)?, Key::generate().map_err(failed)?);
        let public_key = key.public().map_err(failed)?;
        let application = Application { id: RandomId::generate(), name, public_key, reachable_at };
        let deadline = Instant::now() + PATIENCE;
        loop {
            let mut complaints = Vec::new();
            for address in &self.collectors {
                let apply = async {
                    let (connection, _) = endpoint.connect(address).await?;
                    exchange::<Result<Welcome, _>>(&connection, &application, MAX_ANSWER_BYTES)
                        .await
                };
                match apply.await {
                    Ok(Ok(welcome)) => {
                        let authority = self.guest.authority.clone();
                        let own = Credentials::new(authority, welcome.certificate.clone(), key);
                        endpoint.close().await;
                        return Ok((own.map_err(failed)?, welcome));
                    }
                    Ok(Err(Refusal::NotNow(why) | Refusal::Unavailable(why))) => {
                        complaints.push(why);
                    }
                    Ok(Err(refusal)) => return Err(refusal),
                    Err(error @ (LinkError::NoAnswer(_) | LinkError::Lookup { .. })) => {
                        complaints.push(error.to_string());
                    }
                    Err(error) => complaints.push(format!("{address}: {error}")),
                }
            }
            if Instant::now() > deadline {
                complaints.dedup();
                let why = complaints.join("; ");
                return Err(Refusal::Unavailable(format!("no collector could enrol us: {why}")));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Revision;

    #[test]
    fn a_ticket_survives_mail_and_a_fuzzed_one_is_refused_or_the_same() {
        let (authority, name) = (Authority::generate("c".parse().unwrap()), "n1".parse().unwrap());
        let guest =
            authority.unwrap().enrol((Role::Guest, &name, Revision::default()), 60).unwrap();
        let ticket = Ticket { guest, role: Role::Node, is_diskless: false, collectors: Vec::new() };
        let text = ticket.to_string();
        let mailed = format!("\u{feff}Run:\r\n> '{}\r\n> {}'\r\nThanks", &text[..70], &text[70..]);
        assert_eq!(mailed.parse::<Ticket>().unwrap().to_string(), text);
        assert!(matches!(text[..text.len() - 1].parse::<Ticket>(), Err(BadTicket::Damaged)));
        assert!(matches!("n1".parse::<Ticket>(), Err(BadTicket::Foreign)));
        crate::mutation::fuzz_text(&[&mailed], |changed| {
            changed.parse::<Ticket>().map(|read| assert_eq!(read.to_string(), text)).is_ok()
        });
    }

    #[tokio::test(start_paused = true)]
    async fn joining_is_tried_for_10_s() {
        let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let name: Name = "n1".parse().unwrap();
        let authority = Authority::generate("c".parse().unwrap()).unwrap();
        let guest = authority.enrol((Role::Guest, &name, Revision::default()), 60).unwrap();
        let collectors = vec![silent.local_addr().unwrap().into()];
        let ticket = Ticket { guest, role: Role::Node, is_diskless: false, collectors };
        let since = Instant::now();
        assert!(matches!(ticket.redeem(name, None).await, Err(Refusal::Unavailable(_))));
        // The last try takes two seconds more.
        assert!((10..=12).contains(&since.elapsed().as_secs()), "{:?}", since.elapsed());
    }
}
