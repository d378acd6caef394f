// The job's ranks or threads all wait for each other, and did so until the job was stopped.
let stall = stacks?.stall;
if stall == () || stall.has_sleeper || job.state == "completed" || stall.nodes < nodes.len() { return; }
// Wait longer before reporting calls that match, such as one collective on every rank. They may
// just be moving a great deal of data.
let least = if stall.may_be_transfer { 60.0 } else if job.state == "timeout" { 4.0 } else { 9.0 };
if stall.seconds < least { return; }

let has_ended = job.ended_at != ();
let waits = "";
for group in stall.groups {
    let noun = if group.are_ranks { "Rank" } else { "Thread" };
    let verb = if has_ended { "waited" } else if group.count == 1 { "waits" } else { "wait" };
    let what = if !group.is_mpi { " for a lock" } else if group.place == () { " in MPI" } else { "" };
    waits += ` ${noun}${if group.count > 1 { "s" } else { "" }} ${group.numbers} ${verb}${what}${within(group.place)}.`;
}
if stall.more_groups > 0 { waits += " Others wait elsewhere."; }
let opening = if job.state == "timeout" {
    "The job was deadlocked when it reached its time limit"
} else if has_ended {
    "The job was deadlocked when it ended"
} else {
    "The job seems to be deadlocked"
};
let remedy = if stall.may_be_transfer {
    "Unless these calls move a great deal of data, check that their ranks, tags and communicators match."
} else if stall.is_mpi {
    "Each rank waits for a call that no other rank has made. Check the order of these calls and their ranks and tags, "
        + "and exchange data with MPI_Sendrecv or non-blocking calls."
} else {
    "Have every thread take its locks in the same order, and release each lock on every path."
};
#{
    severity: if has_ended { "critical" } else { "warning" },
    message: `${opening}: it made no progress for ${duration(stall.seconds)}.${waits}`,
    advice: [remedy, if has_ended { "More time will not help." } else { "Until it is cancelled, it holds its resources." }],
    supersedes: [
        "out_of_time", "stalled", "waiting_rank", "rank_imbalance", "mpi_bound", "thread_imbalance", "serial_phase",
        "idle_node", "idle_cpus", "idle_gpu", "serial_on_many_cores", "noisy_neighbour", "oversubscribed",
        "slower_than_usual",
    ],
    evidence: #{ stalled_seconds: stall.seconds },
    from: stall.from,
    to: stall.to,
}
