// For a long stretch, no node of the job computed, read or wrote anything.
let cpu = series.cpu_used_cores?.max;
if cpu == () { return; }
let quiet = longest(cpu, 0.0, 0.03);
if quiet.seconds < 10 || quiet.seconds < min(1800.0, 0.3 * job.elapsed_seconds) { return; }
let is_inside = |point| point[0] >= quiet.from && point[0] < quiet.to;
for line in [series.io_read_bytes_per_second?.max, series.io_written_bytes_per_second?.max] {
    if (line ?? []).some(|point| is_inside.call(point) && point[1] > 100e3) { return; }
}
// Threads that wait for a CPU are starved, and not stuck.
if (series.cpu_waiting_threads?.max ?? []).some(|point| is_inside.call(point) && point[1] > 0.5) { return; }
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
