//! The network between collectors: which are alive, which links work, and calls over those links.
//!
//! `gossip` detects which collectors are alive. Each collector also polls each peer's `heartbeat`
//! over its own connection, which tests that link. A call to a peer whose link is down is relayed
//! through a third collector, so a single cut link is reported but interrupts nothing.

mod gossip;
mod heartbeat;
pub mod live;
mod median_clock;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::encoding::codec;
use bytes::Bytes;
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::link::{self, Endpoint};
use gossip::Gossip;
use heartbeat::ReceivedReport;
use live::LiveNodes;

pub use heartbeat::{CollectorReport, ConsensusState};

/// Peers are trusted like root, so this limit guards only against bugs.
const MAX_CALL_BYTES: usize = 1 << 30;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
pub enum CallError {
    /// The call was not sent.
    #[error("{0} is unreachable")]
    Unreachable(Name),
    #[error("{0} stopped answering")]
    Silent(Name),
    #[error("{0}")]
    Failed(String),
}

impl CallError {
    /// Wraps the error of the collector that handled a call. Only its text crosses the network.
    pub fn failed(error: impl std::error::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// The component that handles a call on the receiving collector.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    History,
    #[serde(rename = "Decisions")]
    Consensus,
    /// A user's request, forwarded to the collector that they named.
    #[serde(rename = "Door")]
    Api,
    /// Queries for the agents that are connected to the collector.
    Agents,
    /// A request for the key of the cluster's new authority. It is never relayed, because the
    /// collector that answers must see the caller's own certificate.
    Authority,
}

#[derive(Serialize, Deserialize)]
enum Envelope {
    /// Asks for a heartbeat, with the node heartbeats after this version.
    #[serde(rename = "Pulse")]
    Heartbeat(u64),
    Call {
        to: Name,
        service: Service,
        body: Bytes,
    },
}

/// This collector's connections to its peers, and what it has received from them.
pub struct Mesh {
    endpoint: Arc<Endpoint>,
    settings: watch::Receiver<Arc<Settings>>,
    /// The connections to peers that are currently working.
    links: watch::Sender<BTreeMap<Name, Connection>>,
    own_report: Mutex<CollectorReport>,
    received: Mutex<BTreeMap<Name, ReceivedReport>>,
    is_revoked: AtomicBool,
    gossip: Gossip,
    live: LiveNodes,
}

impl Mesh {
    pub fn new(endpoint: Arc<Endpoint>, settings: watch::Receiver<Arc<Settings>>) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            settings,
            links: watch::Sender::default(),
            own_report: Mutex::default(),
            received: Mutex::default(),
            is_revoked: AtomicBool::new(false),
            gossip: Gossip::default(),
            live: LiveNodes::default(),
        })
    }

    pub fn own_name(&self) -> &Name {
        &self.endpoint.identity().machine
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub fn live(&self) -> &LiveNodes {
        &self.live
    }

    pub fn has_peers(&self) -> bool {
        self.settings.borrow().collectors.keys().any(|name| name != self.own_name())
    }

    pub async fn run(self: &Arc<Self>) -> Infallible {
        let mesh = self.clone();
        let keep_link = move |peer| {
            let mesh = mesh.clone();
            async move { mesh.maintain_link(&peer).await }
        };
        tokio::select! {
            never = self.for_each_peer(keep_link) => never,
            never = self.gossip() => never,
        }
    }

    /// Runs `task` for each peer, for as long as that peer stays enrolled.
    pub async fn for_each_peer<Task>(&self, task: impl Fn(Name) -> Task) -> Infallible
    where
        Task: Future<Output = Infallible> + Send + 'static,
    {
        let mut settings = self.settings.clone();
        let mut tasks = BTreeMap::new();
        loop {
            let collectors = settings.borrow_and_update().collectors.clone();
            let peers = collectors.into_iter().filter(|(name, _)| name != self.own_name());
            let peers: Vec<_> = peers.map(|(name, peer)| (name, peer.enrolment)).collect();
            // Dropping a `JoinSet` aborts its task.
            tasks.retain(|peer, _| peers.contains(peer));
            for peer in peers {
                tasks
                    .entry(peer)
                    .or_insert_with_key(|(name, _)| JoinSet::from_iter([task(name.clone())]));
            }
            if settings.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Whether a peer has reported that this collector has been revoked.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }

    /// Whether gossip, or this collector's own link, shows that `collector` is alive.
    pub fn is_alive(&self, collector: &Name) -> bool {
        collector == self.own_name()
            || self.gossip.is_up(collector)
            || self.link(collector).is_some()
    }

    fn link(&self, peer: &Name) -> Option<Connection> {
        self.links.borrow().get(peer).cloned()
    }

    /// The peer itself if its link is up, or else another peer that has a link to it.
    fn next_hop(&self, peer: &Name) -> Option<Name> {
        let links: Vec<Name> = self.links.borrow().keys().cloned().collect();
        if links.contains(peer) {
            return Some(peer.clone());
        }
        let received = self.received.lock();
        // Reports are passed on between collectors, so a recent one from the peer shows that some
        // collector can still reach it.
        received.get(peer).filter(|received| received.is_recent())?;
        links
            .into_iter()
            .find(|via| received.get(via).is_some_and(|via| via.report.links.contains(peer)))
    }

    /// The peers that a call would reach, directly or through a relay.
    pub fn reachable(&self) -> BTreeSet<Name> {
        let settings = self.settings();
        let peers = settings.collectors.keys().filter(|name| *name != self.own_name());
        peers.filter(|peer| self.next_hop(peer).is_some()).cloned().collect()
    }

    /// The reachable peers that can store samples.
    pub fn writable_peers(&self) -> BTreeSet<Name> {
        let mut peers = self.reachable();
        let received = self.received.lock();
        peers.retain(|peer| {
            received.get(peer).is_some_and(|received| received.report.problem.is_none())
        });
        peers
    }

    pub async fn call(
        &self,
        peer: &Name,
        service: Service,
        body: Bytes,
    ) -> Result<Bytes, CallError> {
        let hop = self.next_hop(peer).ok_or_else(|| CallError::Unreachable(peer.clone()))?;
        self.call_through(&hop, peer, service, body).await
    }

    /// Sends a call over the link to `hop`. Fails as soon as that link does, so that no caller
    /// waits long for a frozen peer.
    async fn call_through(
        &self,
        hop: &Name,
        peer: &Name,
        service: Service,
        body: Bytes,
    ) -> Result<Bytes, CallError> {
        let mut links = self.links.subscribe();
        let connection = self.link(hop).ok_or_else(|| CallError::Unreachable(peer.clone()))?;
        let envelope = Envelope::Call { to: peer.clone(), service, body };
        let answer = timeout(CALL_TIMEOUT, link::exchange(&connection, &envelope, MAX_CALL_BYTES));
        let link_fails = async { drop(links.wait_for(|links| !links.contains_key(hop)).await) };
        let answer = tokio::select! {
            answer = answer => answer.ok().and_then(Result::ok),
            () = link_fails => None,
        };
        answer.unwrap_or_else(|| Err(CallError::Silent(peer.clone())))
    }

    /// Serves a peer's connection, passing the calls that are addressed to this collector to
    /// `answer`.
    pub async fn serve<Answer>(
        self: &Arc<Self>,
        connection: &Connection,
        answer: impl Fn(Service, Bytes) -> Answer + Clone + Send + 'static,
    ) where
        Answer: Future<Output = Result<Vec<u8>, CallError>> + Send + 'static,
    {
        let calls = async {
            while let Ok((reply, call)) = connection.accept_bi().await {
                tokio::spawn(self.clone().serve_call(reply, call, answer.clone()));
            }
        };
        let datagrams = async {
            while let Ok(datagram) = connection.read_datagram().await {
                self.gossip.receive(datagram);
            }
        };
        tokio::join!(calls, datagrams);
    }

    async fn serve_call<Answer>(
        self: Arc<Self>,
        mut reply: SendStream,
        mut call: RecvStream,
        answer: impl Fn(Service, Bytes) -> Answer + Send,
    ) where
        Answer: Future<Output = Result<Vec<u8>, CallError>> + Send,
    {
        let answer = match link::receive(&mut call, MAX_CALL_BYTES).await {
            Err(error) => Err(CallError::failed(error)),
            Ok(Envelope::Heartbeat(version)) => {
                let _ = reply.set_priority(1);
                Ok(codec::encode(&self.heartbeat(version)).into())
            }
            Ok(Envelope::Call { to, service, body }) if to == *self.own_name() => {
                let answering = answer(service, body);
                // Cancel calls that their callers have abandoned, which would otherwise pile up
                // behind a stall.
                tokio::select! {
                    answer = answering => answer.map(Bytes::from),
                    _ = reply.stopped() => return,
                }
            }
            Ok(Envelope::Call { to, service: Service::Authority, .. }) => {
                Err(CallError::Unreachable(to))
            }
            Ok(Envelope::Call { to, service, body }) => {
                self.call_through(&to, &to, service, body).await
            }
        };
        // If sending fails, the caller retries.
        let _ = link::send(&mut reply, &answer).await;
    }
}

#[cfg(test)]
mod tests {
    use crate::tls::authority::Authority;
    use anthill_protocol::{Revision, Role};

    use super::*;

    #[tokio::test]
    #[ignore = "takes a minute"]
    async fn a_peer_has_60_s_to_answer_a_call() {
        let name: Name = "c".parse().unwrap();
        let authority = Authority::generate(name.clone()).unwrap();
        let bind = |address| {
            let credentials = authority.enrol((Role::Collector, &name, Revision::default()), 600);
            Endpoint::bind(credentials.unwrap(), address).unwrap()
        };
        let address = std::net::UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let peer = bind(address);
        let ours = bind("127.0.0.1:0".parse().unwrap());
        let greet = async { peer.handshake(peer.accept().await.unwrap()).await };
        let address = address.into();
        // The peer keeps the link alive, and never reads the call.
        let (called, _greeted) = tokio::join!(ours.connect(&address), greet);
        let mesh = Mesh::new(ours.into(), watch::channel(Arc::default()).1);
        mesh.links.send_replace([(name.clone(), called.unwrap().0)].into());
        let since = std::time::Instant::now();
        let answer = mesh.call(&name, Service::History, Bytes::new()).await;
        assert!(matches!(answer, Err(CallError::Silent(_))), "{answer:?}");
        assert!((60..65).contains(&since.elapsed().as_secs()), "{:?}", since.elapsed());
    }
}
