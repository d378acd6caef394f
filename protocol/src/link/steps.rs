//! The link between a step and its job's porters: TLS over TCP, with a certificate that names one
//! attempt on both sides.
//!
//! It is not QUIC because both ends may be suspended for hours. The kernel keeps a TCP connection
//! alive for a frozen process, and closes it at once for a killed one.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::endpoint::{tls_client, tls_server};
use super::{Authority, Credentials, LinkError, credentials, tls_error};
use crate::{Address, AttemptId, Revision, Role, codec};

/// Nothing takes it once its attempt has ended, so it need not expire before.
const LIFETIME_SECONDS: u64 = 100 * 365 * 24 * 3600;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// With the kernel's nine probes, a host that has gone is given up after ten minutes.
const PROBE_EVERY: Duration = Duration::from_secs(60);

impl Authority {
    pub fn attempt_credential(&self, attempt: AttemptId) -> Result<Bytes, LinkError> {
        let name = attempt.to_string().replace('_', "t").replace('.', "a");
        let holder = (Role::Job, &name.parse().map_err(tls_error)?, Revision::default());
        Ok(codec::encode(&self.enrol(holder, LIFETIME_SECONDS)?).into())
    }
}

#[derive(Clone)]
pub struct StepLink {
    credentials: Arc<Credentials>,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(PROBE_EVERY).with_interval(PROBE_EVERY);
    stream.set_nodelay(true).and(SockRef::from(stream).set_tcp_keepalive(&probes))
}

impl StepLink {
    pub fn new(credential: &[u8]) -> Result<Self, LinkError> {
        let credentials: Credentials = codec::decode(credential)?;
        Ok(Self {
            connector: Arc::new(tls_client(&credentials)?).into(),
            acceptor: Arc::new(tls_server(&credentials)?).into(),
            credentials: credentials.into(),
        })
    }

    pub async fn connect(&self, address: &Address) -> Result<TlsStream<TcpStream>, LinkError> {
        let connecting = TcpStream::connect((address.host.as_str(), address.port));
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
        let stream = stream.map_err(io::Error::from)??;
        tune(&stream)?;
        let name = credentials::own_name(&self.credentials.identity);
        let name = ServerName::try_from(name).map_err(tls_error)?;
        Ok(self.connector.connect(name, stream).await?.into())
    }

    /// Refuses all but the holders of this attempt's own credential.
    pub async fn accept(&self, stream: TcpStream) -> Result<TlsStream<TcpStream>, LinkError> {
        tune(&stream)?;
        let stream = self.acceptor.accept(stream).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        match chain.first().and_then(credentials::read_names) {
            Some((peer, _)) if peer == self.credentials.identity => Ok(stream.into()),
            _ => Err(LinkError::Stranger),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_porter_takes_only_its_own_attempts_credential() {
        let authority = Authority::generate("cluster".parse().unwrap()).unwrap();
        let link = |attempt: &str| {
            StepLink::new(&authority.attempt_credential(attempt.parse().unwrap()).unwrap()).unwrap()
        };
        let (porter, listener) = (link("7_1.1"), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = listener.local_addr().unwrap().into();
        for (attempt, is_taken) in [("7_1.1", true), ("7_1.2", false), ("71.1", false)] {
            // It asks for the porter's name, so that only the porter's own check can refuse it.
            let caller = StepLink { credentials: porter.credentials.clone(), ..link(attempt) };
            let accept = async { porter.accept(listener.accept().await.unwrap().0).await };
            let (_called, taken) = tokio::join!(caller.connect(&address), accept);
            assert_eq!(taken.is_ok(), is_taken, "{attempt}");
        }
    }
}
