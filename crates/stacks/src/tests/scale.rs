//! The size, speed and accuracy of a wide, long job's profile.

use std::collections::BTreeSet;
use std::time::Duration;

use anthill_protocol::api::stacks::TreeSize;
use anthill_protocol::job::stacks::Activity::*;

use super::*;

/// This thread's time on a CPU, which a busy machine does not stretch.
fn cpu_time() -> Duration {
    // Yielding makes the kernel bring the figure up to date.
    std::thread::yield_now();
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(text.split(' ').next().unwrap().parse().unwrap())
}

/// Stacks that branch as a large program's do, with a few hot ones and a long tail.
fn program() -> Vec<Vec<Frame>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let names: Vec<String> = (0..1_500)
        .map(|_| format!("{:x}Solver_update_{:x}", u32::from(rng.u8(..)) * 40_503, rng.u32(..)))
        .collect();
    let mut stacks = vec![vec![frame("main:1")]];
    for _ in 0..5_000 {
        let mut stack = stacks[rng.usize(..stacks.len())].clone();
        stack.truncate(30);
        for _ in 0..rng.usize(1..4) {
            let function = (rng.f64().powi(2) * 1_500.0) as usize;
            stack.push(frame(&format!("{}:{}", names[function], function + rng.usize(..6))));
        }
        stacks.push(stack);
    }
    stacks
}

#[test]
#[ignore = "takes minutes unless this crate is optimised"]
fn a_day_on_1024_ranks_is_small_quick_and_accurate() {
    let program = program();
    let frames = Vec::from_iter(program.iter().flatten().collect::<BTreeSet<_>>());
    let index_of = |frame: &Frame| frames.binary_search(&frame).unwrap();
    let numbered =
        Vec::from_iter(program.iter().map(|stack| Vec::from_iter(stack.iter().map(index_of))));
    let mut worst = [0.0; 2];
    for node_count in [1_024, 64, 8] {
        let ranks = 1_024 / node_count;
        let mut rng = fastrand::Rng::with_seed(2);
        let mut first_rank = vec![0.0; program.len()];
        let mut whole_job = vec![0.0; program.len()];
        let mut recording = Duration::ZERO;
        let mut encoding = Duration::ZERO;
        let nodes = Vec::from_iter((0..node_count).map(|node| {
            let mut run = Run::on(&format!("n{node}"), node_count as usize);
            let threads = Vec::from_iter((0..ranks).map(|rank| {
                [0, 1, 2].map(|thread| run.thread(Some(node * ranks + rank), "a.out", thread))
            }));
            let ids = Vec::from_iter(frames.iter().map(|&frame| run.recorder.frame(frame.clone())));
            let stacks = Vec::from_iter(
                numbered.iter().map(|stack| Vec::from_iter(stack.iter().map(|&index| ids[index]))),
            );
            let waits = ["main:2;MPI_Allreduce", "libc!epoll_wait"].map(|text| run.stack(text));
            let started = cpu_time();
            // An interval stands for ten minutes, so that the test is short.
            for _ in 0..144 {
                for (rank, &[main, first, second]) in threads.iter().enumerate() {
                    for _ in 0..80 {
                        let index = (rng.f64().powi(2) * 5_000_f64.ln()).exp() as usize;
                        let seconds = 5.0 + rng.f64();
                        run.recorder.add(sample(main, &stacks[index], Computing, seconds));
                        whole_job[index] += seconds;
                        first_rank[index] += if node == 0 && rank == 0 { seconds } else { 0.0 };
                    }
                    run.recorder.add(sample(main, &waits[0], Mpi, 150.0 + rng.f64()));
                    run.recorder.add(sample(main, &stacks[1], CpuWait, 9.0 + rng.f64()));
                    for helper in [first, second] {
                        run.recorder.add(sample(helper, &waits[1], Network, 600.0));
                    }
                }
                run.advance(600.0);
            }
            recording += cpu_time() - started;
            let started = cpu_time();
            let bytes = run.recorder.encode(&[], &[]);
            encoding += cpu_time() - started;
            bytes
        }));
        let node_bytes: usize = nodes.iter().map(Vec::len).sum();
        let started = cpu_time();
        let merged = StackProfile::merge(
            nodes.iter().map(|bytes| StackProfile::decode_node(bytes).unwrap()),
        );
        let merging = cpu_time() - started;
        let bytes = merged.encode();
        let started = cpu_time();
        crate::encoding::unpack(&bytes, crate::tables::Limits::JOB).unwrap();
        println!("{:?} of the decoding is decompression", cpu_time() - started);
        let started = cpu_time();
        let profile = StackProfile::decode(&bytes).unwrap();
        let decoding = cpu_time() - started;
        let report = profile.report(&StackSelection { tree: TreeSize::Pruned, ..cpu() }, &[]);
        let reading = cpu_time() - started;
        let rank = profile.report(&StackSelection { rank: Some(0), ..cpu() }, &[]);
        let errors =
            [worst_error(&report, &program, &whole_job), worst_error(&rank, &program, &first_rank)];
        println!(
            "{node_count} nodes: {node_bytes} bytes by node, {} merged, {} in memory; {:.0} s a step; {:?} a sample; \
             {:?} to encode a node, {merging:?} to merge, {decoding:?} to decode, {reading:?} with a report; errors {errors:.4?}",
            bytes.len(),
            profile.memory_bytes(),
            report.resolution_seconds,
            recording / (1_024 * 144 * 84),
            encoding / node_count,
        );
        assert_same(report.wall_time.total(), 86_400.0);
        assert!(node_bytes < 20_000_000 && bytes.len() < 20_000_000);
        worst = [0, 1].map(|index| errors[index].max(worst[index]));
    }
    assert!(worst[0] < 0.002 && worst[1] < 0.01, "{worst:?}");
}

/// The largest error in a function's self or total share.
fn worst_error(report: &StackReport, program: &[Vec<Frame>], stack_seconds: &[f64]) -> f64 {
    let rows =
        report.functions.iter().filter(|row| row.code != CodeKind::Mpi && row.name != "main");
    let errors = rows.map(|row| {
        let sum = |has: &dyn Fn(&[Frame]) -> bool| -> f64 {
            program
                .iter()
                .zip(stack_seconds)
                .filter(|(stack, _)| has(stack))
                .map(|(_, time)| time)
                .sum()
        };
        let own = sum(&|stack| stack[stack.len() - 1].name == row.name);
        let total = sum(&|stack| stack.iter().any(|frame| frame.name == row.name));
        (own - row.self_seconds).abs().max((total - row.total_seconds).abs()) / report.total_seconds
    });
    errors.fold(0.0, f64::max)
}
