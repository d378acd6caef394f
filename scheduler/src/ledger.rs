//! What each user and account holds, and has used.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use anthill_protocol::User;
use anthill_protocol::rules::{Allowance, Held, RulesView, Standing};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Scheduler;

pub(crate) type PayerId = usize;

/// CPU time held, decaying by a half-life. It is exact between changes, so it needs no ticks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decaying {
    cpu_seconds: f64,
    pub(crate) at_ms: i64,
    cpus: i64,
}

impl Decaying {
    pub(crate) fn at(&self, now_ms: i64, half_life_seconds: u64) -> f64 {
        let half_life = half_life_seconds as f64;
        let left = (-((now_ms - self.at_ms).max(0) as f64) / 1000.0 / half_life).exp2();
        self.cpu_seconds * left + self.cpus as f64 * half_life / LN_2 * (1.0 - left)
    }
}

/// One user within one account.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Payer {
    pub(crate) user: String,
    /// `None` while the ledger knows no uid for the name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    uid: Option<u32>,
    pub(crate) account: String,
    pub(crate) queued: u32,
    pub(crate) used: Decaying,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Books {
    pub(crate) held: Held,
    pub(crate) used: Decaying,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub(crate) payers: Vec<Payer>,
    pub(crate) users: BTreeMap<String, Books>,
    pub(crate) accounts: BTreeMap<String, Books>,
    /// The uid that last submitted or booked under each name.
    #[serde(default)]
    pub(crate) uids: BTreeMap<String, u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    pub(crate) noun: &'static str,
    pub(crate) most: u32,
}

/// The limit that one more job, with so many CPUs and GPUs, would pass.
pub(crate) fn limit_in_the_way(held: &Held, of: &Allowance, cpus: u64, gpus: u64) -> Option<Limit> {
    let limits = [
        ("running job", u64::from(held.jobs), 1, of.max_jobs),
        ("CPU", held.cpus, cpus, of.max_cpus),
        ("GPU", held.gpus, gpus, of.max_gpus),
    ];
    limits.into_iter().find_map(|(noun, held, more, most)| {
        Some(Limit { noun, most: most.filter(|&most| more > 0 && held + more > most.into())? })
    })
}

pub(crate) fn take(held: &mut Held, cpus: u64, gpus: u64) {
    *held = Held { jobs: held.jobs + 1, cpus: held.cpus + cpus, gpus: held.gpus + gpus, ..*held };
}

impl Ledger {
    /// Each uid under a name has a fair share of its own. Limits are the name's.
    pub(crate) fn payer(&mut self, user: &User, account: &str) -> PayerId {
        let uid = self.uid_to_charge(user);
        let is_theirs =
            |one: &Payer| one.user == user.name && one.uid == uid && one.account == account;
        self.payers.iter().position(is_theirs).unwrap_or_else(|| {
            self.users.entry(user.name.clone()).or_default();
            self.accounts.entry(account.into()).or_default();
            self.payers.push(Payer {
                user: user.name.clone(),
                uid,
                account: account.into(),
                queued: 0,
                used: Decaying::default(),
            });
            self.payers.len() - 1
        })
    }

    /// Someone who is known only by name is taken for the name's latest holder.
    fn uid_to_charge(&self, user: &User) -> Option<u32> {
        let latest = *self.uids.get(&user.name)?;
        Some(if user.uid == User::UNKNOWN_UID { latest } else { user.uid })
    }

    /// Whether no other uid has taken the user's name since they last submitted or booked.
    pub(crate) fn is_latest_holder(&self, user: &User) -> bool {
        self.uids.get(&user.name).is_none_or(|uid| *uid == user.uid)
    }

    fn books(&mut self, payer: PayerId) -> impl Iterator<Item = &mut Books> {
        let Payer { user, account, .. } = &self.payers[payer];
        self.users.get_mut(user).into_iter().chain(self.accounts.get_mut(account))
    }

