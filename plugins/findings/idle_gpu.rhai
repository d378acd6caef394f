// Some of the job's GPUs were hardly used.
let idle = gpus.filter(|gpu| gpu.utilization < 0.05);
if idle.is_empty() || job.elapsed_seconds < 30.0 { return; }

let used = gpus.len() - idle.len();
let names = idle.map(|gpu| gpu.node);
names.sort();
names.dedup();
#{
    severity: "warning",
    message: `${idle.len()} of the job's ${gpus.len()} GPUs were busy for under 5% of the time.`,
    advice: if used == 0 {
        "Check that the program was built for GPUs and finds them, or ask for --gpus 0."
    } else {
        `Ask for --gpus ${(used + nodes.len() - 1) / nodes.len()}, or tell the program to use all of them.`
    },
    evidence: #{ gpus: gpus.len(), idle_gpus: idle.len(), utilization: idle[0].utilization },
    nodes: names,
}
