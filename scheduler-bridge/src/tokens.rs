//! Sign-in codes, cookies and API tokens: a user, a purpose and an expiry, signed with the
//! cluster's token key.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use anthill_protocol::disk::{self, At};
use anthill_protocol::{RandomId, User, codec};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use jiff::Timestamp;
use parking_lot::Mutex;
use ring::rand::SystemRandom;
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

pub(crate) const CODE_SECONDS: u64 = 15 * 60;
pub(crate) const COOKIE_SECONDS: u64 = 7 * 24 * 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Traded once for a cookie. It passes through a browser's command line, which others can see.
    Code,
    Cookie,
    Api,
}

#[derive(Serialize, Deserialize)]
struct Claim {
    purpose: Purpose,
    user: User,
    expires: i64,
    id: RandomId,
}

pub(crate) struct Tokens {
    key: hmac::Key,
    /// Codes are signed with a key that dies with the process, as does the memory of their use.
    code_key: hmac::Key,
    spent_codes: Mutex<HashMap<RandomId, i64>>,
}

impl Tokens {
    pub(crate) fn open(path: &Path) -> disk::Result<Self> {
        let secret = || -> disk::Result<[u8; digest::SHA256_OUTPUT_LEN]> {
            let random = ring::rand::generate(&SystemRandom::new());
            Ok(random.map_err(|_| io::Error::other("no random bytes")).at(path)?.expose())
        };
        let kept = match disk::load(path)? {
            Some(kept) => kept,
            None => secret().and_then(|new| disk::save(path, &new).map(|()| new))?,
        };
        let [key, code_key] =
            [kept, secret()?].map(|secret| hmac::Key::new(hmac::HMAC_SHA256, &secret));
        Ok(Self { key, code_key, spent_codes: Mutex::default() })
    }

    fn key(&self, purpose: Purpose) -> &hmac::Key {
        if purpose == Purpose::Code { &self.code_key } else { &self.key }
    }

    pub(crate) fn issue(
        &self,
        purpose: Purpose,
        user: &User,
        seconds: u64,
        now: Timestamp,
    ) -> String {
        let expires = now.as_second().saturating_add_unsigned(seconds);
        let claim = Claim { purpose, user: user.clone(), expires, id: RandomId::generate() };
        let claim = codec::encode_compact(&claim);
        BASE64.encode([&claim, hmac::sign(self.key(purpose), &claim).as_ref()].concat())
    }

    pub(crate) fn check(&self, purpose: Purpose, token: &str, now: Timestamp) -> Option<User> {
        let token = BASE64.decode(token).ok()?;
        let (claim, signature) = token.split_last_chunk::<{ digest::SHA256_OUTPUT_LEN }>()?;
        hmac::verify(self.key(purpose), claim, signature).ok()?;
        let claim: Claim = codec::decode(claim).ok()?;
        if claim.purpose != purpose || claim.expires <= now.as_second() {
            return None;
        }
        if purpose == Purpose::Code {
            let mut spent = self.spent_codes.lock();
            spent.retain(|_, expires| *expires > now.as_second());
            spent.insert(claim.id, claim.expires).is_none().then_some(())?;
        }
        Some(claim.user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_good_for_its_purpose_its_time_and_its_cluster_alone() {
        let dir = tempfile::tempdir().unwrap();
        let [ours, restarted, theirs] =
            ["a", "a", "b"].map(|key| Tokens::open(&dir.path().join(key)).unwrap());
        let user = User { name: "u1".into(), uid: 1000 };
        let [now, later] = [100, 160].map(|second| Timestamp::from_second(second).unwrap());

        let cookie = ours.issue(Purpose::Cookie, &user, 60, now);
        assert_eq!(restarted.check(Purpose::Cookie, &cookie, now), Some(user.clone()));
        assert_eq!(ours.check(Purpose::Api, &cookie, now), None);
        assert_eq!(ours.check(Purpose::Cookie, &cookie, later), None);
        assert_eq!(theirs.check(Purpose::Cookie, &cookie, now), None);

        let code = ours.issue(Purpose::Code, &user, 60, now);
        let uses = [&ours, &ours, &restarted].map(|tokens| tokens.check(Purpose::Code, &code, now));
        assert_eq!(uses, [Some(user), None, None]);
    }
}
