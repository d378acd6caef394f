//! Issues and verifies sign-in codes, cookies and API tokens. Each is a user, a purpose and an
//! expiry, signed with the cluster's token key.

use std::collections::HashMap;
use std::sync::Arc;

use anthill_protocol::api::credentials::CredentialKind;
use anthill_protocol::config::settings::{Settings, SettingsChange, TokenRef};
use anthill_protocol::encoding::codec;
use anthill_protocol::{RandomId, Revision, User};
use anthill_transport::tls::authority::Authority;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use jiff::Timestamp;
use parking_lot::Mutex;
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

use super::caller::{Caller, Voucher};
use super::keyring::Keyring;

pub(crate) const CODE_SECONDS: u64 = 15 * 60;
pub(crate) const COOKIE_SECONDS: u64 = 7 * 24 * 3600;
pub(crate) const FEED_SECONDS: u64 = 5 * 366 * 24 * 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenPurpose {
    /// A sign-in code. It can be exchanged for a cookie only once, because it passes through a
    /// browser's command line, where other users can see it.
    Code,
    Cookie,
    Api,
    /// Lets a signed-in page make changes. The browser stores it by origin, including the port.
    #[serde(rename = "Booking")]
    PageKey,
    /// Allows reading the calendar feed.
    Feed,
}

