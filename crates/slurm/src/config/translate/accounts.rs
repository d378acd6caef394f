//! Translates a dump's associations into accounts and users' limits.
//!
//! Slurm's accounts form a tree, and Anthill's do not. Each account therefore gets what it would
//! have inherited: limits, a budget, coordinators, and its fraction of all the shares.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::config::budget::Budget;
use anthill_protocol::config::qos::NORMAL;
use anthill_protocol::config::rules::{DEFAULT, EVERYONE, Limits};

use super::access::{Association, only_root};
use super::budgets::BudgetTerms;
use super::report::{CLUSTER, Effect, NO_EQUIVALENT, NO_LIMIT};
use super::{Translator, tighter};
use crate::config::database::Record;
use crate::config::setting::{ConfigError, Setting, Settings};

/// How a dump writes `Fairshare=parent`.
const PARENTS_SHARES: &str = "parent 2147483647";
/// The shares of all accounts together, where the tree has several levels.
const TOTAL_SHARES: f64 = 10_000.0;
const DESCRIPTIVE_KEYS: &str = "Description Organization Comment Classification";
const PER_JOB_KEYS: &str = "MaxWallDurationPerJob MaxWall MaxTRESPerJob MaxTRES";

/// What an association passes on to those below it.
#[derive(Clone, Default)]
struct Inherited {
    /// The limits on each user, which a lower association may replace.
    per_user: Limits,
    /// The tightest limits on everything below an association together.
    group: Limits,
    budget: Option<Budget>,
    qos: BTreeSet<String>,
}

/// An account while its members are gathered.
struct Gathered {
    name: String,
    parent: Option<usize>,
    inherited: Inherited,
    /// The account's own settings that limit everything below it together.
    group_settings: Vec<Setting>,
    shares: u32,
    /// The sums of the shares of the users and of the accounts directly below it.
    users_shares: f64,
    accounts_shares: f64,
    users: BTreeSet<String>,
    default_for: BTreeSet<String>,
}

fn tighter_limits(a: Limits, b: Limits) -> Limits {
    Limits {
        max_jobs: tighter(a.max_jobs, b.max_jobs),
        max_cpus: tighter(a.max_cpus, b.max_cpus),
        max_gpus: tighter(a.max_gpus, b.max_gpus),
        max_queued: tighter(a.max_queued, b.max_queued),
        ..a
    }
}

/// Replaces the limits that Slurm has too, and keeps those on reservations.
fn replace_limits(old: &mut Limits, new: Limits) {
    let Limits { max_reservations, max_reserved_cpu_hours, .. } = *old;
    *old = Limits { max_reservations, max_reserved_cpu_hours, ..new };
}

/// Applies a list such as `a,b`, which replaces the inherited one, or `+a,-b`, which changes it.
fn apply_qos_list(qos: &mut BTreeSet<String>, list: &Setting) {
    if list.items().any(|item| !item.starts_with(['+', '-'])) {
        qos.clear();
    }
    for name in list.names() {
        match name.strip_prefix('-') {
            Some(removed) => _ = qos.remove(removed),
            None => _ = qos.insert(name.trim_start_matches('+').into()),
        }
    }
}

/// Each account's shares among all accounts. A tree of one level keeps its numbers.
fn flat_shares(accounts: &[Gathered]) -> Vec<u32> {
    let is_flat = accounts.iter().all(|account| account.parent <= Some(0));
    let below = |account: &Gathered| account.users_shares + account.accounts_shares;
    let total = if is_flat { accounts.first().map_or(0.0, below) } else { TOTAL_SHARES };
    let mut subtrees: Vec<f64> = Vec::new();
    let shares = accounts.iter().map(|account| {
        let subtree = account.parent.map_or(total, |parent| {
            subtrees[parent] * f64::from(account.shares) / below(&accounts[parent])
        });
        subtrees.push(subtree);
        let own =
            if account.accounts_shares > 0.0 { account.users_shares / below(account) } else { 1.0 };
        ((subtree * own).round() as u32).max(1)
    });
    shares.collect()
}

