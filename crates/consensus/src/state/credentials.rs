//! Lists the sessions and tokens that have been issued, so that their users can revoke each one.
//!
//! A credential is valid because of its signature, and not because it is listed. Users can
//! therefore sign in without a quorum. The settings say which credentials have been revoked.

use std::collections::BTreeMap;

use anthill_protocol::RandomId;
use anthill_protocol::api::credentials::{CredentialKind, MAX_LISTED_CREDENTIALS};
use anthill_protocol::config::settings::{Settings, TokenRef};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// What is known about a session, token or feed, apart from its secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub kind: CredentialKind,
    pub token: TokenRef,
    /// The API token from which a session was created. The session ends with that token.
    pub parent: Option<TokenRef>,
    pub uid: u32,
    pub may_administer: bool,
    pub description: Option<String>,
    pub created_at: Option<Timestamp>,
}

impl Credential {
    /// The credential's own token, and the one that it depends on.
    pub fn tokens(&self) -> impl Iterator<Item = &TokenRef> {
        self.parent.iter().chain([&self.token])
    }

    pub fn is_valid(&self, settings: &Settings, now: Timestamp) -> bool {
        self.tokens().all(|token| settings.accepts_token(token, now))
    }
}

/// The listed credentials, by user name and id.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CredentialList(BTreeMap<String, BTreeMap<RandomId, Credential>>);

impl CredentialList {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The user's credentials, including those that have ended since the list last grew.
    pub fn of(&self, user: &str) -> impl Iterator<Item = &Credential> + use<'_> {
        self.0.get(user).into_iter().flat_map(BTreeMap::values)
    }

    /// Whether `new` is not yet listed, and its user has room for another of its kind.
    pub fn can_add(&self, new: &Credential, settings: &Settings, now: Timestamp) -> bool {
        let listed = || self.of(&new.token.user);
        let alike = listed().filter(|one| one.kind == new.kind && one.is_valid(settings, now));
        listed().all(|one| one.token.id != new.token.id) && alike.count() < MAX_LISTED_CREDENTIALS
    }

    /// Adds `new` if it can be added, and forgets every credential that has ended.
    pub(super) fn add(&mut self, new: Credential, settings: &Settings, now: Timestamp) {
        self.0.retain(|_, listed| {
            listed.retain(|_, one| one.is_valid(settings, now));
            !listed.is_empty()
        });
        if self.can_add(&new, settings, now) {
            self.0.entry(new.token.user.clone()).or_default().insert(new.token.id, new);
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::Revision;

    use super::*;

    fn credential(user: &str, kind: CredentialKind, id: u64, expires: i64) -> Credential {
        let issued = Revision::default();
        Credential {
            kind,
            token: TokenRef { user: user.into(), id: RandomId(id), generation: 0, issued, expires },
            parent: None,
            uid: 1000,
            may_administer: false,
            description: None,
            created_at: None,
        }
    }

    #[test]
    fn a_hundred_credentials_of_each_kind_are_listed_and_those_that_end_make_room() {
        let mut settings = Settings::default();
        let mut list = CredentialList::default();
        let token = |id| credential("u1", CredentialKind::Token, id, 50);
        let start = Timestamp::UNIX_EPOCH;
        for id in (1..=101).chain([1]) {
            list.add(token(id), &settings, start);
        }
        assert_eq!(list.of("u1").count(), 100);
        assert!(list.can_add(
            &credential("u1", CredentialKind::Session, 101, 50),
            &settings,
            start
        ));

        settings.revocations.entry("u1".into()).or_default().tokens.insert(RandomId(1), 50);
        list.add(token(101), &settings, start);
        assert!(list.of("u1").map(|one| one.token.id.0).eq(2..=101));

        let later = Timestamp::from_second(50).unwrap();
        list.add(credential("u2", CredentialKind::Token, 1, 60), &settings, later);
        assert!(list.0.keys().eq(["u2"]));
    }
}
