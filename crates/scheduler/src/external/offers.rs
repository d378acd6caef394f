//! Offers the capacity that the queue leaves over to connected frameworks, by Dominant Resource
//! Fairness.
//!
//! Offers exist only on the leader and are never committed. The queue ignores them, so an offer is
//! rescinded when its resources are taken, and a framework cannot delay a job by sitting on an
//! offer.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::config::rules::Partition;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::{Name, RandomId};
use jiff::Timestamp;

use crate::planner::free_capacity::NodeCapacity;
use crate::planner::pass::SchedulingPass;
use crate::reservations::reserved_load::LimitOwner;
use crate::state::accounting::exceeded_limit;
use crate::state::calendar::Occupancy;
use crate::state::demand::Amount;
use crate::state::external::Framework;
use crate::state::node::LiveNode;
use crate::state::{Scheduler, end_time_ms, preemption_for};

/// The smallest amount worth offering.
const MIN_OFFER: Amount = Amount { cpus: 1, memory_bytes: 32 << 20, gpus: 0 };
/// The shortest time for which declined resources are withheld. Otherwise an idle framework that
/// holds nothing would be offered everything forever.
const MIN_REFUSAL_MS: i64 = 1000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offer {
    pub id: RandomId,
    pub framework: RandomId,
    pub node: Name,
    pub amount: Amount,
    expires_ms: i64,
    /// Whether the offer has been accepted and its tasks are being committed.
    is_accepted: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum OfferEvent {
    Offered(Offer),
    Rescinded(Offer),
}

#[derive(Default)]
struct OfferRecipient {
    takes_gpus: bool,
    is_suppressed: bool,
    /// What the framework has declined on each node, and until when. A larger amount is offered at
    /// once.
    filters: BTreeMap<Name, (Amount, i64)>,
    /// The sequence number of the framework's latest offer.
    last_offer: u64,
}

/// The leader's outstanding offers, and the frameworks that receive them.
pub struct OfferAllocator {
    recipients: BTreeMap<RandomId, OfferRecipient>,
    offers: BTreeMap<RandomId, Offer>,
    last_offer: u64,
}

/// A framework's share and limits during one round of offers.
struct FrameworkShare<'a> {
    id: RandomId,
    framework: &'a Framework,
    partition: &'a Partition,
    occupancy: Occupancy,
    weight: f64,
    /// The resources that the limits of the framework's user and account still allow.
    allowed: Amount,
    /// The resources held by the framework's tasks and outstanding offers.
    held: Amount,
    /// Identifies the pair of user and account that the framework runs under. All frameworks of one
    /// such pair have a single fair share.
    owner: usize,
}

fn dominant_share(held: Amount, total: Amount) -> f64 {
    let parts =
        [(held.cpus, total.cpus), (held.memory_bytes, total.memory_bytes), (held.gpus, total.gpus)];
    parts.into_iter().map(|(held, total)| held as f64 / total.max(1) as f64).fold(0.0, f64::max)
}

impl OfferAllocator {
    /// Creates an allocator. Offer ids start from `seed`, so that they are not confused with
    /// another leader's.
    pub fn new(seed: RandomId) -> Self {
        Self { recipients: BTreeMap::new(), offers: BTreeMap::new(), last_offer: seed.0 >> 1 }
    }

    pub fn join(&mut self, framework: RandomId, takes_gpus: bool) {
        self.leave(framework);
        self.recipients
            .insert(framework, OfferRecipient { takes_gpus, ..OfferRecipient::default() });
    }

    pub fn leave(&mut self, framework: RandomId) {
        self.recipients.remove(&framework);
        self.offers.retain(|_, offer| offer.framework != framework || offer.is_accepted);
    }

    pub fn suppress(&mut self, framework: RandomId) {
        self.recipients.entry(framework).and_modify(|recipient| recipient.is_suppressed = true);
    }

    pub fn revive(&mut self, framework: RandomId) {
        if let Some(recipient) = self.recipients.get_mut(&framework) {
            recipient.is_suppressed = false;
            recipient.filters = BTreeMap::new();
        }
    }

    /// Marks the given offers as accepted, and returns those that were still valid. Each must later
    /// be passed to [`Self::settle`].
    pub fn accept(&mut self, framework: RandomId, ids: &BTreeSet<RandomId>) -> Vec<Offer> {
        let accepted = ids.iter().filter_map(|id| {
            let offer = self.offers.get_mut(id).filter(|it| it.framework == framework)?;
            (!std::mem::replace(&mut offer.is_accepted, true)).then(|| offer.clone())
        });
        accepted.collect()
    }

