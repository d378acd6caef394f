//! Admits a job to its class of service, and checks the licenses that it asks for.

use anthill_protocol::User;
use anthill_protocol::config::qos::{NORMAL, Qos};
use anthill_protocol::config::rules::HeldResources;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::{format_count, format_duration};

use super::admission::{JobSize, format_names};
use crate::state::Scheduler;
use crate::state::demand::Demand;
use crate::state::event::ensure;
use crate::state::qos::{QosScope, exceeded_qos_limit};

impl Scheduler {
    /// Resolves a job's class of service, which is empty if the job gets none. A job that names
    /// none gets the default class or, if that is closed to it, the first that lists its user or
    /// account.
    pub(super) fn qos_for(&self, user: &str, requested: &Resources) -> Result<String, ApiError> {
        let all = &self.rules.qos;
        let Resources { qos: named, account, .. } = requested;
        let is_open = |(_, qos): &(&String, &Qos)| qos.admits(user, account);
        let meant = match all.get_key_value(named) {
            None if named.is_empty() || named == NORMAL => {
                let Some(default) = all.iter().find(|(_, qos)| qos.is_default) else {
                    return Ok(String::new());
                };
                let own = || all.iter().find(|(_, qos)| qos.lists(user, account));
                Some(default).filter(is_open).or_else(own).or(Some(default))
            }
            found => found,
        };
        let why = match meant {
            Some(meant) if is_open(&meant) => return Ok(meant.0.clone()),
            Some((name, _)) => {
                format!("the class of service {name} is closed to {user} in the account {account}")
            }
            None => format!("there is no class of service {named:.70}"),
        };
        let open = format_names(all.iter().filter(is_open).map(|(name, _)| name));
        Err(ApiError::Invalid(format!(
            "{why}; the classes open to this user and account are: {open}"
        )))
    }

    /// Returns the longest time limit that the job's class allows.
    pub(super) fn max_time_in_qos(&self, requested: &Resources) -> Option<u64> {
        self.rules.qos.get(&requested.qos)?.max_time_seconds
    }

    /// Checks that `count` more jobs of at least this size could ever run in their class.
    pub(super) fn check_qos_limits(
        &self,
        user: &User,
        requested: &Resources,
        least: JobSize,
        count: u32,
    ) -> Result<(), ApiError> {
        let name = &requested.qos;
        let Some(qos) = self.rules.qos.get(name) else { return Ok(()) };
        let at_most = |limit: String, scope: QosScope| {
            format!("the class of service {name} allows at most {limit} {scope}")
        };
        if let Some(most) = qos.max_time_seconds {
            ensure(requested.time_seconds.is_some_and(|seconds| seconds <= most), || {
                at_most(format_duration(most as f64), QosScope::Job)
            })?;
        }
        if let Some(most) = qos.max_nodes {
            ensure(least.nodes <= most, || at_most(format_count(most, "node"), QosScope::Job))?;
        }
        let size = (least.cpus, u64::from(least.nodes) * u64::from(requested.gpus));
        if let Some((limit, scope)) = exceeded_qos_limit(qos, size, |_| HeldResources::default()) {
            return Err(ApiError::Invalid(at_most(format_count(limit.max, limit.noun), scope)));
        }
        QosScope::ALL.into_iter().try_for_each(|scope| {
            let Some(most) = scope.limits(qos).max_queued else { return Ok(()) };
            let held = self.accounting.held_in_qos(name, scope, (&user.name, &requested.account));
            ensure(count == 0 || held.queued + count <= most, || {
                at_most(format_count(most, "unfinished job"), scope)
            })
        })
    }

    /// Applies the class of service to `count` jobs that have been admitted to a reservation. Jobs
    /// in a maintenance reservation have no limits, and so get no class.
    pub(super) fn admit_to_qos_in_reservation(
        &self,
        user: &User,
        mut requested: Resources,
        count: u32,
    ) -> Result<Resources, ApiError> {
        let Some(one) = requested.reservation.and_then(|id| self.reservations.get(&id)) else {
            return Ok(requested);
        };
        if one.is_maintenance {
            requested.qos = String::new();
        }
        let longest = self.max_time_in_qos(&requested).map(|most| most.min(one.seconds()));
        requested.time_seconds = requested.time_seconds.or(longest);
        let demand = Demand::of(&requested);
        let least = JobSize { nodes: demand.nodes.unwrap_or(1), cpus: demand.min_cpus() };
        self.check_qos_limits(user, &requested, least, count)?;
        Ok(requested)
    }

    pub(super) fn check_licenses(&self, requested: &Resources) -> Result<(), ApiError> {
        requested.licenses.iter().try_for_each(|(name, &wanted)| {
            let Some(license) = self.rules.licenses.get(name) else {
                let known = format_names(self.rules.licenses.keys());
                return Err(ApiError::Invalid(format!(
                    "there is no license {name:.70}; the cluster's licenses are: {known}"
                )));
            };
            ensure(wanted > 0, || format!("the job must ask for at least one {name} license"))?;
            ensure(wanted <= license.count, || {
                let wanted = format_count(wanted, &format!("{name} license"));
                format!("the job needs {wanted}, but the cluster has {}", license.count)
            })
        })
    }
}
