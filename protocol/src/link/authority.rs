//! The cluster's certificate authority, and the credentials that it issues.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::hmac;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{LinkError, tls_error};
use crate::Name;
use crate::disk::{self, At, FileError};

const CA_CERTIFICATE: &str = "ca.crt";
const CA_KEY: &str = "ca.key";
const CERTIFICATE: &str = "machine.crt";
const KEY: &str = "machine.key";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Collector,
    /// A managed node, which may vouch for its users.
    Node,
}

impl Role {
    fn label(self) -> &'static str {
        match self {
            Self::Collector => "collector",
            Self::Node => "node",
        }
    }
}

/// What a certificate says, as the DNS name `MACHINE.ROLE.CLUSTER.anthill`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub cluster: Name,
    pub role: Role,
    pub machine: Name,
}

impl Identity {
    fn dns_name(&self) -> String {
        format!("{}.{}.{}.anthill", self.machine, self.role.label(), self.cluster)
    }

    /// The second name on every collector's certificate, which is the one that clients ask for.
    pub(super) fn any_collector(&self) -> String {
        format!("collector.{}.anthill", self.cluster)
    }

    pub(super) fn named_by(certificate: &CertificateDer) -> Option<Self> {
        let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
        let labels: Vec<&str> = certificate.valid_dns_names().next()?.split('.').collect();
        let [machine, role, cluster, "anthill"] = labels[..] else { return None };
        let role = [Role::Collector, Role::Node].into_iter().find(|known| known.label() == role)?;
        Some(Self { cluster: cluster.parse().ok()?, role, machine: machine.parse().ok()? })
    }
}

pub struct Authority {
    cluster: Name,
    issuer: Issuer<'static, KeyPair>,
    certificate_pem: String,
}

impl Authority {
    /// Opens the authority kept in `dir`, creating it the first time.
    pub fn open(dir: &Path, cluster: &Name) -> Result<Self, LinkError> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("Anthill cluster {cluster}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];

        let (certificate_path, key_path) = (dir.join(CA_CERTIFICATE), dir.join(CA_KEY));
        if !certificate_path.exists() {
            let key = KeyPair::generate().map_err(tls_error)?;
            let certificate = params.self_signed(&key).map_err(tls_error)?;
            disk::create_dir(dir, 0o700)?;
            disk::replace(&key_path, key.serialize_pem().as_bytes())?;
            disk::replace(&certificate_path, certificate.pem().as_bytes())?;
        }
        let key = KeyPair::from_pem(&fs::read_to_string(&key_path).at(&key_path)?);
        let key = key.map_err(|error| FileError::damaged(&key_path, error))?;
        let certificate_pem = fs::read_to_string(&certificate_path).at(&certificate_path)?;
        Ok(Self { cluster: cluster.clone(), issuer: Issuer::new(params, key), certificate_pem })
    }

    /// Gives a machine its credentials in `dir`, unless it has them already.
    pub fn enrol(&self, dir: &Path, role: Role, machine: &Name) -> Result<(), LinkError> {
        if dir.join(CERTIFICATE).exists() {
            return Ok(());
        }
        let identity = Identity { cluster: self.cluster.clone(), role, machine: machine.clone() };
        let mut names = vec![identity.dns_name()];
        let mut purposes = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if role == Role::Collector {
            names.push(identity.any_collector());
            purposes.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let mut params = CertificateParams::new(names).map_err(tls_error)?;
        params.distinguished_name.push(DnType::CommonName, machine.as_str());
        params.extended_key_usages = purposes;
        let key = KeyPair::generate().map_err(tls_error)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(tls_error)?;

        disk::create_dir(dir, 0o700)?;
        disk::replace(&dir.join(CA_CERTIFICATE), self.certificate_pem.as_bytes())?;
        disk::replace(&dir.join(KEY), key.serialize_pem().as_bytes())?;
        Ok(disk::replace(&dir.join(CERTIFICATE), certificate.pem().as_bytes())?)
    }
}

/// One machine's certificate and key, and the authority that it trusts.
pub struct Credentials {
    pub identity: Identity,
    authority: CertificateDer<'static>,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

impl Credentials {
    pub fn load(dir: &Path) -> Result<Self, LinkError> {
        fn read<T: PemObject>(path: &Path) -> disk::Result<T> {
            T::from_pem_slice(&fs::read(path).at(path)?).map_err(|e| FileError::damaged(path, e))
        }
        let certificate = read(&dir.join(CERTIFICATE))?;
        let identity = Identity::named_by(&certificate).ok_or_else(|| {
            FileError::damaged(&dir.join(CERTIFICATE), "the certificate names no machine")
        })?;
        let (authority, key) = (read(&dir.join(CA_CERTIFICATE))?, read(&dir.join(KEY))?);
        Ok(Self { identity, authority, certificate, key })
    }

    pub(super) fn roots(&self) -> Result<Arc<RootCertStore>, LinkError> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.clone()).map_err(tls_error)?;
        Ok(Arc::new(roots))
    }

    pub(super) fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.clone()]
    }

    pub(super) fn key(&self) -> PrivateKeyDer<'static> {
        self.key.clone_key()
    }

    /// 32 secret bytes that stay the same for as long as the machine's key does.
    pub(super) fn derive_secret(&self, purpose: &str) -> Vec<u8> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.key.secret_der());
        hmac::sign(&key, purpose.as_bytes()).as_ref().to_vec()
    }
}
