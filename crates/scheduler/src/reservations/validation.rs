//! Validates new and changed reservations, and chooses their nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::config::rules::DEFAULT;
use anthill_protocol::job::MAX_NAME_BYTES;
use anthill_protocol::job::resources::MIN_MEMORY_BYTES;
use anthill_protocol::reservation::{
    Conflict, MAX_OCCURRENCES, ReservationRequest, ReservationResources, ReservationState,
    ReservationUpdate,
};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::format_count;
use anthill_protocol::{JobId, Name, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use super::reserved_load::LimitOwner;
use crate::jobs::admission::JobSize;
use crate::state::Scheduler;
use crate::state::demand::{Amount, signed_bytes};
use crate::state::event::{BookerRole, ensure};
use crate::state::node::Node;
use crate::state::reservation::Reservation;
use crate::state::rule_change::is_valid_user_name;

const MAX_RESERVATIONS: usize = 20_000;
/// The limit on node allocations, summed over all reservations.
const MAX_NODE_ALLOCATIONS: usize = 200_000;
const MAX_USERS: usize = 1000;
const MAX_HORIZON: SignedDuration = SignedDuration::from_hours(10 * 366 * 24);
/// A start up to this far in the past is treated as now, because clocks differ and requests take
/// time to arrive.
const START_TOLERANCE: SignedDuration = SignedDuration::from_mins(1);

/// A start and an end, in Unix milliseconds.
pub(super) type Period = (i64, i64);

fn timestamp_from_ms(ms: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(ms).ok()
}

/// Validates a period, moves a slightly past start to now, and rounds both ends down to whole
/// seconds.
fn normalize_period(from: Timestamp, until: Timestamp, now: Timestamp) -> Result<Period, ApiError> {
    ensure(now.duration_since(from) <= START_TOLERANCE, || "the start time is in the past".into())?;
    ensure(until.duration_since(now) <= MAX_HORIZON, || {
        "the reservation would be over ten years ahead".into()
    })?;
    let period = (from.max(now).as_second() * 1000, until.as_second() * 1000);
    ensure(period.0 < period.1, || "a reservation must end after it starts".into())?;
    Ok(period)
}

/// Returns the resources that the request takes on a node, or `None` if the node is too small.
fn amount_on(node: &Node, extent: &ReservationResources) -> Option<Amount> {
    let offered = node.offered();
    if extent.is_whole_nodes() {
        return Some(offered);
    }
    let cpus = extent.cpus.map_or(if extent.all_cpus { offered.cpus } else { 1 }, i64::from);
    let in_proportion = offered.memory_bytes / offered.cpus.max(1) * cpus.min(offered.cpus);
    let memory_bytes = extent.memory_bytes.map_or(in_proportion, signed_bytes);
    let amount = Amount { cpus, memory_bytes, gpus: extent.gpus.unwrap_or(0).into() };
    offered.covers(amount).then_some(amount)
}

/// A search for `count` nodes with enough free capacity for a reservation.
pub(super) struct NodeSearch<'a> {
    scheduler: &'a Scheduler,
    /// The eligible nodes, in order of preference.
    pub(super) candidates: Vec<(&'a Name, &'a Node, Amount)>,
    pub(super) count: usize,
    /// The reservation being changed, whose own calendar entries are ignored.
    except: Option<JobId>,
    pub(super) now_ms: i64,
}

