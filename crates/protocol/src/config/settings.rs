//! The cluster's settings, as plain data. Changes go through Raft, but reading needs no quorum.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keys::{KeyRegistry, RecordedKey};
use crate::alert::{InstalledScript, Reactions, Silence};
use crate::ids::address::Address;
use crate::ids::identity::{Identity, Role};
use crate::ids::{Name, RandomId, Revision};
use crate::units::{format_count, format_duration};

pub use crate::ids::token::{Revocations, RevokedTokens, TokenRef};

const DAY: u64 = 24 * 3600;

/// How long an invitation lasts by default. A diskless credential lasts until it is
/// revoked, because its nodes use it at every boot.
pub fn default_invitation_seconds(is_diskless: bool) -> Option<u64> {
    (!is_diskless).then_some(3600)
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub revision: Revision,
    pub collectors: BTreeMap<Name, CollectorEntry>,
    pub nodes: BTreeMap<Name, NodeEntry>,
    /// Nodes that are no longer enrolled, whose history can still be read.
    pub former_nodes: BTreeSet<Name>,
    pub invitations: BTreeMap<Revision, Invitation>,
    pub admins: BTreeSet<String>,
    /// The uid that each admin had when they were added, if the collector knew it.
    #[serde(default)]
    pub admin_uids: BTreeMap<String, u32>,
    pub policy: Policy,
    /// The current generation of tokens. Tokens from an earlier generation are invalid.
    pub token_generation: u64,
    /// Revoked tokens, by user.
    pub revocations: BTreeMap<String, Revocations>,
    /// The site's own finding scripts, by kind. Each replaces the shipped script of the same kind.
    pub scripts: BTreeMap<String, Arc<str>>,
    pub reactions: Reactions,
    #[serde(default, skip_serializing_if = "KeyRegistry::is_empty")]
    pub keys: KeyRegistry,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CollectorEntry {
    pub enrolment: Revision,
    pub address: Address,
    /// The URL of the collector's web interface, without a trailing slash.
    pub url: String,
    /// Set while the collector is being removed. It is then no longer a replica for any node.
    pub leaving: Option<Departure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// The collector is removed once it has handed over its vote and its samples, however long that
    /// takes.
    HandingOver,
    /// The collector was unreachable when it was revoked, so its samples are not waited for.
    Dead,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct NodeEntry {
    pub enrolment: Revision,
    pub role: Role,
    /// Whether a listed admin has admin rights when this node identifies them. Enrolling the node
    /// again clears this.
    #[serde(default)]
    pub is_trusted: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Invitation {
    /// The machine's name or, for a diskless credential, the credential's own name.
    pub name: Name,
    pub role: Role,
    /// If set, this is a diskless credential, with which these hosts may join repeatedly.
    pub hosts: Option<BTreeSet<Name>>,
    /// Whether the new machine may replace one that is enrolled under the same name.
    pub replaces: bool,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub expires_at: Option<Timestamp>,
    pub used: bool,
    /// The API token that created the invitation. The invitation is valid only as long as that
    /// token.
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
    /// Whether samples are stored. Nodes report their live state either way.
    pub history: bool,
    /// Whether users see each other's jobs, though never their scripts or output.
    pub open_jobs: bool,
    pub reaction_cap: ReactionCap,
    pub scheduler: SchedulerMode,
    #[serde(default)]
    pub weekly_digest: DigestAudience,
}

/// Who is sent the weekly digest by e-mail.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DigestAudience {
    #[default]
    Off,
    /// The managers of the accounts in which jobs ran.
    Managers,
    /// Those managers, and every user who ran a job.
    #[serde(alias = "on")]
    All,
}

impl std::fmt::Display for DigestAudience {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Off => "off",
            Self::Managers => "managers",
            Self::All => "all",
        })
    }
}

/// Which scheduler runs the cluster's jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchedulerMode {
    #[default]
    Builtin,
    /// Slurm runs the jobs. Anthill mirrors them, and forwards actions on them to Slurm.
    Slurm,
    Off,
}

