// A threaded program ran on one thread for so long that a fifth of its CPUs' time went unused.
let team = stacks?.team;
if team == () || load == () { return; }
let cpus = min(team.threads, (load.capacity * nodes.len() / max(1, ranks?.count ?? 1)).round().to_int());
let run = max(team.run_seconds, job.elapsed_seconds);
if cpus < 2 || team.serial_seconds < 2.0 { return; }
let saved = team.serial_seconds * (cpus - 1) / cpus;
if saved < 0.2 * run { return; }

// Serial work in a library, or spread over many functions, is seldom the user's to change.
let is_own = team.own_serial_seconds >= 0.5 * team.serial_seconds;
let who = if team.rank == () { "The job" } else { `Rank ${team.rank}` };
#{
    severity: if is_own { "warning" } else { "hint" },
    message: `${who} ran on only one of its ${team.threads} threads for ${duration(team.serial_seconds)}, `
        + `which is ${percent(team.serial_seconds / run)} of the run.`
        + if team.serial_place == () { "" } else { ` That serial work is chiefly${within(team.serial_place)}.` },
    advice: `Run that part in parallel too, and the job would take up to ${percent(saved / run)} less time. `
        + "Otherwise, run it as a job of its own with one CPU.",
    supersedes: if is_own { ["serial_on_many_cores", "idle_cpus"] } else { [] },
    evidence: #{ threads: team.threads, serial_seconds: team.serial_seconds },
    nodes: [team.node],
}
