//! Measures one scheduling pass with 100,000 waiting jobs and 10,000 nodes.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobSpec, JobState, Outcome, Program};
use anthill_protocol::node::Inventory;
use anthill_protocol::{Name, RandomId, Revision, User};
use anthill_scheduler::{Event, EventStamp, LiveNode, Scheduler, Submission};
use jiff::{SignedDuration, Timestamp};

const NODES: u32 = 10_000;
const WAITING: usize = 100_000;
const USERS: u32 = 1000;
const ROUNDS: usize = 15;

struct Site {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    now: Timestamp,
    random: fastrand::Rng,
}

impl Site {
    fn apply(&mut self, event: Event) {
        self.scheduler
            .apply(EventStamp { revision: Revision::default(), at: self.now }, event)
            .0
            .unwrap();
    }

    /// Tops up the queue with individually submitted jobs, almost all different.
    fn fill_queue(&mut self) {
        let program = Arc::new(Program { arguments: vec!["true".into()], ..Program::default() });
        let waiting =
            self.scheduler.jobs().values().filter(|job| job.record.state == JobState::Pending);
        for _ in waiting.count()..WAITING {
            let random = &mut self.random;
            let kind = random.u32(..100);
            let uid = random.u32(1..=USERS);
            let resources = Resources {
                nodes: (kind < 5).then(|| random.u32(2..=64)),
                tasks: (5..10).contains(&kind).then(|| random.u32(2..=256)),
                gpus: if (10..15).contains(&kind) { random.u32(1..=4) } else { 0 },
                cpus: Some(if (5..10).contains(&kind) { 1 } else { random.u32(1..=64) }),
                memory_bytes: Some(random.u64(1..=128) << 30),
                time_seconds: Some(random.u64(600..172_800)),
                ..Resources::default()
            };
            let spec = JobSpec { resources, program: program.clone(), ..JobSpec::default() };
            let request = RandomId(random.u64(..));
            let user = User { name: format!("u{uid}"), uid };
            self.apply(Event::Submit(Submission::new(request, user, spec).into()));
        }
    }

    /// Runs one pass, and returns its milliseconds and how many jobs it started.
    fn pass(&mut self) -> (f64, usize) {
        self.now += SignedDuration::from_secs(1);
        let since = Instant::now();
        let plan = self.scheduler.plan(&self.live, self.now);
        let done = (since.elapsed().as_secs_f64() * 1000.0, plan.starts.len());
        self.apply(Event::Plan(plan));
        self.fill_queue();
        done
    }

    fn end_some(&mut self) {
        let running = self
            .scheduler
            .jobs()
            .values()
            .map(|job| &job.record)
            .filter(|job| job.state == JobState::Running);
        let ending = self.random.choose_multiple(running, 100);
        let outcome = Outcome::unmeasured(JobState::Completed, "", self.now);
        let ends = ending.iter().flat_map(|job| {
            job.nodes().into_iter().map(|node| (node, job.attempt_id(), outcome.clone()))
        });
        self.apply(Event::Ended(ends.collect()));
    }
}

/// The times in milliseconds for each case.
pub(crate) fn measure() -> Vec<(String, Vec<f64>)> {
    let scheduler = Scheduler::default();
    let live = BTreeMap::new();
    let random = fastrand::Rng::with_seed(1);
    let mut site = Site { scheduler, live, now: Timestamp::UNIX_EPOCH, random };
    for number in 0..NODES {
        let node: Name = format!("node{number:05}").parse().unwrap();
        let gpus = if number % 10 == 0 { 4 } else { 0 };
        let inventory = Inventory {
            offered_cpus: 64,
            offered_memory_bytes: 256 << 30,
            gpus,
            ..Inventory::default()
        };
        site.live.insert(node.clone(), LiveNode::default());
        site.apply(Event::Joined { node, inventory: inventory.into(), is_workstation: false });
    }
    site.fill_queue();
    let filling =
        std::iter::repeat_with(|| site.pass()).take_while(|(_, started)| *started > 0).take(300);
    let filling: Vec<f64> = filling.map(|(ms, _)| ms).collect();
    let allocated: i64 = site.scheduler.nodes().values().map(|node| node.allocated().cpus).sum();
    let full = (0..ROUNDS).map(|_| {
        site.end_some();
        site.pass().0
    });
    let full = full.collect();
    let outlooks = (0..ROUNDS).map(|_| {
        let since = Instant::now();
        black_box(site.scheduler.pending_reasons(&site.live, site.now));
        black_box(site.scheduler.forecast(&site.live, site.now).starts());
        since.elapsed().as_secs_f64() * 1000.0
    });
    vec![
        (
            format!(
                "The {} passes that fill {:.1}% of the CPUs",
                filling.len(),
                allocated as f64 / 0.64 / f64::from(NODES)
            ),
            filling,
        ),
        ("A pass after 100 jobs have ended".into(), full),
        ("Reasons and start times for all".into(), outlooks.collect()),
    ]
}
