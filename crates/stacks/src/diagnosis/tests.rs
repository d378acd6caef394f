//! Records made-up programs, each with one fault or with something that only looks like one.

use anthill_protocol::api::stacks::StackSelection;
use anthill_protocol::job::stacks::Activity::*;
use anthill_protocol::job::stacks::{
    CodeKind, Frame, FrameKind, NodeSnapshot, SnapshotTrigger, ThreadStack,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::{FileIo, Recorder, Sample, ThreadKey};

const SECONDS: i64 = 20;

/// Parses frames such as `main:3 libm/exp py/run:7`. A frame without a module is the program's.
fn frames(text: &str) -> Vec<Frame> {
    let frame = |word: &str| {
        let (module, word) = word.split_once('/').unwrap_or(("a.out", word));
        let (name, line) =
            word.split_once(':').map_or((word, None), |it| (it.0, it.1.parse().ok()));
        let (kind, code) = match module {
            "a.out" => (FrameKind::Native, CodeKind::Program),
            "py" => (FrameKind::Python, CodeKind::Program),
            "site" => (FrameKind::Python, CodeKind::Library),
            "libc" | "libgomp" => (FrameKind::Native, CodeKind::Runtime),
            "libmpi" => (FrameKind::Native, CodeKind::Mpi),
            "libblas" => (FrameKind::Native, CodeKind::Maths),
            _ => (FrameKind::Native, CodeKind::Library),
        };
        let file = line.map(|_| "/home/secret/app.c".into());
        Frame { name: name.into(), module: Some(module.into()), file, line, kind, code }
    };
    text.split(' ').map(frame).collect()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + second).unwrap()
}

/// A thread's rank, and its place in its process.
type Who = (Option<u32>, u32);
const MAIN: Who = (None, 0);
const WORKER: Who = (None, 1);

struct Run(Recorder);

impl Run {
    fn thread(&mut self, (rank, thread): Who) -> crate::ThreadId {
        let key = ThreadKey { rank, step: None, command: "app".into(), thread, name: "app".into() };
        self.0.thread(key)
    }

    fn add_on(&mut self, who: Who, what: (Activity, &str, f64), file: Option<&str>) {
        let (activity, stack, seconds) = what;
        let command = Frame { kind: FrameKind::Command, ..frames("app").remove(0) };
        let stack =
            Vec::from_iter([command].into_iter().chain(frames(stack)).map(|it| self.0.frame(it)));
        let thread = self.thread(who);
        let is_on_cpu = matches!(activity, Computing | Mpi);
        self.0.add(Sample { thread, stack: &stack, activity, is_on_cpu, file, seconds });
    }

    fn add(&mut self, who: Who, activity: Activity, stack: &str, seconds: f64) {
        self.add_on(who, (activity, stack, seconds), None);
    }

    fn use_file(&mut self, path: &str, seconds: f64, io: FileIo) {
        self.add_on(MAIN, (Storage, "main:2 save:9 libc/write", seconds), Some(path));
        let thread = self.thread(MAIN);
        self.0.add_file_io(thread, path, io);
    }
}

fn diagnose_with(snapshots: &[NodeSnapshot], each_second: impl Fn(&mut Run, i64)) -> Diagnosis {
    let mut run = Run(Recorder::new("n1".parse().unwrap(), at(0), 1));
    for second in 0..SECONDS {
        each_second(&mut run, second);
        run.0.end_interval(at(second + 1), false);
    }
    let profile = StackProfile::decode(&run.0.encode(snapshots, &[])).unwrap();
    let diagnosis = profile.diagnose(profile.report(&StackSelection::default(), &[]).wall_time);
    let public = json!(diagnosis.without_names()).to_string();
    assert!(!["secret", "function", "app"].iter().any(|it| public.contains(it)), "{public}");
    diagnosis
}

fn facts(each_second: impl Fn(&mut Run, i64)) -> Value {
    json!(diagnose_with(&[], each_second))
}

#[track_caller]
fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() <= 0.02 * expected, "{value}");
}

const REGION: &str = "main:9 libgomp/GOMP_parallel burn:3";
const HELPING: &str = "libgomp/gomp_thread_start burn:3";
const BARRIER: &str = "libgomp/gomp_thread_start libgomp/gomp_barrier_wait";

