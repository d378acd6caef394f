//! One machine's certificate and key, and the certificate authority that it trusts.
//!
//! A certificate's first DNS name is `MACHINE.ROLE.CLUSTER.anthill`. The second,
//! `EPOCH.INDEX.ISSUED.EXPIRES.anthill`, gives the enrolment revision and the validity in Unix
//! seconds, so that they can be read without an X.509 parser. A collector's certificate has a third
//! name, `collector.CLUSTER.anthill`, which clients use as the server name.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::disk;
use anthill_protocol::{Identity, Name, Revision, Role};
use bytes::Bytes;
use jiff::Timestamp;
use rcgen::KeyPair;
use ring::hmac;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use serde::{Deserialize, Serialize};

use crate::error::{LinkError, tls_error};

const FILE: &str = "credentials";

/// A provider with X25519 as the only key exchange. With P-256 keys, this allows several times as
/// many handshakes as the default curves.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, and we pin X25519 anyway")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    Arc::new(CryptoProvider { kx_groups: vec![kx_group::X25519], ..default_provider() })
}

pub(crate) fn collector_server_name(cluster: &Name) -> String {
    format!("collector.{cluster}.anthill")
}

pub(crate) fn dns_name(Identity { cluster, role, machine, .. }: &Identity) -> String {
    format!("{machine}.{role}.{cluster}.anthill")
}

pub(super) fn names(identity: &Identity, validity: &Range<i64>) -> Vec<String> {
    let Identity { cluster, role, enrolment: Revision { epoch, index }, .. } = identity;
    let mut names = vec![
        dns_name(identity),
        format!("{epoch}.{index}.{}.{}.anthill", validity.start, validity.end),
    ];
    names.extend((*role == Role::Collector).then(|| collector_server_name(cluster)));
    names
}

pub(crate) fn read_names(certificate: &CertificateDer) -> Option<(Identity, Range<i64>)> {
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

/// Whether `authority` issued the first certificate of `chain`, itself or through the others.
/// Expiry is ignored, since a connection may outlive its certificate.
pub(super) fn chains_to(chain: &[CertificateDer], authority: &[u8]) -> bool {
    let verify = || {
        let (leaf, intermediates) = chain.split_first()?;
        let (_, validity) = read_names(leaf)?;
        let at = UnixTime::since_unix_epoch(Duration::from_secs(validity.start.try_into().ok()?));
        let authority = CertificateDer::from(authority);
        let anchors = [webpki::anchor_from_trusted_cert(&authority).ok()?];
        let algorithms = provider().signature_verification_algorithms.all;
        let usage = webpki::KeyUsage::client_auth();
        let leaf = webpki::EndEntityCert::try_from(leaf).ok()?;
        let path =
            leaf.verify_for_usage(algorithms, &anchors, intermediates, at, usage, None, None);
        Some(path.is_ok())
    };
    verify() == Some(true)
}

/// An authority that has been replaced. Its key is not kept.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FormerAuthority {
    pub(super) certificate: Bytes,
    /// A certificate that this authority issued for its successor's key. It lets a peer that
    /// trusts only this authority accept the successor's certificates.
    pub(super) endorsement: Bytes,
}

/// A private P-256 key, as PKCS #8.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Key(Bytes);

impl Key {
    pub(crate) fn generate() -> Result<Self, LinkError> {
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

    pub(crate) fn public(&self) -> Result<Bytes, LinkError> {
        Ok(self.pair()?.public_key_raw().to_vec().into())
    }

    /// Derives 32 secret bytes from the key and `purpose`, deterministically.
    pub(crate) fn derive_secret(&self, purpose: &str) -> Vec<u8> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0);
        hmac::sign(&key, purpose.as_bytes()).as_ref().to_vec()
    }
}

#[derive(Serialize, Deserialize)]
struct StoredCredentials(
    Bytes,
    Bytes,
    Key,
    #[serde(default, skip_serializing_if = "Vec::is_empty")] Vec<FormerAuthority>,
);

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "StoredCredentials", try_from = "StoredCredentials")]
pub struct Credentials {
    pub identity: Identity,
    validity: Range<i64>,
    pub(crate) authority: Bytes,
    certificate: Bytes,
    pub(crate) key: Key,
    /// The earlier authorities whose certificates TLS accepts too, newest first.
    pub(super) former: Vec<FormerAuthority>,
}

impl From<Credentials> for StoredCredentials {
    fn from(Credentials { authority, certificate, key, former, .. }: Credentials) -> Self {
        Self(authority, certificate, key, former)
    }
}

impl TryFrom<StoredCredentials> for Credentials {
    type Error = LinkError;

    fn try_from(
        StoredCredentials(authority, certificate, key, former): StoredCredentials,
    ) -> Result<Self, LinkError> {
        Ok(Self { former, ..Self::new(authority, certificate, key)? })
    }
}

impl Credentials {
    pub(crate) fn new(authority: Bytes, certificate: Bytes, key: Key) -> Result<Self, LinkError> {
        let (identity, validity) =
            read_names(&certificate[..].into()).ok_or(LinkError::UnknownPeer)?;
        Ok(Self { identity, validity, authority, certificate, key, former: Vec::new() })
    }

    /// Returns credentials for the same key that trust only `authority`, which must have issued
    /// `certificate`.
    pub fn with_certificate(
        &self,
        authority: Bytes,
        certificate: Bytes,
    ) -> Result<Self, LinkError> {
        let renewed = Self::new(authority, certificate, self.key.clone())?;
        if !chains_to(&renewed.chain(), &renewed.authority) {
            return Err(tls_error("the new certificate is from another authority"));
        }
        Ok(renewed)
    }

    /// The certificate of the authority that issued these credentials.
    pub fn authority(&self) -> &Bytes {
        &self.authority
    }

    /// Loads a daemon's credentials from its data directory. Returns `None` if it has not been
    /// enrolled.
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

    /// Whether a third of the certificate's lifetime has passed. Renewing that early leaves the
    /// other two thirds for a machine that is switched off. The lifetime is the shorter of the
    /// certificate's own and `lifetime_seconds`, the cluster's current setting.
    pub fn is_due_for_renewal(&self, lifetime_seconds: u64) -> bool {
        let Range { start, end } = self.validity;
        let life = end.abs_diff(start).min(lifetime_seconds);
        Timestamp::now().as_second() >= start.saturating_add_unsigned(life / 3)
    }

    pub(crate) fn roots(&self) -> Result<Arc<RootCertStore>, LinkError> {
        let mut roots = RootCertStore::empty();
        let former = self.former.iter().map(|former| &former.certificate);
        for certificate in former.chain([&self.authority]) {
            roots.add(certificate[..].into()).map_err(tls_error)?;
        }
        Ok(Arc::new(roots))
    }

    pub(crate) fn chain(&self) -> Vec<CertificateDer<'static>> {
        let endorsements = self.former.iter().map(|former| &former.endorsement);
        [&self.certificate].into_iter().chain(endorsements).map(|der| der.to_vec().into()).collect()
    }

    pub(crate) fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.0.to_vec().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::authority::Authority;

    #[test]
    fn a_fuzzed_certificate_is_read_or_refused() {
        let authority = Authority::generate("c".parse().unwrap());
        let node = "n".parse().unwrap();
        let own = authority.unwrap().enrol((Role::Node, &node, Revision::default()), 60).unwrap();
        anthill_fuzz::fuzz(&own.chain()[..1], |bytes| read_names(&bytes.into()).is_some());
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
