//! Property tests over random scenarios with reservations, in which every job keeps to its time
//! limit and stops when told to.

use anthill_protocol::encoding::codec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const PARTITIONS: [&str; 3] = ["default", "scavenger", "urgent"];

#[derive(Debug, Clone)]
enum Step {
    Submit {
        resources: Box<Resources>,
        inside: Option<usize>,
    },
    Reserve {
        after_hours: u64,
        hours: u64,
        cpus: Option<u32>,
        nodes: u32,
        is_maintenance: bool,
    },
    Stretch(usize, i64),
    Release(usize),
    /// Advances to the next full hour, which is when reservations begin.
    Wait,
}

fn any_step() -> impl Strategy<Value = Step> {
    let job = (1..=4_u32, weighted(0.7, 1..=9_u64), 0..3_usize, weighted(0.3, 0..9_usize));
    let booking =
        (0..4_u64, 1..4_u64, weighted(0.6, 1..=4_u32), 1..=2_u32, prop::bool::weighted(0.2));
    prop_oneof![
        6 => job.prop_map(|(count, halves, partition, inside)| {
            let partition = PARTITIONS[partition].into();
            let time_seconds = halves.map(|halves| halves * HOUR / 2);
            Step::Submit { resources: Resources { time_seconds, partition, ..cpus(count) }.into(), inside }
        }),
        3 => booking.prop_map(|(after_hours, hours, cpus, nodes, is_maintenance)| Step::Reserve { after_hours, hours, cpus, nodes, is_maintenance }),
        1 => (0..9_usize, -2..3_i64).prop_map(|(which, hours)| Step::Stretch(which, hours)),
        1 => (0..9_usize).prop_map(Step::Release),
        3 => Just(Step::Wait),
    ]
}

fn run_until_stable(cluster: &mut TestCluster) {
    loop {
        cluster.schedule();
        let is_done = |id: &JobId| {
            let job = &cluster.scheduler.jobs()[id];
            let is_late = job.ends_at_ms() <= cluster.now().as_millisecond();
            job.is_stopping() || job.record.state == JobState::Running && is_late
        };
        let mut jobs = cluster.allocated_jobs().into_iter().filter(|id| !id.is_reservation());
        let Some(job) = jobs.find(is_done) else { return };
        cluster.end(job);
    }
}

/// Checks that each active reservation has all its CPUs, and that its jobs use no more than those.
fn check_invariants(cluster: &TestCluster) {
    let begun = cluster.scheduler.reservations().values().map(Reservation::view);
    let begun: Vec<_> =
        begun.filter(|one| one.from <= cluster.now() && !one.state.is_over()).collect();
    for node in cluster.scheduler.nodes().keys() {
        let used_in = |reservation: Option<JobId>| -> u32 {
            let jobs = cluster.scheduler.jobs().values().map(|job| &job.record).filter(|job| {
                (job.state, job.resources.reservation) == (JobState::Running, reservation)
                    && !job.id.is_reservation()
            });
            let holdings =
                jobs.filter_map(|job| cluster.scheduler.nodes()[node].holdings.get(&job.id));
            let slot_rows: Vec<(u32, u32)> = holdings
                .flat_map(|held| {
                    let row = held.time_share.as_ref().map_or(0, |time_share| time_share.row);
                    held.cpu_slots.iter().cloned().flatten().map(move |slot| (slot, row))
                })
                .collect();
            assert_eq!(
                BTreeSet::from_iter(&slot_rows).len(),
                slot_rows.len(),
                "{slot_rows:?} on {node}"
            );
            BTreeSet::from_iter(slot_rows.iter().map(|(slot, _)| slot)).len() as u32
        };
        let mut promised = used_in(None);
        let mut for_maintenance = 0;
        for one in &begun {
            let allocation = one.allocation.iter().find(|allocation| allocation.node == *node);
            let cpus = allocation.map_or(0, |allocation| allocation.cpus);
            assert!(used_in(Some(one.id)) <= cpus, "{} on {node}", one.id);
            *if one.maintenance { &mut for_maintenance } else { &mut promised } += cpus;
        }
        // Maintenance may overlap other maintenance, but nothing else.
        promised += for_maintenance.min(4);
        assert!(promised <= 4, "{promised} CPUs of {node} at {}", cluster.now());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_time: 10_000, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_promised_twice_and_every_reservation_is_free_on_time(
        moves in prop::collection::vec(any_step(), 1..60),
        sharing in weighted(0.5, 0..3_usize),
    ) {
        let mut cluster = TestCluster::with_nodes(&["a", "b"]);
        cluster.second = HOUR;
        cluster.add_urgent_partition(Preemption::Suspend);
        let scavenger = Partition { tier: -1, preemption: Preemption::Requeue, ..Partition::default() };
        cluster.change_rules(RuleChange::Partition("scavenger".into(), Some(scavenger)));
        if let Some(which) = sharing {
            cluster.share_time(PARTITIONS[which]);
        }
        for step in moves {
            let now = cluster.second / HOUR;
            let all = cluster.scheduler.reservations();
            let pick = |n: usize| all.keys().nth(n % all.len().max(1)).copied();
            match step {
                Step::Submit { resources, inside } => {
                    let reservation = inside.and_then(pick);
                    drop(cluster.try_submit("u1", spec(Resources { reservation, ..*resources })))
                }
                Step::Reserve { after_hours, hours, cpus, nodes, is_maintenance } => {
                    let mut request = reservation_request(now + after_hours, now + after_hours + hours, cpus);
                    request.extent.nodes = Some(nodes);
                    request.is_maintenance = is_maintenance;
                    let booked = cluster.try_reserve(if is_maintenance { "root" } else { "u1" }, request);
                    prop_assert!(booked.is_ok() || !is_maintenance, "{booked:?}");
                }
                Step::Stretch(which, hours) => drop(pick(which).map(|id| cluster.update_reservation(id, ReservationUpdate::Stretch(hours * HOUR as i64)))),
                Step::Release(which) => drop(pick(which).map(|id| cluster.update_reservation(id, ReservationUpdate::Release { onward: false }))),
                Step::Wait => {
                    for second in [HOUR / 2, HOUR - 7] {
                        cluster.second = now * HOUR + second;
                        run_until_stable(&mut cluster);
                    }
                    cluster.second = (now + 1) * HOUR;
                }
            }
            run_until_stable(&mut cluster);
            check_invariants(&cluster);
        }
        let copy: Scheduler = codec::decode(&codec::encode(&cluster.scheduler)).unwrap();
        prop_assert_eq!(&copy, &cluster.scheduler);
    }
}
