//! Enrols machines and issues their certificates. Any collector can do this, so none is a single
//! point of failure.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_consensus::state::Command;
use anthill_consensus::state::closed_nodes::check_running_jobs;
use anthill_consensus::state::settings_change::{self, SettingsCommand};
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Identity, RandomId, Role};
use anthill_scheduler::EventStamp;
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, Endpoint, JoinRequest, JoinResponse};
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::leaf::LeafCertificate;
use bytes::Bytes;
use jiff::Timestamp;
use quinn::Connection;

use super::key_recorder::KeyRecorder;
use crate::auth::keyring::Keyring;

const MAX_JOIN_REQUEST_BYTES: usize = 4096;
const GUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Admits invited machines, and issues and renews certificates.
pub(crate) struct Enrolment {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) key_recorder: Arc<KeyRecorder>,
    /// The collector's directory.
    pub(crate) dir: PathBuf,
}

impl Enrolment {
    /// Issues a certificate for a machine's public key. This needs no quorum.
    pub(crate) fn certify(&self, machine: &Identity, public_key: &[u8]) -> Result<Bytes, ApiError> {
        let lifetime = self.mesh.settings().policy.certificate_lifetime_seconds;
        let certificate = self.keyring.current()?.certify(machine, public_key, lifetime);
        certificate.map_err(|error| ApiError::Invalid(error.to_string()))
    }

    /// Renews this collector's certificate when it is due, or when the authority is replaced.
    pub(crate) async fn renew_own_certificate(&self) -> Infallible {
        let mut authorities = self.keyring.subscribe();
        loop {
            let authority = authorities.borrow_and_update().clone();
            let credentials = self.endpoint.credentials();
            let lifetime = self.mesh.settings().policy.certificate_lifetime_seconds;
            if credentials.is_due_for_renewal(lifetime) || !authority.has_issued(&credentials) {
                let renew = async {
                    self.endpoint.renew(authority.reissue(&credentials, lifetime)?, &self.dir).await
                };
                if let Err(error) = renew.await {
                    tracing::warn!(%error, "cannot renew this collector's certificate");
                    tokio::time::sleep(Duration::from_secs(10)).await;
                }
            }
            let _ = tokio::time::timeout(Duration::from_secs(1), authorities.changed()).await;
        }
    }

    /// Serves a guest, the holder of an invitation, whose only permitted request is to join.
    pub(crate) async fn serve_guest(&self, guest: &Identity, connection: &Connection) {
        let serve = async {
            let (mut answer, mut question) = connection.accept_bi().await?;
            let join_request = link::receive(&mut question, MAX_JOIN_REQUEST_BYTES).await?;
            let response = self.enrol(guest, join_request).await;
            if let Err(error) = &response {
                tracing::warn!(address = %connection.remote_address(), %error, "refused to enrol a machine");
            }
            link::send(&mut answer, &response).await?;
            connection.closed().await;
            Ok::<_, LinkError>(())
        };
        // Errors are ignored, because a guest that misses the answer asks again.
        let _ = tokio::time::timeout(GUEST_TIMEOUT, serve).await;
    }

    async fn enrol(
        &self,
        guest: &Identity,
        join_request: JoinRequest,
    ) -> Result<JoinResponse, ApiError> {
        let JoinRequest { id, name, public_key, reachable_at } = join_request;
        // Check the key first, so that one that cannot be certified does not use up the invitation.
        self.certify(guest, &public_key)?;
        self.consensus.catch_up().await?;
        let authority = self.keyring.current()?;
        let invitation = guest.enrolment;
        let command = SettingsCommand::Enrol { invitation, name: name.clone(), reachable_at };
        let action = format!("enrolled {name} by invitation {}", invitation.index);
        let at = Timestamp::now();
        let user = format!("guest:{}", guest.machine);
        // Admins can read the action's id, so derive it from a secret; otherwise they could replay
        // the join request.
        let secret = authority.derive_secret(&format!("application {id} {public_key:x}"));
        let id = RandomId(u64::from_le_bytes(std::array::from_fn(|n| secret[n])));
        let action =
            AdminAction { id, at, user, machine: Some(name.clone()), action, admin_uid: None };
        {
            // Try the enrolment on a copy first, so that the holder of a used invitation cannot
            // fill the log.
            let state = self.consensus.state();
            if state.previous_result(&action).is_none() {
                let stamp = EventStamp { revision: invitation, at };
                let mut after = state.settings.clone();
                settings_change::apply(&mut after, stamp, command.clone())?;
                let invitation = state.settings.invitations.get(&invitation);
                if invitation
                    .is_some_and(|one| settings_change::has_invalid_token(&state.settings, one, at))
                {
                    return forbidden(
                        "the token that made the invitation has expired or been revoked",
                    );
                }
                let role = invitation.map(|one| one.role);
                if role == Some(Role::Collector)
                    && state.settings.collectors.contains_key(&name)
                    && self.mesh.reports().contains_key(&name)
                {
                    return forbidden(format!("the collector {name} is running; stop it first"));
                }
                if role == Some(Role::Collector) {
                    check_running_jobs(&state.scheduler, &state.settings, &after)?;
                }
            }
        }
        let enrolment =
            self.consensus.propose(Command::Settings(command), Some(action)).await?.revision;

        let settings = self.mesh.settings();
        if settings.revision < enrolment {
            return Err(ApiError::Unavailable(format!(
                "{} has not received the latest settings yet",
                self.mesh.own_name()
            )));
        }
        let role =
            settings.invitations.get(&invitation).map_or(Role::Guest, |invitation| invitation.role);
        let identity = Identity { role, machine: name, enrolment, ..guest.clone() };
        if role == Role::Guest || !settings.admits(&identity) {
            return forbidden("the enrolment has been revoked");
        }
        // A machine that enrolled just before a rotation has no recorded key, and must not be
        // given the new authority's certificate or key instead.
        let certificate = self.certify(&identity, &public_key)?;
        if self.mesh.settings().keys.rotation_revision() > Some(invitation) {
            return forbidden(
                "the cluster's keys have just been replaced; ask for a new invitation",
            );
        }
        if let Ok(leaf) = LeafCertificate::new(vec![certificate.to_vec().into()]) {
            self.key_recorder.note(&leaf);
        }
        Ok(JoinResponse {
            certificate,
            roster: settings.roster(),
            secrets: (role == Role::Collector).then(|| ((*authority).clone(), (*settings).clone())),
        })
    }
}
