// The other ranks waited in MPI for a rank that was itself blocked, and not computing.
let late = stacks?.ranks?.latest;
if late == () { return; }
// The delay must show both in the late rank and in the others' wait for it.
let delay = min(late.blocked_seconds - late.others_blocked_seconds, late.others_mpi_seconds - late.mpi_seconds);
if delay < 1.5 || delay < 0.2 * job.elapsed_seconds { return; }

let words = switch late.activity {
    "sleep" => ["slept", "Remove the sleep, or wait for the event itself"],
    "storage" => ["read or wrote files", "Share the I/O among the ranks, or let the others go on meanwhile"],
    "network" => ["waited for the network", "Fetch the data beforehand, or let the other ranks go on meanwhile"],
    "threads" => ["waited for its own threads", "Find out what those threads wait for"],
    _ => ["waited for input or another process", "Do that before the job, or let the other ranks go on meanwhile"],
};
let others = if stacks.ranks.count == 2 { "the other rank" } else { "the other ranks" };
#{
    severity: "warning",
    message: `Rank ${late.rank} on ${late.node} kept ${others} waiting in MPI for ${duration(delay)}, `
        + `while it ${words[0]}${within(late.place)}.`,
    advice: `${words[1]}. The job would take up to ${percent(min(0.99, delay / job.elapsed_seconds))} less time.`,
    supersedes: ["mpi_bound", "idle_node", "idle_cpus"],
    evidence: #{ rank: late.rank, blocked_seconds: late.blocked_seconds, others_mpi_seconds: late.others_mpi_seconds },
    nodes: [late.node],
}
