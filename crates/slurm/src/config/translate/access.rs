//! Expresses who may use a partition or a class.
//!
//! Slurm grants access to an association, which is a user within one account. Anthill's lists name
//! users and accounts, either of which is enough, and two empty lists admit everyone.

use std::collections::{BTreeMap, BTreeSet};

use super::report::{Effect, Report};
use crate::config::database::ROOT;

pub(super) struct Association {
    pub(super) user: String,
    pub(super) account: String,
    /// The only partition that the association is for, if any.
    pub(super) partition: Option<String>,
    pub(super) qos: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Associations {
    pub(super) all: Vec<Association>,
    /// The parent of each account in the dump. The root account has none.
    pub(super) parents: BTreeMap<String, Option<String>>,
    /// The QOS of jobs that name none, unless their association has a default of its own.
    pub(super) default_qos: Option<String>,
}

#[derive(Default)]
pub(super) struct Access {
    pub(super) users: BTreeSet<String>,
    pub(super) accounts: BTreeSet<String>,
}

/// The list that admits nobody in practice, since an empty list would admit everyone.
pub(super) fn only_root() -> BTreeSet<String> {
    [ROOT.into()].into()
}

impl Access {
    pub(super) fn closed() -> Self {
        Self { users: only_root(), accounts: BTreeSet::new() }
    }

    /// Admits exactly these users and accounts, even if there are none.
    pub(super) fn only(users: BTreeSet<String>, accounts: BTreeSet<String>) -> Self {
        if users.is_empty() && accounts.is_empty() {
            Self::closed()
        } else {
            Self { users, accounts }
        }
    }
}

impl Associations {
    pub(super) fn has_dump(&self) -> bool {
        !self.parents.is_empty()
    }

    /// The account and those above it, up to the root.
    pub(super) fn lineage<'a>(&'a self, account: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(account), |name| self.parents.get(*name)?.as_deref())
    }

    /// Whether each user within each account has an association for which `is_allowed` holds.
    pub(super) fn verdicts(
        &self,
        is_allowed: impl Fn(&Association) -> bool,
    ) -> BTreeMap<(&str, &str), bool> {
        let mut verdicts = BTreeMap::<_, bool>::new();
        for one in &self.all {
            *verdicts.entry((one.user.as_str(), one.account.as_str())).or_default() |=
                is_allowed(one);
        }
        verdicts
    }
}

/// Lists the accounts all of whose members are allowed, and the allowed users of other accounts.
pub(super) fn grant(
    verdicts: &BTreeMap<(&str, &str), bool>,
    subject: &str,
    report: &mut Report,
) -> Access {
    let with = |verdict: bool| {
        verdicts.iter().filter(move |(_, one)| **one == verdict).map(|(pair, _)| *pair)
    };
    let (refused_users, refused_accounts): (BTreeSet<&str>, BTreeSet<&str>) = with(false).unzip();
    if refused_users.is_empty() && !verdicts.is_empty() {
        return Access::default();
    }
    let mut users = BTreeSet::<String>::new();
    let mut accounts = BTreeSet::<String>::new();
    for (user, account) in with(true) {
        if refused_accounts.contains(account) {
            users.insert(user.into());
        } else {
            accounts.insert(account.into());
        }
    }
    for user in users.iter().filter(|user| refused_users.contains(user.as_str())) {
        let why = "The user may use it from each of their accounts, and in Slurm only from some.";
        report.note(Effect::Looser, &format!("{subject}, user {user}"), why);
    }
    Access::only(users, accounts)
}
