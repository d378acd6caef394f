//! Remembers the sessions that have signed out at this collector, until Raft has revoked them.
//!
//! A revocation needs a quorum. The browser forgets its cookie at once, so it cannot try again.

use std::collections::BTreeMap;

use anthill_protocol::RandomId;
use anthill_protocol::config::settings::TokenRef;
use parking_lot::Mutex;

const MAX_PENDING_PER_USER: usize = 100;

#[derive(Default)]
pub(crate) struct PendingSignOuts(Mutex<BTreeMap<RandomId, TokenRef>>);

impl PendingSignOuts {
    /// Remembers `session` if its user has room for another, and returns whether it did.
    pub(crate) fn add(&self, session: &TokenRef) -> bool {
        let mut pending = self.0.lock();
        let of_user = pending.values().filter(|other| other.user == session.user);
        let has_room = of_user.count() < MAX_PENDING_PER_USER;
        if has_room {
            pending.insert(session.id, session.clone());
        }
        has_room
    }

    pub(crate) fn remove(&self, session: &TokenRef) {
        self.0.lock().remove(&session.id);
    }

    pub(super) fn contains(&self, session: &TokenRef) -> bool {
        self.0.lock().contains_key(&session.id)
    }

    pub(crate) fn all(&self) -> Vec<TokenRef> {
        self.0.lock().values().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hundred_sign_outs_of_each_user_wait_for_a_quorum() {
        let session = |user: &str, id| TokenRef {
            user: user.into(),
            id: RandomId(id),
            generation: 0,
            issued: Default::default(),
            expires: 1,
        };
        let pending = PendingSignOuts::default();
        assert!((1..=100).all(|id| pending.add(&session("u1", id))));
        assert!(!pending.add(&session("u1", 101)) && !pending.contains(&session("u1", 101)));
        assert!(pending.add(&session("u2", 102)));
        pending.remove(&session("u1", 1));
        assert!(pending.add(&session("u1", 101)) && pending.contains(&session("u1", 101)));
    }
}
