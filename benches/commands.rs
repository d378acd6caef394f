//! Times the daily commands with a short queue and with a long one.
//!
//! Run `cargo bench --bench commands`. Add `-- JOBS` for a long queue of another size than 100,000.

#![allow(clippy::unwrap_used)]

use std::time::Instant;
use std::{env, thread};

use anthill_test_support::harness::{Cluster, eventually, text};

const SHORT_QUEUE_JOBS: usize = 100;
const LONG_QUEUE_JOBS: usize = 100_000;
/// The waiting jobs are the tasks of this many arrays.
const ARRAYS: usize = 50;
const ROUNDS: usize = 5;
/// A command gets no further round once its rounds have taken this long.
const MAX_TOTAL_MS: f64 = 3000.0;

/// The commands. `RUNNING` and `WAITING` stand for jobs' ids, and `ROUND` for the round's number.
const COMMANDS: [&str; 37] = [
    // The first row is what starting a shell and making one request cost.
    "$ANTHILL nodes",
    "$ANTHILL update WAITING --time 1ROUND",
    "$ANTHILL update RUNNING --time 90ROUND",
    "scontrol update JobId=WAITING JobName=nROUND",
    "scontrol top WAITING",
    "$ANTHILL suspend RUNNING && $ANTHILL resume RUNNING",
    "scontrol update NodeName=node-2 State=drain Reason=rROUND",
    "scontrol show reservation",
    "$ANTHILL job RUNNING",
    "$ANTHILL job WAITING",
    "scontrol show job WAITING",
    "sacct -j RUNNING",
    "sstat -j RUNNING",
    "squeue -s",
    "srun --jobid RUNNING --overlap true",
    "$ANTHILL shell --job RUNNING true </dev/null",
    "scancel --signal CONT RUNNING.0",
    "$ANTHILL budgets",
    "$ANTHILL account set default --budget 1000000000ROUND",
    "$ANTHILL qos set fast --priority ROUND",
    "$ANTHILL license set solver --count 1ROUND",
    "scontrol show licenses",
    "sacctmgr show qos",
    "$ANTHILL priority WAITING",
    "$ANTHILL priority",
    "sprio",
    "$ANTHILL submit --dry-run --time 10 -- true",
    "sbatch --test-only -t 10 --wrap true",
    "sreport cluster utilization start=2020-01-01 end=now",
    "sreport cluster AccountUtilizationByUser start=2020-01-01 end=now",
    "sreport user top start=2020-01-01 end=now",
    "sreport job SizesByAccount start=2020-01-01 end=now",
    "sinfo -R && sinfo --json",
    "squeue --json -j WAITING",
    "sacct --json -j RUNNING",
    "squeue --json --array",
    "sacct --json --array",
];

/// A command's times, and the size of its output.
struct Timing {
    first_ms: f64,
    median_ms: f64,
    bytes: usize,
}

/// Starts a cluster whose one usable node runs a job, with `jobs` more waiting and as many in its
/// history. Returns the cluster, the running job's id, and a waiting job's.
fn cluster_with(jobs: usize) -> (Cluster, String, String) {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    cluster.run("node drain node-2 --reason spare");
    let past = (1..=jobs).map(|id| {
        format!(
            "{id}|u{}|a{}|COMPLETED|2020-06-01T00:00:00|600|n|{}\n",
            id % 20,
            id % 5,
            1 + id % 64
        )
    });
    let header = "JobID|User|Account|State|Start|ElapsedRaw|NodeList|NCPUS";
    cluster.write("past", format!("{header}\n{}", past.collect::<String>()));
    cluster.run("import sacct past");
    let submit =
        |options: &str| cluster.run_slurm(&format!("sbatch --parsable -o /dev/null -c4 {options}"));
    let running = submit("--mem 64 -t 900 --wrap 'srun sleep 50000'");
    eventually("the step runs", || cluster.run_slurm("squeue -s").contains("sleep"));
    // These jobs need the whole node, and a suspended job keeps its memory.
    let waiting = submit("--mem 0 -t 10 --wrap true");
    for _ in 0..ARRAYS {
        submit(&format!("--mem 0 -t 10 -a 1-{} --wrap true", jobs.div_ceil(ARRAYS)));
    }
    (cluster, running, waiting)
}

fn measure(jobs: usize) -> Vec<Timing> {
    let (cluster, running, waiting) = cluster_with(jobs);
    let timings = COMMANDS.iter().map(|command| {
        let command = command.replace("RUNNING", &running).replace("WAITING", &waiting);
        // Let the collector's cached estimates expire, so that the first round pays for them.
        thread::sleep(std::time::Duration::from_millis(if jobs > 10_000 { 1100 } else { 0 }));
        let mut bytes = 0;
        let mut times_ms = Vec::<f64>::new();
        while times_ms.len() < ROUNDS && times_ms.iter().sum::<f64>() < MAX_TOTAL_MS {
            let since = Instant::now();
            let output = cluster.slurm(&command.replace("ROUND", &times_ms.len().to_string()));
            times_ms.push(since.elapsed().as_secs_f64() * 1e3);
            assert!(output.status.success(), "{command}: {}", text(&output.stderr));
            bytes = output.stdout.len() + output.stderr.len();
        }
        eprintln!("{jobs} jobs, {command}: {times_ms:.0?} ms");
        let first_ms = times_ms[0];
        times_ms.sort_by(f64::total_cmp);
        Timing { first_ms, median_ms: times_ms[times_ms.len() / 2], bytes }
    });
    timings.collect()
}

fn main() {
    let jobs = env::args().find_map(|word| word.parse().ok()).unwrap_or(LONG_QUEUE_JOBS);
    let [short, long] = [SHORT_QUEUE_JOBS, jobs].map(measure);
    println!(
        "| Command | {SHORT_QUEUE_JOBS} jobs | {jobs} jobs (first round) | Time grew | Answer grew |"
    );
    println!("|---|---|---|---|---|");
    for (command, (short, long)) in COMMANDS.iter().zip(short.iter().zip(&long)) {
        println!(
            "| `{}` | {:.0} ms | {:.0} ms ({:.0}) | {:.1} times | {:.1} times |",
            command.replace("$ANTHILL", "anthill").replace("ROUND", "0"),
            short.median_ms,
            long.median_ms,
            long.first_ms,
            long.median_ms / short.median_ms,
            long.bytes.max(1) as f64 / short.bytes.max(1) as f64
        );
    }
}
