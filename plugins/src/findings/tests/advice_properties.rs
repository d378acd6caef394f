//! Generates clusters and jobs, reads the advice as a user would, and submits what it says.

use anthill_protocol::config::rules::{Limits, Partition, RuleChange};
use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::node::Inventory;
use anthill_protocol::units::{parse_size, parse_time_limit};
use anthill_protocol::{Name, RandomId, Revision, User};
use anthill_scheduler::{Event, EventStamp, Scheduler, Submission};
use fastrand::Rng;
use jiff::Timestamp;

use super::*;

const GIB: u64 = 1 << 30;

fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

fn node_name(number: u32) -> Name {
    format!("n{number}").parse().unwrap()
}

fn user() -> User {
    User { name: "u1".into(), uid: 1000 }
}

fn cluster(rng: &mut Rng) -> Scheduler {
    let partition = Partition {
        is_default: true,
        max_time_seconds: pick(rng, &[None, Some(60), Some(90), Some(5400), Some(86_400)]),
        max_nodes: pick(rng, &[None, None, Some(2)]),
        max_cpus: pick(rng, &[None, None, Some(12)]),
        ..Partition::default()
    };
    let limits = Limits { max_cpus: pick(rng, &[None, None, Some(8)]), ..Limits::default() };
    let mut events = vec![
        Event::Rule(RuleChange::Partition("default".into(), Some(partition))),
        Event::Rule(RuleChange::User("u1".into(), Some(limits))),
    ];
    events.extend((0..rng.u32(1..=4)).map(|number| {
        let inventory = Inventory {
            disk: RandomId(number.into()),
            offered_cpus: pick(rng, &[2, 8, 16]),
            offered_memory_bytes: pick(rng, &[3 * GIB, 8 * GIB + 12_345, 64 * GIB]),
            gpus: pick(rng, &[0, 4]),
            ..Inventory::default()
        };
        Event::Joined {
            node: node_name(number),
            inventory: inventory.into(),
            is_workstation: false,
        }
    }));
    let mut scheduler = Scheduler::default();
    for (index, event) in (1..).zip(events) {
        let stamp =
            EventStamp { revision: Revision { epoch: 0, index }, at: Timestamp::UNIX_EPOCH };
        scheduler.apply(stamp, event).0.unwrap();
    }
    scheduler
}

fn is_accepted(scheduler: &Scheduler, request: &Resources) -> bool {
    let program = Program { arguments: vec!["true".into()], ..Program::default() };
    let spec =
        JobSpec { resources: request.clone(), program: program.into(), ..JobSpec::default() };
    scheduler.check_submission(&Submission::new(RandomId(1), user(), spec)).is_ok()
}

fn request(rng: &mut Rng) -> Resources {
    let memory = pick(rng, &[None, Some(GIB / 4), Some(2 * GIB), Some(8 * GIB)]);
    let is_per_cpu = rng.u8(..3) == 0;
    Resources {
        nodes: pick(rng, &[None, None, Some(1), Some(2), Some(3)]),
        tasks: pick(rng, &[None, None, Some(2), Some(3), Some(4)]),
        cpus: pick(rng, &[None, Some(1), Some(2), Some(4), Some(8)]),
        memory_bytes: memory.filter(|_| !is_per_cpu),
        memory_per_cpu_bytes: memory.filter(|_| is_per_cpu),
        gpus: pick(rng, &[0, 0, 2]),
        time_seconds: Some(pick(rng, &[30, 60, 3600, 86_400])),
        exclusive: rng.u8(..6) == 0,
        slurm: rng.bool().then(Box::default),
        ..Resources::default()
    }
}

