//! The cluster's certificate authority. Every collector has a copy of its key.

use std::ops::Range;
use std::path::Path;

use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::{Identity, Name, Revision, Role};
use bytes::Bytes;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

use super::credentials::{self, Credentials, FormerAuthority, Key};
use crate::error::{LinkError, tls_error};

const FILE: &str = "authority";
const P256_POINT_BYTES: usize = 65;
/// Each former authority adds a certificate to a collector's chain, and webpki limits its length.
const MAX_FORMER_AUTHORITIES: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    cluster: Name,
    certificate: Bytes,
    key: Key,
    /// The authorities that this one has replaced, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former: Vec<FormerAuthority>,
}

struct P256<'a>(&'a [u8]);

impl PublicKeyData for P256<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

fn issuer(cluster: &Name, key: &Key) -> Result<(CertificateParams, KeyPair), LinkError> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Anthill {cluster}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok((params, key.pair()?))
}

fn x509_time(unix_seconds: i64) -> Result<time::OffsetDateTime, LinkError> {
    time::OffsetDateTime::from_unix_timestamp(unix_seconds).map_err(tls_error)
}

impl Authority {
    pub fn generate(cluster: Name) -> Result<Self, LinkError> {
        let key = Key::generate()?;
        let (params, pair) = issuer(&cluster, &key)?;
        let certificate = params.self_signed(&pair).map_err(tls_error)?.der().to_vec().into();
        Ok(Self { cluster, certificate, key, former: Vec::new() })
    }

    /// Generates the authority that is to replace this one, and endorses it.
    pub fn successor(&self) -> Result<Self, LinkError> {
        let next = Self::generate(self.cluster.clone())?;
        let (mut params, pair) = issuer(&next.cluster, &next.key)?;
        // The successor will in turn endorse another authority.
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let endorsement = self.sign(&params, pair.public_key_raw())?.to_vec().into();
        let own = FormerAuthority { certificate: self.certificate.clone(), endorsement };
        let former = [own].into_iter().chain(self.former.clone()).take(MAX_FORMER_AUTHORITIES);
        Ok(Self { former: former.collect(), ..next })
    }

    pub fn succeeds(&self, other: &Self) -> bool {
        self.former.first().is_some_and(|former| former.certificate == other.certificate)
    }

    pub fn certificate(&self) -> &Bytes {
        &self.certificate
    }

    /// Whether this is the authority of `certificate`, as a signature with its key proves.
    pub fn has_key_of(&self, certificate: &Bytes) -> bool {
        let sample = self.enrol((Role::Guest, &self.cluster, Revision::default()), 60);
        self.certificate == certificate
            && sample.is_ok_and(|sample| credentials::chains_to(&sample.chain(), certificate))
    }

    pub fn load(dir: &Path) -> disk::Result<Self> {
        let path = dir.join(FILE);
        disk::load(&path)?.ok_or(std::io::ErrorKind::NotFound).at(&path)
    }

    pub fn save(&self, dir: &Path) -> disk::Result<()> {
        disk::save(&dir.join(FILE), self)
    }

    pub fn cluster(&self) -> &Name {
        &self.cluster
    }

    /// Derives a secret for `purpose` from the authority's key, so every collector gets the same
    /// bytes.
    pub fn derive_secret(&self, purpose: &str) -> Vec<u8> {
        self.key.derive_secret(purpose)
    }

    /// Issues a certificate for `public_key`. Its X.509 validity starts far in the past, so that a
    /// peer whose clock is behind still accepts it.
    pub fn certify(
        &self,
        identity: &Identity,
        public_key: &[u8],
        lifetime_seconds: u64,
    ) -> Result<Bytes, LinkError> {
        self.certify_with_name(identity, None, public_key, lifetime_seconds)
    }

