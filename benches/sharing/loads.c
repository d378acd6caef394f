/* The loads for the sharing benchmarks, chosen by the first argument. Each except the guests prints
 * one figure. A load that has no fixed length stops when a file named `go` appears.
 *
 *   typing        wakes every 10 ms for half a millisecond's work; prints its 99th-percentile response in ms
 *   computing     does a fixed amount of work; prints its run time
 *   guest         sweeps through 64 MiB of memory, and is run as the job
 *   light-guest   sweeps through 16 KiB, which fits in the L1 cache
 *   local         spins; prints its share of a CPU
 *   batch         reads 256 KiB, then waits 20 ms as if computing; prints MB a second
 *   interactive   reads 32 KiB every 20 ms; prints its 99th-percentile response in ms
 *   periodic      must read 128 KiB in every 40 ms; prints the percentage of periods that it missed */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KIB 1024L
#define MAX_SAMPLES 100000

static double responses[MAX_SAMPLES];

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static double now(void) { return seconds(CLOCK_MONOTONIC); }

static int goes_on(void) { return access("go", F_OK) != 0; }

static void sleep_until(double when) {
    struct timespec at = {when, (when - (long)when) * 1e9};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &at, NULL);
}

/* Works on a table of 256 KiB, so that other programs' use of the CPU caches slows it down. */
static void work(long rounds) {
    static unsigned long table[32 * KIB];
    static volatile unsigned long kept = 1;
    unsigned long state = kept;
    for (long n = 0; n < rounds; n++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        table[state >> 49] += state;
    }
    kept = state + table[state >> 49];
}

/* Reads with O_DIRECT, which bypasses the page cache. */
static void read_some(long bytes) {
    static char block[256 * KIB] __attribute__((aligned(4096)));
    static int file;
    if (!file) file = open("own.fa", O_RDONLY | O_DIRECT);
    if (pread(file, block, bytes, rand() % 128 * 256 * KIB) != bytes) exit(70);
}

static int rising(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* Serves one request in each period. A request that is due while the previous one is being served
 * has to wait, and the wait counts toward its response time. */
static void respond(double period, int most, void (*serve)(long), long amount) {
    int count = 0;
    for (double due = now(); count < most && goes_on(); count++) {
        sleep_until(due += period);
        serve(amount);
        responses[count] = now() - due;
    }
    qsort(responses, count, sizeof *responses, rising);
    printf("%f\n", 1000 * responses[count * 99 / 100]);
}

int main(int argc, char **argv) {
    const char *load = argc == 2 ? argv[1] : "";
    double start = now();
    long count = 0;
    if (!strcmp(load, "typing")) {
        respond(0.01, 1000, work, 300000);
    } else if (!strcmp(load, "computing")) {
        work(6000000000);
        printf("%f\n", now() - start);
    } else if (strstr(load, "guest")) {
        long bytes = strcmp(load, "guest") ? 16 * KIB : 64 * KIB * KIB;
        volatile char *memory = malloc(bytes);
        for (close(creat("started", 0644)); goes_on();)
            for (long at = 0; at < 64 * KIB * KIB; at += 64) memory[at & (bytes - 1)]++;
    } else if (!strcmp(load, "local")) {
        while (goes_on()) work(300000);
        printf("%f\n", seconds(CLOCK_PROCESS_CPUTIME_ID) / (now() - start));
    } else if (!strcmp(load, "batch")) {
        for (; goes_on(); count++, usleep(20000)) read_some(256 * KIB);
        printf("%f\n", count * 256 * KIB / 1e6 / (now() - start));
    } else if (!strcmp(load, "interactive")) {
        respond(0.02, MAX_SAMPLES, read_some, 32 * KIB);
    } else if (!strcmp(load, "periodic")) {
        long periods = 0;
        for (; goes_on(); periods = (now() - start) / 0.04 + 1) {
            sleep_until(start + periods * 0.04);
            read_some(128 * KIB);
            count += now() < start + (periods + 1) * 0.04;
        }
        printf("%f\n", 100 - 100.0 * count / periods);
    } else {
        return 2;
    }
    return 0;
}
