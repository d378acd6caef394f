//! How a job's tasks are spread over nodes and their CPUs.

use super::*;

#[test]
fn live_state_steers_placement() {
    let mut cluster = TestCluster::with_nodes(&["absent", "busy", "full", "quiet"]);
    cluster.live.remove(&name("absent"));
    cluster.live.get_mut(&name("busy")).unwrap().withheld_cpus = 3;
    cluster.live.get_mut(&name("full")).unwrap().memory_available_bytes = Some(GIB);
    let [one, two, three] =
        [(); 3].map(|()| cluster.submit(Resources { memory_bytes: Some(6 * GIB), ..cpus(1) }));
    cluster.schedule();
    assert_eq!([one, two].map(|job| cluster.layout(job)), ["quiet:1", "busy:1"]);
    assert_eq!(
        cluster.reason(three),
        "waiting for memory that other programs on the node are using"
    );
    cluster.end(two);
    let wide = cluster.submit(Resources { on: [name("busy")].into(), ..cpus(2) });
    assert!(cluster.reason(wide).contains("not busy with processes outside"));
}

#[test]
fn tasks_are_packed_unless_the_job_names_its_nodes() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c", "d"]);
    let small = cluster.submit(cpus(1));
    cluster.schedule();
    for (wanted, layout) in [
        (tasks(3, None), "a:3"),
        (tasks(6, None), "b:4 c:2"),
        (tasks(7, Some(2)), "b:4 a:3"),
        (tasks(3, Some(3)), "a:1 b:1 c:1"),
    ] {
        let job = cluster.submit(wanted);
        cluster.schedule();
        assert_eq!((cluster.layout(small), cluster.layout(job)), ("a:1".into(), layout.into()));
        cluster.end(job);
    }
}

#[test]
fn cpus_stay_in_one_numa_domain_and_each_gpu_goes_to_one_job() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let [one, two, last] = [1, 2, 1].map(|count| {
        let job = cluster.submit(Resources { gpus: 1, ..cpus(count) });
        cluster.schedule();
        job
    });
    assert_eq!([one, two].map(|job| cluster.slots("a", job)), [vec![0], vec![2, 3]]);
    assert_eq!(cluster.reason(last), "waiting for free GPUs");
    cluster.end(one);
    cluster.schedule();
    let holdings = &cluster.scheduler.nodes()[&name("a")].holdings;
    assert_eq!([two, last].map(|job| holdings[&job].gpu_slots.clone()), [[1], [0]]);
}

#[test]
fn a_range_takes_what_is_free_and_an_exclusive_job_a_whole_node() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.submit(cpus(1));
    cluster.schedule();
    let ranged = cluster.submit(Resources { max_cpus: Some(64), ..cpus(2) });
    cluster.schedule();
    assert_eq!(cluster.record(ranged).cpus_per_task, 3);
    let whole = cluster.submit(Resources { exclusive: true, ..cpus(1) });
    cluster.end(ranged);
    assert_eq!(cluster.schedule(), []);
    cluster.end(first);
    cluster.schedule();
    assert_eq!(cluster.slots("a", whole).len(), 4);
}

#[test]
fn a_job_that_can_never_fit_is_rejected_with_what_is_available() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.join("b", Inventory { features: ["ib".into()].into(), ..inventory(1) });
    for (wanted, why) in [
        (cpus(5), "the job needs 5 CPUs, but the largest node that it may use has 4"),
        (Resources { memory_bytes: Some(9 * GIB), ..cpus(1) }, "has 8 GiB"),
        (Resources { memory_per_cpu_bytes: Some(3 * GIB), ..cpus(3) }, "9 GiB of memory"),
        (
            Resources { gpus: 3, ..cpus(1) },
            "needs 3 GPUs, but the largest node that it may use has 2",
        ),
        (tasks(9, None), "have room for 8"),
        (tasks(3, Some(3)), "needs 3 nodes, but only 2"),
        (tasks(10, Some(2)), "5 CPUs on one node"),
        (tasks(1, Some(2)), "one task for each node"),
        (Resources { features: ["avx".into()].into(), ..cpus(1) }, "their features are: ib"),
        (
            Resources { partition: "gpu".into(), ..cpus(1) },
            "open to this user and account are: default",
        ),
        (Resources { account: "lab".into(), ..cpus(1) }, "may use are: default"),
    ] {
        let refusal = cluster.try_submit("u1", spec(wanted)).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
    let featured = cluster.submit(Resources { features: ["ib".into()].into(), ..cpus(1) });
    cluster.schedule();
    assert_eq!(cluster.layout(featured), "b:1");
}

