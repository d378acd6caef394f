//! Resource offers to frameworks, and the tasks that they launch.

use anthill_protocol::config::rules::Limits;

use super::*;

struct OfferFixture {
    cluster: TestCluster,
    allocator: OfferAllocator,
}

impl OfferFixture {
    /// Creates a one-node cluster in which framework N belongs to the user `uN`.
    fn new(cpus: u32, gib: u64, frameworks: u64) -> Self {
        let mut cluster = TestCluster::default();
        let mut allocator = OfferAllocator::new(RandomId(0));
        let offered_cpus = cpus;
        let offered_memory_bytes = gib * GIB;
        let size = Inventory { offered_cpus, offered_memory_bytes, ..Inventory::default() };
        cluster.join("a", size);
        for n in 1..=frameworks {
            let name = String::new();
            let account = String::new();
            let user = user(&format!("u{n}"));
            let event = FrameworkEvent::Register { name, user, account, failover_seconds: 0 };
            cluster.apply(Event::Framework(RandomId(n), event)).unwrap();
            allocator.join(RandomId(n), false);
        }
        Self { cluster, allocator }
    }

    fn allocate(&mut self) -> Vec<OfferEvent> {
        self.allocator.allocate(&self.cluster.scheduler, &self.cluster.live, self.cluster.now())
    }

    fn offer(&mut self) -> Option<Offer> {
        self.allocate().into_iter().rev().find_map(|event| match event {
            OfferEvent::Offered(offer) => Some(offer),
            OfferEvent::Rescinded(_) => None,
        })
    }

    fn respond(&mut self, offer: &Offer, used: Option<Amount>, refuse_ms: i64) {
        let accepted = self.allocator.accept(offer.framework, &[offer.id].into());
        let used = used.map(|amount| (name("a"), amount)).into_iter().collect();
        self.allocator.settle(&accepted, &used, refuse_ms, self.cluster.now());
    }

    /// Has each framework launch one task of its size from each offer, until offers stop. Returns
    /// each framework's task count.
    fn launch_until_full(&mut self, sizes: &[(u32, u64)]) -> Vec<usize> {
        while let Some(offer) = self.offer() {
            let (count, gib) = sizes[offer.framework.0 as usize - 1];
            let task_size =
                Amount { cpus: count.into(), memory_bytes: (gib * GIB) as i64, gpus: 0 };
            let fits = offer.amount.covers(task_size);
            if fits {
                let spec = spec(Resources { memory_bytes: Some(gib * GIB), ..cpus(count) });
                let task_launch = TaskLaunch {
                    id: offer.id.to_string(),
                    launch: offer.id,
                    node: name("a"),
                    spec,
                    origin: None,
                };
                let event =
                    Event::Framework(offer.framework, FrameworkEvent::Launch(vec![task_launch]));
                self.cluster.apply(event).unwrap();
            }
            self.respond(&offer, fits.then_some(task_size), 0);
        }
        self.cluster.scheduler.frameworks().values().map(|one| one.tasks.len()).collect()
    }
}

#[test]
fn dominant_shares_are_evened_out_by_weight() {
    assert_eq!(OfferFixture::new(9, 18, 2).launch_until_full(&[(1, 4), (3, 1)]), [3, 2]);
    let mut fixture = OfferFixture::new(12, 99, 2);
    let heavier = Limits { shares: Some(3), ..Limits::default() };
    fixture.cluster.change_rules(RuleChange::User("u2".into(), Some(heavier)));
    assert_eq!(fixture.launch_until_full(&[(1, 1), (1, 1)]), [3, 9]);
}

