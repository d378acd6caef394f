//! Talks to the OpenID provider. Every method blocks.

use std::error::Error;
use std::time::{Duration, Instant};

use anthill_plugins::delivery::http::{self, DeliveryError};
use axum::http::Uri;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim, CoreJsonWebKeySet,
    CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm,
};
use openidconnect::{
    AdditionalClaims, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl,
    LogoutRequest, OAuth2TokenResponse, PkceCodeChallenge, ProviderMetadataWithLogout, RedirectUrl,
    Scope, TokenResponse, UserInfoClaims,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::attempt::Attempt;
use super::{OpenIdConfig, OpenIdConfigError};

const DEFAULT_SCOPES: [&str; 2] = ["profile", "email"];
/// How long the provider's description of itself is reused.
const METADATA_LIFETIME: Duration = Duration::from_secs(5 * 60);

/// A client whose endpoints come from the provider's metadata.
type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

/// The claims that the standard does not define. A site may keep the user name in any of them.
#[derive(Debug, Serialize, Deserialize)]
struct SiteClaims {
    #[serde(flatten)]
    all: Map<String, Value>,
}

impl AdditionalClaims for SiteClaims {}

type SiteIdToken = IdToken<
    SiteClaims,
    CoreGenderClaim,
    CoreJweContentEncryptionAlgorithm,
    CoreJwsSigningAlgorithm,
>;

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause:.500}")]
pub(super) struct ProviderError {
    step: &'static str,
    cause: String,
}

/// Returns a function that reports an error in `step`. The library's own messages are as brief as
/// "Request failed", so their sources are included.
fn failed_to<E: Error>(step: &'static str) -> impl Fn(E) -> ProviderError {
    move |error| {
        let sources = std::iter::successors(error.source(), |&error| error.source());
        let cause = sources.fold(error.to_string(), |text, source| format!("{text}: {source}"));
        ProviderError { step, cause }
    }
}

fn is_protected(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https") || uri.scheme_str() == Some("http") && http::is_loopback(uri)
}

/// Sends a request, unless the network could read the secrets in it or forge the answer.
fn send(request: HttpRequest) -> Result<HttpResponse, DeliveryError> {
    if !is_protected(request.uri()) {
        return Err(DeliveryError::Permanent(format!("{} does not use HTTPS", request.uri())));
    }
    http::exchange(request)
}

pub(super) struct Provider {
    issuer: IssuerUrl,
    client_id: ClientId,
    client_secret: Option<ClientSecret>,
    scopes: Vec<Scope>,
    metadata: Mutex<Option<(Instant, ProviderMetadataWithLogout)>>,
}

impl Provider {
    pub(super) fn new(config: &OpenIdConfig) -> Result<Self, OpenIdConfigError> {
        let issuer = IssuerUrl::new(config.issuer.trim().into()).ok();
        let issuer =
            issuer.filter(|issuer| issuer.parse::<Uri>().is_ok_and(|uri| is_protected(&uri)));
        let client_id = config.client_id.trim();
        if client_id.is_empty() {
            return Err(OpenIdConfigError::Empty("client_id"));
        }
        let mut scopes: Vec<&str> = config.scopes.iter().map(String::as_str).collect();
        if scopes.is_empty() {
            scopes.extend(DEFAULT_SCOPES);
        }
        // The library adds this scope itself.
        scopes.retain(|scope| *scope != "openid");
        Ok(Self {
            issuer: issuer.ok_or(OpenIdConfigError::Issuer)?,
            client_id: ClientId::new(client_id.into()),
            client_secret: config.client_secret.clone().map(ClientSecret::new),
            scopes: scopes.into_iter().map(|scope| Scope::new(scope.into())).collect(),
            metadata: Mutex::default(),
        })
    }

    fn metadata(&self, now: Instant) -> Result<ProviderMetadataWithLogout, ProviderError> {
        let cached = self.metadata.lock().clone();
        if let Some((_, metadata)) = cached.filter(|(at, _)| now < *at + METADATA_LIFETIME) {
            return Ok(metadata);
        }
        let metadata = ProviderMetadataWithLogout::discover(&self.issuer, &send)
            .map_err(failed_to("read the OpenID provider's configuration from `openid.issuer`"))?;
        *self.metadata.lock() = Some((now, metadata.clone()));
        Ok(metadata)
    }

