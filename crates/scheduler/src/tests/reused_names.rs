//! Tests of a user name that is reassigned to a new uid.

use anthill_protocol::config::rules::Account;
use anthill_protocol::job::Usage;
use anthill_protocol::job::placement::WorkloadClass;

use super::*;

fn with_new_uid(name: &str) -> User {
    User { uid: user(name).uid + 1, ..user(name) }
}

impl TestCluster {
    fn submit_as(&mut self, user: User, resources: Resources) -> EventResult {
        let request = RandomId(self.log.len() as u64);
        self.apply(Event::Submit(Submission::new(request, user, spec(resources)).into()))
    }

    /// Runs the one waiting job, which keeps its CPUs busy for 100 seconds. Returns the kind that it
    /// was placed as.
    fn run_busy(&mut self, job: JobId) -> Option<WorkloadClass> {
        assert_eq!(self.schedule(), [job]);
        self.second += 100;
        let usage = Usage { cpu_seconds: Some(400.0), ..Usage::default() };
        let outcome =
            Outcome { usage, has_correct_weights: true, ..self.outcome(JobState::Completed) };
        self.report_end(&name("a"), job, outcome);
        self.record(job).placement.unwrap().kind
    }

    fn usage_seen_by(&self, viewer: &User) -> f64 {
        self.scheduler.rules_view(viewer, self.now()).users["u1"].decayed_cpu_seconds
    }
}

#[test]
fn a_new_user_with_a_reused_name_has_their_own_fair_share_and_workload_classes() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    for _ in 0..2 {
        let job = cluster.submit(cpus(4));
        cluster.run_busy(job);
    }
    let job = cluster.submit_as(user("u2"), cpus(4)).unwrap().unwrap();
    cluster.run_busy(job);
    assert_eq!(
        [user("u1"), with_new_uid("u1")].map(|who| cluster.usage_seen_by(&who)),
        [800.0, 0.0]
    );

    // If the name's new holder had inherited the former one's usage, u2's job would start first.
    let others = cluster.submit_as(user("u2"), cpus(4)).unwrap().unwrap();
    let first = cluster.submit_as(with_new_uid("u1"), cpus(4)).unwrap().unwrap();
    assert_eq!(cluster.run_busy(first), None);
    assert_eq!(cluster.run_busy(others), Some(WorkloadClass::Cpu));
    let second = cluster.submit_as(with_new_uid("u1"), cpus(4)).unwrap().unwrap();
    assert_eq!(cluster.usage_seen_by(&user("root")), 400.0);
    assert_eq!(cluster.run_busy(second), Some(WorkloadClass::Cpu));
}

#[test]
fn the_first_releases_usage_and_workload_classes_are_matched_by_name() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let kinds = [user("u1"), with_new_uid("u1")].map(|who| {
        let old = Submission { origin: None, ..Submission::new(RandomId(0), who, spec(cpus(4))) };
        let job = cluster.apply(Event::Submit(old.into())).unwrap().unwrap();
        cluster.run_busy(job)
    });
    assert_eq!(kinds, [None, Some(WorkloadClass::Cpu)]);
    let job = cluster.submit(cpus(4));
    assert_eq!(cluster.usage_seen_by(&user("u1")), 800.0);
    assert_eq!(cluster.run_busy(job), Some(WorkloadClass::Cpu));
}

#[test]
fn a_reused_name_may_use_a_reservation_only_if_it_was_booked_without_a_uid_or_by_account() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let lab = Account { users: ["member".into()].into(), ..Account::default() };
    cluster.change_rules(RuleChange::Account("lab".into(), Some(lab)));
    let users = ["guest", "member", "unknown"].map(String::from).into();
    let reserve = Event::Reserve {
        request: RandomId(0),
        user: user("u1"),
        reservation_request: ReservationRequest {
            users,
            group: Some("lab".into()),
            ..reservation_request(0, 1, None)
        }
        .into(),
        guest_uids: [("guest".into(), 1), ("member".into(), 1)].into(),
        role: Some(BookerRole::User),
    };
    let id = cluster.apply(reserve).unwrap().unwrap();
    for (who, is_by_name) in [("u1", false), ("guest", false), ("member", true), ("unknown", true)]
    {
        assert!(cluster.submit_as(user(who), within(id, cpus(1))).is_ok(), "{who}");
        assert_eq!(
            cluster.submit_as(with_new_uid(who), within(id, cpus(1))).is_ok(),
            is_by_name,
            "{who}"
        );
    }
    let uids = cluster.scheduler.active_reservation(id, &name("a")).unwrap().uids;
    assert_eq!(uids, [("guest".into(), 1), ("u1".into(), 1)].into());
}
