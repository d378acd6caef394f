//! What a step offers to MPI, and what happens when libpmix is missing or crashes. `mpi.rs` has the
//! tests that need a real MPI.

use anthill_test_support::harness::{Cluster, text};

/// A task that sends its arguments to the address in its PMIx variables, and waits for the
/// connection to close.
const CALLER: &str = r#"
    exec 3<>"/dev/tcp/127.0.0.1/${PMIX_SERVER_URI41##*:}"
    printf '%s' "$@" >&3
    cat <&3
"#;

#[test]
fn libpmix_is_loaded_only_when_a_rank_calls_and_its_failure_is_explained() {
    let cluster = Cluster::start_with(&["--cpus", "2"]);
    cluster.write("caller", CALLER);
    cluster.write("empty.c", "int nothing;");
    cluster.write(
        "crash.c",
        "#include <signal.h>\n__attribute__((constructor)) void crash(void) { raise(SIGKILL); }",
    );
    cluster.run_slurm(
        "for name in empty crash; do
             mkdir $name && cc -shared -fPIC -o $name/libpmix.so.2 $name.c || exit
         done",
    );
    let run = |library: &str, script: &str| {
        cluster.slurm(&format!(
            "LD_LIBRARY_PATH=$PWD/{library} \"$ANTHILL\" run --tasks 2 -- sh -c '{script}'"
        ))
    };
    // A caller that does not know the namespace is turned away, and loads nothing.
    let stranger = run("crash", "bash caller $(printf %04096d 0)");
    assert!(stranger.status.success(), "{stranger:?}");
    for (library, cause) in [("crash", "SIGKILL"), ("empty", "install libpmix")] {
        let failed = run(library, "bash caller $PMIX_NAMESPACE; exec sleep 600");
        let message = text(&failed.stderr);
        assert_eq!(failed.status.code(), Some(1), "{message}");
        assert!(message.contains("PMIx failed on node-1") && message.contains(cause), "{message}");
    }
}

#[test]
fn the_mpi_option_chooses_the_protocols_that_tasks_are_offered() {
    let cluster = Cluster::start_with(&["--cpus", "2"]);
    cluster.write("offered", "echo \"$1:${PMI_FD+ pmi}${PMIX_RANK+ pmix}\"");
    cluster.write(
        "steps",
        "srun -n 1 sh offered default
         for kind in none pmi2 pmix pmix_v5; do srun -n 1 --mpi=$kind sh offered $kind; done
         SLURM_MPI_TYPE=none srun -n 1 sh offered variable
         srun -n 1 srun -n 1 --mpi=none sh offered nested
         \"$ANTHILL\" run --tasks 1 -- sh offered alone
         \"$ANTHILL\" run --tasks 1 --mpi pmix -- sh offered asked",
    );
    let id = cluster.run_slurm("sbatch --parsable -n 2 --wrap 'sh steps'");
    cluster.finished(&id);
    assert_eq!(
        cluster.ok(&["logs", &id]),
        "default: pmi pmix\nnone:\npmi2: pmi\npmix: pmi pmix\npmix_v5: pmi pmix\nvariable:\nnested:\n\
         alone: pmi\nasked: pmi pmix\n"
    );
    assert!(cluster.run_slurm("srun --mpi=list").ends_with("\tnone\n\tpmi2\n\tpmix"));
    let mistaken = cluster.slurm("srun --mpi=lam true");
    assert!(!mistaken.status.success());
    assert!(text(&mistaken.stderr).contains("none, pmi2 and pmix"));
}
