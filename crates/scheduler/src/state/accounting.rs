//! Accounting state: what each user and account holds now, and their past usage.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use anthill_protocol::User;
use anthill_protocol::config::rules::{FairShareUsage, HeldResources, Limits, RulesView};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::charge::Charge;
use super::ledger::Ledger;
use super::qos::{LicenseHolders, QosUsage, licenses_held};
use super::run_times::RunTimeHistory;

pub(crate) type AssociationId = usize;

/// Allocated CPU time that decays with a half-life. The value is computed in closed form between
/// changes, so it needs no periodic updates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DecayingUsage {
    cpu_seconds: f64,
    pub(crate) at_ms: i64,
    cpus: i64,
}

impl DecayingUsage {
    pub(crate) fn at(&self, now_ms: i64, half_life_seconds: u64) -> f64 {
        let half_life = half_life_seconds as f64;
        let left = (-((now_ms - self.at_ms).max(0) as f64) / 1000.0 / half_life).exp2();
        self.cpu_seconds * left + self.cpus as f64 * half_life / LN_2 * (1.0 - left)
    }
}

/// A user within one account, as in Slurm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Association {
    pub(crate) user: String,
    /// `None` until a uid is known for the name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    uid: Option<u32>,
    pub(crate) account: String,
    pub(crate) queued: u32,
    pub(crate) used: DecayingUsage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) run_times: Option<RunTimeHistory>,
}

/// The current holdings and past usage of one user or account.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwnerUsage {
    pub(crate) held: HeldResources,
    pub(crate) used: DecayingUsage,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Accounting {
    #[serde(rename = "payers")]
    pub(crate) associations: Vec<Association>,
    pub(crate) users: BTreeMap<String, OwnerUsage>,
    pub(crate) accounts: BTreeMap<String, OwnerUsage>,
    /// For each user name, the uid that last submitted a job or booked a reservation under it.
    #[serde(default)]
    pub(crate) uids: BTreeMap<String, u32>,
    /// What the jobs of each class of service hold.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) qos: BTreeMap<String, QosUsage>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) licenses: BTreeMap<String, LicenseHolders>,
    /// The ledger of each account that has a budget.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) ledgers: BTreeMap<String, Ledger>,
    /// The history of all associations together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) run_times: Option<RunTimeHistory>,
}

/// A limit that a job would exceed, in the form that messages need.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExceededLimit {
    pub(crate) noun: &'static str,
    pub(crate) max: u32,
}

/// Returns the limit, if any, that one more job with these CPUs and GPUs would exceed.
pub(crate) fn exceeded_limit(
    held: &HeldResources,
    owner_limits: &Limits,
    cpus: u64,
    gpus: u64,
) -> Option<ExceededLimit> {
    let limits = [
        ("running job", u64::from(held.jobs), 1, owner_limits.max_jobs),
        ("CPU", held.cpus, cpus, owner_limits.max_cpus),
        ("GPU", held.gpus, gpus, owner_limits.max_gpus),
    ];
    limits.into_iter().find_map(|(noun, held, more, max)| {
        Some(ExceededLimit { noun, max: max.filter(|&max| more > 0 && held + more > max.into())? })
    })
}

pub(crate) fn add_job(held: &mut HeldResources, cpus: u64, gpus: u64) {
    *held = HeldResources {
        jobs: held.jobs + 1,
        cpus: held.cpus + cpus,
        gpus: held.gpus + gpus,
        ..*held
    };
}

impl Accounting {
    /// Returns the association of a user and an account. Each uid that has used a name has its own
    /// fair share, whereas limits apply to the name.
    pub(crate) fn association(&mut self, user: &User, account: &str) -> AssociationId {
        let uid = self.uid_to_charge(user);
        let is_theirs =
            |one: &Association| one.user == user.name && one.uid == uid && one.account == account;
        self.associations.iter().position(is_theirs).unwrap_or_else(|| {
            self.users.entry(user.name.clone()).or_default();
            self.accounts.entry(account.into()).or_default();
            self.associations.push(Association {
                user: user.name.clone(),
                uid,
                account: account.into(),
                queued: 0,
                used: DecayingUsage::default(),
                run_times: None,
            });
            self.associations.len() - 1
        })
    }

    /// Returns the uid to charge. A user who is known only by name is assumed to be the name's
    /// latest holder.
    fn uid_to_charge(&self, user: &User) -> Option<u32> {
        let latest = *self.uids.get(&user.name)?;
        Some(if user.uid == User::UNKNOWN_UID { latest } else { user.uid })
    }

    /// Whether this user's uid is the one that most recently submitted a job or booked a
    /// reservation under their name.
    pub(crate) fn is_latest_holder(&self, user: &User) -> bool {
        self.uids.get(&user.name).is_none_or(|uid| *uid == user.uid)
    }

    fn owner_usage(&mut self, association: AssociationId) -> impl Iterator<Item = &mut OwnerUsage> {
        let Association { user, account, .. } = &self.associations[association];
        self.users.get_mut(user).into_iter().chain(self.accounts.get_mut(account))
    }

    /// Updates what both the user and the account hold.
    pub(crate) fn update_held(
        &mut self,
        association: AssociationId,
        change: impl Fn(&mut HeldResources),
    ) {
        for owner_usage in self.owner_usage(association) {
            change(&mut owner_usage.held);
        }
    }

