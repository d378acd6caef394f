//! Sign-in codes, cookies and API tokens: a user, a purpose and an expiry, signed with the
//! cluster's token key.

use std::collections::HashMap;

use anthill_protocol::link::Authority;
use anthill_protocol::settings::{Change, Settings, TokenRef};
use anthill_protocol::{RandomId, Revision, User, codec};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use jiff::Timestamp;
use parking_lot::Mutex;
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

use crate::caller::{Caller, Voucher};

pub(crate) const CODE_SECONDS: u64 = 15 * 60;
pub(crate) const COOKIE_SECONDS: u64 = 7 * 24 * 3600;
pub(crate) const FEED_SECONDS: u64 = 5 * 366 * 24 * 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Traded once for a cookie. It passes through a browser's command line, which others can see.
    Code,
    Cookie,
    Api,
    /// Lets a signed-in page change reservations. It is kept by the page's origin, port and all.
    Booking,
    /// Reads the calendar's feed.
    Feed,
}

#[derive(Serialize, Deserialize)]
struct Claim {
    purpose: Purpose,
    user: User,
    is_collectors_root: bool,
    may_administer: bool,
    generation: u64,
    issued: Revision,
    expires: i64,
    id: RandomId,
}

impl Claim {
    fn reference(&self) -> TokenRef {
        let Self { id, generation, issued, expires, .. } = *self;
        TokenRef { user: self.user.name.clone(), id, generation, issued, expires }
    }
}

/// Where a token came from. The [`Claim`] is an array that cannot grow, so this map follows it under
/// the same signature. The first release wrote none, and passes over it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Provenance {
    voucher: Voucher,
    /// The API token that a sign-in was made with, and ends with.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<TokenRef>,
}

pub(crate) struct Tokens {
    /// The same on every collector.
    key: hmac::Key,
    /// Codes are signed with a key that dies with the process, as does the memory of their use.
    code_key: hmac::Key,
    spent_codes: Mutex<HashMap<RandomId, i64>>,
}

impl Tokens {
    pub(crate) fn new(authority: &Authority) -> Self {
        let [key, code_key] = ["tokens".into(), format!("codes {}", RandomId::generate())]
            .map(|purpose| hmac::Key::new(hmac::HMAC_SHA256, &authority.derive_secret(&purpose)));
        Self { key, code_key, spent_codes: Mutex::default() }
    }

    fn key(&self, purpose: Purpose) -> &hmac::Key {
        if purpose == Purpose::Code { &self.code_key } else { &self.key }
    }

    pub(crate) fn issue(
        &self,
        purpose: Purpose,
        caller: &Caller,
        settings: &Settings,
        expires: i64,
    ) -> String {
        let Caller { user, is_collectors_root, may_administer, .. } = caller.clone();
        let (id, generation, issued) =
            (RandomId::generate(), settings.token_generation, settings.revision);
        let claim = Claim {
            purpose,
            user,
            is_collectors_root,
            may_administer,
            generation,
            issued,
            expires,
            id,
        };
        let provenance = Provenance {
            voucher: caller.voucher.for_token(settings),
            parent: caller.token.clone(),
        };
        let claim = [codec::encode_compact(&claim), codec::encode(&provenance)].concat();
        BASE64.encode([&claim, hmac::sign(self.key(purpose), &claim).as_ref()].concat())
    }

    fn read(&self, purpose: Purpose, token: &str) -> Option<(Claim, Provenance)> {
        let token = BASE64.decode(token).ok()?;
        let (signed, signature) = token.split_last_chunk::<{ digest::SHA256_OUTPUT_LEN }>()?;
        hmac::verify(self.key(purpose), signed, signature).ok()?;
        let claim = codec::decode(signed).ok().filter(|claim: &Claim| claim.purpose == purpose)?;
        let provenance = match signed.get(codec::encode_compact(&claim).len()..)? {
            [] => Provenance::default(),
            rest => codec::decode(rest).ok()?,
        };
        Some((claim, provenance))
    }

    /// The change that would void an API token, or a feed's.
    pub(crate) fn revocation(&self, token: &str) -> Option<Change> {
        let (Claim { user, id, expires, .. }, _) =
            self.read(Purpose::Api, token).or_else(|| self.read(Purpose::Feed, token))?;
        Some(Change::RevokeTokensOf(user.name, Some((id, expires))))
    }

