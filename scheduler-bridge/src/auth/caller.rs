//! Identifies the caller of a request, who vouches for them, and whether they have admin rights.

use std::collections::BTreeSet;

use anthill_collector::look_up_uid;
use anthill_consensus::state::closed_nodes::nodes_closed_to;
use anthill_protocol::config::settings::{AdminAction, Settings, TokenRef};
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Name, RandomId, Revision, User};
use anthill_scheduler::Origin;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::Bridge;

/// Who asserted the caller's identity. A token keeps the voucher of the request that created it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Voucher {
    /// A collector's machine, or a proxy that the collector is configured to trust.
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
    fn is_trusted(&self, settings: &Settings) -> bool {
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
    /// Whether the caller may change reservations despite being read-only.
    #[serde(default)]
    pub(crate) may_book: bool,
    #[serde(default)]
    pub(crate) voucher: Voucher,
    /// The API token that the caller presented, or from which their sign-in was created.
    #[serde(default)]
    pub(crate) token: Option<TokenRef>,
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
            may_book: false,
            voucher: Voucher::Collector,
            token: None,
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

    pub fn is_same_user(&self, other: &Self) -> bool {
        self.user == other.user
    }

    /// Builds an entry for the admin log. The client chooses `request` and history keeps one entry
    /// per time and id, so the id also depends on the entry's text.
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
    fn why_not_admin(&self, settings: &Settings, is_local_cluster: bool) -> Option<String> {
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

impl Bridge {
    pub fn is_admin(&self, caller: &Caller) -> bool {
        caller.is_collectors_root
            || self.settings().admins.contains(caller.name())
                && self.why_not_admin(caller).is_none()
    }

    /// Returns the reason and the remedy if the caller is a listed admin but has no admin rights in
    /// this request.
    pub(crate) fn why_not_admin(&self, caller: &Caller) -> Option<String> {
        let settings = self.settings();
        if caller.is_collectors_root || !settings.admins.contains(caller.name()) {
            return None;
        }
        caller.why_not_admin(&settings, self.config.static_membership.is_some())
    }

    /// Adds an explanation to a `Forbidden` error for a listed admin who was treated as an ordinary
    /// user.
    pub(crate) fn explain_error(&self, caller: &Caller, error: ApiError) -> ApiError {
        match (error, self.why_not_admin(caller)) {
            (ApiError::Forbidden(usual), Some(why)) if usual != why => {
                ApiError::Forbidden(format!("{usual} ({why})"))
            }
            (error, _) => error,
        }
    }

    pub(crate) fn require_admin(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.is_admin(caller) {
            return Ok(());
        }
        forbidden(self.why_not_admin(caller).unwrap_or_else(|| {
            format!(
                "{} is not an admin; admins are root on a collector's machine, and those that \
                 `anthill admin add` has listed",
                caller.name()
            )
        }))
    }

    pub(crate) fn is_trusted_node(&self, name: &Name) -> bool {
        self.config.static_membership.is_some()
            || self.settings().nodes.get(name).is_some_and(|node| node.is_trusted)
    }

    /// Returns the nodes on which the caller's job would have admin rights that the caller lacks.
    /// Without this restriction, root on any node could gain those rights by submitting a job.
    pub(crate) fn nodes_closed_to(&self, caller: &Caller) -> BTreeSet<Name> {
        nodes_closed_to(&self.settings(), &caller.user, self.origin_of(caller))
    }

    /// What to record in a job of the caller's, so that nodes can be closed to it later too.
    pub(crate) fn origin_of(&self, caller: &Caller) -> Origin {
        if self.is_admin(caller) {
            return Origin::default();
        }
        let is_local_cluster = self.config.static_membership.is_some();
        Origin {
            is_untrusted: !is_local_cluster && !caller.voucher.is_trusted(&self.settings()),
            is_root_on_collectors: [0, self.config.owner_uid].contains(&caller.user.uid),
        }
    }

    /// Rejects starting a process on any of `nodes` that [`Self::nodes_closed_to`] returns.
    pub(crate) fn check_nodes_open<'a>(
        &self,
        caller: &Caller,
        mut nodes: impl Iterator<Item = &'a Name>,
    ) -> Result<(), ApiError> {
        let closed = self.nodes_closed_to(caller);
        match nodes.find(|node| closed.contains(node)) {
            None => Ok(()),
            Some(node) => forbidden(format!(
                "a job of {}'s would have admin rights on {node}, so it must come from a \
                 collector's machine or a trusted node",
                caller.name()
            )),
        }
    }
}
