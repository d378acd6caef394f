//! The web server's TLS certificate: either the site's own, or one issued by the cluster's
//! authority.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anthill_transport::error::LinkError;
use anthill_transport::tls::authority::Authority;
use jiff::{SignedDuration, Timestamp};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

/// A certificate from the cluster's authority is valid from this long before it is issued, so that
/// a browser whose clock is behind accepts it.
const BACKDATE: SignedDuration = SignedDuration::from_hours(7 * 24);
const RENEW_AFTER: SignedDuration = SignedDuration::from_hours(30 * 24);
const LIFETIME: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Debug, thiserror::Error)]
pub enum HttpsError {
    #[error("{} cannot be used for HTTPS: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot issue a certificate for HTTPS: {0}")]
    Issue(#[from] LinkError),
    #[error("cannot set up HTTPS: {0}")]
    Tls(#[from] rustls::Error),
}

fn unusable<E: ToString>(path: &Path) -> impl Fn(E) -> HttpsError {
    move |cause| HttpsError::File { path: path.into(), cause: cause.to_string() }
}

enum CertificateSource {
    /// The site's certificate chain and key, which are reloaded when either file changes.
    Site {
        files: [PathBuf; 2],
        read_at: [Option<SystemTime>; 2],
    },
    Cluster {
        authority: watch::Receiver<Arc<Authority>>,
        hosts: Vec<String>,
        issued_at: Timestamp,
    },
}

pub struct Https {
    source: CertificateSource,
    acceptor: TlsAcceptor,
}

fn changed_at(files: &[PathBuf; 2]) -> [Option<SystemTime>; 2] {
    files.each_ref().map(|path| path.metadata().and_then(|found| found.modified()).ok())
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, and needs no CMake")]
fn acceptor(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<TlsAcceptor, rustls::Error> {
    let provider = rustls::crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}

impl CertificateSource {
    fn load(&self) -> Result<TlsAcceptor, HttpsError> {
        match self {
            Self::Site { files: [certificate, key], .. } => {
                let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
                let chain = chain.map_err(unusable(certificate))?;
                let secret = PrivateKeyDer::from_pem_file(key).map_err(unusable(key))?;
                acceptor(chain, secret).map_err(unusable(certificate))
            }
            Self::Cluster { authority, hosts, issued_at } => {
                let validity = *issued_at - BACKDATE..*issued_at + LIFETIME;
                let (certificate, key) = authority.borrow().certify_web_server(hosts, validity)?;
                Ok(acceptor(vec![certificate], key)?)
            }
        }
    }

    /// Returns whether the certificate must be loaded again.
    fn refresh(&mut self, now: Timestamp) -> bool {
        match self {
            Self::Site { files, read_at } => {
                let changed = changed_at(files);
                std::mem::replace(read_at, changed) != changed
            }
            Self::Cluster { authority, issued_at, .. } => {
                let is_replaced = authority.borrow_and_update().has_changed();
                // Also renew if the clock has been set back to before the certificate's validity.
                let is_due = is_replaced
                    || !(*issued_at - BACKDATE..*issued_at + RENEW_AFTER).contains(&now);
                if is_due {
                    *issued_at = now;
                }
                is_due
            }
        }
    }
}

impl Https {
    fn new(source: CertificateSource) -> Result<Self, HttpsError> {
        Ok(Self { acceptor: source.load()?, source })
    }

    /// Serves the site's certificate chain and key, from PEM files.
    pub fn from_files(files: [PathBuf; 2]) -> Result<Self, HttpsError> {
        Self::new(CertificateSource::Site { read_at: changed_at(&files), files })
    }

    /// Serves a certificate for these host names and IP addresses, and renews it.
    pub fn from_authority(
        authority: watch::Receiver<Arc<Authority>>,
        hosts: Vec<String>,
    ) -> Result<Self, HttpsError> {
        Self::new(CertificateSource::Cluster { authority, hosts, issued_at: Timestamp::now() })
    }

    pub(crate) fn acceptor(&mut self, now: Timestamp) -> TlsAcceptor {
        if self.source.refresh(now) {
            match self.source.load() {
                Ok(renewed) => self.acceptor = renewed,
                Err(error) => tracing::warn!(%error, "keeping the previous certificate"),
            }
        }
        self.acceptor.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clusters_certificate_is_renewed_after_30_days_a_step_back_or_a_new_authority() {
        let authority = Authority::generate("c".parse().unwrap()).unwrap();
        let (replacements, current) = watch::channel(Arc::new(authority.clone()));
        let mut https = Https::from_authority(current, vec!["head".into()]).unwrap();
        let start = Timestamp::now();
        let mut on_day = |day: i64| {
            https.acceptor(start + SignedDuration::from_hours(24 * day)).config().clone()
        };
        let first = on_day(0);
        assert!(Arc::ptr_eq(&first, &on_day(29)));
        let second = on_day(31);
        assert!(!Arc::ptr_eq(&first, &second));
        assert!(Arc::ptr_eq(&second, &on_day(25)));
        let third = on_day(23);
        assert!(!Arc::ptr_eq(&second, &third));
        replacements.send_replace(authority.successor().unwrap().into());
        assert!(!Arc::ptr_eq(&third, &on_day(23)));
    }
}
