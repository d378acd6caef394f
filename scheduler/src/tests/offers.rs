use anthill_protocol::rules::Allowance;

use super::*;

struct Fair {
    story: Story,
    market: Market,
}

impl Fair {
    /// On one node. Framework N is the user uN's.
    fn new(cpus: u32, gib: u64, frameworks: u64) -> Self {
        let (mut story, mut market) = (Story::default(), Market::new(RandomId(0)));
        let (offered_cpus, offered_memory_bytes) = (cpus, gib * GIB);
        let size = Inventory { offered_cpus, offered_memory_bytes, ..Inventory::default() };
        story.join("a", size);
        for n in 1..=frameworks {
            let (name, account, user) = (String::new(), String::new(), user(&format!("u{n}")));
            let event = FrameworkEvent::Register { name, user, account, failover_seconds: 0 };
            story.apply(Event::Framework(RandomId(n), event)).unwrap();
            market.join(RandomId(n), false);
        }
        Self { story, market }
    }

    fn round(&mut self) -> Vec<News> {
        self.market.round(&self.story.scheduler, &self.story.live, self.story.now())
    }

    fn offer(&mut self) -> Option<Offer> {
        self.round().into_iter().rev().find_map(|news| match news {
            News::Offered(offer) => Some(offer),
            News::Rescinded(_) => None,
        })
    }

    fn answer(&mut self, offer: &Offer, used: Option<Amount>, refuse_ms: i64) {
        let spent = self.market.spend(offer.framework, &[offer.id].into());
        let used = used.map(|amount| (name("a"), amount)).into_iter().collect();
        self.market.settle(&spent, &used, refuse_ms, self.story.now());
    }

    /// Each framework takes one task of its size from each offer. Returns how many each has then.
    fn settle(&mut self, sizes: &[(u32, u64)]) -> Vec<usize> {
        while let Some(offer) = self.offer() {
            let (count, gib) = sizes[offer.framework.0 as usize - 1];
            let need = Amount { cpus: count.into(), memory_bytes: (gib * GIB) as i64, gpus: 0 };
            let fits = offer.amount.covers(need);
            if fits {
                let spec = spec(Resources { memory_bytes: Some(gib * GIB), ..cpus(count) });
                let order = TaskOrder {
                    id: offer.id.to_string(),
                    launch: offer.id,
                    node: name("a"),
                    spec,
                    origin: None,
                };
                let event = Event::Framework(offer.framework, FrameworkEvent::Launch(vec![order]));
                self.story.apply(event).unwrap();
            }
            self.answer(&offer, fits.then_some(need), 0);
        }
        self.story.scheduler.frameworks().values().map(|one| one.tasks.len()).collect()
    }
}

#[test]
fn dominant_shares_are_evened_out_by_weight() {
    assert_eq!(Fair::new(9, 18, 2).settle(&[(1, 4), (3, 1)]), [3, 2]);
    let mut fair = Fair::new(12, 99, 2);
    let heavier = Allowance { shares: Some(3), ..Allowance::default() };
    fair.story.rule(Ruling::User("u2".into(), Some(heavier)));
    assert_eq!(fair.settle(&[(1, 1), (1, 1)]), [3, 9]);
}

#[test]
fn an_offer_is_rescinded_for_the_queue_for_a_reservation_and_when_it_expires() {
    let mut fair = Fair::new(4, 8, 1);
    let first = fair.offer().unwrap();
    let job = fair.story.submit(cpus(1));
    assert_eq!(fair.story.schedule(), [job]);
    let [News::Rescinded(lost), News::Offered(second)] = &fair.round()[..] else { panic!() };
    assert_eq!((lost, second.amount.cpus), (&first, 3));

    fair.story.try_reserve("u2", wish(0, 6, Some(2))).unwrap();
    let [News::Rescinded(_), News::Offered(third)] = &fair.round()[..] else { panic!() };
    assert_eq!(third.amount.cpus, 1);
    fair.story.second = 30;
    assert_eq!(fair.round(), [News::Rescinded(third.clone())]);
    assert_eq!(fair.market.spend(third.framework, &[third.id].into()), []);
}

#[test]
fn nothing_is_offered_that_a_waiting_job_is_gathering() {
    let mut fair = Fair::new(4, 8, 1);
    fair.story.submit(timed(1, 1));
    fair.story.schedule();
    fair.story.submit(timed(4, 1));
    assert_eq!(fair.offer(), None);
}

#[test]
fn what_was_declined_is_held_back_until_the_filter_ends_or_is_lifted() {
    let (mut fair, framework) = (Fair::new(4, 8, 1), RandomId(1));
    let offer = fair.offer().unwrap();
    fair.answer(&offer, None, 60_000);
    fair.story.second = 59;
    assert_eq!(fair.offer(), None);
    fair.story.second = 60;
    let offer = fair.offer().unwrap();
    fair.answer(&offer, None, 60_000);
    fair.market.suppress(framework);
    fair.story.second = 999;
    assert_eq!(fair.offer(), None);
    fair.market.revive(framework);
    assert!(fair.offer().is_some());
}

#[test]
fn offers_keep_within_limits_and_tasks_make_way_for_a_reservation() {
    let mut fair = Fair::new(4, 8, 1);
    fair.story.rule(Ruling::User(
        "u1".into(),
        Some(Allowance { max_cpus: Some(3), ..Allowance::default() }),
    ));
    fair.story.try_reserve("u2", wish(5, 6, None)).unwrap();
    assert_eq!(fair.settle(&[(2, 1)]), [1]);
    assert_eq!(fair.story.scheduler.jobs().len(), 1, "no second task waits at the limit");
    fair.story.try_reserve("u2", wish(2, 3, None)).unwrap();
    fair.story.second = 2 * HOUR - 7;
    fair.story.schedule();
    assert!(fair.story.scheduler.jobs()[&JobId::new(1)].is_stopping());
}

#[test]
fn frameworks_and_their_tasks_have_limits() {
    let mut story = Fair::new(4, 8, 1000).story;
    let (account, user) = (String::new(), user("late"));
    let register =
        FrameworkEvent::Register { name: "late".into(), user, account, failover_seconds: 0 };
    let order = TaskOrder {
        id: "t".into(),
        launch: RandomId(1),
        node: name("a"),
        spec: spec(cpus(1)),
        origin: None,
    };
    for (id, event, cause) in [
        (1001, register, "there can be 1000 frameworks"),
        (1, FrameworkEvent::Launch(vec![order; 50_001]), "may have 50000 tasks"),
    ] {
        let refusal = story.apply(Event::Framework(RandomId(id), event)).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_framework_may_have_50_000_tasks() {
    let mut story = Fair::new(4, 8, 1).story;
    let order = TaskOrder {
        id: "t".into(),
        launch: RandomId(1000),
        node: name("a"),
        spec: spec(cpus(1)),
        origin: None,
    };
    // The orders are counted before any is found to repeat another, so only one task is started.
    let is_taken = |count| {
        let launch = FrameworkEvent::Launch(vec![order.clone(); count]);
        story.apply(Event::Framework(RandomId(1), launch)).is_ok()
    };
    assert_eq!([1, 49_999, 50_000].map(is_taken), [true, true, false]);
}
