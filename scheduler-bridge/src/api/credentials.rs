//! Issues, lists and revokes sessions, tokens and calendar feeds.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use anthill_consensus::state::Command;
use anthill_consensus::state::credentials::Credential;
use anthill_consensus::state::settings_change::SettingsCommand;
use anthill_protocol::api::credentials::{CredentialKind, CredentialView};
use anthill_protocol::config::settings::{SettingsChange, TokenRef};
use anthill_protocol::node::is_first_release;
use anthill_protocol::rpc::request::{AdminRequest, ApiError, Revocation};
use anthill_protocol::{Name, RandomId};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::Api;
use crate::auth::caller::Caller;
use crate::auth::tokens::{FEED_SECONDS, TokenPurpose};

/// How long a request waits for its credential to be added to its user's list, which is kept in the
/// replicated state.
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a collector checks that a credential in use is listed.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// How often a collector looks for sign-outs that it has yet to commit.
const SIGN_OUT_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// What a browser gets when it signs in.
pub struct BrowserSession {
    pub cookie: String,
    /// The key with which pages make changes.
    pub page_key: String,
    pub lifetime_seconds: u64,
}

/// The credentials that this collector has recently checked to be listed, and when.
#[derive(Default)]
pub(crate) struct RecentChecks(Mutex<HashMap<RandomId, Instant>>);

impl RecentChecks {
    /// Returns whether the credential is due for a check, and if so counts it as checked.
    fn is_due(&self, id: RandomId, now: Instant) -> bool {
        let mut checks = self.0.lock();
        let is_recent = |at: &Instant| now.duration_since(*at) < CHECK_INTERVAL;
        if checks.get(&id).is_some_and(is_recent) {
            return false;
        }
        checks.retain(|_, at| is_recent(at));
        checks.insert(id, now);
        true
    }
}

fn made_on(caller: &Caller) -> Option<String> {
    caller.machine.as_ref().map(|machine| format!("made on {machine}"))
}

fn revocation_of(token: &TokenRef) -> SettingsChange {
    SettingsChange::RevokeTokensOf(token.user.clone(), Some((token.id, token.expires)))
}

/// Waits for a credential to be listed, but not for so long that a slow leader would hold up the
/// request.
async fn await_listing(listing: impl Future) {
    let _ = timeout(LISTING_TIMEOUT, listing).await;
}

impl Api {
    /// Issues an API token that acts as `holder`.
    pub(crate) async fn issue_api_token(
        &self,
        holder: &Caller,
        seconds: u64,
        name: Option<String>,
    ) -> String {
        let description: Vec<String> = name.into_iter().chain(made_on(holder)).collect();
        self.issue_listed(TokenPurpose::Api, holder, seconds, Some(description.join(", "))).await.0
    }

    pub(crate) async fn issue_feed_link(&self, caller: &Caller) -> String {
        let description = made_on(caller);
        let (key, _) =
            self.issue_listed(TokenPurpose::Feed, caller, FEED_SECONDS, description).await;
        format!("{}/reservations.ics?key={key}", self.urls.base)
    }

    /// Signs a browser in. Its cookie and its page key share an id, so that they end together.
    pub(crate) async fn begin_session(
        &self,
        caller: &Caller,
        lifetime_seconds: u64,
        description: String,
    ) -> BrowserSession {
        // A session that was issued under stale settings could be revoked from the start.
        self.consensus.refresh().await;
        let (cookie, token) = self
            .issue_listed(TokenPurpose::Cookie, caller, lifetime_seconds, Some(description))
            .await;
        let settings = self.mesh.settings();
        let page_key = self.auth.tokens.sign(TokenPurpose::PageKey, caller, &settings, &token);
        BrowserSession { cookie, page_key, lifetime_seconds }
    }

    async fn issue_listed(
        &self,
        purpose: TokenPurpose,
        holder: &Caller,
        seconds: u64,
        description: Option<String>,
    ) -> (String, TokenRef) {
        let settings = self.mesh.settings();
        let now = Timestamp::now();
        let token = holder.new_token(&settings, now.as_second().saturating_add_unsigned(seconds));
        let secret = self.auth.tokens.sign(purpose, holder, &settings, &token);
        if let Some(kind) = purpose.listed_as()
            && self.can_keep_list()
        {
            let credential = holder.credential(kind, token.clone());
            self.add_to_list(Credential { description, created_at: Some(now), ..credential }).await;
        }
        (secret, token)
    }

    /// Lists the caller's credential, in case it could not be listed when it was issued.
    pub(crate) async fn list_credential_in_use(&self, caller: &Caller) {
        if let Some(credential) = &caller.presented
            && self.can_keep_list()
            && self.credential_checks.is_due(credential.token.id, Instant::now())
        {
            self.add_to_list(Credential::clone(credential)).await;
        }
    }

    /// Whether every collector can read the log entry that lists a credential, which the first
    /// release cannot. Once the list has entries, the log has such an entry already, and a
    /// collector that is down need not hold up the others.
    fn can_keep_list(&self) -> bool {
        let is_upgraded = |name: &Name| {
            self.mesh.version_of(name).is_some_and(|version| !is_first_release(&version))
        };
        self.mesh.settings().active_collectors().all(is_upgraded)
            || !self.consensus.state().credentials.is_empty()
    }

    /// Adds a credential to the list if that is possible now. A failure must not keep the user
    /// out, since the pages matter most while the cluster has no quorum.
    async fn add_to_list(&self, credential: Credential) {
        let settings = self.mesh.settings();
        if !self.consensus.state().credentials.can_add(&credential, &settings, Timestamp::now()) {
            return;
        }
        // The proposal has a task of its own, so that it outlasts an election or a slow disk.
        let consensus = self.consensus.clone();
        let command = Command::ListCredential(credential.into());
        let proposal = tokio::spawn(async move { consensus.propose(command, None).await });
        if self.consensus.leader().is_some() {
            await_listing(proposal).await;
        }
    }

