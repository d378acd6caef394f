//! Measures how a collector's costs grow with ten times the jobs, the history, or the nodes in a
//! job.

use std::fmt::Write;
use std::time::Instant;

use anthill_test_support::harness::Cluster;
use nix::sys::signal::Signal;

use crate::bound;
use crate::collector::{filled, latest};
use crate::recording::{HOUR, Recording};
use crate::servers::{cpu_seconds, mib};

type Figures = Vec<(&'static str, f64)>;

fn ten_times(what: &str, small: usize, measure: impl Fn(usize) -> Figures) {
    for ((name, less), (_, more)) in measure(small).into_iter().zip(measure(10 * small)) {
        bound(
            &format!(
                "From {small} {what} to ten times that, {name}: {less:.3} and {more:.3}; ratio"
            ),
            more / less,
            10.0,
        );
    }
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let since = Instant::now();
    work();
    since.elapsed().as_secs_f64()
}

/// Runs `work`, and appends the collector's CPU time and memory growth to its figures.
fn with_cost(collector: u32, work: impl FnOnce() -> Figures) -> Figures {
    let before = cpu_seconds(collector);
    let resident = mib(collector, "VmRSS");
    [
        work(),
        vec![
            ("CPU seconds", cpu_seconds(collector) - before),
            ("MiB", mib(collector, "VmHWM") - resident),
        ],
    ]
    .concat()
}

fn waiting(jobs: usize) -> Figures {
    let cluster = Cluster::start();
    cluster.submit(&["--exclusive"], "sleep 600");
    with_cost(cluster.pid("collectors"), || {
        let submit = || cluster.submit(&["--array", &format!("1-{jobs}")], "true");
        vec![
            ("seconds to submit", seconds(submit)),
            ("seconds to list", seconds(|| cluster.run("jobs"))),
        ]
    })
}

fn finished(jobs: usize) -> Figures {
    let cluster = Cluster::start();
    let mut file = String::from("JobID|User|State|Start|End|NodeList|AllocCPUS\n");
    for id in 1..=jobs {
        let user = id % 100;
        let start = 1_735_689_600 + 100 * id;
        let [start, end] = [start, start + 900].map(|second| {
            jiff::Timestamp::from_second(second as i64).unwrap().strftime("%FT%T").to_string()
        });
        writeln!(file, "{id}|u{user}|COMPLETED|{start}|{end}|n{user}|4").unwrap();
    }
    cluster.write("sacct.txt", file);
    with_cost(cluster.pid("collectors"), || {
        let import = seconds(|| cluster.run("import sacct sacct.txt --zone UTC"));
        vec![
            ("seconds to import", import),
            ("seconds for usage", seconds(|| cluster.run("usage --from 2025 --to 2026"))),
        ]
    })
}

fn history(recording: &Recording, hours: usize) -> Figures {
    let span = latest(hours * HOUR);
    let mut swarm = filled(recording, 4, span.clone());
    swarm.stop(Signal::SIGTERM);
    let metric = &recording.keys[recording.changing_gauges(1)[0]].metric;
    let query = |swarm: &crate::swarm::Swarm, from| {
        seconds(|| swarm.cluster.run(&format!("query {metric} --from {from} --interval 1m")))
    };
    let start = seconds(|| swarm.start());
    with_cost(swarm.pid(), || {
        vec![
            ("seconds to start", start),
            ("seconds to read ten minutes", query(&swarm, span.end - 600)),
            ("seconds to read all", query(&swarm, span.start)),
        ]
    })
}

fn width(nodes: usize) -> Figures {
    let cluster = Cluster::start_with(&["--nodes", &nodes.to_string()]);
    with_cost(cluster.pid("collectors"), || {
        let run = seconds(|| cluster.run(&format!("run --nodes {nodes} -- true")));
        let id = cluster.submit(&["--nodes", &nodes.to_string()], "sleep 10");
        cluster.finished(&id);
        vec![
            ("seconds to run `true`", run),
            ("seconds for a page", seconds(|| cluster.get(&format!("/jobs/{id}")))),
        ]
    })
}

pub(crate) fn measure(recording: &Recording) {
    ten_times("waiting jobs", 10_000, waiting);
    ten_times("finished jobs", 10_000, finished);
    ten_times("hour of history", 1, |hours| history(recording, hours));
    ten_times("nodes in a job", 16, width);
}
