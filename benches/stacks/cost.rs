//! Measures the time, CPU and memory that profiling takes.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anthill_test_support::harness::{Cluster, MIB, succeeded};
use anthill_test_support::profiling::status_field;

use crate::jobs::{CpuTimes, Job, scaled};

/// The ends of the parts of a run that are measured, in seconds.
const PHASE_ENDS: [u32; 3] = [20, 60, 85];
/// The longest normal step between two readings of the clock. A longer step means that the thread
/// did not run.
const GAP: Duration = Duration::from_nanos(500);
const BUSY_THREADS: usize = 128;

/// Reads the clock continuously, and returns the percentage of each
/// second in which the thread did not run.
fn percent_lost(seconds: u32) -> Vec<f64> {
    let mut last = Instant::now();
    let one_second = |_| {
        let start = last;
        let mut lost = Duration::ZERO;
        while last - start < Duration::from_secs(1) {
            let now = Instant::now();
            lost += Some(now - last).filter(|&gap| gap > GAP).unwrap_or_default();
            last = now;
        }
        100.0 * lost.as_secs_f64() / (last - start).as_secs_f64()
    };
    (0..seconds).map(one_second).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Runs the job that is measured. Prints, for each second, the mean percentage of time that the
/// job's threads lost.
pub(crate) fn spin(threads: usize, seconds: u32) {
    let threads =
        Vec::from_iter((0..threads).map(|_| thread::spawn(move || percent_lost(seconds))));
    let all = Vec::from_iter(threads.into_iter().map(|one| one.join().unwrap()));
    let in_second = |second| mean(&Vec::from_iter(all.iter().map(|one| one[second])));
    println!("{:?}", Vec::from_iter((0..seconds as usize).map(in_second)));
}

fn spin_command(threads: usize, seconds: u32) -> String {
    format!("exec '{}' spin {threads} {seconds}", env::current_exe().unwrap().display())
}

/// Measures how much profiling slows a job. Run times vary by more than that, so the job instead
/// keeps a thread on each CPU, and adds up the gaps in which the threads did not run. The baseline
/// is the same program, run before and after outside the idle cluster.
pub(crate) fn slowdown() {
    let cluster = Cluster::start();
    let threads = thread::available_parallelism().unwrap().get();
    let parse = |printed: &str| serde_json::from_str::<Vec<f64>>(printed).unwrap();
    let alone = || {
        let output = Command::new("sh").args(["-c", &spin_command(threads, scaled(15))]).output();
        mean(&parse(&succeeded(output.unwrap())))
    };
    let [early, minute, end] = PHASE_ENDS.map(|end| scaled(end) as usize);
    let before = alone();
    let id = cluster.submit(&[], &spin_command(threads, end as u32));
    // Polling would disturb the job.
    thread::sleep(Duration::from_secs(end as u64 + 1));
    cluster.finished(&id);
    let lost = parse(&cluster.ok(&["logs", &id]));
    let after = alone();
    println!("Target: the job is slowed by under 1%, and by under 0.3% after its first minute");
    println!(
        "Outside Anthill, it lost {before:.2}% of its time before the job, and {after:.2}% after"
    );
    let phases = [("first 20 s", 0..early), ("first minute", 0..minute), ("after it", minute..end)];
    for (name, seconds) in phases {
        let lost = mean(&lost[seconds]);
        println!("{name}: slowed by {:.2}%; it lost {lost:.2}%", lost - (before + after) / 2.0);
    }
}

/// Measures the CPU time that profiling takes for real programs, whose deep stacks and large symbol
/// tables cost more. Each program has one busy thread, which is the worst case for the costs that a
/// job pays only once.
pub(crate) fn cpu() {
    let cluster = Cluster::start();
    let ends = PHASE_ENDS.map(scaled);
    println!("Target: Anthill's CPU time is under 1% of the job's, and under 0.3% after a minute");
    thread::scope(|scope| {
        for name in ["lammps", "pandas"] {
            let script = cluster.prepare_application(name, ends[2] + 2);
            let cluster = &cluster;
            scope.spawn(move || {
                let job = Job::start(cluster, &script, &format!("{name}/pid"));
                let [early, minute, end] = ends.map(|end| job.cpu_times_at(end));
                println!(
                    "{name}\n    first 20 s: {}\n    first minute: {}\n    after it: {}",
                    early.share_since(CpuTimes::default()),
                    minute.share_since(CpuTimes::default()),
                    end.share_since(minute)
                );
                job.finish(cluster);
            });
        }
    });
}

/// The size of a process's ring buffers, which newer kernels leave out of its resident size.
fn ring_buffer_bytes(pid: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let size = |line: &str| {
        let mut ends = line.split([' ', '-']).map(|word| u64::from_str_radix(word, 16).unwrap());
        let start = ends.next().unwrap();
        ends.next().unwrap() - start
    };
    maps.lines().filter(|line| line.contains("[perf_event]")).map(size).sum()
}

pub(crate) fn memory() {
    let cluster = Cluster::start();
    let seconds = scaled(15);
    let script = format!("echo $$ >pid; {}", spin_command(BUSY_THREADS, seconds + 3));
    let job = Job::start(&cluster, &script, "pid");
    job.cpu_times_at(seconds);
    let profiler = job.processes.profiler;
    let mib = |pid, field| status_field(pid, field).unwrap() as f64 / 1024.0;
    let [peak, private] = ["VmHWM", "RssAnon"].map(|field| mib(profiler, field));
    let buffers = ring_buffer_bytes(profiler) as f64 / MIB;
    let supervisor = mib(job.processes.supervisor, "RssAnon");
    println!("Target: under 100 MiB for {BUSY_THREADS} busy threads");
    println!(
        "At most {:.1} MiB: the profiler's peak RSS of {peak:.1} ({private:.1} private), its ring \
         buffers of {buffers:.1}, and the supervisor's private {supervisor:.1}",
        peak + buffers + supervisor
    );
    cluster.ok(&["cancel", &job.id]);
    cluster.finished(&job.id);
}
