//! TLS with the site's own certificate, which is read again when its file changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

#[derive(Debug, thiserror::Error)]
#[error("{} cannot be used for HTTPS: {cause}", path.display())]
pub struct HttpsError {
    path: PathBuf,
    cause: String,
}

fn unusable<E: ToString>(path: &Path) -> impl Fn(E) -> HttpsError {
    move |cause| HttpsError { path: path.into(), cause: cause.to_string() }
}

pub struct Https {
    /// The certificate's chain, and its key.
    files: [PathBuf; 2],
    read_at: [Option<SystemTime>; 2],
    acceptor: TlsAcceptor,
}

fn changed_at(files: &[PathBuf; 2]) -> [Option<SystemTime>; 2] {
    files.each_ref().map(|path| path.metadata().and_then(|found| found.modified()).ok())
}

impl Https {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, and needs no CMake")]
    pub fn load(files: [PathBuf; 2]) -> Result<Self, HttpsError> {
        let ([certificate, key], read_at) = (&files, changed_at(&files));
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
        let (chain, secret) = (
            chain.map_err(unusable(certificate))?,
            PrivateKeyDer::from_pem_file(key).map_err(unusable(key))?,
        );
        let config =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()
                .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
                .map_err(unusable(certificate))?;
        Ok(Self { files, read_at, acceptor: Arc::new(config).into() })
    }

    pub(crate) fn acceptor(&mut self) -> TlsAcceptor {
        let now = changed_at(&self.files);
        if std::mem::replace(&mut self.read_at, now) != now {
            match Self::load(self.files.clone()) {
                Ok(renewed) => *self = renewed,
                Err(error) => tracing::warn!(%error, "keeping the former certificate"),
            }
        }
        self.acceptor.clone()
    }
}
