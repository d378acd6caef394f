// A job that ran to its end needed under half of its memory, and left at least 512 MiB unused.
let asked = job.requested.memory_bytes;
let peak = job.usage.memory_peak_bytes;
if job.state != "completed" || asked == () || peak == () { return; }
if peak > asked / 2 || asked - peak < 512 * 1024 * 1024 { return; }

#{
    severity: "hint",
    message: `The job needed ${size(peak)} of the ${size(asked)} of memory that it asked for.`,
    advice: [#{ lower: #{ memory: 1.25 * peak }, say: "Ask for {option}, and it will fit on a node sooner." }],
    evidence: #{ requested_bytes: asked, peak_bytes: peak },
}
