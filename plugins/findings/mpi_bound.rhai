// Every rank spent most of its time in MPI, so none was merely waiting for a slow one.
let least = ranks?.mpi_fraction;
if least == () || least < 0.5 || ranks.count < 2 || ranks.median.cpu_seconds < 1.5 { return; }

let fewer = max(1, (2.0 * (1.0 - least) * ranks.count).round().to_int()).min(ranks.count - 1);
#{
    severity: "warning",
    message: `Each of the ${ranks.count} ranks spent at least ${percent(least)} of its time in MPI.`,
    advice: `Try --tasks ${fewer}, which may be nearly as fast, or send fewer and larger messages.`,
    evidence: #{ ranks: ranks.count, lowest_mpi_fraction: least },
}
