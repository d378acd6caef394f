//! The rights that each request needs. No match here has a wildcard arm, so a new request does not
//! compile until it has a rule.
//!
//! A rule says who may make a request at all. Its handler then limits it to the caller's own jobs.

use anthill_protocol::message::Opening;
use anthill_protocol::request::{Administration, Refusal, Request, Revocation};
use anthill_protocol::settings::Change;
use anthill_protocol::{Identity, Role};
use jiff::Timestamp;

use super::forbidden;
use crate::{Bridge, Caller};

/// What the caller's credential must allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// Any credential will do, a cookie included.
    Read,
    /// Needs a booking key, a token or a machine's word.
    Book,
    /// Needs a token or a machine's word.
    Write,
    /// Needs a token made with `--admin`, or a machine's word.
    Configure,
    /// Needs a machine's word. A token may not create tokens, or a thief could renew it forever.
    CreateToken,
}

/// Who may make a request, and with what credential.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Access {
    User(Scope),
    Admin(Scope),
    /// Root on a collector's machine, without a token.
    CollectorRoot,
}

fn required_access(request: &Request, caller: &Caller) -> Access {
    match request {
        Request::Status
        | Request::Clock
        | Request::Nodes
        | Request::Jobs(_)
        | Request::Queue(_)
        | Request::ArrayTasks(_)
        | Request::Record(_)
        | Request::Job(_)
        | Request::Wait(_)
        | Request::Profile(..)
        | Request::Script(_)
        | Request::Output(_)
        | Request::Usage(_)
        | Request::Scripts
        | Request::Alerts(_)
        | Request::Silences
        | Request::Reservations(_)
        | Request::Reservation(_)
        | Request::Frameworks
        | Request::Query(_)
        | Request::MetricNames(_)
        | Request::Exposition
        | Request::CaCertificate
        | Request::Settings
        | Request::Rules => Access::User(Scope::Read),
        Request::TryScript { .. } | Request::Replay(_) | Request::AdminLog(_) => {
            Access::Admin(Scope::Read)
        }
        Request::Reserve { wish, .. } if wish.is_maintenance => Access::Admin(Scope::Book),
        Request::Reserve { .. } | Request::Rebook { .. } => Access::User(Scope::Book),
        Request::Revoke(Revocation::AllOf(Some(user))) if user != caller.name() => {
            Access::Admin(Scope::Configure)
        }
        Request::Submit { .. }
        | Request::Act { .. }
        | Request::Attach(_)
        | Request::SignIn(_)
        | Request::Revoke(Revocation::Token(_) | Revocation::AllOf(_)) => {
            Access::User(Scope::Write)
        }
        Request::Token { administers: true, .. } => Access::Admin(Scope::CreateToken),
        Request::Token { administers: false, .. } | Request::Feed => {
            Access::User(Scope::CreateToken)
        }
        Request::Import(_) => Access::Admin(Scope::Configure),
        Request::Administer { order, .. } => match order {
            Administration::Node(..) => Access::Admin(Scope::Write),
            Administration::Rule(_) => Access::Admin(Scope::Configure),
            Administration::Change(change) => access_to_change(change),
        },
    }
}

fn access_to_change(change: &Change) -> Access {
    match change {
        Change::Invite { role: Some(Role::Collector), .. } => Access::CollectorRoot,
        Change::Silence(_) | Change::EndSilence(_) => Access::Admin(Scope::Write),
        Change::Invite { .. }
        | Change::TrustNode(..)
        | Change::RevokeNode(_)
        | Change::RevokeCollector(..)
        | Change::RevokeInvitation(_)
        | Change::RevokeTokens
        | Change::RevokeTokensOf(..)
        | Change::Script(..)
        | Change::Reaction(..)
        | Change::AddAdmin(_)
        | Change::RemoveAdmin(_)
        | Change::Set(_) => Access::Admin(Scope::Configure),
    }
}

fn check_scope(caller: &Caller, scope: Scope) -> Result<(), Refusal> {
    match scope {
        Scope::Read => Ok(()),
        Scope::Book if caller.may_book => Ok(()),
        Scope::Book | Scope::Write | Scope::Configure | Scope::CreateToken if caller.read_only => {
            forbidden("a cookie only reads, so this needs a bearer token")
        }
        // Tokens end up in scripts, and cross the network to reach the pages.
        Scope::Configure if !caller.may_administer => {
            forbidden("a token cannot change the settings, unless `anthill token --admin` made it")
        }
        Scope::CreateToken if caller.machine.is_none() => forbidden("a token cannot make another"),
        Scope::Book | Scope::Write | Scope::Configure | Scope::CreateToken => Ok(()),
    }
}

impl Bridge {
    pub(super) fn authorize(&self, caller: &Caller, request: &Request) -> Result<(), Refusal> {
        // The settings may have caught up with a revocation since the token was read.
        let is_void = |token| !self.settings().accepts_token(token, Timestamp::now());
        if caller.token.as_ref().is_some_and(is_void) {
            return forbidden("the token has expired or been revoked");
        }
        self.check_access(caller, required_access(request, caller))
    }

    /// Every call of a framework starts, stops or holds resources for its user's jobs.
    pub(crate) fn authorize_framework(&self, caller: &Caller) -> Result<(), Refusal> {
        self.check_access(caller, Access::User(Scope::Write))
    }

    /// The rule for each stream that an agent may open.
    pub(crate) fn authorize_agent(
        &self,
        node: &Identity,
        opening: &Opening,
    ) -> Result<(), Refusal> {
        match opening {
            // These read nothing of any user's.
            Opening::Standing | Opening::Clock => Ok(()),
            // These apply to the name in the certificate. Whatever they say of another node, or of
            // a job that has not been on this one, is dropped item by item.
            Opening::Samples | Opening::Control(_) | Opening::Renew { .. } | Opening::Alerts(_) => {
                Ok(())
            }
            // The user's request is authorised once the user has been identified.
            Opening::Request(_) => Ok(()),
            Opening::Intervene(order) => self.check_intervention(&node.machine, order),
        }
    }

    fn check_access(&self, caller: &Caller, access: Access) -> Result<(), Refusal> {
        match access {
            Access::User(scope) => check_scope(caller, scope),
            Access::Admin(scope) => {
                // A cookie gets the same answer whoever holds it.
                if caller.read_only {
                    check_scope(caller, scope)?;
                }
                self.require_admin(caller)?;
                check_scope(caller, scope)
            }
            Access::CollectorRoot => {
                self.check_access(caller, Access::Admin(Scope::Configure))?;
                if !caller.is_collectors_root || caller.machine.is_none() {
                    return forbidden(
                        "a collector gets the cluster's keys, so only root on a collector's \
                         machine may invite one",
                    );
                }
                Ok(())
            }
        }
    }
}
