// Much of the run went on reading or writing less than a page at a time.
let io = stacks?.small_io;
if io == () { return; }
// Time spent waiting for a CPU or suspended lowers every other share, so judge by the rest of the
// run.
let running = 1.0 - stacks.shares.cpu_wait - stacks.shares.suspended;
let seconds = io.share * job.elapsed_seconds;
let count = io.reads + io.writes;
let is_slow_alone = io.share >= 0.15 * running && seconds >= running;
// On a busy node, the cost of each operation is mostly the wait for a CPU after it.
let with_queue = io.share + io.cpu_wait_share;
let is_slow_here = with_queue >= 0.15 && with_queue * job.elapsed_seconds >= 1.0;
if count < 200.0 || !is_slow_alone && !is_slow_here { return; }

let is_writing = io.writes >= io.reads;
let target = if io.path == () { "" } else { ` ${if is_writing { "to" } else { "from" }} ${io.path}` };
let advice = if is_writing {
    "Collect the data and write it in pieces of 1 MiB or more, and do not flush or sync after each write."
} else {
    "Read through a buffer or in pieces of 1 MiB or more, or load the file into memory once."
};
#{
    severity: if is_slow_alone { "warning" } else { "hint" },
    message: `The job spent ${percent(io.share)} of its time on ${if is_writing { "writes" } else { "reads" }} `
        + `of about ${size(io.mean_bytes.round())} each${target}${if io.place == () { "" } else { "," }}${within(io.place)}.`
        + if io.cpu_wait_share < 0.05 { "" } else { ` It spent another ${percent(io.cpu_wait_share)} waiting for a CPU in those calls.` },
    advice: advice,
    supersedes: if io.share >= 0.5 * stacks.shares.storage { ["io_bound"] } else { [] },
    evidence: #{ operations: count.round(), mean_bytes: io.mean_bytes, wait_seconds: seconds },
}
