// Each task held several CPUs, and never wanted more than one. On a busy node a job may get only
// one CPU however many threads it runs, so this counts the threads that wait for a CPU too.
if load == () || job.elapsed_seconds < 5.0 { return; }
// Convert the job's CPUs, which are given per node, to CPUs per task, as --cpus counts them.
let tasks = job.requested.tasks;
let cpus = nodes.reduce(|sum, node| sum + node.cpus, 0) / tasks;
let wanted = load.wanted * nodes.len() / tasks;
let most = load.most_wanted * nodes.len() / tasks;
if cpus < 2 || wanted < 0.5 || most > 1.25 { return; }

let who = if tasks > 1 { "Each task" } else { "The job" };
// The stacks may show threads that did work together, though too briefly to raise the load.
let has_team = stacks?.team != ();
let used = if has_team { "kept only about one of them busy" } else { "never used more than one at a time" };
let threads = if has_team { "give more of the work to its other threads." } else { `tell the program to use ${cpus} threads.` };
let advice = if job.requested.exclusive {
    `Leave out --exclusive, or ${threads}`
} else {
    #{ lower: #{ cpus: 1 }, say: "Ask for {option}, or " + threads, otherwise: "Ask for fewer CPUs, or " + threads }
};
let place = stacks?.places?.computing;
#{
    severity: "warning",
    message: `${who} held ${cpus} CPUs and ${used}.`
        + if place == () { "" } else { ` It computed longest${within(place)}.` },
    advice: [advice],
    supersedes: ["idle_cpus"],
    evidence: #{
        cpus_per_task: cpus,
        mean_cpus_busy: load.busy * nodes.len() / tasks,
        most_cpus_busy: job.metrics.cpu_used_cores.max * nodes.len() / tasks,
    },
}
