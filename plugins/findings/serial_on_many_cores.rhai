// Each task held several CPUs, and kept one busy.
let cpu = job.metrics.cpu_used_cores;
if cpu == () || job.elapsed_seconds < 5.0 { return; }
// The metric is for each node, and --cpus is for each task.
let tasks = job.requested.tasks;
let cpus = nodes.reduce(|sum, node| sum + node.cpus, 0) / tasks;
let busy = cpu.avg * nodes.len() / tasks;
let most = cpu.max * nodes.len() / tasks;
if cpus < 2 || busy < 0.5 || most > 1.25 { return; }
// Threads that are waiting for a CPU are not serial.
if (job.metrics.cpu_waiting_threads?.avg ?? 0.0) * nodes.len() / tasks > 0.7 { return; }

let who = if tasks > 1 { "Each task" } else { "The job" };
#{
    severity: "warning",
    message: `${who} held ${cpus} CPUs and never used more than one at a time.`,
    advice: `Ask for --cpus 1, or tell the program to use ${cpus} threads.`,
    evidence: #{ cpus_per_task: cpus, mean_cpus_busy: busy, most_cpus_busy: most },
}
