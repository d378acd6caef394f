//! Coscheduling: jobs that take turns on the same CPUs.

use std::collections::BTreeSet;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, WORKLOAD, eventually, number};
use anthill_test_support::namespaces::Network;

fn hundredths(cluster: &Cluster, name: &str) -> BTreeSet<i64> {
    cluster.read(name).lines().filter_map(|line| line.parse().ok()).collect()
}

#[test]
fn a_dead_agent_leaves_no_job_frozen_and_its_successor_resumes_coscheduling() {
    let cluster = Cluster::start_with(&["--cpus", "1"]);
    cluster.run("partition set default --jobs-per-cpu 2 --coscheduling explicit --slice 1s");
    let names = ["a", "b"];
    let [first, second] = names.map(|name| cluster.submit_workload(&[], "note-running", name));
    let third = cluster.submit(&[], "true");
    let both_go_on = || {
        let before = names.map(|name| cluster.read(name).len());
        eventually("both go on", || (0..2).all(|n| cluster.read(names[n]).len() > before[n] + 100));
    };
    both_go_on();
    assert_eq!(cluster.job(&third)["state"], "pending");
    assert!(cluster.job(&second)["placement"].to_string().contains("time-sharing"));
    let lost = || cluster.job(&first)["lost"]["neighbours_seconds"].as_f64().unwrap_or(0.0);
    eventually("it has waited for the other", || lost() > 1.0);
    anthill_test_support::harness::kill_and_wait(cluster.pid("nodes"));
    both_go_on();
    cluster.run("up --detach");
    let before = lost();
    eventually("it waits for the other again", || lost() > before + 2.0);
    cluster.write("go", "");
    assert_eq!(cluster.finished(&third)["state"], "completed");
}

#[test]
#[ignore = "needs a quiet machine"]
fn a_job_that_is_idle_keeps_nobody_waiting() {
    let cluster = Cluster::start_with(&["--cpus", "1"]);
    cluster.run("partition set default --jobs-per-cpu 2 --coscheduling explicit");
    cluster.await_state(&cluster.submit(&[], "sleep 60"), "running");
    let job = cluster.finished(&cluster.submit_workload(&[], "spin", "4"));
    assert!(number(&job["lost"]["neighbours_seconds"]) < 1.0, "{job}");
}

#[test]
#[ignore = "needs root and two quiet cores"]
fn slices_line_up_on_two_nodes_although_one_clock_is_a_slice_ahead() {
    let mut site = EnrolledCluster::new(1, 0);
    let cluster = site.on("c1");
    cluster.compile("cc -shared -fPIC", "tests/skew.c", "skew.so");
    let preload = format!("LD_PRELOAD={}", cluster.path("skew.so").display());
    site.launchers.insert("n2".into(), vec!["env".into(), preload]);
    site.add_pinned_pair();
    cluster.run("partition set default --jobs-per-cpu 2 --coscheduling explicit --local-share 40%");
    for job in ["a", "b"] {
        let task = format!("exec {} note-running {job}.$ANTHILL_NODE", *WORKLOAD);
        cluster.submit(&["--nodes", "2"], &format!("{} run -- sh -c '{task}'", Cluster::binary()));
    }
    let names = ["a.n1", "a.n2", "b.n1", "b.n2"];
    eventually("all have run for a while", || {
        names.iter().all(|name| hundredths(&cluster, name).len() > 180)
    });
    // The jobs run side by side until their slices begin, so the first few seconds may not line up.
    eventually("the slices of the last 4 s line up", || {
        let all = names.map(|name| hundredths(&cluster, name));
        let end = *all.iter().map(|one| one.last().unwrap()).min().unwrap();
        let [a1, a2, b1, b2] =
            all.map(|one| BTreeSet::from_iter(one.range(end - 400..end).copied()));
        let both =
            |one: &BTreeSet<i64>, other| one.intersection(other).count() as f64 / one.len() as f64;
        // If the skew were not corrected, `together` would be near 0 and `apart` near 1.
        let together = [both(&a1, &a2), both(&b1, &b2)];
        let apart = [both(&a1, &b2), both(&b1, &a2)];
        // The local share leaves about 120 of the 400 buckets to neither job. Without it there are none.
        let unused = [(&a1, &b1), (&a2, &b2)].map(|(a, b)| 400 - a.union(b).count());
        println!("{together:?} {apart:?} {unused:?}");
        together.iter().all(|it| *it > 0.6)
            && apart.iter().all(|it| *it < 0.3)
            && unused.iter().all(|count| (30..=280).contains(count))
    });
}

#[test]
#[ignore = "needs root and MPI"]
fn two_mpi_jobs_follow_their_messages_and_both_finish() {
    let mut site = EnrolledCluster::empty(Some(Network::create())).with(1, 0);
    site.add_pinned_pair();
    let cluster = site.on("c1");
    cluster.run("partition set default --jobs-per-cpu 2 --coscheduling implicit");
    let script = format!(
        "UCX_TLS=tcp,self {} run -- {}.mpich chatter 2",
        Cluster::binary(),
        crate::mpi::program()
    );
    for id in [(); 2].map(|()| cluster.submit(&["--nodes", "2", "--time", "60s"], &script)) {
        let job = cluster.finished(&id);
        assert_eq!(job["state"], "completed", "{job}");
        let waited = &job["time"]["cpu_wait_seconds"];
        let lost = &job["lost"]["neighbours_seconds"];
        assert!(
            number(lost) > 1.0 && number(waited) < number(lost),
            "it was frozen, and did not queue: {job}"
        );
    }
}
