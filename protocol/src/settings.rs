//! The cluster's settings, as plain data. Raft decides them; reading them needs no quorum.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alert::{Installed, Reactions, Silence};
use crate::units::{format_count, format_duration};
use crate::{Address, Identity, Name, RandomId, Revision, Role};

const DAY: u64 = 24 * 3600;

/// How long an invitation lasts if its maker does not say. A diskless credential lasts until it is
/// revoked, because its nodes use it at every boot.
pub fn default_invitation_seconds(is_diskless: bool) -> Option<u64> {
    (!is_diskless).then_some(3600)
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub revision: Revision,
    pub collectors: BTreeMap<Name, Collector>,
    pub nodes: BTreeMap<Name, Node>,
    /// Nodes that are no longer enrolled, whose history can still be read.
    pub former_nodes: BTreeSet<Name>,
    pub invitations: BTreeMap<Revision, Invitation>,
    pub admins: BTreeSet<String>,
    /// The uid that each admin had on being listed, where the collector knew it.
    #[serde(default)]
    pub admin_uids: BTreeMap<String, u32>,
    pub policy: Policy,
    /// Tokens signed under any other are void.
    pub token_generation: u64,
    /// By user.
    #[serde(default)]
    pub revocations: BTreeMap<String, Revocations>,
    /// The site's own findings, by kind. Each takes the place of a shipped one of that kind.
    #[serde(default)]
    pub scripts: BTreeMap<String, Arc<str>>,
    #[serde(default)]
    pub reactions: Reactions,
}

/// Which of one user's tokens and sign-ins are void.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Revocations {
    /// All that were made under earlier settings.
    pub before: Revision,
    /// Each with the Unix second at which it expires anyway.
    pub tokens: BTreeMap<RandomId, i64>,
}

impl Revocations {
    fn covers(&self, id: RandomId, issued: Revision) -> bool {
        issued < self.before || self.tokens.contains_key(&id)
    }
}

/// All that a job's porters need to tell whether a token of the job's user has been revoked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RevokedTokens {
    generation: u64,
    of_user: Revocations,
}

impl RevokedTokens {
    pub fn contains(&self, token: &TokenRef) -> bool {
        token.generation < self.generation || self.of_user.covers(token.id, token.issued)
    }
}

/// Identifies a token well enough to tell whether it is still valid. It is no secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenRef {
    pub user: String,
    pub id: RandomId,
    pub generation: u64,
    pub issued: Revision,
    /// A Unix second.
    pub expires: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Collector {
    pub enrolment: Revision,
    pub address: Address,
    /// Where its pages are, without a trailing slash.
    pub url: String,
    /// One that is leaving is nobody's home any more.
    pub leaving: Option<Leaving>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Leaving {
    /// It goes once the others have its vote and its samples, however long that takes.
    HandingOver,
    /// It was out of reach when it was revoked, so nobody waits for its samples.
    Dead,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub enrolment: Revision,
    pub role: Role,
    /// Whether its word that a user is a listed admin gives admin rights. Enrolling again clears it.
    #[serde(default)]
    pub is_trusted: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Invitation {
    /// The machine's name, or for a diskless credential, its own.
    pub name: Name,
    pub role: Role,
    /// Makes it a diskless credential, with which these hosts may join again and again.
    pub hosts: Option<BTreeSet<Name>>,
    /// Whether it may take the place of a machine that is enrolled under the name.
    pub replaces: bool,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub expires_at: Option<Timestamp>,
    pub used: bool,
    /// The token that it was made with, and ends with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub created_with: Option<TokenRef>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Policy {
    pub replicas: usize,
    pub retention_seconds: u64,
    pub rollup_retention_seconds: u64,
    pub node_timeout_seconds: u64,
    pub certificate_lifetime_seconds: u64,
    /// Whether samples are stored. Without them, nodes still report their live state.
    pub history: bool,
    /// Whether users see each other's jobs, though never their scripts or output.
    #[serde(default)]
    pub open_jobs: bool,
    #[serde(default)]
    pub reaction_cap: Cap,
    #[serde(default)]
    pub scheduler: Scheduling,
}

/// What runs the cluster's jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scheduling {
    #[default]
    Builtin,
    /// We follow its jobs, and pass on what is done to them.
    Slurm,
    Off,
}

impl std::fmt::Display for Scheduling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Builtin => "builtin",
            Self::Slurm => "slurm",
            Self::Off => "off",
        })
    }
}