#[test]
fn a_place_is_the_users_innermost_function_with_what_it_calls() {
    let facts = facts(|run, _| {
        run.add(
            MAIN,
            Computing,
            "main:1 solve:41 libc/__glue libx/a_fastcall libx/factor libblas/dgemm libc/memcpy",
            0.5,
        );
        run.add(MAIN, Computing, "main:1 solve:40", 0.1);
        run.add(MAIN, Computing, "main:2 other:7", 0.4);
    });
    let text = "solve (app.c:41), calling factor and through it dgemm";
    assert_eq!(facts["places"]["computing"]["text"], text);
}

#[test]
fn serial_code_is_told_from_an_uneven_region_even_in_the_same_function() {
    let serial = facts(|run, second| {
        let is_serial = second < 12;
        run.add(MAIN, Computing, if is_serial { "main:5 burn:3" } else { REGION }, 1.0);
        let (activity, stack) = if is_serial { (Threads, BARRIER) } else { (Computing, HELPING) };
        run.add(WORKER, activity, stack, 1.0);
    });
    assert_near(&serial["team"]["own_serial_seconds"], 12.0);
    assert_near(&serial["team"]["busiest"]["cpu_seconds"], 8.0);

    let uneven = facts(|run, _| {
        run.add(MAIN, Computing, REGION, 1.0);
        run.add(WORKER, Computing, HELPING, 0.1);
        run.add(WORKER, Threads, BARRIER, 0.5);
        run.add(WORKER, CpuWait, BARRIER, 0.4);
    });
    assert_near(&uneven["team"]["serial_seconds"], 0.0);
    assert_near(&uneven["team"]["others"]["work_seconds"], 2.0);
    assert_eq!(uneven["team"]["busiest_place"]["function"], "burn");
}

#[test]
fn plain_threads_are_a_team_only_if_they_run_the_same_native_code() {
    let team = |first: &str, second: &str| {
        let facts = facts(|run, _| {
            run.add(MAIN, Computing, first, 1.0);
            run.add(WORKER, Computing, second, 0.2);
        });
        facts["team"].clone()
    };
    let library = team("py/main:1 libblas/dgemm", "libblas/server libblas/dgemm");
    assert_eq!((&library["threads"], &library["is_parallel_code_own"]), (&json!(2), &json!(false)));
    assert_eq!(team("main:1 solve:2", "log:7"), Value::Null);
    assert_eq!(team("py/work:1", "py/work:1"), Value::Null);
}

#[test]
fn copies_of_a_program_that_run_at_once_are_no_team() {
    for (copies, is_team) in [(1.05, true), (1.15, false)] {
        let facts = facts(|run, _| {
            run.add(MAIN, Computing, REGION, copies);
            run.add(WORKER, Computing, HELPING, 0.2 * copies);
        });
        assert_eq!(facts["team"].is_object(), is_team, "{facts}");
    }
}

#[test]
fn the_late_rank_is_named_with_the_wait_that_the_others_do_not_have() {
    let facts = facts(|run, _| {
        for rank in 0..3 {
            let who = (Some(rank), 0);
            run.add(who, Sleep, "main:2 pace:4 libc/usleep", 0.4);
            run.add(who, Computing, "main:3", 0.3);
            if rank == 1 {
                run.add(who, Sleep, "main:4 retry:8 libc/usleep", 0.3);
            } else {
                run.add(who, Mpi, "main:5 libmpi/MPI_Barrier", 0.2);
                run.add(who, CpuWait, "main:5 libmpi/MPI_Barrier", 0.1);
            }
        }
    });
    let late = &facts["ranks"]["latest"];
    assert_eq!((&late["rank"], &late["place"]["function"]), (&json!(1), &json!("retry")));
    assert_near(&late["others_mpi_seconds"], 6.0);
}

