/* An MPI program for the tests, built once with MPICH and once with Open MPI.
 *
 *   mpi work SECONDS   rank N first spins for (N + 1) * SECONDS of CPU
 *   mpi skew FACTOR    steps of work between barriers; the last rank has FACTOR times the work
 *   mpi chatter SECONDS   does rounds, with no work between them
 *   mpi until FILE     does rounds, and counts them in the file `rounds`, until FILE exists
 *   mpi hog RANK       that rank writes the time to `struck` and takes 300 MiB; the rest spin
 *   mpi crash RANK     the same, but that rank dies of SIGSEGV
 *   mpi abort RANK     that rank calls MPI_Abort with code 9
 *   mpi leave RANK     that rank exits with 0, and without MPI_Finalize
 *
 * A round is a ring exchange and an all-to-all, whose results are checked. At the end, each rank
 * prints its rank, the number of ranks, its node and its CPU time. With `skew`, each rank also prints
 * the share of its CPU time that it spent in MPI. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_RANKS 64

static int rank, size;

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void put(const char *name, double value) {
    FILE *file = fopen(name, "a");
    if (!file) MPI_Abort(MPI_COMM_WORLD, 70);
    fprintf(file, "%f\n", value);
    fclose(file);
}

static void go_round(void) {
    int token = rank, out[MAX_RANKS], in[MAX_RANKS];
    for (int hop = 0; hop < size; hop++)
        MPI_Sendrecv_replace(&token, 1, MPI_INT, (rank + 1) % size, 0, (rank + size - 1) % size, 0,
                             MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int to = 0; to < size; to++) out[to] = 100 * token + to;
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, MPI_COMM_WORLD);
    for (int from = 0; from < size; from++)
        if (in[from] != 100 * from + rank) MPI_Abort(MPI_COMM_WORLD, 71);
}

static void work_in_steps(double factor) {
    double worked = 0;
    for (int step = 0; step < 50; step++) {
        double start = seconds(CLOCK_PROCESS_CPUTIME_ID), length = rank == size - 1 ? 0.1 : 0.1 / factor;
        while (seconds(CLOCK_PROCESS_CPUTIME_ID) < start + length)
            for (volatile int n = 0; n < 100000; n++) {
            }
        worked += seconds(CLOCK_PROCESS_CPUTIME_ID) - start;
        MPI_Barrier(MPI_COMM_WORLD);
    }
    printf("share %d %f\n", rank, 1 - worked / seconds(CLOCK_PROCESS_CPUTIME_ID));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3 || size > MAX_RANKS) MPI_Abort(MPI_COMM_WORLD, 64);
    go_round();

    if (!strcmp(argv[1], "work")) {
        while (seconds(CLOCK_PROCESS_CPUTIME_ID) < (rank + 1) * atof(argv[2])) {
        }
    } else if (!strcmp(argv[1], "skew")) {
        work_in_steps(atof(argv[2]));
    } else if (!strcmp(argv[1], "chatter")) {
        for (int is_done = 0; !is_done;) {
            for (int n = 0; n < 100; n++) go_round();
            is_done = seconds(CLOCK_PROCESS_CPUTIME_ID) > atof(argv[2]);
            MPI_Bcast(&is_done, 1, MPI_INT, 0, MPI_COMM_WORLD);
        }
    } else if (!strcmp(argv[1], "until")) {
        for (int is_done = 0; !is_done; usleep(100000)) {
            go_round();
            if (rank == 0) put("rounds", seconds(CLOCK_REALTIME));
            is_done = access(argv[2], F_OK) == 0;
            MPI_Bcast(&is_done, 1, MPI_INT, 0, MPI_COMM_WORLD);
        }
    } else if (rank == atoi(argv[2])) {
        if (!strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 9);
        if (!strcmp(argv[1], "leave")) _exit(0);
        sleep(1);
        put("struck", seconds(CLOCK_REALTIME));
        if (!strcmp(argv[1], "crash")) {
            signal(SIGSEGV, SIG_DFL);
            raise(SIGSEGV);
        }
        volatile char *memory = malloc(300 << 20);
        for (int at = 0; at < 300 << 20; at += 4096) memory[at] = 1;
        sleep(60);
    }
    go_round();
    printf("%d %d %s %f\n", rank, size, getenv("ANTHILL_NODE"), seconds(CLOCK_PROCESS_CPUTIME_ID));
    /* Over TCP, MPICH hangs if one rank gets through MPI_Finalize while another is still polling. */
    usleep(300000);
    MPI_Finalize();
    return 0;
}