    /// Returns the listed credentials of the named user, or else of the caller.
    fn credentials_of(&self, caller: &Caller, user: Option<&str>) -> Vec<Credential> {
        let name = user.unwrap_or(caller.name());
        let state = self.consensus.state();
        // A former user of the caller's name had another uid.
        let is_visible = |one: &&Credential| name != caller.name() || one.uid == caller.user.uid;
        state.credentials.of(name).filter(is_visible).cloned().collect()
    }

    /// Returns a user's valid credentials, newest first.
    pub(crate) fn credential_views(
        &self,
        caller: &Caller,
        user: Option<&str>,
    ) -> Vec<CredentialView> {
        let settings = self.mesh.settings();
        let mut listed = self.credentials_of(caller, user);
        listed.retain(|one| one.is_valid(&settings, Timestamp::now()));
        listed.sort_by_key(|one| Reverse(one.created_at));
        let current = caller.presented.as_ref().map(|credential| credential.token.id);
        let view = |one: Credential| {
            let expires = one.tokens().map(|token| token.expires).min().unwrap_or_default();
            CredentialView {
                id: one.token.id.to_string(),
                kind: one.kind,
                description: one.description,
                created_at: one.created_at,
                expires_at: Timestamp::from_second(expires).unwrap_or(Timestamp::MAX),
                is_admin: one.may_administer,
                is_current: current == Some(one.token.id),
            }
        };
        listed.into_iter().map(view).collect()
    }

    /// Revokes credentials. Anyone who holds a token may revoke it, since they could also have
    /// used it.
    pub(crate) async fn revoke(
        &self,
        caller: &Caller,
        revocation: Revocation,
    ) -> Result<(), ApiError> {
        let invalid = |why: &str| ApiError::Invalid(why.into());
        let user = revocation.named_user().unwrap_or(caller.name());
        let change = match &revocation {
            Revocation::Token(token) => (self.auth.tokens.revocation(token.trim()))
                .ok_or_else(|| invalid("that is not one of this cluster's tokens"))?,
            Revocation::AllOf(_) => SettingsChange::RevokeTokensOf(user.into(), None),
            Revocation::Listed { id, .. } => {
                let listed = self.credentials_of(caller, Some(user));
                let is_named =
                    |one: &&Credential| one.token.id.to_string().eq_ignore_ascii_case(id);
                let unknown = format!(
                    "{user:.100} has no session or token {id:.100}; see `anthill token list`"
                );
                revocation_of(&listed.iter().find(is_named).ok_or_else(|| invalid(&unknown))?.token)
            }
            Revocation::Current => {
                let why = "the request came with no session or token; if the site's proxy signed \
                           you in, sign out there";
                let presented = caller.presented.as_ref().ok_or_else(|| invalid(why))?;
                if presented.kind == CredentialKind::Session {
                    return self.sign_out(&presented.token).await;
                }
                revocation_of(&presented.token)
            }
        };
        if user != caller.name() {
            let change = AdminRequest::Change(change);
            return self.administer(caller, RandomId::generate(), change).await.map(drop);
        }
        self.commit_revocation(change).await
    }

    async fn commit_revocation(&self, change: SettingsChange) -> Result<(), ApiError> {
        let command = Command::Settings(SettingsCommand::Change(change));
        self.consensus.propose(command, None).await.map(drop)
    }

    /// Ends a session at once on this collector, and on the others as soon as there is a quorum.
    async fn sign_out(&self, session: &TokenRef) -> Result<(), ApiError> {
        let is_pending = self.auth.pending_sign_outs.add(session);
        self.commit_sign_out(session).await.map_err(|error| match error {
            ApiError::NotNow(why) | ApiError::Unavailable(why) if is_pending => {
                ApiError::Unavailable(format!("{why}. It will be revoked once there is a quorum"))
            }
            error => error,
        })
    }

    /// Revokes a session. It stays pending if a retry could succeed.
    async fn commit_sign_out(&self, session: &TokenRef) -> Result<(), ApiError> {
        let result = self.commit_revocation(revocation_of(session)).await;
        if !matches!(result, Err(ApiError::NotNow(_) | ApiError::Unavailable(_))) {
            self.auth.pending_sign_outs.remove(session);
        }
        result
    }

    pub(crate) async fn retry_sign_outs(&self) -> Infallible {
        loop {
            sleep(SIGN_OUT_RETRY_INTERVAL).await;
            for session in self.auth.pending_sign_outs.all() {
                if self.consensus.leader().is_some()
                    && let Err(error) = self.commit_sign_out(&session).await
                {
                    tracing::warn!(user = session.user, %error, "cannot revoke a session");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_in_use_is_checked_once_a_minute_and_then_forgotten() {
        let checks = RecentChecks::default();
        let start = Instant::now();
        let is_due =
            |(id, second)| checks.is_due(RandomId(id), start + Duration::from_secs(second));
        assert_eq!([(1, 0), (1, 59), (1, 60), (2, 120)].map(is_due), [true, false, true, true]);
        assert_eq!(checks.0.lock().len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_waits_only_2_s_for_its_credential_to_be_listed() {
        for (takes_ms, waits_ms) in [(1900, 1900), (60_000, 2000)] {
            let since = Instant::now();
            await_listing(sleep(Duration::from_millis(takes_ms))).await;
            assert_eq!(since.elapsed().as_millis(), waits_ms);
        }
    }
}
