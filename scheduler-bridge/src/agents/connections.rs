//! Accepts connections from agents, peers and guests. Each is served according to the role in its
//! certificate, for as long as the settings admit it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::{MAX_MESSAGE_BYTES, StreamHeader};
use anthill_protocol::rpc::request::{Answer, ApiError, Request};
use anthill_protocol::{Identity, Name, Role};
use anthill_transport::error::LinkError;
use anthill_transport::link;
use anthill_transport::mesh::{CallError, Service};
use bytes::Bytes;
use quinn::{Connection, Incoming, RecvStream, SendStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use crate::Bridge;
use crate::auth::caller::Caller;

/// About a second's worth of handshakes. After a restart, clients queued behind more than this
/// would time out.
const MAX_CONCURRENT_HANDSHAKES: usize = 1024;
/// How long an agent may take to read an answer. The command that made the request times out after
/// the same period.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// What becomes of a caller that wants a handshake.
enum Admission {
    Serve(OwnedSemaphorePermit),
    /// The caller must first show that it receives packets at its address.
    Retry,
    Refuse,
}

fn admit(permits: &Arc<Semaphore>, is_address_validated: bool) -> Admission {
    match permits.clone().try_acquire_owned() {
        Err(_) => Admission::Refuse,
        // Under load, ask for a retry first. A spoofed address cannot answer, so it uses no permit.
        Ok(_)
            if permits.available_permits() < MAX_CONCURRENT_HANDSHAKES / 2
                && !is_address_validated =>
        {
            Admission::Retry
        }
        Ok(permit) => Admission::Serve(permit),
    }
}

impl Bridge {
    pub(crate) async fn accept_connections(self: &Arc<Self>) -> Infallible {
        let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_HANDSHAKES));
        while let Some(incoming) = self.endpoint.accept().await {
            match admit(&permits, incoming.remote_address_validated()) {
                Admission::Refuse => incoming.refuse(),
                Admission::Retry => drop(incoming.retry()),
                Admission::Serve(permit) => {
                    drop(tokio::spawn(self.clone().serve(incoming, permit)))
                }
            }
        }
        std::future::pending().await
    }

    async fn serve(self: Arc<Self>, incoming: Incoming, permit: OwnedSemaphorePermit) {
        let address = incoming.remote_address();
        let (connection, peer) = match self.endpoint.handshake(incoming).await {
            Ok(greeted) => greeted,
            Err(error) => return tracing::warn!(%address, %error, "refused a connection"),
        };
        drop(permit);
        let mut settings = self.consensus.settings();
        let revoked = async { drop(settings.wait_for(|settings| !settings.admits(&peer)).await) };
        let serve = async {
            match peer.role {
                Role::Guest => self.serve_guest(&peer, &connection).await,
                // The settings never admit this role.
                Role::Job => {}
                Role::Node | Role::Workstation => {
                    self.agents.lock().insert(peer.machine.clone(), connection.clone());
                    self.serve_agent(&peer, &connection).await;
                }
                Role::Collector => {
                    connection.set_max_concurrent_bi_streams(link::MAX_STREAMS.into());
                    let bridge = self.clone();
                    let answer = move |service, body| bridge.clone().answer_peer(service, body);
                    self.mesh().serve(&connection, answer).await;
                }
            }
        };
        tokio::select! {
            biased;
            () = revoked => {
                let why = format!("{} has been revoked or replaced, and needs a new invitation", peer.machine);
                connection.close(link::REVOKED, why.as_bytes());
            }
            () = serve => {}
        }
        let mut agents = self.agents.lock();
        if agents
            .get(&peer.machine)
            .is_some_and(|known| known.stable_id() == connection.stable_id())
        {
            agents.remove(&peer.machine);
        }
    }

    async fn answer_peer(
        self: Arc<Self>,
        service: Service,
        body: Bytes,
    ) -> Result<Vec<u8>, String> {
        match service {
            Service::History => {
                self.history.replicas.answer(body).await.map_err(|error| error.to_string())
            }
            Service::Consensus => self.consensus.answer(&body).await,
            Service::Agents => {
                let (nodes, query) = codec::decode(&body).map_err(|error| error.to_string())?;
                Ok(codec::encode(&self.query_connected_agents(nodes, query).await))
            }
            Service::Api => {
                let (caller, request) = codec::decode(&body).map_err(|error| error.to_string())?;
                Ok(codec::encode(&self.handle(&caller, request).await))
            }
        }
    }

    /// Forwards a request to the collector that the caller named.
    pub(crate) async fn forward_request(
        &self,
        collector: &Name,
        caller: Caller,
        request: Request,
    ) -> Answer {
        let settings = self.settings();
        if !settings.collectors.contains_key(collector) {
            let names: Vec<&str> = settings.collectors.keys().map(Name::as_str).collect();
            let why =
                format!("there is no collector {collector}; this cluster has {}", names.join(", "));
            return Err(ApiError::Invalid(why));
        }
        let body = codec::encode(&(caller, request)).into();
        match self.mesh().call(collector, Service::Api, body).await {
            Ok(answer) => {
                codec::decode(&answer).map_err(|error| ApiError::Invalid(error.to_string()))?
            }
            Err(error @ CallError::Unreachable(_)) => Err(ApiError::NotNow(error.to_string())),
            Err(error) => Err(ApiError::Unavailable(error.to_string())),
        }
    }

    /// Returns the time on the first collector that is up, so that all collectors give the same
    /// clock.
    async fn cluster_time(&self) -> Answer {
        let settings = self.settings();
        let nobody = Caller::behind_proxy(String::new());
        let first = settings.collectors.keys().find(|name| self.mesh().is_alive(name));
        match first.filter(|name| *name != self.own_name()) {
            Some(first) => self.forward_request(first, nobody, Request::Clock).await,
            None => self.handle(&nobody, Request::Clock).await,
        }
    }

    /// Serves an agent's streams. A protocol error on any stream closes this connection only.
    async fn serve_agent(self: &Arc<Self>, node: &Identity, connection: &Connection) {
        let mut streams = JoinSet::new();
        loop {
            tokio::select! {
                stream = connection.accept_bi() => {
                    let Ok((send, receive)) = stream else { return };
                    if streams.len() == link::INITIAL_MAX_STREAMS as usize / 2 {
                        connection.set_max_concurrent_bi_streams(link::MAX_STREAMS.into());
                    }
                    streams.spawn(self.clone().serve_stream(node.clone(), connection.remote_address().ip(), send, receive));
                }
                Some(ended) = streams.join_next() => {
                    let Ok(Err(error)) = ended else { continue };
                    if connection.close_reason().is_none() {
                        tracing::warn!(node = %node.machine, %error, "closing an agent's connection");
                    }
                    return connection.close(1_u32.into(), error.as_bytes());
                }
            }
        }
    }

    async fn serve_stream(
        self: Arc<Self>,
        node: Identity,
        ip: IpAddr,
        mut send: SendStream,
        mut receive: RecvStream,
    ) -> Result<(), String> {
        let header = match link::receive(&mut receive, MAX_MESSAGE_BYTES).await {
            Ok(header) => header,
            Err(LinkError::Closed | LinkError::Io(_)) => return Ok(()),
            Err(error) => {
                let _ =
                    link::send(&mut send, &Answer::Err(ApiError::Invalid(error.to_string()))).await;
                return Ok(());
            }
        };
        if let Err(refusal) = self.authorize_agent(&node, &header) {
            let _ = link::send(&mut send, &Answer::Err(refusal)).await;
            return Ok(());
        }
        // Send errors are ignored, because an agent that misses an answer asks again.
        let _ = match header {
            StreamHeader::Samples => {
                return Err(self
                    .history
                    .ingestor
                    .receive(&node.machine, send, receive)
                    .await
                    .to_string());
            }
            StreamHeader::Control(hello) => {
                return Err(self.dispatch(&node, ip, *hello, send, receive).await.to_string());
            }
            StreamHeader::CollectorHealth => self.stream_health(send).await,
            StreamHeader::Request(relayed) => {
                // A workstation could claim any uid, so each budget is for one user on one machine.
                let user = format!("{}@{}", relayed.user.uid, node.machine);
                let size = relayed.asked.request.answer_size();
                let answer = self.handle_relayed(&node, *relayed);
                let sent =
                    self.answer_budget.send(&user, size, answer, &mut send, ANSWER_TIMEOUT).await;
                // Reset the stream, because one that is merely dropped keeps its buffered data
                // until that is read.
                sent.inspect_err(|_| drop(send.reset(0_u32.into())))
            }
            StreamHeader::Alerts(report) => {
                link::send(&mut send, &self.on_alert_report(&node.machine, report).await).await
            }
            StreamHeader::Intervene(remediation) => {
                link::send(&mut send, &self.remediate_for_node(&node.machine, remediation).await)
                    .await
            }
            StreamHeader::Clock => link::send(&mut send, &self.cluster_time().await).await,
            StreamHeader::Renew { public_key } => {
                link::send(&mut send, &self.certify(&node, &public_key)).await
            }
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_512_handshakes_a_caller_must_prove_its_address_and_past_1024_is_refused() {
        let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_HANDSHAKES));
        let fill = |is_validated| {
            let admissions = std::iter::repeat_with(|| admit(&permits, is_validated));
            Vec::from_iter(admissions.take_while(|one| matches!(one, Admission::Serve(_))))
        };
        let unproven = fill(false);
        assert!(matches!(admit(&permits, false), Admission::Retry));
        let proven = fill(true);
        assert!(matches!(admit(&permits, true), Admission::Refuse));
        assert_eq!([unproven.len(), proven.len()], [512, 512]);
    }
}
