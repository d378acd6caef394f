// The job kept within its CPUs, and still had to wait for them, while other work ran beside it.
if load == () || job.elapsed_seconds < 3.0 { return; }
// The share of the run that a node spent waiting for a CPU. The divisor is at least 1, so that the
// share is not overstated for a job that also sleeps.
let share = |node| {
    let waiting = node.metrics.cpu_waiting_threads?.avg ?? 0.0;
    waiting / max(1.0, waiting + (node.metrics.cpu_used_cores?.avg ?? 0.0))
};
let crowded = nodes.filter(|node| {
    let busy = node.metrics.cpu_used_cores?.avg ?? 0.0;
    let waiting = node.metrics.cpu_waiting_threads?.avg ?? 0.0;
    let room = if job.requested.is_unconfined { load.room } else { node.cpus };
    share.call(node) >= 0.25 && busy + waiting < 1.5 * room
        && (node.metrics.others_cpu_used_cores?.avg ?? 0.0) >= max(0.5, 0.5 * min(waiting, busy))
});
if crowded.is_empty() { return; }

// The job's page shows the mean share over all nodes. Use that figure if every node was crowded, so
// that the two agree.
let on_page = if crowded.len() == nodes.len() { stacks?.shares?.cpu_wait };
let lost = on_page ?? share.call(crowded[0]);
if lost < 0.25 { return; }
let others = crowded[0].metrics.others_cpu_used_cores.avg;
let when = longest(series.others_cpu_used_cores?.max ?? [], 0.5, 1e9);
let advice = [`Alone, it would run up to ${decimal(1.0 / max(0.01, 1.0 - lost))} times as fast.`];
if job.lost.owner_seconds > 0.0 {
    let remedy = if job.requested.workstations { "leave out --workstations" } else { "run it elsewhere" };
    advice.push(`On a workstation the owner has priority, so if the job cannot wait, ${remedy}.`);
} else {
    advice.push(#{ raise: #{ exclusive: 1 }, say: "Ask for {option} to keep other jobs away." });
    advice.push("If that other work was not a job, tell the admins.");
}
let names = crowded.map(|node| node.name);
#{
    // Nothing is wrong with the program, so only an extreme delay is worth a warning.
    severity: if lost >= 0.8 { "warning" } else { "hint" },
    message: `The job spent ${percent(lost)} of its time waiting for a CPU on ${hosts(names)}, `
        + `where other work kept ${decimal(others)} CPUs busy.`,
    advice: advice,
    evidence: #{ share_of_time_waiting: lost, others_cpus_busy: others },
    from: if when.seconds > 0 { when.from },
    to: if when.seconds > 0 { when.to },
    nodes: names,
}
