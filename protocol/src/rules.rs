//! The queue's rules: its policy, partitions, accounts and limits. Admins change them at any time.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::resources::Resources;
use crate::rota::TimeSharing;

/// The partition and the account that a new cluster has.
pub const DEFAULT: &str = "default";
/// The user whose limits hold where a user has none of their own.
pub const EVERYONE: &str = "*";
const DAY: u64 = 24 * 3600;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub policy: QueuePolicy,
    pub partitions: BTreeMap<String, Partition>,
    pub accounts: BTreeMap<String, Account>,
    /// Only those that differ from the rest need be here.
    pub users: BTreeMap<String, Allowance>,
}

impl Default for Rules {
    fn default() -> Self {
        let partition = Partition { is_default: true, ..Partition::default() };
        Self {
            policy: QueuePolicy::default(),
            partitions: [(DEFAULT.into(), partition)].into(),
            accounts: [(DEFAULT.into(), Account::default())].into(),
            users: BTreeMap::new(),
        }
    }
}

impl Rules {
    pub fn allowance_of(&self, user: &str) -> Allowance {
        let [own, all] =
            [user, EVERYONE].map(|name| self.users.get(name).copied().unwrap_or_default());
        Allowance {
            shares: own.shares.or(all.shares),
            max_jobs: own.max_jobs.or(all.max_jobs),
            max_cpus: own.max_cpus.or(all.max_cpus),
            max_gpus: own.max_gpus.or(all.max_gpus),
            max_queued: own.max_queued.or(all.max_queued),
            max_reservations: own.max_reservations.or(all.max_reservations),
            max_reserved_cpu_hours: own.max_reserved_cpu_hours.or(all.max_reserved_cpu_hours),
        }
    }
}

/// A change to the rules. `None` removes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Ruling {
    Policy(QueuePolicy),
    Partition(String, Option<Partition>),
    Account(String, Option<Account>),
    User(String, Option<Allowance>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    /// In order of arrival.
    Fcfs,
    /// The same, with backfill.
    Easy,
    /// By priority, with backfill.
    Default,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct QueuePolicy {
    pub algorithm: Algorithm,
    /// How many doublings of priority a job loses by being twice as large.
    pub size_weight: f64,
    /// And by its owner having used twice as much.
    pub fair_share_weight: f64,
    /// Waiting for this long doubles a job's priority.
    pub ageing_seconds: u64,
    /// After waiting for this long, it goes first.
    pub overdue_seconds: u64,
    pub half_life_seconds: u64,
    /// Whether jobs' kinds steer where they go.
    pub places_by_kind: bool,
    pub enforcement: Enforcement,
    /// From telling an intruder to confining or stopping them.
    pub warning_seconds: u64,
    /// A reservation that nobody has used by then is released.
    pub no_show_seconds: Option<u64>,
    /// Before a reservation's start, and before its end.
    pub reminder_seconds: Option<u64>,
    /// The longest reservation that anyone but an admin may book.
    pub max_reservation_seconds: Option<u64>,
    /// How far ahead theirs may begin.
    pub booking_horizon_seconds: Option<u64>,
    /// How long a framework may keep an offer.
    pub offer_seconds: u64,
}

/// What happens to someone who uses what another has booked, or overstays.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Enforcement {
    #[default]
    Tell,
    Confine,
    Stop,
}

impl Default for QueuePolicy {
    fn default() -> Self {
        Self {
            algorithm: Algorithm::Default,
            size_weight: 1.0,
            fair_share_weight: 1.0,
            ageing_seconds: DAY,
            overdue_seconds: 2 * DAY,
            half_life_seconds: 7 * DAY,
            places_by_kind: true,
            enforcement: Enforcement::Tell,
            warning_seconds: 60,
            no_show_seconds: None,
            reminder_seconds: Some(15 * 60),
            max_reservation_seconds: Some(7 * DAY),
            booking_horizon_seconds: Some(180 * DAY),
            offer_seconds: 30,
        }
    }
}

