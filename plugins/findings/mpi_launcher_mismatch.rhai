// An MPI program was started by another MPI's launcher, or by none, so its ranks ran separately.
if job.mpi == () { return; }
let count = ranks?.count ?? 0;
let program = if job.mpi == "open_mpi" { "Open MPI" } else { "MPICH" };
let launcher = if dialect == "slurm" { "srun" } else { "anthill run" };
let fix = `${launcher} --mpi=pmix, or ${program}'s mpirun`;

if count > 1 && ranks.wrong_launcher != () {
    #{
        severity: "critical",
        message: `The program uses ${program} but its launcher did not support that MPI, so each of the ${count} `
            + "copies ran alone, as rank 0 of 1.",
        advice: `Start it with ${fix}, and the ${count} ranks will share the work.`,
        supersedes: ["mpi_bound", "rank_imbalance", "waiting_rank"],
        evidence: #{ copies: count },
    }
} else if count == 0 && job.requested.tasks > 1 {
    #{
        severity: "warning",
        message: `The job had room for ${job.requested.tasks} ranks, and ran its ${program} program as one process.`,
        advice: [#{
            lower: #{ tasks: 1 },
            say: `Start it with ${fix}, or ask for {option}.`,
            otherwise: `Start it with ${fix}.`,
        }],
        supersedes: ["idle_cpus", "idle_node"],
        evidence: #{ tasks: job.requested.tasks },
    }
}
