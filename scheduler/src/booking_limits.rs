//! A reservation gives nobody more than their jobs could have, and neither does a job inside one.

use std::collections::BTreeSet;

use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::clock_time;
use anthill_protocol::resources::Resources;
use anthill_protocol::rules::Held;
use anthill_protocol::units::{format_count, format_duration};
use anthill_protocol::{JobId, Name, User};
use jiff::Timestamp;

use crate::admission::{Size, check_partition_limits, ensure};
use crate::booked_load::Limited;
use crate::ledger::{Limit, limit_in_the_way};
use crate::need::Need;
use crate::{BookerRole, Reservation, Scheduler};

/// One user's reservations of a node count as one if less than this lies between them. Otherwise
/// a row of short ones would get around every limit on length.
pub(crate) const MIN_GAP_SECONDS: i64 = 10 * 60;

fn as_for_a_job(refusal: Refusal) -> Refusal {
    Refusal::Invalid(format!("a reservation is held to the limits on jobs, and {refusal}"))
}

fn at_once(who: Limited, Limit { noun, most }: Limit) -> String {
    format!("{who} may have at most {} at once", format_count(most, noun))
}

impl Reservation {
    pub(crate) fn seconds(&self) -> u64 {
        self.until.duration_since(self.from).as_secs().max(0) as u64
    }

    /// Whether it counts toward the limits of `who` when `new` is checked. A gift needs no consent,
    /// so it keeps its holder only from getting further gifts, and never from booking.
    pub(crate) fn counts_for(&self, who: Limited, new: &Self) -> bool {
        let is_held = Limited::pair(&self.holder.name, &self.account).contains(&who);
        self.charged_to().contains(&who) || is_held && new.booked_by.is_some()
    }
}

impl Scheduler {
    /// `new` are all of one holder and one account, and take the place of any with their ids.
    pub(crate) fn check_booking_limits(
        &self,
        new: &[Reservation],
        role: BookerRole,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let Some(first) = new.first().filter(|first| !first.is_maintenance) else { return Ok(()) };
        let replaced: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
        let kept = self.reservations.values().filter(|one| !replaced.contains(&one.id));
        let all: Vec<&Reservation> = kept.filter(|one| !one.is_maintenance).chain(new).collect();

        let seconds = longest_run_seconds(&all, new);
        let check_length = || {
            if role == BookerRole::User {
                self.check_length_and_horizon(new, seconds, now)?;
            }
            new.iter().try_for_each(|one| {
                let size = Size { nodes: one.berths.len() as u32, cpus: one.cpus() as u64 };
                let payer = (one.holder.name.as_str(), one.account.as_str());
                let mut nodes = one.berths.keys();
                nodes
                    .try_for_each(|node| self.check_some_partition(payer, node, seconds, size))
                    .map_err(as_for_a_job)
            })
        };
        check_length().map_err(|refusal| {
            if new.iter().all(|one| one.seconds() < seconds) {
                Refusal::Invalid(format!(
                    "{refusal}; those of one node that are under 10 minutes apart count as one, here of {}",
                    format_duration(seconds as f64)
                ))
            } else {
                refusal
            }
        })?;

        for who in Limited::pair(&first.holder.name, &first.account) {
            let unfinished = all.iter().copied().filter(|one| !one.state.is_over());
            let own = unfinished.filter(|one| one.counts_for(who, first));
            self.check_allowance(who, own, new, now).map_err(as_for_a_job)?;
        }
        Ok(())
    }

    fn check_length_and_horizon(
        &self,
        new: &[Reservation],
        seconds: u64,
        now: Timestamp,
    ) -> Result<(), Refusal> {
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

    /// Whether any partition that has the node would take such a job of this user and account.
    pub(crate) fn check_some_partition(
        &self,
        (user, account): (&str, &str),
        node: &Name,
        seconds: u64,
        size: Size,
    ) -> Result<(), Refusal> {
        let mut refusal = None;
        for (name, partition) in &self.rules.partitions {
            if partition.has(node) && partition.admits(user, account) {
                match check_partition_limits(name, partition, Some(seconds), size) {
                    Ok(()) => return Ok(()),
                    Err(why) => refusal = refusal.or(Some(why)),
                }
            }
        }
        Err(refusal.unwrap_or_else(|| Refusal::Invalid(format!("{user} may not use {node}"))))
    }

    /// Only the times of `new` are checked, so a limit that was lowered later blocks no others.
    fn check_allowance<'a>(
        &'a self,
        who: Limited<'a>,
        own: impl Iterator<Item = &'a Reservation> + Clone,
        new: &[Reservation],
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let allowance = self.allowance_for(who);
        if let Some(most) = allowance.max_queued {
            ensure(own.clone().count() <= most as usize, || {
                at_once(who, Limit { noun: "unfinished job", most })
            })?;
        }
        let loads = self.booked_loads(own.map(|one| (who, one)), None, now.as_millisecond());
        for peak in loads.values().flat_map(|load| &load.0) {
            let Ok(at) = Timestamp::from_millisecond(peak.at_ms) else { continue };
            let Held { jobs, cpus, gpus, .. } = peak.held;
            let others = Held { jobs: jobs - 1, ..Held::default() };
            if let Some(limit) = limit_in_the_way(&others, &allowance, cpus, gpus)
                && new.iter().any(|one| (one.from..one.until).contains(&at))
            {
                return Err(Refusal::Invalid(format!(
                    "{}; with their other reservations and running jobs, this would pass that at {}",
                    at_once(who, limit),
                    clock_time(Timestamp::from_second(at.as_second()).unwrap_or(at)),
                )));
            }
        }
        Ok(())
    }