    fn client(
        &self,
        metadata: ProviderMetadataWithLogout,
        attempt: &Attempt,
    ) -> Result<Client, ProviderError> {
        let callback = RedirectUrl::new(attempt.callback.clone())
            .map_err(failed_to("make a redirect URI from the collector's `url`"))?;
        let methods = metadata.token_endpoint_auth_methods_supported();
        let has_basic =
            methods.is_none_or(|all| all.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let auth_type = if has_basic { AuthType::BasicAuth } else { AuthType::RequestBody };
        let secret = self.client_secret.clone();
        let client = CoreClient::from_provider_metadata(metadata, self.client_id.clone(), secret);
        Ok(client.set_redirect_uri(callback).set_auth_type(auth_type))
    }

    pub(super) fn authorization_url(&self, attempt: &Attempt) -> Result<String, ProviderError> {
        let state = CsrfToken::new(attempt.state.clone());
        let nonce = attempt.nonce();
        let (url, ..) = self
            .client(self.metadata(Instant::now())?, attempt)?
            .authorize_url(CoreAuthenticationFlow::AuthorizationCode, || state, || nonce)
            .add_scopes(self.scopes.clone())
            .set_pkce_challenge(PkceCodeChallenge::from_code_verifier_sha256(
                &attempt.pkce_verifier(),
            ))
            .url();
        Ok(url.into())
    }

    /// Redeems `code`, and returns the user's claims as a JSON object. They are those of the ID
    /// token if `are_enough` accepts them, and otherwise those of the UserInfo endpoint. The two
    /// are never mixed, so that `email_verified` is about the `email` beside it.
    pub(super) fn claims(
        &self,
        attempt: &Attempt,
        code: String,
        are_enough: impl Fn(&Value) -> bool,
    ) -> Result<Value, ProviderError> {
        const REDEEM: &str = "redeem the OpenID provider's code";
        const VERIFY: &str = "verify the OpenID provider's ID token";
        const ASK: &str = "read the user's claims from the OpenID provider";

        let metadata = self.metadata(Instant::now())?;
        let tokens = self
            .client(metadata.clone(), attempt)?
            .exchange_code(AuthorizationCode::new(code))
            .map_err(failed_to(REDEEM))?
            .set_pkce_verifier(attempt.pkce_verifier())
            .request(&send)
            .map_err(failed_to(REDEEM))?;
        let missing = ProviderError { step: VERIFY, cause: "the provider sent none".into() };
        let id_token = tokens.id_token().ok_or(missing)?.to_string();
        let id_token: SiteIdToken = id_token.parse().map_err(failed_to(VERIFY))?;

        // Fetch the keys each time, since the provider may have just replaced them.
        let keys =
            CoreJsonWebKeySet::fetch(metadata.jwks_uri(), &send).map_err(failed_to(VERIFY))?;
        let client = self.client(metadata.set_jwks(keys), attempt)?;
        let verified = id_token
            .claims(&client.id_token_verifier(), &attempt.nonce())
            .map_err(failed_to(VERIFY))?;
        let claims = serde_json::to_value(verified).map_err(failed_to(VERIFY))?;
        if are_enough(&claims) || client.user_info_url().is_none() {
            return Ok(claims);
        }
        let user_info: UserInfoClaims<SiteClaims, CoreGenderClaim> = client
            .user_info(tokens.access_token().clone(), Some(verified.subject().clone()))
            .map_err(failed_to(ASK))?
            .request(&send)
            .map_err(failed_to(ASK))?;
        serde_json::to_value(user_info).map_err(failed_to(ASK))
    }

    pub(super) fn sign_out_url(&self) -> Result<Option<String>, ProviderError> {
        let metadata = self.metadata(Instant::now())?;
        let endpoint = metadata.additional_metadata().end_session_endpoint.clone();
        let request =
            endpoint.map(|url| LogoutRequest::from(url).set_client_id(self.client_id.clone()));
        let url = request.map(|request| String::from(request.http_get_url()));
        Ok(url.filter(|url| url.parse::<Uri>().is_ok_and(|uri| is_protected(&uri))))
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use serde_json::json;

    use super::super::test_config;
    use super::*;

    #[test]
    fn the_providers_metadata_is_reused_for_5_minutes() {
        // The provider hangs up on every request.
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let issuer = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || listener.incoming().for_each(drop));
        let metadata = json!({
            "issuer": issuer, "authorization_endpoint": issuer, "jwks_uri": issuer,
            "response_types_supported": ["code"], "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
        });
        let provider = Provider::new(&OpenIdConfig { issuer, ..test_config() }).unwrap();
        let start = Instant::now();
        *provider.metadata.lock() = Some((start, serde_json::from_value(metadata).unwrap()));
        let is_known = |second| provider.metadata(start + Duration::from_secs(second)).is_ok();
        assert_eq!([299, 300].map(is_known), [true, false]);
    }
}
