/* Programs with known call stacks, for tests/cluster/stacks.rs. The first argument chooses one.
 *
 * Work is measured in the thread's CPU time, so that its shares are the same on a busy machine. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* The empty statement after each call keeps the compiler from turning the call into a jump. */
#define CALL(call) do { call; __asm__ volatile(""); } while (0)
#define FUNCTION __attribute__((noinline)) void
#define BURN(seconds)                                                     \
    for (double until = cpu_seconds() + (seconds); cpu_seconds() < until;) \
        for (volatile int n = 0; n < 100000; n++)

static double cpu_seconds(void) {
    struct rusage used;
    getrusage(RUSAGE_THREAD, &used);
    return used.ru_utime.tv_sec + used.ru_stime.tv_sec + (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline __attribute__((always_inline)) void inlined_kernel(double seconds) {
    BURN(seconds); /* the line of inlined_kernel */
}

FUNCTION heavy(double seconds) { inlined_kernel(seconds); }

FUNCTION light(double seconds) {
    BURN(seconds * 0.25); /* the line of light */
}

/* Spends three quarters of its time in `heavy`. */
FUNCTION solve(double seconds) {
    CALL(heavy(seconds * 0.75));
    CALL(light(seconds));
}

FUNCTION nap(double seconds) { CALL(usleep(seconds * 1e6)); }

/* A stand-in for a static MPI library. One call spins, and the other sleeps. */
FUNCTION MPI_Barrier(double seconds) { BURN(seconds * 1.001); }
FUNCTION MPI_Recv(double seconds) { CALL(nap(seconds)); }
FUNCTION exchange(double seconds) { CALL(MPI_Recv(seconds)); }
FUNCTION synchronise(double seconds) { CALL(MPI_Barrier(seconds)); }

FUNCTION write_log(double seconds) {
    static const char record[512];
    int fd = open("records", O_WRONLY | O_CREAT | O_DSYNC, 0600);
    for (double until = now() + seconds; now() < until; usleep(200))
        if (write(fd, record, sizeof record) < 0) exit(1);
    close(fd);
}

static void *second_thread(void *seconds) {
    CALL(light(4 * *(double *)seconds));
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return 64;
    const char *mode = argv[1], *rank = getenv("PMI_RANK");
    double seconds = atof(argv[2]);

    if (!strcmp(mode, "solve")) {
        solve(seconds);
    } else if (!strcmp(mode, "nap")) {
        heavy(seconds / 2);
        nap(seconds);
    } else if (!strcmp(mode, "replace")) {
        if (rename("rebuilt", argv[0])) return 1;
        solve(seconds);
    } else if (!strcmp(mode, "load")) {
        heavy(seconds);
        void (*function)(double) = (void (*)(double))dlsym(dlopen("./late.so", RTLD_NOW), "late");
        function(4 * seconds);
    } else if (!strcmp(mode, "write")) {
        write_log(seconds);
    } else if (!strcmp(mode, "mpi")) {
        heavy(seconds);
        synchronise(seconds);
        exchange(seconds);
    } else if (!strcmp(mode, "deadlock")) {
        if (rank && atoi(rank) == 1) nap(seconds);
        else exchange(seconds);
    } else if (!strcmp(mode, "threads")) {
        pthread_t thread;
        pthread_create(&thread, NULL, second_thread, &seconds);
        heavy(seconds);
        pthread_join(thread, NULL);
    } else if (!strcmp(mode, "openmp")) {
#ifdef _OPENMP
#pragma omp parallel num_threads(2)
#pragma omp master
#endif
        heavy(seconds);
    } else {
        return 64;
    }
    return 0;
}
