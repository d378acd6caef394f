//! Checks the call stacks, wall time and files of programs whose behaviour is known.
//!
//! The tests that are not ignored pass with or without `perf_event_open`, and on a busy machine.

use std::os::unix::process::CommandExt;

use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, is_alive, named, number, signal, succeeded, text,
};
use anthill_test_support::profiling::{JobProcesses, share_with_frame, status_field};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::as_root::{U1, U2, as_user};

const SOURCE: &str = include_str!("../stacks.c");

/// Compiles `stacks.c` as a release build would be, without frame pointers.
pub(crate) fn build(cluster: &Cluster, output: &str, flags: &str) {
    cluster.write("stacks.c", SOURCE);
    let command = format!(
        "cc -O2 -g -fomit-frame-pointer -fno-builtin -pthread {flags} -o {output} stacks.c -ldl \
         && chmod 755 {output}"
    );
    succeeded(cluster.shell(&command).output().unwrap());
}

fn start() -> Cluster {
    let cluster = Cluster::start();
    build(&cluster, "program", "");
    cluster
}

fn submit(cluster: &Cluster, options: &[&str], script: &str) -> String {
    cluster.submit(options, &format!("A='{}'; {script}", Cluster::binary()))
}

/// Runs a job, which must complete, and returns its id.
#[track_caller]
fn run(cluster: &Cluster, options: &[&str], script: &str) -> String {
    let id = submit(cluster, options, script);
    let job = cluster.finished(&id);
    assert_eq!(job["state"], "completed", "{job}\n{}", cluster.ok(&["logs", &id]));
    id
}

fn profile(cluster: &Cluster, id: &str, options: &[&str]) -> Value {
    cluster.json(&[&["profile", id], options].concat())
}

#[track_caller]
fn assert_close(found: &Value, expected: f64, tolerance: f64, report: &Value) {
    let is_close = found.as_f64().is_some_and(|found| (found - expected).abs() <= tolerance);
    assert!(is_close, "{found} is not within {tolerance} of {expected}: {report}");
}

#[track_caller]
fn assert_share(report: &Value, function: &str, expected: f64) {
    assert_close(&named(&report["functions"], function)["total_fraction"], expected, 0.15, report);
}

/// Checks the profile of a job that ran `program solve`.
#[track_caller]
pub(crate) fn assert_solve_is_profiled(cluster: &Cluster, id: &str) {
    assert_solve_has_shares(cluster, id, "self_fraction");
}

#[track_caller]
fn assert_solve_has_shares(cluster: &Cluster, id: &str, fraction: &str) {
    let report = profile(cluster, id, &[]);
    for (name, share) in [("inlined_kernel", 0.75), ("light", 0.25)] {
        let function = named(&report["functions"], name);
        assert_close(&function[fraction], share, 0.15, &report);
        let marker = format!("the line of {name}");
        let line = SOURCE.lines().position(|line| line.contains(&marker)).unwrap() + 1;
        assert_eq!(json!([function["module"], function["line"]]), json!(["program", line]));
        assert!(function["file"].as_str().unwrap().ends_with("stacks.c"), "{function}");
    }
    let stacks = cluster.folded_stacks(id);
    let expected = ["program", "main", "solve", "heavy", "inlined_kernel"];
    let (heaviest, _) = stacks.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!(heaviest[..heaviest.len().min(expected.len())], expected);
    assert!(stacks.iter().any(|(frames, _)| *frames == expected), "{stacks:?}");
}

#[test]
fn functions_have_their_shares_lines_and_inlined_frames() {
    let cluster = start();
    assert_solve_is_profiled(&cluster, &run(&cluster, &[], "exec ./program solve 2"));
}

#[test]
fn functions_are_found_where_perf_event_open_is_forbidden() {
    let cluster = Cluster::stopped();
    build(&cluster, "program", "");
    let mut up = cluster.in_scratch(&WORKLOAD);
    up.args(["without-perf", &Cluster::binary(), "up", "--detach", "--port", "0"]);
    succeeded(up.output().unwrap());
    // A thread that shares its CPU tends to lose it at the end of a system call, and ptrace then finds
    // it there. So the functions' shares are right only together with their callees.
    let id = run(&cluster, &[], "exec ./program solve 2");
    assert_solve_has_shares(&cluster, &id, "total_fraction");
}

