//! The caller of a request, who vouches for them, and what their credential allows.

use anthill_collector::look_up_uid;
use anthill_consensus::state::credentials::Credential;
use anthill_protocol::api::credentials::CredentialKind;
use anthill_protocol::config::settings::{AdminAction, Settings, TokenRef};
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, RandomId, Revision, User};
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// Who asserted the caller's identity. A token keeps the voucher of the request that created it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Voucher {
    /// A collector's machine, or a proxy or OpenID provider that the collector is configured to
    /// trust.
    Collector,
    /// A node. It can confer admin rights only while this enrolment is marked as trusted.
    Node { name: Name, enrolment: Revision },
    /// A node that was not trusted when the token was created. Trusting it later does not affect
    /// the token.
    UntrustedNode(Name),
    /// The token or request comes from a release that did not record its voucher.
    #[default]
    Unknown,
}

impl Voucher {
    pub(super) fn is_trusted(&self, settings: &Settings) -> bool {
        match self {
            Self::Collector => true,
            Self::Node { name, enrolment } => settings
                .nodes
                .get(name)
                .is_some_and(|node| node.is_trusted && node.enrolment == *enrolment),
            Self::UntrustedNode(_) | Self::Unknown => false,
        }
    }

    /// Returns the voucher to record in a token that is created now.
    pub(crate) fn for_token(&self, settings: &Settings) -> Self {
        match self {
            Self::Node { name, .. } if !self.is_trusted(settings) => {
                Self::UntrustedNode(name.clone())
            }
            _ => self.clone(),
        }
    }
}

/// The authenticated user behind a request, and what their credential allows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    pub(crate) user: User,
    /// The machine that vouches for the user, or `None` if they presented a token.
    pub(crate) machine: Option<Name>,
    pub(crate) is_collectors_root: bool,
    /// False for a token, unless it was created with `--admin`.
    pub(crate) may_administer: bool,
    /// True for a browser cookie, which other programs on the same host may also receive.
    pub(crate) read_only: bool,
    /// Whether the caller may make the changes that pages offer, despite being read-only.
    #[serde(rename = "may_book")]
    pub(crate) has_page_key: bool,
    #[serde(default)]
    pub(crate) voucher: Voucher,
    /// The API token that the caller presented, or from which their sign-in was created.
    #[serde(default)]
    pub(crate) token: Option<TokenRef>,
    /// The session, token or feed that came with the request.
    #[serde(default)]
    pub(crate) presented: Option<Box<Credential>>,
}

impl Caller {
    /// Creates a read-only caller for whom this collector itself vouches.
    pub(crate) fn reader(user: User) -> Self {
        Self {
            user,
            machine: None,
            is_collectors_root: false,
            may_administer: false,
            read_only: true,
            has_page_key: false,
            voucher: Voucher::Collector,
            token: None,
            presented: None,
        }
    }

    /// Creates a caller whom the site's proxy has signed in. As with a cookie, the caller is
    /// read-only.
    pub fn behind_proxy(name: String) -> Self {
        Self::reader(User::named(name))
    }

    /// Looks up the caller's uid in this machine's user directory, since a proxy supplies only a
    /// name.
    pub async fn with_local_uid(mut self) -> Result<Self, ApiError> {
        self.user.uid = look_up_uid(self.name()).await?.unwrap_or(User::UNKNOWN_UID);
        Ok(self)
    }

    pub fn name(&self) -> &str {
        &self.user.name
    }

    /// Returns the identity of a new token for the caller. `expires` is in Unix seconds.
    pub(crate) fn new_token(&self, settings: &Settings, expires: i64) -> TokenRef {
        TokenRef {
            user: self.user.name.clone(),
            id: RandomId::generate(),
            generation: settings.token_generation,
            issued: settings.revision,
            expires,
        }
    }

    /// Describes one of the caller's tokens, for the list of their credentials.
    pub(crate) fn credential(&self, kind: CredentialKind, token: TokenRef) -> Credential {
        Credential {
            kind,
            parent: self.token.clone().filter(|parent| *parent != token),
            token,
            uid: self.user.uid,
            may_administer: kind == CredentialKind::Token && self.may_administer,
            description: None,
            created_at: None,
        }
    }

    /// Builds an entry for the admin log. History keeps one entry for each time and id, and the
    /// client chooses `request`. The id therefore also depends on the entry's text, so that a
    /// client cannot hide one action behind another.
    pub(crate) fn admin_action(&self, request: RandomId, action: String) -> AdminAction {
        let hash = digest(&SHA256, &codec::encode(&(request, &action)));
        AdminAction {
            id: RandomId(hash.as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes)),
            at: Timestamp::now(),
            user: self.user.name.clone(),
            machine: self.machine.clone(),
            action,
            admin_uid: None,
        }
    }

    /// Explains why a caller who is listed as an admin has no admin rights, and what would work.
    pub(super) fn why_not_admin(
        &self,
        settings: &Settings,
        is_local_cluster: bool,
    ) -> Option<String> {
        let User { name, uid } = &self.user;
        if let Some(listed) = settings.admin_uids.get(name).filter(|listed| *listed != uid) {
            return Some(format!(
                "{name} is not an admin with this uid: the admin list has {name} with uid \
                 {listed}; if the uid has changed, have an admin run `anthill admin add \
                 {name}` again"
            ));
        }
        // A local cluster's nodes are all on its collectors' machine, so they are trusted.
        if is_local_cluster || self.voucher.is_trusted(settings) {
            return None;
        }
        let remedy = "on a collector's machine or a trusted node";
        Some(match &self.voucher {
            Voucher::Node { name: node, .. } if self.machine.is_some() => format!(
                "{name} is not an admin on {node}, because root there could claim to be anyone; \
                 run this {remedy}, or run `anthill node trust {node}` there first"
            ),
            Voucher::Node { name: node, .. } | Voucher::UntrustedNode(node) => format!(
                "{name} is not an admin with this token or sign-in, which was made on {node} \
                 without `anthill node trust`; make a new one {remedy}"
            ),
            Voucher::Collector | Voucher::Unknown => format!(
                "{name} is not an admin with a token or sign-in from before the upgrade, or \
                 through a collector that has yet to be upgraded; make a new one {remedy}"
            ),
        })
    }
}
