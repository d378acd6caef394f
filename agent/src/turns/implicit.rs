//! The rule by which one node hands its CPUs from job to job, knowing only of their messages.
//! `docs/workstations.md` states it as a model, and `simulation` tries it on made-up clusters.

use anthill_protocol::rota::TimeSharing;

const POLL_MS: f64 = 2.0;
/// A turn lasts at least so long, so that other nodes can follow before we give it up.
const GRACE_MS: f64 = 4.0 * POLL_MS;
/// How much the newest pause counts in the prediction of the next.
const NEWEST: f64 = 0.25;

/// What a job's sockets show at one poll.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Signs {
    pub(super) has_unread: bool,
    pub(super) has_received: bool,
}

#[derive(Clone)]
struct Contender {
    weight: f64,
    /// The time that it has had, over its weight.
    served_ms: f64,
    /// The time that it has had since its last message.
    quiet_ms: f64,
    /// The usual time between its messages, while it runs.
    pause_ms: f64,
}

pub(super) struct Arbiter {
    slice_ms: f64,
    /// The jobs from the oldest, and then local work if it has a share.
    all: Vec<Contender>,
    jobs: usize,
    holder: usize,
    /// The jobs that run beside the holder, on CPUs that it does not need.
    pub(super) alongside: Vec<usize>,
    turn_ms: f64,
    polled_ms: Option<f64>,
}

impl Arbiter {
    pub(super) fn new(terms: &TimeSharing, jobs: usize, rows: usize) -> Self {
        let job = Contender { weight: 1.0, served_ms: 0.0, quiet_ms: f64::INFINITY, pause_ms: 0.0 };
        let weight =
            rows as f64 * f64::from(terms.local_percent) / f64::from(100 - terms.local_percent);
        let mut all = vec![job.clone(); jobs];
        all.extend((weight > 0.0).then_some(Contender { weight, ..job }));
        Self {
            slice_ms: terms.slice_ms.into(),
            all,
            jobs,
            holder: 0,
            alongside: Vec::new(),
            turn_ms: 0.0,
            polled_ms: None,
        }
    }

    /// Keeps what is owed, or jobs that come and go would keep the others from their turns. `places`
    /// has each job's in the `former`, if it was there.
    pub(super) fn succeed(&mut self, former: &Self, places: impl Iterator<Item = Option<usize>>) {
        let local = (former.all.len() > former.jobs).then_some(former.jobs);
        let places: Vec<_> = places.chain([local]).take(self.all.len()).collect();
        for (one, place) in self.all.iter_mut().zip(&places) {
            match place {
                Some(place) => *one = Contender { weight: one.weight, ..former.all[*place] },
                None => one.served_ms = former.all[former.holder].served_ms,
            }
        }
        let least_served = (0..self.all.len())
            .min_by(|&a, &b| self.all[a].served_ms.total_cmp(&self.all[b].served_ms));
        let stays = places.iter().position(|place| *place == Some(former.holder));
        let now_at = |before: &usize| places.iter().position(|place| *place == Some(*before));
        self.alongside =
            former.alongside.iter().filter_map(now_at).filter(|_| stays.is_some()).collect();
        self.holder = stays.or(least_served).unwrap_or(0);
        (self.turn_ms, self.polled_ms) = (stays.map_or(0.0, |_| former.turn_ms), former.polled_ms);
    }

    /// Returns the jobs by who goes first, or none if it is local work's turn.
    pub(super) fn step(&mut self, now_ms: f64, signs: &[Signs]) -> Vec<usize> {
        let passed_ms = self.polled_ms.replace(now_ms).map_or(0.0, |before| now_ms - before);
        self.charge(passed_ms, signs.get(self.holder).is_some_and(|it| it.has_received));
        let mut order: Vec<usize> = (0..self.all.len()).filter(|&one| one != self.holder).collect();
        order.sort_by(|&a, &b| self.all[a].served_ms.total_cmp(&self.all[b].served_ms));
        let is_up = self.turn_ms >= self.slice_ms * self.all[self.holder].weight;
        let next = order.iter().position(|&one| is_up || self.may_cut_in(one, signs.get(one)));
        if let Some(next) = next {
            std::mem::swap(&mut self.holder, &mut order[next]);
            self.turn_ms = 0.0;
        }
        order.insert(0, self.holder);
        order.retain(|&one| one < self.jobs && self.holder < self.jobs);
        order
    }

