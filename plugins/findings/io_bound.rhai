// The job's threads waited for storage about as long as they computed, or kept the kernel busy
// with moving data.
let waited = job.time.io_wait_seconds;
let cpu = job.usage.cpu_seconds;
let took = job.elapsed_seconds;
if waited == () || cpu == () || took < 3.0 { return; }
let moved = (job.usage.read_bytes ?? 0) + (job.usage.written_bytes ?? 0);
let copying = if moved / took > 50e6 { job.time.sampled?.kernel_seconds ?? 0.0 } else { 0.0 };
let share = (waited + copying) / max(0.01, waited + cpu + (job.time.cpu_wait_seconds ?? 0.0));
if share < 0.4 || waited + copying < 0.25 * took * nodes.len() { return; }

let tasks = job.requested.tasks;
let enough = max(1, ((job.metrics.cpu_used_cores?.max ?? 1.0) * nodes.len() / tasks - 0.1).ceiling().to_int());
#{
    severity: "warning",
    message: `The job spent ${percent(min(1.0, share))} of its time on I/O, moving ${size(moved / took)} a second.`,
    advice: "Read and write in larger pieces, sync less often, and keep scratch files in $TMPDIR. "
        + `More CPUs will not help: --cpus ${enough} is enough.`,
    evidence: #{ io_wait_seconds: waited, cpu_seconds: cpu, moved_bytes: moved },
}
