// The job was stopped at its time limit. What it needed is unknown, so the advice is to double.
let limit = job.requested.time_seconds;
if job.state != "timeout" || limit == () || job.elapsed_seconds < limit - 1.0 && job.requested.reservation != () { return; }

#{
    severity: "critical",
    message: `The job was stopped at its time limit of ${duration(limit)}.`,
    advice: `If it was still making progress, try ${time_option(2.0 * limit)}.`,
    evidence: #{ limit_seconds: limit },
}
