//! Keeps a job off the nodes on which it would have rights that its submitter lacked.
//!
//! Those nodes are excluded at submission. This module excludes the ones that gain such rights
//! later, when a node is trusted, a user is made an admin or a collector is added.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::job::resources::Resources;
use anthill_protocol::{JobId, Name, User};
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::event::{Effect, EventStamp};

/// The rights that a job's user could have elsewhere, but did not have where it was submitted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The job was submitted from a machine that is not trusted to identify admins.
    pub is_untrusted: bool,
    /// The user is not an admin, but would count as root on a collector's machine.
    pub is_root_on_collectors: bool,
}

impl Origin {
    /// Returns the origin that has only the rights that both origins have.
    pub fn merged(self, other: Self) -> Self {
        Self {
            is_untrusted: self.is_untrusted || other.is_untrusted,
            is_root_on_collectors: self.is_root_on_collectors || other.is_root_on_collectors,
        }
    }

    pub(crate) fn is_unrestricted(&self) -> bool {
        *self == Self::default()
    }
}

impl Scheduler {
    /// Adds to each unfinished job's excluded nodes those that `closed_to` returns for it.
    pub fn exclude_nodes(
        &mut self,
        stamp: EventStamp,
        closed_to: impl Fn(&User, Origin) -> BTreeSet<Name>,
    ) -> Vec<Effect> {
        let restricted = self.jobs.values().filter(|job| !job.origin.is_unrestricted());
        let unfinished = restricted.filter(|job| !job.record.state.is_finished());
        let ids: Vec<JobId> = unfinished.map(|job| job.record.id).collect();
        // Tasks that shared one `Resources` also share its replacement. An array's tasks may not
        // all have the same `Resources`, because only waiting tasks move to a reservation's next
        // occurrence.
        let mut replacements = BTreeMap::<JobId, Vec<(Arc<Resources>, Option<_>)>>::new();
        let mut effects = Vec::new();
        for id in ids {
            let job = &self.jobs[&id];
            let wanted = &job.record.resources;
            let known = replacements.entry(id.submission()).or_default();
            let place = known
                .iter()
                .position(|(source, _)| Arc::ptr_eq(source, wanted) || source == wanted);
            let place = place.unwrap_or_else(|| {
                let not_on = &closed_to(&job.record.user, job.origin) | &wanted.not_on;
                let replacement = (not_on != wanted.not_on)
                    .then(|| Arc::new(Resources { not_on, ..Resources::clone(wanted) }));
                known.push((wanted.clone(), replacement));
                known.len() - 1
            });
            let Some(resources) = known[place].1.clone() else { continue };
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.record.resources = resources;
            // An array's task is published only when its own state changes.
            if id.index().is_none() {
                job.record.revision = stamp.revision;
                effects.push(Effect::Publish(id));
            }
        }
        self.jobs.index_changed_jobs();
        effects
    }
}