    pub(crate) fn count_queued(&mut self, association: AssociationId, change: i32) {
        let count = |queued: &mut u32| *queued = queued.saturating_add_signed(change);
        count(&mut self.associations[association].queued);
        self.update_held(association, |held| count(&mut held.queued));
    }

    /// Changes the number of CPUs that the association is charged for from now on. `cpus` may be
    /// negative.
    pub(crate) fn charge(
        &mut self,
        association: AssociationId,
        cpus: i64,
        now: Timestamp,
        half_life: u64,
    ) {
        let at_ms = now.as_millisecond();
        let charge = |used: &mut DecayingUsage| {
            *used = DecayingUsage {
                cpu_seconds: used.at(at_ms, half_life),
                at_ms,
                cpus: used.cpus + cpus,
            }
        };
        charge(&mut self.associations[association].used);
        for owner_usage in self.owner_usage(association) {
            charge(&mut owner_usage.used);
        }
    }

    /// Corrects past usage as if the charged attempt had ended at `to_ms` instead of `from_ms`.
    pub(crate) fn move_end(
        &mut self,
        charge: &Charge,
        [from_ms, to_ms]: [i64; 2],
        now: Timestamp,
        half_life: u64,
    ) {
        let now_ms = now.as_millisecond();
        let accrued_since = |at_ms| {
            DecayingUsage { cpu_seconds: 0.0, at_ms, cpus: charge.cpus as i64 }
                .at(now_ms, half_life)
        };
        let change = accrued_since(from_ms) - accrued_since(to_ms);
        let correct = |used: &mut DecayingUsage| {
            used.cpu_seconds = (used.at(now_ms, half_life) + change).max(0.0);
            used.at_ms = now_ms;
        };
        correct(&mut self.associations[charge.association].used);
        for owner_usage in self.owner_usage(charge.association) {
            correct(&mut owner_usage.used);
        }
    }

    pub(crate) fn queued(&self) -> usize {
        self.accounts.values().map(|owner_usage| owner_usage.held.queued as usize).sum()
    }
}

impl Scheduler {
    /// Records which uid has the name now. Usage and workload classes from before any uid was
    /// recorded go to the name's first holder, and a later holder starts afresh.
    pub(crate) fn note_uid(&mut self, user: &User) {
        if user.uid == User::UNKNOWN_UID {
            return;
        }
        match self.accounting.uids.insert(user.name.clone(), user.uid) {
            None => {
                let own =
                    self.accounting.associations.iter_mut().filter(|one| one.user == user.name);
                for one in own {
                    one.uid = Some(user.uid);
                }
            }
            Some(former) if former != user.uid => self.workload_classes.forget(&user.name),
            Some(_) => {}
        }
    }

    /// The uid that last submitted a job or booked a reservation under this name.
    pub fn latest_uid(&self, name: &str) -> Option<u32> {
        self.accounting.uids.get(name).copied()
    }

    pub fn running_jobs(&self) -> usize {
        self.accounting.accounts.values().map(|owner_usage| owner_usage.held.jobs as usize).sum()
    }

    /// Builds the view of the rules and usage. Each name shows its latest holder's usage, except
    /// that the viewer's name shows the viewer's own.
    pub fn rules_view(&self, viewer: &User, now: Timestamp) -> RulesView {
        let half_life = self.rules.policy.half_life_seconds;
        let standings = |all: &BTreeMap<String, OwnerUsage>| {
            let standing = |OwnerUsage { held, used }: &OwnerUsage| FairShareUsage {
                held: *held,
                decayed_cpu_seconds: used.at(now.as_millisecond(), half_life).round(),
            };
            all.iter().map(|(name, owner_usage)| (name.clone(), standing(owner_usage))).collect()
        };
        let accounts = standings(&self.accounting.accounts);
        let mut users: BTreeMap<String, FairShareUsage> = standings(&self.accounting.users);
        let mut used = BTreeMap::<&String, f64>::new();
        for association in &self.accounting.associations {
            let shown_uid = if association.user == viewer.name {
                self.accounting.uid_to_charge(viewer)
            } else {
                self.latest_uid(&association.user)
            };
            if association.uid == shown_uid {
                *used.entry(&association.user).or_default() +=
                    association.used.at(now.as_millisecond(), half_life);
            }
        }
        for (name, standing) in &mut users {
            standing.decayed_cpu_seconds = used.get(name).map_or(0.0, |used| used.round());
        }
        let qos = self.accounting.qos.iter().map(|(name, usage)| (name.clone(), usage.total));
        let licenses = self.accounting.licenses.iter();
        let licenses = licenses.map(|(name, holders)| (name.clone(), licenses_held(holders)));
        RulesView {
            rules: self.rules.clone(),
            qos: qos.collect(),
            licenses: licenses.collect(),
            accounts,
            users,
            restriction: None,
        }
    }

    /// Returns the current holdings and the limits of the user, and then of the account.
    pub(crate) fn usage_and_limits(
        &self,
        user: &str,
        account: &str,
    ) -> [(HeldResources, Limits); 2] {
        let held = |owner_usage: Option<&OwnerUsage>| {
            owner_usage.map(|owner_usage| owner_usage.held).unwrap_or_default()
        };
        let of_account = self.rules.accounts.get(account).map(|account| account.allowance);
        [
            (held(self.accounting.users.get(user)), self.rules.limits_of(user)),
            (held(self.accounting.accounts.get(account)), of_account.unwrap_or_default()),
        ]
    }
}
