//! The collectors' network: who is alive, which links work, and calls over them.
//!
//! `gossip` says who is alive. Each collector also takes each peer's `pulse` over a connection of
//! its own, which tests that link. A call to a peer whose link is down goes through another, so
//! one cut link is a fault to show and nothing more.

mod gossip;
mod pulse;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anthill_protocol::link::{self, Endpoint};
use anthill_protocol::settings::Settings;
use anthill_protocol::{Name, codec};
use bytes::Bytes;
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::gossip::Gossip;
use self::pulse::Heard;
pub use self::pulse::{Report, Vote};
use crate::Live;

/// Peers are as trusted as root, so this guards only against mistakes.
const MAX_CALL_BYTES: usize = 1 << 30;
const CALL_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
pub enum CallError {
    /// The call was not sent.
    #[error("{0} is out of reach")]
    Unreachable(Name),
    #[error("{0} stopped answering")]
    Silent(Name),
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    History,
    Decisions,
    /// A user's request, for the collector that they named.
    Door,
    /// Inquiries for the agents that are connected to it.
    Agents,
}

#[derive(Serialize, Deserialize)]
enum Envelope {
    /// Asks for the sightings after this version.
    Pulse(u64),
    Call {
        to: Name,
        service: Service,
        body: Bytes,
    },
}

pub struct Mesh {
    endpoint: Arc<Endpoint>,
    settings: watch::Receiver<Arc<Settings>>,
    /// The links that work now.
    links: watch::Sender<BTreeMap<Name, Connection>>,
    own_report: Mutex<Report>,
    heard: Mutex<BTreeMap<Name, Heard>>,
    is_shut_out: AtomicBool,
    gossip: Gossip,
    live: Live,
}

impl Mesh {
    pub fn new(endpoint: Arc<Endpoint>, settings: watch::Receiver<Arc<Settings>>) -> Arc<Self> {
        let (links, own_report, heard, is_shut_out, gossip, live) = Default::default();
        Arc::new(Self { endpoint, settings, links, own_report, heard, is_shut_out, gossip, live })
    }

    pub fn us(&self) -> &Name {
        &self.endpoint.identity().machine
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub(crate) fn live(&self) -> &Live {
        &self.live
    }

    pub(crate) fn has_peers(&self) -> bool {
        self.settings.borrow().collectors.keys().any(|name| name != self.us())
    }

    pub(crate) async fn run(self: &Arc<Self>) -> Infallible {
        let mesh = self.clone();
        let keep_link = move |peer| {
            let mesh = mesh.clone();
            async move { mesh.keep_link(&peer).await }
        };
        tokio::select! {
            never = self.for_each_peer(keep_link) => never,
            never = self.gossip() => never,
        }
    }

    /// Runs a task for each other collector, for as long as that one stays enrolled.
    pub(crate) async fn for_each_peer<Task>(&self, task: impl Fn(Name) -> Task) -> Infallible
    where
        Task: Future<Output = Infallible> + Send + 'static,
    {
        let (mut settings, mut tasks) = (self.settings.clone(), BTreeMap::new());
        loop {
            let collectors = settings.borrow_and_update().collectors.clone();
            let peers = collectors.into_iter().filter(|(name, _)| name != self.us());
            let peers: Vec<_> = peers.map(|(name, peer)| (name, peer.enrolment)).collect();
            // Dropping a set ends its task.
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

    /// Whether a peer has told us that we have been revoked.
    pub fn is_shut_out(&self) -> bool {
        self.is_shut_out.load(Ordering::Relaxed)
    }

    /// Whether gossip, or our own link, says so.
    pub fn is_alive(&self, collector: &Name) -> bool {
        collector == self.us() || self.gossip.is_up(collector) || self.link(collector).is_some()
    }

    fn link(&self, peer: &Name) -> Option<Connection> {
        self.links.borrow().get(peer).cloned()
    }

    /// The peer itself, or one that has a link to it.
    fn next_hop(&self, peer: &Name) -> Option<Name> {
        let links: Vec<Name> = self.links.borrow().keys().cloned().collect();
        if links.contains(peer) {
            return Some(peer.clone());
        }
        let heard = self.heard.lock();
        // Its report is as fresh as the last pulse that anyone took of it.
        heard.get(peer).filter(|heard| heard.is_recent())?;
        links
            .into_iter()
            .find(|via| heard.get(via).is_some_and(|via| via.report.links.contains(peer)))
    }

    /// The peers that a call would reach.
    pub fn reachable(&self) -> BTreeSet<Name> {
        let settings = self.settings();
        let peers = settings.collectors.keys().filter(|name| *name != self.us());
        peers.filter(|peer| self.next_hop(peer).is_some()).cloned().collect()
    }

    /// Those of them that can store samples.
    pub(crate) fn takers(&self) -> BTreeSet<Name> {
        let (mut peers, heard) = (self.reachable(), self.heard.lock());
        peers.retain(|peer| heard.get(peer).is_some_and(|heard| heard.report.problem.is_none()));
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

    /// Gives up as soon as the link fails, so that no caller waits long for a frozen peer.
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
        let answer = timeout(CALL_DEADLINE, link::exchange(&connection, &envelope, MAX_CALL_BYTES));
        let link_fails = async { drop(links.wait_for(|links| !links.contains_key(hop)).await) };
        let answer = tokio::select! {
            answer = answer => answer.ok().and_then(Result::ok),
            () = link_fails => None,
        };
        answer.unwrap_or_else(|| Err(CallError::Silent(peer.clone())))
    }

    /// Serves a peer's connection, with `answer` for the calls that are for us.
    pub async fn serve<Answer>(
        self: &Arc<Self>,
        connection: &Connection,
        answer: impl Fn(Service, Bytes) -> Answer + Clone + Send + 'static,
    ) where
        Answer: Future<Output = Result<Vec<u8>, String>> + Send + 'static,
    {
        let calls = async {
            while let Ok((reply, call)) = connection.accept_bi().await {
                tokio::spawn(self.clone().serve_call(reply, call, answer.clone()));
            }
        };
        let datagrams = async {
            while let Ok(datagram) = connection.read_datagram().await {
                self.gossip.hear(datagram);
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
        Answer: Future<Output = Result<Vec<u8>, String>> + Send,
    {
        let answer = match link::receive(&mut call, MAX_CALL_BYTES).await {
            Err(error) => Err(CallError::Failed(error.to_string())),
            Ok(Envelope::Pulse(version)) => {
                let _ = reply.set_priority(1);
                Ok(codec::encode(&self.pulse(version)).into())
            }
            Ok(Envelope::Call { to, service, body }) if to == *self.us() => {
                let answering = answer(service, body);
                // Calls that their callers have given up on would otherwise pile up behind a stall.
                tokio::select! {
                    answer = answering => answer.map(Bytes::from).map_err(CallError::Failed),
                    _ = reply.stopped() => return,
                }
            }
            Ok(Envelope::Call { to, service, body }) => {
                self.call_through(&to, &to, service, body).await
            }
        };
        // A caller that misses the answer asks again.
        let _ = link::send(&mut reply, &answer).await;
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::link::Authority;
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
        let greet = async { peer.greet(peer.accept().await.unwrap()).await };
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
