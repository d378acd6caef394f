//! Tracks what each class of service has left of its limits during a pass.

use std::collections::HashMap;

use anthill_protocol::config::rules::HeldResources;
use anthill_protocol::job::JobRecord;

use super::queue_order::QueueEntry;
use crate::state::accounting::{Accounting, add_job};
use crate::state::qos::{QosScope, exceeded_qos_limit};
use crate::state::wait_reason::WaitReason;

/// A class's name, a scope, and the name of the user or account that the scope refers to.
type Group<'a> = (&'a str, QosScope, &'a str);

fn group(job: &JobRecord, scope: QosScope) -> Group<'_> {
    let owner = match scope {
        QosScope::User => job.user.name.as_str(),
        QosScope::Account => job.resources.account.as_str(),
        QosScope::Job | QosScope::Total => "",
    };
    (&job.resources.qos, scope, owner)
}

pub(super) struct QosLoads<'a> {
    accounting: &'a Accounting,
    /// What each group holds, if this pass has changed that.
    changed: HashMap<Group<'a>, HeldResources>,
}

impl<'a> QosLoads<'a> {
    pub(super) fn new(accounting: &'a Accounting) -> Self {
        Self { accounting, changed: HashMap::new() }
    }

    fn held(&self, job: &JobRecord, scope: QosScope) -> HeldResources {
        let owners = (job.user.name.as_str(), job.resources.account.as_str());
        let committed = || self.accounting.held_in_qos(&job.resources.qos, scope, owners);
        self.changed.get(&group(job, scope)).copied().unwrap_or_else(committed)
    }

    /// Returns the limit of its class that the job would exceed with these CPUs and GPUs.
    pub(super) fn exceeded_limit(
        &self,
        entry: &QueueEntry,
        size: (u64, u64),
    ) -> Option<WaitReason> {
        let held = |scope| self.held(&entry.job.record, scope);
        let (limit, scope) = exceeded_qos_limit(entry.qos?, size, held)?;
        Some(WaitReason::QosLimit(limit, scope))
    }

    fn add_to(&mut self, job: &'a JobRecord, scope: QosScope, (cpus, gpus): (u64, u64)) {
        let mut held = self.held(job, scope);
        add_job(&mut held, cpus, gpus);
        self.changed.insert(group(job, scope), held);
    }

    pub(super) fn add_job(&mut self, entry: &QueueEntry<'a>, size: (u64, u64)) {
        if entry.qos.is_some() {
            for scope in [QosScope::User, QosScope::Account, QosScope::Total] {
                self.add_to(&entry.job.record, scope, size);
            }
        }
    }

    /// Keeps later jobs from taking the part of a limit that this job is waiting for, unless the
    /// job is over the class's limits all by itself.
    pub(super) fn set_aside(&mut self, entry: &QueueEntry<'a>, scope: QosScope, size: (u64, u64)) {
        let alone = |qos| exceeded_qos_limit(qos, size, |_| HeldResources::default());
        if entry.qos.is_some_and(|qos| alone(qos).is_none()) {
            self.add_to(&entry.job.record, scope, size);
        }
    }
}
