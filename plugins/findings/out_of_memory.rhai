// The job was killed for memory. What it needed is unknown, so the advice is to double.
if job.state != "out_of_memory" { return; }

let limit = job.requested.memory_bytes;
if limit == () {
    return #{
        severity: "critical",
        message: "The node ran out of memory, and the kernel killed part of the job.",
        advice: "Say what the job needs with --mem, so that it waits for a node with room.",
    };
}
#{
    severity: "critical",
    message: `The job was killed when it reached its memory limit of ${size(limit)}.`,
    advice: `It needs more than that: try ${mem_option(2.0 * limit)}.`,
}
