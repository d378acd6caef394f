//! Property tests over random scenarios. The invariants are recomputed from the jobs, never read
//! from the accounting state.

use anthill_protocol::config::qos::{Qos, QosLimits};
use anthill_protocol::config::rules::{Account, Algorithm, EVERYONE, Limits, QueuePolicy};
use anthill_protocol::encoding::codec;
use anthill_protocol::job::resources::{Dependency, DependencyCondition};
use anthill_protocol::rpc::request::DrainState;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::state::demand::{Amount, Demand};

const NODES: [&str; 3] = ["a", "b", "c"];
const USER_LIMITS: [u32; 3] = [4, 8, 3];
const ACCOUNT_LIMITS: [u32; 3] = [6, 10, 4];
const LICENSES: u32 = 3;
const CLASS_CPUS: u32 = 6;

impl TestCluster {
    /// Adds the class, the license and the temporary disk that [`with_any_extras`] asks for.
    pub(super) fn add_extras(&mut self) {
        let total = QosLimits { max_cpus: Some(CLASS_CPUS), ..QosLimits::default() };
        let per_user = QosLimits { max_jobs: Some(2), ..QosLimits::default() };
        self.set_qos(
            "high",
            Qos { priority: 2, max_nodes: Some(2), per_user, total, ..Qos::default() },
        );
        self.set_licenses(LICENSES);
        for node in ["a", "b"] {
            self.join(node, Inventory { tmp_bytes: Some(GIB), ..inventory(1) });
        }
    }
}

/// Sometimes gives a job a class, licenses, temporary disk space, a second partition, a range of
/// nodes, or a dependency on a start or on corresponding tasks.
pub(super) fn with_any_extras(
    specs: impl Strategy<Value = JobSpec>,
) -> impl Strategy<Value = JobSpec> {
    let sometimes = || prop::bool::weighted(0.2);
    let conditions = prop::sample::select(
        &[DependencyCondition::Started, DependencyCondition::Corresponding][..],
    );
    let after = weighted(0.15, (conditions, 1..6_u64, weighted(0.5, 1..20_u64)));
    let needs = (sometimes(), weighted(0.35, 1..=LICENSES), sometimes());
    let choices =
        (weighted(0.2, prop::sample::select(&["default", "urgent"][..])), weighted(0.2, 1..=2_u32));
    (specs, needs, choices, after).prop_map(|(mut spec, needs, (partition, more_nodes), after)| {
        let (is_high, licenses, needs_tmp) = needs;
        let mut resources = spec.resources;
        if let Some(count) = licenses {
            resources = qos::licensed(count, resources);
        }
        if let Some(more) = more_nodes {
            let fewest = resources.nodes.unwrap_or(1);
            resources = choices::on_range(fewest, fewest + more, resources);
        }
        if let Some(name) = partition {
            resources.partition = format!("{},{name}", resources.partition);
        }
        resources.qos = if is_high { "high" } else { "" }.into();
        resources.tmp_bytes = needs_tmp.then_some(GIB);
        spec.after.extend(after.map(|(condition, id, delay_seconds)| Dependency {
            delay_seconds,
            ..Dependency::new(condition, JobId::new(id))
        }));
        JobSpec { resources, ..spec }
    })
}

#[derive(Debug, Clone)]
enum Step {
    Submit(usize, Box<JobSpec>),
    Schedule,
    /// Applies the plan from the previous such step, which is stale by now, and makes a new one.
    ScheduleLate,
    End(usize, usize, JobState),
    Act(usize, JobAction),
    SetDrainState(usize, Option<bool>),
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
    let conditions = prop::sample::select(
        &[DependencyCondition::Ok, DependencyCondition::Failed, DependencyCondition::Any][..],
    );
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
            let after = after.map(|(condition, id)| Dependency::new(condition, JobId::new(id)));
            JobSpec {
                array: (oddity == 9).then(|| "1-5%2".parse().unwrap()),
                after: after.into_iter().collect(),
                ..spec(resources)
            }
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    use JobState::{Cancelled, Completed, Failed, OutOfMemory};
    let states = prop::sample::select(&[Completed, Failed, Cancelled, OutOfMemory][..]);
    let actions = prop::sample::select(
        &[JobAction::Cancel, JobAction::Hold, JobAction::Release, JobAction::Requeue][..],
    );
    prop_oneof![
        8 => (0..3_usize, with_any_extras(any_spec())).prop_map(|(who, spec)| Step::Submit(who, spec.into())),
        6 => Just(Step::Schedule),
        2 => Just(Step::ScheduleLate),
        5 => (0..9_usize, 0..3_usize, states).prop_map(|(job, node, state)| Step::End(job, node, state)),
        2 => (0..99_usize, actions).prop_map(|(job, action)| Step::Act(job, action)),
        1 => (0..3_usize, weighted(0.4, any::<bool>())).prop_map(|(node, down)| Step::SetDrainState(node, down)),
        2 => (1..30 * HOUR).prop_map(Step::Wait),
    ]
}