/// What becomes of a partition's job when one from a higher tier needs its room.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Preemption {
    #[default]
    Off,
    Suspend,
    Requeue,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Partition {
    pub is_default: bool,
    /// Empty means all.
    pub nodes: BTreeSet<Name>,
    /// A higher tier's jobs go first.
    pub tier: i32,
    pub preemption: Preemption,
    pub default_time_seconds: Option<u64>,
    pub default_memory_per_cpu_bytes: Option<u64>,
    pub max_time_seconds: Option<u64>,
    pub max_nodes: Option<u32>,
    pub max_cpus: Option<u32>,
    /// With both empty, it is open to all.
    pub users: BTreeSet<String>,
    pub accounts: BTreeSet<String>,
    pub time_sharing: TimeSharing,
}

impl Partition {
    pub fn has(&self, node: &Name) -> bool {
        self.nodes.is_empty() || self.nodes.contains(node)
    }

    /// Whether a job that was admitted earlier still would be, as far as its user and time go.
    pub fn takes(&self, user: &str, wanted: &Resources) -> bool {
        let fits = |most| wanted.time_seconds.is_some_and(|seconds| seconds <= most);
        self.admits(user, &wanted.account) && self.max_time_seconds.is_none_or(fits)
    }

    /// How a job makes way for a reservation. One with a time limit is planned around instead.
    pub fn yields(&self, time_seconds: Option<u64>) -> Preemption {
        if time_seconds.is_some() { Preemption::Off } else { self.preemption }
    }

    pub fn admits(&self, user: &str, account: &str) -> bool {
        self.users.is_empty() && self.accounts.is_empty()
            || self.users.contains(user)
            || self.accounts.contains(account)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Account {
    /// Empty means anyone.
    pub users: BTreeSet<String>,
    pub allowance: Allowance,
}

/// What a user or an account is entitled to, and may hold at once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Allowance {
    /// One, unless it is set.
    pub shares: Option<u32>,
    pub max_jobs: Option<u32>,
    pub max_cpus: Option<u32>,
    pub max_gpus: Option<u32>,
    /// Running and waiting together.
    pub max_queued: Option<u32>,
    /// These two count what has yet to end.
    pub max_reservations: Option<u32>,
    pub max_reserved_cpu_hours: Option<u32>,
}

/// What a user or an account holds now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Held {
    pub jobs: u32,
    pub cpus: u64,
    pub gpus: u64,
    pub queued: u32,
}

/// With the CPU time that they have held, decayed by the half-life.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Standing {
    pub held: Held,
    pub decayed_cpu_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RulesView {
    pub rules: Rules,
    pub accounts: BTreeMap<String, Standing>,
    /// Only admins see others than themselves.
    pub users: BTreeMap<String, Standing>,
    /// Present if other users' limits and standings have been left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restriction: Option<Restriction>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Restriction {
    /// The one user who is shown.
    pub user: String,
    /// By account, the sum of the shares of its other users.
    pub others_shares: BTreeMap<String, u64>,
}

impl RulesView {
    /// Users need no registration, so these are the ones that the rules name or that have run jobs.
    pub fn known_users(&self) -> BTreeSet<String> {
        let members = self.rules.accounts.values().flat_map(|account| &account.users);
        let all = members.chain(self.rules.users.keys()).chain(self.users.keys());
        all.filter(|name| *name != EVERYONE).cloned().collect()
    }

    /// The sum of the shares of those `users` who may use the account.
    pub fn shares_in(&self, account: &Account, users: &BTreeSet<String>) -> u64 {
        let members =
            users.iter().filter(|it| account.users.is_empty() || account.users.contains(*it));
        members.map(|user| u64::from(self.rules.allowance_of(user).shares.unwrap_or(1))).sum()
    }

    /// Leaves out the limits and the standing of everyone but `user`.
    pub fn restrict_to(&mut self, user: &str) {
        let mut others = self.known_users();
        others.remove(user);
        let accounts = self.rules.accounts.iter();
        let others_shares = accounts
            .map(|(name, account)| (name.clone(), self.shares_in(account, &others)))
            .collect();
        self.restriction = Some(Restriction { user: user.into(), others_shares });
        self.users.retain(|name, _| name == user);
        self.rules.users.retain(|name, _| name == user || name == EVERYONE);
    }
}
