//! Compares Anthill's profile of a job, and its cost, with those of a peer that samples the same run.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anthill_test_support::harness::{Cluster, number, succeeded};
use anthill_test_support::profiling::{parse_folded, share_with_frame};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::Value;

use crate::jobs::{CpuTimes, Job, scaled};

/// How long each program runs. Anthill does not lower its sampling rate within this time.
const SECONDS: u32 = 19;
/// Anthill's initial sampling rate, which the peers are given too.
const SAMPLES_PER_SECOND: f64 = 99.0;

/// Each function's share of the samples.
type Shares = BTreeMap<String, f64>;

/// Runs a command. Returns its output, and the CPU seconds that it used.
fn timed(command: &mut Command) -> (String, f64) {
    let used = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6
    };
    let before = used();
    let output = succeeded(command.output().unwrap());
    (output, used() - before)
}

/// One run of an application, which both Anthill and a peer sampled.
struct Run {
    /// The last reading before the job ended.
    times: CpuTimes,
    peer_seconds: f64,
    report: Value,
    stacks: Vec<(Vec<String>, f64)>,
}

impl Run {
    /// Runs the application while `peer` samples it. `peer` is a shell command in which `$PID` is
    /// the program's pid, and it must end when the program does.
    fn new(cluster: &Cluster, name: &str, peer: &str) -> Self {
        let script = cluster.prepare_application(name, scaled(SECONDS));
        let job = Job::start(cluster, &script, &format!("{name}/pid"));
        // Wait until the program has replaced the script, since py-spy attaches only to Python.
        let peer =
            format!("while grep -qx '\\(ba\\)\\?sh' /proc/$PID/comm; do sleep 0.02; done; {peer}");
        let (times, peer_seconds) = thread::scope(|scope| {
            let readings = std::iter::from_fn(|| {
                thread::sleep(Duration::from_millis(100));
                job.cpu_times()
            });
            let last = scope.spawn(|| readings.last().unwrap());
            let (_, seconds) = timed(cluster.shell(&peer).env("PID", job.pid.to_string()));
            (last.join().unwrap(), seconds)
        });
        job.finish(cluster);
        let report = cluster.json(&["profile", &job.id]);
        println!("\n{name}: Anthill used {}", times.share_since(CpuTimes::default()));
        Self { times, peer_seconds, report, stacks: cluster.folded_stacks(&job.id) }
    }

    fn names_of_kind(&self, kind: &str) -> BTreeSet<&str> {
        let functions = self.report["functions"].as_array().unwrap().iter();
        functions.filter(|it| it["kind"] == kind).map(|it| it["name"].as_str().unwrap()).collect()
    }

    fn print_cost(&self, peer: &str, peer_seconds: f64, peer_samples: f64) {
        let ours = 1e6 * self.times.profiler / (self.times.job * SAMPLES_PER_SECOND);
        let theirs = 1e6 * peer_seconds / peer_samples;
        let ratio = ours / theirs;
        println!(
            "CPU for a sample: {ours:.0} µs; {peer}: {theirs:.0} µs; ratio {ratio:.2} (target 0.5)"
        );
    }
}

/// Computes each function's share of the self time. A stack's share goes to the innermost of its
/// frames that `counts` accepts.
fn self_shares(stacks: &[(Vec<String>, f64)], counts: impl Fn(&str) -> bool) -> Shares {
    let mut shares = Shares::new();
    for (frames, share) in stacks {
        if let Some(frame) = frames.iter().rfind(|frame| counts(frame)) {
            *shares.entry(frame.replace(' ', "")).or_default() += share;
        }
    }
    shares
}

/// Prints the peer's ten largest shares beside ours.
fn compare(what: &str, ours: &Shares, theirs: &Shares) {
    let mut top = Vec::from_iter(theirs);
    top.sort_by(|a, b| b.1.total_cmp(a.1));
    top.truncate(10);
    assert!(!top.is_empty(), "the peer found no {what}");
    println!("Anthill     peer");
    let mut worst: f64 = 0.0;
    for &(name, theirs) in &top {
        let ours = ours.get(name).copied().unwrap_or(0.0);
        println!("{:6.1}%  {:6.1}%  {name:.90}", 100.0 * ours, 100.0 * theirs);
        worst = worst.max((ours - theirs).abs());
    }
    let covered = 100.0 * top.iter().map(|(_, share)| *share).sum::<f64>();
    println!(
        "The {what} differ by at most {:.1} points (target 3), and cover {covered:.0}%",
        100.0 * worst
    );
}

