//! The queue's rules: its policy, partitions, accounts and limits. Admins can change them at any
//! time.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::qos::{License, LicenseUse, Qos};
use crate::ids::{Name, User};
use crate::job::time_sharing::TimeSharing;

/// The name of the partition and the account that a new cluster starts with.
pub const DEFAULT: &str = "default";
/// The pseudo-user whose limits apply where a user has none of their own.
pub const EVERYONE: &str = "*";
const DAY: u64 = 24 * 3600;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub policy: QueuePolicy,
    pub partitions: BTreeMap<String, Partition>,
    pub accounts: BTreeMap<String, Account>,
    /// Limits by user. Only users who differ from the defaults need an entry.
    pub users: BTreeMap<String, Limits>,
    /// The classes of service.
    #[serde(default)]
    pub qos: BTreeMap<String, Qos>,
    #[serde(default)]
    pub licenses: BTreeMap<String, License>,
}

impl Default for Rules {
    fn default() -> Self {
        let partition = Partition { is_default: true, ..Partition::default() };
        Self {
            policy: QueuePolicy::default(),
            partitions: [(DEFAULT.into(), partition)].into(),
            accounts: [(DEFAULT.into(), Account::default())].into(),
            users: BTreeMap::new(),
            qos: BTreeMap::new(),
            licenses: BTreeMap::new(),
        }
    }
}

impl Rules {
    /// Returns the account that is charged for a user's job that names no account. This is the
    /// user's own default, or else the first account in which an admin has listed the user, or else
    /// the cluster's default account. An account to which a manager added the user is chosen only
    /// if the cluster's default account is closed to the user.
    pub fn default_account(&self, user: &str) -> &str {
        let mut own = self.accounts.iter().filter(|(_, one)| one.users.contains(user));
        let listed = own.clone().find(|(_, one)| !one.added_by_managers.contains(user));
        let may_use_default = self.accounts.get(DEFAULT).is_some_and(|one| one.is_open_to(user));
        let preferred = own.clone().find(|(_, one)| one.default_for.contains(user));
        let chosen = preferred.or(listed).or_else(|| own.next().filter(|_| !may_use_default));
        chosen.map_or(DEFAULT, |(name, _)| name)
    }

    pub fn limits_of(&self, user: &str) -> Limits {
        let [own, all] =
            [user, EVERYONE].map(|name| self.users.get(name).copied().unwrap_or_default());
        Limits {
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

/// A change to the rules. `None` removes the named entry.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RuleChange {
    Policy(QueuePolicy),
    Partition(String, Option<Partition>),
    Account(String, Option<Account>),
    /// Replaces an account's members, on behalf of one of its managers.
    Members(String, BTreeSet<String>),
    User(String, Option<Limits>),
    Qos(String, Option<Qos>),
    License(String, Option<License>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    /// In order of arrival.
    Fcfs,
    /// In order of arrival, with backfill.
    Easy,
    /// By priority, with backfill.
    Default,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct QueuePolicy {
    pub algorithm: Algorithm,
    /// How much size lowers priority. With a weight of 1, a job that is twice as large has half the
    /// priority.
    pub size_weight: f64,
    /// How much past usage lowers priority. With a weight of 1, an owner who has used twice as much
    /// has half the priority.
    pub fair_share_weight: f64,
    /// Waiting for this long doubles a job's priority.
    pub ageing_seconds: u64,
    /// A job that has waited this long goes ahead of the jobs that have not.
    pub overdue_seconds: u64,
    pub half_life_seconds: u64,
    /// Whether a job's kind (CPU-, memory-, I/O- or communication-bound) affects its placement.
    pub places_by_kind: bool,
    pub enforcement: Enforcement,
    /// The time between warning a user who violates a reservation and confining or stopping their
    /// processes.
    pub warning_seconds: u64,
    /// A reservation that is still unused this long after its start is released.
    pub no_show_seconds: Option<u64>,
    /// How long before a reservation's start, and before its end, a reminder is sent.
    pub reminder_seconds: Option<u64>,
    /// The longest reservation that a user who is not an admin may book.
    pub max_reservation_seconds: Option<u64>,
    /// How far ahead a reservation may begin, if its booker is not an admin.
    pub booking_horizon_seconds: Option<u64>,
    /// How long a framework may keep an offer.
    pub offer_seconds: u64,
    /// Whether users see each other's unfinished jobs, without their private details.
    pub public_queue: bool,
}

/// What happens to a user who uses resources that another has reserved, or who stays after their
/// own reservation ends.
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
            public_queue: true,
        }
    }
}

/// What happens to a partition's job when a job from a higher tier needs its resources.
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
    /// The partition's nodes. Empty means all nodes.
    pub nodes: BTreeSet<Name>,
    /// The partition's priority tier. Jobs of a higher tier go first.
    pub tier: i32,
    pub preemption: Preemption,
    pub default_time_seconds: Option<u64>,
    pub default_memory_per_cpu_bytes: Option<u64>,
    pub max_time_seconds: Option<u64>,
    pub max_nodes: Option<u32>,
    pub max_cpus: Option<u32>,
    /// The users who may submit. If this and `accounts` are both empty, everyone may.
    pub users: BTreeSet<String>,
    pub accounts: BTreeSet<String>,
    pub time_sharing: TimeSharing,
}

