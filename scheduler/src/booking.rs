//! Which reservations may be made or changed, and on which nodes. A clash says what would do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::job::MAX_NAME_BYTES;
use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::{
    Clash, Extent, MAX_OCCURRENCES, Rebooking, ReservationState, Wish,
};
use anthill_protocol::rules::DEFAULT;
use anthill_protocol::units::format_count;
use anthill_protocol::{JobId, Name, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use crate::admission::{MIN_MEMORY_BYTES, Size, ensure};
use crate::booked_load::Limited;
use crate::calendar::MARGIN_MS;
use crate::need::{Amount, signed};
use crate::state::NEVER;
use crate::{BookerRole, Node, Reservation, Scheduler};

const MAX_RESERVATIONS: usize = 20_000;
/// One reservation on one node is a berth.
const MAX_BERTHS: usize = 200_000;
const MAX_USERS: usize = 1000;
const HORIZON: SignedDuration = SignedDuration::from_hours(10 * 366 * 24);
/// Clocks differ, and "now" takes a moment to arrive. A start so far back is taken as now.
const LATENESS: SignedDuration = SignedDuration::from_mins(1);
/// How many looks at a booking or a job the search for free slots may take.
const EFFORT: usize = 2_000_000;

const DAY_MS: i64 = 24 * 3600 * 1000;

/// In milliseconds.
type Period = (i64, i64);

fn instant(ms: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(ms).ok()
}

/// On whole seconds, and not in the past.
fn tidy(from: Timestamp, until: Timestamp, now: Timestamp) -> Result<Period, Refusal> {
    ensure(now.duration_since(from) <= LATENESS, || "that start is in the past".into())?;
    ensure(until.duration_since(now) <= HORIZON, || "that is over ten years ahead".into())?;
    let period = (from.max(now).as_second() * 1000, until.as_second() * 1000);
    ensure(period.0 < period.1, || "a reservation must end after it starts".into())?;
    Ok(period)
}

/// What an extent takes of a node, if the node has that much at all.
fn amount_on(node: &Node, extent: &Extent) -> Option<Amount> {
    let offered = node.offered();
    if extent.is_whole() {
        return Some(offered);
    }
    let cpus = i64::from(extent.cpus.unwrap_or(1));
    let in_proportion = offered.memory_bytes / offered.cpus.max(1) * cpus.min(offered.cpus);
    let memory_bytes = extent.memory_bytes.map_or(in_proportion, signed);
    let amount = Amount { cpus, memory_bytes, gpus: extent.gpus.unwrap_or(0).into() };
    offered.covers(amount).then_some(amount)
}

/// The search for so many nodes that have room.
struct Search<'a> {
    scheduler: &'a Scheduler,
    /// In order of preference.
    candidates: Vec<(&'a Name, &'a Node, Amount)>,
    count: usize,
    /// The reservation that is being changed.
    except: Option<JobId>,
    now_ms: i64,
}

