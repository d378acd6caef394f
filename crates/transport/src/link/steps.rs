//! The connection between a step launcher and its job's step daemons: TLS over TCP, where both
//! sides present a certificate for the same attempt.
//!
//! A certificate that was obtained with a token has a third name,
//! `ID.GENERATION.EPOCH.INDEX.EXPIRES.token.anthill`. The step daemons use it to reject the
//! certificate once that token has expired or been revoked.
//!
//! QUIC is not used because both ends may be suspended for hours. The kernel keeps a frozen
//! process's TCP connection alive, and closes a killed process's at once.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::config::settings::TokenRef;
use anthill_protocol::encoding::codec;
use anthill_protocol::{Address, AttemptId, RandomId, Revision, Role};
use bytes::Bytes;
use rustls::pki_types::{CertificateDer, ServerName};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::endpoint::{tls_client, tls_server};
use crate::error::{LinkError, tls_error};
use crate::tls::authority::Authority;
use crate::tls::credentials::{self, Credentials};

/// Nothing accepts the credential once its attempt has ended, so it does not need to expire.
const LIFETIME_SECONDS: u64 = 100 * 365 * 24 * 3600;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The TCP keepalive interval. With the kernel's nine probes, a dead host is detected after ten
/// minutes.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);

fn token_name(token: &TokenRef) -> String {
    let TokenRef { id: RandomId(id), generation, issued, expires, .. } = token;
    format!("{id}.{generation}.{}.{}.{expires}.token.anthill", issued.epoch, issued.index)
}

/// Parses the certificate name that identifies a token. The name omits the token's user, who is
/// always the job's.
fn parse_token_name(name: &str) -> Option<TokenRef> {
    let labels: Vec<&str> = name.split('.').collect();
    let [id, generation, epoch, index, expires, "token", "anthill"] = labels[..] else {
        return None;
    };
    Some(TokenRef {
        user: String::new(),
        id: RandomId(id.parse().ok()?),
        generation: generation.parse().ok()?,
        issued: Revision { epoch: epoch.parse().ok()?, index: index.parse().ok()? },
        expires: expires.parse().ok()?,
    })
}

fn read_token(certificate: &CertificateDer) -> Result<Option<TokenRef>, LinkError> {
    let certificate = webpki::EndEntityCert::try_from(certificate).map_err(tls_error)?;
    let name = certificate.valid_dns_names().nth(2);
    name.map(|name| parse_token_name(name).ok_or(LinkError::UnknownPeer)).transpose()
}

impl Authority {
    /// Issues a credential for one attempt. `token` is the API token that was presented to obtain
    /// it, if any.
    pub fn attempt_credential(
        &self,
        attempt: AttemptId,
        token: Option<&TokenRef>,
    ) -> Result<Bytes, LinkError> {
        Ok(codec::encode(&self.enrol_attempt(attempt, token)?).into())
    }

    /// Like [`Self::attempt_credential`], for an attempt that began before this authority did, and
    /// whose step daemons may therefore know only a former one.
    pub fn older_attempt_credential(
        &self,
        attempt: AttemptId,
        token: Option<&TokenRef>,
    ) -> Result<Bytes, LinkError> {
        Ok(codec::encode(&self.with_former(self.enrol_attempt(attempt, token)?)).into())
    }

    fn enrol_attempt(
        &self,
        attempt: AttemptId,
        token: Option<&TokenRef>,
    ) -> Result<Credentials, LinkError> {
        let name = attempt.to_string().replace('_', "t").replace('.', "a");
        let holder = (Role::Job, &name.parse().map_err(tls_error)?, Revision::default());
        self.enrol_with_name(holder, token.map(token_name), LIFETIME_SECONDS)
    }
}

/// Makes and accepts TLS connections with one attempt's credential.
#[derive(Clone)]
pub struct StepLink {
    credentials: Arc<Credentials>,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

fn configure_socket(stream: &TcpStream) -> io::Result<()> {
    let probes =
        TcpKeepalive::new().with_time(KEEPALIVE_INTERVAL).with_interval(KEEPALIVE_INTERVAL);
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
        configure_socket(&stream)?;
        let name = credentials::dns_name(&self.credentials.identity);
        let name = ServerName::try_from(name).map_err(tls_error)?;
        Ok(self.connector.connect(name, stream).await?.into())
    }