    /// Changes what the user holds, and what the account does.
    pub(crate) fn change(&mut self, payer: PayerId, change: impl Fn(&mut Held)) {
        self.books(payer).for_each(|books| change(&mut books.held));
    }

    pub(crate) fn count_queued(&mut self, payer: PayerId, change: i32) {
        let count = |queued: &mut u32| *queued = queued.saturating_add_signed(change);
        count(&mut self.payers[payer].queued);
        self.change(payer, |held| count(&mut held.queued));
    }

    /// From now on, the payer is charged for so many more CPUs, or fewer.
    pub(crate) fn charge(&mut self, payer: PayerId, cpus: i64, now: Timestamp, half_life: u64) {
        let at_ms = now.as_millisecond();
        let charge = |used: &mut Decaying| {
            *used =
                Decaying { cpu_seconds: used.at(at_ms, half_life), at_ms, cpus: used.cpus + cpus }
        };
        charge(&mut self.payers[payer].used);
        self.books(payer).for_each(|books| charge(&mut books.used));
    }

    pub(crate) fn queued(&self) -> usize {
        self.accounts.values().map(|books| books.held.queued as usize).sum()
    }
}

impl Scheduler {
    /// Records who has the name now. What was used or learned before any uid was recorded goes to
    /// the first; a later holder starts afresh.
    pub(crate) fn note_uid(&mut self, user: &User) {
        if user.uid == User::UNKNOWN_UID {
            return;
        }
        match self.ledger.uids.insert(user.name.clone(), user.uid) {
            None => {
                let own = self.ledger.payers.iter_mut().filter(|one| one.user == user.name);
                own.for_each(|one| one.uid = Some(user.uid));
            }
            Some(former) if former != user.uid => self.habits.forget(&user.name),
            Some(_) => {}
        }
    }

    /// The uid that last submitted or booked under the name.
    pub fn latest_uid(&self, name: &str) -> Option<u32> {
        self.ledger.uids.get(name).copied()
    }

    pub fn running_jobs(&self) -> usize {
        self.ledger.accounts.values().map(|books| books.held.jobs as usize).sum()
    }

    /// The usage shown under a name is its latest holder's, or under the viewer's name, their own.
    pub fn rules_view(&self, viewer: &User, now: Timestamp) -> RulesView {
        let half_life = self.rules.policy.half_life_seconds;
        let standings = |all: &BTreeMap<String, Books>| {
            let standing = |Books { held, used }: &Books| Standing {
                held: *held,
                decayed_cpu_seconds: used.at(now.as_millisecond(), half_life).round(),
            };
            all.iter().map(|(name, books)| (name.clone(), standing(books))).collect()
        };
        let accounts = standings(&self.ledger.accounts);
        let mut users: BTreeMap<String, Standing> = standings(&self.ledger.users);
        let mut used = BTreeMap::<&String, f64>::new();
        for payer in &self.ledger.payers {
            let shown_uid = if payer.user == viewer.name {
                self.ledger.uid_to_charge(viewer)
            } else {
                self.latest_uid(&payer.user)
            };
            if payer.uid == shown_uid {
                *used.entry(&payer.user).or_default() +=
                    payer.used.at(now.as_millisecond(), half_life);
            }
        }
        for (name, standing) in &mut users {
            standing.decayed_cpu_seconds = used.get(name).map_or(0.0, |used| used.round());
        }
        RulesView { rules: self.rules.clone(), accounts, users, restriction: None }
    }

    /// What the user holds and may hold, and then the account.
    pub(crate) fn entitlements(&self, user: &str, account: &str) -> [(Held, Allowance); 2] {
        let held = |books: Option<&Books>| books.map(|books| books.held).unwrap_or_default();
        let of_account = self.rules.accounts.get(account).map(|account| account.allowance);
        [
            (held(self.ledger.users.get(user)), self.rules.allowance_of(user)),
            (held(self.ledger.accounts.get(account)), of_account.unwrap_or_default()),
        ]
    }
}
