//! Offers what the queue leaves over to the frameworks that are connected, by Dominant Resource
//! Fairness.
//!
//! Only the leader has a market, and it is never committed. The queue takes no notice of offers, so
//! one is rescinded when its room has gone, and no framework can hold a job up by keeping it.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::resources::Resources;
use anthill_protocol::rules::Partition;
use anthill_protocol::{Name, RandomId};
use jiff::Timestamp;

use crate::booked_load::Limited;
use crate::calendar::Stay;
use crate::ledger::limit_in_the_way;
use crate::need::Amount;
use crate::plan::Pass;
use crate::rooms::Room;
use crate::state::{after, yields};
use crate::{Framework, LiveNode, Scheduler};

/// Less is not worth an offer.
const LEAST: Amount = Amount { cpus: 1, memory_bytes: 32 << 20, gpus: 0 };
/// Or a framework that has nothing, and wants nothing, would be offered everything for ever.
const LEAST_REFUSAL_MS: i64 = 1000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offer {
    pub id: RandomId,
    pub framework: RandomId,
    pub node: Name,
    pub amount: Amount,
    expires_ms: i64,
    /// Accepted, while its tasks are being committed.
    is_spent: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum News {
    Offered(Offer),
    Rescinded(Offer),
}

#[derive(Default)]
struct Bidder {
    takes_gpus: bool,
    is_suppressed: bool,
    /// What it has refused of each node, and until when. More than that is offered at once.
    filters: BTreeMap<Name, (Amount, i64)>,
    /// The number of its last offer.
    served: u64,
}

pub struct Market {
    bidders: BTreeMap<RandomId, Bidder>,
    offers: BTreeMap<RandomId, Offer>,
    last_offer: u64,
}

/// A framework's place in one round.
struct Claimant<'a> {
    id: RandomId,
    framework: &'a Framework,
    partition: &'a Partition,
    stay: Stay,
    weight: f64,
    /// What its user's and its account's limits leave.
    allowed: Amount,
    /// By its tasks and its offers.
    held: Amount,
    /// The frameworks of one user in one account have one share between them.
    owner: usize,
}

fn dominant_share(held: Amount, total: Amount) -> f64 {
    let parts =
        [(held.cpus, total.cpus), (held.memory_bytes, total.memory_bytes), (held.gpus, total.gpus)];
    parts.into_iter().map(|(held, total)| held as f64 / total.max(1) as f64).fold(0.0, f64::max)
}

impl Market {
    /// Offers are numbered from `seed`, so that those of another leader are not taken for them.
    pub fn new(seed: RandomId) -> Self {
        Self { bidders: BTreeMap::new(), offers: BTreeMap::new(), last_offer: seed.0 >> 1 }
    }

    pub fn join(&mut self, framework: RandomId, takes_gpus: bool) {
        self.leave(framework);
        self.bidders.insert(framework, Bidder { takes_gpus, ..Bidder::default() });
    }

    pub fn leave(&mut self, framework: RandomId) {
        self.bidders.remove(&framework);
        self.offers.retain(|_, offer| offer.framework != framework || offer.is_spent);
    }

    pub fn suppress(&mut self, framework: RandomId) {
        self.bidders.entry(framework).and_modify(|bidder| bidder.is_suppressed = true);
    }

    pub fn revive(&mut self, framework: RandomId) {
        if let Some(bidder) = self.bidders.get_mut(&framework) {
            (bidder.is_suppressed, bidder.filters) = (false, BTreeMap::new());
        }
    }

    /// Those of the offers that still stand. Each must be [`Self::settle`]d.
    pub fn spend(&mut self, framework: RandomId, ids: &BTreeSet<RandomId>) -> Vec<Offer> {
        let spent = ids.iter().filter_map(|id| {
            let offer = self.offers.get_mut(id).filter(|it| it.framework == framework)?;
            (!std::mem::replace(&mut offer.is_spent, true)).then(|| offer.clone())
        });
        spent.collect()
    }

