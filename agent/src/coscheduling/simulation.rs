//! Tests implicit coscheduling on simulated clusters, in virtual time.
//!
//! Each node has one CPU and one rank of each job. A rank computes for its grain (the ticks between
//! messages), sends to its neighbours in a ring, and spins until it has received from both.

use anthill_protocol::job::time_sharing::TimeSharing;

use super::implicit::{Arbiter, SocketActivity};

const TICK_MS: f64 = 0.1;
const TICKS: usize = 100_000;
const SILENT: Option<u32> = None;

#[derive(Clone, Default)]
struct Rank {
    /// The steps that the rank has sent messages for, and the ticks that it has computed in the
    /// current step.
    sent: u32,
    computed: u32,
    /// How many messages the rank has read. `polled` is how many the last poll saw.
    read: u32,
    polled: u32,
    useful_ticks: usize,
    idle_ticks: usize,
    longest_idle_ticks: usize,
}

struct Run {
    /// For each job, the fraction of the time that went into useful work.
    useful: Vec<f64>,
    /// The longest that any rank went without its CPU.
    longest_wait_ms: f64,
}

/// Runs a simulation. `grains` are in ticks. Without `terms`, each node runs its ranks round-robin,
/// a few milliseconds each.
fn run(nodes: usize, grains: &[Option<u32>], terms: Option<TimeSharing>, seed: u64) -> Run {
    let mut random = fastrand::Rng::with_seed(seed);
    let jobs = grains.len();
    let mut ranks = vec![vec![Rank::default(); jobs]; nodes];
    let mut arbiters: Vec<_> =
        (0..nodes).map(|_| terms.map(|it| Arbiter::new(&it, jobs, jobs))).collect();
    let mut holders: Vec<Option<usize>> = (0..nodes).map(|_| Some(random.usize(..jobs))).collect();
    // The agents start at random times.
    let mut polls: Vec<usize> = (0..nodes).map(|_| random.usize(..1000)).collect();
    for tick in 0..TICKS {
        for node in 0..nodes {
            let sides = [(node + 1) % nodes, (node + nodes - 1) % nodes];
            let received: Vec<[u32; 2]> =
                (0..jobs).map(|job| sides.map(|n| ranks[n][job].sent)).collect();
            if tick == polls[node] {
                let activity =
                    ranks[node].iter_mut().zip(&received).map(|(rank, [a, b])| SocketActivity {
                        has_unread: a + b > rank.read,
                        has_received: a + b > std::mem::replace(&mut rank.polled, a + b),
                    });
                let activity: Vec<SocketActivity> = activity.collect();
                (holders[node], polls[node]) = match &mut arbiters[node] {
                    Some(arbiter) => {
                        let first = arbiter.step(tick as f64 * TICK_MS, &activity).first().copied();
                        (first, tick + (arbiter.poll_ms() / TICK_MS) as usize + random.usize(..4))
                    }
                    None => {
                        (holders[node].map(|job| (job + 1) % jobs), tick + random.usize(30..50))
                    }
                };
            }
            for (job, rank) in ranks[node].iter_mut().enumerate() {
                rank.idle_ticks = if holders[node] == Some(job) { 0 } else { rank.idle_ticks + 1 };
                rank.longest_idle_ticks = rank.longest_idle_ticks.max(rank.idle_ticks);
            }
            let Some(job) = holders[node] else { continue };
            let rank = &mut ranks[node][job];
            let [a, b] = received[job];
            rank.read = a + b;
            if a.min(b) >= rank.sent {
                rank.useful_ticks += 1;
                rank.computed += 1;
                if Some(rank.computed) == grains[job] {
                    rank.sent += 1;
                    rank.computed = 0;
                }
            }
        }
    }
    let longest = ranks.iter().flatten().map(|rank| rank.longest_idle_ticks).max().unwrap();
    Run {
        useful: ranks[0].iter().map(|rank| rank.useful_ticks as f64 / TICKS as f64).collect(),
        longest_wait_ms: longest as f64 * TICK_MS,
    }
}

#[test]
fn communicating_jobs_synchronise_and_share_evenly() {
    for (nodes, seed) in [2, 2, 2, 4, 4, 8].into_iter().zip(0..) {
        let [with, without] = [Some(TimeSharing::default()), None]
            .map(|terms| run(nodes, &[Some(1); 2], terms, seed));
        let [sum, unaided] = [&with, &without].map(|it| it.useful.iter().sum::<f64>());
        println!("{nodes} nodes: {:.2?} against {:.2?}", with.useful, without.useful);
        assert!(sum > 0.7 && sum > 1.5 * unaided, "seed {seed}: {sum} against {unaided}");
        assert!(
            with.useful.iter().all(|share| *share > 0.4 * sum),
            "seed {seed}: {:?}",
            with.useful
        );
    }
}

#[test]
fn nothing_starves_whatever_it_runs_beside() {
    let mixes: [&[Option<u32>]; 4] =
        [&[SILENT; 2], &[Some(1), SILENT], &[Some(1), Some(80)], &[Some(1), Some(2), SILENT]];
    for (grains, seed) in mixes.into_iter().zip(0..) {
        let Run { useful, longest_wait_ms } = run(4, grains, Some(TimeSharing::default()), seed);
        println!("{grains:?}: {useful:.2?}, waiting {longest_wait_ms:.0} ms");
        let fair = 1.0 / grains.len() as f64;
        for (share, grain) in useful.iter().zip(grains) {
            assert!(
                *share > fair * if grain.is_some() { 0.5 } else { 0.95 },
                "{grains:?}: {useful:?}"
            );
        }
        assert!(longest_wait_ms < 350.0 * (grains.len() - 1) as f64, "{longest_wait_ms}");
    }
}

#[test]
fn local_work_keeps_its_share() {
    let terms = TimeSharing { local_percent: 25, ..TimeSharing::default() };
    let silent: f64 = run(2, &[SILENT; 2], Some(terms), 0).useful.iter().sum();
    let talking: f64 = run(2, &[Some(1); 2], Some(terms), 0).useful.iter().sum();
    assert!((0.73..0.77).contains(&silent) && (0.5..0.77).contains(&talking), "{silent} {talking}");
}

#[test]
fn a_communicating_job_and_local_work_do_not_starve_another_job() {
    let terms = TimeSharing { local_percent: 33, ..TimeSharing::default() };
    let Run { useful, longest_wait_ms } = run(2, &[Some(80), SILENT], Some(terms), 0);
    assert!(useful[1] > 0.3 && longest_wait_ms < 500.0, "{useful:?}, waiting {longest_wait_ms} ms");
}