impl Partition {
    pub fn contains(&self, node: &Name) -> bool {
        self.nodes.is_empty() || self.nodes.contains(node)
    }

    /// Whether the partition still allows a job that it admitted earlier, judging by the job's
    /// user, account and time limit.
    pub fn still_admits(&self, user: &str, account: &str, time_seconds: Option<u64>) -> bool {
        let fits = |most| time_seconds.is_some_and(|seconds| seconds <= most);
        self.admits(user, account) && self.max_time_seconds.is_none_or(fits)
    }

    /// How a job is preempted to make way for a reservation. A job with a time limit is never
    /// preempted for a reservation, because reservations are planned around the job's end.
    pub fn preemption_for_reservation(&self, time_seconds: Option<u64>) -> Preemption {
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
    /// The account's members. Empty means anyone.
    pub users: BTreeSet<String>,
    pub allowance: Limits,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
    /// The users who see and may cancel the account's jobs, and who may change its members.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub managers: BTreeSet<String>,
    /// The uid of each manager. The collector looks up any that are left out.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub manager_uids: BTreeMap<String, u32>,
    /// The members whom a manager added. The account does not become their default, since a
    /// manager could otherwise gain the right to see and cancel anyone's next job.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub added_by_managers: BTreeSet<String>,
    /// The members whose jobs are charged to this account unless they name another.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub default_for: BTreeSet<String>,
}

impl Account {
    /// Whether the account has a setting that a daemon of the first release would drop.
    pub fn has_newer_settings(&self) -> bool {
        self.budget.is_some() || !self.managers.is_empty() || !self.default_for.is_empty()
    }

    pub fn is_open_to(&self, user: &str) -> bool {
        self.users.is_empty() || self.users.contains(user)
    }

    /// Whether the user is a manager, and not just someone who has since been given a manager's
    /// name.
    pub fn is_managed_by(&self, user: &User) -> bool {
        self.managers.contains(&user.name) && self.manager_uids.get(&user.name) == Some(&user.uid)
    }
}

/// The fair-share weight of a user or account, and the limits on what it may hold at once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Limits {
    /// The fair-share weight. The default is one.
    pub shares: Option<u32>,
    pub max_jobs: Option<u32>,
    pub max_cpus: Option<u32>,
    pub max_gpus: Option<u32>,
    /// The limit on running and waiting jobs together.
    pub max_queued: Option<u32>,
    /// This and `max_reserved_cpu_hours` count only reservations that have not ended.
    pub max_reservations: Option<u32>,
    pub max_reserved_cpu_hours: Option<u32>,
}

/// What a user or an account holds now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HeldResources {
    pub jobs: u32,
    pub cpus: u64,
    pub gpus: u64,
    pub queued: u32,
}

/// What a user or account holds now, and the CPU time that it has held, decayed by the half-life.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct FairShareUsage {
    pub held: HeldResources,
    pub decayed_cpu_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RulesView {
    pub rules: Rules,
    pub accounts: BTreeMap<String, FairShareUsage>,
    /// Usage by user. Only admins see other users.
    pub users: BTreeMap<String, FairShareUsage>,
    /// What the jobs of each class of service hold. A class without jobs is left out.
    #[serde(default)]
    pub qos: BTreeMap<String, HeldResources>,
    /// How many of each license the jobs hold. A license that none holds is left out.
    #[serde(default)]
    pub licenses: BTreeMap<String, u64>,
    /// Present if other users' limits and usage have been left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restriction: Option<Restriction>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Restriction {
    /// The only user who is shown.
    pub user: String,
    /// For each account, the sum of the fair-share weights of the users who are not shown.
    pub others_shares: BTreeMap<String, u64>,
}

impl RulesView {
    pub fn license_uses(&self) -> impl Iterator<Item = LicenseUse> {
        self.rules.licenses.iter().map(|(name, license)| {
            let count = u64::from(license.count);
            let used = self.licenses.get(name).copied().unwrap_or(0);
            LicenseUse { name: name.clone(), count, used, free: count.saturating_sub(used) }
        })
    }

    /// The users who are named in the rules or have run jobs. There is no other list, because users
    /// need no registration.
    pub fn known_users(&self) -> BTreeSet<String> {
        let members = self.rules.accounts.values().flat_map(|account| &account.users);
        let all = members.chain(self.rules.users.keys()).chain(self.users.keys());
        all.filter(|name| *name != EVERYONE).cloned().collect()
    }

    /// The sum of the shares of those `users` who may use the account.
    pub fn shares_in(&self, account: &Account, users: &BTreeSet<String>) -> u64 {
        let members =
            users.iter().filter(|it| account.users.is_empty() || account.users.contains(*it));
        members.map(|user| u64::from(self.rules.limits_of(user).shares.unwrap_or(1))).sum()
    }

    /// Removes the limits and usage of everyone except `user`.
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