fn check_invariants(cluster: &TestCluster) {
    // A copy of the table indexes its waiting jobs afresh.
    let mut reindexed = cluster.scheduler.clone();
    reindexed.jobs = reindexed.jobs.subset(|_| true);
    let [kept, fresh] = [&cluster.scheduler, &reindexed]
        .map(|scheduler| scheduler.pending_reasons(&cluster.live, cluster.now()).reasons);
    assert_eq!(kept, fresh);
    let jobs = cluster.scheduler.jobs();
    for node in cluster.scheduler.nodes().values() {
        let running =
            node.holdings.iter().filter(|(id, _)| cluster.state(**id) == JobState::Running);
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
            assert!(resources.tmp_bytes <= node.inventory.tmp_bytes);
            assert!(resources.node_range.is_none_or(|range| range.contains(shares.len() as u32)));
            assert!(resources.qos.is_empty() || shares.len() <= 2);
            assert!(!resources.partition.contains(','));
            memory += resources.memory_bytes.unwrap_or(0);
        }
        assert!(memory <= 8 * GIB);
    }
    let allocated: Vec<JobRecord> =
        cluster.allocated_jobs().into_iter().map(|job| cluster.record(job)).collect();
    for (who, limits) in
        [("u0", USER_LIMITS), ("u1", USER_LIMITS), ("u2", USER_LIMITS), ("", ACCOUNT_LIMITS)]
    {
        let own = allocated.iter().filter(|job| job.user.name.starts_with(who));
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
    let licenses = allocated.iter().flat_map(|job| job.resources.licenses.values());
    assert!(licenses.sum::<u32>() <= LICENSES);
    let in_class = allocated.iter().filter(|job| job.resources.qos == "high");
    assert!(
        in_class.flat_map(|job| &job.shares).map(|share| share.cpus).sum::<u32>() <= CLASS_CPUS
    );
    for job in &allocated {
        assert!(allocated.iter().filter(|other| other.id.number() == job.id.number()).count() <= 2);
    }
}

fn cluster_with_limits(algorithm: Algorithm) -> TestCluster {
    let mut cluster = TestCluster::with_nodes(&NODES);
    let limited = |[jobs, cpus, gpus]: [u32; 3]| Limits {
        max_jobs: Some(jobs),
        max_cpus: Some(cpus),
        max_gpus: Some(gpus),
        ..Limits::default()
    };
    cluster.add_urgent_partition(Preemption::Suspend);
    cluster.add_extras();
    let urgent =
        Partition { tier: 1, nodes: [name("a"), name("b")].into(), ..Partition::default() };
    let scavenger = Partition { tier: -1, preemption: Preemption::Requeue, ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("urgent".into(), Some(urgent)));
    cluster.change_rules(RuleChange::Partition("scavenger".into(), Some(scavenger)));
    cluster.change_rules(RuleChange::Policy(QueuePolicy { algorithm, ..QueuePolicy::default() }));
    cluster.change_rules(RuleChange::User(EVERYONE.into(), Some(limited(USER_LIMITS))));
    cluster.change_rules(RuleChange::Account(
        "default".into(),
        Some(Account { allowance: limited(ACCOUNT_LIMITS), ..Account::default() }),
    ));
    cluster
}