    /// Accepts a connection only if the peer holds this attempt's credential. If that credential
    /// was obtained with a token, returns the token, which the caller must check.
    pub async fn accept(
        &self,
        stream: TcpStream,
    ) -> Result<(TlsStream<TcpStream>, Option<TokenRef>), LinkError> {
        configure_socket(&stream)?;
        let stream = self.acceptor.accept(stream).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        let certificate = chain.first().ok_or(LinkError::UnknownPeer)?;
        let token = read_token(certificate)?;
        match credentials::read_names(certificate) {
            Some((peer, _)) if peer == self.credentials.identity => Ok((stream.into(), token)),
            _ => Err(LinkError::UnknownPeer),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_step_daemon_accepts_only_its_own_attempts_credential() {
        let authority = Authority::generate("cluster".parse().unwrap()).unwrap();
        let link = |attempt: &str| {
            StepLink::new(&authority.attempt_credential(attempt.parse().unwrap(), None).unwrap())
                .unwrap()
        };
        let step_daemon = link("7_1.1");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().into();
        for (attempt, is_taken) in [("7_1.1", true), ("7_1.2", false), ("71.1", false)] {
            // The client asks for the step daemon's name, so that only the step daemon's own check
            // can reject it.
            let caller = StepLink { credentials: step_daemon.credentials.clone(), ..link(attempt) };
            let accept = async { step_daemon.accept(listener.accept().await.unwrap().0).await };
            let (_called, taken) = tokio::join!(caller.connect(&address), accept);
            assert_eq!(taken.is_ok(), is_taken, "{attempt}");
        }
    }

    #[tokio::test]
    async fn only_an_attempt_from_before_a_rotation_connects_with_the_old_authoritys_credential() {
        let first = Authority::generate("cluster".parse().unwrap()).unwrap();
        let third = first.successor().unwrap().successor().unwrap();
        let attempt = "7.1".parse().unwrap();
        let [old, bridging, new] = [
            first.attempt_credential(attempt, None),
            third.older_attempt_credential(attempt, None),
            third.attempt_credential(attempt, None),
        ]
        .map(|credential| StepLink::new(&credential.unwrap()).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().into();
        let connects = async |caller: &StepLink, daemon: &StepLink| {
            let accept = async { daemon.accept(listener.accept().await.unwrap().0).await };
            let (called, taken) = tokio::join!(caller.connect(&address), accept);
            called.is_ok() && taken.is_ok()
        };
        assert!(connects(&bridging, &old).await && connects(&old, &bridging).await);
        assert!(connects(&bridging, &new).await);
        assert!(!connects(&old, &new).await && !connects(&new, &old).await);
        // This caller trusts the daemon, so only the daemon's own check can reject it.
        let mut forger: Credentials = (*old.credentials).clone();
        forger.authority = third.certificate().clone();
        assert!(!connects(&StepLink::new(&codec::encode(&forger)).unwrap(), &new).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_daemon_that_takes_no_connection_is_given_up_after_60_s() {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let listener = socket.listen(0).unwrap();
        let address = listener.local_addr().unwrap();
        // Once the backlog is full, the kernel leaves further callers waiting.
        let connect =
            || std::net::TcpStream::connect_timeout(&address, Duration::from_millis(500)).ok();
        let _backlog = Vec::from_iter(std::iter::from_fn(connect).take(16));
        let authority = Authority::generate("cluster".parse().unwrap()).unwrap();
        let link =
            StepLink::new(&authority.attempt_credential("7.1".parse().unwrap(), None).unwrap())
                .unwrap();
        let since = tokio::time::Instant::now();
        assert!(link.connect(&address.into()).await.is_err());
        assert_eq!(since.elapsed().as_secs(), 60);
    }
}
