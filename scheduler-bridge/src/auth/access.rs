//! The rights that each request needs. No match here has a wildcard arm, so a new request does not
//! compile until it has a rule.
//!
//! A rule decides who may make a request at all. The request's handler then limits it to the
//! caller's own jobs, unless the caller is an admin. For cancelling and the other actions on a job,
//! that check is `own_record` in `jobs/views.rs`. What an account's managers may also do is checked
//! by `is_manager` in `jobs/visibility.rs`.

use anthill_protocol::Role;
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::rpc::request::{
    AdminRequest, ApiError, JobAction, Request, Revocation, forbidden,
};
use jiff::Timestamp;

use super::Authenticator;
use super::caller::Caller;

/// What the caller's credential must allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// Any credential is enough, including a cookie.
    Read,
    /// Needs a page key, a token, or a machine that vouches for the user. No request of this
    /// scope names a program to run or a file to write.
    Act,
    /// Needs a token, or a machine that vouches for the user.
    Write,
    /// Needs a token made with `--admin`, or a machine that vouches for the user.
    Configure,
    /// Needs a machine that vouches for the user. A token may not create tokens; otherwise a thief
    /// could renew it forever.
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
        | Request::Priorities(_)
        | Request::ArrayTasks(_)
        | Request::Record(_)
        | Request::Job(_)
        | Request::Wait(_)
        | Request::Profile(..)
        | Request::StackReport { .. }
        | Request::Stacks(_)
        | Request::Steps(_)
        | Request::Script(_)
        | Request::Output(_)
        | Request::Usage(_)
        | Request::Utilization(_)
        | Request::JobSizes(_)
        | Request::WeeklyDigest
        | Request::Scripts
        | Request::Alerts(_)
        | Request::Silences
        | Request::Reservations(_)
        | Request::Reservation(_)
        | Request::Frameworks
        | Request::Query(_)
        | Request::Promql(_)
        | Request::Timeline(_)
        | Request::MetricNames(_)
        | Request::Exposition(_)
        | Request::CaCertificate
        | Request::Settings
        | Request::Budgets
        | Request::Rules => Access::User(Scope::Read),
        Request::TryScript { .. }
        | Request::Hotspots(_)
        | Request::Replay(_)
        | Request::Keys
        | Request::AdminLog(_) => Access::Admin(Scope::Read),
        Request::Reserve { request, .. } if request.is_maintenance => Access::Admin(Scope::Act),
        Request::Reserve { .. } | Request::Rebook { .. } => Access::User(Scope::Act),
        Request::Credentials(Some(user)) if user != caller.name() => Access::Admin(Scope::Read),
        // A browser that has lost its page key must still be able to sign out.
        Request::Credentials(_) | Request::Revoke(Revocation::Current) => Access::User(Scope::Read),
        Request::Revoke(what) if what.named_user().is_some_and(|user| user != caller.name()) => {
            Access::Admin(Scope::Configure)
        }
        Request::Act { action: JobAction::Suspend | JobAction::Resume, .. } => {
            Access::Admin(Scope::Act)
        }
        // A log's path can name any of its owner's files, and a job's e-mail reveals what pages keep
        // private. No page offers either change.
        Request::UpdateJob { change, .. } if change.output.is_some() || change.mail.is_some() => {
            Access::User(Scope::Write)
        }
        Request::UpdateJob { .. }
        | Request::Act { .. }
        | Request::SignalStep { .. }
        | Request::Revoke(
            Revocation::Token(_) | Revocation::AllOf(_) | Revocation::Listed { .. },
        ) => Access::User(Scope::Act),
        Request::Submit { .. }
        | Request::DryRun(_)
        | Request::Attach(_)
        | Request::SetMembers { .. }
        | Request::SignIn(_) => Access::User(Scope::Write),
        Request::Token { administers: true, .. } => Access::Admin(Scope::CreateToken),
        Request::Token { administers: false, .. } | Request::Feed => {
            Access::User(Scope::CreateToken)
        }
        Request::Import(_) => Access::Admin(Scope::Configure),
        Request::ChangeKeys { .. } => Access::CollectorRoot,
        Request::Administer { order, .. } => match order {
            AdminRequest::Node(..) => Access::Admin(Scope::Act),
            AdminRequest::Rule(_) | AdminRequest::Rules(_) => Access::Admin(Scope::Configure),
            AdminRequest::Change(change) => required_access_for_change(change),
        },
    }
}

