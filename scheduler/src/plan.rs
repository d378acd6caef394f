//! One pass over the queue.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anthill_protocol::placement::Grounds;
use anthill_protocol::rules::{Algorithm, Preemption};
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;

use crate::calendar::Stay;
use crate::need::{Amount, Arrangement, Need};
use crate::priority::{Owners, Turn};
use crate::rooms::{Claim, Rooms};
use crate::state::NEVER;
use crate::{LiveNode, Plan, Scheduler, Start, WaitReason};

/// This bounds the size of a decision. The next pass follows as soon as it is committed.
pub(crate) const MAX_STARTS: usize = 1000;
/// So many jobs of each partition may claim nodes, no two of them the same one.
const MAX_CLAIMS: u32 = 8;

/// All that decides where a job could go, but for its time limit.
pub(crate) type Shape<'a> = (Need, usize, [bool; 2], [&'a BTreeSet<Name>; 2], &'a BTreeSet<String>);

pub(crate) fn shape<'a>(&Turn { job, need, partition, .. }: &Turn<'a>) -> Shape<'a> {
    let wanted = &job.record.resources;
    let trust = [job.record.user.uid == 0, wanted.workstations];
    (need, partition, trust, [&wanted.on, &wanted.not_on], &wanted.features)
}

/// Whether, where `misfit` found no room, `other` is sure to find none.
fn rules_out(misfit: &Turn, other: &Turn) -> bool {
    let has_same_nodes = || {
        let ((.., trust, on, features), (.., others_trust, others_on, others_features)) =
            (shape(misfit), shape(other));
        (trust, on, features) == (others_trust, others_on, others_features)
    };
    misfit.stay.until_ms <= other.stay.until_ms
        && misfit.stay.certain_until_ms <= other.stay.certain_until_ms
        && (misfit.stay.yields, misfit.within) == (other.stay.yields, other.within)
        && misfit.need.is_within(&other.need)
        && misfit.partition == other.partition
        && (misfit.is_ordinary && other.is_ordinary || has_same_nodes())
}

pub(crate) struct Pass<'a> {
    scheduler: &'a Scheduler,
    now_ms: i64,
    pub(crate) rooms: Rooms<'a>,
    owners: Owners,
    /// How many tasks of each array this pass starts.
    started: HashMap<JobId, u32>,
    /// Room only shrinks, so what is larger or longer than one of these will not fit either.
    misfits: Vec<Turn<'a>>,
    /// The shapes that no claim or preemption could help.
    hopeless: Vec<Shape<'a>>,
    claims: Vec<u32>,
    /// The jobs that have claimed rooms by preemption.
    preempting: Vec<JobId>,
    /// The lowest that has jobs which can be preempted.
    preemptible_tier: Option<i32>,
    pub(crate) plan: Plan,
}

impl Scheduler {
    pub fn plan(&self, live: &BTreeMap<Name, LiveNode>, now: Timestamp) -> Plan {
        Pass::over(self, live, now, |_, _| {}).plan
    }
}