    /// Takes back offers, of which `used` went to tasks on each node, and keeps the rest from
    /// their framework for a while.
    pub fn settle(
        &mut self,
        offers: &[Offer],
        used: &BTreeMap<Name, Amount>,
        refuse_ms: i64,
        now: Timestamp,
    ) {
        let mut left = BTreeMap::<(RandomId, &Name), Amount>::new();
        for offer in offers {
            self.offers.remove(&offer.id);
            *left.entry((offer.framework, &offer.node)).or_default() += offer.amount;
        }
        for ((framework, node), amount) in left {
            let Some(bidder) = self.bidders.get_mut(&framework) else { continue };
            let (rest, refuse_ms) = match used.get(node) {
                Some(&used) => (amount - used, refuse_ms),
                None => (amount, refuse_ms.max(LEAST_REFUSAL_MS)),
            };
            bidder
                .filters
                .insert(node.clone(), (rest, now.as_millisecond().saturating_add(refuse_ms)));
        }
    }

    fn claimants<'a>(
        &self,
        scheduler: &'a Scheduler,
        now_ms: i64,
    ) -> (Vec<Claimant<'a>>, Vec<Amount>) {
        let (mut claimants, mut owners, mut places) = (Vec::new(), Vec::new(), BTreeMap::new());
        let mut offered = BTreeMap::<RandomId, Amount>::new();
        self.offers
            .values()
            .for_each(|one| *offered.entry(one.framework).or_default() += one.amount);
        let booked = scheduler.booked_loads(scheduler.charged_reservations(), None, now_ms);
        for (&id, framework) in &scheduler.frameworks {
            let Framework { user, account, tasks, .. } = framework;
            let holdings = tasks.values().filter_map(|task| {
                scheduler.nodes.get(&task.node)?.holdings.get(&task.job?).map(|held| held.amount)
            });
            let held = holdings.sum::<Amount>() + offered.get(&id).copied().unwrap_or_default();
            let owner = *places.entry((&user.name, account)).or_insert(owners.len());
            owners.resize(places.len(), Amount::default());
            owners[owner] += held;
            let wanted = Resources { account: account.clone(), ..Resources::default() };
            let Ok((_, partition)) = scheduler.partition_for(&user.name, &wanted) else { continue };
            let mut entitlements = scheduler.entitlements(&user.name, account);
            let limit = partition.default_time_seconds.or(partition.max_time_seconds);
            // What their reservations will hold while a task runs is not theirs to be offered.
            for ((held, _), who) in entitlements.iter_mut().zip(Limited::pair(&user.name, account))
            {
                let until_ms = limit.map_or(now_ms + 1, |_| after(now_ms, limit));
                let peaks = booked.get(&who).into_iter().flat_map(|load| &load.0);
                for peak in peaks.take_while(|peak| peak.at_ms < until_ms) {
                    held.jobs = held.jobs.max(peak.held.jobs);
                    held.cpus = held.cpus.max(peak.held.cpus);
                    held.gpus = held.gpus.max(peak.held.gpus);
                }
            }
            let is_at_limit =
                entitlements.iter().any(|(held, of)| limit_in_the_way(held, of, 1, 0).is_some());
            let stay = Stay::until(after(now_ms, limit), yields(partition, limit, true));
            let shares = entitlements.iter().map(|(_, of)| f64::from(of.shares.unwrap_or(1)));
            let weight = if is_at_limit { 0.0 } else { shares.product() };
            let left = |held: u64, most: Option<u32>| {
                most.map_or(Amount::ALL.cpus, |most| i64::from(most) - held as i64)
            };
            let allowed = entitlements.iter().fold(Amount::ALL, |least, (held, of)| {
                least.min(Amount {
                    cpus: left(held.cpus, of.max_cpus),
                    gpus: left(held.gpus, of.max_gpus),
                    ..least
                })
            });
            let allowed = allowed - offered.get(&id).copied().unwrap_or_default();
            claimants.push(Claimant {
                id,
                framework,
                partition,
                stay,
                weight,
                allowed,
                held,
                owner,
            });
        }
        (claimants, owners)
    }

    /// Rescinds what has expired or is needed, and offers what is free.
    pub fn round(
        &mut self,
        scheduler: &Scheduler,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
    ) -> Vec<News> {
        let (now_ms, lasts_ms) =
            (now.as_millisecond(), after(0, Some(scheduler.rules.policy.offer_seconds)));
        let expired: Vec<Offer> =
            self.offers.values().filter(|one| one.expires_ms <= now_ms).cloned().collect();
        self.settle(&expired, &BTreeMap::new(), lasts_ms, now);
        let mut news: Vec<News> =
            expired.into_iter().filter(|one| !one.is_spent).map(News::Rescinded).collect();
        self.bidders
            .values_mut()
            .for_each(|one| one.filters.retain(|_, (_, until_ms)| *until_ms > now_ms));
        if self.offers.is_empty() && self.bidders.values().all(|bidder| bidder.is_suppressed) {
            return news;
        }

        let mut rooms = Pass::over(scheduler, live, now, |_, _| {}).rooms;
        let (mut claimants, mut owners) = self.claimants(scheduler, now_ms);
        let place_of: BTreeMap<RandomId, usize> =
            claimants.iter().map(|one| one.id).zip(0..).collect();
        // The books may or may not show those tasks yet.
        let unsettled: BTreeSet<Name> =
            self.offers.values().filter(|one| one.is_spent).map(|one| one.node.clone()).collect();
        let lapsed = self.offers.extract_if(.., |_, offer| {
            if unsettled.contains(&offer.node) {
                return false;
            }
            let claimant = place_of.get(&offer.framework).map(|&place| &claimants[place]);
            let Some((place, Claimant { stay, .. })) = rooms.find(&offer.node).zip(claimant) else {
                return true;
            };
            let room = &rooms.all[place];
            let stands = room.unpromised(room.free + room.withheld, *stay).covers(offer.amount);
            stands.then(|| rooms.take(place, offer.amount, *stay, None)).is_none()
        });
        news.extend(lapsed.map(|(_, offer)| News::Rescinded(offer)));

        let total: Amount = rooms.all.iter().map(|room| room.node.offered()).sum();
        for room in rooms
            .all
            .iter()
            .filter(|room| room.free.covers(LEAST) && !unsettled.contains(room.name))
        {
            let bids = claimants.iter().enumerate().filter_map(|(place, one)| {
                let bidder = self.bidders.get(&one.id)?;
                let shares = [owners[one.owner], one.held].map(|held| dominant_share(held, total));
                Some((
                    (shares[0] / one.weight, shares[1], bidder.served),
                    place,
                    bidder.bid(one, room)?,
                ))
            });
            let first = bids
                .min_by(|(a, ..), (b, ..)| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
            let Some((_, place, amount)) = first else { continue };
            let winner = &mut claimants[place];
            (winner.held, winner.allowed) = (winner.held + amount, winner.allowed - amount);
            owners[winner.owner] += amount;
            self.last_offer += 1;
            self.bidders.entry(winner.id).and_modify(|bidder| bidder.served = self.last_offer);
            let offer = Offer {
                id: RandomId(self.last_offer),
                framework: winner.id,
                node: room.name.clone(),
                amount,
                expires_ms: now_ms.saturating_add(lasts_ms),
                is_spent: false,
            };
            self.offers.insert(offer.id, offer.clone());
            news.push(News::Offered(offer));
        }
        news
    }
}

impl Bidder {
    /// What it could be offered of a room.
    fn bid(&self, claimant: &Claimant, room: &Room) -> Option<Amount> {
        let is_open = !self.is_suppressed
            && claimant.weight > 0.0
            && claimant.partition.has(room.name)
            && room.node.is_allowed(room.name, &claimant.framework.user, &Resources::default());
        let free =
            is_open.then(|| room.unpromised(room.free, claimant.stay).min(claimant.allowed))?;
        let (memory_bytes, gpus) =
            (free.memory_bytes >> 20 << 20, if self.takes_gpus { free.gpus.max(0) } else { 0 });
        let amount = Amount { memory_bytes, gpus, ..free };
        // Available memory wavers, which is not more to offer unless it is by much.
        let is_refused = |(refused, _): &(Amount, i64)| {
            Amount { memory_bytes: refused.memory_bytes + refused.memory_bytes / 16, ..*refused }
                .covers(amount)
        };
        (amount.covers(LEAST) && !self.filters.get(room.name).is_some_and(is_refused))
            .then_some(amount)
    }
}
