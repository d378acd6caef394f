// Most of the job's CPUs went unused. A thread that waits for a CPU counts as using one.
let held = nodes.reduce(|sum, node| sum + node.cpus, 0);
if load == () || held < 2 || job.elapsed_seconds < 5.0 { return; }
if load.wanted * nodes.len() >= 0.5 * held { return; }

// Convert the load, which is per node, to a value for --cpus, which is per task.
let tasks = job.requested.tasks;
let enough = max(1, (load.most_wanted * nodes.len() / tasks - 0.25).ceiling().to_int());
let peaks = nodes.reduce(|sum, node| sum + (node.metrics.cpu_used_cores?.max ?? 0.0), 0.0);
let needed = max(1, (max(peaks, load.wanted * nodes.len()) - 0.1).ceiling().to_int());
let advice = if enough < held / tasks && job.requested.exclusive {
    "Leave out --exclusive, so that other jobs can use the rest."
} else if enough < held / tasks {
    #{ lower: #{ cpus: enough }, say: "Ask for {option}.", otherwise: "Ask for fewer CPUs." }
} else if needed < tasks && (ranks?.count ?? 0) < tasks {
    let start = `Start all ${tasks} tasks with mpirun or ${if dialect == "slurm" { "srun" } else { "anthill run" }}`;
    #{ lower: #{ tasks: needed }, say: start + ", or ask for {option}.", otherwise: start + "." }
} else if needed < tasks {
    #{ lower: #{ tasks: needed }, say: "The job's tasks have little to do: try {option}." }
} else {
    "The job needs all of its CPUs only briefly: run the parallel part as a job of its own."
};
#{
    severity: "warning",
    message: `The job kept ${decimal(load.busy * nodes.len())} of its ${held} CPUs busy on average.`,
    advice: [advice],
    evidence: #{
        cpus_held: held,
        mean_cpus_busy: load.busy * nodes.len(),
        most_cpus_busy_on_a_node: job.metrics.cpu_used_cores.max,
    },
}
