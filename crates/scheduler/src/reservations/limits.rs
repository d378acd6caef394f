//! Applies job limits to reservations and to the jobs inside them, so that reserving gives nobody
//! more than their jobs could have.

use std::collections::BTreeSet;

use anthill_protocol::config::rules::HeldResources;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::reservation::format_local_time;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::{format_count, format_duration};
use anthill_protocol::{JobId, Name, User};
use jiff::Timestamp;

use super::reserved_load::LimitOwner;
use crate::jobs::admission::{JobSize, check_partition_limits};
use crate::state::Scheduler;
use crate::state::accounting::{ExceededLimit, exceeded_limit};
use crate::state::demand::Demand;
use crate::state::event::{BookerRole, ensure};
use crate::state::reservation::Reservation;

/// A user's reservations of one node count as a single reservation if they are closer together than
/// this. Otherwise a chain of short ones would get around every limit on length.
pub(crate) const MIN_GAP_SECONDS: i64 = 10 * 60;

fn as_job_limit_error(refusal: ApiError) -> ApiError {
    ApiError::Invalid(format!("the limits on jobs also apply to reservations, and {refusal}"))
}

fn limit_message(owner: LimitOwner, ExceededLimit { noun, max: most }: ExceededLimit) -> String {
    format!("{owner} may have at most {} at once", format_count(most, noun))
}

impl Reservation {
    pub(crate) fn seconds(&self) -> u64 {
        self.until.duration_since(self.from).as_secs().max(0) as u64
    }

    /// Whether this reservation counts toward the limits of `owner` when `new` is checked.
    ///
    /// A user can be handed a reservation without consenting. Such a reservation therefore counts
    /// only when further hand-overs to that user are checked, and never when the user's own
    /// requests are.
    pub(crate) fn counts_for(&self, owner: LimitOwner, new: &Self) -> bool {
        let is_held =
            LimitOwner::user_and_account(&self.holder.name, &self.account).contains(&owner);
        self.charged_to().contains(&owner) || is_held && new.booked_by.is_some()
    }
}

impl Scheduler {
    /// Checks reservations against the limits on jobs. The reservations in `new` all have the same
    /// holder and account, and replace any existing ones with the same ids.
    pub(crate) fn check_reservation_limits(
        &self,
        new: &[Reservation],
        role: BookerRole,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let Some(first) = new.first().filter(|first| !first.is_maintenance) else { return Ok(()) };
        let replaced: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
        let kept = self.reservations.values().filter(|one| !replaced.contains(&one.id));
        let all: Vec<&Reservation> = kept.filter(|one| !one.is_maintenance).chain(new).collect();

        let seconds = longest_chain_seconds(&all, new);
        let check_length = || {
            if role == BookerRole::User {
                self.check_length_and_horizon(new, seconds, now)?;
            }
            new.iter().try_for_each(|one| {
                let size = JobSize { nodes: one.allocations.len() as u32, cpus: one.cpus() as u64 };
                let association = (one.holder.name.as_str(), one.account.as_str());
                let mut nodes = one.allocations.keys();
                nodes
                    .try_for_each(|node| {
                        self.check_some_partition(association, node, seconds, size)
                    })
                    .map_err(as_job_limit_error)
            })
        };
        check_length().map_err(|refusal| {
            if new.iter().all(|one| one.seconds() < seconds) {
                ApiError::Invalid(format!(
                    "{refusal}; reservations of one node that are under 10 minutes apart count \
                     as one, here lasting {}",
                    format_duration(seconds as f64)
                ))
            } else {
                refusal
            }
        })?;

        for owner in LimitOwner::user_and_account(&first.holder.name, &first.account) {
            let unfinished = all.iter().copied().filter(|one| !one.state.is_over());
            let own = unfinished.filter(|one| one.counts_for(owner, first));
            self.check_owner_limits(owner, own, new, now).map_err(as_job_limit_error)?;
        }
        Ok(())
    }

