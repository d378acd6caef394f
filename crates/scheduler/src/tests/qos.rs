//! Classes of service, licenses and temporary disk space.

use anthill_protocol::config::qos::{License, Qos, QosLimits};
use anthill_protocol::config::rules::Account;

use super::*;

pub(super) fn licensed(count: u32, resources: Resources) -> Resources {
    Resources { licenses: [("cad".into(), count)].into(), ..resources }
}

fn in_class(name: &str, resources: Resources) -> Resources {
    Resources { qos: name.into(), ..resources }
}

fn urgent(resources: Resources) -> Resources {
    Resources { partition: "urgent".into(), ..resources }
}

impl TestCluster {
    pub(super) fn set_licenses(&mut self, count: u32) {
        self.change_rules(RuleChange::License("cad".into(), Some(License { count })));
    }

    pub(super) fn set_qos(&mut self, name: &str, qos: Qos) {
        self.change_rules(RuleChange::Qos(name.into(), Some(qos)));
    }

    #[track_caller]
    pub(super) fn refuses_job(&mut self, who: &str, resources: Resources, cause: &str) {
        let refusal = self.try_submit(who, spec(resources)).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_job_gets_the_class_that_it_names_or_else_a_default_that_is_open_to_it() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let class_of = |cluster: &mut TestCluster, who: &str, named: &str| {
        let job = cluster.try_submit(who, spec(in_class(named, cpus(1)))).unwrap();
        cluster.record(job).resources.qos.clone()
    };
    let for_user = |name: &str| Qos { users: [name.into()].into(), ..Qos::default() };
    cluster.refuses_job("u1", in_class("high", cpus(1)), "there is no class of service high");
    cluster.set_qos("high", for_user("u2"));
    assert_eq!(["", "normal"].map(|named| class_of(&mut cluster, "u2", named)), ["", ""]);
    assert_eq!(class_of(&mut cluster, "u2", "high"), "high");
    cluster.refuses_job("u1", in_class("high", cpus(1)), "closed to u1");

    cluster.set_qos("usual", Qos { is_default: true, ..for_user("u1") });
    assert_eq!(["u1", "u2"].map(|who| class_of(&mut cluster, who, "")), ["usual", "high"]);
    cluster.refuses_job("u3", cpus(1), "usual is closed to u3");
    assert!(cluster.apply(Event::Rule(RuleChange::Qos("high".into(), None))).is_err());

    cluster.change_rules(RuleChange::Account("lab".into(), Some(Account::default())));
    cluster.set_qos("lab", Qos { accounts: ["lab".into()].into(), ..Qos::default() });
    assert!(cluster.apply(Event::Rule(RuleChange::Account("lab".into(), None))).is_err());
}

#[test]
fn a_class_raises_priority_and_refuses_jobs_that_it_could_never_run() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let high = Qos {
        priority: 3,
        max_time_seconds: Some(HOUR),
        max_nodes: Some(1),
        max_gpus: Some(1),
        per_user: QosLimits { max_queued: Some(1), ..QosLimits::default() },
        ..Qos::default()
    };
    cluster.set_qos("high", high.clone());
    cluster.refuses_job("u1", in_class("high", timed(1, 2)), "at most 1h for one job");
    cluster.refuses_job("u1", in_class("high", tasks(5, None)), "at most 1 node");
    cluster.refuses_job("u1", in_class("high", Resources { gpus: 2, ..cpus(1) }), "at most 1 GPU");
    let plain = cluster.submit(timed(2, 1));
    let job = cluster.submit(in_class("high", cpus(4)));
    assert_eq!(cluster.record(job).resources.time_seconds, Some(HOUR));
    cluster.refuses_job("u1", in_class("high", cpus(1)), "1 unfinished job for each user");

    cluster.set_qos("high", Qos { max_time_seconds: Some(60), ..high.clone() });
    assert!(cluster.reason(job).contains("class of service no longer allows"));
    cluster.set_qos("high", high);
    assert_eq!(cluster.schedule(), [job, plain]);
    cluster.end(job);
    assert!(cluster.scheduler.accounting.qos.is_empty());
}

