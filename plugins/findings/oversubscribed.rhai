// Far more threads wanted to run than the job had CPUs.
if load == () || load.room < 1.0 || job.elapsed_seconds < 3.0 { return; }
let waiting = load.wanted - load.busy;
let excess = load.wanted / max(load.room, load.busy);
if excess < 1.5 || waiting < 0.5 { return; }

let tasks = job.requested.tasks.to_float() / nodes.len();
let cpus = max(1, (load.room / tasks).to_int());
let limit = `each task limit its threads to ${cpus}, as with OMP_NUM_THREADS=${cpus} or -j${cpus}.`;
let is_unconfined = job.requested.is_unconfined;
let advice = if tasks > load.room {
    `Start no more than ${whole(load.room)} tasks on each node.`
} else if is_unconfined || job.requested.exclusive {
    "More threads than CPUs gain nothing, so have " + limit
} else {
    #{ raise: #{ cpus: (load.wanted / tasks).round() }, say: "Ask for {option}, or have " + limit, otherwise: "Have " + limit }
};
// Require a larger excess if the job did not get most of its CPUs. When other work takes them, a
// job's brief threads queue up, though alone they would not.
let is_clear = excess >= 3.0 || excess >= 1.8 && load.busy >= 0.8 * load.room;
let room = if is_unconfined { "whose work all shared" } else { "where the job had" };
#{
    // An unconfined job can use the whole machine and loses little by its extra threads, so it gets
    // only a hint.
    severity: if is_clear && !is_unconfined { "warning" } else { "hint" },
    message: `On average ${decimal(load.wanted)} threads wanted to run on a node ${room} ${whole(load.room)} `
        + `${if load.room < 1.5 { "CPU" } else { "CPUs" }}, so they spent ${percent(waiting / load.wanted)} of that time waiting.`,
    advice: [advice],
    evidence: #{ cpus_per_node: load.room, mean_cpus_busy: load.busy, mean_threads_waiting: waiting },
}