impl Search<'_> {
    /// The first period that the node has no room in, with the reservation or job that is why.
    fn obstacle(&self, node: &Node, amount: Amount, periods: &[Period]) -> Option<(Period, JobId)> {
        periods.iter().find_map(|&(from_ms, until_ms)| {
            let steps = node.booked(from_ms.max(self.now_ms), self.except).into_iter();
            steps.take_while(|(at_ms, _)| *at_ms < until_ms).find_map(|(at_ms, booked)| {
                let left = node.offered() - booked - amount;
                let balance = left - node.kept_at(at_ms);
                let mut bookings = node.bookings.iter().filter(|(id, one)| {
                    Some(**id) != self.except && (one.from_ms..one.until_ms).contains(&at_ms)
                });
                let booking = bookings.find(|(_, one)| one.amount.min(amount).relieves(left));
                let jobs = node.holdings.iter();
                let jobs = jobs.filter(|(_, one)| one.kept_at(at_ms).min(amount).relieves(balance));
                let job = || jobs.max_by_key(|(_, one)| one.until_ms).map(|(&id, _)| id);
                Some(((from_ms, until_ms), booking.map(|(&id, _)| id).or_else(job)?))
            })
        })
    }

    fn free(&self, periods: &[Period]) -> Option<BTreeMap<Name, Amount>> {
        let all = self.candidates.iter();
        let free = all.filter(|(_, node, amount)| self.obstacle(node, *amount, periods).is_none());
        let chosen: BTreeMap<_, _> =
            free.take(self.count).map(|&(name, _, amount)| (name.clone(), amount)).collect();
        (chosen.len() == self.count).then_some(chosen)
    }

    /// One before, and up to two after. A nearest slot begins where something ends, or the reverse.
    fn free_starts(&self, (from_ms, until_ms): Period) -> Vec<Timestamp> {
        let (length_ms, mut starts, mut looks) = (until_ms - from_ms, BTreeSet::new(), 1);
        for (_, node, _) in &self.candidates {
            let bookings = node.bookings.values();
            starts.extend(bookings.flat_map(|one| [one.from_ms - length_ms, one.until_ms]));
            let ends = node.holdings.values().filter(|one| one.until_ms != NEVER);
            starts
                .extend(ends.map(|one| one.until_ms.saturating_add(MARGIN_MS + 999) / 1000 * 1000));
            looks += 1 + node.bookings.len() + node.holdings.len();
        }
        let is_free =
            |start: &&i64| self.free(&[(**start, start.saturating_add(length_ms))]).is_some();
        let tries = (EFFORT / looks).max(2);
        let before =
            starts.range(self.now_ms.min(from_ms)..from_ms).rev().take(tries).find(is_free);
        let mut after = starts.range(from_ms + 1..).take(tries).filter(is_free);
        let first = after.next();
        let second =
            after.next().filter(|&&start| first.is_some_and(|first| start - first <= DAY_MS));
        [before, first, second].into_iter().flatten().filter_map(|&start| instant(start)).collect()
    }

    /// Keeps to the nodes whose partitions allow such a reservation, if there are enough of them.
    fn prefer_within_limits(&mut self, one: &Reservation, periods: &[Period]) {
        let longest_ms = periods.iter().map(|(from_ms, until_ms)| until_ms - from_ms).max();
        let seconds = longest_ms.unwrap_or(0) as u64 / 1000;
        let mut allowed = self.candidates.clone();
        allowed.retain(|(name, _, amount)| {
            let cpus = amount.cpus as u64 * self.count as u64;
            let size = Size { nodes: self.count as u32, cpus };
            let payer = (one.holder.name.as_str(), one.account.as_str());
            self.scheduler.check_some_partition(payer, name, seconds, size).is_ok()
        });
        if allowed.len() >= self.count {
            self.candidates = allowed;
        }
    }

    /// An admin's maintenance gets its nodes even if they are taken, the free ones first.
    fn choose(
        mut self,
        one: &Reservation,
        periods: &[Period],
        role: Option<BookerRole>,
    ) -> Result<BTreeMap<Name, Amount>, Refusal> {
        if !one.displaces(role) {
            if role.is_some() {
                self.prefer_within_limits(one, periods);
            }
            return self.run(periods);
        }
        let mut candidates = self.candidates.clone();
        candidates.sort_by_cached_key(|(_, node, amount)| {
            self.obstacle(node, *amount, periods).is_some()
        });
        let chosen = candidates.into_iter().take(self.count);
        Ok(chosen.map(|(name, _, amount)| (name.clone(), amount)).collect())
    }

    fn run(&self, periods: &[Period]) -> Result<BTreeMap<Name, Amount>, Refusal> {
        if let Some(berths) = self.free(periods) {
            return Ok(berths);
        }
        let obstacles = self.candidates.iter().filter_map(|&(name, node, amount)| {
            Some((name, node, self.obstacle(node, amount, periods)?))
        });
        let (name, node, (period, with)) = obstacles
            .min_by_key(|(.., (_, with))| !with.is_reservation())
            .ok_or_else(|| Refusal::Invalid("too few nodes have room".into()))?;
        let other = self.scheduler.reservations.get(&with);
        Err(Refusal::Clash(Box::new(Clash {
            node: name.clone(),
            with,
            holder: other.map(|one| one.holder.name.clone()),
            maintenance: other.is_some_and(|one| one.is_maintenance),
            from: other.map(|one| one.from),
            until: other
                .map(|one| one.until)
                .or_else(|| instant(node.holdings.get(&with)?.until_ms)),
            free_from: match self.except.and_then(|id| self.scheduler.reservations.get(&id)) {
                Some(own) if own.is_active() => Vec::new(),
                _ => self.free_starts(period),
            },
        })))
    }
}

