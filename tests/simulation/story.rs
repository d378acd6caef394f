//! Draws a run's faults from its seed, with jobs submitted all through.

use std::sync::Arc;

use anthill_protocol::RandomId;
use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::request::{Refusal, Request};

use crate::checks;
use crate::world::World;

const FAULTS: usize = 10;
const HOUR_MS: i64 = 3_600_000;

fn submit(world: &mut World) {
    let (host, name) = (world.random.usize(..world.hosts.len()), format!("job-{}", world.now_ms));
    let program = Arc::new(Program { arguments: vec!["true".into()], ..Program::default() });
    let spec = JobSpec { name: name.clone(), program, ..JobSpec::default() }.into();
    let (request, submissions) =
        (Request::Submit { id: RandomId::generate(), spec }, world.submissions.clone());
    submissions.lock().insert(name.clone(), None);
    world.visit(host, async move |door| {
        let mut answer = door.ask(request.clone()).await;
        // As a user's script would, if it was left in doubt.
        if let Err(Refusal::Unavailable(why)) = answer {
            answer = door.ask(request).await.map_err(|_| Refusal::Unavailable(why));
        }
        submissions.lock().insert(name, Some(answer));
    });
}

fn work_for(world: &mut World, ms: u64) {
    let end = world.now_ms + ms;
    while world.now_ms < end {
        submit(world);
        let pause = world.random.u64(50..1500);
        world.advance(pause);
    }
}

fn cut(world: &World, ones: &[usize], others: &[usize]) {
    let pairs = ones.iter().flat_map(|&a| others.iter().flat_map(move |&b| [(a, b), (b, a)]));
    world.network.lock().blocked.extend(pairs.filter(|(a, b)| a != b));
}

pub(crate) fn cut_collectors_apart(world: &World) {
    let collectors: Vec<usize> = (0..world.collectors).collect();
    cut(world, &collectors, &collectors);
}

fn heal(world: &mut World) {
    world.network.lock().heal();
    for host in 0..world.hosts.len() {
        world.thaw(host);
        world.start(host);
    }
}

/// Two copies survive the loss of one disk, so a run loses at most one collector's.
fn inflict(world: &mut World, may_wipe: &mut bool) -> String {
    let (all, collectors): (Vec<usize>, Vec<usize>) =
        ((0..world.hosts.len()).collect(), (0..world.collectors).collect());
    let [collector, other] = [(); 2].map(|()| world.random.usize(..world.collectors));
    let (node, host) = (world.random.usize(world.nodes()), world.random.usize(..all.len()));
    let [collector_name, other_name, node_name, host_name] =
        [collector, other, node, host].map(|n| world.hosts[n].name.clone());
    match world.random.u8(..16) {
        0 | 1 => {
            world.crash(collector);
            format!("crash {collector_name}")
        }
        2 => {
            world.crash(node);
            format!("crash {node_name}")
        }
        3 => {
            world.hosts[host].frozen_ms.get_or_insert(0);
            format!("freeze {host_name}")
        }
        4 => {
            let deaf = all.iter().filter(|_| world.random.bool()).map(|&from| (from, host));
            world.network.lock().blocked.extend(deaf);
            format!("make {host_name} deaf to some")
        }
        5 => {
            cut(world, &[collector], &[other]);
            format!("cut {collector_name} from {other_name}")
        }
        6 => {
            let (ones, others): (Vec<usize>, Vec<usize>) =
                all.iter().partition(|_| world.random.bool());
            cut(world, &ones, &others);
            format!("split {ones:?} from {others:?}")
        }
        7 => {
            cut(world, &[host], &all);
            format!("isolate {host_name}")
        }
        8 => {
            let mut network = world.network.lock();
            (network.loss, network.longest_delay_ms) =
                (world.random.f64() * 0.3, world.random.u64(..400));
            format!("lose {:.2} and delay by {} ms", network.loss, network.longest_delay_ms)
        }
        9 => {
            // A collector's is enough to expire every sample, if it were believed.
            let most = if host < world.collectors { 60 * 24 * HOUR_MS } else { HOUR_MS };
            world.hosts[host].skew_ms = world.random.i64(-most..most);
            format!("set the clock of {host_name} off by {} ms", world.hosts[host].skew_ms)
        }
        10 if world.random.bool() => {
            world.wipe(node);
            format!("wipe {node_name}")
        }
        11 | 12 if std::mem::take(may_wipe) => {
            // First it takes samples that it can pass on to nobody.
            cut(world, &[collector], &collectors);
            let ms = world.random.u64(..6000);
            work_for(world, ms);
            world.wipe(collector);
            format!("cut {collector_name} from its peers, and wipe it")
        }
        _ => {
            heal(world);
            "heal".into()
        }
    }
}

pub(crate) fn tell(world: &mut World) {
    checks::await_health(world);
    work_for(world, 1000);
    let mut may_wipe = true;
    for _ in 0..FAULTS {
        let fault = inflict(world, &mut may_wipe);
        tracing::info!(ms = world.now_ms, "==== {fault}");
        let ms = world.random.u64(200..6000);
        work_for(world, ms);
    }
    tracing::info!(ms = world.now_ms, "==== heal for good");
    heal(world);
}