    /// For `count` jobs that have been admitted to a reservation. Its other people may have
    /// tighter limits than its holder.
    pub(crate) fn check_limits_in_reservation(
        &self,
        user: &User,
        wanted: &Resources,
        count: u32,
    ) -> Result<(), Refusal> {
        let Some(one) = wanted.reservation.and_then(|id| self.reservations.get(&id)) else {
            return Ok(());
        };
        if one.is_maintenance {
            return Ok(());
        }
        let need = Need::of(wanted);
        let size = Size { nodes: need.nodes.unwrap_or(1), cpus: need.fewest_cpus() };
        let seconds = wanted.time_seconds.unwrap_or(one.seconds());
        let is_allowed = |name: &&Name| {
            self.nodes.get(name).is_some_and(|node| node.is_allowed(name, user, wanted))
        };
        for node in one.berths.keys().filter(is_allowed) {
            self.check_some_partition((&user.name, &wanted.account), node, seconds, size)?;
        }
        let entitlements = self.entitlements(&user.name, &wanted.account);
        for (who, (held, allowance)) in
            Limited::pair(&user.name, &wanted.account).into_iter().zip(entitlements)
        {
            // A reservation that has begun has a record among the unfinished jobs.
            let begun = self.jobs.range(JobId::reservation(0)..).filter(|(_, job)| {
                let payer = &self.ledger.payers[job.payer];
                !job.record.state.is_finished()
                    && Limited::pair(&payer.user, &payer.account).contains(&who)
            });
            let queued = held.queued.saturating_sub(begun.count() as u32);
            let too_many = allowance.max_queued.filter(|&most| queued + count > most);
            let limit = too_many.map(|most| Limit { noun: "unfinished job", most }).or_else(|| {
                limit_in_the_way(&Held::default(), &allowance, size.cpus, need.fewest_gpus())
            });
            if let Some(limit) = limit {
                return Err(Refusal::Invalid(at_once(who, limit)));
            }
        }
        Ok(())
    }
}

/// The longest time that the holder of `new` would keep its nodes, counting their other
/// reservations there that adjoin it.
fn longest_run_seconds(all: &[&Reservation], new: &[Reservation]) -> u64 {
    let nodes: BTreeSet<&Name> = new.iter().flat_map(|one| one.berths.keys()).collect();
    let ids: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
    let is_in_a_row = |one: &&Reservation| {
        new.first().is_some_and(|first| one.counts_for(Limited::User(&first.holder.name), first))
            && (one.opened_at.is_some() || !one.state.is_over())
            && one.berths.keys().any(|node| nodes.contains(node))
    };
    let mut own: Vec<&Reservation> = all.iter().copied().filter(is_in_a_row).collect();
    own.sort_by_key(|one| one.from);

    let mut rows: Vec<(Timestamp, Vec<&Reservation>)> = Vec::new();
    for one in own {
        match rows.last_mut() {
            Some((until, row)) if one.from.duration_since(*until).as_secs() < MIN_GAP_SECONDS => {
                *until = one.until.max(*until);
                row.push(one);
            }
            _ => rows.push((one.until, vec![one])),
        }
    }
    let with_new = rows.iter().filter(|(_, row)| row.iter().any(|one| ids.contains(&one.id)));
    let lengths = with_new.map(|(until, row)| {
        let unfinished: Vec<_> = row.iter().filter(|one| !one.state.is_over()).collect();
        match unfinished[..] {
            // The earlier ones are over, so the queue has had its chance at the nodes.
            [only] => only.seconds(),
            _ => until.duration_since(row[0].from).as_secs() as u64,
        }
    });
    lengths.max().unwrap_or(0)
}
