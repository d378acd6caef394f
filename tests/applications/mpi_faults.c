/* MPI programs for two ranks, with one planted fault each: mpi_faults deadlock|late-rank SECONDS. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa, optimize("no-optimize-sibling-calls")))

static double value = 0.3;

FUNCTION void compute_forces(double seconds) {
    for (double until = MPI_Wtime() + seconds; MPI_Wtime() < until;)
        for (int step = 0; step < 100000; step++) value = 3.9 * value * (1 - value);
}

FUNCTION void finish_step(void) { MPI_Barrier(MPI_COMM_WORLD); }

/* The fault: no rank ever sends this message. */
FUNCTION void gather_results(void) { MPI_Recv(&value, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

/* The fault: one rank sleeps in every step, while the other waits for it. */
FUNCTION void poll_licence_server(void) { usleep(150000); }

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc != 3) MPI_Abort(MPI_COMM_WORLD, 64);
    if (!strcmp(argv[1], "deadlock")) {
        compute_forces(0.1 * atof(argv[2]));
        if (rank == 0) gather_results();
        finish_step();
    } else {
        for (int step = 0; step < 4 * atoi(argv[2]); step++) {
            compute_forces(0.1);
            if (rank == 1) poll_licence_server();
            finish_step();
        }
    }
    MPI_Finalize();
    return 0;
}