    fn check_length_and_horizon(
        &self,
        new: &[Reservation],
        seconds: u64,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let policy = &self.rules.policy;
        if let Some(most) = policy.max_reservation_seconds {
            ensure(seconds <= most, || {
                format!("a reservation may last at most {}", format_duration(most as f64))
            })?;
        }
        if let Some(most) = policy.booking_horizon_seconds {
            let is_near =
                |one: &Reservation| one.from.duration_since(now).as_secs_f64() <= most as f64;
            ensure(new.iter().all(is_near), || {
                format!("a reservation may begin at most {} ahead", format_duration(most as f64))
            })?;
        }
        Ok(())
    }

    /// Checks that at least one partition containing the node would accept a job of this length and
    /// size from this user and account.
    pub(crate) fn check_some_partition(
        &self,
        (user, account): (&str, &str),
        node: &Name,
        seconds: u64,
        size: JobSize,
    ) -> Result<(), ApiError> {
        let mut refusal = None;
        for (name, partition) in &self.rules.partitions {
            if partition.contains(node) && partition.admits(user, account) {
                match check_partition_limits(name, partition, Some(seconds), size) {
                    Ok(()) => return Ok(()),
                    Err(why) => refusal = refusal.or(Some(why)),
                }
            }
        }
        Err(refusal.unwrap_or_else(|| ApiError::Invalid(format!("{user} may not use {node}"))))
    }

    /// Checks an owner's limits. Only the periods of `new` are checked, so lowering a limit does
    /// not block reservations at other times.
    fn check_owner_limits<'a>(
        &'a self,
        owner: LimitOwner<'a>,
        own: impl Iterator<Item = &'a Reservation> + Clone,
        new: &[Reservation],
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let limits = self.limits_for(owner);
        if let Some(most) = limits.max_queued {
            ensure(own.clone().count() <= most as usize, || {
                limit_message(owner, ExceededLimit { noun: "unfinished job", max: most })
            })?;
        }
        let loads = self.reserved_loads(own.map(|one| (owner, one)), None, now.as_millisecond());
        for peak in loads.values().flat_map(|load| &load.0) {
            let Ok(at) = Timestamp::from_millisecond(peak.at_ms) else { continue };
            let HeldResources { jobs, cpus, gpus, .. } = peak.held;
            let others = HeldResources { jobs: jobs - 1, ..HeldResources::default() };
            if let Some(limit) = exceeded_limit(&others, &limits, cpus, gpus)
                && new.iter().any(|one| (one.from..one.until).contains(&at))
            {
                return Err(ApiError::Invalid(format!(
                    "{}; with their other reservations and running jobs, this would exceed \
                     that limit at {}",
                    limit_message(owner, limit),
                    format_local_time(Timestamp::from_second(at.as_second()).unwrap_or(at)),
                )));
            }
        }
        Ok(())
    }

    /// Checks that each reserved node that the job may use is in a partition that would accept the
    /// job with this demand.
    fn check_partitions_in_reservation(
        &self,
        one: &Reservation,
        user: &User,
        requested: &Resources,
        demand: &Demand,
    ) -> Result<(), ApiError> {
        let size = JobSize { nodes: demand.nodes.unwrap_or(1), cpus: demand.min_cpus() };
        let seconds = requested.time_seconds.unwrap_or(one.seconds());
        let is_allowed = |name: &&Name| {
            self.nodes.get(name).is_some_and(|node| node.is_allowed(name, user, requested))
        };
        for node in one.allocations.keys().filter(is_allowed) {
            self.check_some_partition((&user.name, &requested.account), node, seconds, size)?;
        }
        Ok(())
    }

    /// Lowers the end of a job's range of nodes to the most that the partitions would accept. A
    /// scheduling pass cannot do so, because a job in a reservation is in no one partition.
    pub(crate) fn limit_node_range_in_reservation(&self, user: &User, requested: &mut Resources) {
        let one = requested.reservation.and_then(|id| self.reservations.get(&id));
        let one = one.filter(|one| !one.is_maintenance);
        let (Some(one), Some(mut range)) = (one, requested.node_range) else { return };
        let counts = Vec::from_iter(range.fewest..=range.most.min(one.allocations.len() as u32));
        let accepted = counts.partition_point(|&nodes| {
            let demand = Demand::of(requested).on_nodes(requested, nodes);
            self.check_partitions_in_reservation(one, user, requested, &demand).is_ok()
        });
        if let Some(&refused) = counts.get(accepted) {
            range.most = refused.saturating_sub(1).max(range.fewest);
            requested.node_range = Some(range);
        }
    }

    /// Checks limits for `count` jobs that have been admitted to a reservation. Users who share a
    /// reservation may have tighter limits than its holder.
    pub(crate) fn check_limits_in_reservation(
        &self,
        user: &User,
        requested: &Resources,
        count: u32,
    ) -> Result<(), ApiError> {
        let Some(one) = requested.reservation.and_then(|id| self.reservations.get(&id)) else {
            return Ok(());
        };
        if one.is_maintenance {
            return Ok(());
        }
        let demand = Demand::of(requested);
        self.check_partitions_in_reservation(one, user, requested, &demand)?;
        let cpus = demand.min_cpus();
        let usage_and_limits = self.usage_and_limits(&user.name, &requested.account);
        for (owner, (held, limits)) in LimitOwner::user_and_account(&user.name, &requested.account)
            .into_iter()
            .zip(usage_and_limits)
        {
            // An active reservation has a record among the unfinished jobs, which must not count
            // here.
            let begun = self.jobs.range(JobId::reservation(0)..).filter(|(_, job)| {
                let association = &self.accounting.associations[job.association];
                !job.record.state.is_finished()
                    && LimitOwner::user_and_account(&association.user, &association.account)
                        .contains(&owner)
            });
            let queued = held.queued.saturating_sub(begun.count() as u32);
            let too_many = limits.max_queued.filter(|&most| queued + count > most);
            let limit =
                too_many.map(|most| ExceededLimit { noun: "unfinished job", max: most }).or_else(
                    || exceeded_limit(&HeldResources::default(), &limits, cpus, demand.min_gpus()),
                );
            if let Some(limit) = limit {
                return Err(ApiError::Invalid(limit_message(owner, limit)));
            }
        }
        Ok(())
    }
}

