//! Answers whether a request would be accepted, for advice about a job that has already run.

use anthill_protocol::User;
use anthill_protocol::config::rules::Partition;
use anthill_protocol::config::settings::SchedulerMode;
use anthill_protocol::job::resources::Resources;

use super::admission::check_resources;
use crate::state::Scheduler;

impl Scheduler {
    /// Whether `user` could submit a job with this request, however full the queue is now. A
    /// reservation that has ended is ignored. When Slurm schedules the cluster, only the nodes'
    /// sizes are checked.
    pub fn would_admit(&self, user: &User, requested: &Resources) -> bool {
        if check_resources(requested).is_err() {
            return false;
        }
        if self.scheduling == SchedulerMode::Slurm {
            let size = Resources { features: Default::default(), ..requested.clone() };
            return self.minimum_size(user, &size, &Partition::default()).is_ok();
        }
        let is_open = |&id: &_| self.occurrences_from(id).any(|one| !one.state.is_over());
        match requested.reservation.filter(is_open) {
            Some(id) => self
                .admit_to_reservation(id, user, requested.clone())
                .and_then(|admitted| self.check_limits_in_reservation(user, &admitted, 0))
                .is_ok(),
            None => self.admit_to_partition(user, requested.clone(), 0).is_ok(),
        }
    }
}
