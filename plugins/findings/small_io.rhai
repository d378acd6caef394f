// Much of the run went on reading or writing less than a page at a time.
let io = stacks?.small_io;
if io == () { return; }
// Time spent waiting for a CPU dilutes every share.
let running = 1.0 - stacks.shares.cpu_wait - stacks.shares.suspended;
let seconds = io.share * job.elapsed_seconds;
let count = io.reads + io.writes;
if io.share < 0.15 * running || seconds < running || count < 200.0 { return; }

let is_writing = io.writes >= io.reads;
let target = if io.path == () { "" } else { ` ${if is_writing { "to" } else { "from" }} ${io.path}` };
let advice = if is_writing {
    "Collect the data and write it in pieces of 1 MiB or more, and do not flush or sync after each write."
} else {
    "Read through a buffer or in pieces of 1 MiB or more, or load the file into memory once."
};
#{
    severity: "warning",
    message: `The job spent ${percent(io.share)} of its time on ${if is_writing { "writes" } else { "reads" }} `
        + `of about ${size(io.mean_bytes.round())} each${target}${if io.place == () { "" } else { "," }}${within(io.place)}.`,
    advice: advice,
    supersedes: if io.share >= 0.5 * stacks.shares.storage { ["io_bound"] } else { [] },
    evidence: #{ operations: count.round(), mean_bytes: io.mean_bytes, wait_seconds: seconds },
}
