use anthill_protocol::rota::{Coscheduling, TimeSharing};

use super::*;

impl Story {
    pub(super) fn share_time(&mut self, partition: &str) {
        let (coscheduling, old) =
            (Coscheduling::Explicit, self.scheduler.rules().partitions.get(partition));
        let time_sharing = TimeSharing { jobs_per_cpu: 2, coscheduling, ..TimeSharing::default() };
        let new = Partition { time_sharing, ..old.cloned().unwrap_or_default() };
        self.rule(Ruling::Partition(partition.into(), Some(new)));
    }

    fn with_desks(names: &[&str]) -> Self {
        let mut story = Self::default();
        names
            .iter()
            .for_each(|node| story.join(node, Inventory { has_owner: true, ..inventory(1) }));
        story
    }

    fn recall(&mut self, node: &str, is_recalled: bool) {
        self.live.get_mut(&name(node)).unwrap().is_recalled = is_recalled;
        self.schedule();
    }

    fn rows(&self, job: JobId) -> Vec<u32> {
        let holdings = self.scheduler.nodes().values().filter_map(|node| node.holdings.get(&job));
        holdings.map(|held| held.rota.as_ref().unwrap().row).collect()
    }
}

#[test]
fn a_job_has_one_row_on_all_its_nodes_and_shares_with_its_own_partition_only() {
    let mut story = Story::with_nodes(&["a", "b"]);
    story.rule(Ruling::Partition(
        "other".into(),
        Some(Partition { tier: -1, ..Partition::default() }),
    ));
    story.share_time("default");
    let [first, second, third] = [(); 3].map(|()| story.submit(tasks(8, Some(2))));
    let stranger = story.submit(Resources { partition: "other".into(), ..cpus(1) });
    assert_eq!([(); 3].map(|()| story.schedule()), [vec![first], vec![second], vec![]]);
    assert_eq!(story.scheduler.nodes()[&name("a")].allocated().cpus, 4);
    story.end(first);
    assert_eq!(
        (story.schedule(), story.rows(second), story.rows(third)),
        (vec![third], vec![1, 1], vec![0, 0])
    );
    story.end(second);
    assert_eq!(story.schedule(), []);
    story.end(third);
    assert_eq!(story.schedule(), [stranger]);
}

#[test]
fn a_shared_cpu_is_promised_only_for_when_the_last_of_its_jobs_has_gone() {
    let mut story = Story::with_nodes(&["a"]);
    story.share_time("default");
    for hours in [1, 3] {
        story.submit(timed(4, hours));
        assert_eq!(story.schedule().len(), 1);
    }
    assert!(story.try_reserve("u1", wish(2, 3, Some(1))).is_err());
    story.try_reserve("u1", wish(4, 5, None)).unwrap();
    story.end(JobId::new(1));
    let [_, short] = [5, 2].map(|hours| story.submit(timed(4, hours)));
    assert_eq!(story.schedule(), [short]);
}

#[test]
fn one_owner_suspends_jobs_on_all_their_nodes_for_as_long_as_they_need_theirs() {
    let mut story = Story::with_desks(&["a", "b"]);
    story.share_time("default");
    let jobs = [(); 2].map(|()| story.submit(tasks(8, Some(2))));
    assert_eq!([story.schedule(), story.schedule()].concat(), jobs);
    story.recall("b", true);
    assert_eq!(jobs.map(|job| story.state(job)), [JobState::Suspended; 2]);
    story.second = 100;
    story.recall("b", false);
    story.schedule();
    assert_eq!(
        jobs.map(|job| (story.state(job), story.record(job).suspended_ms)),
        [(JobState::Running, 100_000); 2]
    );

    story.tell(&name("b"), jobs[0], story.outcome(JobState::Preempted));
    story.tell(&name("a"), jobs[0], story.outcome(JobState::Cancelled));
    assert_eq!(story.state(jobs[0]), JobState::Pending);
}

#[test]
fn a_job_that_opts_in_goes_on_workstations_and_nowhere_else() {
    let mut story = Story::with_nodes(&["a", "desk"]);
    let opting = |wanted| spec(Resources { workstations: true, ..wanted });
    assert!(story.try_submit("u1", opting(tasks(2, Some(2)))).unwrap_err().contains("only 1"));
    assert!(story.try_submit("root", opting(cpus(1))).is_err());
    let [first, _] = [(); 2].map(|()| story.try_submit("u1", opting(cpus(4))).unwrap());
    assert_eq!((story.schedule(), story.layout(first)), (vec![first], "desk:1".into()));
}

#[test]
fn an_urgent_job_preempts_all_the_jobs_of_the_cpus_that_it_needs_and_no_others() {
    let mut story = Story::with_nodes(&["a"]);
    story.let_urgent_jobs(Preemption::Suspend);
    story.share_time("default");
    let jobs = [(); 4].map(|()| (story.submit(cpus(2)), story.schedule()).0);
    let urgent = story.submit(Resources { partition: "urgent".into(), ..cpus(2) });
    assert_eq!([(); 3].map(|()| story.schedule()).concat(), [urgent]);
    let running =
        |story: &Story| jobs.iter().filter(|job| story.state(**job) == JobState::Running).count();
    assert_eq!(running(&story), 2);
    story.end(urgent);
    story.schedule();
    story.schedule();
    assert_eq!(running(&story), 4);
}

#[test]
fn a_job_takes_turns_on_the_node_that_it_prefers_or_waits_for_that() {
    let mut story = Story::with_nodes(&["a", "b"]);
    story.share_time("default");
    story.submit(tasks(8, Some(2)));
    story.schedule();
    let [first, _] =
        [(); 2].map(|()| story.submit(Resources { prefer: [name("b")].into(), ..cpus(4) }));
    assert_eq!([story.schedule(), story.schedule()].concat(), [first]);
    assert_eq!(story.layout(first), "b:1");
}

#[test]
fn a_job_that_takes_turns_leaves_the_owner_the_cpus_that_they_use() {
    let mut story = Story::with_desks(&["a"]);
    story.share_time("default");
    story.live.get_mut(&name("a")).unwrap().withheld_cpus = 2;
    for _ in 0..2 {
        assert_eq!([story.submit(cpus(2))], *story.schedule());
    }
    assert_eq!(story.scheduler.nodes()[&name("a")].allocated().cpus, 2);
}