fn check_wish(Wish { name, periods, extent, users, .. }: &Wish) -> Result<(), Refusal> {
    let faults = [
        (name.len() > MAX_NAME_BYTES, "a reservation's name may have at most 256 bytes"),
        (periods.is_empty(), "the reservation would never take place"),
        (periods.len() > MAX_OCCURRENCES, "a reservation may repeat at most 400 times"),
        (periods.windows(2).any(|pair| pair[1].0 < pair[0].1), "its repeats would overlap"),
        (
            extent.nodes == Some(0) || extent.cpus == Some(0),
            "it needs at least one node and one CPU",
        ),
        (extent.memory_bytes.is_some_and(|n| n < MIN_MEMORY_BYTES), "it needs at least 4 MiB"),
        (users.len() > MAX_USERS, "at most 1,000 users may share a reservation"),
        (!users.iter().all(|user| is_a_name(user)), "one of its users has no proper name"),
    ];
    faults.into_iter().try_for_each(|(is_wrong, why)| ensure(!is_wrong, || why.into()))
}

pub(crate) fn is_a_name(user: &str) -> bool {
    (1..=256).contains(&user.len()) && !user.contains(|c: char| c.is_control() || c.is_whitespace())
}

impl Scheduler {
    pub fn has_taken(&self, request: RandomId, from: &User) -> bool {
        self.requests.contains_key(&(from.uid, request))
    }

    /// Whether the event would be accepted now, so that a refusal need not be committed.
    pub fn may_reserve(
        &self,
        (request, user): (RandomId, &User),
        wish: &Wish,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match self.has_taken(request, user) {
            true => Ok(()),
            false => self.book(user, wish.clone(), role, now).map(drop),
        }
    }

