// Much of the run went on interpreting Python in one function, and not in compiled libraries.
let python = stacks?.python;
if python == () { return; }
// Time spent waiting for a CPU or suspended lowers every other share, so judge by the rest of the
// run.
let running = 1.0 - stacks.shares.cpu_wait - stacks.shares.suspended;
let seconds = python.share * job.elapsed_seconds;
if python.share < 0.4 * running || python.place_share < 0.2 * running || seconds < 2.0 * running { return; }

let advice = if python.is_row_wise {
    "It works through the data one row or element at a time. Operate on whole columns or arrays instead, "
        + "which is often a hundred times as fast."
} else {
    "If that is a loop over many elements, replace it with operations on whole arrays, as in NumPy, or compile it, as with Numba."
};
#{
    // A short script is not worth rewriting, and a library's Python code is not the user's to rewrite.
    severity: if python.is_row_wise || python.is_own && seconds >= 60.0 { "warning" } else { "hint" },
    message: `The job spent ${percent(python.share)} of its time in the Python interpreter`
        + if python.place == () { "." } else { `, chiefly${within(python.place)}.` },
    advice: advice,
    evidence: #{ interpreted_seconds: seconds },
}
