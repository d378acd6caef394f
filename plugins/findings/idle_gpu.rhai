// Some of the job's GPUs were hardly used.
let idle = gpus.filter(|gpu| gpu.utilization < 0.05);
if idle.is_empty() || job.elapsed_seconds < 30.0 { return; }

let used = gpus.len() - idle.len();
let names = idle.map(|gpu| gpu.node);
names.sort();
names.dedup();
let advice = if used == 0 {
    "Check that the program was built for GPUs and finds them, or ask for no GPUs."
} else {
    #{
        lower: #{ gpus: (used + nodes.len() - 1) / nodes.len() },
        say: "Ask for {option}, or tell the program to use all of them.",
        otherwise: "Tell the program to use all of them.",
    }
};
#{
    severity: "warning",
    message: `${idle.len()} of the job's ${gpus.len()} GPUs were busy for under 5% of the time.`,
    advice: [advice],
    evidence: #{ gpus: gpus.len(), idle_gpus: idle.len(), utilization: idle[0].utilization },
    nodes: names,
}
