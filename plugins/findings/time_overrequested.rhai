// A job that ran to its end took under a quarter of its limit, and left at least half an hour.
let asked = job.requested.time_seconds;
let took = job.elapsed_seconds;
if job.state != "completed" || asked == () { return; }
if took > asked / 4.0 || asked - took < 1800.0 { return; }

#{
    severity: "hint",
    message: `The job took ${duration(took)} of the ${duration(asked)} that it asked for.`,
    advice: [#{
        lower: #{ time: 1.5 * took },
        say: "Ask for {option}, and backfill can start it in gaps that are too short for a long job.",
    }],
    evidence: #{ limit_seconds: asked, elapsed_seconds: took },
}
