// The job was stopped at its time limit. How long it needed is unknown, so the advice is to double
// the limit.
let limit = job.requested.time_seconds;
if job.state != "timeout" || limit == () || job.elapsed_seconds < limit - 1.0 && job.requested.reservation != () { return; }

#{
    severity: "critical",
    message: `The job was stopped at its time limit of ${duration(limit)}.`,
    advice: [#{
        raise: #{ time: 2.0 * limit },
        say: "If it was still making progress, try {option}.",
        otherwise: "No longer limit is allowed where it ran. Have it save its state and go on in another job, "
            + "or look for a partition with a longer limit.",
    }],
    evidence: #{ limit_seconds: limit },
}