fn apply_step(cluster: &mut TestCluster, step: Step, stale: &mut Plan) {
    let pick = |all: Vec<JobId>, n: usize| all.get(n % all.len().max(1)).copied();
    match step {
        Step::Submit(who, spec) => drop(cluster.try_submit(&format!("u{who}"), *spec)),
        Step::Schedule => drop(cluster.schedule()),
        Step::ScheduleLate => {
            let fresh = cluster.scheduler.plan(&cluster.live, cluster.now());
            cluster.apply(Event::Plan(std::mem::replace(stale, fresh))).unwrap();
        }
        Step::End(job, node, state) => {
            if let Some(job) = pick(cluster.allocated_jobs(), job) {
                let nodes = cluster.record(job).nodes();
                cluster.report_end(&nodes[node % nodes.len()], job, cluster.outcome(state));
            }
        }
        Step::Act(job, action) => {
            if let Some(job) = pick(cluster.scheduler.jobs().keys().copied().collect(), job) {
                cluster.act(action, job);
            }
        }
        Step::SetDrainState(node, is_down) => {
            let drain_state = is_down.map(|is_down| DrainState { is_down, reason: String::new() });
            cluster.apply(Event::SetDrainState(name(NODES[node]), drain_state)).unwrap();
        }
        Step::Wait(seconds) => cluster.second += seconds,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_allocated_twice_no_limit_is_passed_everything_starts_and_replay_agrees(
        algorithm in prop::sample::select(&[Algorithm::Fcfs, Algorithm::Easy, Algorithm::Default][..]),
        moves in prop::collection::vec(any_step(), 1..80),
    ) {
        let mut cluster = cluster_with_limits(algorithm);
        let mut stale = Plan::default();
        for step in moves {
            apply_step(&mut cluster, step, &mut stale);
            check_invariants(&cluster);
        }
        cluster.scheduler.pending_reasons(&cluster.live, cluster.now());
        cluster.estimates();
        let halfway = (cluster.log.len(), codec::encode(&cluster.scheduler));

        for node in 0..NODES.len() {
            apply_step(&mut cluster, Step::SetDrainState(node, None), &mut stale);
        }
        for &job in cluster.scheduler.jobs().clone().keys() {
            cluster.act(JobAction::Release, job);
        }
        // Only running or stopping jobs are ended here, so a suspended job finishes only if it is
        // resumed.
        for _ in 0..1000 {
            cluster.second += 1;
            cluster.schedule();
            check_invariants(&cluster);
            let jobs = cluster.scheduler.jobs();
            let ends = cluster.allocated_jobs().into_iter().find(|job| jobs[job].is_stopping() || cluster.state(*job) == JobState::Running);
            if let Some(job) = ends {
                cluster.end(job);
            }
            if cluster.scheduler.unfinished_jobs() == 0 {
                break;
            }
        }
        for Job { record, .. } in cluster.scheduler.jobs().values() {
            prop_assert!(record.state.is_finished(), "{record:?}");
        }
        let Scheduler { accounting, dependents, delays, .. } = &cluster.scheduler;
        prop_assert!(accounting.qos.is_empty() && accounting.licenses.is_empty());
        prop_assert!(dependents.is_empty() && delays.is_empty());

        for (skipped, scheduler) in [(0, Scheduler::default()), (halfway.0, codec::decode(&halfway.1).unwrap())] {
            let mut replay = TestCluster { scheduler, log: cluster.log[..skipped].into(), ..TestCluster::default() };
            for (second, event) in &cluster.log[skipped..] {
                replay.second = *second;
                let _ = replay.apply(codec::decode(&codec::encode(event)).unwrap());
            }
            prop_assert_eq!(&replay.scheduler, &cluster.scheduler);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    /// A scheduling pass relies on this property to skip jobs without trying to place them.
    #[test]
    fn a_demand_no_larger_than_another_fits_wherever_the_other_does(
        specs in [any_spec(), any_spec()],
        rooms in prop::collection::vec((0..=4_i64, 0..=8_i64, 0..=2_i64), 1..6),
    ) {
        let needs = specs.map(|spec| Demand::of(&spec.resources));
        prop_assume!(needs.iter().all(|need| need.min_tasks_per_node() > 0));
        let [small, large] = needs.map(|need| {
            let free = rooms.iter().map(|&(cpus, gib, gpus)| Amount { cpus, memory_bytes: gib << 30, gpus });
            need.arrange(free.map(|free| need.fit(free, 4)).enumerate()).is_some()
        });
        prop_assert!(small || !large || !needs[0].is_no_larger_than(&needs[1]));
    }
}
