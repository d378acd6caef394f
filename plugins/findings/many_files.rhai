// Much of the run went on opening files, each of which was then used only briefly.
let opens = stacks?.opens;
if opens == () { return; }
// Time spent waiting for a CPU or suspended lowers every other share, so judge by the rest of the
// run.
let running = 1.0 - stacks.shares.cpu_wait - stacks.shares.suspended;
let seconds = opens.share * job.elapsed_seconds;
if opens.share < 0.2 * running || seconds < running || opens.count < 1000.0 { return; }

let what = if opens.is_one_file {
    `opening ${opens.path ?? "one file"} again and again`
} else {
    `on many small files${if opens.path == () { "" } else { " in " + opens.path }}`
};
let advice = if opens.is_import {
    "These are Python's modules. Keep the environment on a local disk or in a container image, or do more work in each process."
} else if opens.is_one_file {
    "Open the file once, and keep it open."
} else {
    "Keep the data in a few large files, such as an archive, HDF5 or SQLite, or work on a copy in $TMPDIR."
};
#{
    severity: if opens.is_import { "hint" } else { "warning" },
    message: `The job spent ${percent(opens.share)} of its time ${what}, with about ${whole(opens.count / job.elapsed_seconds)} `
        + `opens a second${if opens.place == () { "" } else { "," }}${within(opens.place)}.`,
    advice: advice,
    supersedes: (if opens.share >= 0.5 * stacks.shares.storage { ["io_bound"] } else { [] })
        + if opens.share >= 0.5 * (stacks.small_io?.share ?? 0.0) { ["small_io"] } else { [] },
    evidence: #{ opens: opens.count.round(), wait_seconds: seconds },
}