impl<'a> Pass<'a> {
    /// `waits` is told of the jobs that stay, in their order. Without a reason, one lacks room.
    pub(crate) fn over(
        scheduler: &'a Scheduler,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
        mut waits: impl FnMut(Turn<'a>, Option<WaitReason>),
    ) -> Self {
        let (now_ms, partitions) = (now.as_millisecond(), scheduler.rules.partitions.values());
        let owners = Owners::new(scheduler, now_ms);
        let turns = scheduler.turns(&owners, now_ms);
        let preemptible = partitions.clone().filter(|one| one.preemption != Preemption::Off);
        let mut pass = Self {
            scheduler,
            now_ms,
            rooms: Rooms::new(scheduler, live, now_ms),
            owners,
            started: HashMap::new(),
            misfits: Vec::new(),
            hopeless: Vec::new(),
            preempting: Vec::new(),
            claims: vec![0; partitions.len()],
            preemptible_tier: preemptible.map(|one| one.tier).min(),
            plan: Plan { recalls: scheduler.recalls(live), ..Plan::default() },
        };
        for turn in turns {
            if turn.is_suspended {
                pass.resume(&turn, scheduler.recaller(turn.job, live).is_none());
            } else if let Err(reason) = pass.place(&turn) {
                waits(turn, reason);
            }
        }
        pass
    }

    /// A suspended job is pinned, so it needs its own CPUs back. Meanwhile it keeps those that are.
    fn resume(&mut self, Turn { job, within, .. }: &Turn, is_welcome: bool) {
        let mut nodes = job.record.shares.iter().filter_map(|share| {
            Some((
                share,
                self.scheduler.nodes.get(&share.node).filter(|it| !it.bookings.is_empty())?,
            ))
        });
        let may_resume = nodes.all(|(share, node)| match self.rooms.find(&share.node) {
            Some(room) => job.may_resume_on(node, &self.rooms.all[room].calendar, self.now_ms),
            None => job.may_resume_on(node, &node.calendar(self.now_ms), self.now_ms),
        });
        if !may_resume {
            return;
        }
        let mut has_all = is_welcome && !job.is_kept_suspended();
        for share in &job.record.shares {
            let Some(node) = self.scheduler.nodes.get(&share.node) else { continue };
            let [cpus, usable] = node.returned_cpus(&node.holdings[&job.record.id]);
            has_all &= usable == i64::from(share.cpus);
            // A node that is draining has no room, and still finishes its jobs.
            if let Some(room) = self.rooms.find(&share.node) {
                let (free, withheld) = (self.rooms.all[room].free, self.rooms.all[room].withheld);
                has_all &= free.cpus + withheld.cpus >= cpus;
                // A job that is still clearing other nodes must find this one as it left it.
                has_all &= self.rooms.all[room].claim.is_none_or(|claim| {
                    claim.spare.cpus >= cpus || !self.preempting.contains(&claim.job)
                });
                let stay = Stay::until(NEVER, job.stay_on(node, self.now_ms).yields);
                self.rooms.take(room, Amount { cpus, ..Amount::default() }, stay, *within);
            }
        }
        self.plan.resumes.extend(has_all.then_some(job.record.attempt_id()));
    }

    fn place(&mut self, turn: &Turn<'a>) -> Result<(), Option<WaitReason>> {
        let &Turn { job, id, need, .. } = turn;
        if turn.is_barred {
            return Err(Some(WaitReason::Barred));
        }
        if let Some(at) = turn.not_before {
            return Err(Some(WaitReason::Begin(at)));
        }
        let user = &job.record.user.name;
        if let Some(reason) =
            turn.within.and_then(|id| self.scheduler.wait_to_enter(id, user, self.now_ms))
        {
            return Err(Some(reason));
        }
        let array =
            id.index().and_then(|_| self.scheduler.jobs.get(&id.submission())?.record.array);
        if let Some((array, most)) = array.and_then(|array| Some((array, array.throttle?)))
            && array.running + self.started.get(&id.submission()).unwrap_or(&0) >= most
        {
            return Err(Some(WaitReason::Throttle(most)));
        }
        if let Some(limit) = self.owners_limit_on(turn, need.fewest_cpus(), need.fewest_gpus()) {
            if turn.has_waited_long {
                self.owners.set_aside(turn.payer, need.fewest_cpus(), need.fewest_gpus());
            }
            return Err(Some(limit));
        }
        if self.plan.starts.len() == MAX_STARTS || self.rooms.is_spent() {
            return Err(None);
        }
        let may_fit = (turn.within.is_some() || need.fewest_cpus() as i64 <= self.rooms.free_cpus)
            && !self.is_known_misfit(turn);
        let mut best = match may_fit.then(|| self.try_with(turn, need)) {
            Some(Ok(best)) => best,
            Some(Err(Some(limit))) => return Err(Some(limit)),
            misfit => {
                if misfit.is_some() {
                    self.misfits.retain(|other| !rules_out(turn, other));
                    self.misfits.push(*turn);
                }
                let shares = self.rooms.partition(turn).time_sharing.jobs_per_cpu > 1;
                let preferred = || self.scheduler.preferred(job).into_iter().collect();
                let in_turns =
                    shares.then(|| self.rooms.place_in_turns(turn, &need, &preferred())).flatten();
                let in_turns = in_turns.filter(|(_, it)| self.limit_on(turn, &need, it).is_none());
                let Some((row, chosen)) = in_turns else { return Err(self.make_room(turn)) };
                // This has it wait for the nodes that it prefers.
                self.scheduler.refine(&self.rooms, (turn, &need), &chosen, self.now_ms)?;
                self.start(turn, (need, chosen), (row, Grounds::TimeShared));
                return Ok(());
            }
        };
        let mut longest = *turn;
        if turn.stay.may_be_cut_short() {
            (longest, best) = self.longest_stay(turn, best);
        }
        let turn = &longest;
        let mut most = job
            .record
            .resources
            .max_cpus
            .unwrap_or(0)
            .min(self.rooms.free_cpus.min(1 << 20) as u32);
        while best.0.cpus < most {
            let cpus = (best.0.cpus + most).div_ceil(2);
            match self.try_with(turn, need.with_cpus(cpus)) {
                Ok(more) => best = more,
                Err(_) => most = cpus - 1,
            }
        }
        let (need, plain) = best;
        let (better, grounds) =
            self.scheduler.refine(&self.rooms, (turn, &need), &plain, self.now_ms)?;
        match better.filter(|better| self.limit_on(turn, &need, better).is_none()) {
            Some(better) => self.start(turn, (need, better), (0, grounds)),
            None => self.start(turn, (need, plain), (0, grounds)),
        }
        Ok(())
    }

    /// Among the rooms that would do for a job with no time limit, finds those on which no
    /// reservation cuts it short, or else those that leave it most time, to within a doubling.
    fn longest_stay(
        &self,
        turn: &Turn<'a>,
        fitting: (Need, Arrangement),
    ) -> (Turn<'a>, (Need, Arrangement)) {
        let try_until = |certain_until_ms: i64| {
            let longer = Turn { stay: Stay { certain_until_ms, ..turn.stay }, ..*turn };
            self.try_with(&longer, turn.need).ok().map(|chosen| (longer, chosen))
        };
        if let Some(uncut) = try_until(NEVER) {
            return uncut;
        }
        let mut best = (*turn, fitting);
        // No reservation is over ten years ahead, so this soon fails.
        while let Some(longer) = try_until(2 * best.0.stay.certain_until_ms - self.now_ms) {
            best = longer;
        }
        best
    }

    /// Jobs that an admin runs during maintenance are under no limits.
    fn owners_limit_on(&self, turn: &Turn, cpus: u64, gpus: u64) -> Option<WaitReason> {
        let within = turn.within.and_then(|id| self.scheduler.reservations.get(&id));
        if within.is_some_and(|one| one.is_maintenance) {
            return None;
        }
        self.owners.obstacle(turn, cpus, gpus)
    }

    fn is_known_misfit(&mut self, turn: &Turn) -> bool {
        let needs_exact_match = self.rooms.may_want_whole_memory(&turn.need);
        let found = self.misfits.iter().position(|misfit| {
            rules_out(misfit, turn) && (!needs_exact_match || misfit.need == turn.need)
        });
        self.rooms.spend(found.unwrap_or(self.misfits.len()) / 4);
        // Those that rule out most move to the front.
        found.inspect(|&place| self.misfits.swap(place, place / 2)).is_some()
    }

    fn amounts(&self, need: &Need, chosen: &Arrangement) -> Vec<Amount> {
        chosen
            .iter()
            .map(|&(room, tasks)| need.amount(tasks, self.rooms.all[room].offered_cpus))
            .collect()
    }

    fn try_with(&self, turn: &Turn, need: Need) -> Result<(Need, Arrangement), Option<WaitReason>> {
        let chosen = self.rooms.place(turn, &need).ok_or(None)?;
        self.limit_on(turn, &need, &chosen).map_or(Ok((need, chosen)), |limit| Err(Some(limit)))
    }

    /// Exclusive and packed jobs hold what their nodes make them, so limits are checked again.
    fn limit_on(&self, turn: &Turn, need: &Need, chosen: &Arrangement) -> Option<WaitReason> {
        let (cpus, gpus) = totals(&self.amounts(need, chosen));
        let most = self.rooms.partition(turn).max_cpus.filter(|_| turn.within.is_none());
        let over = most.filter(|&most| cpus > most.into());
        self.owners_limit_on(turn, cpus, gpus).or(over.map(WaitReason::PartitionLimit))
    }

    fn start(
        &mut self,
        turn @ &Turn { job, stay, within, .. }: &Turn,
        (need, chosen): (Need, Arrangement),
        (row, grounds): (u32, Grounds),
    ) {
        let (id, amounts) = (job.record.id, self.amounts(&need, &chosen));
        let (cpus, gpus) = totals(&amounts);
        self.owners.take(turn, cpus, gpus);
        *self.started.entry(id.submission()).or_default() += 1;
        let (mut tasks, kind) = (Vec::new(), self.scheduler.placement_of(&job.record).kind);
        for ((room, count), amount) in chosen.into_iter().zip(amounts) {
            self.rooms.take(room, amount, stay, within);
            kind.into_iter().for_each(|kind| self.rooms.count_kind(room, kind));
            tasks.push((self.rooms.all[room].name.clone(), count));
        }
        tasks.sort_by(|(a, many), (b, few)| few.cmp(many).then(a.cmp(b)));
        let certain_until_ms = stay.may_be_cut_short().then_some(stay.certain_until_ms);
        self.plan.starts.push(Start {
            ignores_doubtful_kind: true,
            job: id,
            cpus_per_task: need.cpus,
            tasks,
            row,
            grounds,
            certain_until_ms,
        });
    }

    fn make_room(&mut self, turn: &Turn<'a>) -> Option<WaitReason> {
        if let Some(id) = turn.within {
            return Some(WaitReason::RoomWithin(id));
        }
        if self.claims[turn.partition] == MAX_CLAIMS || self.hopeless.contains(&shape(turn)) {
            return None;
        }
        let may_preempt = self.preemptible_tier.is_some_and(|tier| tier < turn.tier);
        if may_preempt {
            // A job that still waits for the nodes it prefers would not take the room that it had
            // cleared elsewhere, and its victims would be started and preempted without end.
            let preferred = self.scheduler.preferred_rooms(&self.rooms, turn, &turn.need);
            if let Err(reason) = self.scheduler.outwait_preference(turn, &preferred, self.now_ms) {
                return Some(reason);
            }
        }
        if may_preempt
            && let Some(victims) = self.scheduler.preempt_for(turn, &mut self.rooms, self.now_ms)
        {
            self.plan.preemptions.extend(victims.into_iter().map(|one| (one, turn.job.record.id)));
            self.preempting.push(turn.id);
            return Some(WaitReason::Preempting);
        }
        self.claims[turn.partition] += 1;
        match self.scheduler.rules.policy.algorithm {
            Algorithm::Fcfs => self.rooms.claim_all(turn),
            _ => self.rooms.claim_earliest(turn, self.now_ms),
        }
        // An array of jobs that can never run must not use up the claims of those that can.
        let is_its = |claim: &Claim| claim.job == turn.job.record.id;
        if !self.rooms.all.iter().any(|room| room.claim.as_ref().is_some_and(is_its)) {
            self.hopeless.push(shape(turn));
        }
        None
    }
}

fn totals(amounts: &[Amount]) -> (u64, u64) {
    amounts
        .iter()
        .fold((0, 0), |(cpus, gpus), one| (cpus + one.cpus as u64, gpus + one.gpus as u64))
}
