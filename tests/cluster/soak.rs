//! One long trial of random faults, with reservations and a reaction, in which no resource may
//! leak.

use std::fs;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{eventually, let_seconds_pass, now, succeeded, text};
use nix::sys::signal::Signal;

use crate::trial::{COLLECTORS, NODES, Trial};

const HISTORY: &str = "its history and catalog, KiB";
/// Each gauge's name, how much it may grow beyond 10%, and the script that reads it. `c3` and `n4`
/// are never restarted, so a leak shows. History is meant to grow, so its allowance is per minute.
const GAUGES: [(&str, u64, &str); 9] = [
    ("the collector's memory, KiB", 4096, "awk '/RssAnon/ {print $2}' /proc/$collector/status"),
    ("the agent's memory, KiB", 512, "awk '/RssAnon/ {print $2}' /proc/$agent/status"),
    ("the collector's descriptors", 4, "ls /proc/$collector/fd | wc -l"),
    ("the agent's descriptors", 10, "ls /proc/$agent/fd | wc -l"),
    ("jobs' cgroups", 15, "find /sys/fs/cgroup -name 'anthill-*-n[1-4]-*' 2>/dev/null | wc -l"),
    ("the agent's folder, KiB", 256, "du -sk n4 2>/dev/null | cut -f1"),
    ("the collector's unsealed samples, KiB", 512, "du -sk c3/collector/data/log | cut -f1"),
    ("its log of decisions, KiB", 3072, "du -sk c3/collector/data/raft | cut -f1"),
    (HISTORY, 1536, "du -sk --exclude raft --exclude log c3/collector/data | cut -f1"),
];

fn measure(site: &EnrolledCluster) -> [u64; 9] {
    GAUGES.map(|(.., script)| {
        let mut shell = site.scratch.shell(script);
        shell.env("collector", site.pid("c3").to_string()).env("agent", site.pid("n4").to_string());
        succeeded(shell.output().unwrap()).trim().parse().unwrap()
    })
}

fn inject_fault(trial: &mut Trial, rng: &mut fastrand::Rng) {
    let victim = COLLECTORS[rng.usize(..2)];
    let any = COLLECTORS[rng.usize(..3)];
    let node = NODES[rng.usize(..4)];
    let fault = rng.u8(..8);
    let seconds = 3.0 + 15.0 * rng.f64();
    println!("fault {fault} for {seconds:.0} s, with {victim}, {any} and {node}");
    match fault {
        0 | 1 => trial.site.kill(victim),
        2 => trial.site.signal(any, Signal::SIGSTOP),
        3 => trial.network().cut(&[any, node], &[]),
        4 => trial.network().cut(&[victim], &["c3"]),
        5 => trial.network().lose(20),
        6 => trial.network().cut(&COLLECTORS, &COLLECTORS),
        _ => trial.restart_n1(EnrolledCluster::kill),
    }
    let_seconds_pass(seconds);
    match fault {
        0 => trial.site.start(victim),
        1 => {
            fs::remove_dir_all(trial.site.dir(victim).join("data")).unwrap();
            trial.site.start(victim);
        }
        2 => trial.site.signal(any, Signal::SIGCONT),
        _ => trial.network().heal(),
    }
    trial.site.await_health();
}

#[test]
#[ignore = "needs root, nftables and half an hour"]
fn every_guarantee_holds_and_nothing_leaks() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let mut trial = Trial::begin();
    let mut rng = fastrand::Rng::with_seed(setting("ANTHILL_SEED", 0));
    let minutes = setting("ANTHILL_SOAK_MINUTES", 30);
    let admin = trial.site.on("c3");
    let end = now() + 60.0 * minutes as f64;
    admin.replace("heat.prom", "heat 20");
    admin.add_gauge("n3", "heat");
    admin.add_reaction(
        "heat",
        r#"fn fires(node) { node.value("heat") > 90 } fn on_fire(node) { log() }"#,
    );
    let mut readings = Vec::new();
    while now() < end {
        let name = format!("booked-{}", readings.len());
        let mut id = String::new();
        eventually("a CPU is booked", || {
            id = text(
                &admin.output(&["reserve", "--at", "+8s", "--for", "150s", "--cpus", "1"]).stdout,
            );
            !id.is_empty()
        });
        let job = admin.submit(
            &["--reservation", id.trim(), "--name", &name],
            "echo $ANTHILL_JOB_NAME >>starts",
        );
        admin.replace("heat.prom", "heat 95");
        inject_fault(&mut trial, &mut rng);
        eventually("the reaction has fired", || admin.alert("heat/n3")["state"] == "firing");
        admin.replace("heat.prom", "heat 20");
        eventually("it has recovered", || admin.try_json(&["alerts"]) == serde_json::json!([]));
        assert_eq!(
            (&admin.finished(&job)["state"], trial.site.starts(&name)),
            (&"completed".into(), 1)
        );
        admin.ok(&["reservation", "release", id.trim()]);
        readings.push(measure(&trial.site));
    }
    println!("{} faults, and {} jobs", readings.len(), admin.read("starts").lines().count());
    let flat = GAUGES.iter().enumerate().filter(|&(gauge, (name, slack, _))| {
        let medians = [0, 1, 2, 3].map(|quarter| {
            let mut all = Vec::from_iter(
                readings[quarter * readings.len() / 4..(quarter + 1) * readings.len() / 4]
                    .iter()
                    .map(|one| one[gauge]),
            );
            all.sort_unstable();
            all[all.len() / 2]
        });
        println!("{name}, in each quarter: {medians:?}");
        // The two medians are half the run apart, so history's allowance is for half the run's
        // minutes.
        medians[3] <= slack * if *name == HISTORY { minutes / 2 } else { 1 } + medians[1] * 11 / 10
    });
    let flat = flat.count();
    trial.check_guarantees();
    assert_eq!(flat, GAUGES.len(), "something has piled up");
}
