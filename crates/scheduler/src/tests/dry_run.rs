//! Dry runs and the listed priorities, against what the scheduler then does.

use anthill_protocol::api::dry_run::DryRunView;
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::api::search::MAX_JOBS_PER_PAGE;
use anthill_protocol::job::resources::Dependency;

use super::*;
use crate::planner::forecast::MAX_WAITING_JOBS;

impl TestCluster {
    fn dry_run(&self, spec: JobSpec) -> Result<DryRunView, String> {
        let submission = Submission::new(RandomId(u64::MAX), user("u1"), spec);
        let run = self.scheduler.dry_run(submission).map_err(|refusal| refusal.to_string())?;
        Ok(run.estimate(&self.scheduler.copy_for_dry_runs(self.now()), &self.live, self.now()))
    }

    fn listed_priorities(&self, query: PriorityQuery) -> Vec<JobPriority> {
        self.scheduler.priorities(&query, |_| true, self.now())
    }
}

#[test]
fn a_dry_run_gives_the_start_that_the_job_would_get() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let start = |cluster: &TestCluster, spec| cluster.dry_run(spec).unwrap().expected_start_at;
    let idle = cluster.dry_run(spec(timed(2, 1))).unwrap();
    assert_eq!(
        (idle.expected_start_at, idle.nodes, idle.cpus),
        (Some(hour(0)), vec![name("a")], 2)
    );
    assert!(cluster.dry_run(spec(cpus(5))).unwrap_err().contains("5 CPUs"));

    let running = cluster.submit(timed(3, 2));
    assert_eq!((idle.next_id, cluster.schedule()), (running, vec![running]));
    let array = JobSpec { array: Some("5-9".parse().unwrap()), ..spec(timed(1, 1)) };
    assert_eq!(start(&cluster, array), Some(hour(0)));
    assert_eq!(start(&cluster, JobSpec { is_held: true, ..spec(timed(2, 1)) }), Some(hour(2)));

    let held = cluster.try_submit("u1", JobSpec { is_held: true, ..spec(timed(1, 1)) }).unwrap();
    let after = |id: JobId| JobSpec {
        after: Dependency::parse_list(&id.to_string()).unwrap(),
        ..spec(timed(1, 1))
    };
    assert_eq!(start(&cluster, after(running)), Some(hour(2)));
    assert_eq!(start(&cluster, after(held)), None);
}

#[test]
fn a_dry_run_behind_more_jobs_than_are_copied_reports_only_an_immediate_start() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.submit(timed(3, 1));
    cluster.schedule();
    // These jobs go first, but cannot start for a long time.
    let ahead = Resources { priority: 50, not_before: Some(hour(10)), ..timed(1, 1) };
    let start = |cluster: &TestCluster, count| {
        cluster.dry_run(spec(timed(count, 1))).unwrap().expected_start_at
    };
    for _ in 1..MAX_WAITING_JOBS {
        cluster.submit(ahead.clone());
    }
    assert_eq!(start(&cluster, 2), Some(hour(1)));
    cluster.submit(ahead);
    assert_eq!([start(&cluster, 1), start(&cluster, 2)], [Some(hour(0)), None]);
}

#[test]
fn jobs_start_in_the_order_of_their_listed_priorities() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let overdue = cluster.submit(timed(4, 100));
    cluster.second = 49 * HOUR;
    let large = cluster.submit(timed(4, 8));
    let small = cluster.submit(timed(4, 1));
    let raised = cluster.submit(Resources { priority: 2, ..timed(4, 8) });
    cluster.try_submit("u1", JobSpec { is_held: true, ..spec(timed(4, 1)) }).unwrap();
    cluster.submit(Resources { not_before: Some(hour(1000)), ..timed(4, 1) });
    cluster.second += 6 * HOUR;

    let mut listed = cluster.listed_priorities(PriorityQuery::default());
    listed.sort_by(JobPriority::queue_order);
    assert_eq!(Vec::from_iter(listed.iter().map(|job| job.id)), [overdue, small, raised, large]);
    let terms = listed[2].terms;
    assert_eq!((terms.requested, terms.age), (2.0, 0.25));
    assert!((listed[1].terms.size - terms.size - 3.0).abs() < 1e-9, "{listed:?}");
    for job in listed {
        assert_eq!(cluster.schedule(), [job.id]);
        cluster.end(job.id);
    }
}

#[test]
fn priorities_come_in_pages_with_one_row_for_an_array() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let tasks = JobSpec { array: Some("1-5".parse().unwrap()), ..spec(cpus(1)) };
    let array = cluster.try_submit("u2", tasks).unwrap();
    cluster.act(JobAction::Hold, array.task(1));
    let singles = Vec::from_iter((0..MAX_JOBS_PER_PAGE).map(|_| cluster.submit(cpus(1))));
    let ids = |query| Vec::from_iter(cluster.listed_priorities(query).iter().map(|job| job.id));

    let first = ids(PriorityQuery::default());
    assert_eq!((first.len(), first[0], first[1]), (MAX_JOBS_PER_PAGE, array.task(2), singles[0]));
    let rest = ids(PriorityQuery { after: first.last().copied(), ..PriorityQuery::default() });
    assert_eq!(rest, singles[MAX_JOBS_PER_PAGE - 1..]);
    let of_user = PriorityQuery { user: Some("u2".into()), ..PriorityQuery::default() };
    assert_eq!(ids(of_user), [array.task(2)]);
    let jobs = vec![array.task(1), array.task(4), array, JobId::new(999_999)];
    let named = ids(PriorityQuery { jobs, ..PriorityQuery::default() });
    assert_eq!(named, [array.task(2), array.task(4)]);
    let hidden = cluster.scheduler.priorities(&PriorityQuery::default(), |_| false, cluster.now());
    assert!(hidden.is_empty());
}
