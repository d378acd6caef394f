//! Random stories. What is checked is counted afresh from the jobs, never taken from the books.

use anthill_protocol::codec;
use anthill_protocol::request::Closure;
use anthill_protocol::resources::{Condition, Dependency};
use anthill_protocol::rules::{Account, Algorithm, Allowance, EVERYONE, QueuePolicy};
use proptest::option::weighted;
use proptest::prelude::*;

use super::*;
use crate::need::{Amount, Need};

const NODES: [&str; 3] = ["a", "b", "c"];
const USER_LIMITS: [u32; 3] = [4, 8, 3];
const ACCOUNT_LIMITS: [u32; 3] = [6, 10, 4];

#[derive(Debug, Clone)]
enum Move {
    Submit(usize, Box<JobSpec>),
    Schedule,
    /// Applies the last such plan, which is stale by now, and makes another.
    ScheduleLate,
    End(usize, usize, JobState),
    Act(usize, Action),
    Close(usize, Option<bool>),
    Wait(u64),
}

fn any_spec() -> impl Strategy<Value = JobSpec> {
    let shape =
        (weighted(0.3, 1..=3_u32), weighted(0.4, 1..=7_u32), 1..=3_u32, weighted(0.2, 3..=6_u32));
    let rest = (
        weighted(0.4, 1..=8_u64),
        weighted(0.2, 1..=2_u32),
        weighted(0.7, 1..=9_u64),
        0..10_u8,
        0..3_usize,
    );
    let conditions = prop::sample::select(&[Condition::Ok, Condition::Failed, Condition::Any][..]);
    (shape, rest, weighted(0.15, (conditions, 1..6_u64))).prop_map(
        |((nodes, tasks, fewest, max_cpus), (gib, gpus, hours, oddity, partition), after)| {
            let resources = Resources {
                nodes,
                tasks,
                max_cpus,
                memory_bytes: gib.map(|gib| gib * GIB),
                gpus: gpus.unwrap_or(0),
                time_seconds: hours.map(|hours| hours * HOUR),
                exclusive: oddity == 0,
                requeue: (oddity < 4).then_some(oddity % 2 == 0),
                partition: ["default", "scavenger", "urgent"][partition].into(),
                ..cpus(fewest)
            };
            let after = after.map(|(condition, id)| Dependency { condition, job: JobId::new(id) });
            JobSpec {
                array: (oddity == 9).then(|| "1-5%2".parse().unwrap()),
                after: after.into_iter().collect(),
                ..spec(resources)
            }
        },
    )
}

fn any_move() -> impl Strategy<Value = Move> {
    use JobState::{Cancelled, Completed, Failed, OutOfMemory};
    let states = prop::sample::select(&[Completed, Failed, Cancelled, OutOfMemory][..]);
    let actions =
        prop::sample::select(&[Action::Cancel, Action::Hold, Action::Release, Action::Requeue][..]);
    prop_oneof![
        8 => (0..3_usize, any_spec()).prop_map(|(who, spec)| Move::Submit(who, spec.into())),
        6 => Just(Move::Schedule),
        2 => Just(Move::ScheduleLate),
        5 => (0..9_usize, 0..3_usize, states).prop_map(|(job, node, state)| Move::End(job, node, state)),
        2 => (0..99_usize, actions).prop_map(|(job, action)| Move::Act(job, action)),
        1 => (0..3_usize, weighted(0.4, any::<bool>())).prop_map(|(node, down)| Move::Close(node, down)),
        2 => (1..30 * HOUR).prop_map(Move::Wait),
    ]
}

fn check(story: &Story) {
    let jobs = story.scheduler.jobs();
    for node in story.scheduler.nodes().values() {
        let running = node.holdings.iter().filter(|(id, _)| story.state(**id) == JobState::Running);
        let cpus: Vec<u32> =
            running.flat_map(|(_, held)| held.cpu_slots.iter().cloned().flatten()).collect();
        let gpus: Vec<u32> =
            node.holdings.values().flat_map(|held| held.gpu_slots.clone()).collect();
        for (slots, count) in [(cpus, 4), (gpus, 2)] {
            assert_eq!(
                slots.iter().filter(|&&slot| slot < count).collect::<BTreeSet<_>>().len(),
                slots.len(),
                "{node:?}"
            );
        }
        let mut memory = 0;
        for (id, held) in &node.holdings {
            let JobRecord { resources, shares, cpus_per_task, .. } = &jobs[id].record;
            let cpus =
                if resources.exclusive { 4 } else { shares[held.share].tasks * cpus_per_task };
            assert_eq!(held.cpu_slots.iter().cloned().flatten().count() as u32, cpus);
            assert_eq!(held.gpu_slots.len() as u32, resources.gpus);
            assert_eq!(
                shares.iter().map(|share| share.tasks).sum::<u32>(),
                resources.counted_tasks()
            );
            assert!(resources.nodes.is_none_or(|nodes| nodes as usize == shares.len()));
            assert!(
                resources.partition != "urgent"
                    || shares.iter().all(|share| share.node != name("c"))
            );
            memory += resources.memory_bytes.unwrap_or(0);
        }
        assert!(memory <= 8 * GIB);
    }
    let holders: Vec<JobRecord> =
        story.holders().into_iter().map(|job| story.record(job)).collect();
    for (who, limits) in
        [("u0", USER_LIMITS), ("u1", USER_LIMITS), ("u2", USER_LIMITS), ("", ACCOUNT_LIMITS)]
    {
        let own = holders.iter().filter(|job| job.user.name.starts_with(who));
        let shares = own
            .clone()
            .flat_map(|job| job.shares.iter().map(|share| (share.cpus, job.resources.gpus)));
        let held = [
            own.count() as u32,
            shares.clone().map(|one| one.0).sum(),
            shares.map(|one| one.1).sum(),
        ];
        assert!(held.iter().zip(limits).all(|(held, most)| *held <= most), "{who} has {held:?}");
    }
    for job in &holders {
        assert!(holders.iter().filter(|other| other.id.number() == job.id.number()).count() <= 2);
    }
}

