/* patterns PATTERN FILE   works in steps of 100 microseconds, with messages between the steps.
 *
 * The program creates FILE when it is ready, and begins once a file named `start` exists. At the
 * end, it writes its run time and its longest step to FILE. In ping-pong, the ranks work in turn. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define STEPS 12000
#define GRAIN 100e-6
#define BYTES 1024

static int rank, size;
static char out[64 * BYTES], in[64 * BYTES];

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void work(double length) {
    for (double until = seconds(CLOCK_THREAD_CPUTIME_ID) + length; seconds(CLOCK_THREAD_CPUTIME_ID) < until;)
        for (volatile int n = 0; n < 1000; n++) {
        }
}

static void pass_on(int bytes) {
    MPI_Sendrecv(out, bytes, MPI_BYTE, (rank + 1) % size, 0, in, bytes, MPI_BYTE, (rank + size - 1) % size, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void step(const char *pattern, int number) {
    static unsigned shared = 1, own;
    if (!strcmp(pattern, "ping-pong")) {
        if (number % 2 == rank % 2) {
            work(GRAIN);
            MPI_Send(out, BYTES, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(in, BYTES, MPI_BYTE, rank ^ 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    } else if (!strcmp(pattern, "irregular")) {
        /* Each rank's work varies. Half of the steps send nothing, and the rest send up to 16 KiB. */
        own += !own * (rank + 2);
        work(2 * GRAIN * rand_r(&own) / RAND_MAX);
        if (rand_r(&shared) % 2) pass_on(rand_r(&shared) % (16 * BYTES));
    } else {
        work(GRAIN);
        if (!strcmp(pattern, "ring")) pass_on(BYTES);
        if (!strcmp(pattern, "barrier")) MPI_Barrier(MPI_COMM_WORLD);
        if (!strcmp(pattern, "all-to-all")) MPI_Alltoall(out, 4 * BYTES, MPI_BYTE, in, 4 * BYTES, MPI_BYTE, MPI_COMM_WORLD);
        if (!strcmp(pattern, "silent")) work(GRAIN);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3 || size % 2 || size > 16) MPI_Abort(MPI_COMM_WORLD, 64);
    MPI_Barrier(MPI_COMM_WORLD);
    FILE *file = rank == 0 ? fopen(argv[2], "w") : NULL;
    while (access("start", F_OK) != 0) usleep(1000);

    double start = seconds(CLOCK_MONOTONIC), last = start, longest = 0;
    for (int number = 0; number < STEPS; number++) {
        step(argv[1], number);
        double now = seconds(CLOCK_MONOTONIC);
        if (now - last > longest) longest = now - last;
        last = now;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (file) {
        fprintf(file, "%f %f\n", seconds(CLOCK_MONOTONIC) - start, longest);
        fclose(file);
    }
    MPI_Finalize();
    return 0;
}