/// The shares of perf's samples by `key`, and their number. The kernel's code is left out, since
/// Anthill gives its time to the caller, and so is code that has no symbol.
fn perf_shares(cluster: &Cluster, key: &str) -> (Shares, f64) {
    let command = format!("perf report --stdio -q --no-children -g none -F sample,{key}");
    let table = succeeded(cluster.shell(&command).output().unwrap());
    let rows = Vec::from_iter(table.lines().filter_map(|line| {
        let (count, name) = line.trim().split_once(' ')?;
        Some((name.trim(), count.parse::<f64>().ok()?))
    }));
    let total: f64 = rows.iter().map(|(_, count)| count).sum();
    let mut shares = Shares::new();
    for (name, count) in rows {
        let name = name.trim_start_matches("[.] ");
        if !name.starts_with('[') && !name.starts_with("0x") && !name.starts_with("0000") {
            let unversioned = name.split("@@").next().unwrap();
            *shares.entry(unversioned.replace(' ', "")).or_default() += count / total;
        }
    }
    (shares, total)
}

pub(crate) fn native() {
    let cluster = Cluster::start();
    let record = format!(
        "perf record -q -N -e cpu-clock -F {SAMPLES_PER_SECOND} --call-graph dwarf -o perf.data -p $PID"
    );
    for name in ["lammps", "gromacs", "hpcc"] {
        let run = Run::new(&cluster, name, &record);
        // Inlined frames would make perf many times slower.
        let (_, report_seconds) = timed(&mut cluster.shell("perf report --stdio --no-inline"));
        let (theirs, samples) = perf_shares(&cluster, "sym");
        run.print_cost("perf record and report", run.peer_seconds + report_seconds, samples);
        let inlined = run.names_of_kind("inlined");
        compare("functions", &self_shares(&run.stacks, |frame| !inlined.contains(frame)), &theirs);

        // A stripped program has few names, but its modules can still be compared.
        let mut modules = Shares::new();
        for function in run.report["functions"].as_array().unwrap() {
            let module = function["module"].as_str().unwrap_or_default();
            *modules.entry(module.into()).or_default() += number(&function["self_fraction"]);
        }
        compare("modules", &modules, &perf_shares(&cluster, "dso").0);
        let [truncated, unsampled] =
            ["[truncated]", "[not sampled]"].map(|note| share_with_frame(&run.stacks, note));
        let whole = 100.0 * (1.0 - truncated / (1.0 - unsampled));
        println!(
            "{whole:.1}% of stacks reach their root (target 95%); {:.1}% of the time has none",
            100.0 * unsampled
        );
    }
}

pub(crate) fn python() {
    let cluster = Cluster::start();
    let py_spy = env::var("ANTHILL_TEST_PY_SPY").unwrap_or_else(|_| "py-spy".into());
    // This is py-spy's cheapest mode, which has no native frames. It fails if the interpreter has
    // not started yet.
    let record = format!(
        "sleep 0.1; '{py_spy}' record --nonblocking -r {SAMPLES_PER_SECOND} -f raw -o py-spy.txt -p $PID"
    );
    for name in ["numpy", "pandas", "pytorch"] {
        let run = Run::new(&cluster, name, &record);
        let folded = cluster.read("py-spy.txt");
        let counts = folded.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        run.print_cost("py-spy", run.peer_seconds, counts.sum());
        let mut theirs = parse_folded(&folded);
        // py-spy writes a frame as `CLASS.NAME (FILE:LINE)`.
        for frame in theirs.iter_mut().flat_map(|(frames, _)| frames) {
            let qualified = frame.split(" (").next().unwrap();
            *frame = qualified.rsplit('.').next().unwrap().into();
        }
        let python = run.names_of_kind("python");
        let ours = self_shares(&run.stacks, |frame| python.contains(frame));
        compare("functions", &ours, &self_shares(&theirs, |frame| !frame.is_empty()));
    }
}