#[test]
fn wall_time_adds_up_to_the_run_and_sleep_has_a_stack() {
    let cluster = start();
    let id = run(&cluster, &[], "exec ./program nap 2");
    let job = cluster.job(&id);
    let instant = |field: &str| job[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let run_seconds = instant("ended_at").duration_since(instant("started_at")).as_secs_f64();
    let report = profile(&cluster, &id, &["--clock", "wall"]);
    let wall_time = &report["wall_time"];
    let total: f64 = wall_time.as_object().unwrap().values().map(number).sum();
    // The job's own times include its launch, which a busy machine stretches.
    assert!((2.7..run_seconds + 0.2).contains(&total), "{run_seconds} s: {report}");
    assert_close(&wall_time["computing_seconds"], 1.0, 0.3, &report);
    assert_close(&wall_time["sleep_seconds"], 2.0, 0.4, &report);
    assert_close(&named(&report["functions"], "nap")["total_seconds"], 2.0, 0.4, &report);
}

#[test]
fn a_binary_that_is_rebuilt_during_the_job_keeps_its_own_names() {
    let cluster = start();
    build(&cluster, "rebuilt", "-O1 -Dheavy=rebuilt_heavy");
    let id = run(&cluster, &[], "./program replace 1; ./program solve 1");
    let report = profile(&cluster, &id, &[]);
    assert_share(&report, "heavy", 0.375);
    assert_share(&report, "rebuilt_heavy", 0.375);
}

#[test]
fn a_library_that_is_loaded_late_is_unwound_and_named() {
    let cluster = start();
    build(&cluster, "late.so", "-shared -fPIC -Dlight=late");
    let report = profile(&cluster, &run(&cluster, &[], "exec ./program load 0.8"), &[]);
    assert_share(&report, "late", 0.5);
    assert_share(&report, "main", 1.0);
    assert_eq!(named(&report["functions"], "late")["module"], "late.so");
}

#[test]
fn a_file_has_its_path_its_bytes_and_the_size_of_its_writes() {
    let cluster = start();
    let report = profile(&cluster, &run(&cluster, &[], "exec ./program write 3"), &[]);
    let path = cluster.path("records").canonicalize().unwrap();
    let file = &report["files"][0];
    assert_eq!(file["path"], json!(path), "{report}");
    let bytes = path.metadata().unwrap().len() as f64;
    assert_close(&file["written_bytes"], bytes, 0.25 * bytes, &report);
    assert_close(&file["mean_write_bytes"], 512.0, 64.0, &report);
}

#[test]
fn a_static_mpi_counts_whether_it_spins_or_sleeps() {
    let cluster = start();
    let id = run(&cluster, &[], "PMI_RANK=0 exec ./program mpi 1");
    let report = profile(&cluster, &id, &["--clock", "wall"]);
    assert_close(&report["wall_time"]["computing_seconds"], 1.0, 0.3, &report);
    assert!(number(&report["wall_time"]["mpi_seconds"]) > 1.6, "{report}");
    for (call, caller) in [("MPI_Barrier", "synchronise"), ("MPI_Recv", "exchange")] {
        let row = named(&report["mpi_calls"], call);
        assert!(row["call_site"]["name"] == caller && number(&row["seconds"]) > 0.7, "{report}");
    }
}

/// Returns each group of ranks in `anthill stacks`, with its first three frames.
fn rank_stacks(cluster: &Cluster, id: &str) -> Value {
    let all = cluster.try_json(&["stacks", id]);
    let groups = all.as_array().into_iter().flatten().filter(|group| group["ranks"] != json!([]));
    let mut groups = Vec::from_iter(groups.map(|group| {
        let frames = Vec::from_iter(group["frames"].as_array().unwrap().iter().take(3));
        json!([group["ranks"], frames])
    }));
    groups.sort_by_key(|group| group[0][0].as_u64());
    groups.into()
}

#[test]
fn blocked_ranks_are_grouped_by_stack_and_kept_after_a_time_out() {
    let cluster = start();
    let script = "$A run -- ./program deadlock 600";
    let is_expected = |groups: Value| {
        groups[0] == json!([[0, 2], ["main", "exchange", "MPI_Recv"]])
            && json!([groups[1][0], groups[1][1][1]]) == json!([[1], "nap"])
    };
    let id = submit(&cluster, &["--tasks", "3"], script);
    eventually("the ranks are grouped", || is_expected(rank_stacks(&cluster, &id)));
    cluster.ok(&["cancel", &id]);

    let id = submit(&cluster, &[], "exec ./program deadlock 600");
    eventually("a lone process is rank 0", || rank_stacks(&cluster, &id)[0][0] == json!([0]));
    cluster.ok(&["cancel", &id]);

    let id = submit(&cluster, &["--tasks", "3", "--time", "4s"], script);
    assert_eq!(cluster.finished(&id)["state"], "timeout");
    assert!(is_expected(rank_stacks(&cluster, &id)), "{}", cluster.ok(&["stacks", &id]));
}

#[test]
fn each_thread_step_and_phase_has_its_own_totals() {
    let cluster = start();
    let script = "$A mark first; $A run -- ./program threads 0.6
        $A mark second; $A run -- ./program solve 0.8";
    let report = profile(&cluster, &run(&cluster, &["--cpus", "2"], script), &[]);
    let cpu_seconds = |list: &str, wanted: &dyn Fn(&Value) -> bool| {
        let rows = report[list].as_array().unwrap().iter().filter(|row| wanted(row));
        Vec::from_iter(rows.map(|row| &row["totals"]["cpu_seconds"]))
    };
    let second = cpu_seconds("threads", &|row| row["command"] == "program" && row["thread"] == 1);
    assert_close(second[0], 0.6, 0.2, &report);
    let steps = cpu_seconds("steps", &|row| number(&row["totals"]["cpu_seconds"]) > 0.4);
    let phases = cpu_seconds("phases", &|row| row["label"].is_string());
    for parts in [steps, phases] {
        assert_eq!(parts.len(), 2, "{report}");
        assert_close(parts[0], 1.2, 0.3, &report);
        assert_close(parts[1], 0.8, 0.3, &report);
    }
}

#[test]
fn a_job_outlives_a_profiler_that_is_killed_or_stopped() {
    let cluster = start();
    for (name, blow) in [("killed", Signal::SIGKILL), ("stopped", Signal::SIGSTOP)] {
        let script = format!(
            "echo $$ >{name}; until [ -e {name}.go ]; do ./program solve 0.1; done
            ./program solve 0.1 && echo done"
        );
        let id = submit(&cluster, &[], &script);
        let profiler = JobProcesses::of(cluster.pid_in(name)).profiler;
        signal(profiler, blow);
        cluster.write(&format!("{name}.go"), "");
        assert_eq!(cluster.finished(&id)["state"], "completed", "{name}");
        assert_eq!(cluster.ok(&["logs", &id]), "done\n");
        eventually("the profiler is gone", || !is_alive(profiler));
    }
}

#[test]
#[ignore = "needs perf_event_open"]
fn processes_that_live_for_milliseconds_count_under_their_command() {
    let cluster = start();
    let script = "cp program blink; for n in $(seq 200); do ./blink solve 0.005; done
        ./program solve 1";
    let stacks = cluster.folded_stacks(&run(&cluster, &[], script));
    assert!((0.35..0.65).contains(&share_with_frame(&stacks, "blink")), "{stacks:?}");
}

#[test]
#[ignore = "needs OpenMP and two CPUs"]
fn an_openmp_thread_that_spins_is_waiting() {
    let cluster = Cluster::start();
    build(&cluster, "program", "-fopenmp");
    let id = run(&cluster, &["--cpus", "2"], "OMP_WAIT_POLICY=active exec ./program openmp 2");
    let report = profile(&cluster, &id, &["--clock", "wall"]);
    let threads = report["threads"].as_array().unwrap();
    let idle = &threads.iter().find(|row| row["thread"] == 1).unwrap()["totals"];
    assert!(number(&idle["cpu_seconds"]) > 0.7, "the thread did not spin: {report}");
    assert!(number(&idle["wall_time"]["threads_seconds"]) > 0.7, "{report}");
    assert!(number(&idle["wall_time"]["computing_seconds"]) < 0.2, "{report}");
}

#[test]
#[ignore = "needs MPICH and Open MPI"]
fn the_stacks_of_a_real_mpi_deadlock_show_who_waits_where() {
    let cluster = Cluster::start();
    for name in ["deadlock", "deadlock-mpich"] {
        let id = cluster.submit(&["--tasks", "2"], &cluster.prepare_application(name, 1));
        let expected = json!([
            [[0], ["main", "gather_results", "MPI_Recv"]],
            [[1], ["main", "finish_step", "MPI_Barrier"]]
        ]);
        eventually("each rank is in its call", || rank_stacks(&cluster, &id) == expected);
        cluster.ok(&["cancel", &id]);
        cluster.finished(&id);
    }
}

#[test]
#[ignore = "needs root"]
fn a_program_in_another_mount_namespace_is_read_from_there() {
    let cluster = start();
    // Outside the namespace, the same path names another program.
    cluster.replace("image/program", "");
    build(&cluster, "image/program", "-O1 -Dheavy=decoy -Dlight=other_decoy");
    let script = "exec unshare --mount sh -ec \
        'mount -t tmpfs none image; cp program image; exec image/program solve 2'";
    assert_solve_is_profiled(&cluster, &run(&cluster, &[], script));
}

#[test]
#[ignore = "needs root and test accounts"]
fn the_profiler_runs_as_the_job_s_user_and_others_see_no_names() {
    let cluster = Cluster::start();
    build(&cluster, "program", "-Dheavy=secret_function -Dnap=secret_nap");
    cluster.ok(&["settings", "open-jobs", "on"]);
    let script = "mkdir secret_folder; cd secret_folder; echo $$ >../pid
        ../program write 1.5; ../program solve 0.5; exec ../program deadlock 600";
    let mut submit = cluster.command(&["submit", "--", "sh", "-c", script]);
    succeeded(submit.uid(U1).gid(U1).output().unwrap());
    let profiler = JobProcesses::of(cluster.pid_in("pid")).profiler;
    let seen = |uid, command: &str| {
        let output = as_user(uid, &cluster, &Vec::from_iter(command.split(' ')));
        text(&[output.stdout, output.stderr].concat())
    };
    eventually("the owner sees the stack", || seen(U1, "stacks 1").contains("exchange"));
    let identity = ["Uid", "Gid", "CapEff"].map(|field| status_field(profiler, field));
    assert_eq!(identity, [Some(U1.into()), Some(U1.into()), Some(0)]);
    assert!(!seen(U2, "stacks 1").contains("exchange"));
    cluster.ok(&["cancel", "1"]);
    cluster.finished("1");

    let own = seen(U1, "profile 1 --json");
    assert!(own.contains("secret_function") && own.contains("secret_folder/records"), "{own}");
    let commands = "profile 1 --json,profile 1 --format folded,job 1,job 1 --json,report 1 -o -";
    for command in commands.split(',') {
        assert!(!seen(U2, command).contains("secret_"), "{command}");
    }
    let token = format!("Authorization: Bearer {}", seen(U2, "token").lines().next().unwrap());
    succeeded(as_user(U2, &cluster, &["job", "1"]));
    for path in ["/jobs/1", "/api/v1/jobs/1", "/api/v1/jobs/1/report"] {
        let (status, body) = cluster.http(&format!("GET {path}"), &token);
        assert!(status == 200 && !body.contains("secret_"), "{path}: {body}");
    }
}