impl std::fmt::Display for SchedulerMode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Builtin => "builtin",
            Self::Slurm => "slurm",
            Self::Off => "off",
        })
    }
}

/// The most nodes and jobs that reactions may take out of service within one period.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct ReactionCap {
    pub nodes: u32,
    pub jobs: u32,
    pub period_seconds: u64,
}

impl Default for ReactionCap {
    fn default() -> Self {
        Self { nodes: 4, jobs: 20, period_seconds: 3600 }
    }
}

impl std::fmt::Display for ReactionCap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let nodes = format_count(self.nodes, "node");
        let jobs = format_count(self.jobs, "job");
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
            reaction_cap: ReactionCap::default(),
            scheduler: SchedulerMode::default(),
            weekly_digest: DigestAudience::default(),
        }
    }
}

/// A new value for one field of the [`Policy`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    Replicas(usize),
    Retention(u64),
    RollupRetention(u64),
    NodeTimeout(u64),
    CertificateLifetime(u64),
    History(bool),
    OpenJobs(bool),
    ReactionCap(ReactionCap),
    Scheduler(SchedulerMode),
    WeeklyDigest(DigestAudience),
}

/// A change that an admin makes to the settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SettingsChange {
    Invite {
        name: Name,
        /// The new machine's role. The default is the role of the node being replaced, or else
        /// [`Role::Node`].
        role: Option<Role>,
        hosts: Option<BTreeSet<Name>>,
        replaces: bool,
        lifetime_seconds: Option<u64>,
        /// The API token that made the request, if any. The collector that receives the request
        /// fills this in.
        #[serde(default)]
        created_with: Option<TokenRef>,
    },
    /// Sets [`NodeEntry::is_trusted`].
    TrustNode(Name, bool),
    RevokeNode(Name),
    /// Removes a collector from the cluster. The collector that receives the request fills in the
    /// [`Departure`].
    RevokeCollector(Name, Departure),
    RevokeInvitation(Name),
    RevokeTokens,
    /// Revokes one of the user's tokens, given with its expiry, or else all of them.
    RevokeTokensOf(String, Option<(RandomId, i64)>),
    /// Installs a finding script. Without a source, removes the site's finding or reaction of that
    /// name.
    Script(String, Option<String>),
    Reaction(String, InstalledScript),
    Silence(Silence),
    EndSilence(u64),
    AddAdmin(String),
    RemoveAdmin(String),
    Set(Setting),
}

/// An entry in the log of admins' actions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AdminAction {
    #[schemars(with = "u64")]
    pub id: RandomId,
    #[schemars(with = "crate::ids::schema::Rfc3339")]
    pub at: Timestamp,
    pub user: String,
    /// The machine that authenticated the user, unless a token was used.
    pub machine: Option<Name>,
    pub action: String,
    /// If the action added an admin, that user's uid, where the collector knew it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admin_uid: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SettingsView {
    pub policy: Policy,
    pub admins: BTreeSet<String>,
    /// The invitations that can still be used. Only admins see them.
    pub invitations: Vec<Invitation>,
}

/// The part of the settings that an agent stores: chiefly the collectors' addresses.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub epoch: u64,
    pub collectors: BTreeMap<Name, Address>,
    pub follows_slurm: bool,
}

