// The job spent much of its time waiting for storage, or in the kernel moving data.
let waited = job.time.io_wait_seconds;
let cpu = job.usage.cpu_seconds;
let took = job.elapsed_seconds;
if waited == () || cpu == () || took < 3.0 { return; }
let moved = (job.usage.read_bytes ?? 0) + (job.usage.written_bytes ?? 0);
let share = stacks?.shares?.storage;
if share == () {
    let copying = if moved / took > 50e6 { job.time.sampled?.kernel_seconds ?? 0.0 } else { 0.0 };
    // Divide by the run time or by the threads' total time, whichever is larger. The total alone
    // would overstate the share for a job that also sleeps.
    let all = max(took * nodes.len(), waited + cpu + (job.time.cpu_wait_seconds ?? 0.0));
    share = min(1.0, (waited + copying) / all);
}
if share < 0.4 { return; }

let enough = ((load?.most_wanted ?? 1.0) * nodes.len() / job.requested.tasks - 0.25).ceiling();
// Only what reaches the storage is counted, so a rate that is next to nothing would mislead.
let rate = if moved / took < 100e3 { "" } else { `, moving ${size(moved / took)} a second` };
let path = stacks?.longest_wait_path;
let place = stacks?.places?.storage;
#{
    severity: "warning",
    message: `The job spent ${percent(share)} of its time on I/O${rate}.`
        + (if path == () { "" } else { ` The file that it waited for longest is ${path}.` })
        + if place == () { "" } else { ` It waited longest${within(place)}.` },
    advice: [
        "Move less data or move it in larger pieces, sync less often, and keep scratch files in $TMPDIR.",
        #{ lower: #{ cpus: enough }, say: "More CPUs will not help: {option} is enough." },
    ],
    evidence: #{ io_wait_seconds: waited, cpu_seconds: cpu, moved_bytes: moved },
}