#[test]
fn a_class_limits_each_user_and_all_its_jobs_but_no_other_jobs() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let per_user = QosLimits { max_jobs: Some(1), ..QosLimits::default() };
    let total = QosLimits { max_cpus: Some(2), ..QosLimits::default() };
    cluster.set_qos("debug", Qos { per_user, total, ..Qos::default() });
    let [first, second, others, third] = ["u1", "u1", "u2", "u3"]
        .map(|who| cluster.try_submit(who, spec(in_class("debug", cpus(1)))).unwrap());
    let plain = cluster.submit(cpus(1));
    assert_eq!(cluster.schedule(), [first, others, plain]);
    assert!(cluster.reason(second).ends_with("at most 1 running job for each user"));
    assert!(cluster.reason(third).ends_with("at most 2 CPUs in all"));
    cluster.end(others);
    assert_eq!(cluster.schedule(), [third]);
}

#[test]
fn an_overdue_job_keeps_smaller_ones_from_the_part_of_a_class_limit_that_it_needs() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    let total = QosLimits { max_cpus: Some(4), ..QosLimits::default() };
    cluster.set_qos("small", Qos { total, ..Qos::default() });
    let running = cluster.submit(in_class("small", cpus(1)));
    cluster.schedule();
    let large = cluster.submit(in_class("small", cpus(4)));
    cluster.second = 48 * HOUR;
    cluster.submit(in_class("small", cpus(1)));
    assert!(cluster.schedule().is_empty());
    cluster.end(running);
    assert_eq!(cluster.schedule(), [large]);
}

#[test]
fn a_job_that_needs_every_license_is_overtaken_only_by_jobs_that_do_not_delay_it() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.refuses_job("u1", licensed(1, cpus(1)), "there is no license cad");
    cluster.set_licenses(3);
    cluster.refuses_job("u1", licensed(4, cpus(1)), "needs 4 cad licenses, but the cluster has 3");
    let running = cluster.submit(licensed(1, timed(1, 2)));
    cluster.schedule();
    let wide = cluster.submit(Resources { priority: 9, ..licensed(3, timed(1, 1)) });
    let [long, short] = [3, 1].map(|hours| cluster.submit(licensed(1, timed(1, hours))));
    let plain = cluster.submit(timed(1, 9));
    assert_eq!(cluster.schedule(), [short, plain]);
    assert!(cluster.reason(wide).starts_with("waiting for free licenses"));
    assert!(cluster.reason(long).ends_with(&format!("kept for job {wide}")));
    assert_eq!([wide, long].map(|job| cluster.estimates()[&job]), [hour(2), hour(3)]);

    cluster.set_licenses(2);
    assert!(cluster.reason(wide).contains("fewer licenses than it needs"));
    assert!(cluster.apply(Event::Rule(RuleChange::License("cad".into(), None))).is_err());
    cluster.set_licenses(3);
    cluster.end(running);
    cluster.end(short);
    assert_eq!(cluster.schedule(), [wide]);
}

#[test]
fn a_job_that_waits_for_licenses_keeps_its_nodes_only_if_it_knows_for_how_long() {
    for (holder, keeps_nodes) in [(timed(1, 2), true), (cpus(1), false)] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        cluster.set_licenses(1);
        cluster.submit(licensed(1, holder));
        cluster.schedule();
        cluster.submit(Resources { priority: 20, ..licensed(1, timed(4, 1)) });
        cluster.submit(timed(1, 3));
        assert_eq!(cluster.schedule().is_empty(), keeps_nodes);
    }
}

