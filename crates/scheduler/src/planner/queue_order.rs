//! Puts the waiting jobs in the order in which a pass considers them.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::config::qos::Qos;
use anthill_protocol::config::rules::Partition;
use anthill_protocol::job::choices::PartitionChoice;
use jiff::Timestamp;

use super::owners::ActiveOwners;
use super::priority::{StandingFlags, overdue_seconds, tier_of};
use super::top::put_top_jobs_first;
use crate::reservations::deadline::min_run_ms;
use crate::state::accounting::AssociationId;
use crate::state::calendar::Occupancy;
use crate::state::demand::Demand;
use crate::state::queue_index::{QueueIndex, QueuedJob};
use crate::state::{Job, Scheduler, end_time_ms, preemption_for};

/// How many jobs are copied from the index at a time. Each copy is a cache miss, and a loop that
/// does nothing else lets the CPU wait for many of them at once.
const BATCH_JOBS: usize = 128;

/// A job in the priority order. It copies the fields needed to skip the job, because reading the
/// job itself is a cache miss. A job that waits in several partitions has an entry for each.
#[derive(Clone, Copy)]
pub(crate) struct QueueEntry<'a> {
    pub(crate) job: &'a Job,
    pub(crate) id: JobId,
    pub(crate) association: AssociationId,
    pub(crate) is_suspended: bool,
    /// The time from which the job's wait is counted.
    pub(crate) since_ms: i64,
    pub(crate) overdue_at_ms: i64,
    pub(crate) flags: StandingFlags,
    /// Whether the job's partition no longer accepts such jobs.
    pub(crate) is_rejected_by_partition: bool,
    /// The job's earliest start time, if that is in the future.
    pub(crate) not_before: Option<Timestamp>,
    /// The job's occupancy if it started now.
    pub(crate) occupancy: Occupancy,
    /// The reservation that the job runs in, if any.
    pub(crate) reservation: Option<JobId>,
    /// Whether the job's request rules out none of the nodes that an ordinary job in its partition
    /// may use, and opens no others to it.
    pub(crate) is_unconstrained: bool,
    pub(crate) demand: Demand,
    /// The index of the job's partition.
    pub(crate) partition: usize,
    pub(crate) tier: i32,
    /// For a job that waits in several partitions, the defaults that it gets in this entry's
    /// partition.
    pub(crate) choice: Option<&'a PartitionChoice>,
    pub(crate) qos: Option<&'a Qos>,
    /// Above zero if the job has been moved to the top of its user's jobs.
    pub(crate) top: u32,
    pub(crate) has_licenses: bool,
    pub(crate) has_node_range: bool,
}

impl QueueEntry<'_> {
    /// Returns the job's time limit in this entry's partition.
    pub(crate) fn time_seconds(&self) -> Option<u64> {
        self.job.record.resources.time_seconds.or(self.choice.and_then(|it| it.time_seconds))
    }
}

#[derive(Clone, Copy)]
enum PriorityClass {
    Suspended,
    Overdue,
    Ordinary,
}

/// A job's place in the order, for one of its partitions. The lowest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    /// The tier, the `PriorityClass` and the rank within that class. One number sorts faster than
    /// three.
    rank: u128,
    id: JobId,
    /// The index of the partition among the job's choices.
    choice: u8,
    /// The job's position in the queue's index.
    position: u32,
    flags: StandingFlags,
}

fn combined_rank(tier: i32, class: PriorityClass, rank: i64) -> u128 {
    u128::from(i32::MAX.abs_diff(tier)) << 96
        | (class as u128) << 64
        | u128::from(rank.abs_diff(i64::MIN))
}

/// The waiting jobs, with the rules that apply to them at one instant.
struct WaitingJobs<'a> {
    scheduler: &'a Scheduler,
    queue: &'a QueueIndex,
    partitions: Vec<(&'a String, &'a Partition)>,
    /// For each route, the index of its partition, and its class of service.
    routes: Vec<(Option<usize>, Option<&'a Qos>)>,
    has_bookings: bool,
    now_ms: i64,
}

impl<'a> WaitingJobs<'a> {
    fn new(scheduler: &'a Scheduler, now_ms: i64) -> Self {
        let queue = scheduler.jobs.queue();
        let mut waiting = Self {
            scheduler,
            queue,
            partitions: scheduler.rules.partitions.iter().collect(),
            routes: vec![(None, None); queue.routes().len()],
            has_bookings: scheduler.nodes.values().any(|node| !node.bookings.is_empty()),
            now_ms,
        };
        for ((partition, qos), &route) in queue.routes() {
            waiting.routes[route as usize] =
                (waiting.partition_index(partition), scheduler.rules.qos.get(qos));
        }
        waiting
    }

    fn partition_index(&self, name: &String) -> Option<usize> {
        self.partitions.binary_search_by_key(&name, |(name, _)| name).ok()
    }

    /// Returns the index of the job's chosen partition, or else of its only one.
    fn partition_of(&self, queued: &QueuedJob, choice: Option<&PartitionChoice>) -> Option<usize> {
        match choice {
            Some(choice) => self.partition_index(&choice.name),
            None => self.routes[queued.route as usize].0,
        }
    }