#[test]
fn an_offer_is_rescinded_for_the_queue_for_a_reservation_and_when_it_expires() {
    let mut fixture = OfferFixture::new(4, 8, 1);
    let first = fixture.offer().unwrap();
    let job = fixture.cluster.submit(cpus(1));
    assert_eq!(fixture.cluster.schedule(), [job]);
    let [OfferEvent::Rescinded(lost), OfferEvent::Offered(second)] = &fixture.allocate()[..] else {
        panic!()
    };
    assert_eq!((lost, second.amount.cpus), (&first, 3));

    fixture.cluster.try_reserve("u2", reservation_request(0, 6, Some(2))).unwrap();
    let [OfferEvent::Rescinded(_), OfferEvent::Offered(third)] = &fixture.allocate()[..] else {
        panic!()
    };
    assert_eq!(third.amount.cpus, 1);
    fixture.cluster.second = 30;
    assert_eq!(fixture.allocate(), [OfferEvent::Rescinded(third.clone())]);
    assert_eq!(fixture.allocator.accept(third.framework, &[third.id].into()), []);
}

#[test]
fn resources_claimed_by_a_waiting_job_are_not_offered() {
    let mut fixture = OfferFixture::new(4, 8, 1);
    fixture.cluster.submit(timed(1, 1));
    fixture.cluster.schedule();
    fixture.cluster.submit(timed(4, 1));
    assert_eq!(fixture.offer(), None);
}

#[test]
fn what_was_declined_is_held_back_until_the_filter_ends_or_is_lifted() {
    let mut fixture = OfferFixture::new(4, 8, 1);
    let framework = RandomId(1);
    let offer = fixture.offer().unwrap();
    fixture.respond(&offer, None, 60_000);
    fixture.cluster.second = 59;
    assert_eq!(fixture.offer(), None);
    fixture.cluster.second = 60;
    let offer = fixture.offer().unwrap();
    fixture.respond(&offer, None, 60_000);
    fixture.allocator.suppress(framework);
    fixture.cluster.second = 999;
    assert_eq!(fixture.offer(), None);
    fixture.allocator.revive(framework);
    assert!(fixture.offer().is_some());
}

#[test]
fn offers_keep_within_limits_and_tasks_make_way_for_a_reservation() {
    let mut fixture = OfferFixture::new(4, 8, 1);
    fixture.cluster.change_rules(RuleChange::User(
        "u1".into(),
        Some(Limits { max_cpus: Some(3), ..Limits::default() }),
    ));
    fixture.cluster.try_reserve("u2", reservation_request(5, 6, None)).unwrap();
    assert_eq!(fixture.launch_until_full(&[(2, 1)]), [1]);
    assert_eq!(fixture.cluster.scheduler.jobs().len(), 1, "no second task waits at the limit");
    fixture.cluster.try_reserve("u2", reservation_request(2, 3, None)).unwrap();
    fixture.cluster.second = 2 * HOUR - 7;
    fixture.cluster.schedule();
    assert!(fixture.cluster.scheduler.jobs()[&JobId::new(1)].is_stopping());
}

#[test]
fn frameworks_and_their_tasks_have_limits() {
    let mut cluster = OfferFixture::new(4, 8, 1000).cluster;
    let account = String::new();
    let user = user("late");
    let register =
        FrameworkEvent::Register { name: "late".into(), user, account, failover_seconds: 0 };
    let task_launch = TaskLaunch {
        id: "t".into(),
        launch: RandomId(1),
        node: name("a"),
        spec: spec(cpus(1)),
        origin: None,
    };
    for (id, event, cause) in [
        (1001, register, "there can be at most 1000 frameworks"),
        (1, FrameworkEvent::Launch(vec![task_launch; 50_001]), "may have at most 50000 tasks"),
    ] {
        let refusal = cluster.apply(Event::Framework(RandomId(id), event)).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_framework_may_have_50_000_tasks() {
    let mut cluster = OfferFixture::new(4, 8, 1).cluster;
    let task_launch = TaskLaunch {
        id: "t".into(),
        launch: RandomId(1000),
        node: name("a"),
        spec: spec(cpus(1)),
        origin: None,
    };
    // The limit is checked before duplicates are dropped, so repeating one launch tests it while
    // starting only one task.
    let is_taken = |count| {
        let launch = FrameworkEvent::Launch(vec![task_launch.clone(); count]);
        cluster.apply(Event::Framework(RandomId(1), launch)).is_ok()
    };
    assert_eq!([1, 49_999, 50_000].map(is_taken), [true, true, false]);
}
