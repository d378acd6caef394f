//! QUIC with mutual TLS under the cluster's own authority. There is no other kind of link.

mod authority;
mod framing;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig};
use quinn::{Connection, Endpoint, EndpointConfig, TransportConfig};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;

pub use authority::{Authority, Credentials, Identity, Role};
pub use framing::{receive, send, send_compact};
pub use quinn::Incoming;

use crate::codec::DecodeError;
use crate::disk::FileError;

/// The two ends agree on the lower of their timeouts, so a collector offers the longest.
const LONGEST_IDLE_MS: u32 = 60_000;
/// A handshake with a collector that is down would otherwise back off past its return.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TLS_1_3: &[&rustls::SupportedProtocolVersion] = &[&rustls::version::TLS13];

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Connection(#[from] quinn::ConnectionError),
    #[error("UDP port {} is not available: {cause}", address.port())]
    Bind { address: SocketAddr, cause: std::io::Error },
    #[error("TLS cannot be set up: {0}")]
    Tls(String),
    #[error("no answer from {0}")]
    NoAnswer(SocketAddr),
    #[error("the peer's certificate names no machine of this cluster")]
    Stranger,
    #[error("the peer closed the stream")]
    Closed,
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a message is unreadable: {0}")]
    Unreadable(#[from] DecodeError),
}

fn tls_error(error: impl ToString) -> LinkError {
    LinkError::Tls(error.to_string())
}

/// What a connection is for. The name on the wire carries the protocol's version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    History,
    Control,
}

impl Protocol {
    const ALL: [Self; 2] = [Self::History, Self::Control];

    /// A history link carries a sample every second, which makes it the agent's test of its
    /// collector. Pinging an idle control link as often would cost the agent as much again.
    fn idle_timeout_ms(self) -> u32 {
        match self {
            Self::History => 6_000,
            Self::Control => LONGEST_IDLE_MS,
        }
    }

    fn alpn(self) -> Vec<u8> {
        match self {
            Self::History => b"anthill-history/1".to_vec(),
            Self::Control => b"anthill-control/1".to_vec(),
        }
    }
}

/// X25519 alone: with P-256 keys it makes several times the handshakes of the default curves.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, and we pin X25519 anyway")]
fn provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    Arc::new(CryptoProvider { kx_groups: vec![kx_group::X25519], ..default_provider() })
}

fn transport(idle_timeout_ms: u32) -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .initial_rtt(Duration::from_millis(50))
        .max_idle_timeout(Some(quinn::VarInt::from_u32(idle_timeout_ms).into()))
        .max_concurrent_bidi_streams(1024_u32.into())
        .max_concurrent_uni_streams(0_u32.into());
    transport
}

/// A collector's endpoint.
pub fn listen(credentials: &Credentials, address: SocketAddr) -> Result<Endpoint, LinkError> {
    let verifier = WebPkiClientVerifier::builder_with_provider(credentials.roots()?, provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(TLS_1_3)
        .map_err(tls_error)?
        .with_client_cert_verifier(verifier.build().map_err(tls_error)?)
        .with_single_cert(credentials.chain(), credentials.key())
        .map_err(tls_error)?;
    tls.alpn_protocols = Protocol::ALL.map(Protocol::alpn).into();
    let tls = QuicServerConfig::try_from(tls).map_err(tls_error)?;
    let mut server = quinn::ServerConfig::with_crypto(Arc::new(tls));
    // An agent that acknowledges at once need not wake again to do it, and waking is most of its cost.
    let mut at_once = quinn::AckFrequencyConfig::default();
    at_once.ack_eliciting_threshold(0_u32.into());
    let mut transport = transport(LONGEST_IDLE_MS);
    transport.ack_frequency_config(Some(at_once));
    server.transport_config(transport.into());

    // With both keys the same after a restart, the first packet of an old connection draws a
    // reset, and its agent reconnects at once instead of waiting out the idle timeout.
    let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &credentials.derive_secret("reset"));
    let id_key = credentials.derive_secret("connection id");
    let id_key = u64::from_le_bytes(std::array::from_fn(|n| id_key[n]));
    let mut config = EndpointConfig::new(Arc::new(reset_key));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
    config.min_reset_interval(Duration::ZERO);

    let socket = UdpSocket::bind(address).map_err(|cause| LinkError::Bind { address, cause })?;
    Ok(Endpoint::new(config, Some(server), socket, Arc::new(quinn::TokioRuntime))?)
}

/// Finishes a handshake, and tells who the peer is and what it came for.
pub async fn accept(
    incoming: Incoming,
    ours: &Identity,
) -> Result<(Connection, Identity, Protocol), LinkError> {
    let connection = incoming.await?;
    let introduction = || {
        let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
        let peer = Identity::named_by(chain.first()?)?;
        let alpn = connection.handshake_data()?.downcast::<HandshakeData>().ok()?.protocol?;
        let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.alpn() == alpn)?;
        (peer.cluster == ours.cluster).then_some((peer, protocol))
    };
    let (peer, protocol) = introduction().ok_or(LinkError::Stranger)?;
    Ok((connection, peer, protocol))
}

/// Makes connections to one collector.
#[derive(Clone)]
pub struct Dialer {
    endpoint: Endpoint,
    tls: rustls::ClientConfig,
    address: SocketAddr,
    server_name: String,
}

impl Dialer {
    pub fn new(credentials: &Credentials, address: SocketAddr) -> Result<Self, LinkError> {
        let tls = rustls::ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(TLS_1_3)
            .map_err(tls_error)?
            .with_root_certificates(credentials.roots()?)
            .with_client_auth_cert(credentials.chain(), credentials.key())
            .map_err(tls_error)?;
        let local = match address.ip() {
            ip if ip.is_loopback() => ip,
            ip if ip.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        let endpoint = Endpoint::client(SocketAddr::new(local, 0))?;
        Ok(Self { endpoint, tls, address, server_name: credentials.identity.any_collector() })
    }

    pub async fn connect(&self, protocol: Protocol) -> Result<Connection, LinkError> {
        let mut tls = self.tls.clone();
        tls.alpn_protocols = vec![protocol.alpn()];
        let tls = QuicClientConfig::try_from(tls).map_err(tls_error)?;
        let mut config = quinn::ClientConfig::new(Arc::new(tls));
        let idle_ms = protocol.idle_timeout_ms();
        let mut transport = transport(idle_ms);
        transport.keep_alive_interval(Some(Duration::from_millis((idle_ms / 3).into())));
        config.transport_config(transport.into());
        let connecting = self.endpoint.connect_with(config, self.address, &self.server_name);
        let handshake = tokio::time::timeout(CONNECT_TIMEOUT, connecting.map_err(tls_error)?);
        Ok(handshake.await.map_err(|_| LinkError::NoAnswer(self.address))??)
    }

    /// Tells the collector that we are leaving.
    pub fn close(&self) {
        self.endpoint.close(0_u32.into(), b"stopping");
    }
}