#[test]
fn imports_and_compiled_libraries_are_not_the_interpreters_time() {
    let facts = facts(|run, _| {
        run.add(MAIN, Computing, "py/main:1 site/_find_and_load site/setup", 0.3);
        run.add(MAIN, Computing, "py/main:2 libblas/dgemm", 0.3);
        run.add(MAIN, Computing, "py/main:3 py/total:12 site/iterrows libx/new", 0.4);
    });
    assert_near(&facts["python"]["share"], 0.4);
    assert_eq!(facts["python"]["place"]["line"], 12);
    assert_eq!(facts["python"]["is_row_wise"], true);
}

#[test]
fn compiled_code_that_is_called_for_each_row_is_not_the_interpreters_time() {
    let facts = facts(|run, _| {
        run.add(MAIN, Computing, "py/main:1 site/apply_standard py/f:5 libblas/dgemm", 0.4);
        run.add(MAIN, Computing, "py/main:1 site/apply_standard py/f:6 libx/solve", 0.2);
        run.add(MAIN, Computing, "py/main:2 site/apply_standard libblas/dgemm", 0.2);
        run.add(MAIN, Computing, "py/main:1 site/apply_standard py/f:7", 0.2);
    });
    assert_near(&facts["python"]["share"], 0.2);
}

#[test]
fn operations_under_4_kib_are_small_and_files_under_256_kib_are_brief() {
    let written = |bytes: u64, writes: f64, opens: f64| FileIo {
        written_bytes: Some(bytes),
        writes,
        opens,
        ..FileIo::default()
    };
    for (bytes, is_small) in [(4095, true), (4096, false)] {
        let facts =
            facts(|run, _| run.use_file("/secret/ck", 1.0, written(100 * bytes, 100.0, 0.0)));
        assert_eq!(facts["small_io"]["path"] == "/secret/ck", is_small);
        assert_eq!(facts["opens"], Value::Null);
    }
    for (bytes, writes, is_brief) in
        [(262_143, 31.0, true), (262_144, 31.0, false), (64, 32.0, false)]
    {
        let facts = facts(|run, second| {
            let path = format!("/secret/out/{second}/*");
            run.use_file(&path, 1.0, written(100 * bytes, 100.0 * writes, 100.0));
        });
        assert_eq!(facts["opens"]["path"] == "/secret/out/", is_brief, "{facts}");
    }
}

#[test]
fn a_sampled_file_counts_with_its_unseen_siblings_unless_it_took_a_tenth_of_their_wait() {
    let large = FileIo { read_bytes: Some(1 << 30), reads: 1e3, opens: 1.0, ..FileIo::default() };
    for (files, share) in [(20, Some(1.0)), (5, None)] {
        let facts = facts(|run, second| {
            run.use_file(&format!("/secret/{}", second % files), 1.0, large);
            run.use_file("/secret/*", 0.0, FileIo { opens: 500.0, ..FileIo::default() });
        });
        assert_eq!(facts["opens"]["share"].as_f64().map(f64::round), share);
    }
}

/// The stall of a job whose snapshot was taken at second 15, and that computed until `busy_until`.
fn stall(threads: &[(Who, Activity, &str)], busy_until: i64) -> Value {
    let thread = |&((rank, thread), activity, stack): &(Who, Activity, &str)| ThreadStack {
        rank,
        command: "app".into(),
        thread,
        activity,
        frames: frames(stack),
        waited_seconds: 11.0,
    };
    let snapshot = NodeSnapshot {
        node: "n1".parse().unwrap(),
        trigger: SnapshotTrigger::Stall,
        at: at(15),
        progressed_at: at(3),
        threads: threads.iter().map(thread).collect(),
    };
    let diagnosis = diagnose_with(&[snapshot], |run, second| {
        let is_busy = second < 3 || (15..busy_until).contains(&second);
        run.add(MAIN, if is_busy { Computing } else { Sleep }, "main:1", 1.0);
    });
    json!(diagnosis)["stall"].clone()
}

