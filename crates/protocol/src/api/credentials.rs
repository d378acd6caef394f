//! The list of a user's sessions, tokens and calendar feeds.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most credentials of one kind that are listed for one user. Any others are still valid.
pub const MAX_LISTED_CREDENTIALS: usize = 100;
/// The limit on the name that a user gives a token.
pub const MAX_TOKEN_NAME_BYTES: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CredentialKind {
    /// A browser's sign-in.
    Session,
    /// A token for the API.
    Token,
    /// A link to the calendar feed.
    Feed,
}

impl fmt::Display for CredentialKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Session => "session",
            Self::Token => "token",
            Self::Feed => "feed",
        })
    }
}

/// A valid session, token or feed. Nothing here is secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CredentialView {
    pub id: String,
    pub kind: CredentialKind,
    /// A session's browser, or a token's name and the machine on which it was made. This is unknown
    /// if the collectors first recorded the credential when it was used, and not when it was made.
    pub description: Option<String>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub created_at: Option<Timestamp>,
    #[schemars(with = "crate::ids::schema::Rfc3339")]
    pub expires_at: Timestamp,
    /// Whether this is a token that was made with `--admin`.
    pub is_admin: bool,
    /// Whether the request for the list was made with this credential.
    pub is_current: bool,
}

/// Returns a warning if `listed` has reached its limit, and so may lack valid credentials.
pub fn full_list_warning(listed: &[CredentialView]) -> Option<String> {
    let count = |kind| listed.iter().filter(|one| one.kind == kind).count();
    let full = listed.iter().find(|one| count(one.kind) >= MAX_LISTED_CREDENTIALS)?;
    Some(format!(
        "Only {MAX_LISTED_CREDENTIALS} {}s are listed, and there may be more. Revoking all of \
         them at once also ends those that are not listed.",
        full.kind
    ))
}