impl TokenPurpose {
    /// How a token of this purpose appears in its user's list. A code is too short-lived to be
    /// listed, and a page key is of no use without its session.
    pub(crate) fn listed_as(self) -> Option<CredentialKind> {
        match self {
            Self::Cookie => Some(CredentialKind::Session),
            Self::Api => Some(CredentialKind::Token),
            Self::Feed => Some(CredentialKind::Feed),
            Self::Code | Self::PageKey => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Claim {
    purpose: TokenPurpose,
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

/// Where a token came from. [`Claim`] is encoded as an array that cannot grow, so this map follows
/// the claim, under the same signature. The first release wrote no such map, and ignores one that
/// it finds.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Provenance {
    voucher: Voucher,
    /// The API token from which a sign-in was created. The sign-in is valid only as long as that
    /// token.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<TokenRef>,
}

pub(crate) struct TokenSigner {
    keyring: Arc<Keyring>,
    /// Makes the key for sign-in codes last only as long as the process, as does the record of
    /// which codes were used.
    process: RandomId,
    used_codes: Mutex<HashMap<RandomId, i64>>,
}

impl TokenSigner {
    pub(crate) fn new(keyring: Arc<Keyring>) -> Self {
        Self { keyring, process: RandomId::generate(), used_codes: Mutex::default() }
    }

    /// Derives the signing key, which except for codes is the same on every collector.
    fn key(&self, authority: &Authority, purpose: TokenPurpose) -> hmac::Key {
        let secret = match purpose {
            TokenPurpose::Code => authority.derive_secret(&format!("codes {}", self.process)),
            _ => authority.derive_secret("tokens"),
        };
        hmac::Key::new(hmac::HMAC_SHA256, &secret)
    }

    pub(crate) fn issue(
        &self,
        purpose: TokenPurpose,
        caller: &Caller,
        settings: &Settings,
        expires: i64,
    ) -> String {
        self.sign(purpose, caller, settings, &caller.new_token(settings, expires))
    }

    /// Returns the secret text of `token`, which must be the caller's.
    pub(crate) fn sign(
        &self,
        purpose: TokenPurpose,
        caller: &Caller,
        settings: &Settings,
        token: &TokenRef,
    ) -> String {
        let Caller { user, is_collectors_root, may_administer, .. } = caller.clone();
        let TokenRef { id, generation, issued, expires, .. } = *token;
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
        let key = self.key(&self.keyring.held(), purpose);
        BASE64.encode([&claim, hmac::sign(&key, &claim).as_ref()].concat())
    }

    fn decode(&self, purpose: TokenPurpose, token: &str) -> Option<(Claim, Provenance)> {
        let token = BASE64.decode(token).ok()?;
        let (signed, signature) = token.split_last_chunk::<{ digest::SHA256_OUTPUT_LEN }>()?;
        let authority = self.keyring.current().ok()?;
        hmac::verify(&self.key(&authority, purpose), signed, signature).ok()?;
        let claim = codec::decode(signed).ok().filter(|claim: &Claim| claim.purpose == purpose)?;
        let provenance = match signed.get(codec::encode_compact(&claim).len()..)? {
            [] => Provenance::default(),
            rest => codec::decode(rest).ok()?,
        };
        Some((claim, provenance))
    }

    /// Returns the settings change that would revoke an API token or a feed token.
    pub(crate) fn revocation(&self, token: &str) -> Option<SettingsChange> {
        let (Claim { user, id, expires, .. }, _) = self
            .decode(TokenPurpose::Api, token)
            .or_else(|| self.decode(TokenPurpose::Feed, token))?;
        Some(SettingsChange::RevokeTokensOf(user.name, Some((id, expires))))
    }

    pub(crate) fn verify(
        &self,
        purpose: TokenPurpose,
        token: &str,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Caller> {
        let (claim, Provenance { voucher, parent }) = self.decode(purpose, token)?;
        let own = claim.reference();
        if !parent.iter().chain([&own]).all(|token| settings.accepts_token(token, now)) {
            return None;
        }
        if purpose == TokenPurpose::Code {
            let mut spent = self.used_codes.lock();
            spent.retain(|_, expires| *expires > now.as_second());
            if spent.insert(claim.id, claim.expires).is_some() {
                return None;
            }
        }
        let Claim { user, is_collectors_root, may_administer, .. } = claim;
        let mut caller = Caller {
            user,
            machine: None,
            is_collectors_root,
            may_administer,
            read_only: purpose != TokenPurpose::Api,
            has_page_key: purpose == TokenPurpose::PageKey,
            voucher,
            token: if purpose == TokenPurpose::Api { Some(own.clone()) } else { parent },
            presented: None,
        };
        caller.presented = purpose.listed_as().map(|kind| caller.credential(kind, own).into());
        Some(caller)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::keys::Rotation;
    use tokio::sync::watch;

    use super::*;

    fn signer(authority: &Authority) -> TokenSigner {
        TokenSigner::new(Keyring::new(authority.clone(), watch::channel(Arc::default()).1).into())
    }

    fn tokens() -> TokenSigner {
        signer(&Authority::generate("c".parse().unwrap()).unwrap())
    }

    #[test]
    fn the_old_key_signs_nothing_valid_once_a_rotation_begins_even_before_the_new_key_arrives() {
        let old = Authority::generate("c".parse().unwrap()).unwrap();
        let new = old.successor().unwrap();
        let (changes, changed) = watch::channel(Arc::<Settings>::default());
        let ours = TokenSigner::new(Keyring::new(old.clone(), changed).into());
        // The holder of the old key can claim any generation.
        let claimed = Settings { token_generation: u64::MAX, ..Settings::default() };
        let accepts = |issuer: &Authority| {
            let caller = Caller::reader(user());
            let token = signer(issuer).issue(TokenPurpose::Api, &caller, &claimed, 200);
            ours.verify(TokenPurpose::Api, &token, &claimed, Timestamp::UNIX_EPOCH).is_some()
        };
        assert!(accepts(&old));
        let mut settings = Settings::default();
        settings.keys.rotation = Some(Rotation {
            revision: Revision::default(),
            began_at: Timestamp::UNIX_EPOCH,
            authority: new.certificate().clone(),
            is_finished: false,
        });
        changes.send_replace(settings.into());
        assert!(!accepts(&old));
        ours.keyring.replace(new.clone().into());
        assert_eq!([&old, &new].map(accepts), [false, true]);
    }

    fn user() -> User {
        User { name: "u1".into(), uid: 1000 }
    }

    #[test]
    fn a_sign_in_expires_with_the_token_that_made_it() {
        let tokens = tokens();
        let settings = Settings::default();
        let check = |purpose, token: &str, second| {
            tokens.verify(purpose, token, &settings, Timestamp::from_second(second).unwrap())
        };
        let token = tokens.issue(TokenPurpose::Api, &Caller::reader(user()), &settings, 200);
        let code = tokens.issue(
            TokenPurpose::Code,
            &check(TokenPurpose::Api, &token, 100).unwrap(),
            &settings,
            900,
        );
        let cookie = tokens.issue(
            TokenPurpose::Cookie,
            &check(TokenPurpose::Code, &code, 100).unwrap(),
            &settings,
            900,
        );
        assert!(check(TokenPurpose::Cookie, &cookie, 199).is_some());
        assert!(check(TokenPurpose::Cookie, &cookie, 200).is_none());
    }

    #[test]
    fn this_release_and_the_first_read_each_others_tokens() {
        let tokens = tokens();
        let settings = Settings::default();
        let new = tokens.issue(TokenPurpose::Api, &Caller::reader(user()), &settings, 200);
        let claim: Claim = codec::decode(&BASE64.decode(new).unwrap()).unwrap();
        let claim = codec::encode_compact(&claim);
        let key = hmac::Key::new(hmac::HMAC_SHA256, &tokens.keyring.held().derive_secret("tokens"));
        let old = BASE64.encode([&claim, hmac::sign(&key, &claim).as_ref()].concat());
        let caller =
            tokens.verify(TokenPurpose::Api, &old, &settings, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!((caller.user, caller.voucher), (user(), Voucher::Unknown));
        assert_eq!(caller.presented.unwrap().kind, CredentialKind::Token);
    }

    #[test]
    fn a_token_is_valid_only_for_its_purpose_time_and_cluster_and_not_if_mutated() {
        let [a, b] = [(); 2].map(|()| Authority::generate("c".parse().unwrap()).unwrap());
        let [ours, peers, theirs] = [&a, &a, &b].map(signer);
        let user = User { name: "u1".into(), uid: 1000 };
        let caller = Caller::reader(user.clone());
        let holder = |tokens: &TokenSigner, purpose, token: &str, generation, second| {
            let now = Timestamp::from_second(second).unwrap();
            tokens
                .verify(
                    purpose,
                    token,
                    &Settings { token_generation: generation, ..Settings::default() },
                    now,
                )
                .map(|caller| caller.user)
        };

        let cookie = ours.issue(TokenPurpose::Cookie, &caller, &Settings::default(), 160);
        assert_eq!(holder(&peers, TokenPurpose::Cookie, &cookie, 0, 100), Some(user.clone()));
        assert_eq!(holder(&ours, TokenPurpose::Api, &cookie, 0, 100), None);
        assert_eq!(holder(&ours, TokenPurpose::Cookie, &cookie, 1, 100), None);
        assert_eq!(holder(&ours, TokenPurpose::Cookie, &cookie, 0, 160), None);
        assert_eq!(holder(&theirs, TokenPurpose::Cookie, &cookie, 0, 100), None);

        let code = ours.issue(TokenPurpose::Code, &caller, &Settings::default(), 160);
        let uses =
            [&ours, &ours, &peers].map(|tokens| holder(tokens, TokenPurpose::Code, &code, 0, 100));
        assert_eq!(uses, [Some(user), None, None]);

        anthill_fuzz::fuzz_text(&[&cookie], |text| {
            let is_taken = holder(&ours, TokenPurpose::Cookie, text, 0, 100).is_some();
            assert_eq!(is_taken, text == cookie);
            is_taken
        });
    }
}