#[test]
fn a_workstation_runs_only_jobs_that_name_it_and_none_of_roots() {
    let mut cluster = TestCluster::with_nodes(&["a", "desk"]);
    cluster.live.remove(&name("a"));
    cluster.submit(cpus(1));
    let named = Resources { on: [name("desk")].into(), ..cpus(1) };
    assert!(cluster.try_submit("root", spec(named.clone())).is_err());
    let mixed = Resources { on: [name("a"), name("desk")].into(), ..tasks(2, None) };
    assert!(cluster.try_submit("u1", spec(mixed)).unwrap_err().contains("cannot mix"));
    let job = cluster.submit(named);
    assert_eq!(cluster.schedule(), [job]);
}

#[test]
fn a_job_that_asks_for_all_of_a_nodes_memory_starts_although_the_system_uses_some() {
    let starts = |available_percent: u64, wanted: Resources| {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let available = 8 * GIB / 100 * available_percent;
        cluster.live.get_mut(&name("a")).unwrap().memory_available_bytes = Some(available);
        // A smaller job that does not fit must not rule the larger one out.
        let smaller = Resources { memory_bytes: Some(available + 1), ..cpus(1) };
        if available_percent < 79 {
            cluster.submit(smaller);
        }
        let job = cluster.submit(wanted);
        cluster.schedule().contains(&job)
    };
    let percent = |share: u64| Resources { memory_bytes: Some(8 * GIB / 100 * share), ..cpus(1) };
    let by_cpu = Resources { memory_per_cpu_bytes: Some(2 * GIB), ..tasks(4, None) };
    assert!(starts(95, Resources { memory_bytes: Some(8 * GIB), ..cpus(1) }));
    assert!(starts(95, by_cpu));
    assert_eq!([79, 80].map(|share| starts(60, percent(share))), [false, true]);
    assert_eq!([49, 51].map(|available| starts(available, percent(100))), [false, true]);
}

#[test]
fn a_job_that_asks_for_all_of_a_nodes_memory_is_not_starved_by_smaller_ones() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let needing = |gib, hours| Resources { memory_bytes: Some(gib * GIB), ..timed(1, hours) };
    let running = cluster.submit(needing(1, 1));
    cluster.schedule();
    cluster.live.get_mut(&name("a")).unwrap().memory_available_bytes = Some(6 * GIB);
    let whole = cluster.submit(needing(8, 1));
    cluster.submit(needing(1, 2));
    assert_eq!(cluster.schedule(), []);
    cluster.end(running);
    assert_eq!(cluster.schedule(), [whole]);
}

#[test]
fn a_job_that_is_kept_off_a_node_starts_on_another_without_a_further_event() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let mut submission = Submission::new(RandomId(u64::MAX), user("u1"), spec(cpus(1)));
    submission.origin = Some(crate::Origin { is_untrusted: true, ..Default::default() });
    let job = cluster.apply(Event::Submit(submission.into())).unwrap().unwrap();

    let stamp = EventStamp { revision: Revision::default(), at: cluster.now() };
    cluster.scheduler.exclude_nodes(stamp, |_, _| [name("a")].into());
    assert_eq!(cluster.schedule(), [job]);
    assert_eq!(cluster.layout(job), "b:1");
}
