//! Gives out certificates. Any collector can, so none is needed more than the others.

use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::link::{self, Application, LinkError, Welcome};
use anthill_protocol::request::Refusal;
use anthill_protocol::settings::AdminAction;
use anthill_protocol::{Identity, RandomId, Role};
use anthill_scheduler::Stamp;
use bytes::Bytes;
use jiff::Timestamp;
use quinn::Connection;

use crate::Bridge;
use crate::amendment::{self, Amendment};
use crate::door::forbidden;
use crate::state::Decision;

const MAX_APPLICATION_BYTES: usize = 4096;
const GUEST_DEADLINE: Duration = Duration::from_secs(60);

impl Bridge {
    /// Needs no quorum.
    pub(crate) fn certify(&self, machine: &Identity, public_key: &[u8]) -> Result<Bytes, Refusal> {
        let lifetime = self.settings().policy.certificate_lifetime_seconds;
        let certificate = self.authority.certify(machine, public_key, lifetime);
        certificate.map_err(|error| Refusal::Invalid(error.to_string()))
    }

    pub(crate) async fn renew_own_certificate(&self) -> Infallible {
        loop {
            let credentials = self.endpoint.credentials();
            let lifetime = self.settings().policy.certificate_lifetime_seconds;
            if credentials.is_due_for_renewal(lifetime) {
                let renew = async {
                    let certificate = self.authority.certify(
                        &credentials.identity,
                        &credentials.public_key()?,
                        lifetime,
                    );
                    self.endpoint.renew(certificate?, &self.config.dir).await
                };
                if let Err(error) = renew.await {
                    tracing::warn!(%error, "cannot renew this collector's certificate");
                    tokio::time::sleep(Duration::from_secs(10)).await;
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Answers the one question that the holder of an invitation may ask.
    pub(crate) async fn serve_guest(&self, guest: &Identity, connection: &Connection) {
        let serve = async {
            let (mut answer, mut question) = connection.accept_bi().await?;
            let application = link::receive(&mut question, MAX_APPLICATION_BYTES).await?;
            let welcome = self.enrol(guest, application).await;
            if let Err(error) = &welcome {
                tracing::warn!(address = %connection.remote_address(), %error, "refused to enrol a machine");
            }
            link::send(&mut answer, &welcome).await?;
            connection.closed().await;
            Ok::<_, LinkError>(())
        };
        // A guest that misses the answer asks again.
        let _ = tokio::time::timeout(GUEST_DEADLINE, serve).await;
    }

    async fn enrol(&self, guest: &Identity, application: Application) -> Result<Welcome, Refusal> {
        let Application { id, name, public_key, reachable_at } = application;
        // A key that cannot be certified must not use up the invitation.
        self.certify(guest, &public_key)?;
        self.decisions.catch_up().await?;
        let invitation = guest.enrolment;
        let amendment = Amendment::Enrol { invitation, name: name.clone(), reachable_at };
        let action = format!("enrolled {name} by invitation {}", invitation.index);
        let (at, user) = (Timestamp::now(), format!("guest:{}", guest.machine));
        // Admins can read this id, so it must not let them repeat the application.
        let secret = self.authority.derive_secret(&format!("application {id} {public_key:x}"));
        let id = RandomId(u64::from_le_bytes(std::array::from_fn(|n| secret[n])));
        let action =
            AdminAction { id, at, user, machine: Some(name.clone()), action, admin_uid: None };
        {
            // Tried on a copy first, so that whoever has a spent invitation cannot fill the log.
            let state = self.decisions.state();
            if state.recall(&action).is_none() {
                let stamp = Stamp { revision: invitation, at };
                amendment::apply(&mut state.settings.clone(), stamp, amendment.clone())?;
                let invitation = state.settings.invitations.get(&invitation);
                if invitation
                    .is_some_and(|one| amendment::has_lost_its_token(&state.settings, one, at))
                {
                    return forbidden(
                        "the token that made the invitation has expired or been revoked",
                    );
                }
                let role = invitation.map(|one| one.role);
                if role == Some(Role::Collector)
                    && state.settings.collectors.contains_key(&name)
                    && self.is_in_reach(&name)
                {
                    return forbidden(format!("the collector {name} is running; stop it first"));
                }
            }
        }
        let enrolment =
            self.decisions.decide(Decision::Amend(amendment), Some(action)).await?.revision;

        let settings = self.settings();
        if settings.revision < enrolment {
            return Err(Refusal::Unavailable(format!("{} has fallen behind", self.us())));
        }
        let role =
            settings.invitations.get(&invitation).map_or(Role::Guest, |invitation| invitation.role);
        let identity = Identity { role, machine: name, enrolment, ..guest.clone() };
        if role == Role::Guest || !settings.admits(&identity) {
            return forbidden("the enrolment has been revoked");
        }
        Ok(Welcome {
            certificate: self.certify(&identity, &public_key)?,
            roster: settings.roster(),
            secrets: (role == Role::Collector)
                .then(|| (self.authority.clone(), (*settings).clone())),
        })
    }
}
