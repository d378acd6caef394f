//! One machine's certificate and key, and the authority that it trusts.
//!
//! A certificate's first name is `MACHINE.ROLE.CLUSTER.anthill`. Its second,
//! `EPOCH.INDEX.ISSUED.EXPIRES.anthill`, gives its enrolment and its Unix times without an X.509
//! parser. A collector's has a third, `collector.CLUSTER.anthill`, which is what clients ask for.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use rcgen::KeyPair;
use ring::hmac;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

use super::{LinkError, tls_error};
use crate::{Identity, Name, Revision, Role, disk};

const FILE: &str = "credentials";

pub(super) fn any_collector(cluster: &Name) -> String {
    format!("collector.{cluster}.anthill")
}

pub(super) fn own_name(Identity { cluster, role, machine, .. }: &Identity) -> String {
    format!("{machine}.{role}.{cluster}.anthill")
}

pub(super) fn names(identity: &Identity, validity: &Range<i64>) -> Vec<String> {
    let Identity { cluster, role, enrolment: Revision { epoch, index }, .. } = identity;
    let mut names = vec![
        own_name(identity),
        format!("{epoch}.{index}.{}.{}.anthill", validity.start, validity.end),
    ];
    names.extend((*role == Role::Collector).then(|| any_collector(cluster)));
    names
}

pub(super) fn read_names(certificate: &CertificateDer) -> Option<(Identity, Range<i64>)> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    let labels: Vec<&str> =
        certificate.valid_dns_names().take(2).flat_map(|name| name.split('.')).collect();
    let [machine, role, cluster, "anthill", epoch, index, issued, expires, "anthill"] = labels[..]
    else {
        return None;
    };
    let identity = Identity {
        cluster: cluster.parse().ok()?,
        role: Role::from_label(role)?,
        machine: machine.parse().ok()?,
        enrolment: Revision { epoch: epoch.parse().ok()?, index: index.parse().ok()? },
    };
    Some((identity, issued.parse().ok()?..expires.parse().ok()?))
}

/// A private P-256 key, as PKCS #8.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Key(Bytes);

impl Key {
    pub(super) fn generate() -> Result<Self, LinkError> {
        Ok(Self(
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
                .map_err(tls_error)?
                .serialize_der()
                .into(),
        ))
    }

    pub(super) fn pair(&self) -> Result<KeyPair, LinkError> {
        KeyPair::try_from(&self.0[..]).map_err(tls_error)
    }

    pub(super) fn public(&self) -> Result<Bytes, LinkError> {
        Ok(self.pair()?.public_key_raw().to_vec().into())
    }

    /// 32 secret bytes that stay the same for as long as the key does.
    pub(super) fn derive_secret(&self, purpose: &str) -> Vec<u8> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0);
        hmac::sign(&key, purpose.as_bytes()).as_ref().to_vec()
    }
}

#[derive(Serialize, Deserialize)]
struct Stored(Bytes, Bytes, Key);

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Stored", try_from = "Stored")]
pub struct Credentials {
    pub identity: Identity,
    validity: Range<i64>,
    pub(super) authority: Bytes,
    certificate: Bytes,
    pub(super) key: Key,
}

impl From<Credentials> for Stored {
    fn from(Credentials { authority, certificate, key, .. }: Credentials) -> Self {
        Self(authority, certificate, key)
    }
}

impl TryFrom<Stored> for Credentials {
    type Error = LinkError;

    fn try_from(Stored(authority, certificate, key): Stored) -> Result<Self, LinkError> {
        Self::new(authority, certificate, key)
    }
}

impl Credentials {
    pub(super) fn new(authority: Bytes, certificate: Bytes, key: Key) -> Result<Self, LinkError> {
        let (identity, validity) =
            read_names(&certificate[..].into()).ok_or(LinkError::Stranger)?;
        Ok(Self { identity, validity, authority, certificate, key })
    }

    /// `None` if the daemon whose folder is `dir` has not been enrolled.
    pub fn load(dir: &Path) -> disk::Result<Option<Self>> {
        disk::load(&dir.join(FILE))
    }

    pub fn save(&self, dir: &Path) -> disk::Result<()> {
        disk::save(&dir.join(FILE), self)
    }

    pub fn public_key(&self) -> Result<Bytes, LinkError> {
        self.key.public()
    }

    pub fn expires_at(&self) -> Timestamp {
        Timestamp::from_second(self.validity.end).unwrap_or(Timestamp::MAX)
    }

    /// After a third of its life, which leaves the rest for a machine that is switched off.
    /// That is its own life, or the one that the cluster gives now, whichever is shorter.
    pub fn is_due_for_renewal(&self, lifetime_seconds: u64) -> bool {
        let Range { start, end } = self.validity;
        let life = end.abs_diff(start).min(lifetime_seconds);
        Timestamp::now().as_second() >= start.saturating_add_unsigned(life / 3)
    }

    pub(super) fn roots(&self) -> Result<Arc<RootCertStore>, LinkError> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority[..].into()).map_err(tls_error)?;
        Ok(Arc::new(roots))
    }

    pub(super) fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.to_vec().into()]
    }

    pub(super) fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.0.to_vec().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::Authority;

    #[test]
    fn a_fuzzed_certificate_is_read_or_refused() {
        let (authority, node) = (Authority::generate("c".parse().unwrap()), "n".parse().unwrap());
        let own = authority.unwrap().enrol((Role::Node, &node, Revision::default()), 60).unwrap();
        crate::mutation::fuzz(&own.chain()[..1], |bytes| read_names(&bytes.into()).is_some());
    }

    #[test]
    fn renewal_is_due_after_a_third_of_the_shorter_lifetime() {
        const HOUR: i64 = 3600;
        let authority = Authority::generate("c".parse().unwrap()).unwrap();
        let node = "n".parse().unwrap();
        let mut own = authority.enrol((Role::Node, &node, Revision::default()), 60).unwrap();
        for (own_hours, clusters_hours) in [(30, 30), (30, 3000), (3000, 30)] {
            let due = [9, 10].map(|age_hours| {
                let start = Timestamp::now().as_second() - age_hours * HOUR;
                own.validity = start..start + own_hours * HOUR;
                own.is_due_for_renewal(clusters_hours * HOUR as u64)
            });
            assert_eq!(due, [false, true], "{own_hours} and {clusters_hours} hours");
        }
    }
}