impl NodeSearch<'_> {
    /// Returns the first period in which the node lacks capacity, and the reservation or job that
    /// is in the way.
    pub(super) fn first_conflict(
        &self,
        node: &Node,
        amount: Amount,
        periods: &[Period],
    ) -> Option<(Period, JobId)> {
        let first_ms = periods.iter().map(|period| period.0).min()?;
        let last_ms = periods.iter().map(|period| period.1).max()?;
        let totals = node.reserved_totals(first_ms..=last_ms, self.except);
        periods.iter().find_map(|&(from_ms, until_ms)| {
            let steps = totals.peaks_from(from_ms.max(self.now_ms));
            steps.take_while(|(at_ms, _)| *at_ms < until_ms).find_map(|(at_ms, booked)| {
                let left = node.offered() - booked - amount;
                let balance = left - node.held_at(at_ms);
                if !amount.reduces_deficit(left.min(balance)) {
                    return None;
                }
                let mut bookings = node.bookings.iter().filter(|(id, one)| {
                    Some(**id) != self.except && (one.from_ms..one.until_ms).contains(&at_ms)
                });
                let booking =
                    bookings.find(|(_, one)| one.amount.min(amount).reduces_deficit(left));
                let jobs = node.holdings.iter();
                let jobs =
                    jobs.filter(|(_, one)| one.held_at(at_ms).min(amount).reduces_deficit(balance));
                let job = || jobs.max_by_key(|(_, one)| one.until_ms).map(|(&id, _)| id);
                Some(((from_ms, until_ms), booking.map(|(&id, _)| id).or_else(job)?))
            })
        })
    }

    fn find_free_nodes(&self, periods: &[Period]) -> Option<BTreeMap<Name, Amount>> {
        let all = self.candidates.iter();
        let free =
            all.filter(|(_, node, amount)| self.first_conflict(node, *amount, periods).is_none());
        let chosen: BTreeMap<_, _> =
            free.take(self.count).map(|&(name, _, amount)| (name.clone(), amount)).collect();
        (chosen.len() == self.count).then_some(chosen)
    }

    /// Narrows the candidates to nodes whose partition limits allow this reservation, if there are
    /// enough of those.
    pub(super) fn prefer_within_limits(&mut self, one: &Reservation, periods: &[Period]) {
        let longest_ms = periods.iter().map(|(from_ms, until_ms)| until_ms - from_ms).max();
        let seconds = longest_ms.unwrap_or(0) as u64 / 1000;
        let mut allowed = self.candidates.clone();
        allowed.retain(|(name, _, amount)| {
            let cpus = amount.cpus as u64 * self.count as u64;
            let size = JobSize { nodes: self.count as u32, cpus };
            let association = (one.holder.name.as_str(), one.account.as_str());
            self.scheduler.check_some_partition(association, name, seconds, size).is_ok()
        });
        if allowed.len() >= self.count {
            self.candidates = allowed;
        }
    }

    /// Chooses the nodes. An admin's maintenance gets its nodes even if they are in use, though
    /// free ones come first.
    fn choose(
        mut self,
        one: &Reservation,
        periods: &[Period],
        role: Option<BookerRole>,
    ) -> Result<BTreeMap<Name, Amount>, ApiError> {
        if !one.displaces(role) {
            if role.is_some() {
                self.prefer_within_limits(one, periods);
            }
            return self.find_nodes_or_conflict(periods);
        }
        let mut candidates = self.candidates.clone();
        candidates.sort_by_cached_key(|(_, node, amount)| {
            self.first_conflict(node, *amount, periods).is_some()
        });
        let chosen = candidates.into_iter().take(self.count);
        Ok(chosen.map(|(name, _, amount)| (name.clone(), amount)).collect())
    }

    fn find_nodes_or_conflict(
        &self,
        periods: &[Period],
    ) -> Result<BTreeMap<Name, Amount>, ApiError> {
        if let Some(allocations) = self.find_free_nodes(periods) {
            return Ok(allocations);
        }
        let conflicts = self.candidates.iter().filter_map(|&(name, node, amount)| {
            Some((name, node, self.first_conflict(node, amount, periods)?))
        });
        let (name, node, (_, with)) = conflicts
            .min_by_key(|(.., (_, with))| !with.is_reservation())
            .ok_or_else(|| ApiError::Invalid("too few nodes have room".into()))?;
        let other = self.scheduler.reservations.get(&with);
        Err(ApiError::Conflict(Box::new(Conflict {
            node: name.clone(),
            with,
            holder: other.map(|one| one.holder.name.clone()),
            maintenance: other.is_some_and(|one| one.is_maintenance),
            from: other.map(|one| one.from),
            until: other
                .map(|one| one.until)
                .or_else(|| timestamp_from_ms(node.holdings.get(&with)?.until_ms)),
            // The search for these is slow, so it is left to whoever answers the request.
            free_from: Vec::new(),
        })))
    }
}

fn check_reservation_request(
    ReservationRequest { name, periods, extent, users, .. }: &ReservationRequest,
) -> Result<(), ApiError> {
    let faults = [
        (name.len() > MAX_NAME_BYTES, "a reservation's name may have at most 256 bytes"),
        (periods.is_empty(), "the reservation would never take place"),
        (periods.len() > MAX_OCCURRENCES, "a reservation may repeat at most 400 times"),
        (
            periods.windows(2).any(|pair| pair[1].0 < pair[0].1),
            "the reservation's occurrences would overlap",
        ),
        (
            extent.nodes == Some(0) || extent.cpus == Some(0),
            "a reservation needs at least one node and one CPU",
        ),
        (
            extent.memory_bytes.is_some_and(|n| n < MIN_MEMORY_BYTES),
            "a reservation needs at least 4 MiB of memory",
        ),
        (users.len() > MAX_USERS, "at most 1,000 users may share a reservation"),
        (
            !users.iter().all(|user| is_valid_user_name(user)),
            "one of the reservation's user names is not valid",
        ),
    ];
    faults.into_iter().try_for_each(|(is_wrong, why)| ensure(!is_wrong, || why.into()))
}