    fn charge(&mut self, passed_ms: f64, has_received: bool) {
        self.alongside.iter().for_each(|&one| self.all[one].served_ms += passed_ms);
        let (longest_ms, holder) = (self.slice_ms / 4.0, &mut self.all[self.holder]);
        self.turn_ms += passed_ms;
        holder.served_ms += passed_ms / holder.weight;
        holder.quiet_ms += passed_ms;
        if has_received {
            // The wait at the start of a turn is for other nodes to follow, and no habit of the job's.
            if holder.quiet_ms < self.turn_ms {
                holder.pause_ms += NEWEST * (holder.quiet_ms.min(longest_ms) - holder.pause_ms);
            }
            holder.quiet_ms = 0.0;
        }
        // Nobody saves up time.
        let least_ms = holder.served_ms - 2.0 * self.slice_ms;
        self.all.iter_mut().for_each(|one| one.served_ms = one.served_ms.max(least_ms));
    }

    fn talks(&self, one: &Contender) -> bool {
        one.quiet_ms < 2.0 * self.slice_ms
    }

    /// While no job is talking, only the ends of turns matter.
    pub(super) fn poll_ms(&self) -> f64 {
        if self.all.iter().any(|one| self.talks(one)) { POLL_MS } else { 10.0 * POLL_MS }
    }

    /// Local work has no signs, and always has something to do.
    fn may_cut_in(&self, place: usize, signs: Option<&Signs>) -> bool {
        let (holder, other) = (&self.all[self.holder], &self.all[place]);
        let is_awaited = signs.is_none_or(|it| it.has_unread) || self.talks(other);
        // Or two that hand the CPUs to and fro would keep them from a third.
        let rest = self.all.iter().enumerate().filter(|(one, _)| *one != place);
        let least_ms = rest.map(|(_, one)| one.served_ms).fold(f64::INFINITY, f64::min);
        // Two nodes that each run the job that the other waits for must not both give way.
        let patience_ms = 1.5 * holder.pause_ms + if place > self.holder { POLL_MS } else { 0.0 };
        (is_awaited || self.talks(holder))
            && self.turn_ms >= GRACE_MS
            && holder.quiet_ms > patience_ms
            && other.served_ms < least_ms + self.slice_ms / 2.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: TimeSharing = TimeSharing {
        jobs_per_cpu: 2,
        coscheduling: anthill_protocol::rota::Coscheduling::Implicit,
        slice_ms: 100,
        local_percent: 0,
    };

    #[test]
    fn a_wide_job_beside_many_narrow_ones_has_half_the_time() {
        let mut arbiter = Arbiter::new(&TERMS, 9, 2);
        let polls = (0..1000).filter(|&poll| {
            let first = arbiter.step(f64::from(poll) * 10.0, &[Signs::default(); 9])[0];
            arbiter.alongside = (1..9).filter(|&other| first > 0 && other != first).collect();
            first == 0
        });
        assert!((480..=520).contains(&polls.count()));
    }

    #[test]
    fn jobs_that_come_and_go_starve_nobody() {
        let mut arbiter = Arbiter::new(&TERMS, 3, 2);
        let polls = (0..1000).filter(|&poll| {
            if poll % 5 == 0 {
                let former = std::mem::replace(&mut arbiter, Arbiter::new(&TERMS, 3, 2));
                arbiter.succeed(&former, [Some(0), Some(1), None].into_iter());
            }
            arbiter.step(f64::from(poll) * 10.0, &[Signs::default(); 3])[0] == 1
        });
        assert!(polls.count() > 300);
    }
}