    fn sorted_keys(&self, owners: &ActiveOwners) -> Vec<SortKey> {
        let mut keys = Vec::with_capacity(self.queue.len());
        let mut with_top_jobs = BTreeSet::new();
        for position in 0..self.queue.len() {
            let queued = &self.queue.at(position);
            if queued.top > 0 {
                with_top_jobs.insert(queued.association);
            }
            let qos = self.routes[queued.route as usize].1;
            let Some(standing) = self.scheduler.standing(queued, qos, owners, self.now_ms) else {
                continue;
            };
            let (class, rank) = if queued.is_suspended {
                (PriorityClass::Suspended, 0)
            } else if standing.flags.goes_first {
                (PriorityClass::Overdue, queued.since_ms)
            } else {
                (PriorityClass::Ordinary, (-standing.terms.sum() * 1e9) as i64)
            };
            let choices = choices_of(queued);
            for index in 0..choices.len().max(1) {
                let Some(partition) = self.partition_of(queued, choices.get(index)) else {
                    continue;
                };
                let tier = tier_of(queued, self.partitions[partition].1);
                keys.push(SortKey {
                    rank: combined_rank(tier, class, rank),
                    id: queued.id,
                    choice: index as u8,
                    flags: standing.flags,
                    position: position as u32,
                });
            }
        }
        keys.sort_unstable();
        if !with_top_jobs.is_empty() {
            // A short job must not be backfilled before one that its user has moved to the top.
            for key in keys.iter_mut().filter(|key| key.flags.is_short) {
                key.flags.is_short = !with_top_jobs.contains(&self.job_at(key).association);
            }
            put_top_jobs_first(&mut keys, |key| self.entry(key, &self.job_at(key)));
        }
        keys
    }

    fn job_at(&self, key: &SortKey) -> QueuedJob<'a> {
        self.queue.at(key.position as usize)
    }

    #[inline]
    fn entry(&self, key: &SortKey, queued: &QueuedJob<'a>) -> Option<QueueEntry<'a>> {
        let rare = queued.rare_options;
        let choice = choices_of(queued).get(usize::from(key.choice));
        let partition = self.partition_of(queued, choice)?;
        let rules = self.partitions[partition].1;
        let qos = self.routes[queued.route as usize].1;
        let reservation = rare.and_then(|requested| requested.reservation);
        let time_seconds = queued.time_seconds.or(choice.and_then(|it| it.time_seconds));
        let mut occupancy = Occupancy::until(
            end_time_ms(self.now_ms, time_seconds),
            preemption_for(rules, time_seconds, queued.is_framework_task),
        );
        if time_seconds.is_none() && reservation.is_none() && self.has_bookings {
            occupancy.certain_until_ms = self.now_ms + min_run_ms(&queued.job.record);
        }
        let overdue_seconds = overdue_seconds(&self.scheduler.rules.policy, key.flags.is_wide);
        let owner = &self.scheduler.accounting.associations[queued.association];
        Some(QueueEntry {
            job: queued.job,
            id: queued.id,
            association: queued.association,
            is_suspended: queued.is_suspended,
            since_ms: queued.since_ms,
            overdue_at_ms: end_time_ms(queued.since_ms, Some(overdue_seconds)),
            flags: key.flags,
            is_rejected_by_partition: reservation.is_none()
                && !rules.still_admits(&owner.user, &owner.account, time_seconds),
            not_before: rare
                .and_then(|requested| requested.not_before)
                .filter(|at| at.as_millisecond() > self.now_ms),
            occupancy,
            reservation,
            is_unconstrained: queued.is_unconstrained
                && qos.is_none_or(|qos| qos.max_nodes.is_none()),
            demand: rare.zip(choice).map_or(queued.demand, |(requested, choice)| {
                queued.demand.in_partition(requested, choice)
            }),
            partition,
            tier: tier_of(queued, rules),
            choice,
            qos,
            top: queued.top,
            has_licenses: rare.is_some_and(|requested| !requested.licenses.is_empty()),
            has_node_range: rare.is_some_and(|requested| requested.node_range.is_some()),
        })
    }
}

/// Returns the partitions in which the job waits, if there are several.
fn choices_of<'a>(queued: &QueuedJob<'a>) -> &'a [PartitionChoice] {
    let requested = queued.rare_options.filter(|_| !queued.is_suspended);
    requested.map_or(&[], |requested| &requested.partitions)
}

/// The jobs that are waiting to start or resume, in priority order.
pub(crate) struct QueueOrder<'a> {
    waiting: WaitingJobs<'a>,
    keys: Vec<SortKey>,
}

impl<'a> QueueOrder<'a> {
    pub(crate) fn new(scheduler: &'a Scheduler, owners: &ActiveOwners, now_ms: i64) -> Self {
        let waiting = WaitingJobs::new(scheduler, now_ms);
        Self { keys: waiting.sorted_keys(owners), waiting }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = QueueEntry<'a>> {
        self.keys.chunks(BATCH_JOBS).flat_map(|keys| {
            let jobs: Vec<_> = keys.iter().map(|key| self.waiting.job_at(key)).collect();
            keys.iter().zip(jobs).filter_map(|(key, queued)| self.waiting.entry(key, &queued))
        })
    }

    /// Lists the short jobs that come after `entry`, and that wait in its partition alone.
    pub(super) fn short_jobs_behind(
        &self,
        entry: &QueueEntry,
    ) -> impl Iterator<Item = QueueEntry<'a>> {
        let behind = self.keys.iter().skip_while(|key| key.id != entry.id);
        let short = behind.filter(|key| key.flags.is_short);
        let entries = short.filter_map(|key| self.waiting.entry(key, &self.waiting.job_at(key)));
        entries.filter(|short| short.partition == entry.partition && short.choice.is_none())
    }
}