impl Scheduler {
    /// Whether this user's request has already been applied, so that this is a retry.
    pub fn is_duplicate_request(&self, request: RandomId, from: &User) -> bool {
        self.requests.contains_key(&(from.uid, request))
    }

    /// Checks whether a reservation request would be accepted now, so that a rejected one need not
    /// be committed.
    pub fn check_reservation(
        &self,
        (request, user): (RandomId, &User),
        reservation_request: &ReservationRequest,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        match self.is_duplicate_request(request, user) {
            true => Ok(()),
            false => {
                self.build_reservations(user, reservation_request.clone(), role, now).map(drop)
            }
        }
    }

    /// Refuses a change that was made to an outdated copy of a reservation, since it could undo a
    /// change that its author has not seen.
    pub fn ensure_unchanged(&self, id: JobId, if_sequence: Option<u32>) -> Result<(), ApiError> {
        let sequence = self.reservations.get(&id).ok_or(ApiError::NoSuchJob(id))?.sequence;
        ensure(if_sequence.is_none_or(|seen| seen == sequence), || {
            format!("{id} has been changed since you looked at it, so check it and try again")
        })
    }

    /// Builds a request's first reservation, which has no period and no nodes yet.
    pub(super) fn draft_reservation(
        &self,
        user: &User,
        reservation_request: ReservationRequest,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Reservation, ApiError> {
        let ReservationRequest { name, periods, mut extent, users, group, is_maintenance } =
            reservation_request;
        if let Some(group) = &group {
            ensure(
                self.rules.accounts.get(group).is_some_and(|one| !one.users.is_empty()),
                || format!("there is no account {group:.70} that lists its members"),
            )?;
        }
        if is_maintenance && extent.on.is_empty() && extent.nodes.is_none() {
            extent.on = self.nodes.keys().cloned().collect();
        }
        let own = group.as_deref().and_then(|group| self.account_for(&user.name, group).ok());
        let mut account = own.map_or_else(|| self.account_for(&user.name, ""), Ok);
        if is_maintenance && role == Some(BookerRole::Admin) {
            account = account.or_else(|_| Ok(DEFAULT.into()));
        }
        let default_name = if is_maintenance { "maintenance" } else { "reservation" };
        Ok(Reservation {
            id: JobId::reservation(self.last_reservation + 1),
            series: (periods.len() > 1).then_some(JobId::reservation(self.last_reservation + 1)),
            name: if name.trim().is_empty() { default_name.into() } else { name },
            holder: user.clone(),
            users: Arc::new(users.into_iter().filter(|name| *name != user.name).collect()),
            guest_uids: Arc::default(),
            group,
            account: account?,
            extent: extent.into(),
            allocations: BTreeMap::new(),
            from: now,
            until: now,
            is_maintenance,
            state: ReservationState::Booked,
            reason: None,
            booked_at: now,
            changed_at: now,
            sequence: 0,
            opened_at: None,
            is_used: false,
            intrusions: Vec::new(),
            booked_by: None,
            booker_uid: None,
            displaced: Vec::new(),
        })
    }

    /// Validates a request and builds its reservations, one for each occurrence.
    pub(crate) fn build_reservations(
        &self,
        user: &User,
        reservation_request: ReservationRequest,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Vec<Reservation>, ApiError> {
        self.ensure_builtin()?;
        check_reservation_request(&reservation_request)?;
        let periods: Vec<Period> = reservation_request
            .periods
            .iter()
            .map(|&(from, until)| normalize_period(from, until, now))
            .collect::<Result<_, _>>()?;
        let mut first = self.draft_reservation(user, reservation_request, role, now)?;
        let search = self.node_search(&first, now)?;
        // When an admin books maintenance, only other maintenance counts toward the calendar's size
        // limits. Otherwise users could block it by filling the calendar.
        let counted =
            self.reservations.values().filter(|one| one.is_maintenance || !first.displaces(role));
        let allocations: usize = counted.clone().map(|one| one.allocations.len()).sum();
        let is_within = counted.count() + periods.len() <= MAX_RESERVATIONS
            && allocations + periods.len() * search.count <= MAX_NODE_ALLOCATIONS;
        ensure(is_within, || {
            format!(
                "the calendar is full: it holds at most {MAX_RESERVATIONS} reservations, with \
                 {MAX_NODE_ALLOCATIONS} nodes in all"
            )
        })?;
        first.allocations = search.choose(&first, &periods, role)?;
        let all = (1..).zip(periods).map(|(number, (from_ms, until_ms))| Reservation {
            id: JobId::reservation(self.last_reservation + number),
            from: timestamp_from_ms(from_ms).unwrap_or(now),
            until: timestamp_from_ms(until_ms).unwrap_or(now),
            ..first.clone()
        });
        let all: Vec<Reservation> = all.collect();
        self.check_quotas(&all, role, now).map(|()| all)
    }

    /// Returns the reservations that an update applies to, as they would be after it. Reservations
    /// to be released are returned unchanged.
    pub fn updated_reservations(
        &self,
        id: JobId,
        change: &ReservationUpdate,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Vec<Reservation>, ApiError> {
        let holder = &self.reservations.get(&id).ok_or(ApiError::NoSuchJob(id))?.holder.name;
        let is_onward = matches!(
            change,
            ReservationUpdate::Release { onward: true }
                | ReservationUpdate::HandOver { onward: true, .. }
        );
        let affected = self.occurrences_from(id).filter(|one| {
            (is_onward || one.id == id) && !one.state.is_over() && one.holder.name == *holder
        });
        let mut affected: Vec<Reservation> = affected.cloned().collect();
        ensure(!affected.is_empty(), || format!("{id} is over"))?;
        match change {
            ReservationUpdate::Release { .. } => {}
            ReservationUpdate::HandOver { to, .. } => {
                ensure(is_valid_user_name(&to.name), || "that is not a valid user name".into())?;
                let account = self.account_for(&to.name, "")?;
                for one in &mut affected {
                    let giver = (one.holder.name.clone(), one.account.clone());
                    if one.booked_by.is_none() && role == Some(BookerRole::User) {
                        one.booker_uid = Some(one.holder.uid);
                    }
                    let booked_by = one.booked_by.take().or(Some(giver));
                    // A holder who hands a reservation to themselves accepts it.
                    let is_unasked = role == Some(BookerRole::User) && to.name != one.holder.name;
                    one.booked_by = booked_by.filter(|_| is_unasked);
                    one.holder = to.clone();
                    one.account = account.clone();
                    self.ensure_open_to_holder(one)?;
                }
                self.check_quotas(&affected, role, now)?;
            }
            ReservationUpdate::Stretch(_) | ReservationUpdate::Move { .. } => {
                affected = vec![self.rescheduled(&affected[0], change.clone(), role, now)?];
            }
        }
        // Clear any note that maintenance displaced them, since it no longer applies.
        for one in affected.iter_mut() {
            one.reason = None;
        }
        Ok(affected)
    }

    /// Returns the reservation as it would be after a change to its times or nodes.
    fn rescheduled(
        &self,
        old: &Reservation,
        change: ReservationUpdate,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Reservation, ApiError> {
        let Some((from, until, on)) = old.slot_after(&change) else { return Ok(old.clone()) };
        let mut new = old.clone();
        let keeps_nodes = old.keeps_nodes(&on);
        let has_begun = old.has_begun(now);
        ensure(!has_begun || from == old.from && keeps_nodes, || {
            format!("{} has begun, so only its end time can be changed", old.id)
        })?;
        ensure(until > now, || format!("{} would have ended already; release it instead", old.id))?;
        let period = normalize_period(if has_begun { now } else { from }, until, now)?;
        new.from = timestamp_from_ms(period.0).filter(|_| !has_begun).unwrap_or(old.from);
        new.until = timestamp_from_ms(period.1).unwrap_or(until);
        if keeps_nodes && old.from <= new.from && new.until <= old.until {
            return Ok(new);
        }
        if old.is_maintenance && role == Some(BookerRole::User) {
            return Err(ApiError::Forbidden("only an admin may move or extend maintenance".into()));
        }
        new.booked_by = None;
        new.ask_for_nodes(&on);
        new.allocations = if has_begun {
            let own = old.allocations.iter().filter_map(|(name, &amount)| {
                self.nodes.get_key_value(name).map(|(name, node)| (name, node, amount))
            });
            let candidates: Vec<_> = own.collect();
            let now_ms = now.as_millisecond();
            let count = candidates.len();
            let except = Some(old.id);
            let more = (old.until.as_millisecond(), period.1);
            NodeSearch { scheduler: self, candidates, count, except, now_ms }.choose(
                &new,
                &[more],
                role,
            )?
        } else {
            self.node_search(&new, now)?.choose(&new, &[period], role)?
        };
        self.check_quotas(std::slice::from_ref(&new), role, now).map(|()| new)
    }

    /// Prepares the search for a reservation's nodes. It prefers the reservation's current nodes,
    /// then nodes that are in service, then nodes whose GPUs would not be left unusable, then the
    /// smallest.
    pub(super) fn node_search(
        &self,
        one: &Reservation,
        now: Timestamp,
    ) -> Result<NodeSearch<'_>, ApiError> {
        let ReservationResources { nodes, on, features, .. } = &*one.extent;
        if let Some(unknown) = on.iter().find(|name| !self.nodes.contains_key(name)) {
            return Err(ApiError::NoSuchNode(unknown.clone()));
        }
        let allowed = self.nodes.iter().filter(|(name, node)| {
            let is_eligible = if on.is_empty() { !node.is_workstation } else { on.contains(name) };
            is_eligible
                && features.is_subset(&node.inventory.features)
                && self.may_reserve_node(one, name)
        });
        let mut candidates: Vec<_> = allowed
            .clone()
            .filter_map(|(name, node)| Some((name, node, amount_on(node, &one.extent)?)))
            .collect();
        let count = nodes.map_or(on.len().max(1), |count| count as usize);
        ensure(candidates.len() >= count, || {
            let wanted = format_count(count as u64, "node");
            let allowed = allowed.count();
            let which = if features.is_empty() { "" } else { " with those features" };
            let holder = &one.holder.name;
            match allowed < count {
                true => format!(
                    "it needs {wanted}{which}, but the partitions open to {holder} have {allowed}"
                ),
                false => format!(
                    "it needs {wanted} with those CPUs, memory and GPUs, but there are {}",
                    candidates.len()
                ),
            }
        })?;
        candidates.sort_by_key(|(name, node, amount)| {
            let offered = node.offered();
            let is_own = one.allocations.contains_key(name);
            (
                !is_own,
                node.drain_state.is_some(),
                offered.gpus > 0 && amount.gpus == 0,
                offered.gpus,
                offered.cpus,
            )
        });
        let except = Some(one.id);
        let now_ms = now.as_millisecond();
        Ok(NodeSearch { scheduler: self, candidates, count, except, now_ms })
    }

    /// Checks that a hand-over does not give the new holder nodes in partitions that they may not
    /// use.
    fn ensure_open_to_holder(&self, one: &Reservation) -> Result<(), ApiError> {
        let closed = one.allocations.keys().find(|name| !self.may_reserve_node(one, name));
        closed.map_or(Ok(()), |name| {
            Err(ApiError::Invalid(format!("{} may not use {name}", one.holder.name)))
        })
    }

    fn may_reserve_node(&self, one: &Reservation, node: &Name) -> bool {
        let mut partitions = self.rules.partitions.values();
        one.is_maintenance
            || partitions.any(|it| it.contains(node) && it.admits(&one.holder.name, &one.account))
    }

    /// Checks limits and reservation quotas. The reservations in `new` all have the same holder and
    /// account, and replace any existing ones with the same ids.
    fn check_quotas(
        &self,
        new: &[Reservation],
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        if let Some(role) = role {
            self.check_reservation_limits(new, role, now)?;
        }
        let Some(first) = new.first().filter(|first| !first.is_maintenance) else { return Ok(()) };
        self.check_reservation_budget(new, now)?;
        let ids: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
        let existing = self
            .reservations
            .values()
            .filter(|one| !(one.state.is_over() || one.is_maintenance || ids.contains(&one.id)));
        for owner in LimitOwner::user_and_account(&first.holder.name, &first.account) {
            let limits = self.limits_for(owner);
            let own = existing.clone().chain(new).filter(|one| one.counts_for(owner, first));
            if let Some(most) = limits.max_reservations {
                ensure(own.clone().count() <= most as usize, || {
                    format!("{owner} may hold at most {}", format_count(most, "reservation"))
                })?;
            }
            let left =
                |one: &Reservation| one.until.duration_since(one.from.max(now)).as_secs_f64();
            let hours: f64 = own.map(|one| one.cpus() as f64 * left(one).max(0.0) / 3600.0).sum();
            if let Some(most) = limits.max_reserved_cpu_hours {
                ensure(hours <= most.into(), || {
                    format!(
                        "{owner} may have at most {most} CPU-hours booked, and that makes {hours:.1}"
                    )
                })?;
            }
        }
        Ok(())
    }
}
