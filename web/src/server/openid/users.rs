//! Decides which Unix user, if any, the provider's claims stand for.

use anthill_protocol::User;
use axum::http::StatusCode;
use serde_json::Value;

use super::{OpenIdConfig, OpenIdConfigError};
use crate::server::error::HttpError;

/// The first uid that the common distributions give to people.
const DEFAULT_MIN_UID: u32 = 1000;
/// The uids of `nobody`, which lie above those of most people.
const NOBODY_UIDS: [u32; 4] = [65_534, 65_535, u32::MAX - 1, u32::MAX];
const EMAIL: &str = "email";

/// Why someone whom the provider has authenticated may not sign in.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Refusal {
    #[error(
        "the OpenID provider sent no text in the claim `{0}`, which should hold your user name; \
         an admin can check `openid.user_claim` and `openid.scopes`"
    )]
    NoClaim(String),
    #[error("the OpenID provider has not verified that the address {0:.100?} is yours")]
    Unverified(String),
    #[error(
        "the OpenID provider knows you as {value:.100?}, but only users of {domain} may sign in"
    )]
    OtherDomain { value: String, domain: String },
    #[error("the OpenID provider knows you as {0:.100?}, but this cluster has no such user")]
    NoSuchUser(String),
    #[error(
        "{name} is a system account, with uid {uid}, so it cannot sign in through the OpenID \
         provider; use `anthill open`"
    )]
    SystemAccount { name: String, uid: u32 },
}

impl From<Refusal> for HttpError {
    fn from(refusal: Refusal) -> Self {
        Self::new(StatusCode::FORBIDDEN, refusal)
    }
}

#[derive(Clone)]
pub(super) struct UserMapping {
    claim: String,
    domain: Option<String>,
    min_uid: u32,
}

impl UserMapping {
    pub(super) fn new(config: &OpenIdConfig) -> Result<Self, OpenIdConfigError> {
        let claim = config.user_claim.trim();
        let domain = config.user_domain.as_ref().map(|text| text.trim().trim_start_matches('@'));
        match (claim, domain) {
            ("", _) => Err(OpenIdConfigError::Empty("user_claim")),
            (_, Some("")) => Err(OpenIdConfigError::Empty("user_domain")),
            (EMAIL, None) => Err(OpenIdConfigError::NoDomain),
            _ => Ok(Self {
                claim: claim.into(),
                domain: domain.map(str::to_ascii_lowercase),
                min_uid: config.min_uid.map_or(DEFAULT_MIN_UID, u32::from),
            }),
        }
    }

    /// Whether `claims` has all that [`Self::name`] reads.
    pub(super) fn can_decide(&self, claims: &Value) -> bool {
        !claims[&self.claim].is_null()
            && (self.claim != EMAIL || claims["email_verified"].is_boolean())
    }

    /// Returns the user name that the claims give.
    pub(super) fn name(&self, claims: &Value) -> Result<String, Refusal> {
        // A provider that is backed by LDAP may send an attribute as a list of one value.
        let value = match &claims[&self.claim] {
            Value::Array(values) if values.len() == 1 => &values[0],
            value => value,
        };
        let value = value.as_str().ok_or_else(|| Refusal::NoClaim(self.claim.clone()))?;
        if self.claim == EMAIL && claims["email_verified"] != true {
            return Err(Refusal::Unverified(value.into()));
        }
        let Some(domain) = &self.domain else { return Ok(value.into()) };
        match value.rsplit_once('@') {
            // E-mail addresses are case-insensitive. Only ASCII is lowercased, since Unicode would
            // turn some other letters, such as the kelvin sign, into those of another user's name.
            Some((name, own)) if own.eq_ignore_ascii_case(domain) => Ok(name.to_ascii_lowercase()),
            _ => Err(Refusal::OtherDomain { value: value.into(), domain: domain.clone() }),
        }
    }

    /// Checks that `name`, whose uid on this machine is `uid`, is a person's account.
    pub(super) fn user(&self, name: String, uid: Option<u32>) -> Result<User, Refusal> {
        match uid {
            None => Err(Refusal::NoSuchUser(name)),
            Some(uid) if uid < self.min_uid || NOBODY_UIDS.contains(&uid) => {
                Err(Refusal::SystemAccount { name, uid })
            }
            Some(uid) => Ok(User { name, uid }),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::test_config;
    use super::*;

    #[test]
    fn an_address_counts_only_if_it_is_verified_and_in_the_sites_domain() {
        let users = UserMapping::new(&test_config()).unwrap();
        let name = |email: &str, verified: Value| {
            users.name(&json!({"email": email, "email_verified": verified}))
        };
        assert_eq!(name("U1@example.ORG", json!(true)), Ok("u1".into()));
        assert_eq!(name("\u{212a}@example.org", json!(true)), Ok("\u{212a}".into()));
        for unverified in [json!(false), Value::Null] {
            assert!(matches!(name("u1@example.org", unverified), Err(Refusal::Unverified(_))));
        }
        for foreign in ["u1", "u1@a.example.org", "u1@example.org@a.org", "u1@example.org.a.org"] {
            assert!(matches!(name(foreign, json!(true)), Err(Refusal::OtherDomain { .. })));
        }
        assert!(!users.can_decide(&json!({"email": "u1@example.org"})));
    }

    #[test]
    fn another_claim_must_hold_exactly_one_text() {
        let config = OpenIdConfig { user_claim: "uid".into(), user_domain: None, ..test_config() };
        let users = UserMapping::new(&config).unwrap();
        let name = |value: Value| users.name(&json!({"uid": value})).ok();
        assert_eq!([json!("u1"), json!(["u1"])].map(name), [Some("u1".into()), Some("u1".into())]);
        assert_eq!([json!(["u1", "u2"]), json!(0), Value::Null].map(name), [None, None, None]);
    }

    #[test]
    fn only_a_persons_account_may_sign_in() {
        let users = UserMapping::new(&test_config()).unwrap();
        let may_sign_in = |uid| users.user("u1".into(), uid).is_ok();
        assert_eq!([Some(1000), Some(70_000)].map(may_sign_in), [true; 2]);
        assert_eq!([None, Some(0), Some(999), Some(65_534)].map(may_sign_in), [false; 4]);
    }
}