    fn certify_with_name(
        &self,
        identity: &Identity,
        extra_name: Option<String>,
        public_key: &[u8],
        lifetime_seconds: u64,
    ) -> Result<Bytes, LinkError> {
        if public_key.len() != P256_POINT_BYTES {
            return Err(tls_error("the key is not a P-256 key"));
        }
        let now = Timestamp::now().as_second();
        let validity = now..now.saturating_add_unsigned(lifetime_seconds);
        let mut names = credentials::names(identity, &validity);
        names.extend(extra_name);
        let mut params = CertificateParams::new(names).map_err(tls_error)?;
        params.not_after = x509_time(validity.end)?;
        params.distinguished_name.push(DnType::CommonName, identity.machine.as_str());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if matches!(identity.role, Role::Collector | Role::Job) {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        Ok(self.sign(&params, public_key)?.to_vec().into())
    }

    /// Issues an HTTPS certificate for these host names and IP addresses, with a new key. The
    /// certificate names no machine or role, so no link between daemons accepts it.
    pub fn certify_web_server(
        &self,
        hosts: &[String],
        validity: Range<Timestamp>,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), LinkError> {
        let mut params = CertificateParams::new(hosts).map_err(tls_error)?;
        params.not_before = x509_time(validity.start.as_second())?;
        params.not_after = x509_time(validity.end.as_second())?;
        params.distinguished_name.push(DnType::CommonName, "Anthill collector");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // OpenSSL's strict mode, which is Python's default from 3.13, requires this extension.
        params.use_authority_key_identifier_extension = true;
        let key = Key::generate()?.pair()?;
        let certificate = self.sign(&params, key.public_key_raw())?;
        Ok((certificate, PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
    }

    /// The authority's own certificate, for browsers and scripts to trust.
    pub fn certificate_pem(&self) -> String {
        let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", self.certificate.to_vec()), unix)
    }

    fn sign(
        &self,
        params: &CertificateParams,
        public_key: &[u8],
    ) -> Result<CertificateDer<'static>, LinkError> {
        let (own, pair) = issuer(&self.cluster, &self.key)?;
        let certificate = params.signed_by(&P256(public_key), &Issuer::new(own, pair));
        Ok(certificate.map_err(tls_error)?.into())
    }

    /// Lets `credentials` also connect with peers that know only a former authority.
    pub(crate) fn with_former(&self, mut credentials: Credentials) -> Credentials {
        credentials.former.clone_from(&self.former);
        credentials
    }

    /// Issues a collector a new certificate for the key that it has.
    pub fn reissue(
        &self,
        old: &Credentials,
        lifetime_seconds: u64,
    ) -> Result<Credentials, LinkError> {
        let certificate = self.certify(&old.identity, &old.public_key()?, lifetime_seconds)?;
        Ok(self.with_former(old.with_certificate(self.certificate.clone(), certificate)?))
    }

    /// Whether a collector's credentials name the same authorities as [`Self::reissue`] would.
    pub fn has_issued(&self, credentials: &Credentials) -> bool {
        credentials.authority == self.certificate && credentials.former == self.former
    }

    /// Generates a new key and issues credentials for it.
    pub fn enrol(
        &self,
        holder: (Role, &Name, Revision),
        lifetime_seconds: u64,
    ) -> Result<Credentials, LinkError> {
        let credentials = self.enrol_with_name(holder, None, lifetime_seconds)?;
        Ok(if holder.0 == Role::Collector { self.with_former(credentials) } else { credentials })
    }

    /// Issues credentials whose certificate has `extra_name` after the names that state its
    /// identity.
    pub(crate) fn enrol_with_name(
        &self,
        (role, machine, enrolment): (Role, &Name, Revision),
        extra_name: Option<String>,
        lifetime_seconds: u64,
    ) -> Result<Credentials, LinkError> {
        let cluster = self.cluster.clone();
        let machine = machine.clone();
        let key = Key::generate()?;
        let identity = Identity { cluster, role, machine, enrolment };
        let certificate =
            self.certify_with_name(&identity, extra_name, &key.public()?, lifetime_seconds)?;
        Credentials::new(self.certificate.clone(), certificate, key)
    }
}
