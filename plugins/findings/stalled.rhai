// For a long stretch, no node of the job computed, read or wrote anything.

// Ranks that wait in MPI usually spin, so their stall does not show in the CPU time. With a sleeping
// thread beside them, it is not known to be a deadlock.
let stall = stacks?.stall;
if stall != () && stall.has_sleeper && job.state != "completed" && stall.nodes >= nodes.len()
    && stall.seconds >= if job.state == "timeout" { 10.0 } else { 60.0 } {
    let waits = "";
    for group in stall.groups {
        let noun = if group.are_ranks { "Rank" } else { "Thread" };
        waits += ` ${noun}${if group.count > 1 { "s" } else { "" }} ${group.numbers} waited${within(group.place)}.`;
    }
    return #{
        severity: if job.state == "timeout" { "critical" } else { "warning" },
        message: `For ${duration(stall.seconds)}${if job.state == "timeout" { ", until its time limit," } else { "" }} `
            + `every rank waited in MPI, while another of the program's threads slept.${waits}`,
        advice: "Unless the sleeping thread sends what the ranks wait for, or their calls move a great deal of data, this is a deadlock. "
            + "Check the order of the calls, and their ranks and tags.",
        supersedes: ["out_of_time", "waiting_rank", "rank_imbalance", "mpi_bound"],
        evidence: #{ idle_seconds: stall.seconds, elapsed_seconds: job.elapsed_seconds },
        from: stall.from,
        to: stall.to,
    };
}

let cpu = series.cpu_used_cores?.max;
if cpu == () { return; }
let above = |line, level| (line?.max ?? []).filter(|point| point[1] > level).map(|point| point[0]);
// Count threads that wait for a CPU as active, since they are starved and not stuck.
let active = above.call(series.cpu_waiting_threads, 0.5)
    + above.call(series.io_read_bytes_per_second, 100e3)
    + above.call(series.io_written_bytes_per_second, 100e3);
let quiet = longest(cpu.filter(|point| point[0] !in active), 0.0, 0.03);
quiet.seconds = min(quiet.seconds, job.elapsed_seconds.to_int());
if quiet.seconds < 10 || quiet.seconds < min(1800.0, 0.3 * job.elapsed_seconds) { return; }
if gpus.some(|gpu| gpu.utilization > 0.05) { return; }

// The job's longest wait explains the stall only if it is about as long.
let wait = stacks?.wait;
if wait != () && (wait.seconds < 0.7 * quiet.seconds || wait.seconds > 2.0 * quiet.seconds) { wait = (); }
let is_serving = stacks?.wait?.is_serving ?? false;
let activity = wait?.activity ?? if (job.time.io_wait_seconds ?? 0.0) > 0.5 * quiet.seconds { "storage" } else { "" };
// Many brief file operations use little CPU and move little data, but they are progress.
if activity == "storage" && stacks != () {
    let share = max(stacks.opens?.share ?? 0.0, stacks.small_io?.share ?? 0.0);
    let count = max(stacks.opens?.count ?? 0.0, (stacks.small_io?.reads ?? 0.0) + (stacks.small_io?.writes ?? 0.0));
    if share >= 0.5 * stacks.shares.storage && share * job.elapsed_seconds < 0.1 * count { return; }
}
let advice = [if is_serving {
    // An idle server and a client that gets no answer wait in the same event loop.
    "It was waiting for a request or an answer. If it is an idle server, end it when it is not needed, to free its resources. "
        + "Otherwise, look for a server that does not answer."
} else {
    switch activity {
        "storage" => "It was waiting for a file system, so tell the admins.",
        "network" => "It was waiting for the network: look for a server that does not answer.",
        "sleep" => "It was asleep. If it waits for something, submit the work when that is ready instead.",
        "threads" => "Its threads were waiting for each other: look for a deadlock.",
        "processes" => "It was waiting for input or for another process: look for a prompt, or a pipe that nothing writes to.",
        _ => "Unless it was meant to wait, look for a deadlock, a prompt, or a server that does not answer.",
    }
}];
// Say that more time would not help only if the stall lasted until the time limit. Allow a short
// gap, since stopping a job uses some CPU, which may show in the last point.
let went_on = cpu[-1][0] + cpu[-1][2] - quiet.to;
let was_stopped = job.state == "timeout" && went_on <= max(2.0, 0.04 * job.elapsed_seconds);
if was_stopped && !is_serving && activity != "sleep" {
    advice.push("More time is unlikely to help.");
}
#{
    severity: if was_stopped { "critical" } else if is_serving && quiet.seconds < 1800 { "hint" } else { "warning" },
    message: `The job did nothing for ${duration(quiet.seconds)}${if was_stopped { ", until its time limit" } else { "" }}: `
        + "it used no CPU, and moved no data."
        + if wait?.place == () { "" } else { ` It waited${within(wait.place)}.` },
    advice: advice,
    supersedes: (if was_stopped { ["out_of_time"] } else { [] }) + (if is_serving { ["idle_cpus"] } else { [] })
        + if activity == "storage" { ["many_files", "small_io"] } else { [] },
    evidence: #{ idle_seconds: quiet.seconds, elapsed_seconds: job.elapsed_seconds },
    from: quiet.from,
    to: quiet.to,
}
