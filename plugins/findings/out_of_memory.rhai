// The job was killed for lack of memory. If its own use was the cause, how much it needed is
// unknown, so the advice is to ask for twice as much.
if job.state != "out_of_memory" { return; }

let limit = job.requested.memory_bytes;
let peak = job.usage.memory_peak_bytes;
let short = job.killed_below_limit_on;
if limit != () && !short.is_empty() {
    return #{
        severity: "critical",
        message: `Memory ran out on ${hosts(short)}, and the kernel killed part of the job, `
            + `though it was below its limit of ${size(limit)}.`,
        advice: [
            "Run it again as it is. If this recurs, ask an admin what else uses that memory.",
            #{ raise: #{ exclusive: 1 }, say: "With {option}, no other job shares its nodes." },
        ],
        supersedes: ["memory_growth"],
        evidence: #{ limit_bytes: limit, peak_bytes: peak },
        nodes: short,
    };
}
let advice = if limit == () && peak == () {
    "Request the memory that the job needs with --mem, so that it waits for a node with room."
} else {
    #{
        raise: #{ memory: 2.0 * (limit ?? peak) },
        say: if limit == () {
            "Request the memory that the job needs, so that it waits for a node with room: try {option}."
        } else {
            "The job needs more memory than that: try {option}."
        },
        otherwise: "No node that it may use has more memory. Have it hold less data at once, or spread the data over more nodes.",
    }
};
let fullest = job.allocation.filter(|share| share.usage.memory_peak_bytes == peak);
#{
    severity: "critical",
    message: if limit == () {
        "The node ran out of memory, and the kernel killed part of the job."
    } else {
        `The job was killed when it reached its memory limit of ${size(limit)}.`
    },
    advice: [advice],
    evidence: #{ limit_bytes: limit, peak_bytes: peak },
    nodes: if fullest.is_empty() { job.nodes } else { fullest.map(|share| share.node) },
}
