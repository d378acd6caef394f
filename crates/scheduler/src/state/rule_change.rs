//! Validates and applies changes to the queue's policy, partitions, accounts and user limits.

use std::collections::BTreeSet;

use anthill_protocol::config::qos::{License, Qos};
use anthill_protocol::config::rules::{Account, Limits, Partition, QueuePolicy, RuleChange, Rules};
use anthill_protocol::job::resources::MIN_MEMORY_BYTES;
use anthill_protocol::job::time_sharing::{MAX_JOBS_PER_CPU, TimeSharing};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::format_count;

use super::Scheduler;
use super::event::ensure;

const MAX_ENTRIES: usize = 10_000;
const MAX_PARTITIONS: usize = 256;
const MAX_CLASSES: usize = 1000;
const MAX_LICENSES: usize = 1000;
const MAX_MANAGERS: usize = 100;
/// The most members that a manager may give an account.
const MAX_MEMBERS: usize = 10_000;
const MAX_BUDGET_CPU_HOURS: f64 = 1e12;
const MAX_BUDGET_WEIGHT: f64 = 1e6;

fn check_name(name: &str) -> Result<(), ApiError> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
    ensure((1..=64).contains(&name.len()) && name.chars().all(is_plain), || {
        format!("{name:.70?} is not a valid name; a name is 1 to 64 letters, digits, dots, - and _")
    })
}

fn check_limits(limits: &Limits) -> Result<(), ApiError> {
    ensure(limits.shares != Some(0), || "shares must be above zero".into())
}

fn check_user_names(names: &BTreeSet<String>, noun: &str, most: usize) -> Result<(), ApiError> {
    ensure(names.len() <= most, || format!("an account may have at most {most} {noun}s"))?;
    ensure(names.iter().all(|name| is_valid_user_name(name)), || {
        format!("one of the {noun}s' names is not valid")
    })
}

fn check_account(account: &Account) -> Result<(), ApiError> {
    check_limits(&account.allowance)?;
    check_user_names(&account.managers, "manager", MAX_MANAGERS)?;
    let Some(budget) = account.budget else { return Ok(()) };
    ensure((0.0..=MAX_BUDGET_CPU_HOURS).contains(&budget.cpu_hours), || {
        format!("a budget must be from 0 to {MAX_BUDGET_CPU_HOURS:e} CPU-hours")
    })?;
    let weights = [budget.gpu_weight, budget.memory_weight];
    ensure(weights.iter().all(|weight| (0.0..=MAX_BUDGET_WEIGHT).contains(weight)), || {
        format!("a budget's weights must be from 0 to {MAX_BUDGET_WEIGHT}")
    })
}

pub(crate) fn is_valid_user_name(user: &str) -> bool {
    (1..=256).contains(&user.len()) && !user.contains(|c: char| c.is_control() || c.is_whitespace())
}

pub(crate) fn check_policy(policy: &QueuePolicy) -> Result<(), ApiError> {
    let weights = [policy.size_weight, policy.fair_share_weight];
    ensure(weights.iter().all(|weight| (-100.0..=100.0).contains(weight)), || {
        "a weight must be from -100 to 100".into()
    })?;
    ensure(policy.ageing_seconds > 0 && policy.half_life_seconds > 0, || {
        "the ageing time and the half-life must be above zero".into()
    })?;
    let QueuePolicy { warning_seconds, no_show_seconds, reminder_seconds, offer_seconds, .. } =
        *policy;
    let times = [Some(warning_seconds), no_show_seconds, reminder_seconds, Some(offer_seconds)];
    ensure(times.iter().flatten().all(|seconds| (1..=366 * 24 * 3600).contains(seconds)), || {
        "the warning, grace, reminder and offer times must each be from a second to a year".into()
    })
}

impl Scheduler {
    fn check_partition(&self, partition: &Partition) -> Result<(), ApiError> {
        let Partition { default_time_seconds: default, max_time_seconds: most, .. } = partition;
        ensure(default.zip(*most).is_none_or(|(default, most)| default <= most), || {
            "the default time cannot be above the maximum time".into()
        })?;
        ensure(
            partition.default_memory_per_cpu_bytes.is_none_or(|n| n >= MIN_MEMORY_BYTES),
            || "the default memory must be at least 4 MiB".into(),
        )?;
        let TimeSharing { jobs_per_cpu, slice_ms, local_percent, .. } = partition.time_sharing;
        ensure((1..=MAX_JOBS_PER_CPU).contains(&jobs_per_cpu), || {
            format!("from 1 to {MAX_JOBS_PER_CPU} jobs may share a CPU")
        })?;
        ensure((10..=60_000).contains(&slice_ms), || {
            "a time slice must be from 10 ms to a minute".into()
        })?;
        ensure(local_percent <= 90, || "the local share may be at most 90%".into())?;
        self.check_accounts_exist(&partition.accounts)
    }

    fn check_accounts_exist(&self, names: &BTreeSet<String>) -> Result<(), ApiError> {
        let unknown = names.iter().find(|name| !self.rules.accounts.contains_key(*name));
        unknown.map_or(Ok(()), |name| {
            Err(ApiError::Invalid(format!("there is no account {name:.70}")))
        })
    }

    fn check_unused(&self, kind: &str, name: &str, is_known: bool) -> Result<(), ApiError> {
        ensure(is_known, || format!("there is no {kind} {name:.70}"))?;
        let jobs = self.jobs.values().map(|job| &job.record).filter(|job| {
            let requested = &job.resources;
            let is_used = match kind {
                "account" => requested.account == name,
                "partition" => {
                    requested.partition == name
                        || requested.partitions.iter().any(|choice| choice.name == name)
                }
                "license" => requested.licenses.contains_key(name),
                _ => requested.qos == name,
            };
            is_used && !job.state.is_finished() && job.array.is_none()
        });
        let count = jobs.count() as u64;
        ensure(count == 0, || {
            format!("the {kind} {name} still has {}", format_count(count, "unfinished job"))
        })
    }