impl Translator<'_> {
    fn take_shares(&mut self, subject: &str, settings: &mut Settings) -> Result<u32, ConfigError> {
        let Some(setting) = settings.take("Fairshare Share Shares") else { return Ok(1) };
        if setting.is(PARENTS_SHARES) || setting.is("0") {
            self.report.add(Effect::Different, subject, &setting, "It gets one share of its own.");
            return Ok(1);
        }
        Ok(setting.count::<u32>()?.unwrap_or(1).max(1))
    }

    /// Takes the settings that accounts and users both have, and applies them to `inherited`.
    fn take_limits(
        &mut self,
        subject: &str,
        settings: &mut Settings,
        inherited: &mut Inherited,
    ) -> Result<(), ConfigError> {
        let per_user = &mut inherited.per_user;
        per_user.max_jobs = settings.take_count("MaxJobs")?.or(per_user.max_jobs);
        per_user.max_queued =
            settings.take_count("MaxSubmitJobs MaxSubmit")?.or(per_user.max_queued);
        let [max_cpus, max_gpus] = self.report.take_resources(
            subject,
            settings.take("GrpTRES").as_ref(),
            ["cpu", "gres/gpu"],
        )?;
        let group = Limits {
            max_jobs: settings.take_count("GrpJobs")?,
            max_queued: settings.take_count("GrpSubmitJobs GrpSubmit")?,
            max_cpus,
            max_gpus,
            ..Limits::default()
        };
        inherited.group = tighter_limits(inherited.group, group);
        if let Some(list) = settings.take("QOS QOSLevel") {
            apply_qos_list(&mut inherited.qos, &list);
        }
        Ok(())
    }

    fn report_rest_of_association(&mut self, subject: &str, settings: Settings) {
        let default_qos = self.associations.default_qos.as_deref().unwrap_or(NORMAL);
        for setting in settings.0.iter().filter(|setting| !setting.is_unlimited()) {
            let (effect, why) = if setting.is_named(DESCRIPTIVE_KEYS) {
                continue;
            } else if setting.is_named("DefaultQOS") {
                if setting.value.eq_ignore_ascii_case(default_qos) {
                    continue;
                }
                let why =
                    "A job without --qos gets the cluster's default class, if that is open to it.";
                (Effect::Different, why)
            } else if setting.is_named("Priority DefaultWCKey WCKeys") {
                (Effect::Different, NO_EQUIVALENT)
            } else if setting.is_named(PER_JOB_KEYS) {
                (Effect::Looser, "Only a partition or a class can limit the size of one job.")
            } else {
                (Effect::Looser, NO_LIMIT)
            };
            self.report.add(effect, subject, setting, why);
        }
    }

    fn gather_accounts(
        &mut self,
        records: Vec<Record>,
        terms: &BudgetTerms,
    ) -> Result<Vec<Gathered>, ConfigError> {
        let mut accounts: Vec<Gathered> = Vec::new();
        for Record { name, parent, mut settings } in records {
            let subject = parent.map_or(CLUSTER.into(), |_| format!("account {name}"));
            let mut inherited = match parent {
                Some(parent) => accounts[parent].inherited.clone(),
                None => {
                    let default = settings.take("DefaultQOS");
                    self.associations.default_qos = default.map(|qos| qos.value.to_lowercase());
                    Inherited { qos: [NORMAL.into()].into(), ..Inherited::default() }
                }
            };
            let is_of_group = |setting: &&Setting| {
                setting.is_named("GrpJobs GrpSubmitJobs GrpSubmit GrpTRES GrpTRESMins")
            };
            let group_settings = settings.0.iter().filter(is_of_group).cloned().collect();
            self.take_limits(&subject, &mut settings, &mut inherited)?;
            let budgets = [self.take_budget(&subject, &mut settings, terms)?, inherited.budget];
            inherited.budget =
                budgets.into_iter().flatten().min_by(|a, b| a.cpu_hours.total_cmp(&b.cpu_hours));
            let shares = self.take_shares(&subject, &mut settings)?;
            self.report_rest_of_association(&subject, settings);
            if let Some(parent) = parent {
                accounts[parent].accounts_shares += f64::from(shares);
            }
            let parent_name = parent.map(|parent| accounts[parent].name.clone());
            self.associations.parents.insert(name.clone(), parent_name);
            accounts.push(Gathered {
                name,
                parent,
                inherited,
                group_settings,
                shares,
                users_shares: 0.0,
                accounts_shares: 0.0,
                users: BTreeSet::new(),
                default_for: BTreeSet::new(),
            });
        }
        Ok(accounts)
    }

    /// Adds a user to an account, and returns the user's limits there. Returns `None` if a limit of
    /// zero disables the association.
    fn add_member(
        &mut self,
        user: &str,
        mut settings: Settings,
        account: &mut Gathered,
    ) -> Result<Option<Limits>, ConfigError> {
        let subject = format!("user {user} in {}", account.name);
        let mut own = Inherited { group: Limits::default(), ..account.inherited.clone() };
        self.take_limits(&subject, &mut settings, &mut own)?;
        let shares = self.take_shares(&subject, &mut settings)?;
        let partition = settings.take("Partition").map(|name| name.value.to_lowercase());
        let default = settings.take("DefaultAccount");
        self.report_rest_of_association(&subject, settings);
        let limits = tighter_limits(own.per_user, own.group);
        // A user's limits apply in all their accounts, so this zero would stop them everywhere.
        if [limits.max_jobs, limits.max_queued, limits.max_cpus].contains(&Some(0)) {
            let why = "The association may run no job, so it is left out.";
            self.report.note(Effect::Different, &subject, why);
            return Ok(None);
        }
        account.users_shares += f64::from(shares);
        account.users.insert(user.into());
        if default.is_some_and(|name| name.value.to_lowercase() == account.name) {
            account.default_for.insert(user.into());
        }
        let association = Association {
            user: user.into(),
            account: account.name.clone(),
            partition,
            qos: own.qos,
        };
        self.associations.all.push(association);
        Ok(Some(Limits { shares: Some(shares).filter(|shares| *shares != 1), ..limits }))
    }

    /// Gives each user the tightest limits of their associations.
    fn set_users_limits(&mut self, everyone: Limits, users: BTreeMap<String, Vec<Limits>>) {
        let mut set = |name: &str, limits: Limits| {
            if limits != Limits::default() || self.rules.users.contains_key(name) {
                replace_limits(self.rules.users.entry(name.into()).or_default(), limits);
            }
        };
        set(EVERYONE, everyone);
        for (user, all) in users {
            let subject = format!("user {user}");
            let limits = all.iter().copied().reduce(tighter_limits).unwrap_or_default();
            let shares = all.iter().map(|one| one.shares).max().flatten();
            if all.len() > 1 && (Limits { shares: None, ..limits }) != Limits::default() {
                let why = "The tightest limits of the user's associations apply to all their jobs together.";
                self.report.note(Effect::Stricter, &subject, why);
            }
            if all.iter().any(|one| one.shares != shares) {
                let why = "The user has their highest number of shares in each of their accounts.";
                self.report.note(Effect::Different, &subject, why);
            }
            let limits = Limits { shares, ..limits };
            set(&user, if limits == everyone { Limits::default() } else { limits });
        }
    }

    /// Reports the limits that several accounts shared, and now each have in full.
    fn report_shared_limits(&mut self, accounts: &[Gathered]) {
        let mut in_use =
            Vec::from_iter(accounts.iter().map(|one| usize::from(!one.users.is_empty())));
        for (index, account) in accounts.iter().enumerate().rev() {
            for setting in account.group_settings.iter().filter(|_| in_use[index] > 1) {
                let why = "Each account below it gets the whole limit, instead of sharing it.";
                self.report.add(Effect::Looser, &format!("account {}", account.name), setting, why);
            }
            if let Some(parent) = account.parent {
                in_use[parent] += in_use[index];
            }
        }
        if accounts.iter().any(|account| account.parent > Some(0)) {
            let why = "Accounts have no parents. Each gets its fraction of 10,000 shares.";
            self.report.note(Effect::Different, CLUSTER, why);
        }
    }

    /// Removes and reports the coordinators who are not users, since a manager must be one.
    fn drop_unknown_coordinators(&mut self, coordinators: &mut BTreeMap<String, BTreeSet<String>>) {
        let mut unknown: BTreeSet<String> = coordinators.values().flatten().cloned().collect();
        unknown.retain(|name| !(self.target.is_user)(name));
        for names in coordinators.values_mut() {
            names.retain(|name| !unknown.contains(name));
        }
        for name in unknown {
            let why = "There is no such user, so this coordinator does not become a manager.";
            self.report.note(Effect::Stricter, &format!("user {name}"), why);
        }
    }

    pub(super) fn accounts(
        &mut self,
        accounts: Vec<Record>,
        users: Vec<Record>,
        terms: &BudgetTerms,
    ) -> Result<(), ConfigError> {
        let mut accounts = self.gather_accounts(accounts, terms)?;
        let Some(everyone) = accounts.first().map(|root| root.inherited.per_user) else {
            return Ok(());
        };
        let mut limits = BTreeMap::<String, Vec<Limits>>::new();
        let mut coordinators = BTreeMap::<String, BTreeSet<String>>::new();
        let mut admins = BTreeMap::new();
        for Record { name, parent, mut settings } in users {
            for account in settings.take("Coordinator").iter().flat_map(Setting::names) {
                coordinators.entry(account).or_default().insert(name.clone());
            }
            let level =
                settings.take("AdminLevel").filter(|level| !level.is("none") && name != "root");
            admins.extend(level.map(|level| (format!("user {name}"), level)));
            if let Some(own) =
                self.add_member(&name, settings, &mut accounts[parent.unwrap_or(0)])?
            {
                limits.entry(name).or_default().push(own);
            }
        }
        for (subject, level) in admins {
            self.report.add(
                Effect::Stricter,
                &subject,
                &level,
                "Add admins with `anthill admin add`.",
            );
        }
        self.drop_unknown_coordinators(&mut coordinators);
        self.set_users_limits(everyone, limits);
        self.report_shared_limits(&accounts);
        let shares = flat_shares(&accounts);
        for (Gathered { name, inherited, users, default_for, .. }, shares) in
            accounts.into_iter().zip(shares)
        {
            let above = self.associations.lineage(&name).filter_map(|name| coordinators.get(name));
            let managers: BTreeSet<String> = above.flatten().cloned().collect();
            let account = self.rules.accounts.entry(name).or_default();
            account.users = if users.is_empty() { only_root() } else { users };
            account.default_for = default_for;
            account.added_by_managers.clear();
            account.manager_uids.retain(|name, _| managers.contains(name));
            account.managers = managers;
            account.budget = inherited.budget;
            let shares = Some(shares).filter(|shares| *shares != 1);
            replace_limits(&mut account.allowance, Limits { shares, ..inherited.group });
        }
        Ok(())
    }

    /// Closes the account `default` if Slurm refused users who have no association.
    pub(super) fn enforcement(&mut self) {
        let has_dump = self.associations.has_dump();
        let Some(global) = &mut self.global else {
            let why = "Without slurm.conf, the account `default` stays open to users who have no association.";
            return self.report.note(Effect::Looser, CLUSTER, why);
        };
        let enforce = global.take("AccountingStorageEnforce");
        let has = |values| enforce.as_ref().is_some_and(|setting| setting.has(values));
        if has_dump && !(has("all limits safe 2") && has("all qos")) {
            let why = "AccountingStorageEnforce lacks limits or qos, but Anthill enforces all that it imports.";
            self.report.note(Effect::Stricter, CLUSTER, why);
        }
        let Some(enforce) =
            enforce.filter(|one| one.has("all associations limits qos safe wckeys 1 2"))
        else {
            return;
        };
        if enforce.has("all wckeys") {
            self.report.add(Effect::Looser, CLUSTER, &enforce, "A job needs no WCKey.");
        }
        if !has_dump {
            let why = "Without a file from `sacctmgr dump`, anyone may run jobs, and no association has limits.";
            return self.report.add(Effect::Looser, CLUSTER, &enforce, why);
        }
        for (name, account) in &mut self.rules.accounts {
            if name == DEFAULT && account.users.is_empty() {
                account.users = only_root();
            } else if !self.associations.parents.contains_key(name) && account.users != only_root()
            {
                let why = "The dump does not have this account, which is left as it is.";
                self.report.note(Effect::Looser, &format!("account {name}"), why);
            }
        }
    }
}