    /// The reservations that a wish comes to.
    pub(crate) fn book(
        &self,
        user: &User,
        wish: Wish,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Vec<Reservation>, Refusal> {
        self.ensure_builtin()?;
        check_wish(&wish)?;
        let Wish { name, periods, mut extent, users, group, is_maintenance } = wish;
        let periods: Vec<Period> = periods
            .iter()
            .map(|&(from, until)| tidy(from, until, now))
            .collect::<Result<_, _>>()?;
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
        let mut first = Reservation {
            id: JobId::reservation(self.last_reservation + 1),
            series: (periods.len() > 1).then_some(JobId::reservation(self.last_reservation + 1)),
            name: if name.trim().is_empty() { default_name.into() } else { name },
            holder: user.clone(),
            users: Arc::new(users.into_iter().filter(|name| *name != user.name).collect()),
            guest_uids: Arc::default(),
            group,
            account: account?,
            extent: extent.into(),
            berths: BTreeMap::new(),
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
        };
        let search = self.search(&first, now)?;
        // Users must not be able to keep maintenance out by filling the calendar.
        let counted =
            self.reservations.values().filter(|one| one.is_maintenance || !first.displaces(role));
        let berths: usize = counted.clone().map(|one| one.berths.len()).sum();
        let is_within = counted.count() + periods.len() <= MAX_RESERVATIONS
            && berths + periods.len() * search.count <= MAX_BERTHS;
        ensure(is_within, || {
            format!(
                "the calendar holds {MAX_RESERVATIONS} reservations, of {MAX_BERTHS} nodes in all"
            )
        })?;
        first.berths = search.choose(&first, &periods, role)?;
        let all = (1..).zip(periods).map(|(number, (from_ms, until_ms))| Reservation {
            id: JobId::reservation(self.last_reservation + number),
            from: instant(from_ms).unwrap_or(now),
            until: instant(until_ms).unwrap_or(now),
            ..first.clone()
        });
        let all: Vec<Reservation> = all.collect();
        self.check_quotas(&all, role, now).map(|()| all)
    }

    /// The reservations that a change applies to, as they would be after it. Those that are to be
    /// released are returned as they are.
    pub fn rebooked(
        &self,
        id: JobId,
        change: &Rebooking,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Vec<Reservation>, Refusal> {
        let holder = &self.reservations.get(&id).ok_or(Refusal::NoSuchJob(id))?.holder.name;
        let is_onward = matches!(
            change,
            Rebooking::Release { onward: true } | Rebooking::HandOver { onward: true, .. }
        );
        let meant = self.onward(id).filter(|one| {
            (is_onward || one.id == id) && !one.state.is_over() && one.holder.name == *holder
        });
        let mut meant: Vec<Reservation> = meant.cloned().collect();
        ensure(!meant.is_empty(), || format!("{id} is over"))?;
        match change {
            Rebooking::Release { .. } => {}
            Rebooking::HandOver { to, .. } => {
                ensure(is_a_name(&to.name), || "that is not a user's name".into())?;
                let account = self.account_for(&to.name, "")?;
                for one in &mut meant {
                    let giver = (one.holder.name.clone(), one.account.clone());
                    if one.booked_by.is_none() && role == Some(BookerRole::User) {
                        one.booker_uid = Some(one.holder.uid);
                    }
                    let booked_by = one.booked_by.take().or(Some(giver));
                    one.booked_by = booked_by.filter(|_| role == Some(BookerRole::User));
                    one.holder = to.clone();
                    one.account = account.clone();
                    self.ensure_open_to_holder(one)?;
                }
                self.check_quotas(&meant, role, now)?;
            }
            Rebooking::Stretch(_) | Rebooking::Move { .. } => {
                meant = vec![self.rebook(&meant[0], change.clone(), role, now)?];
            }
        }
        // What maintenance did to them is no longer news.
        meant.iter_mut().for_each(|one| one.reason = None);
        Ok(meant)
    }

    /// A reservation as it would be after a change of its times or its nodes.
    fn rebook(
        &self,
        old: &Reservation,
        change: Rebooking,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<Reservation, Refusal> {
        let shifted = |at: Timestamp, by| at.checked_add(by).unwrap_or(Timestamp::MAX);
        let (from, until, on) = match change {
            Rebooking::Stretch(seconds) => {
                (old.from, shifted(old.until, SignedDuration::from_secs(seconds)), BTreeSet::new())
            }
            Rebooking::Move { from, until, on } => {
                let from = from.unwrap_or(old.from);
                (from, until.unwrap_or(shifted(from, old.until.duration_since(old.from))), on)
            }
            Rebooking::Release { .. } | Rebooking::HandOver { .. } => return Ok(old.clone()),
        };
        let (mut new, keeps_nodes) =
            (old.clone(), on.is_empty() || on.iter().eq(old.berths.keys()));
        let has_begun = old.is_active() || old.from <= now;
        ensure(!has_begun || from == old.from && keeps_nodes, || {
            format!("{} has begun, so only its end can be changed", old.id)
        })?;
        ensure(until > now, || format!("{} would have ended already; release it instead", old.id))?;
        let period = tidy(if has_begun { now } else { from }, until, now)?;
        new.from = instant(period.0).filter(|_| !has_begun).unwrap_or(old.from);
        new.until = instant(period.1).unwrap_or(until);
        if keeps_nodes && old.from <= new.from && new.until <= old.until {
            return Ok(new);
        }
        if old.is_maintenance && role == Some(BookerRole::User) {
            return Err(Refusal::Forbidden("only an admin may move or extend maintenance".into()));
        }
        new.booked_by = None;
        if !keeps_nodes {
            new.extent = Extent { nodes: None, on, ..Extent::clone(&old.extent) }.into();
        }
        new.berths = if has_begun {
            let own = old.berths.iter().filter_map(|(name, &amount)| {
                self.nodes.get_key_value(name).map(|(name, node)| (name, node, amount))
            });
            let (candidates, now_ms): (Vec<_>, _) = (own.collect(), now.as_millisecond());
            let (count, except) = (candidates.len(), Some(old.id));
            let more = (old.until.as_millisecond(), period.1);
            Search { scheduler: self, candidates, count, except, now_ms }.choose(
                &new,
                &[more],
                role,
            )?
        } else {
            self.search(&new, now)?.choose(&new, &[period], role)?
        };
        self.check_quotas(std::slice::from_ref(&new), role, now).map(|()| new)
    }

    /// Prefers the nodes that it has, then those that are in service, have no GPUs to strand, and
    /// are smallest.
    fn search(&self, one: &Reservation, now: Timestamp) -> Result<Search<'_>, Refusal> {
        let Extent { nodes, on, features, .. } = &*one.extent;
        if let Some(unknown) = on.iter().find(|name| !self.nodes.contains_key(name)) {
            return Err(Refusal::NoSuchNode(unknown.clone()));
        }
        let allowed = self.nodes.iter().filter(|(name, node)| {
            let is_meant = if on.is_empty() { !node.is_workstation } else { on.contains(name) };
            is_meant && features.is_subset(&node.inventory.features) && self.may_book(one, name)
        });
        let mut candidates: Vec<_> = allowed
            .clone()
            .filter_map(|(name, node)| Some((name, node, amount_on(node, &one.extent)?)))
            .collect();
        let count = nodes.map_or(on.len().max(1), |count| count as usize);
        ensure(candidates.len() >= count, || {
            let (wanted, allowed) = (format_count(count as u64, "node"), allowed.count());
            let (which, holder) =
                (if features.is_empty() { "" } else { " with those features" }, &one.holder.name);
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
            let is_own = one.berths.contains_key(name);
            (
                !is_own,
                node.closure.is_some(),
                offered.gpus > 0 && amount.gpus == 0,
                offered.gpus,
                offered.cpus,
            )
        });
        let (except, now_ms) = (Some(one.id), now.as_millisecond());
        Ok(Search { scheduler: self, candidates, count, except, now_ms })
    }

    /// Nobody gets, by a gift, nodes whose partitions are closed to them.
    fn ensure_open_to_holder(&self, one: &Reservation) -> Result<(), Refusal> {
        let closed = one.berths.keys().find(|name| !self.may_book(one, name));
        closed.map_or(Ok(()), |name| {
            Err(Refusal::Invalid(format!("{} may not use {name}", one.holder.name)))
        })
    }

    fn may_book(&self, one: &Reservation, node: &Name) -> bool {
        let mut partitions = self.rules.partitions.values();
        one.is_maintenance
            || partitions.any(|it| it.has(node) && it.admits(&one.holder.name, &one.account))
    }

    /// `new` are all of one holder and one account, and take the place of any with their ids.
    fn check_quotas(
        &self,
        new: &[Reservation],
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        if let Some(role) = role {
            self.check_booking_limits(new, role, now)?;
        }
        let Some(first) = new.first().filter(|first| !first.is_maintenance) else { return Ok(()) };
        let ids: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
        let standing = self
            .reservations
            .values()
            .filter(|one| !(one.state.is_over() || one.is_maintenance || ids.contains(&one.id)));
        for who in Limited::pair(&first.holder.name, &first.account) {
            let allowance = self.allowance_for(who);
            let own = standing.clone().chain(new).filter(|one| one.counts_for(who, first));
            if let Some(most) = allowance.max_reservations {
                ensure(own.clone().count() <= most as usize, || {
                    format!("{who} may hold at most {}", format_count(most, "reservation"))
                })?;
            }
            let left =
                |one: &Reservation| one.until.duration_since(one.from.max(now)).as_secs_f64();
            let hours: f64 = own.map(|one| one.cpus() as f64 * left(one).max(0.0) / 3600.0).sum();
            if let Some(most) = allowance.max_reserved_cpu_hours {
                ensure(hours <= most.into(), || {
                    format!(
                        "{who} may have at most {most} CPU-hours booked, and that makes {hours:.1}"
                    )
                })?;
            }
        }
        Ok(())
    }
}
