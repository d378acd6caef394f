//! Who makes a request, on whose word, and whether that makes them an admin.

use std::collections::BTreeSet;

use anthill_collector::look_up_uid;
use anthill_protocol::request::Refusal;
use anthill_protocol::settings::{AdminAction, Settings, TokenRef};
use anthill_protocol::{Name, RandomId, Revision, User, codec};
use anthill_scheduler::Origin;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::Bridge;
use crate::door::forbidden;

/// Who said that the caller is that user. A token keeps the voucher of the request that made it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Voucher {
    /// A collector's machine, or the proxy that a collector is configured to believe.
    Collector,
    /// A node, whose word gives admin rights while that enrolment is marked as trusted.
    Node { name: Name, enrolment: Revision },
    /// A node that was not trusted when the token was made. Marking it later changes nothing.
    UntrustedNode(Name),
    /// The token or the request is from a release that did not record its voucher.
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

    /// The voucher to record in a token that is made now.
    pub(crate) fn for_token(&self, settings: &Settings) -> Self {
        match self {
            Self::Node { name, .. } if !self.is_trusted(settings) => {
                Self::UntrustedNode(name.clone())
            }
            _ => self.clone(),
        }
    }
}

/// Whoever makes a request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    pub(crate) user: User,
    /// The machine that vouches for them, unless a token does.
    pub(crate) machine: Option<Name>,
    pub(crate) is_collectors_root: bool,
    /// False for a token, unless it was made to.
    pub(crate) may_administer: bool,
    /// True for a browser's cookie, which other programs on the same host can also receive.
    pub(crate) read_only: bool,
    /// Whether it may change reservations all the same.
    #[serde(default)]
    pub(crate) may_book: bool,
    #[serde(default)]
    pub(crate) voucher: Voucher,
    /// The API token that the caller showed, or that their sign-in was made with.
    #[serde(default)]
    pub(crate) token: Option<TokenRef>,
}

impl Caller {
    /// A caller who may only read, on this collector's own word.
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

    /// Someone whom the site's proxy has signed in. Like a cookie, that only reads.
    pub fn behind_proxy(name: String) -> Self {
        Self::reader(User::named(name))
    }

    /// A proxy gives only a name, so the uid comes from this machine's user directory.
    pub async fn with_local_uid(mut self) -> Result<Self, Refusal> {
        self.user.uid = look_up_uid(self.name()).await?.unwrap_or(User::UNKNOWN_UID);
        Ok(self)
    }

    pub fn name(&self) -> &str {
        &self.user.name
    }

    pub fn is_same_user(&self, other: &Self) -> bool {
        self.user == other.user
    }

    /// An entry for the admins' log. The client chooses `request`, and history keeps one entry for
    /// each time and id, so the entry's id depends on its text too.
    pub(crate) fn action(&self, request: RandomId, action: String) -> AdminAction {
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

    /// Why a caller whose name is on the list of admins has no admin rights, and what would work.
    fn why_not_admin(&self, settings: &Settings, is_local_cluster: bool) -> Option<String> {
        let User { name, uid } = &self.user;
        if let Some(listed) = settings.admin_uids.get(name).filter(|listed| *listed != uid) {
            return Some(format!(
                "{name} is not an admin with this uid, as the listed {name} has uid {listed}; if \
                 the uid has changed, have an admin run `anthill admin add {name}` again"
            ));
        }
        // A local cluster's nodes are all on its collectors' machine.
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
                "{name} is not an admin with this token or sign-in, which rests on the word of \
                 {node} without `anthill node trust`; make a new one {remedy}"
            ),
            Voucher::Collector | Voucher::Unknown => format!(
                "{name} is not an admin with a token or sign-in from before the upgrade, or \
                 through a collector that has yet to be upgraded; make a new one {remedy}"
            ),
        })
    }
}

/// Whether a job of this user and origin would be an admin's on a trusted node, though its
/// submitter was no admin.
pub(crate) fn would_gain_admin_rights(settings: &Settings, user: &User, origin: Origin) -> bool {
    origin.is_untrusted
        && settings.admins.contains(&user.name)
        && settings.admin_uids.get(&user.name).is_none_or(|uid| *uid == user.uid)
}

/// The nodes on which a job of this user and origin would have rights that its submitter lacked.
pub(crate) fn nodes_closed_to(settings: &Settings, user: &User, origin: Origin) -> BTreeSet<Name> {
    let is_listed = would_gain_admin_rights(settings, user, origin);
    if !is_listed && !origin.is_root_on_collectors {
        return BTreeSet::new();
    }
    let closed = settings.nodes.iter().filter(|(name, node)| {
        settings.collectors.contains_key(name) || is_listed && node.is_trusted
    });
    closed.map(|(name, _)| name.clone()).collect()
}

impl Bridge {
    pub fn is_admin(&self, caller: &Caller) -> bool {
        caller.is_collectors_root
            || self.settings().admins.contains(caller.name())
                && self.why_not_admin(caller).is_none()
    }

    /// For a listed admin who has no admin rights in this request, the reason and the remedy.
    pub(crate) fn why_not_admin(&self, caller: &Caller) -> Option<String> {
        let settings = self.settings();
        if caller.is_collectors_root || !settings.admins.contains(caller.name()) {
            return None;
        }
        caller.why_not_admin(&settings, self.config.declared.is_some())
    }

    /// A listed admin who is refused like any other user is told why that is.
    pub(crate) fn explain_refusal(&self, caller: &Caller, refusal: Refusal) -> Refusal {
        match (refusal, self.why_not_admin(caller)) {
            (Refusal::Forbidden(usual), Some(why)) if usual != why => {
                Refusal::Forbidden(format!("{usual} ({why})"))
            }
            (refusal, _) => refusal,
        }
    }

    pub(crate) fn require_admin(&self, caller: &Caller) -> Result<(), Refusal> {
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
        self.config.declared.is_some()
            || self.settings().nodes.get(name).is_some_and(|node| node.is_trusted)
    }

    /// The nodes on which a job of the caller's would have admin rights that the caller lacks.
    /// Without this, root on any node could get those rights by submitting a job.
    pub(crate) fn nodes_closed_to(&self, caller: &Caller) -> BTreeSet<Name> {
        nodes_closed_to(&self.settings(), &caller.user, self.origin_of(caller))
    }

    /// What to record in a job of the caller's, so that nodes can be closed to it later too.
    pub(crate) fn origin_of(&self, caller: &Caller) -> Origin {
        if self.is_admin(caller) {
            return Origin::default();
        }
        let is_local_cluster = self.config.declared.is_some();
        Origin {
            is_untrusted: !is_local_cluster && !caller.voucher.is_trusted(&self.settings()),
            is_root_on_collectors: [0, self.config.owner_uid].contains(&caller.user.uid),
        }
    }

    /// Refuses to start a process on any of `nodes` that is closed to the caller.
    pub(crate) fn check_nodes_open<'a>(
        &self,
        caller: &Caller,
        mut nodes: impl Iterator<Item = &'a Name>,
    ) -> Result<(), Refusal> {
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
