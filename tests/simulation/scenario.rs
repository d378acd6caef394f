//! Generates a run's faults from its seed, and submits and changes jobs throughout.

use std::sync::Arc;

use anthill_protocol::RandomId;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::rpc::request::Request;

use crate::cluster::SimCluster;
use crate::{budgets, checks, updates};

pub(crate) const SHORT_JOB: &str = "job";
const FAULTS: usize = 10;
const HOUR_MS: i64 = 3_600_000;

pub(crate) fn submit_as(sim: &mut SimCluster, name: String, resources: Resources) {
    let program = Arc::new(Program { arguments: vec!["true".into()], ..Program::default() });
    let spec = JobSpec { name: name.clone(), resources, program, ..JobSpec::default() }.into();
    let answer = sim.send_from_any_host(Request::Submit { id: RandomId::generate(), spec });
    sim.submissions.insert(name, answer);
}

fn submit(sim: &mut SimCluster) {
    let (prefix, account, seconds) = match sim.random.u8(..4) {
        0 => (budgets::TIGHT_ACCOUNT, budgets::TIGHT_ACCOUNT, budgets::TIGHT_LIMIT_SECONDS),
        _ => (SHORT_JOB, "", updates::BASE_LIMIT_SECONDS),
    };
    let resources =
        Resources { account: account.into(), time_seconds: Some(seconds), ..Resources::default() };
    submit_as(sim, format!("{prefix}-{}", sim.now_ms), resources);
}

fn work_for(sim: &mut SimCluster, ms: u64) {
    let end = sim.now_ms + ms;
    while sim.now_ms < end {
        submit(sim);
        match sim.random.u8(..12) {
            0 => budgets::top_up(sim),
            1..8 => updates::extend_a_job(sim),
            _ => {}
        }
        let pause = sim.random.u64(50..1500);
        sim.advance(pause);
    }
}

fn cut(sim: &SimCluster, ones: &[usize], others: &[usize]) {
    let pairs = ones.iter().flat_map(|&a| others.iter().flat_map(move |&b| [(a, b), (b, a)]));
    sim.network.lock().blocked.extend(pairs.filter(|(a, b)| a != b));
}

pub(crate) fn cut_collectors_apart(sim: &SimCluster) {
    let collectors: Vec<usize> = (0..sim.collectors).collect();
    cut(sim, &collectors, &collectors);
}

fn heal(sim: &mut SimCluster) {
    sim.network.lock().heal();
    for host in 0..sim.hosts.len() {
        sim.thaw(host);
        sim.start(host);
    }
}

/// Injects one random fault, and describes it. A run wipes at most one collector, since two copies
/// survive the loss of only one disk.
fn inject_fault(sim: &mut SimCluster, may_wipe: &mut bool) -> String {
    let all: Vec<usize> = (0..sim.hosts.len()).collect();
    let collectors: Vec<usize> = (0..sim.collectors).collect();
    let [collector, other] = [(); 2].map(|()| sim.random.usize(..sim.collectors));
    let node = sim.random.usize(sim.nodes());
    let host = sim.random.usize(..all.len());
    let [collector_name, other_name, node_name, host_name] =
        [collector, other, node, host].map(|n| sim.hosts[n].name.clone());
    match sim.random.u8(..16) {
        0 | 1 => {
            sim.crash(collector);
            format!("crash {collector_name}")
        }
        2 => {
            sim.crash(node);
            format!("crash {node_name}")
        }
        3 => {
            sim.hosts[host].frozen_ms.get_or_insert(0);
            format!("freeze {host_name}")
        }
        4 => {
            let deaf = all.iter().filter(|_| sim.random.bool()).map(|&from| (from, host));
            sim.network.lock().blocked.extend(deaf);
            format!("make {host_name} deaf to some")
        }
        5 => {
            cut(sim, &[collector], &[other]);
            format!("cut {collector_name} from {other_name}")
        }
        6 => {
            let (ones, others): (Vec<usize>, Vec<usize>) =
                all.iter().partition(|_| sim.random.bool());
            cut(sim, &ones, &others);
            format!("split {ones:?} from {others:?}")
        }
        7 => {
            cut(sim, &[host], &all);
            format!("isolate {host_name}")
        }
        8 => {
            let mut network = sim.network.lock();
            (network.loss, network.longest_delay_ms) =
                (sim.random.f64() * 0.3, sim.random.u64(..400));
            format!("lose {:.2} and delay by {} ms", network.loss, network.longest_delay_ms)
        }
        9 => {
            // A collector's skew is large enough to expire every sample, if the cluster trusted its
            // clock.
            let most = if host < sim.collectors { 60 * 24 * HOUR_MS } else { HOUR_MS };
            sim.has_skewed_a_collector |= host < sim.collectors;
            sim.hosts[host].skew_ms = sim.random.i64(-most..most);
            format!("set the clock of {host_name} off by {} ms", sim.hosts[host].skew_ms)
        }
        10 if sim.random.bool() => {
            sim.wipe(node);
            format!("wipe {node_name}")
        }
        11 | 12 if std::mem::take(may_wipe) => {
            // First let the collector accept samples that it cannot forward to any peer.
            cut(sim, &[collector], &collectors);
            let ms = sim.random.u64(..6000);
            work_for(sim, ms);
            sim.wipe(collector);
            format!("cut {collector_name} from its peers, and wipe it")
        }
        _ => {
            heal(sim);
            "heal".into()
        }
    }
}

pub(crate) fn run(sim: &mut SimCluster) {
    checks::await_health(sim);
    budgets::set_up(sim);
    updates::start_long_job(sim);
    work_for(sim, 1000);
    let mut may_wipe = true;
    for _ in 0..FAULTS {
        let fault = inject_fault(sim, &mut may_wipe);
        tracing::info!(ms = sim.now_ms, "==== {fault}");
        let ms = sim.random.u64(200..6000);
        work_for(sim, ms);
    }
    tracing::info!(ms = sim.now_ms, "==== heal for good");
    heal(sim);
}
