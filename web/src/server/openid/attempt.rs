//! One sign-in, from the moment the browser leaves for the provider until it comes back.
//!
//! No collector stores an attempt. The browser keeps it in a signed cookie, and its secrets are
//! derived from a key that all collectors share. Any collector can therefore finish a sign-in, and
//! those that are abandoned take no memory.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use jiff::Timestamp;
use openidconnect::{CsrfToken, Nonce, PkceCodeVerifier};
use ring::hmac;

/// How long the user may take at the provider.
pub(crate) const ATTEMPT_SECONDS: u64 = 15 * 60;

#[derive(Clone)]
pub(crate) struct Attempt {
    key: hmac::Key,
    /// The random value that the provider sends back with the browser.
    pub(crate) state: String,
    /// The address to which the provider sends the browser.
    pub(super) callback: String,
    /// The page to show afterwards.
    pub(crate) next: String,
    /// The expiry, in Unix seconds.
    expires: i64,
}

impl Attempt {
    pub(crate) fn begin(secret: &[u8], callback: String, next: String, now: Timestamp) -> Self {
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, secret),
            state: CsrfToken::new_random().into_secret(),
            callback,
            next,
            expires: now.as_second().saturating_add_unsigned(ATTEMPT_SECONDS),
        }
    }

    /// Returns the attempt in `cookie`, if it is the one that `state` names and has not expired.
    pub(crate) fn resume(secret: &[u8], state: &str, cookie: &str, now: Timestamp) -> Option<Self> {
        let (content, signature) = cookie.split_once('.')?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let signature = BASE64.decode(signature).ok()?;
        hmac::verify(&key, format!("cookie {content}").as_bytes(), &signature).ok()?;
        let (own_state, callback, next, expires): (String, String, String, i64) =
            serde_json::from_slice(&BASE64.decode(content).ok()?).ok()?;
        let attempt = Self { key, state: own_state, callback, next, expires };
        (attempt.state == state && now.as_second() < expires).then_some(attempt)
    }

    pub(crate) fn to_cookie(&self) -> String {
        let content = serde_json::json!([self.state, self.callback, self.next, self.expires]);
        let content = BASE64.encode(content.to_string());
        format!("{content}.{}", self.sign("cookie", &content))
    }

    /// The verifier is not in the cookie, which other servers on the same host may receive.
    pub(super) fn pkce_verifier(&self) -> PkceCodeVerifier {
        PkceCodeVerifier::new(self.sign("verifier", &self.state))
    }

    pub(super) fn nonce(&self) -> Nonce {
        Nonce::new(self.sign("nonce", &self.state))
    }

    fn sign(&self, purpose: &str, text: &str) -> String {
        BASE64.encode(hmac::sign(&self.key, format!("{purpose} {text}").as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_resumes_only_with_its_own_state_and_cluster_for_15_minutes() {
        let begin =
            || Attempt::begin(b"ours", "/back".into(), "/jobs".into(), Timestamp::UNIX_EPOCH);
        let attempt = begin();
        let other = begin();
        let resume = |secret: &[u8], state: &str, cookie: &str, second| {
            Attempt::resume(secret, state, cookie, Timestamp::from_second(second).unwrap())
        };
        let cookie = attempt.to_cookie();
        let resumed = resume(b"ours", &attempt.state, &cookie, 899).unwrap();
        assert_eq!(resumed.next, "/jobs");
        assert_eq!(resumed.pkce_verifier().secret(), attempt.pkce_verifier().secret());
        assert_ne!(resumed.pkce_verifier().secret(), other.pkce_verifier().secret());
        assert_ne!(resumed.pkce_verifier().secret(), resumed.nonce().secret());

        assert!(resume(b"ours", &attempt.state, &cookie, 900).is_none());
        assert!(resume(b"theirs", &attempt.state, &cookie, 0).is_none());
        assert!(resume(b"ours", &other.state, &cookie, 0).is_none());
        assert!(resume(b"ours", &attempt.state, &cookie[1..], 0).is_none());
    }
}