/// How much reactions may take out of service within any one period.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Cap {
    pub nodes: u32,
    pub jobs: u32,
    pub period_seconds: u64,
}

impl Default for Cap {
    fn default() -> Self {
        Self { nodes: 4, jobs: 20, period_seconds: 3600 }
    }
}

impl std::fmt::Display for Cap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (nodes, jobs) = (format_count(self.nodes, "node"), format_count(self.jobs, "job"));
        write!(f, "{nodes} and {jobs} in {}", format_duration(self.period_seconds as f64))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            replicas: 3,
            retention_seconds: 30 * DAY,
            rollup_retention_seconds: 5 * 365 * DAY,
            node_timeout_seconds: 300,
            certificate_lifetime_seconds: 365 * DAY,
            history: true,
            open_jobs: false,
            reaction_cap: Cap::default(),
            scheduler: Scheduling::default(),
        }
    }
}

/// One field of the [`Policy`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    Replicas(usize),
    Retention(u64),
    RollupRetention(u64),
    NodeTimeout(u64),
    CertificateLifetime(u64),
    History(bool),
    OpenJobs(bool),
    ReactionCap(Cap),
    Scheduler(Scheduling),
}

/// What an admin may do to the settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Invite {
        name: Name,
        /// Without one, a node, or what the node that it replaces is.
        role: Option<Role>,
        hosts: Option<BTreeSet<Name>>,
        replaces: bool,
        lifetime_seconds: Option<u64>,
        /// The collector that takes the request fills this in.
        #[serde(default)]
        created_with: Option<TokenRef>,
    },
    /// Sets [`Node::is_trusted`].
    TrustNode(Name, bool),
    RevokeNode(Name),
    /// The collector that takes the request fills in how.
    RevokeCollector(Name, Leaving),
    RevokeInvitation(Name),
    RevokeTokens,
    /// One of the user's, with its expiry, or else all of them.
    RevokeTokensOf(String, Option<(RandomId, i64)>),
    /// A finding. Without a source, removes the site's own, or the reaction of that name.
    Script(String, Option<String>),
    Reaction(String, Installed),
    Silence(Silence),
    EndSilence(u64),
    AddAdmin(String),
    RemoveAdmin(String),
    Set(Setting),
}

/// A line of the admins' log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AdminAction {
    #[schemars(with = "u64")]
    pub id: RandomId,
    #[schemars(with = "crate::Rfc3339")]
    pub at: Timestamp,
    pub user: String,
    /// The machine that vouched for the user, unless a token did.
    pub machine: Option<Name>,
    pub action: String,
    /// The uid of the user whom it made an admin, if the collector knew it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admin_uid: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SettingsView {
    pub policy: Policy,
    pub admins: BTreeSet<String>,
    /// Those that can still be used. Only admins see any.
    pub invitations: Vec<Invitation>,
}

/// The part of the settings that an agent keeps.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub epoch: u64,
    pub collectors: BTreeMap<Name, Address>,
    #[serde(default)]
    pub follows_slurm: bool,
}

