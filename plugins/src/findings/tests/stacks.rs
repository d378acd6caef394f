//! Tests both sides of the thresholds of the findings that are made from call stacks.

use anthill_protocol::api::profile::Severity::{self, Critical, Hint, Warning};

use super::*;

/// A job of 100 s on 8 CPUs with these facts about its stacks.
fn with_stacks(mut stacks: Value, changes: &[(&str, Value)]) -> Facts {
    if stacks["shares"].is_null() {
        stacks["shares"] = json!({"cpu_wait": 0.0, "suspended": 0.0, "storage": 0.0});
    }
    let run = [("/elapsed_seconds", json!(100.0)), ("/requested/time_seconds", json!(100))];
    let stacks = Some(Arc::new(serde_json::from_value(stacks).unwrap()));
    Facts { stacks, ..facts(&[&run, changes].concat()) }
}

fn place() -> Value {
    json!({"function": "solve", "text": "solve (solve.c:41)"})
}

fn without_names(facts: Facts) -> Facts {
    Facts { stacks: facts.stacks.as_ref().map(|it| it.without_names().into()), ..facts }
}

/// Checks that the facts give a finding that names the place, and still give the finding when names
/// are hidden. Each of `thresholds` names a figure and two values: the first must not give the
/// finding, and the second must.
#[track_caller]
fn check(kind: &str, stacks: &Value, job: &[(&str, Value)], thresholds: &[(&str, f64, f64)]) {
    let named = find(kind, &with_stacks(stacks.clone(), job)).unwrap();
    assert!(named.message.contains(" in solve (solve.c:41)"), "{named:?}");
    let unnamed = find(kind, &without_names(with_stacks(stacks.clone(), job))).unwrap();
    assert_eq!((unnamed.severity, &unnamed.advice), (named.severity, &named.advice));
    assert!(
        !["solve", " .", ",.", "()"].iter().any(|it| unnamed.message.contains(it)),
        "{unnamed:?}"
    );
    for &(figure, without, with) in thresholds {
        let found = [without, with].map(|value| {
            has_finding(kind, &with_stacks(changed(stacks.clone(), &[(figure, json!(value))]), job))
        });
        assert_eq!(found, [false, true], "{kind}, {figure}");
    }
}

fn severity(kind: &str, stacks: Value, job: &[(&str, Value)]) -> Option<Severity> {
    Some(find(kind, &with_stacks(stacks, job))?.severity)
}

