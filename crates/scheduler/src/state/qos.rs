//! Counts what the jobs of each class of service hold, and which jobs hold each license.

use std::collections::BTreeMap;
use std::fmt;

use anthill_protocol::JobId;
use anthill_protocol::config::qos::{Qos, QosLimits};
use anthill_protocol::config::rules::{HeldResources, Limits};
use anthill_protocol::job::JobRecord;
use serde::{Deserialize, Serialize};

use super::accounting::{Accounting, ExceededLimit, add_job, exceeded_limit};
use super::{Job, Scheduler};

/// The jobs of a class of service that one of its limits counts together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum QosScope {
    Job,
    User,
    Account,
    Total,
}

impl QosScope {
    /// The scopes in the order in which their limits are checked.
    pub(crate) const ALL: [Self; 4] = [Self::Job, Self::User, Self::Account, Self::Total];

    pub(crate) fn limits(self, qos: &Qos) -> Limits {
        let QosLimits { max_jobs, max_cpus, max_gpus, max_queued } = match self {
            Self::Job => {
                QosLimits { max_cpus: qos.max_cpus, max_gpus: qos.max_gpus, ..QosLimits::default() }
            }
            Self::User => qos.per_user,
            Self::Account => qos.per_account,
            Self::Total => qos.total,
        };
        Limits { max_jobs, max_cpus, max_gpus, max_queued, ..Limits::default() }
    }
}

impl fmt::Display for QosScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Job => "for one job",
            Self::User => "for each user",
            Self::Account => "for each account",
            Self::Total => "in all",
        })
    }
}

/// What the unfinished jobs of one class of service hold. Owners without such jobs have no entry.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct QosUsage {
    pub(crate) total: HeldResources,
    users: BTreeMap<String, HeldResources>,
    accounts: BTreeMap<String, HeldResources>,
}

/// The jobs that hold one license, each with its count.
pub(crate) type LicenseHolders = BTreeMap<JobId, u32>;

pub(crate) fn licenses_held(holders: &LicenseHolders) -> u64 {
    holders.values().copied().map(u64::from).sum()
}

impl Accounting {
    /// Returns what the jobs that share a class and a scope with a job of this user and account
    /// hold.
    pub(crate) fn held_in_qos(
        &self,
        qos: &str,
        scope: QosScope,
        (user, account): (&str, &str),
    ) -> HeldResources {
        let held = self.qos.get(qos).and_then(|usage| match scope {
            QosScope::Job => None,
            QosScope::User => usage.users.get(user),
            QosScope::Account => usage.accounts.get(account),
            QosScope::Total => Some(&usage.total),
        });
        held.copied().unwrap_or_default()
    }

    fn update_qos(&mut self, job: &JobRecord, change: impl Fn(&mut HeldResources)) {
        let name = &job.resources.qos;
        if name.is_empty() {
            return;
        }
        let usage = self.qos.entry(name.clone()).or_default();
        let owners =
            [(&mut usage.users, &job.user.name), (&mut usage.accounts, &job.resources.account)];
        for (all, owner) in owners {
            let held = all.entry(owner.clone()).or_default();
            change(held);
            if *held == HeldResources::default() {
                all.remove(owner);
            }
        }
        change(&mut usage.total);
        if usage.total == HeldResources::default() {
            self.qos.remove(name);
        }
    }

    /// Changes the number of unfinished jobs in the job's class of service.
    pub(crate) fn count_queued_in_qos(&mut self, job: &JobRecord, change: i32) {
        self.update_qos(job, |held| held.queued = held.queued.saturating_add_signed(change));
    }

    /// Counts a started attempt in its class of service, and gives it its licenses. The attempt
    /// keeps them while it is suspended, since its frozen programs do not hand them back.
    pub(crate) fn hold_qos_and_licenses(&mut self, job: &Job) {
        self.update_qos(&job.record, |held| add_job(held, job.held_cpus(), job.held_gpus()));
        for (name, &count) in &job.record.resources.licenses {
            self.licenses.entry(name.clone()).or_default().insert(job.record.id, count);
        }
    }

    pub(crate) fn release_qos_and_licenses(&mut self, job: &Job) {
        self.update_qos(&job.record, |held| {
            held.jobs = held.jobs.saturating_sub(1);
            held.cpus = held.cpus.saturating_sub(job.held_cpus());
            held.gpus = held.gpus.saturating_sub(job.held_gpus());
        });
        for name in job.record.resources.licenses.keys() {
            let Some(holders) = self.licenses.get_mut(name) else { continue };
            holders.remove(&job.record.id);
            if holders.is_empty() {
                self.licenses.remove(name);
            }
        }
    }
}

/// Whether a class still allows a job that it admitted earlier, judging by the job's user, account,
/// time limit and nodes.
pub(crate) fn still_admits(qos: &Qos, job: &JobRecord, time_seconds: Option<u64>) -> bool {
    let fits = |most| time_seconds.is_some_and(|seconds| seconds <= most);
    qos.admits(&job.user.name, &job.resources.account)
        && qos.max_time_seconds.is_none_or(fits)
        && qos.max_nodes.is_none_or(|most| job.resources.nodes.unwrap_or(1) <= most)
}

/// Returns the limit of the class that one more job with these CPUs and GPUs would exceed. `held`
/// is asked only about the scopes that have limits.
pub(crate) fn exceeded_qos_limit(
    qos: &Qos,
    (cpus, gpus): (u64, u64),
    held: impl Fn(QosScope) -> HeldResources,
) -> Option<(ExceededLimit, QosScope)> {
    QosScope::ALL.into_iter().find_map(|scope| {
        let limits = Some(scope.limits(qos)).filter(|limits| *limits != Limits::default())?;
        Some((exceeded_limit(&held(scope), &limits, cpus, gpus)?, scope))
    })
}

impl Scheduler {
    /// Returns how many of a license no job holds. This is negative if an admin has lowered the
    /// count below what is in use.
    pub(crate) fn free_licenses(&self, name: &str) -> i64 {
        let count = self.rules.licenses.get(name).map_or(0, |license| license.count);
        i64::from(count) - self.accounting.licenses.get(name).map_or(0, licenses_held) as i64
    }

    /// Whether the job's class and the free licenses let it start now with these CPUs and GPUs.
    pub(crate) fn qos_and_licenses_allow(&self, job: &JobRecord, size: (u64, u64)) -> bool {
        let requested = &job.resources;
        let owners = (job.user.name.as_str(), requested.account.as_str());
        let held = |scope| self.accounting.held_in_qos(&requested.qos, scope, owners);
        let is_allowed = self.rules.qos.get(&requested.qos).is_none_or(|qos| {
            still_admits(qos, job, requested.time_seconds)
                && exceeded_qos_limit(qos, size, held).is_none()
        });
        let mut licenses = requested.licenses.iter();
        is_allowed && licenses.all(|(name, &count)| self.free_licenses(name) >= count.into())
    }
}