/// Returns the longest continuous time for which the holder of `new` would keep its nodes,
/// including their adjacent reservations of those nodes.
fn longest_chain_seconds(all: &[&Reservation], new: &[Reservation]) -> u64 {
    let nodes: BTreeSet<&Name> = new.iter().flat_map(|one| one.allocations.keys()).collect();
    let ids: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
    let is_chained = |one: &&Reservation| {
        new.first().is_some_and(|first| one.counts_for(LimitOwner::User(&first.holder.name), first))
            && (one.opened_at.is_some() || !one.state.is_over())
            && one.allocations.keys().any(|node| nodes.contains(node))
    };
    let mut own: Vec<&Reservation> = all.iter().copied().filter(is_chained).collect();
    own.sort_by_key(|one| one.from);

    let mut chains: Vec<(Timestamp, Vec<&Reservation>)> = Vec::new();
    for one in own {
        match chains.last_mut() {
            Some((until, chain)) if one.from.duration_since(*until).as_secs() < MIN_GAP_SECONDS => {
                *until = one.until.max(*until);
                chain.push(one);
            }
            _ => chains.push((one.until, vec![one])),
        }
    }
    let with_new = chains.iter().filter(|(_, chain)| chain.iter().any(|one| ids.contains(&one.id)));
    let lengths = with_new.map(|(until, chain)| {
        let unfinished: Vec<_> = chain.iter().filter(|one| !one.state.is_over()).collect();
        match unfinished[..] {
            // Only this reservation of the chain is still to come. Queued jobs have had a chance to
            // use the nodes since the others ended, so those no longer count.
            [only] => only.seconds(),
            _ => until.duration_since(chain[0].from).as_secs() as u64,
        }
    });
    lengths.max().unwrap_or(0)
}
