// Most of the CPUs held went unused. A busy serial job is serial_on_many_cores instead.
let cpu = job.metrics.cpu_used_cores;
let cpus = job.requested.cpus_per_task;
if cpu == () || cpus < 2 || job.elapsed_seconds < 5.0 { return; }
// The metric is over each node's samples, and --cpus is for each task.
let share = job.requested.nodes.to_float() / job.requested.tasks;
cpu = #{ avg: cpu.avg * share, max: cpu.max * share };
let who = if job.requested.tasks > 1 { "Each task" } else { "The job" };
if cpu.avg >= 0.5 * cpus || (cpu.avg >= 0.5 && cpu.max <= 1.25) { return; }

let enough = max(1, (cpu.max - 0.1).ceiling().to_int());
#{
    severity: "warning",
    message: `${who} kept ${decimal(cpu.avg)} of its ${cpus} CPUs busy on average, `
        + `and ${decimal(cpu.max)} at most.`,
    advice: if enough < cpus {
        `Ask for --cpus ${enough}.`
    } else {
        "It needs them all only briefly: run the parallel part as a job of its own."
    },
}
