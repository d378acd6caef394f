// The job kept within its own CPUs, and still had to wait for them, while other work ran beside it.
let crowded = nodes.filter(|node| {
    let busy = node.metrics.cpu_used_cores?.avg ?? 0.0;
    let waiting = node.metrics.cpu_waiting_threads?.avg ?? 0.0;
    waiting >= 0.25 * (busy + waiting) && waiting >= 0.2 && busy + waiting < 1.5 * node.cpus
        && (node.metrics.others_cpu_used_cores?.avg ?? 0.0) >= max(0.5, 0.5 * min(waiting, busy))
});
if crowded.is_empty() || job.elapsed_seconds < 3.0 { return; }

let seen = crowded[0].metrics;
let lost = seen.cpu_waiting_threads.avg / (seen.cpu_waiting_threads.avg + seen.cpu_used_cores.avg);
let others = seen.others_cpu_used_cores.avg;
let when = longest(series.others_cpu_used_cores.max, 0.5, 1e9);
let remedy = if job.lost.owner_seconds > 0.0 {
    "On a workstation the owner has priority, so if the job cannot wait, leave out --workstations."
} else {
    "Ask for --exclusive, and if that other work was not a job, tell the admins."
};
let names = crowded.map(|node| node.name);
#{
    severity: "warning",
    message: `The job spent ${percent(lost)} of its time waiting for its own CPUs on ${hosts(names)}, `
        + `where other work kept ${decimal(others)} CPUs busy.`,
    advice: `Alone, it would run up to ${decimal(1.0 / max(0.01, 1.0 - lost))} times as fast. `
        + remedy,
    evidence: #{ share_of_time_waiting: lost, others_cpus_busy: others },
    from: when.from,
    to: when.to,
    nodes: names,
}
