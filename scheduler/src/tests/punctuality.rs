//! Random stories with reservations, in which every job keeps to its limit and stops when told.

use anthill_protocol::codec;
use proptest::option::weighted;
use proptest::prelude::*;

use super::*;

const PARTITIONS: [&str; 3] = ["default", "scavenger", "urgent"];

#[derive(Debug, Clone)]
enum Move {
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
    /// Until the next full hour, which is when reservations begin.
    Wait,
}

fn any_move() -> impl Strategy<Value = Move> {
    let job = (1..=4_u32, weighted(0.7, 1..=9_u64), 0..3_usize, weighted(0.3, 0..9_usize));
    let booking =
        (0..4_u64, 1..4_u64, weighted(0.6, 1..=4_u32), 1..=2_u32, prop::bool::weighted(0.2));
    prop_oneof![
        6 => job.prop_map(|(count, halves, partition, inside)| {
            let partition = PARTITIONS[partition].into();
            let time_seconds = halves.map(|halves| halves * HOUR / 2);
            Move::Submit { resources: Resources { time_seconds, partition, ..cpus(count) }.into(), inside }
        }),
        3 => booking.prop_map(|(after_hours, hours, cpus, nodes, is_maintenance)| Move::Reserve { after_hours, hours, cpus, nodes, is_maintenance }),
        1 => (0..9_usize, -2..3_i64).prop_map(|(which, hours)| Move::Stretch(which, hours)),
        1 => (0..9_usize).prop_map(Move::Release),
        3 => Just(Move::Wait),
    ]
}

fn settle(story: &mut Story) {
    loop {
        story.schedule();
        let is_done = |id: &JobId| {
            let job = &story.scheduler.jobs()[id];
            let is_late = job.ends_at_ms() <= story.now().as_millisecond();
            job.is_stopping() || job.record.state == JobState::Running && is_late
        };
        let mut jobs = story.holders().into_iter().filter(|id| !id.is_reservation());
        let Some(job) = jobs.find(is_done) else { return };
        story.end(job);
    }
}

/// Each reservation that has begun has all of its CPUs, and its jobs have no more.
fn check(story: &Story) {
    let begun = story.scheduler.reservations().values().map(Reservation::view);
    let begun: Vec<_> =
        begun.filter(|one| one.from <= story.now() && !one.state.is_over()).collect();
    for node in story.scheduler.nodes().keys() {
        let used_in = |reservation: Option<JobId>| -> u32 {
            let jobs = story.scheduler.jobs().values().map(|job| &job.record).filter(|job| {
                (job.state, job.resources.reservation) == (JobState::Running, reservation)
                    && !job.id.is_reservation()
            });
            let holdings =
                jobs.filter_map(|job| story.scheduler.nodes()[node].holdings.get(&job.id));
            let seats: Vec<(u32, u32)> = holdings
                .flat_map(|held| {
                    let row = held.rota.as_ref().map_or(0, |rota| rota.row);
                    held.cpu_slots.iter().cloned().flatten().map(move |slot| (slot, row))
                })
                .collect();
            assert_eq!(BTreeSet::from_iter(&seats).len(), seats.len(), "{seats:?} on {node}");
            BTreeSet::from_iter(seats.iter().map(|(slot, _)| slot)).len() as u32
        };
        let mut promised = used_in(None);
        let mut for_maintenance = 0;
        for one in &begun {
            let berth = one.allocation.iter().find(|berth| berth.node == *node);
            let cpus = berth.map_or(0, |berth| berth.cpus);
            assert!(used_in(Some(one.id)) <= cpus, "{} on {node}", one.id);
            *if one.maintenance { &mut for_maintenance } else { &mut promised } += cpus;
        }
        // Only maintenance may overlap other maintenance.
        promised += for_maintenance.min(4);
        assert!(promised <= 4, "{promised} CPUs of {node} at {}", story.now());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, max_shrink_time: 10_000, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_promised_twice_and_every_reservation_is_free_on_time(
        moves in prop::collection::vec(any_move(), 1..60),
        sharing in weighted(0.5, 0..3_usize),
    ) {
        let mut story = Story::with_nodes(&["a", "b"]);
        story.second = HOUR;
        story.let_urgent_jobs(Preemption::Suspend);
        let scavenger = Partition { tier: -1, preemption: Preemption::Requeue, ..Partition::default() };
        story.rule(Ruling::Partition("scavenger".into(), Some(scavenger)));
        sharing.into_iter().for_each(|which| story.share_time(PARTITIONS[which]));
        for step in moves {
            let (now, all) = (story.second / HOUR, story.scheduler.reservations());
            let pick = |n: usize| all.keys().nth(n % all.len().max(1)).copied();
            match step {
                Move::Submit { resources, inside } => {
                    let reservation = inside.and_then(pick);
                    drop(story.try_submit("u1", spec(Resources { reservation, ..*resources })))
                }
                Move::Reserve { after_hours, hours, cpus, nodes, is_maintenance } => {
                    let mut wish = wish(now + after_hours, now + after_hours + hours, cpus);
                    wish.extent.nodes = Some(nodes);
                    wish.is_maintenance = is_maintenance;
                    let booked = story.try_reserve(if is_maintenance { "root" } else { "u1" }, wish);
                    prop_assert!(booked.is_ok() || !is_maintenance, "{booked:?}");
                }
                Move::Stretch(which, hours) => drop(pick(which).map(|id| story.rebook(id, Rebooking::Stretch(hours * HOUR as i64)))),
                Move::Release(which) => drop(pick(which).map(|id| story.rebook(id, Rebooking::Release { onward: false }))),
                Move::Wait => {
                    for second in [HOUR / 2, HOUR - 7] {
                        story.second = now * HOUR + second;
                        settle(&mut story);
                    }
                    story.second = (now + 1) * HOUR;
                }
            }
            settle(&mut story);
            check(&story);
        }
        let copy: Scheduler = codec::decode(&codec::encode(&story.scheduler)).unwrap();
        prop_assert_eq!(&copy, &story.scheduler);
    }
}