#[test]
fn requeueing_frees_licenses_for_an_urgent_job_and_suspension_does_not() {
    for preemption in [Preemption::Requeue, Preemption::Suspend] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        cluster.add_urgent_partition(preemption);
        cluster.set_licenses(2);
        let holders = [(); 2].map(|()| cluster.submit(licensed(1, cpus(1))));
        let bystander = cluster.submit(cpus(2));
        cluster.schedule();
        let job = cluster.submit(urgent(licensed(1, cpus(1))));
        let plan = cluster.scheduler.plan(&cluster.live, cluster.now());
        if preemption == Preemption::Suspend {
            assert!(plan.is_empty(), "{plan:?}");
            cluster.submit(urgent(cpus(4)));
            cluster.schedule();
            assert_eq!(cluster.state(holders[0]), JobState::Suspended);
            assert_eq!(cluster.scheduler.free_licenses("cad"), 0);
            continue;
        }
        assert_eq!(plan.preemptions, [(cluster.attempt(holders[1]), job)]);
        cluster.schedule();
        assert!(cluster.scheduler.plan(&cluster.live, cluster.now()).is_empty());
        cluster.end_as(holders[1], JobState::Cancelled);
        assert_eq!(cluster.schedule(), [job]);
        assert_eq!(cluster.state(bystander), JobState::Running);
    }
}

#[test]
fn an_urgent_job_that_waits_for_licenses_lets_a_later_one_have_the_cpus_that_it_preempts() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.add_urgent_partition(Preemption::Suspend);
    cluster.set_licenses(1);
    cluster.submit(urgent(licensed(1, timed(4, 1))));
    cluster.submit(timed(4, 9));
    cluster.schedule();
    cluster.submit(Resources { priority: 9, ..urgent(licensed(1, timed(1, 1))) });
    let job = cluster.submit(urgent(timed(4, 2)));
    assert!(cluster.schedule().is_empty());
    assert_eq!(cluster.schedule(), [job]);
}

#[test]
fn a_stale_plan_takes_no_license_that_is_gone() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.set_licenses(2);
    let jobs = [(); 2].map(|()| cluster.submit(licensed(1, cpus(1))));
    let stale = cluster.scheduler.plan(&cluster.live, cluster.now());
    cluster.set_licenses(1);
    cluster.apply(Event::Plan(stale)).unwrap();
    assert_eq!(jobs.map(|job| cluster.state(job)), [JobState::Running, JobState::Pending]);
}

#[test]
fn a_job_runs_only_on_a_node_with_enough_temporary_disk_space() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.join("b", Inventory { tmp_bytes: Some(10 * GIB), ..inventory(1) });
    let needing = |bytes| Resources { tmp_bytes: Some(bytes), ..cpus(4) };
    cluster.refuses_job("u1", needing(10 * GIB + 1), "of temporary disk space");
    let [first, second] = [(); 2].map(|()| cluster.submit(needing(10 * GIB)));
    assert_eq!(cluster.schedule(), [first]);
    assert_eq!(cluster.layout(first), "b:1");
    assert_eq!(cluster.reason(second), "waiting for a node with 10 GiB of temporary disk space");
    let plain = cluster.submit(cpus(4));
    assert_eq!(cluster.schedule(), [plain]);
}

#[test]
fn rules_that_are_changed_at_once_stay_as_they_were_if_the_last_change_is_refused() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let accounts = ["lab".into()].into();
    let changes = vec![
        RuleChange::Account("lab".into(), Some(Account::default())),
        RuleChange::Qos("high".into(), Some(Qos { accounts, ..Qos::default() })),
        RuleChange::License("cad".into(), Some(License { count: 1 })),
    ];
    let refused = RuleChange::Partition("nowhere".into(), None);
    let before = cluster.scheduler.rules().clone();
    cluster.apply(Event::Rules([changes.clone(), vec![refused]].concat())).unwrap_err();
    assert_eq!(*cluster.scheduler.rules(), before);

    cluster.apply(Event::Rules(changes)).unwrap();
    let rules = cluster.scheduler.rules();
    assert!(rules.qos["high"].accounts.contains("lab") && rules.licenses.contains_key("cad"));
}