fn required_access_for_change(change: &SettingsChange) -> Access {
    match change {
        SettingsChange::Invite { role: Some(Role::Collector), .. } => Access::CollectorRoot,
        SettingsChange::Silence(_) | SettingsChange::EndSilence(_) => Access::Admin(Scope::Act),
        SettingsChange::Invite { .. }
        | SettingsChange::TrustNode(..)
        | SettingsChange::RevokeNode(_)
        | SettingsChange::RevokeCollector(..)
        | SettingsChange::RevokeInvitation(_)
        | SettingsChange::RevokeTokens
        | SettingsChange::RevokeTokensOf(..)
        | SettingsChange::Script(..)
        | SettingsChange::Reaction(..)
        | SettingsChange::AddAdmin(_)
        | SettingsChange::RemoveAdmin(_)
        | SettingsChange::Set(_) => Access::Admin(Scope::Configure),
    }
}

fn check_scope(caller: &Caller, scope: Scope) -> Result<(), ApiError> {
    match scope {
        Scope::Read => Ok(()),
        Scope::Act if caller.has_page_key => Ok(()),
        Scope::Act | Scope::Write | Scope::Configure | Scope::CreateToken if caller.read_only => {
            forbidden("a cookie is read-only, so this needs a bearer token")
        }
        // Tokens are restricted by default, because they end up in scripts and are sent over the
        // network.
        Scope::Configure if !caller.may_administer => forbidden(
            "a token cannot change the settings, unless it was created with `anthill token \
                 --admin`",
        ),
        Scope::CreateToken if caller.machine.is_none() => {
            forbidden("a token cannot be used to create another token")
        }
        Scope::Act | Scope::Write | Scope::Configure | Scope::CreateToken => Ok(()),
    }
}

impl Authenticator {
    pub(crate) fn authorize(&self, caller: &Caller, request: &Request) -> Result<(), ApiError> {
        // Check the token again, since the settings may have received a revocation after it was
        // read.
        let is_invalid = |token| !self.mesh.settings().accepts_token(token, Timestamp::now());
        let presented = caller.presented.iter().map(|credential| &credential.token);
        if caller.token.iter().chain(presented).any(is_invalid) {
            return forbidden("the token has expired or been revoked");
        }
        self.check_access(caller, required_access(request, caller))
    }

    /// Authorises a framework's call. Every call needs write access, since it starts, stops or
    /// holds resources for its user's jobs.
    pub(crate) fn authorize_framework(&self, caller: &Caller) -> Result<(), ApiError> {
        self.check_access(caller, Access::User(Scope::Write))
    }

    fn check_access(&self, caller: &Caller, access: Access) -> Result<(), ApiError> {
        match access {
            Access::User(scope) => check_scope(caller, scope),
            Access::Admin(scope) => {
                // Check the credential before the user's rights, so that a request with only a
                // cookie gets the same error whether or not the user is an admin.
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
                        "collectors hold the cluster's keys, so only root on a collector's \
                         machine may invite one or replace the keys",
                    );
                }
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::job::change::JobChange;

    use super::*;

    #[test]
    fn a_page_key_may_rename_a_job_but_not_redirect_its_output_or_mail() {
        let caller = Caller { has_page_key: true, ..Caller::behind_proxy("u1".into()) };
        let is_allowed = |change: JobChange| {
            let job = "1".parse().unwrap();
            let request = Request::UpdateJob { id: RandomId(1), job, change: change.into() };
            let access = required_access(&request, &caller);
            matches!(access, Access::User(scope) if check_scope(&caller, scope).is_ok())
        };
        let text = || Some("text".to_owned());
        assert!(is_allowed(JobChange { name: text(), ..JobChange::default() }));
        assert!(!is_allowed(JobChange { output: text(), ..JobChange::default() }));
        assert!(!is_allowed(JobChange { mail: text(), ..JobChange::default() }));
    }
}
