//! Implicit coscheduling: each node decides which job runs from the jobs' network traffic alone.
//! `docs/workstations.md` describes the model, and `simulation` tests it on simulated clusters.

use anthill_protocol::job::time_sharing::TimeSharing;

const POLL_MS: f64 = 2.0;
/// The shortest time for which a job holds the CPUs. This gives other nodes time to switch to the
/// same job.
const MIN_TURN_MS: f64 = 4.0 * POLL_MS;
/// The weight of the newest pause in the moving average that predicts the next.
const PAUSE_SMOOTHING: f64 = 0.25;

/// What a job's sockets show at one poll.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct SocketActivity {
    pub(super) has_unread: bool,
    pub(super) has_received: bool,
}

#[derive(Clone)]
struct Contender {
    weight: f64,
    /// The time that the contender has run, divided by its weight.
    served_ms: f64,
    /// The time that the contender has run since its last message.
    quiet_ms: f64,
    /// The average time between the contender's messages while it runs.
    pause_ms: f64,
}

/// Decides which of a group of jobs holds their shared CPUs.
pub(super) struct Arbiter {
    slice_ms: f64,
    /// The jobs, oldest first, followed by local work if it has a share.
    all: Vec<Contender>,
    jobs: usize,
    holder: usize,
    /// The jobs that run alongside the holder, which is the contender whose turn it is. They use
    /// only CPUs that the holder does not need.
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

    /// Copies each job's run time from the previous arbiter, `former`. Otherwise every arrival or
    /// departure would reset those times, and some jobs could starve. `places` has each job's index
    /// in `former`, if it was there.
    pub(super) fn inherit_from(
        &mut self,
        former: &Self,
        places: impl Iterator<Item = Option<usize>>,
    ) {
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
        self.turn_ms = stays.map_or(0.0, |_| former.turn_ms);
        self.polled_ms = former.polled_ms;
    }

    /// Returns the jobs in order of priority, or none if it is local work's turn.
    pub(super) fn step(&mut self, now_ms: f64, activity: &[SocketActivity]) -> Vec<usize> {
        let passed_ms = self.polled_ms.replace(now_ms).map_or(0.0, |before| now_ms - before);
        self.charge(passed_ms, activity.get(self.holder).is_some_and(|it| it.has_received));
        let mut order: Vec<usize> = (0..self.all.len()).filter(|&one| one != self.holder).collect();
        order.sort_by(|&a, &b| self.all[a].served_ms.total_cmp(&self.all[b].served_ms));
        let is_up = self.turn_ms >= self.slice_ms * self.all[self.holder].weight;
        let next = order.iter().position(|&one| is_up || self.may_preempt(one, activity.get(one)));
        if let Some(next) = next {
            std::mem::swap(&mut self.holder, &mut order[next]);
            self.turn_ms = 0.0;
        }
        order.insert(0, self.holder);
        order.retain(|&one| one < self.jobs && self.holder < self.jobs);
        order
    }

    fn charge(&mut self, passed_ms: f64, has_received: bool) {
        for &one in self.alongside.iter() {
            self.all[one].served_ms += passed_ms;
        }
        let longest_ms = self.slice_ms / 4.0;
        let holder = &mut self.all[self.holder];
        self.turn_ms += passed_ms;
        holder.served_ms += passed_ms / holder.weight;
        holder.quiet_ms += passed_ms;
        if has_received {
            // Ignore the wait at the start of a turn. It is spent waiting for other nodes to
            // switch, and is not typical of the job.
            if holder.quiet_ms < self.turn_ms {
                holder.pause_ms +=
                    PAUSE_SMOOTHING * (holder.quiet_ms.min(longest_ms) - holder.pause_ms);
            }
            holder.quiet_ms = 0.0;
        }
        // A contender that has long been idle has run far less than the others. Limit that lead, so
        // that it cannot then keep the CPUs for long.
        let least_ms = holder.served_ms - 2.0 * self.slice_ms;
        for one in self.all.iter_mut() {
            one.served_ms = one.served_ms.max(least_ms);
        }
    }

    fn is_communicating(&self, one: &Contender) -> bool {
        one.quiet_ms < 2.0 * self.slice_ms
    }

    /// The time until the next poll. While no job is communicating, only the ends of turns matter.
    pub(super) fn poll_ms(&self) -> f64 {
        if self.all.iter().any(|one| self.is_communicating(one)) { POLL_MS } else { 10.0 * POLL_MS }
    }

    /// Whether the contender at `place` may preempt the holder. Local work has no socket activity,
    /// and is always ready to run.
    fn may_preempt(&self, place: usize, activity: Option<&SocketActivity>) -> bool {
        let holder = &self.all[self.holder];
        let other = &self.all[place];
        let is_awaited = activity.is_none_or(|it| it.has_unread) || self.is_communicating(other);
        // A contender may not preempt if it has run much longer than the contender that has run
        // least. Comparing only with the holder would let two jobs alternate and starve a third.
        let rest = self.all.iter().enumerate().filter(|(one, _)| *one != place);
        let least_ms = rest.map(|(_, one)| one.served_ms).fold(f64::INFINITY, f64::min);
        // Two nodes may each be running the job that the other one waits for. If both switched at
        // once, nothing would improve, so a later job must wait one poll longer than an earlier
        // one.
        let quiet_threshold_ms =
            1.5 * holder.pause_ms + if place > self.holder { POLL_MS } else { 0.0 };
        (is_awaited || self.is_communicating(holder))
            && self.turn_ms >= MIN_TURN_MS
            && holder.quiet_ms > quiet_threshold_ms
            && other.served_ms < least_ms + self.slice_ms / 2.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: TimeSharing = TimeSharing {
        jobs_per_cpu: 2,
        coscheduling: anthill_protocol::job::time_sharing::Coscheduling::Implicit,
        slice_ms: 100,
        local_percent: 0,
    };

    #[test]
    fn a_wide_job_beside_many_narrow_ones_has_half_the_time() {
        let mut arbiter = Arbiter::new(&TERMS, 9, 2);
        let polls = (0..1000).filter(|&poll| {
            let first = arbiter.step(f64::from(poll) * 10.0, &[SocketActivity::default(); 9])[0];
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
                arbiter.inherit_from(&former, [Some(0), Some(1), None].into_iter());
            }
            arbiter.step(f64::from(poll) * 10.0, &[SocketActivity::default(); 3])[0] == 1
        });
        assert!(polls.count() > 300);
    }
}