/// The collectors in the order that `node` prefers them. Adding or removing one leaves the order
/// of the rest alone. Every release must give the same order.
pub fn rank<'a>(node: &Name, collectors: impl Iterator<Item = &'a Name>) -> Vec<&'a Name> {
    let half = |name: &Name| u64::from(crc32fast::hash(name.as_str().as_bytes()));
    let score = |collector: &Name| {
        // A checksum is linear, so names that differ alike would rank alike without this mixing.
        let mut score = half(node) << 32 | half(collector);
        for factor in [0xff51_afd7_ed55_8ccd_u64, 0xc4ce_b9fe_1a85_ec53] {
            score = (score ^ score >> 33).wrapping_mul(factor);
        }
        score ^ score >> 33
    };
    let mut ranked: Vec<&Name> = collectors.collect();
    ranked.sort_by_cached_key(|collector| Reverse(score(collector)));
    ranked
}

impl Settings {
    /// The collectors that are not leaving.
    pub fn staying(&self) -> impl Iterator<Item = &Name> + Clone {
        self.collectors
            .iter()
            .filter(|(_, collector)| collector.leaving.is_none())
            .map(|(name, _)| name)
    }

    /// The collectors that keep `node`'s samples.
    pub fn homes(&self, node: &Name) -> Vec<&Name> {
        let mut homes = rank(node, self.staying());
        homes.truncate(self.policy.replicas);
        homes
    }

    /// Changes whenever any node's homes might.
    pub fn placement(&self) -> u32 {
        let names: Vec<&Name> = self.staying().collect();
        crc32fast::hash(&crate::codec::encode_compact(&(names, self.policy.replicas)))
    }

    /// On how many collectors' disks history must be before it is safe.
    pub fn safe_copies(&self) -> usize {
        self.collectors.len().min(2)
    }

    pub fn roster(&self) -> Roster {
        let entry = |name: &Name| (name.clone(), self.collectors[name].address.clone());
        Roster {
            epoch: self.revision.epoch,
            collectors: self.staying().map(entry).collect(),
            follows_slurm: self.policy.scheduler == Scheduling::Slurm,
        }
    }

    /// Whether the token has neither expired nor been revoked.
    pub fn accepts_token(&self, token: &TokenRef, now: Timestamp) -> bool {
        let revocations = self.revocations.get(&token.user);
        let is_revoked = revocations.is_some_and(|all| all.covers(token.id, token.issued));
        token.generation >= self.token_generation && now.as_second() < token.expires && !is_revoked
    }

    /// Returns `None` if nothing has been revoked that could be a token of this user's.
    pub fn revoked_tokens_of(&self, user: &str) -> Option<RevokedTokens> {
        let of_user = self.revocations.get(user).cloned().unwrap_or_default();
        let revoked = RevokedTokens { generation: self.token_generation, of_user };
        (revoked != RevokedTokens::default()).then_some(revoked)
    }

    /// Whether the holder of a good certificate still belongs. One that was enrolled after these
    /// settings does: refusing it could keep us from ever hearing of it.
    pub fn admits(&self, peer: &Identity) -> bool {
        let enrolled = match peer.role {
            Role::Guest => return true,
            Role::Job => return false,
            Role::Collector => self.collectors.get(&peer.machine).map(|one| one.enrolment),
            Role::Node | Role::Workstation => self.nodes.get(&peer.machine).map(|n| n.enrolment),
        };
        enrolled == Some(peer.enrolment) || peer.enrolment > self.revision
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_spread_evenly_and_a_lost_collector_moves_only_its_own() {
        let names = |prefix: &str, count: u32| -> Vec<Name> {
            (1..=count).map(|n| format!("{prefix}-{n}").parse().unwrap()).collect()
        };
        let (collectors, mut firsts) = (names("collector", 5), BTreeMap::<&Name, u32>::new());
        for node in names("node", 5000) {
            let mut order = rank(&node, collectors.iter());
            *firsts.entry(order[0]).or_default() += 1;
            order.retain(|name| **name != collectors[4]);
            assert_eq!(rank(&node, collectors[..4].iter()), order);
        }
        assert!(firsts.values().all(|count| (900..1100).contains(count)), "{firsts:?}");
    }
}
