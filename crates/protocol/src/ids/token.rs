//! Identifies users' tokens, and records which of them have been revoked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{RandomId, Revision};

/// Which of one user's tokens and sign-ins have been revoked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Revocations {
    /// Every token that was issued before this revision is revoked.
    pub before: Revision,
    /// Individually revoked tokens, each with the Unix second at which it expires.
    pub tokens: BTreeMap<RandomId, i64>,
}

impl Revocations {
    pub(crate) fn covers(&self, id: RandomId, issued: Revision) -> bool {
        issued < self.before || self.tokens.contains_key(&id)
    }
}

/// What a job's step daemons need to check whether a token of the job's user has been revoked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RevokedTokens {
    pub(crate) generation: u64,
    pub(crate) of_user: Revocations,
}

impl RevokedTokens {
    pub fn contains(&self, token: &TokenRef) -> bool {
        token.generation < self.generation || self.of_user.covers(token.id, token.issued)
    }
}

/// Enough of a token to check whether it is still valid. This is not secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenRef {
    pub user: String,
    pub id: RandomId,
    pub generation: u64,
    pub issued: Revision,
    /// The expiry, in Unix seconds.
    pub expires: i64,
}