/// The facts of a run of `request`, which usually has several faults.
fn run(rng: &mut Rng, request: &Resources) -> Facts {
    let tasks = request.counted_tasks();
    let nodes = request.nodes.unwrap_or(1);
    let cpus = tasks.div_ceil(nodes) * request.counted_cpus();
    let memory = request.memory_per_cpu_bytes.map(|each| each * u64::from(cpus));
    let memory = memory.or(request.memory_bytes);
    let peak = memory.unwrap_or(2 * GIB) / pick(rng, &[1, 3, 20]);
    let seconds = request.time_seconds.unwrap() / pick(rng, &[1, 5]);
    let held = f64::from(cpus);
    let busy = pick(rng, &[0.1, 1.0, 0.4 * held, held]);
    let mut facts = facts(&[
        ("/state", json!(pick(rng, &["completed", "completed", "timeout", "out_of_memory"]))),
        ("/elapsed_seconds", json!(seconds)),
        ("/usage", json!({"memory_peak_bytes": peak, "cpu_seconds": busy * seconds as f64})),
        ("/time", json!({"io_wait_seconds": seconds * pick(rng, &[0, 0, 0, 9])})),
        cpu_metrics(busy, pick(rng, &[0.0, 0.0, 0.6, 5.0 * held]), pick(rng, &[0.0, 2.0])),
        ("/requested/nodes", json!(nodes)),
        ("/requested/tasks", json!(tasks)),
        ("/requested/cpus_per_task", json!(request.counted_cpus())),
        ("/requested/is_unconfined", json!(request.cpus.is_none() && !request.exclusive)),
        ("/requested/memory_bytes", json!(memory)),
        ("/requested/time_seconds", json!(request.time_seconds)),
        ("/requested/exclusive", json!(request.exclusive)),
        ("/requested/slurm", json!(request.slurm)),
    ]);
    let metrics = facts.nodes.remove(0).metrics;
    for number in 0..nodes {
        let is_idle = number > 0 && rng.u8(..3) == 0;
        let mut metrics = metrics.clone();
        metrics.values_mut().filter(|_| is_idle).for_each(|metric| metric.avg = 0.0);
        facts.nodes.push(NodeFacts { name: node_name(number), cpus, metrics });
        facts.gpus.extend((0..request.gpus).map(|gpu| GpuFacts {
            name: gpu.to_string(),
            node: node_name(number),
            utilization: pick(rng, &[0.0, 0.9]),
        }));
    }
    if rng.u8(..3) == 0 {
        let points = (1..=10).map(|n| (n * seconds as i64 / 10, (n as u64 * peak / 10) as f64, 1));
        facts.series.insert("memory_used_bytes".into(), highest(points.collect()));
    }
    if rng.u8(..3) == 0 {
        facts.job.analysis.as_mut().unwrap().mpi = serde_json::from_value(json!("mpich")).unwrap();
        let rank =
            json!({"rank": 0, "node": "n0", "time": {}, "cpu_seconds": 9, "mpi_fraction": 0.9});
        let count = pick(rng, &[0, tasks as usize]);
        facts.ranks = RankFacts::of(&vec![serde_json::from_value(rank).unwrap(); count]);
    }
    Facts { request: request.clone().into(), ..facts }
}

/// The options that advice tells the user to add, each with the word after it.
fn options(advice: &str) -> Vec<(&str, &str)> {
    let words: Vec<&str> =
        advice.split(' ').map(|word| word.trim_end_matches([',', '.'])).collect();
    let named = words.windows(3).filter(|some| some[1].starts_with("--") && some[0] != "out");
    // `--mpi` says how to launch, and is no part of the request.
    let named = named.filter(|some| !some[1].starts_with("--mpi="));
    named.map(|some| (some[1], some[2])).collect()
}

fn add_option(request: &mut Resources, (name, value): (&str, &str)) {
    let is_slurm = request.slurm.is_some();
    match (name, is_slurm) {
        ("--nodes", _) => request.nodes = value.parse().ok(),
        ("--tasks", false) | ("--ntasks", true) => request.tasks = value.parse().ok(),
        ("--cpus", false) | ("--cpus-per-task", true) => request.cpus = value.parse().ok(),
        ("--gpus", false) | ("--gpus-per-node", true) => request.gpus = value.parse().unwrap(),
        ("--mem", _) => request.memory_bytes = parse_size(value).ok(),
        ("--mem-per-cpu", _) => request.memory_per_cpu_bytes = parse_size(value).ok(),
        ("--time", _) if value.contains(':') == is_slurm => {
            let unit = if is_slurm { 60 } else { 1 };
            request.time_seconds = parse_time_limit(value).ok().map(|it| it.next_multiple_of(unit));
        }
        ("--exclusive", _) => request.exclusive = true,
        _ => panic!("{name} {value} is not in the job's dialect"),
    }
}

#[test]
fn advice_is_accepted_changes_the_request_and_gives_each_option_one_value() {
    let mut seen = BTreeMap::<String, u32>::new();
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let scheduler = Arc::new(cluster(rng));
        let mut requests = std::iter::repeat_with(|| request(rng));
        let request = requests.find(|one| is_accepted(&scheduler, one)).unwrap();
        let asked = scheduler.clone();
        let admission: Admission = Arc::new(move |one| asked.would_admit(&user(), one));
        let found = findings(&Facts { admission: Some(admission), ..run(rng, &request) });

        let mut together = request.clone();
        let mut advised = Vec::new();
        for finding in &found {
            let mut alone = request.clone();
            for option in options(&finding.advice) {
                let before = alone.clone();
                add_option(&mut alone, option);
                add_option(&mut together, option);
                assert!(alone != before, "seed {seed}: {option:?} changes nothing");
                assert!(!advised.contains(&option.0), "seed {seed}: {found:?}");
                advised.push(option.0);
                *seen.entry(option.0.into()).or_default() += 1;
            }
            assert!(is_accepted(&scheduler, &alone), "seed {seed}: {finding:?}");
        }
        assert!(is_accepted(&scheduler, &together), "seed {seed}: {found:?}");
    }
    assert_eq!(seen.len(), 11, "not every option was advised: {seen:?}");
}
