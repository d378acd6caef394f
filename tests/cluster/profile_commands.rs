//! The formats and errors of `profile` and `stacks`, and the functions in a job's summary.

use std::process::Stdio;

use anthill_test_support::harness::{Cluster, eventually, number, refused, text};
use serde_json::{Value, json};

fn cluster_with_hotspot() -> Cluster {
    let cluster = Cluster::start_with(&["--cpus", "2"]);
    cluster.compile("cc -g", "tests/hotspot.c", "hotspot");
    cluster
}

fn api(cluster: &Cluster, path: &str) -> (u16, String) {
    let (status, response) = cluster.http(&format!("GET /api/v1/{path}"), &cluster.bearer());
    (status, response.split_once("\r\n\r\n").unwrap().1.into())
}

#[test]
fn a_profile_is_printed_in_every_format_and_compared() {
    let cluster = cluster_with_hotspot();
    let run = cluster.output(&["run", "--tasks", "2", "--", "./hotspot", "2.5"]);
    for summary in [text(&run.stderr), cluster.run("job 1")] {
        let functions = summary.split_once("Functions").expect(&summary).1;
        let lines: Vec<&str> = functions.lines().collect();
        assert!(lines[0].contains("of CPU time in refine (hotspot.c:"), "{summary}");
        assert!(lines[1].contains("% in relax (hotspot.c:"), "{summary}");
        assert!(summary.contains("% computing"), "{summary}");
    }

    let profile = cluster.json(&["profile", "1"]);
    let top = &profile["functions"][0];
    assert_eq!([&top["name"], &top["module"]], ["refine", "hotspot"]);
    assert_eq!(cluster.json(&["profile", "1", "--rank", "0"])["functions"][0]["name"], "relax");
    let share = format!("{:.1}%", 100.0 * number(&top["self_fraction"]));
    let table = cluster.run("profile 1");
    let row = table.lines().find(|line| line.contains(" refine ")).unwrap();
    assert!(
        row.starts_with(&share) && row.ends_with(&format!("hotspot.c:{}", top["line"])),
        "{table}"
    );
    let csv = cluster.run("profile 1 --format csv");
    assert!(
        csv.starts_with("name,module,file,line,") && csv.contains("\nrefine,hotspot,/"),
        "{csv}"
    );
    let folded = cluster.run("profile 1 --format folded");
    let times = folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
    assert!((times.sum::<f64>() / 1e6 - number(&profile["total_seconds"])).abs() < 0.001);
    assert!(folded.contains("hotspot;main;solve;refine "), "{folded}");
    cluster.run("profile 1 -o out.folded");
    assert_eq!(cluster.read("out.folded").trim(), folded);
    assert_eq!(api(&cluster, "jobs/1/functions?format=folded").1.trim(), folded);
    assert_eq!(
        serde_json::from_str::<Value>(&api(&cluster, "jobs/1/functions").1).unwrap(),
        profile
    );

    let grown =
        &cluster.json(&["profile", "1", "--rank", "1", "--against-rank", "0"])["functions"][0];
    assert_eq!([&grown["name"], &grown["baseline_seconds"]], [&json!("refine"), &json!(0.0)]);
    let shrunk = cluster.run("profile 1 --rank 0 --against 1 --against-rank 1");
    assert!(
        shrunk.lines().any(|line| line.starts_with("-2") && line.contains("refine")),
        "{shrunk}"
    );

    cluster.refuses("profile 9", 1, "no job 9");
    cluster.refuses("profile 1 --rank 7", 1, "rank 7");
    cluster.refuses("profile 1 --clock sun", 2, "`cpu` or `wall`");
    cluster.refuses("profile 1 --against-rank 0", 2, "--rank");
    cluster.refuses("profile 1 --against 1 --format folded", 1, "table, csv and json");
    cluster.refuses("profile 1 -o out.svg", 1, "give --format");
    cluster.refuses("jobs --format folded", 2, "only `profile`");
    cluster.refuses("stacks 1", 1, "job 1");
    assert_eq!(api(&cluster, "jobs/1/functions?rnak=1").0, 400);
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut pprof = cluster.command(&["profile", "1", "--format", "pprof"]);
    let output = pprof.stdout(Stdio::from(terminal.slave)).output().unwrap();
    assert!(refused(output, 1).contains("name a file with -o"));
}

#[test]
fn stacks_groups_the_ranks_of_a_running_job() {
    let cluster = cluster_with_hotspot();
    let script = format!("{} run -- ./hotspot 0 wait", Cluster::binary());
    let id = cluster.submit(&["--tasks", "2"], &script);
    let is_waiting = |groups: Value| {
        let frames = groups[0]["frames"].as_array().cloned().unwrap_or_default();
        groups[0]["ranks"] == json!([0, 1])
            && frames.starts_with(&[json!("main"), json!("await_go")])
    };
    eventually("both ranks wait", || is_waiting(cluster.try_json(&["stacks", &id])));
    // A rank wakes five times a second, so one snapshot may find it elsewhere.
    eventually("the table shows them", || {
        let table = cluster.run("stacks 1");
        let is_placed = |line: &str| line.contains("await_go") && line.contains("hotspot.c:");
        table.starts_with("Ranks 0-1 of hotspot, on node-1: asleep") && table.lines().any(is_placed)
    });
    eventually("CSV shows them", || {
        cluster.run("stacks 1 --format csv").contains("\n0 1,hotspot,")
    });
    eventually("the API shows them", || {
        is_waiting(serde_json::from_str(&api(&cluster, "jobs/1/stacks").1).unwrap())
    });
    cluster.submit(&["--tasks", "2"], "true");
    cluster.refuses("stacks 2", 1, "job 2");
}

#[test]
fn only_a_job_of_half_a_second_has_functions_in_its_summary() {
    let cluster = Cluster::start();
    let summary =
        |command: &[&str]| text(&cluster.output(&[&["run", "--"], command].concat()).stderr);
    assert!(!summary(&["true"]).contains("Functions"));
    let slept = summary(&["sleep", "2"]);
    assert!(slept.contains("% sleep") && slept.contains("of wall time in"), "{slept}");
    // A job without `--cpus` is not confined, so its use of CPUs is not compared with a limit.
    assert!(slept.contains("on average") && !slept.contains("of 1 CPU"), "{slept}");
}
