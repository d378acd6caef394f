// Some of the job's nodes did nothing while others worked.
let load = |node| node.metrics.cpu_used_cores?.avg;
let loads = nodes.map(|node| load.call(node) ?? 0.0);
let busiest = loads.reduce(|most, one| max(most, one), 0.0);
if busiest < 0.3 || job.elapsed_seconds < 3.0 { return; }
// A node with no samples is unknown, and not idle.
let idle = nodes.filter(|node| (load.call(node) ?? busiest) < 0.05 * busiest).map(|node| node.name);
if idle.is_empty() { return; }

#{
    severity: "warning",
    message: `${idle.len()} of the job's ${nodes.len()} nodes did no work: ${hosts(idle)}.`,
    advice: `Ask for --nodes ${nodes.len() - idle.len()}, or start the program on all of them `
        + "with mpirun or anthill run.",
    evidence: #{ idle_nodes: idle.len(), busiest_node_cpus: busiest },
    nodes: idle,
}