#[test]
fn ranks_are_stuck_only_if_all_wait_in_mpi_and_nothing_happened_later() {
    let receiving = |rank| ((Some(rank), 0), Mpi, "main:1 exchange:7 libmpi/MPI_Recv");
    let launcher = (MAIN, Network, "libc/poll");
    let stuck = stall(&[receiving(0), receiving(1), launcher], 0);
    assert_eq!((&stuck["seconds"], &stuck["may_be_transfer"]), (&json!(11.0), &json!(false)));
    assert_eq!(stuck["groups"][0]["place"]["text"], "exchange (app.c:7), calling MPI_Recv");
    assert_eq!(stall(&[receiving(0), receiving(1)], 16), Value::Null);
    for (activity, stack) in [(Sleep, "main:1 libc/sleep"), (Mpi, "main:1 libmpi/MPI_File_write")] {
        assert_eq!(stall(&[receiving(0), ((Some(1), 0), activity, stack)], 0), Value::Null);
    }
    let collective = [0, 1].map(|rank| ((Some(rank), 0), Mpi, "main:1 libmpi/MPI_Alltoall"));
    assert_eq!(stall(&collective, 0)["may_be_transfer"], true);
}

#[test]
fn a_call_that_moves_data_may_be_a_transfer_whatever_the_other_ranks_wait_in() {
    for (calls, may_be_transfer) in [
        (["Waitall", "Waitall"], true),
        (["Gatherv", "Barrier"], true),
        (["Sendrecv", "Barrier"], true),
        (["Send", "Recv"], true),
        (["Send", "Send"], false),
        (["Recv", "Barrier"], false),
        (["Barrier", "Finalize"], false),
    ] {
        let [first, second] = calls.map(|call| format!("main:1 libmpi/MPI_{call}"));
        let ranks = [((Some(0), 0), Mpi, first.as_str()), ((Some(1), 0), Mpi, second.as_str())];
        assert_eq!(stall(&ranks, 0)["may_be_transfer"], may_be_transfer, "{calls:?}");
    }
}

#[test]
fn a_rank_is_not_stuck_while_a_thread_of_its_program_will_wake() {
    let receiving = |rank| ((Some(rank), 0), Mpi, "listen:7 libmpi/MPI_Recv");
    for activity in [Sleep, Network, Gpu] {
        for (stack, is_stuck) in [("work:3 libc/poll", false), ("libevent/loop libc/poll", true)] {
            let threads = [receiving(0), receiving(1), ((Some(1), 1), activity, stack)];
            let has_sleeper = (is_stuck || activity == Sleep).then_some(!is_stuck);
            assert_eq!(stall(&threads, 0)["has_sleeper"].as_bool(), has_sleeper, "{stack}");
        }
    }
}

#[test]
fn threads_are_stuck_only_on_a_lock_that_nobody_can_release() {
    let locking = (WORKER, Threads, "transfer:4 libc/pthread_mutex_lock");
    let joining = (MAIN, Threads, "main:1 libc/pthread_join");
    assert_eq!(stall(&[joining, locking], 0)["groups"][0]["numbers"], "1");
    assert_eq!(stall(&[(MAIN, Network, "main:1 libc/recv"), locking], 0), Value::Null);
    assert_eq!(stall(&[joining, (WORKER, Threads, "libc/pthread_cond_wait")], 0), Value::Null);
    assert_eq!(stall(&[(MAIN, Threads, "py/main:1 site/wait libc/sem_wait")], 0), Value::Null);
    assert_ne!(stall(&[(MAIN, Threads, "py/main:1 libc/sem_wait")], 0), Value::Null);
}

#[test]
fn an_event_loop_is_a_server_and_a_blocked_read_is_not() {
    for (call, is_serving) in [("epoll_wait", true), ("recv", false)] {
        let facts = facts(|run, _| run.add(MAIN, Network, &format!("main:1 libc/{call}"), 1.0));
        assert_eq!(facts["wait"]["is_serving"], is_serving);
    }
}

#[test]
fn the_function_that_grew_need_not_be_the_largest() {
    let [before, after] = [0.1, 0.4].map(|share| {
        diagnose_with(&[], |run, _| {
            run.add(MAIN, Computing, "main:1 libx/run libx/forces", 1.0 - share);
            run.add(MAIN, Computing, "main:2 output:5 libx/format", share);
        })
    });
    let growth = json!(after.growth_since(&before));
    assert_eq!(growth["place"]["text"], "output (app.c:5), calling format");
    assert_near(&growth["usual_seconds"], 2.0);
    assert_near(&growth["seconds"], 8.0);
}
