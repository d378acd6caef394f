// Far more threads wanted to run than the job had CPUs.
let cpu = job.metrics.cpu_used_cores;
let waiting = job.metrics.cpu_waiting_threads;
if cpu == () || waiting == () || job.elapsed_seconds < 3.0 { return; }
let held = nodes.reduce(|sum, node| sum + node.cpus, 0).to_float() / nodes.len();
let runnable = cpu.avg + waiting.avg;
if runnable < 1.5 * max(held, cpu.avg) || waiting.avg < 0.5 { return; }

let tasks = job.requested.tasks.to_float() / nodes.len();
let cpus = max(1, (held / tasks).to_int());
#{
    severity: "warning",
    message: `On average ${decimal(runnable)} threads wanted to run on a node where the job had `
        + `room for ${held.to_int()}, so they spent ${percent(waiting.avg / runnable)} of that time waiting for a CPU.`,
    advice: `Ask for --cpus ${(runnable / tasks).round().to_int()}, or have each task limit its threads to ${cpus}, `
        + `as with OMP_NUM_THREADS=${cpus} or -j${cpus}.`,
    evidence: #{ cpus_per_node: held, mean_cpus_busy: cpu.avg, mean_threads_waiting: waiting.avg },
}