    /// Removes offers, of which `used` went to tasks on each node, and withholds the remainder from
    /// their framework for `refuse_ms`.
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
            let Some(recipient) = self.recipients.get_mut(&framework) else { continue };
            let (rest, refuse_ms) = match used.get(node) {
                Some(&used) => (amount - used, refuse_ms),
                None => (amount, refuse_ms.max(MIN_REFUSAL_MS)),
            };
            recipient
                .filters
                .insert(node.clone(), (rest, now.as_millisecond().saturating_add(refuse_ms)));
        }
    }

    fn framework_shares<'a>(
        &self,
        scheduler: &'a Scheduler,
        now_ms: i64,
    ) -> (Vec<FrameworkShare<'a>>, Vec<Amount>) {
        let mut framework_shares = Vec::new();
        let mut owners = Vec::new();
        let mut indexes = BTreeMap::new();
        let mut offered = BTreeMap::<RandomId, Amount>::new();
        for one in self.offers.values() {
            *offered.entry(one.framework).or_default() += one.amount;
        }
        let booked = scheduler.reserved_loads(scheduler.charged_reservations(), None, now_ms);
        for (&id, framework) in &scheduler.frameworks {
            let Framework { user, account, tasks, .. } = framework;
            let holdings = tasks.values().filter_map(|task| {
                scheduler.nodes.get(&task.node)?.holdings.get(&task.job?).map(|held| held.amount)
            });
            let held = holdings.sum::<Amount>() + offered.get(&id).copied().unwrap_or_default();
            let owner = *indexes.entry((&user.name, account)).or_insert(owners.len());
            owners.resize(indexes.len(), Amount::default());
            owners[owner] += held;
            let requested = Resources { account: account.clone(), ..Resources::default() };
            let Ok((_, partition)) = scheduler.partition_for(&user.name, &requested) else {
                continue;
            };
            let mut usage_and_limits = scheduler.usage_and_limits(&user.name, account);
            let limit = partition.default_time_seconds.or(partition.max_time_seconds);
            // Reservations count against their owner's limits too. Leave room for those that will
            // be active while a task launched from this offer could still be running.
            for ((held, _), limit_owner) in
                usage_and_limits.iter_mut().zip(LimitOwner::user_and_account(&user.name, account))
            {
                let until_ms = limit.map_or(now_ms + 1, |_| end_time_ms(now_ms, limit));
                let peaks = booked.get(&limit_owner).into_iter().flat_map(|load| &load.0);
                for peak in peaks.take_while(|peak| peak.at_ms < until_ms) {
                    held.jobs = held.jobs.max(peak.held.jobs);
                    held.cpus = held.cpus.max(peak.held.cpus);
                    held.gpus = held.gpus.max(peak.held.gpus);
                }
            }
            let is_at_limit =
                usage_and_limits.iter().any(|(held, of)| exceeded_limit(held, of, 1, 0).is_some());
            let occupancy = Occupancy::until(
                end_time_ms(now_ms, limit),
                preemption_for(partition, limit, true),
            );
            let shares = usage_and_limits.iter().map(|(_, of)| f64::from(of.shares.unwrap_or(1)));
            let weight = if is_at_limit { 0.0 } else { shares.product() };
            let left = |held: u64, most: Option<u32>| {
                most.map_or(Amount::UNLIMITED.cpus, |most| i64::from(most) - held as i64)
            };
            let allowed = usage_and_limits.iter().fold(Amount::UNLIMITED, |least, (held, of)| {
                least.min(Amount {
                    cpus: left(held.cpus, of.max_cpus),
                    gpus: left(held.gpus, of.max_gpus),
                    ..least
                })
            });
            let allowed = allowed - offered.get(&id).copied().unwrap_or_default();
            framework_shares.push(FrameworkShare {
                id,
                framework,
                partition,
                occupancy,
                weight,
                allowed,
                held,
                owner,
            });
        }
        (framework_shares, owners)
    }

    /// Runs one round: rescinds offers that have expired or whose resources are needed, then offers
    /// what is free.
    pub fn allocate(
        &mut self,
        scheduler: &Scheduler,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
    ) -> Vec<OfferEvent> {
        let now_ms = now.as_millisecond();
        let lasts_ms = end_time_ms(0, Some(scheduler.rules.policy.offer_seconds));
        let expired: Vec<Offer> =
            self.offers.values().filter(|one| one.expires_ms <= now_ms).cloned().collect();
        self.settle(&expired, &BTreeMap::new(), lasts_ms, now);
        let mut events: Vec<OfferEvent> =
            expired.into_iter().filter(|one| !one.is_accepted).map(OfferEvent::Rescinded).collect();
        for one in self.recipients.values_mut() {
            one.filters.retain(|_, (_, until_ms)| *until_ms > now_ms);
        }
        if self.offers.is_empty()
            && self.recipients.values().all(|recipient| recipient.is_suppressed)
        {
            return events;
        }

        let mut capacity = SchedulingPass::run(scheduler, live, now, |_, _| {}).capacity;
        let (mut framework_shares, mut owners) = self.framework_shares(scheduler, now_ms);
        let index_of: BTreeMap<RandomId, usize> =
            framework_shares.iter().map(|one| one.id).zip(0..).collect();
        // Skip nodes with an offer that has been accepted but not settled, since the scheduler's
        // state may or may not include that offer's tasks yet.
        let unsettled: BTreeSet<Name> = self
            .offers
            .values()
            .filter(|one| one.is_accepted)
            .map(|one| one.node.clone())
            .collect();
        let lapsed = self.offers.extract_if(.., |_, offer| {
            if unsettled.contains(&offer.node) {
                return false;
            }
            let share = index_of.get(&offer.framework).map(|&index| &framework_shares[index]);
            let Some((index, FrameworkShare { occupancy, .. })) =
                capacity.index_of(&offer.node).zip(share)
            else {
                return true;
            };
            let node_capacity = &capacity.nodes[index];
            let is_valid = node_capacity
                .unclaimed(node_capacity.free + node_capacity.withheld, *occupancy)
                .covers(offer.amount);
            is_valid.then(|| capacity.take(index, offer.amount, *occupancy, None)).is_none()
        });
        events.extend(lapsed.map(|(_, offer)| OfferEvent::Rescinded(offer)));

        let total: Amount =
            capacity.nodes.iter().map(|node_capacity| node_capacity.node.offered()).sum();
        for node_capacity in capacity.nodes.iter().filter(|node_capacity| {
            node_capacity.free.covers(MIN_OFFER) && !unsettled.contains(node_capacity.name)
        }) {
            let candidates = framework_shares.iter().enumerate().filter_map(|(index, one)| {
                let recipient = self.recipients.get(&one.id)?;
                let shares = [owners[one.owner], one.held].map(|held| dominant_share(held, total));
                Some((
                    (shares[0] / one.weight, shares[1], recipient.last_offer),
                    index,
                    recipient.offerable(one, node_capacity)?,
                ))
            });
            let first = candidates
                .min_by(|(a, ..), (b, ..)| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
            let Some((_, index, amount)) = first else { continue };
            let winner = &mut framework_shares[index];
            winner.held += amount;
            winner.allowed -= amount;
            owners[winner.owner] += amount;
            self.last_offer += 1;
            self.recipients
                .entry(winner.id)
                .and_modify(|recipient| recipient.last_offer = self.last_offer);
            let offer = Offer {
                id: RandomId(self.last_offer),
                framework: winner.id,
                node: node_capacity.name.clone(),
                amount,
                expires_ms: now_ms.saturating_add(lasts_ms),
                is_accepted: false,
            };
            self.offers.insert(offer.id, offer.clone());
            events.push(OfferEvent::Offered(offer));
        }
        events
    }
}

impl OfferRecipient {
    /// Returns what this framework could be offered on a node.
    fn offerable(&self, share: &FrameworkShare, node_capacity: &NodeCapacity) -> Option<Amount> {
        let is_open = !self.is_suppressed
            && share.weight > 0.0
            && share.partition.contains(node_capacity.name)
            && node_capacity.node.is_allowed(
                node_capacity.name,
                &share.framework.user,
                &Resources::default(),
            );
        let free = is_open.then(|| {
            node_capacity.unclaimed(node_capacity.free, share.occupancy).min(share.allowed)
        })?;
        let memory_bytes = free.memory_bytes >> 20 << 20;
        let gpus = if self.takes_gpus { free.gpus.max(0) } else { 0 };
        let amount = Amount { memory_bytes, gpus, ..free };
        // Available memory fluctuates, so only a substantial increase justifies a new offer.
        let is_refused = |(refused, _): &(Amount, i64)| {
            Amount { memory_bytes: refused.memory_bytes + refused.memory_bytes / 16, ..*refused }
                .covers(amount)
        };
        (amount.covers(MIN_OFFER) && !self.filters.get(node_capacity.name).is_some_and(is_refused))
            .then_some(amount)
    }
}
