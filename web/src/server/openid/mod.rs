//! Signs users in through the site's OpenID provider, by the authorization code flow with PKCE.
//!
//! `attempt` is one sign-in in progress, `provider` talks to the provider, and `users` turns the
//! provider's claims into a Unix user. The routes are in `pages::sign_in`.

pub(crate) mod attempt;
mod provider;
mod users;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::User;
use anthill_scheduler_bridge::look_up_uid;
use anthill_transport::blocking::run_blocking;
use axum::http::StatusCode;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::error::HttpError;
use attempt::Attempt;
use provider::{Provider, ProviderError};
use users::UserMapping;

const DEFAULT_SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// The most sign-ins that talk to the provider at once. Anyone may begin one, and each takes a
/// thread.
const MAX_CONCURRENT_CALLS: usize = 16;
/// How long a sign-in waits for its turn.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings under `openid` in `anthill.toml`, which describes them.
pub struct OpenIdConfig {
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<String>,
    pub scopes: BTreeSet<String>,
    pub user_claim: String,
    pub user_domain: Option<String>,
    pub min_uid: Option<NonZeroU32>,
    pub session_lifetime: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenIdConfigError {
    #[error("`openid.issuer` must be a URL that begins with https://, unless it is on loopback")]
    Issuer,
    #[error("`openid.{0}` cannot be empty")]
    Empty(&'static str),
    #[error(
        "with `openid.user_claim = \"email\"`, set `openid.user_domain` to the domain whose \
         addresses are this cluster's user names"
    )]
    NoDomain,
    #[error("`openid.session_lifetime` must be at least a minute")]
    Lifetime,
}

/// The site's OpenID provider, and the rules for the users that it vouches for.
pub struct OpenId {
    provider: Arc<Provider>,
    users: UserMapping,
    calls: Arc<Semaphore>,
    pub(crate) session_seconds: u64,
}

impl OpenId {
    /// Checks the settings. The provider is not contacted yet, so that a collector can start while
    /// the provider is down.
    pub fn new(config: &OpenIdConfig) -> Result<Self, OpenIdConfigError> {
        let session_seconds = config.session_lifetime.unwrap_or(DEFAULT_SESSION_LIFETIME).as_secs();
        if session_seconds < 60 {
            return Err(OpenIdConfigError::Lifetime);
        }
        Ok(Self {
            provider: Provider::new(config)?.into(),
            users: UserMapping::new(config)?,
            calls: Semaphore::new(MAX_CONCURRENT_CALLS).into(),
            session_seconds,
        })
    }

    /// Returns the address at which the provider authenticates the user of `attempt`.
    pub(crate) async fn authorization_url(&self, attempt: Attempt) -> Result<String, HttpError> {
        self.call(move |provider| provider.authorization_url(&attempt)).await
    }

    /// Redeems the code with which the provider sent the browser back, and returns whose it is.
    pub(crate) async fn user(&self, attempt: Attempt, code: String) -> Result<User, HttpError> {
        let users = self.users.clone();
        let claims = self
            .call(move |provider| {
                provider.claims(&attempt, code, |claims| users.can_decide(claims))
            })
            .await?;
        let name = self.users.name(&claims)?;
        let uid = look_up_uid(&name).await?;
        Ok(self.users.user(name, uid)?)
    }

    /// Returns the provider's own page for signing out, if it has one and can be reached.
    pub(crate) async fn sign_out_url(&self) -> Option<String> {
        self.call(Provider::sign_out_url).await.ok().flatten()
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Provider) -> Result<T, ProviderError> + Send + 'static,
    ) -> Result<T, HttpError> {
        let Ok(Ok(permit)) = timeout(QUEUE_TIMEOUT, self.calls.clone().acquire_owned()).await
        else {
            let why = "too many sign-ins are waiting for the OpenID provider";
            return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, why));
        };
        let provider = self.provider.clone();
        let result = run_blocking(move || {
            // The thread keeps the permit, since it goes on even if the browser disconnects.
            let _permit = permit;
            work(&provider)
        });
        result.await.map_err(|error| HttpError::new(StatusCode::BAD_GATEWAY, error))
    }
}

#[cfg(test)]
fn test_config() -> OpenIdConfig {
    OpenIdConfig {
        issuer: "https://login.example.org".into(),
        client_id: "anthill".into(),
        client_secret: None,
        scopes: BTreeSet::new(),
        user_claim: "email".into(),
        user_domain: Some("@Example.org".into()),
        min_uid: None,
        session_lifetime: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsafe_settings_are_refused() {
        let is_valid = |config| OpenId::new(&config).is_ok();
        let with_issuer = |issuer: &str| OpenIdConfig { issuer: issuer.into(), ..test_config() };
        let issuers = ["https://a.org/x", "http://127.0.0.1:9", "http://a.org", "a.org"];
        assert_eq!(issuers.map(with_issuer).map(is_valid), [true, true, false, false]);
        let lasting = |seconds| OpenIdConfig {
            session_lifetime: Some(Duration::from_secs(seconds)),
            ..test_config()
        };
        assert_eq!([59, 60].map(lasting).map(is_valid), [false, true]);
        assert!(!is_valid(OpenIdConfig { user_domain: None, ..test_config() }));
    }

    #[tokio::test(start_paused = true)]
    async fn a_sign_in_waits_only_10_s_behind_16_others() {
        let openid = OpenId::new(&test_config()).unwrap();
        let _others = openid.calls.acquire_many(15).await.unwrap();
        assert!(openid.call(|_| Ok(())).await.is_ok());
        let _last = openid.calls.acquire().await.unwrap();
        let since = tokio::time::Instant::now();
        let refusal = openid.call(|_| Ok(())).await.err().unwrap();
        assert_eq!((refusal.status.as_u16(), since.elapsed().as_secs()), (503, 10));
    }
}
