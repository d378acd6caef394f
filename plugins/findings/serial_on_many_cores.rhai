// Several CPUs were held, and one was kept busy.
let cpu = job.metrics.cpu_used_cores;
let cpus = job.requested.cpus_per_task;
if cpu == () || cpus < 2 || job.elapsed_seconds < 5.0 { return; }
// The metric is over each node's samples, and --cpus is for each task.
let share = job.requested.nodes.to_float() / job.requested.tasks;
cpu = #{ avg: cpu.avg * share, max: cpu.max * share };
let who = if job.requested.tasks > 1 { "Each task" } else { "The job" };
if cpu.avg < 0.5 || cpu.max > 1.25 { return; }

#{
    severity: "warning",
    message: `${who} held ${cpus} CPUs and never used more than one at a time.`,
    advice: `Ask for --cpus 1, or tell the program to use ${cpus} threads.`,
}
