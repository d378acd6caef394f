// For a long stretch, no node of the job computed, read or wrote anything.
let cpu = series.cpu_used_cores?.max;
if cpu == () { return; }
let above = |line, level| (line?.max ?? []).filter(|point| point[1] > level).map(|point| point[0]);
// Threads that wait for a CPU are starved, and not stuck.
let active = above.call(series.cpu_waiting_threads, 0.5)
    + above.call(series.io_read_bytes_per_second, 100e3)
    + above.call(series.io_written_bytes_per_second, 100e3);
let quiet = longest(cpu.filter(|point| point[0] !in active), 0.0, 0.03);
quiet.seconds = min(quiet.seconds, job.elapsed_seconds.to_int());
if quiet.seconds < 10 || quiet.seconds < min(1800.0, 0.3 * job.elapsed_seconds) { return; }
if gpus.some(|gpu| gpu.utilization > 0.05) { return; }

let worked = max(0.0, job.elapsed_seconds - quiet.seconds);
let on_storage = (job.time.io_wait_seconds ?? 0.0) > 0.5 * quiet.seconds;
let cause = if on_storage {
    "It was waiting for a file system, so tell the admins."
} else {
    "Look for a deadlock, a prompt, or a server that does not answer."
};
#{
    severity: "warning",
    message: `The job did nothing for ${duration(quiet.seconds)}: it used no CPU, and moved no data.`,
    advice: `${cause} With ${time_option(max(60.0, 1.5 * worked))}, a stuck run would end sooner.`,
    evidence: #{ idle_seconds: quiet.seconds, elapsed_seconds: job.elapsed_seconds },
    from: quiet.from,
    to: quiet.to,
}
