//! Accepts connections from agents, peers and guests. Each is served according to the role in its
//! certificate, for as long as the settings admit it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{IngestError, Ingestor, Replicas};
use anthill_consensus::raft::Consensus;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::{MAX_MESSAGE_BYTES, StreamHeader};
use anthill_protocol::rpc::request::{Answer, ApiError};
use anthill_protocol::{Identity, Role};
use anthill_transport::answer_budget::AnswerBudget;
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, Endpoint};
use anthill_transport::mesh::{CallError, Mesh, Service};
use anthill_transport::tls::leaf::LeafCertificate;
use bytes::Bytes;
use quinn::{Connection, Incoming, RecvStream, SendStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::agents::agent_queries::AgentQueries;
use crate::agents::dispatch::{AgentSessions, DispatchError};
use crate::agents::health::HealthReporter;
use crate::alerting::alerts::Alerting;
use crate::api::Api;
use crate::cluster::enrolment::Enrolment;
use crate::cluster::key_recorder::KeyRecorder;
use crate::cluster::rotation::KeyRotator;

/// The most handshakes in progress at once, which is about a second's work. After a restart,
/// clients that queued behind more than this would time out.
const MAX_CONCURRENT_HANDSHAKES: usize = 1024;
/// How long an agent may take to read an answer. The command that made the request times out after
/// the same period.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Why one of an agent's long-lived streams has ended, which closes its connection.
#[derive(Debug, thiserror::Error)]
enum StreamError {
    #[error(transparent)]
    Samples(#[from] IngestError),
    #[error(transparent)]
    Control(#[from] DispatchError),
}

/// Whether an incoming connection may start its handshake.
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

/// Closes the connection of a peer that the settings no longer accept, and tells it why.
fn refuse(connection: &Connection, peer: &Identity, settings: &Settings) {
    let name = &peer.machine;
    let (code, why) = if !settings.admits(peer) {
        (link::REVOKED, format!("{name} has been revoked or replaced, and needs a new invitation"))
    } else if peer.role == Role::Guest {
        (
            link::KEYS_REPLACED,
            "the invitation is from before the cluster's keys were replaced".into(),
        )
    } else {
        let why = format!(
            "{name}'s certificate is from before the cluster's keys were replaced; if `anthill keys` \
             shows it as locked out, join again with `anthill invite --replace`"
        );
        (link::KEYS_REPLACED, why)
    };
    connection.close(code, why.as_bytes());
}

/// Hands each connection and stream to the service that it is for.
pub(crate) struct Server {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) ingestor: Arc<Ingestor>,
    pub(crate) agent_queries: Arc<AgentQueries>,
    pub(crate) sessions: Arc<AgentSessions>,
    pub(crate) health: Arc<HealthReporter>,
    pub(crate) alerting: Arc<Alerting>,
    pub(crate) enrolment: Arc<Enrolment>,
    pub(crate) key_recorder: Arc<KeyRecorder>,
    pub(crate) rotator: Arc<KeyRotator>,
    pub(crate) api: Arc<Api>,
    /// Limits the memory used by the answers that agents relay to their users.
    pub(crate) answer_budget: AnswerBudget,
}

impl Server {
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
        tracing::debug!(%address, peer = %peer.machine, role = %peer.role, "accepted a connection");
        let Ok(certificate) = LeafCertificate::of_peer(&connection).map(Arc::new) else { return };
        let mut settings = self.consensus.settings();
        let is_refused =
            |settings: &Arc<Settings>| !settings.admits(&peer) || !certificate.is_trusted(settings);
        let refused = async { drop(settings.wait_for(is_refused).await) };
        let serve = async {
            match peer.role {
                Role::Guest => self.enrolment.serve_guest(&peer, &connection).await,
                // The settings never admit this role.
                Role::Job => {}
                Role::Node | Role::Workstation => {
                    self.key_recorder.note(&certificate);
                    self.serve_agent(&peer, &connection).await;
                }
                Role::Collector => {
                    connection.set_max_concurrent_bi_streams(link::MAX_STREAMS.into());
                    let server = self.clone();
                    let certificate = certificate.clone();
                    let answer = move |service, body| {
                        server.clone().answer_peer(certificate.clone(), service, body)
                    };
                    self.mesh.serve(&connection, answer).await;
                }
            }
        };
        tokio::select! {
            biased;
            () = refused => refuse(&connection, &peer, &self.mesh.settings()),
            () = serve => {}
        }
        tracing::debug!(peer = %peer.machine, "a connection has ended");
        self.agent_queries.on_disconnected(&peer.machine, &connection);
    }

    async fn answer_peer(
        self: Arc<Self>,
        peer: Arc<LeafCertificate>,
        service: Service,
        body: Bytes,
    ) -> Result<Vec<u8>, CallError> {
        match service {
            Service::History => self.replicas.answer(body).await.map_err(CallError::failed),
            Service::Consensus => self.consensus.answer(&body).await.map_err(CallError::failed),
            Service::Authority => self.rotator.share(&peer),
            Service::Agents => {
                let (nodes, query) = codec::decode(&body).map_err(CallError::failed)?;
                Ok(codec::encode(&self.agent_queries.query_connected_agents(nodes, query).await))
            }
            Service::Api => {
                let (caller, request) = codec::decode(&body).map_err(CallError::failed)?;
                Ok(codec::encode(&self.api.handle(&caller, request).await))
            }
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
                    streams.spawn(self.clone().serve_stream(node.clone(), connection.clone(), send, receive));
                }
                Some(ended) = streams.join_next() => {
                    let Ok(Err(error)) = ended else { continue };
                    if connection.close_reason().is_none() {
                        tracing::warn!(node = %node.machine, %error, "closing an agent's connection");
                    }
                    return connection.close(1_u32.into(), error.to_string().as_bytes());
                }
            }
        }
    }

    async fn serve_stream(
        self: Arc<Self>,
        node: Identity,
        connection: Connection,
        mut send: SendStream,
        mut receive: RecvStream,
    ) -> Result<(), StreamError> {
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
                return Err(self.ingestor.receive(&node.machine, send, receive).await.into());
            }
            StreamHeader::Control(hello) => {
                // An agent answers queries only on the connection that has its control stream. Its
                // other connections, such as probes, must not take that one's place.
                self.agent_queries.on_connected(&node.machine, &connection);
                let ip = connection.remote_address().ip();
                let span = tracing::debug_span!("agent", node = %node.machine);
                return Err(self
                    .sessions
                    .dispatch(&node, ip, *hello, send, receive)
                    .instrument(span)
                    .await
                    .into());
            }
            StreamHeader::CollectorHealth => self.health.stream_health(send).await,
            StreamHeader::Request(relayed) => {
                // A workstation could claim any uid, so each budget is for one user on one machine.
                let user = format!("{}@{}", relayed.user.uid, node.machine);
                let size = relayed.asked.request.answer_size();
                let answer = self.api.handle_relayed(&node, *relayed);
                let sent =
                    self.answer_budget.send(&user, size, answer, &mut send, ANSWER_TIMEOUT).await;
                // Reset the stream, because one that is merely dropped keeps its buffered data
                // until that is read.
                sent.inspect_err(|_| drop(send.reset(0_u32.into())))
            }
            StreamHeader::Alerts(report) => {
                link::send(&mut send, &self.alerting.on_alert_report(&node.machine, report).await)
                    .await
            }
            StreamHeader::Intervene(remediation) => {
                link::send(
                    &mut send,
                    &self.alerting.remediate_for_node(&node.machine, remediation).await,
                )
                .await
            }
            StreamHeader::Checkpoint { attempt, profile } => {
                let stored = self.sessions.store_checkpoint(&node.machine, attempt, profile).await;
                link::send(&mut send, &stored).await
            }
            StreamHeader::StepCheckpoint { attempt, steps } => {
                let stored =
                    self.sessions.store_step_checkpoint(&node.machine, attempt, &steps).await;
                link::send(&mut send, &stored).await
            }
            StreamHeader::Clock => link::send(&mut send, &self.api.cluster_time().await).await,
            StreamHeader::Renew { public_key } => {
                let certificate = self.enrolment.certify(&node, &public_key);
                // The connection may be from before a rotation and not closed yet. This check comes
                // second, so that its settings are no older than the authority that signed.
                let peer = LeafCertificate::of_peer(&connection);
                if !peer.is_ok_and(|peer| peer.is_trusted(&self.mesh.settings())) {
                    return Ok(());
                }
                link::send(&mut send, &certificate).await
            }
        };
        Ok(())
    }

    /// Authorises a stream that an agent opens.
    fn authorize_agent(&self, node: &Identity, header: &StreamHeader) -> Result<(), ApiError> {
        match header {
            // These streams expose no user's data.
            StreamHeader::CollectorHealth | StreamHeader::Clock => Ok(()),
            // These streams apply only to the node named in the certificate. Their handlers drop
            // any item about another node, or about a job that has not run on this one.
            StreamHeader::Samples
            | StreamHeader::Control(_)
            | StreamHeader::Checkpoint { .. }
            | StreamHeader::StepCheckpoint { .. }
            | StreamHeader::Renew { .. }
            | StreamHeader::Alerts(_) => Ok(()),
            // The user's request is authorised once the user has been identified.
            StreamHeader::Request(_) => Ok(()),
            StreamHeader::Intervene(order) => self.alerting.check_remediation(&node.machine, order),
        }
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
