// Some of the job's nodes did nothing while others worked.
let busiest = nodes.reduce(|most, node| max(most, node.metrics.cpu_used_cores?.avg ?? 0.0), 0.0);
if busiest < 0.3 || job.elapsed_seconds < 3.0 { return; }
// A node with no samples is unknown, and one whose threads wait for a CPU is starved. Neither is idle.
let idle = nodes.filter(|node| {
    (node.metrics.cpu_used_cores?.avg ?? busiest) + (node.metrics.cpu_waiting_threads?.avg ?? 0.0) < 0.05 * busiest
}).map(|node| node.name);
if idle.is_empty() { return; }

let working = nodes.len() - idle.len();
let start = `the program on all of them with mpirun or ${if dialect == "slurm" { "srun" } else { "anthill run" }}.`;
#{
    severity: "warning",
    message: `${idle.len()} of the job's ${nodes.len()} nodes did no work: ${hosts(idle)}.`,
    advice: [#{
        lower: #{ nodes: working, tasks: job.requested.tasks * working / nodes.len() },
        say: "Ask for {option}, or start " + start,
        otherwise: "Start " + start,
    }],
    supersedes: ["idle_cpus"],
    evidence: #{ idle_nodes: idle.len(), busiest_node_cpus: busiest },
    nodes: idle,
}