fn setting(algorithm: Algorithm) -> Story {
    let mut story = Story::with_nodes(&NODES);
    let limited = |[jobs, cpus, gpus]: [u32; 3]| Allowance {
        max_jobs: Some(jobs),
        max_cpus: Some(cpus),
        max_gpus: Some(gpus),
        ..Allowance::default()
    };
    story.let_urgent_jobs(Preemption::Suspend);
    let urgent =
        Partition { tier: 1, nodes: [name("a"), name("b")].into(), ..Partition::default() };
    let scavenger = Partition { tier: -1, preemption: Preemption::Requeue, ..Partition::default() };
    story.rule(Ruling::Partition("urgent".into(), Some(urgent)));
    story.rule(Ruling::Partition("scavenger".into(), Some(scavenger)));
    story.rule(Ruling::Policy(QueuePolicy { algorithm, ..QueuePolicy::default() }));
    story.rule(Ruling::User(EVERYONE.into(), Some(limited(USER_LIMITS))));
    story.rule(Ruling::Account(
        "default".into(),
        Some(Account { allowance: limited(ACCOUNT_LIMITS), ..Account::default() }),
    ));
    story
}

fn play(story: &mut Story, step: Move, stale: &mut Plan) {
    let pick = |all: Vec<JobId>, n: usize| all.get(n % all.len().max(1)).copied();
    match step {
        Move::Submit(who, spec) => drop(story.try_submit(&format!("u{who}"), *spec)),
        Move::Schedule => drop(story.schedule()),
        Move::ScheduleLate => {
            let fresh = story.scheduler.plan(&story.live, story.now());
            story.apply(Event::Plan(std::mem::replace(stale, fresh))).unwrap();
        }
        Move::End(job, node, state) => {
            if let Some(job) = pick(story.holders(), job) {
                let nodes = story.record(job).nodes();
                story.tell(&nodes[node % nodes.len()], job, story.outcome(state));
            }
        }
        Move::Act(job, action) => pick(story.scheduler.jobs().keys().copied().collect(), job)
            .into_iter()
            .for_each(|job| story.act(action, job)),
        Move::Close(node, is_down) => {
            let closure = is_down.map(|is_down| Closure { is_down, reason: String::new() });
            story.apply(Event::Close(name(NODES[node]), closure)).unwrap();
        }
        Move::Wait(seconds) => story.second += seconds,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_allocated_twice_no_limit_is_passed_everything_starts_and_replay_agrees(
        algorithm in prop::sample::select(&[Algorithm::Fcfs, Algorithm::Easy, Algorithm::Default][..]),
        moves in prop::collection::vec(any_move(), 1..80),
    ) {
        let (mut story, mut stale) = (setting(algorithm), Plan::default());
        for step in moves {
            play(&mut story, step, &mut stale);
            check(&story);
        }
        story.scheduler.outlook(&story.live, story.now());
        story.estimates();
        let halfway = (story.log.len(), codec::encode(&story.scheduler));

        (0..NODES.len()).for_each(|node| play(&mut story, Move::Close(node, None), &mut stale));
        story.scheduler.jobs().clone().keys().copied().for_each(|job| story.act(Action::Release, job));
        // Only what runs or is being stopped ends by itself, so a suspended job must be resumed.
        for _ in 0..1000 {
            story.schedule();
            check(&story);
            let jobs = story.scheduler.jobs();
            let ends = story.holders().into_iter().find(|job| jobs[job].is_stopping() || story.state(*job) == JobState::Running);
            ends.into_iter().for_each(|job| story.end(job));
            if story.scheduler.unfinished_jobs() == 0 {
                break;
            }
        }
        for Job { record, .. } in story.scheduler.jobs().values() {
            prop_assert!(record.state.is_finished(), "{record:?}");
        }

        for (skipped, scheduler) in [(0, Scheduler::default()), (halfway.0, codec::decode(&halfway.1).unwrap())] {
            let mut replay = Story { scheduler, log: story.log[..skipped].into(), ..Story::default() };
            for (second, event) in &story.log[skipped..] {
                replay.second = *second;
                let _ = replay.apply(codec::decode(&codec::encode(event)).unwrap());
            }
            prop_assert_eq!(&replay.scheduler, &story.scheduler);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    /// A pass relies on this to skip jobs without trying them.
    #[test]
    fn a_need_that_is_within_another_fits_wherever_that_does(
        specs in [any_spec(), any_spec()],
        rooms in prop::collection::vec((0..=4_i64, 0..=8_i64, 0..=2_i64), 1..6),
    ) {
        let needs = specs.map(|spec| Need::of(&spec.resources));
        prop_assume!(needs.iter().all(|need| need.fewest_tasks_on_a_node() > 0));
        let [small, large] = needs.map(|need| {
            let free = rooms.iter().map(|&(cpus, gib, gpus)| Amount { cpus, memory_bytes: gib << 30, gpus });
            need.arrange(free.map(|free| need.fit(free, 4)).enumerate()).is_some()
        });
        prop_assert!(small || !large || !needs[0].is_within(&needs[1]));
    }
}
