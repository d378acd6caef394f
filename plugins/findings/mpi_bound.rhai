// Every rank spent most of its time in MPI, so none was merely waiting for a slow one.
let least = ranks?.mpi_fraction;
if least == () || least < 0.5 || ranks.count < 2 || ranks.median.cpu_seconds < 1.5 { return; }
// Ranks spin in MPI while a peer is kept from its CPU, which says nothing about the program. So the
// time that the peers' waits can explain is discounted.
let waiting = load?.wait_share ?? 0.0;
let all_running = (1.0 - waiting) ** min(ranks.count - 1, 8);
if waiting >= 0.25 || 1.0 - (1.0 - least) / all_running < 0.5 { return; }
// A thread that only communicates can use all of a rank's CPU time, while the work goes on in other
// threads or on a GPU. So the wall time must agree, if it is known.
let shares = stacks?.shares;
if shares != () && shares.mpi + shares.computing > 0.0 {
    if shares.mpi < 0.4 * (1.0 - shares.cpu_wait - shares.suspended) { return; }
}

let fewer = min((2.0 * (1.0 - least) * ranks.count).round().to_int(), ranks.count - 1);
let place = stacks?.places?.mpi;
#{
    severity: "warning",
    message: `Each of the ${ranks.count} ranks spent at least ${percent(least)} of its time in MPI.`
        + if place == () { "" } else { ` They waited longest${within(place)}.` },
    advice: [#{
        lower: #{ tasks: fewer },
        say: "Try {option}, which may be nearly as fast, or send fewer and larger messages.",
        otherwise: "Start fewer ranks, which may be nearly as fast, or send fewer and larger messages.",
    }],
    evidence: #{ ranks: ranks.count, lowest_mpi_fraction: least },
}
