// One rank had much more to do than the typical one. Ranks spin while they wait, so this compares
// their CPU time outside MPI.
if ranks == () || ranks.count < 2 { return; }
let slow = ranks.busiest;
let typical = ranks.median.work_seconds;
if typical == () || slow.work_seconds == () { return; }
let extra = slow.work_seconds - typical;
// The work is CPU time, so compare it with the part of the run that was not spent waiting for a CPU.
let running = 1.0 - (stacks?.shares?.cpu_wait ?? 0.0);
if slow.work_seconds < 1.5 * typical || extra < 1.0 || extra < 0.15 * running * job.elapsed_seconds { return; }

// Report nothing if the typical rank did less work because it was waiting for a CPU, and not
// because it had less to do.
let starved = (ranks.median.time.cpu_wait_seconds ?? 0.0) - (slow.time.cpu_wait_seconds ?? 0.0);
let is_working = (ranks.median.mpi_fraction ?? 0.0) < 0.25;
if is_working && starved > 0.5 * extra { return; }

let place = if stacks?.ranks?.busiest_rank == slow.rank { stacks.ranks.busiest_place };
let even = ranks.mean_work_seconds;
#{
    severity: "warning",
    message: `Rank ${slow.rank} on ${slow.node} worked for ${duration(slow.work_seconds)}, `
        + `where the typical rank worked for ${duration(typical)} and then waited.`
        + if place == () { "" } else { ` Its extra work was${within(place)}.` },
    advice: `Give rank ${slow.rank} less to do. Shared evenly, the work would take ${duration(even)}, `
        + `which is ${percent(min(0.99, 1.0 - even / slow.work_seconds))} less.`,
    evidence: #{ rank: slow.rank, work_seconds: slow.work_seconds, median_work_seconds: typical },
    nodes: [slow.node],
}
