// Most of the CPUs held went unused. A busy serial job is serial_on_many_cores instead.
let cpu = job.metrics.cpu_used_cores;
let held = nodes.reduce(|sum, node| sum + node.cpus, 0);
if cpu == () || held < 2 || job.elapsed_seconds < 5.0 { return; }
// The metric is for each node, and --cpus is for each task.
let tasks = job.requested.tasks;
let cpus = held / tasks;
let busy = cpu.avg * nodes.len() / tasks;
let most = cpu.max * nodes.len() / tasks;
if busy >= 0.5 * cpus || (cpus > 1 && busy >= 0.5 && most <= 1.25) { return; }
// Threads that are waiting for a CPU are not idle.
if busy + (job.metrics.cpu_waiting_threads?.avg ?? 0.0) * nodes.len() / tasks >= 0.5 * cpus { return; }

let enough = max(1, (most - 0.1).ceiling().to_int());
let peaks = nodes.reduce(|sum, node| sum + (node.metrics.cpu_used_cores?.max ?? 0.0), 0.0);
let needed = max(1, (peaks - 0.1).ceiling().to_int());
#{
    severity: "warning",
    message: `The job kept ${decimal(busy * tasks)} of its ${held} CPUs busy on average.`,
    advice: if enough < cpus {
        `Ask for --cpus ${enough}.`
    } else if needed < tasks && (ranks?.count ?? 0) < tasks {
        `Start all ${tasks} tasks with mpirun or anthill run, or ask for --tasks ${needed}.`
    } else if needed < tasks {
        `The job's tasks have little to do: try --tasks ${needed}.`
    } else {
        "The job needs all of its CPUs only briefly: run the parallel part as a job of its own."
    },
    evidence: #{ cpus_held: held, mean_cpus_busy: busy * tasks, most_cpus_busy_on_a_node: cpu.max },
}