fn lasting(seconds: f64) -> [(&'static str, Value); 1] {
    [("/elapsed_seconds", json!(seconds))]
}

#[test]
fn a_deadlock_needs_4_s_at_a_time_out_9_s_otherwise_and_60_s_in_matching_calls() {
    let group =
        json!({"numbers": "0-1", "are_ranks": true, "count": 2, "is_mpi": true, "place": place()});
    let stall = json!({"stall": {
        "seconds": 90.0, "nodes": 1, "is_mpi": true, "may_be_transfer": false, "groups": [group],
    }});
    let state = |name: &str| [("/state", json!(name))];
    check("deadlock", &stall, &state("timeout"), &[("/stall/seconds", 3.9, 4.0)]);
    check("deadlock", &stall, &state("running"), &[("/stall/seconds", 8.9, 9.0)]);
    let matching = changed(stall.clone(), &[("/stall/may_be_transfer", json!(true))]);
    check("deadlock", &matching, &state("timeout"), &[("/stall/seconds", 59.9, 60.0)]);

    let mut facts = with_stacks(stall.clone(), &state("timeout"));
    facts.job.ended_at = facts.job.started_at;
    let found = findings(&facts);
    assert!(matches!(&found[..], [one] if one.severity == Critical), "{found:?}");
    assert!(
        found[0].message.contains("Ranks 0-1 waited in") && !found[0].advice.contains("--time")
    );
    // A node that sent no stacks may be the one that the others wait for.
    facts.nodes.push(NodeFacts { name: "b".parse().unwrap(), cpus: 0, metrics: BTreeMap::new() });
    assert!(!has_finding("deadlock", &facts));
    assert_eq!(severity("deadlock", stall, &state("completed")), None);
}

#[test]
fn ranks_beside_a_sleeping_thread_are_stalled_after_10_s_at_a_time_out_and_60_s_otherwise() {
    let group =
        json!({"numbers": "0-1", "are_ranks": true, "count": 2, "is_mpi": true, "place": place()});
    let stall = json!({"stall": {
        "seconds": 90.0, "nodes": 1, "is_mpi": true, "has_sleeper": true, "groups": [group],
    }});
    let state = |name: &str| [("/state", json!(name))];
    check("stalled", &stall, &state("timeout"), &[("/stall/seconds", 9.9, 10.0)]);
    check("stalled", &stall, &state("running"), &[("/stall/seconds", 59.9, 60.0)]);
    let found = findings(&with_stacks(stall.clone(), &state("timeout")));
    assert!(
        matches!(&found[..], [one] if one.message.contains("Ranks 0-1 waited in")),
        "{found:?}"
    );
    assert_eq!(severity("stalled", stall, &state("completed")), None);
}

#[test]
fn a_rank_is_late_if_the_others_wait_for_a_fifth_of_the_run_and_one_and_a_half_seconds() {
    let ranks = json!({"ranks": {"count": 4, "latest": {
        "rank": 2, "node": "a", "activity": "sleep", "blocked_seconds": 50.0, "mpi_seconds": 0.0,
        "others_blocked_seconds": 0.0, "others_mpi_seconds": 50.0, "place": place(),
    }}});
    let blocked = "/ranks/latest/blocked_seconds";
    let thresholds = [
        (blocked, 19.9, 20.0),
        ("/ranks/latest/others_mpi_seconds", 19.9, 20.0),
        ("/ranks/latest/others_blocked_seconds", 30.1, 30.0),
    ];
    check("waiting_rank", &ranks, &[], &thresholds);
    check("waiting_rank", &ranks, &lasting(2.0), &[(blocked, 1.49, 1.5)]);
}

fn team() -> Value {
    let parallel = |seconds| json!({"cpu_seconds": seconds, "work_seconds": seconds});
    json!({"team": {
        "node": "a", "threads": 2, "run_seconds": 1.0, "work_seconds": 1.0, "serial_seconds": 60.0,
        "own_serial_seconds": 60.0, "serial_place": place(), "busiest_thread": 0, "busiest": parallel(90.0),
        "others": parallel(0.5), "busiest_place": place(), "is_parallel_code_own": true,
    }})
}

#[test]
fn threads_are_uneven_if_a_fifth_of_the_run_and_a_second_could_be_saved() {
    let work = "/team/busiest/work_seconds";
    let thresholds = [
        (work, 40.4, 40.5),
        ("/team/others/cpu_seconds", 60.1, 60.0),
        ("/team/work_seconds", 1.71, 1.69),
    ];
    check("thread_imbalance", &team(), &[], &thresholds);
    check("thread_imbalance", &team(), &lasting(2.0), &[(work, 2.4, 2.5)]);
    let with = |change| severity("thread_imbalance", changed(team(), &[change]), &[]);
    assert_eq!(
        [8, 9].map(|threads| with(("/team/threads", json!(threads)))),
        [Some(Warning), None]
    );
    assert_eq!(with(("/team/is_parallel_code_own", json!(false))), Some(Hint));
}

#[test]
fn a_serial_phase_leaves_a_fifth_of_the_cpus_unused_and_lasts_two_seconds() {
    let serial = "/team/serial_seconds";
    check("serial_phase", &team(), &[], &[(serial, 39.9, 40.0)]);
    check("serial_phase", &team(), &lasting(3.0), &[(serial, 1.9, 2.0)]);
    let own = |seconds| changed(team(), &[("/team/own_serial_seconds", json!(seconds))]);
    let severities = [29.9, 30.0].map(|seconds| severity("serial_phase", own(seconds), &[]));
    assert_eq!(severities, [Some(Hint), Some(Warning)]);
}

#[test]
fn a_python_loop_is_a_warning_after_a_minute_or_when_it_goes_row_by_row() {
    let python = json!({"python": {
        "share": 0.5, "place_share": 0.5, "place": place(), "is_own": true, "is_row_wise": false,
    }});
    let thresholds = [("/python/share", 0.39, 0.4), ("/python/place_share", 0.19, 0.2)];
    check("python_loop", &python, &[], &thresholds);
    let severities =
        [3.9, 4.0, 119.0, 120.0].map(|it| severity("python_loop", python.clone(), &lasting(it)));
    assert_eq!(severities, [None, Some(Hint), Some(Hint), Some(Warning)]);
    let row_wise = changed(python, &[("/python/is_row_wise", json!(true))]);
    assert_eq!(severity("python_loop", row_wise, &[]), Some(Warning));
}

#[test]
fn small_operations_and_opens_must_be_many_and_take_a_second() {
    let shares = json!({"cpu_wait": 0.0, "suspended": 0.0, "storage": 0.5});
    let small = json!({"shares": shares, "small_io": {
        "share": 0.5, "writes": 900.0, "mean_bytes": 512.0, "path": "/solve/ck", "place": place(),
    }});
    check(
        "small_io",
        &small,
        &[],
        &[("/small_io/share", 0.14, 0.15), ("/small_io/writes", 199.0, 200.0)],
    );
    check("small_io", &small, &lasting(4.0), &[("/small_io/share", 0.24, 0.25)]);
    let queued =
        |share| json!({"small_io": {"share": 0.02, "cpu_wait_share": share, "writes": 900.0}});
    assert_eq!([0.12, 0.14].map(|it| severity("small_io", queued(it), &[])), [None, Some(Hint)]);
    let mut both = small.clone();
    both["opens"] = json!({"share": 0.5, "count": 5000.0, "path": "/solve/", "place": place()});
    check(
        "many_files",
        &both,
        &[],
        &[("/opens/share", 0.19, 0.2), ("/opens/count", 999.0, 1000.0)],
    );
    check("many_files", &both, &lasting(2.0), &[("/opens/share", 0.49, 0.5)]);

    let measured =
        [("/time", json!({"io_wait_seconds": 50})), ("/usage", json!({"cpu_seconds": 50}))];
    for (stacks, kind) in
        [(json!({"shares": shares}), "io_bound"), (small, "small_io"), (both, "many_files")]
    {
        assert_eq!(kinds(&with_stacks(stacks, &measured)), [kind]);
    }
}

#[test]
fn an_idle_server_is_only_a_hint_for_half_an_hour() {
    for (seconds, state, expected) in
        [(1799, "cancelled", Hint), (1800, "cancelled", Warning), (60, "timeout", Critical)]
    {
        let wait = json!({"activity": "network", "seconds": seconds, "is_serving": true, "place": place()});
        let job =
            [&lasting(seconds as f64)[..], &[cpu_metrics(0.0, 0.0, 0.0), ("/state", json!(state))]];
        let mut facts = with_stacks(json!({"wait": wait}), &job.concat());
        facts.series.insert("cpu_used_cores".into(), highest(vec![(0, 0.0, seconds)]));
        let found = findings(&facts);
        assert!(matches!(&found[..], [one] if one.severity == expected), "{found:?}");
        assert!(!found[0].advice.contains("deadlock") && !found[0].advice.contains("--time"));
        assert!(found[0].advice.contains("a server that does not answer"), "{found:?}");
    }
}

#[test]
fn file_operations_of_under_a_tenth_of_a_second_are_no_stall() {
    for (figures, operations, kind) in
        [("opens", "count", "many_files"), ("small_io", "writes", "small_io")]
    {
        let found = [1990.0, 2010.0].map(|count| {
            let mut stacks = json!({
                "shares": {"cpu_wait": 0.0, "suspended": 0.0, "storage": 1.0},
                "wait": {"activity": "storage", "seconds": 200.0, "is_serving": false},
            });
            stacks[figures]["share"] = json!(1.0);
            stacks[figures][operations] = json!(count);
            let mut facts = with_stacks(stacks, &lasting(200.0));
            facts.series.insert("cpu_used_cores".into(), highest(vec![(0, 0.0, 200)]));
            kinds(&facts)
        });
        assert_eq!(found, [["stalled"], [kind]]);
    }
}

/// Two ranks, which each used 20 s of CPU and worked for these times outside MPI.
fn two_ranks(work_seconds: [f64; 2]) -> Option<RankFacts> {
    let ranks = work_seconds.map(|work| {
        json!({"rank": 0, "node": "a", "time": {}, "cpu_seconds": 20.0, "work_seconds": work,
               "mpi_fraction": 1.0 - work / 20.0})
    });
    let ranks: Vec<_> = serde_json::from_value(json!(ranks)).unwrap();
    RankFacts::of(&ranks)
}

#[test]
fn ranks_are_bound_by_mpi_only_if_it_takes_40_percent_of_the_wall_time() {
    let found = [0.39, 0.4].map(|mpi| {
        let shares = json!({"mpi": mpi, "computing": 1.0 - mpi, "cpu_wait": 0.0, "suspended": 0.0});
        let facts = with_stacks(json!({"shares": shares}), &[]);
        has_finding("mpi_bound", &Facts { ranks: two_ranks([1.0; 2]), ..facts })
    });
    assert_eq!(found, [false, true]);
}

#[test]
fn a_wait_for_a_cpu_does_not_hide_uneven_ranks() {
    let found = [0.0, 0.79].map(|cpu_wait| {
        let facts = with_stacks(json!({"shares": {"cpu_wait": cpu_wait}}), &[]);
        has_finding("rank_imbalance", &Facts { ranks: two_ranks([6.0, 18.0]), ..facts })
    });
    assert_eq!(found, [false, true]);
}

#[test]
fn ranks_that_were_stuck_at_the_time_limit_are_not_told_to_ask_for_more() {
    for (run, without, with) in [(20, 3.9, 4.0), (60, 5.9, 6.1), (600, 9.9, 10.0)] {
        let [moving, stuck] = [without, with].map(|seconds| {
            let stacks = json!({
                "shares": {"mpi": 1.0, "computing": 0.0, "cpu_wait": 0.0, "suspended": 0.0},
                "stall": {"seconds": seconds, "nodes": 1, "is_mpi": true, "may_be_transfer": true,
                          "groups": [{"place": place()}]},
            });
            let job = [
                ("/state", json!("timeout")),
                ("/elapsed_seconds", json!(run)),
                ("/requested/time_seconds", json!(run)),
            ];
            findings(&Facts { ranks: two_ranks([1.0; 2]), ..with_stacks(stacks, &job) })
        });
        assert!(moving[0].advice.contains("--time") && moving[1].kind == "mpi_bound", "{moving:?}");
        assert!(matches!(&stuck[..], [one] if !one.advice.contains("--time")), "{stuck:?}");
        assert!(stuck[0].message.ends_with("waiting in solve (solve.c:41)."), "{stuck:?}");
    }
}

#[test]
fn an_unconfined_jobs_threads_are_judged_by_the_nodes_cpus() {
    let job = [("/requested/is_unconfined", json!(true)), cpu_metrics(1.1, 0.0, 0.0)];
    for kind in ["thread_imbalance", "serial_phase"] {
        let found = [1, 2].map(|cpus| {
            has_finding(kind, &Facts { node_cpus: Some(cpus), ..with_stacks(team(), &job) })
        });
        assert_eq!(found, [false, true], "{kind}");
    }
}

#[test]
fn a_job_with_a_team_of_threads_is_not_said_never_to_have_used_them() {
    let changes =
        [("/team/is_parallel_code_own", json!(false)), ("/team/own_serial_seconds", json!(0.0))];
    let found = [json!({}), changed(team(), &changes)].map(|stacks| {
        let facts = with_stacks(stacks, &[cpu_metrics(1.0, 0.0, 0.0)]);
        find("serial_on_many_cores", &facts).unwrap().message.contains("never")
    });
    assert_eq!(found, [true, false]);
}

#[test]
fn a_job_is_slower_than_usual_at_one_and_a_half_times_its_steady_runs() {
    let judge = |took, (runs, seconds, high_seconds), is_same_command, waiting: f64| {
        let growth = json!({"place": place(), "seconds": 60.0, "usual_seconds": 10.0});
        let usual = UsualRun {
            runs,
            job: "7".parse().unwrap(),
            seconds,
            high_seconds,
            is_same_command,
            growth: serde_json::from_value(growth).unwrap(),
        };
        let job = [lasting(took)[0].clone(), cpu_metrics(8.0 - 8.0 * waiting, 8.0 * waiting, 0.0)];
        let found = find("slower_than_usual", &Facts { usual: Some(usual), ..facts(&job) })?;
        assert!(found.message.contains("in solve (solve.c:41) grew from 10s to 1m"), "{found:?}");
        Some(found.severity)
    };
    let steady = (3, 100.0, 100.0);
    assert_eq!([149.0, 150.0].map(|took| judge(took, steady, true, 0.0)), [None, Some(Warning)]);
    assert_eq!([2.9, 3.0].map(|took| judge(took, (3, 1.0, 1.0), true, 0.0)), [None, Some(Warning)]);
    let varied = [161.0, 160.0].map(|high| judge(200.0, (3, 100.0, high), true, 0.0));
    assert_eq!(varied, [None, Some(Warning)]);
    assert_eq!(
        [1, 2].map(|runs| judge(200.0, (runs, 100.0, 100.0), true, 0.0)),
        [None, Some(Hint)]
    );
    let crowded = [0.09, 0.11, 0.5].map(|waiting| judge(200.0, steady, true, waiting));
    assert_eq!(crowded, [Some(Warning), Some(Hint), None]);
    assert_eq!(judge(200.0, steady, false, 0.0), Some(Hint));
}