    pub(crate) fn check(
        &self,
        purpose: Purpose,
        token: &str,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Caller> {
        let (claim, Provenance { voucher, parent }) = self.read(purpose, token)?;
        let own = claim.reference();
        if !parent.iter().chain([&own]).all(|token| settings.accepts_token(token, now)) {
            return None;
        }
        if purpose == Purpose::Code {
            let mut spent = self.spent_codes.lock();
            spent.retain(|_, expires| *expires > now.as_second());
            spent.insert(claim.id, claim.expires).is_none().then_some(())?;
        }
        let Claim { user, is_collectors_root, may_administer, .. } = claim;
        Some(Caller {
            user,
            machine: None,
            is_collectors_root,
            may_administer,
            read_only: purpose != Purpose::Api,
            may_book: purpose == Purpose::Booking,
            voucher,
            token: if purpose == Purpose::Api { Some(own) } else { parent },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens() -> Tokens {
        Tokens::new(&Authority::generate("c".parse().unwrap()).unwrap())
    }

    fn user() -> User {
        User { name: "u1".into(), uid: 1000 }
    }

    #[test]
    fn a_sign_in_expires_with_the_token_that_made_it() {
        let tokens = tokens();
        let settings = Settings::default();
        let check = |purpose, token: &str, second| {
            tokens.check(purpose, token, &settings, Timestamp::from_second(second).unwrap())
        };
        let token = tokens.issue(Purpose::Api, &Caller::reader(user()), &settings, 200);
        let code =
            tokens.issue(Purpose::Code, &check(Purpose::Api, &token, 100).unwrap(), &settings, 900);
        let cookie = tokens.issue(
            Purpose::Cookie,
            &check(Purpose::Code, &code, 100).unwrap(),
            &settings,
            900,
        );
        assert!(check(Purpose::Cookie, &cookie, 199).is_some());
        assert!(check(Purpose::Cookie, &cookie, 200).is_none());
    }

    #[test]
    fn this_release_and_the_first_read_each_others_tokens() {
        let tokens = tokens();
        let settings = Settings::default();
        let new = tokens.issue(Purpose::Api, &Caller::reader(user()), &settings, 200);
        let claim: Claim = codec::decode(&BASE64.decode(new).unwrap()).unwrap();
        let claim = codec::encode_compact(&claim);
        let old = BASE64.encode([&claim, hmac::sign(&tokens.key, &claim).as_ref()].concat());
        let caller = tokens.check(Purpose::Api, &old, &settings, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!((caller.user, caller.voucher), (user(), Voucher::Unknown));
    }

    #[test]
    fn a_token_is_good_for_its_purpose_its_time_and_its_cluster_alone_and_never_fuzzed() {
        let [a, b] = [(); 2].map(|()| Authority::generate("c".parse().unwrap()).unwrap());
        let [ours, peers, theirs] = [&a, &a, &b].map(Tokens::new);
        let user = User { name: "u1".into(), uid: 1000 };
        let caller = Caller::reader(user.clone());
        let holder = |tokens: &Tokens, purpose, token: &str, generation, second| {
            let now = Timestamp::from_second(second).unwrap();
            tokens
                .check(
                    purpose,
                    token,
                    &Settings { token_generation: generation, ..Settings::default() },
                    now,
                )
                .map(|caller| caller.user)
        };

        let cookie = ours.issue(Purpose::Cookie, &caller, &Settings::default(), 160);
        assert_eq!(holder(&peers, Purpose::Cookie, &cookie, 0, 100), Some(user.clone()));
        assert_eq!(holder(&ours, Purpose::Api, &cookie, 0, 100), None);
        assert_eq!(holder(&ours, Purpose::Cookie, &cookie, 1, 100), None);
        assert_eq!(holder(&ours, Purpose::Cookie, &cookie, 0, 160), None);
        assert_eq!(holder(&theirs, Purpose::Cookie, &cookie, 0, 100), None);

        let code = ours.issue(Purpose::Code, &caller, &Settings::default(), 160);
        let uses =
            [&ours, &ours, &peers].map(|tokens| holder(tokens, Purpose::Code, &code, 0, 100));
        assert_eq!(uses, [Some(user), None, None]);

        crate::mutation::fuzz_text(&[&cookie], |text| {
            let is_taken = holder(&ours, Purpose::Cookie, text, 0, 100).is_some();
            assert_eq!(is_taken, text == cookie);
            is_taken
        });
    }
}
