// The job took much longer than the same user's earlier runs of it, and not because of other work.
if usual == () || usual.runs < 2 { return; }
let took = job.elapsed_seconds;
let waiting = stacks?.shares?.cpu_wait ?? load?.wait_share ?? 0.0;
let own = took - max(waiting * took, job.lost.neighbours_seconds);
// The job must also be well above the upper quartile, since runs that vary a lot have no usual
// length.
if own < 1.5 * usual.seconds || own < 1.25 * usual.high_seconds || own < usual.seconds + 2.0 { return; }

let growth = usual.growth;
if growth != () && growth.seconds - growth.usual_seconds < 0.3 * (own - usual.seconds) { growth = (); }
// Warn only if the comparison is fair. Other arguments may simply mean more work, and on a busy
// node, ranks and threads also lose time waiting for each other.
let is_clear = usual.runs >= 3 && usual.is_same_command && waiting < 0.1;
#{
    severity: if is_clear { "warning" } else { "hint" },
    message: `The job ${if job.ended_at == () { "has taken" } else { "took" }} ${duration(took)}, where its last ${usual.runs} runs `
        + `${if usual.is_same_command { "" } else { "(some with another command line) " }}typically took ${duration(usual.seconds)}.`
        + if growth == () { "" } else {
            ` The time${within(growth.place)} grew from ${duration(growth.usual_seconds)} to ${duration(growth.seconds)}.`
        },
    advice: `If it was not given more to do, look for a change in its code, input or nodes: compare it with job ${usual.job}.`,
    evidence: #{ elapsed_seconds: took, usual_seconds: usual.seconds, earlier_runs: usual.runs },
}
