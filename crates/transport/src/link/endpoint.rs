//! The QUIC endpoint: one UDP socket, on which any machine connects to collectors and a collector
//! also accepts connections.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::{Address, Identity, Role};
use futures_util::future::select_ok;
use parking_lot::Mutex;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    AsyncUdpSocket, ClientConfig, Connection, EndpointConfig, Incoming, Runtime, ServerConfig,
    TokioRuntime, TransportConfig,
};
use quinn_proto::{HashedConnectionIdGenerator, RandomConnectionIdGenerator};
use ring::hmac;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use socket2::{Domain, Socket, Type};

use crate::blocking::run_blocking;
use crate::error::{LinkError, tls_error};
use crate::tls::credentials::{self, Credentials, provider};

/// The supported protocol versions (ALPN), newest first. TLS picks the first that both sides
/// support.
const PROTOCOLS: &[&str] = &["anthill/1"];
/// The TLS alert that is sent when the two sides have no protocol version in common.
const NO_APPLICATION_PROTOCOL: u8 = 120;
const IDLE_TIMEOUT_MS: u32 = 6_000;
/// Limits a handshake. Otherwise its retransmissions to a collector that is down would keep backing
/// off after the collector came back.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(12);
/// The buffer is large because all agents send at the start of each second. The kernel may grant
/// less.
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;
/// quinn reserves memory for each stream that a peer may open, so a new client is allowed only a
/// few.
pub const INITIAL_MAX_STREAMS: u32 = 16;
pub const MAX_STREAMS: u32 = 1024;
/// The length of a client's connection ids. Every packet to an agent carries one, and an agent has
/// few connections to distinguish.
const CLIENT_CONNECTION_ID_BYTES: usize = 4;
const TLS_1_3: &[&rustls::SupportedProtocolVersion] = &[&rustls::version::TLS13];

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .initial_rtt(Duration::from_millis(50))
        .max_idle_timeout(Some(quinn::VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
        .max_concurrent_bidi_streams(MAX_STREAMS.into())
        .max_concurrent_uni_streams(0_u32.into());
    transport
}

pub(super) fn tls_server(credentials: &Credentials) -> Result<rustls::ServerConfig, LinkError> {
    let verifier = WebPkiClientVerifier::builder_with_provider(credentials.roots()?, provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(TLS_1_3)
        .map_err(tls_error)?
        .with_client_cert_verifier(verifier.build().map_err(tls_error)?)
        .with_single_cert(credentials.chain(), credentials.private_key())
        .map_err(tls_error)?;
    tls.alpn_protocols = PROTOCOLS.iter().map(|&name| name.into()).collect();
    // Disable resumption, because a resumed session could outlive its certificate.
    tls.send_tls13_tickets = 0;
    Ok(tls)
}

fn server(credentials: &Credentials) -> Result<Option<ServerConfig>, LinkError> {
    if credentials.identity.role != Role::Collector {
        return Ok(None);
    }
    let tls = QuicServerConfig::try_from(tls_server(credentials)?).map_err(tls_error)?;
    let mut server = ServerConfig::with_crypto(Arc::new(tls));
    // Ask for immediate acknowledgements. The agent then need not wake again to send a delayed one,
    // and wake-ups are most of its cost.
    let mut immediate_acks = quinn::AckFrequencyConfig::default();
    immediate_acks.ack_eliciting_threshold(0_u32.into());
    let mut transport = transport();
    transport
        .ack_frequency_config(Some(immediate_acks))
        .max_concurrent_bidi_streams(INITIAL_MAX_STREAMS.into());
    server.transport_config(transport.into());
    Ok(Some(server))
}

pub(super) fn tls_client(credentials: &Credentials) -> Result<rustls::ClientConfig, LinkError> {
    let mut tls = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(TLS_1_3)
        .map_err(tls_error)?
        .with_root_certificates(credentials.roots()?)
        .with_client_auth_cert(credentials.chain(), credentials.private_key())
        .map_err(tls_error)?;
    tls.alpn_protocols = PROTOCOLS.iter().map(|&name| name.into()).collect();
    Ok(tls)
}

fn client(credentials: &Credentials) -> Result<ClientConfig, LinkError> {
    let tls = QuicClientConfig::try_from(tls_client(credentials)?).map_err(tls_error)?;
    let mut client = ClientConfig::new(Arc::new(tls));
    let mut transport = transport();
    transport.keep_alive_interval(Some(Duration::from_millis((IDLE_TIMEOUT_MS / 3).into())));
    client.transport_config(transport.into());
    Ok(client)
}

/// Binds a socket to `address`. `[::]` also accepts IPv4, and falls back to IPv4 alone on a machine
/// without IPv6.
pub fn bound_socket(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bound_socket((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

async fn await_lookup<T>(lookup: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await?
}

/// A QUIC endpoint that authenticates with this machine's credentials.
pub struct Endpoint {
    quic: quinn::Endpoint,
    identity: Identity,
    current: Mutex<(Credentials, ClientConfig)>,
}

impl Endpoint {
    pub fn bind(credentials: Credentials, address: SocketAddr) -> Result<Self, LinkError> {
        let socket = bound_socket(address, Type::DGRAM);
        let socket = socket.map_err(|cause| LinkError::Bind { address, cause })?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
        Self::on_socket(credentials, TokioRuntime.wrap_udp_socket(UdpSocket::from(socket))?)
    }

    /// Creates an endpoint on an existing socket, such as the simulation's.
    pub fn on_socket(
        credentials: Credentials,
        socket: Arc<dyn AsyncUdpSocket>,
    ) -> Result<Self, LinkError> {
        // Both keys are derived from the credentials, so they survive a restart. The first packet
        // of an old connection then triggers a stateless reset, and its agent reconnects at once
        // instead of waiting for the idle timeout.
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &credentials.key.derive_secret("reset"));
        let id_key = credentials.key.derive_secret("connection id");
        let id_key = u64::from_le_bytes(std::array::from_fn(|n| id_key[n]));
        let mut config = EndpointConfig::new(Arc::new(reset_key));
        let is_server = credentials.identity.role == Role::Collector;
        config.cid_generator(move || match is_server {
            true => Box::new(HashedConnectionIdGenerator::from_key(id_key)),
            false => Box::new(RandomConnectionIdGenerator::new(CLIENT_CONNECTION_ID_BYTES)),
        });
        config.min_reset_interval(Duration::ZERO);

        let server = server(&credentials)?;
        let client = client(&credentials)?;
        let runtime = Arc::new(TokioRuntime);
        let quic = quinn::Endpoint::new_with_abstract_socket(config, server, socket, runtime)?;
        let identity = credentials.identity.clone();
        Ok(Self { quic, identity, current: Mutex::new((credentials, client)) })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn credentials(&self) -> Credentials {
        self.current.lock().0.clone()
    }

    /// Uses renewed credentials for new connections, and saves them in `dir`.
    pub async fn renew(&self, renewed: Credentials, dir: &Path) -> Result<(), LinkError> {
        let dir = dir.to_owned();
        if renewed.expires_at() < jiff::Timestamp::now() {
            return Err(tls_error("the new certificate has expired already, so a clock is wrong"));
        }
        let client = client(&renewed)?;
        let to_save = renewed.clone();
        run_blocking(move || to_save.save(&dir)).await?;
        self.quic.set_server_config(server(&renewed)?);
        *self.current.lock() = (renewed, client);
        Ok(())
    }

    /// Connects to whichever collector is at `address`, trying all of its IP addresses
    /// concurrently.
    pub async fn connect(&self, address: &Address) -> Result<(Connection, Identity), LinkError> {
        let unknown = |why: String| LinkError::Lookup { host: address.host.clone(), why };
        let lookup = tokio::net::lookup_host((address.host.as_str(), address.port));
        let found = await_lookup(lookup).await.map_err(|error| unknown(error.to_string()))?;

        let client = self.current.lock().1.clone();
        let name = &self.identity.cluster;
        let name = credentials::collector_server_name(name);
        let handshakes: Vec<_> =
            found.filter_map(|ip| self.quic.connect_with(client.clone(), ip, &name).ok()).collect();
        if handshakes.is_empty() {
            return Err(unknown("it has no address that this machine's socket can reach".into()));
        }
        let first = tokio::time::timeout(CONNECT_TIMEOUT, select_ok(handshakes)).await;
        match first.map_err(|_| LinkError::NoAnswer(address.clone()))? {
            Err(quinn::ConnectionError::ConnectionClosed(close))
                if close.error_code
                    == quinn::TransportErrorCode::crypto(NO_APPLICATION_PROTOCOL) =>
            {
                Err(LinkError::IncompatibleProtocol(address.clone()))
            }
            ended => self.identify_peer(ended?.0),
        }
    }

    /// Waits for an incoming connection. Returns `None` once the endpoint is closed.
    pub async fn accept(&self) -> Option<Incoming> {
        self.quic.accept().await
    }

    /// Completes the handshake of an incoming connection, and returns the peer's identity with it.
    pub async fn handshake(&self, incoming: Incoming) -> Result<(Connection, Identity), LinkError> {
        self.identify_peer(incoming.await?)
    }

    fn identify_peer(&self, connection: Connection) -> Result<(Connection, Identity), LinkError> {
        let named = || {
            let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
            let (peer, _) = credentials::read_names(chain.first()?)?;
            (peer.cluster == self.identity.cluster).then_some(peer)
        };
        named().map(|peer| (connection, peer)).ok_or(LinkError::UnknownPeer)
    }

    /// Closes every connection, so that no peer has to wait for a timeout.
    pub async fn close(&self) {
        self.quic.close(0_u32.into(), b"stopping");
        // Wait only long enough for the packets to be sent. Waiting for the peers could take
        // seconds.
        let _ = tokio::time::timeout(Duration::from_millis(10), self.quic.wait_idle()).await;
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::Revision;

    use super::*;
    use crate::tls::authority::Authority;

    #[tokio::test]
    async fn a_newer_client_negotiates_a_common_version_or_gets_a_clear_error() {
        let authority = Authority::generate("test".parse().unwrap()).unwrap();
        let name = "c1".parse().unwrap();
        let [server, caller] = [Role::Collector, Role::Node].map(|role| {
            let credentials = authority.enrol((role, &name, Revision::default()), 600).unwrap();
            Endpoint::bind(credentials, (Ipv4Addr::LOCALHOST, 0).into()).unwrap()
        });
        let address = server.quic.local_addr().unwrap().into();
        let call = async |offered: &[&str]| {
            let mut tls = tls_client(&caller.credentials()).unwrap();
            tls.alpn_protocols = offered.iter().map(|&name| name.into()).collect();
            caller.current.lock().1 =
                ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
            tokio::join!(caller.connect(&address), async {
                server.handshake(server.accept().await.unwrap()).await
            })
            .0
        };
        assert!(matches!(call(&["anthill/2"]).await, Err(LinkError::IncompatibleProtocol(_))));
        call(&["anthill/2", "anthill/1"]).await.unwrap();
    }

    fn on_loopback(authority: &Authority, role: Role) -> Endpoint {
        let holder = (role, &"c1".parse().unwrap(), Revision::default());
        Endpoint::bind(authority.enrol(holder, 600).unwrap(), (Ipv4Addr::LOCALHOST, 0).into())
            .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_may_take_12_s_to_resolve_and_a_collector_2_s_to_answer() {
        for (ms, is_resolved) in [(11_990, true), (12_010, false)] {
            let lookup = async {
                tokio::time::sleep(Duration::from_millis(ms)).await;
                Ok(())
            };
            assert_eq!(await_lookup(lookup).await.is_ok(), is_resolved);
        }
        let authority = Authority::generate("test".parse().unwrap()).unwrap();
        let silent = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = silent.local_addr().unwrap().into();
        let since = tokio::time::Instant::now();
        let called = on_loopback(&authority, Role::Node).connect(&address).await;
        assert!(matches!(called, Err(LinkError::NoAnswer(_))));
        assert_eq!(since.elapsed().as_millis() / 100, 20);
    }

    #[test]
    fn a_link_to_a_frozen_peer_lasts_6_s() {
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let ours = runtime();
        let theirs = runtime();
        let authority = Authority::generate("test".parse().unwrap()).unwrap();
        let server = ours.block_on(async { on_loopback(&authority, Role::Collector) });
        let caller = theirs.block_on(async { on_loopback(&authority, Role::Node) });
        let address = server.quic.local_addr().unwrap().into();
        let (greeted, is_greeted) = tokio::sync::oneshot::channel();
        let before_contact = std::time::Instant::now();
        std::thread::scope(|scope| {
            // The caller appears frozen once its thread returns, since nothing then drives its
            // runtime.
            let call = scope.spawn(|| {
                theirs.block_on(async { tokio::join!(caller.connect(&address), is_greeted) })
            });
            ours.block_on(async {
                let (connection, _) =
                    server.handshake(server.accept().await.unwrap()).await.unwrap();
                greeted.send(()).unwrap();
                let _frozen = call.join().unwrap();
                tokio::time::pause();
                let after_contact = tokio::time::Instant::now();
                assert_eq!(connection.closed().await, quinn::ConnectionError::TimedOut);
                assert!(
                    tokio::time::Instant::from_std(before_contact).elapsed()
                        >= Duration::from_secs(6)
                );
                assert!(
                    after_contact.elapsed() < Duration::from_secs(7),
                    "{:?}",
                    after_contact.elapsed()
                );
            });
        });
    }
}
