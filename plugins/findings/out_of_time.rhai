// The job was stopped at its time limit. How long it needed is unknown, so the advice is to double
// the limit, unless the job was stuck.
let limit = job.requested.time_seconds;
if job.state != "timeout" || limit == () || job.elapsed_seconds < limit - 1.0 && job.requested.reservation != () { return; }

let stopped = `The job was stopped at its time limit of ${duration(limit)}.`;
// Ranks may have been stuck for too short a time to be sure of a deadlock.
let stall = stacks?.stall;
let least = max(4.0, min(10.0, 0.1 * job.elapsed_seconds));
if stall != () && stall.is_mpi && !stall.has_sleeper && stall.nodes >= nodes.len() && stall.seconds >= least {
    return #{
        severity: "critical",
        message: `${stopped} It had made no progress for ${duration(stall.seconds)}, and was waiting${within(stall.groups[0].place)}.`,
        advice: "Unless its MPI calls were moving a great deal of data, it was deadlocked, and more time will not help. "
            + "Check that their ranks, tags and communicators match.",
        supersedes: ["mpi_bound"],
        evidence: #{ limit_seconds: limit, stalled_seconds: stall.seconds },
    };
}
#{
    severity: "critical",
    message: stopped,
    advice: [#{
        raise: #{ time: 2.0 * limit },
        say: "If it was still making progress, try {option}.",
        otherwise: "No longer limit is allowed where it ran. Have it save its state and go on in another job, "
            + "or look for a partition with a longer limit.",
    }],
    evidence: #{ limit_seconds: limit },
}