    fn set_members(&mut self, name: &str, members: BTreeSet<String>) -> Result<(), ApiError> {
        let unknown = || ApiError::Invalid(format!("there is no account {name:.70}"));
        let account = self.rules.accounts.get_mut(name).ok_or_else(unknown)?;
        ensure(!members.is_empty(), || {
            "an account with no members is open to everyone, so only an admin may remove them all"
                .into()
        })?;
        check_user_names(&members, "member", MAX_MEMBERS)?;
        account.added_by_managers.retain(|user| members.contains(user));
        account.added_by_managers.extend(members.difference(&account.users).cloned());
        account.users = members;
        Ok(())
    }

    fn set_qos(&mut self, name: String, qos: Qos) -> Result<(), ApiError> {
        check_name(&name).and(self.check_accounts_exist(&qos.accounts))?;
        let all = &mut self.rules.qos;
        ensure(all.len() < MAX_CLASSES || all.contains_key(&name), || {
            format!("there can be at most {MAX_CLASSES}")
        })?;
        for other in all.values_mut() {
            other.is_default &= !qos.is_default;
        }
        all.insert(name, qos);
        Ok(())
    }

    fn set_license(&mut self, name: String, license: License) -> Result<(), ApiError> {
        // Slurm names a license that its database serves as NAME@SERVER.
        name.splitn(2, '@').try_for_each(check_name)?;
        let all = &mut self.rules.licenses;
        ensure(all.len() < MAX_LICENSES || all.contains_key(&name), || {
            format!("there can be at most {MAX_LICENSES}")
        })?;
        all.insert(name, license);
        Ok(())
    }

    /// An empty scheduler with these rules, on which changes can be tried before they are requested.
    pub fn with_rules(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Makes the changes in order. If one is refused, the rules stay as they were.
    pub(crate) fn change_rules_at_once(
        &mut self,
        changes: Vec<RuleChange>,
    ) -> Result<(), ApiError> {
        let before = self.rules.clone();
        let result = changes.into_iter().try_for_each(|change| self.change_rules(change));
        if result.is_err() {
            self.rules = before;
        }
        result
    }

    pub fn change_rules(&mut self, rule_change: RuleChange) -> Result<(), ApiError> {
        let full = |limit: usize| move || format!("there can be at most {limit}");
        match rule_change {
            RuleChange::Policy(policy) => {
                check_policy(&policy)?;
                self.rules.policy = policy;
            }
            RuleChange::Partition(name, Some(partition)) => {
                check_name(&name).and(self.check_partition(&partition))?;
                let all = &mut self.rules.partitions;
                ensure(
                    all.len() < MAX_PARTITIONS || all.contains_key(&name),
                    full(MAX_PARTITIONS),
                )?;
                let was_default = all.get(&name).is_some_and(|old| old.is_default);
                for other in all.values_mut() {
                    other.is_default &= !partition.is_default;
                }
                let is_default = partition.is_default || was_default;
                all.insert(name, Partition { is_default, ..partition });
            }
            RuleChange::Partition(name, None) => {
                let old = self.rules.partitions.get(&name);
                self.check_unused("partition", &name, old.is_some())?;
                ensure(old.is_some_and(|old| !old.is_default), || {
                    format!("{name} is the default partition; make another the default first")
                })?;
                self.rules.partitions.remove(&name);
            }
            RuleChange::Account(name, Some(account)) => {
                check_name(&name).and(check_account(&account))?;
                let all = &mut self.rules.accounts;
                ensure(all.len() < MAX_ENTRIES || all.contains_key(&name), full(MAX_ENTRIES))?;
                all.insert(name, account);
            }
            RuleChange::Members(name, members) => self.set_members(&name, members)?,
            RuleChange::Account(name, None) => {
                self.check_unused("account", &name, self.rules.accounts.contains_key(&name))?;
                // Refuse to remove an account that a partition lists. Silently dropping the account
                // could leave that list empty, which would open the partition to everyone.
                for (partition, Partition { accounts, .. }) in &self.rules.partitions {
                    ensure(!accounts.contains(&name), || {
                        format!(
                            "the partition {partition} lists {name}; remove it from that \
                             partition first"
                        )
                    })?;
                }
                for (class, Qos { accounts, .. }) in &self.rules.qos {
                    ensure(!accounts.contains(&name), || {
                        format!("the class of service {class} lists {name}; remove it there first")
                    })?;
                }
                self.rules.accounts.remove(&name);
            }
            RuleChange::Qos(name, Some(qos)) => self.set_qos(name, qos)?,
            RuleChange::Qos(name, None) => {
                self.check_unused("class of service", &name, self.rules.qos.contains_key(&name))?;
                self.rules.qos.remove(&name);
            }
            RuleChange::License(name, Some(license)) => self.set_license(name, license)?,
            RuleChange::License(name, None) => {
                self.check_unused("license", &name, self.rules.licenses.contains_key(&name))?;
                self.rules.licenses.remove(&name);
            }
            RuleChange::User(name, Some(limits)) => {
                check_limits(&limits)?;
                ensure((1..=256).contains(&name.len()), || "that is not a valid user name".into())?;
                let all = &mut self.rules.users;
                ensure(all.len() < MAX_ENTRIES || all.contains_key(&name), full(MAX_ENTRIES))?;
                all.insert(name, limits);
            }
            RuleChange::User(name, None) => {
                ensure(self.rules.users.remove(&name).is_some(), || {
                    format!("{name:.70} has no shares or limits of their own")
                })?
            }
        }
        Ok(())
    }
}
