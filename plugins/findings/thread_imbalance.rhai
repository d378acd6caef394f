// One thread had much more of the parallel work than the others, whose CPUs were left idle.
let team = stacks?.team;
if team == () || load == () { return; }
// With more threads than CPUs, a thread that finishes early leaves no CPU idle.
let cpus = (load.capacity * nodes.len() / max(1, ranks?.count ?? 1)).round();
if team.threads > cpus || team.work_seconds > 0.85 * team.threads * team.run_seconds { return; }
// A thread that shares its CPU takes longer over the same work, or gets less done in the same time.
// So the difference must show both in CPU time and in time taken.
let busiest = team.busiest;
let others = team.others;
if busiest.cpu_seconds < 1.5 * others.cpu_seconds || busiest.work_seconds < 1.5 * others.work_seconds { return; }
let run = max(team.run_seconds, job.elapsed_seconds);
let saved = (busiest.work_seconds - others.work_seconds) * (team.threads - 1) / team.threads;
if saved < 1.0 || saved < 0.2 * run { return; }

let whose = if team.rank == () { "" } else { ` of rank ${team.rank}` };
let rest = if team.threads == 2 { "the other thread" } else { `the other ${team.threads - 1} threads on average` };
#{
    // How a library or someone else's program shares its work is seldom the user's to change.
    severity: if team.is_parallel_code_own { "warning" } else { "hint" },
    message: `Thread ${team.busiest_thread}${whose} did ${duration(busiest.cpu_seconds)} of the parallel work, and ${rest} `
        + `only ${duration(others.cpu_seconds)}.`
        + if team.busiest_place == () { "" } else { ` That work is${within(team.busiest_place)}.` },
    advice: "Share the work evenly, as with OpenMP's schedule(dynamic) or smaller tasks, or use fewer threads. "
        + `Shared evenly, the job would take up to ${percent(saved / run)} less time.`,
    supersedes: if team.is_parallel_code_own { ["serial_on_many_cores", "idle_cpus"] } else { [] },
    evidence: #{ threads: team.threads, busiest_cpu_seconds: busiest.cpu_seconds, others_cpu_seconds: others.cpu_seconds },
    nodes: [team.node],
}
