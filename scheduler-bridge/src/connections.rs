//! Serves whoever calls this collector, by the role in their certificate, for as long as the
//! settings admit them.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{CallError, Service};
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Opening};
use anthill_protocol::request::{Answer, Refusal, Request};
use anthill_protocol::{Identity, Name, Role, codec};
use bytes::Bytes;
use quinn::{Connection, Incoming, RecvStream, SendStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use crate::{Bridge, Caller};

/// About a second's work. After a restart, callers behind more would give up before their turn.
const MAX_HANDSHAKES: usize = 1024;
/// For an agent to read an answer. The command that asked gives up after as long.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);

/// What becomes of a caller that wants a handshake.
enum Admission {
    Serve(OwnedSemaphorePermit),
    /// The caller must first show that it receives packets at its address.
    Retry,
    Refuse,
}

fn admit(turns: &Arc<Semaphore>, is_address_validated: bool) -> Admission {
    match turns.clone().try_acquire_owned() {
        Err(_) => Admission::Refuse,
        // A forged address cannot answer this, so it takes no turn.
        Ok(_) if turns.available_permits() < MAX_HANDSHAKES / 2 && !is_address_validated => {
            Admission::Retry
        }
        Ok(turn) => Admission::Serve(turn),
    }
}

impl Bridge {
    pub(crate) async fn accept_connections(self: &Arc<Self>) -> Infallible {
        let turns = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Some(incoming) = self.endpoint.accept().await {
            match admit(&turns, incoming.remote_address_validated()) {
                Admission::Refuse => incoming.refuse(),
                Admission::Retry => drop(incoming.retry()),
                Admission::Serve(turn) => drop(tokio::spawn(self.clone().serve(incoming, turn))),
            }
        }
        std::future::pending().await
    }

    async fn serve(self: Arc<Self>, incoming: Incoming, turn: OwnedSemaphorePermit) {
        let address = incoming.remote_address();
        let (connection, peer) = match self.endpoint.greet(incoming).await {
            Ok(greeted) => greeted,
            Err(error) => return tracing::warn!(%address, %error, "refused a connection"),
        };
        drop(turn);
        let mut settings = self.decisions.settings();
        let revoked = async { drop(settings.wait_for(|settings| !settings.admits(&peer)).await) };
        let serve = async {
            match peer.role {
                Role::Guest => self.serve_guest(&peer, &connection).await,
                // The settings never admit it.
                Role::Job => {}
                Role::Node | Role::Workstation => {
                    self.agents.lock().insert(peer.machine.clone(), connection.clone());
                    self.serve_agent(&peer, &connection).await;
                }
                Role::Collector => {
                    connection.set_max_concurrent_bi_streams(link::MANY_STREAMS.into());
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
            Service::History => self.history.answer(body).await,
            Service::Decisions => self.decisions.answer(&body).await,
            Service::Agents => {
                let (nodes, inquiry) = codec::decode(&body).map_err(|error| error.to_string())?;
                Ok(codec::encode(&self.inquire_here(nodes, inquiry).await))
            }
            Service::Door => {
                let (caller, request) = codec::decode(&body).map_err(|error| error.to_string())?;
                Ok(codec::encode(&self.handle(&caller, request).await))
            }
        }
    }

    /// Has the collector that the caller named answer instead of us.
    pub(crate) async fn pass_on(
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
            return Err(Refusal::Invalid(why));
        }
        let body = codec::encode(&(caller, request)).into();
        match self.mesh().call(collector, Service::Door, body).await {
            Ok(answer) => {
                codec::decode(&answer).map_err(|error| Refusal::Invalid(error.to_string()))?
            }
            Err(error @ CallError::Unreachable(_)) => Err(Refusal::NotNow(error.to_string())),
            Err(error) => Err(Refusal::Unavailable(error.to_string())),
        }
    }

    /// By the clock of the first collector that is up, which all collectors agree on.
    async fn cluster_time(&self) -> Answer {
        let (settings, nobody) = (self.settings(), Caller::behind_proxy(String::new()));
        let first = settings.collectors.keys().find(|name| self.mesh().is_alive(name));
        match first.filter(|name| *name != self.us()) {
            Some(first) => self.pass_on(first, nobody, Request::Clock).await,
            None => self.handle(&nobody, Request::Clock).await,
        }
    }

    /// Nonsense on any stream closes this connection, and no other.
    async fn serve_agent(self: &Arc<Self>, node: &Identity, connection: &Connection) {
        let mut streams = JoinSet::new();
        loop {
            tokio::select! {
                stream = connection.accept_bi() => {
                    let Ok((send, receive)) = stream else { return };
                    if streams.len() == link::FEW_STREAMS as usize / 2 {
                        connection.set_max_concurrent_bi_streams(link::MANY_STREAMS.into());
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
        let opening = match link::receive(&mut receive, MAX_MESSAGE_BYTES).await {
            Ok(opening) => opening,
            Err(LinkError::Closed | LinkError::Io(_)) => return Ok(()),
            Err(error) => {
                let _ =
                    link::send(&mut send, &Answer::Err(Refusal::Invalid(error.to_string()))).await;
                return Ok(());
            }
        };
        if let Err(refusal) = self.authorize_agent(&node, &opening) {
            let _ = link::send(&mut send, &Answer::Err(refusal)).await;
            return Ok(());
        }
        // An agent that misses an answer asks again.
        let _ = match opening {
            Opening::Samples => {
                return Err(self.history.receive(&node.machine, send, receive).await.to_string());
            }
            Opening::Control(hello) => {
                return Err(self.dispatch(&node, ip, *hello, send, receive).await.to_string());
            }
            Opening::Standing => self.tell_standing(send).await,
            Opening::Request(relayed) => {
                // A workstation could claim any uid, so a budget is of one user on one machine.
                let user = format!("{}@{}", relayed.user.uid, node.machine);
                let size = relayed.asked.request.answer_size();
                let answer = self.handle_relayed(&node, *relayed);
                let sent = self.answers.send(&user, size, answer, &mut send, ANSWER_DEADLINE).await;
                // A stream that is merely dropped keeps what it has buffered until that is read.
                sent.inspect_err(|_| drop(send.reset(0_u32.into())))
            }
            Opening::Alerts(bulletin) => {
                link::send(&mut send, &self.take_bulletin(&node.machine, bulletin).await).await
            }
            Opening::Intervene(order) => {
                link::send(&mut send, &self.intervene_for(&node.machine, order).await).await
            }
            Opening::Clock => link::send(&mut send, &self.cluster_time().await).await,
            Opening::Renew { public_key } => {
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
        let turns = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        let fill = |is_validated| {
            let admissions = std::iter::repeat_with(|| admit(&turns, is_validated));
            Vec::from_iter(admissions.take_while(|one| matches!(one, Admission::Serve(_))))
        };
        let unproven = fill(false);
        assert!(matches!(admit(&turns, false), Admission::Retry));
        let proven = fill(true);
        assert!(matches!(admit(&turns, true), Admission::Refuse));
        assert_eq!([unproven.len(), proven.len()], [512, 512]);
    }
}