/// Orders the collectors by `node`'s preference, using rendezvous hashing. Adding or removing a
/// collector does not reorder the rest. Every release must give the same order.
pub fn rank_collectors<'a>(
    node: &Name,
    collectors: impl Iterator<Item = &'a Name>,
) -> Vec<&'a Name> {
    let half = |name: &Name| u64::from(crc32fast::hash(name.as_str().as_bytes()));
    let score = |collector: &Name| {
        // CRC-32 is linear, so without this mixing, similar names would rank alike.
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
    pub fn active_collectors(&self) -> impl Iterator<Item = &Name> + Clone {
        self.collectors
            .iter()
            .filter(|(_, collector)| collector.leaving.is_none())
            .map(|(name, _)| name)
    }

    /// The collectors that store `node`'s samples.
    pub fn replicas(&self, node: &Name) -> Vec<&Name> {
        let mut replicas = rank_collectors(node, self.active_collectors());
        replicas.truncate(self.policy.replicas);
        replicas
    }

    /// A hash that changes whenever any node's replicas might.
    pub fn placement_hash(&self) -> u32 {
        let names: Vec<&Name> = self.active_collectors().collect();
        crc32fast::hash(&crate::encoding::codec::encode_compact(&(names, self.policy.replicas)))
    }

    /// How many collectors must have data on disk before it counts as safe.
    pub fn safe_copies(&self) -> usize {
        self.collectors.len().min(2)
    }

    pub fn roster(&self) -> Roster {
        let entry = |name: &Name| (name.clone(), self.collectors[name].address.clone());
        Roster {
            epoch: self.revision.epoch,
            collectors: self.active_collectors().map(entry).collect(),
            follows_slurm: self.policy.scheduler == SchedulerMode::Slurm,
        }
    }

    /// Whether the token has neither expired nor been revoked.
    pub fn accepts_token(&self, token: &TokenRef, now: Timestamp) -> bool {
        let revocations = self.revocations.get(&token.user);
        let is_revoked = revocations.is_some_and(|all| all.covers(token.id, token.issued));
        token.generation >= self.token_generation && now.as_second() < token.expires && !is_revoked
    }

    /// The revocations that could apply to this user's tokens, or `None` if there are none.
    pub fn revoked_tokens_of(&self, user: &str) -> Option<RevokedTokens> {
        let of_user = self.revocations.get(user).cloned().unwrap_or_default();
        let revoked = RevokedTokens { generation: self.token_generation, of_user };
        (revoked != RevokedTokens::default()).then_some(revoked)
    }

    /// Every enrolled machine with its role, starting with the collectors.
    pub fn machines(&self) -> impl Iterator<Item = (Role, &Name)> {
        let collectors = self.collectors.keys().map(|name| (Role::Collector, name));
        collectors.chain(self.nodes.iter().map(|(name, node)| (node.role, name)))
    }

    /// The revision that enrolled the machine, if it is enrolled in exactly this role.
    pub fn enrolment_of(&self, role: Role, machine: &Name) -> Option<Revision> {
        if role == Role::Collector {
            return self.collectors.get(machine).map(|collector| collector.enrolment);
        }
        self.nodes.get(machine).filter(|node| node.role == role).map(|node| node.enrolment)
    }

    /// The key that is recorded for the machine's present enrolment.
    pub fn recorded_key(&self, role: Role, machine: &Name) -> Option<&RecordedKey> {
        let enrolment = self.enrolment_of(role, machine)?;
        self.keys.of_role(role).get(machine).filter(|key| key.enrolment == enrolment)
    }

    /// Whether the holder of a valid certificate is still a member. A peer whose enrolment is newer
    /// than these settings is admitted. Rejecting that peer could stop this collector from ever
    /// learning of the enrolment.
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
    fn nodes_spread_evenly_and_losing_a_collector_moves_only_its_nodes() {
        let names = |prefix: &str, count: u32| -> Vec<Name> {
            (1..=count).map(|n| format!("{prefix}-{n}").parse().unwrap()).collect()
        };
        let collectors = names("collector", 5);
        let mut firsts = BTreeMap::<&Name, u32>::new();
        for node in names("node", 5000) {
            let mut order = rank_collectors(&node, collectors.iter());
            *firsts.entry(order[0]).or_default() += 1;
            order.retain(|name| **name != collectors[4]);
            assert_eq!(rank_collectors(&node, collectors[..4].iter()), order);
        }
        assert!(firsts.values().all(|count| (900..1100).contains(count)), "{firsts:?}");
    }
}
