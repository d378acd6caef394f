//! Jobs that time-share CPUs.

use anthill_protocol::job::time_sharing::{Coscheduling, TimeSharing};

use super::*;

impl TestCluster {
    pub(super) fn share_time(&mut self, partition: &str) {
        let coscheduling = Coscheduling::Explicit;
        let old = self.scheduler.rules().partitions.get(partition);
        let time_sharing = TimeSharing { jobs_per_cpu: 2, coscheduling, ..TimeSharing::default() };
        let new = Partition { time_sharing, ..old.cloned().unwrap_or_default() };
        self.change_rules(RuleChange::Partition(partition.into(), Some(new)));
    }

    fn with_workstations(names: &[&str]) -> Self {
        let mut cluster = Self::default();
        for node in names.iter() {
            cluster.join(node, Inventory { has_owner: true, ..inventory(1) });
        }
        cluster
    }

    fn set_reclaimed(&mut self, node: &str, is_reclaimed: bool) {
        self.live.get_mut(&name(node)).unwrap().is_reclaimed_by_owner = is_reclaimed;
        self.schedule();
    }

    fn rows(&self, job: JobId) -> Vec<u32> {
        let holdings = self.scheduler.nodes().values().filter_map(|node| node.holdings.get(&job));
        holdings.map(|held| held.time_share.as_ref().unwrap().row).collect()
    }
}

#[test]
fn a_job_has_one_row_on_all_its_nodes_and_shares_with_its_own_partition_only() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.change_rules(RuleChange::Partition(
        "other".into(),
        Some(Partition { tier: -1, ..Partition::default() }),
    ));
    cluster.share_time("default");
    let [first, second, third] = [(); 3].map(|()| cluster.submit(tasks(8, Some(2))));
    let other_partition_job = cluster.submit(Resources { partition: "other".into(), ..cpus(1) });
    assert_eq!([(); 3].map(|()| cluster.schedule()), [vec![first], vec![second], vec![]]);
    assert_eq!(cluster.scheduler.nodes()[&name("a")].allocated().cpus, 4);
    cluster.end(first);
    assert_eq!(
        (cluster.schedule(), cluster.rows(second), cluster.rows(third)),
        (vec![third], vec![1, 1], vec![0, 0])
    );
    cluster.end(second);
    assert_eq!(cluster.schedule(), []);
    cluster.end(third);
    assert_eq!(cluster.schedule(), [other_partition_job]);
}

#[test]
fn a_shared_cpu_is_promised_only_for_when_the_last_of_its_jobs_has_gone() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.share_time("default");
    for hours in [1, 3] {
        cluster.submit(timed(4, hours));
        assert_eq!(cluster.schedule().len(), 1);
    }
    assert!(cluster.try_reserve("u1", reservation_request(2, 3, Some(1))).is_err());
    cluster.try_reserve("u1", reservation_request(4, 5, None)).unwrap();
    cluster.end(JobId::new(1));
    let [_, short] = [5, 2].map(|hours| cluster.submit(timed(4, hours)));
    assert_eq!(cluster.schedule(), [short]);
}

#[test]
fn an_owner_reclaiming_one_workstation_suspends_its_jobs_on_all_their_nodes() {
    let mut cluster = TestCluster::with_workstations(&["a", "b"]);
    cluster.share_time("default");
    let jobs = [(); 2].map(|()| cluster.submit(tasks(8, Some(2))));
    assert_eq!([cluster.schedule(), cluster.schedule()].concat(), jobs);
    cluster.set_reclaimed("b", true);
    assert_eq!(jobs.map(|job| cluster.state(job)), [JobState::Suspended; 2]);
    cluster.second = 100;
    cluster.set_reclaimed("b", false);
    cluster.schedule();
    assert_eq!(
        jobs.map(|job| (cluster.state(job), cluster.record(job).suspended_ms)),
        [(JobState::Running, 100_000); 2]
    );

    cluster.report_end(&name("b"), jobs[0], cluster.outcome(JobState::Preempted));
    cluster.report_end(&name("a"), jobs[0], cluster.outcome(JobState::Cancelled));
    assert_eq!(cluster.state(jobs[0]), JobState::Pending);
}

#[test]
fn a_job_that_opts_in_goes_on_workstations_and_nowhere_else() {
    let mut cluster = TestCluster::with_nodes(&["a", "desk"]);
    let opting = |wanted| spec(Resources { workstations: true, ..wanted });
    assert!(cluster.try_submit("u1", opting(tasks(2, Some(2)))).unwrap_err().contains("only 1"));
    assert!(cluster.try_submit("root", opting(cpus(1))).is_err());
    let [first, _] = [(); 2].map(|()| cluster.try_submit("u1", opting(cpus(4))).unwrap());
    assert_eq!((cluster.schedule(), cluster.layout(first)), (vec![first], "desk:1".into()));
}

#[test]
fn an_urgent_job_preempts_all_the_jobs_of_the_cpus_that_it_needs_and_no_others() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.add_urgent_partition(Preemption::Suspend);
    cluster.share_time("default");
    let jobs = [(); 4].map(|()| (cluster.submit(cpus(2)), cluster.schedule()).0);
    let urgent = cluster.submit(Resources { partition: "urgent".into(), ..cpus(2) });
    assert_eq!([(); 3].map(|()| cluster.schedule()).concat(), [urgent]);
    let running = |cluster: &TestCluster| {
        jobs.iter().filter(|job| cluster.state(**job) == JobState::Running).count()
    };
    assert_eq!(running(&cluster), 2);
    cluster.end(urgent);
    cluster.schedule();
    cluster.schedule();
    assert_eq!(running(&cluster), 4);
}

#[test]
fn a_job_time_shares_on_its_preferred_node_or_waits_for_it() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.share_time("default");
    cluster.submit(tasks(8, Some(2)));
    cluster.schedule();
    let [first, _] =
        [(); 2].map(|()| cluster.submit(Resources { prefer: [name("b")].into(), ..cpus(4) }));
    assert_eq!([cluster.schedule(), cluster.schedule()].concat(), [first]);
    assert_eq!(cluster.layout(first), "b:1");
}

#[test]
fn a_time_sharing_job_leaves_the_owner_the_cpus_that_they_use() {
    let mut cluster = TestCluster::with_workstations(&["a"]);
    cluster.share_time("default");
    cluster.live.get_mut(&name("a")).unwrap().withheld_cpus = 2;
    for _ in 0..2 {
        assert_eq!([cluster.submit(cpus(2))], *cluster.schedule());
    }
    assert_eq!(cluster.scheduler.nodes()[&name("a")].allocated().cpus, 2);
}
