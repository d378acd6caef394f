/* Programs with known habits, for the tests to run as jobs. Each process that is not waited for
 * prints "cpu SECONDS": the kernel's own account of it and of the children that it reaped. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1024L * 1024L)

static void require(int holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(70);
    }
}

static double cpu_seconds(int who) {
    struct rusage used;
    getrusage(who, &used);
    return used.ru_utime.tv_sec + used.ru_stime.tv_sec +
           (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6;
}

static void report(void) {
    printf("cpu %.6f\n", cpu_seconds(RUSAGE_SELF) + cpu_seconds(RUSAGE_CHILDREN));
    fflush(stdout);
}

static void rest(double seconds) { usleep((useconds_t)(seconds * 1e6)); }

static void spin(double seconds) {
    double until = cpu_seconds(RUSAGE_SELF) + seconds;
    while (cpu_seconds(RUSAGE_SELF) < until)
        for (volatile int n = 0; n < 20000; n++) {
        }
}

static char *touch(long mib) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *memory = mmap(NULL, mib * MIB, PROT_READ | PROT_WRITE, flags, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    for (long at = 0; at < mib * MIB; at += 4096) memory[at] = 1;
    return memory;
}

static int in_child(void) {
    pid_t pid = fork();
    require(pid >= 0, "fork");
    return pid == 0;
}

static void reap_all(void) {
    while (wait(NULL) > 0) {
    }
}

/* A grandchild in its own session does the work, and nobody waits for it. */
static void daemonise(double seconds) {
    int done[2];
    char byte;
    require(pipe(done) == 0, "pipe");
    if (in_child()) {
        setsid();
        if (in_child()) {
            spin(seconds);
            report();
            close(done[1]);
            pause();
        }
        _exit(0);
    }
    close(done[1]);
    reap_all();
    require(read(done[0], &byte, 1) == 0, "read");
}

static void write_file(long mib) {
    char *block = touch(1);
    int file = open("written", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    for (long n = 0; n < mib; n++) require(write(file, block, MIB) == MIB, "write");
}

static void map_file(long mib, double seconds) {
    write_file(mib);
    volatile char *memory = mmap(NULL, mib * MIB, PROT_READ, MAP_SHARED, open("written", O_RDONLY), 0);
    require(memory != MAP_FAILED, "mmap");
    for (long at = 0; at < mib * MIB; at += 4096) (void)memory[at];
    rest(seconds);
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: workload HABIT AMOUNT");
    const char *habit = argv[1];
    double amount = atof(argv[2]);

    if (!strcmp(habit, "spin")) {
        spin(amount);
    } else if (!strcmp(habit, "spin-twice")) {
        int is_child = in_child();
        spin(amount);
        if (is_child) _exit(0);
    } else if (!strcmp(habit, "children")) {
        for (int n = 0; n < amount; n++) {
            if (in_child()) {
                spin(0.0002);
                _exit(0);
            }
            reap_all();
        }
    } else if (!strcmp(habit, "daemon")) {
        daemonise(amount);
    } else if (!strcmp(habit, "spike")) {
        /* Late enough that the keeper's checks are further apart than the spike is long. */
        rest(20);
        char *memory = touch(amount);
        rest(0.3);
        munmap(memory, amount * MIB);
        rest(1.2);
    } else if (!strcmp(habit, "take-turns")) {
        for (int n = 0; n < 3; n++) {
            if (in_child()) {
                touch(amount);
                _exit(0);
            }
            reap_all();
        }
    } else if (!strcmp(habit, "share") || !strcmp(habit, "each-own")) {
        /* Four processes hold the same pages, or pages of their own. */
        if (habit[0] == 's') touch(amount);
        int is_child = 0;
        for (int n = 0; n < 3 && !is_child; n++) is_child = in_child();
        if (habit[0] == 'e') touch(amount);
        rest(3);
        if (is_child) _exit(0);
    } else if (!strcmp(habit, "hog")) {
        touch(amount);
        rest(60);
    } else if (!strcmp(habit, "write")) {
        write_file(amount);
    } else if (!strcmp(habit, "map")) {
        map_file(amount, 1.5);
    } else if (!strcmp(habit, "map-briefly")) {
        rest(5);
        map_file(amount, 0);
    } else {
        require(0, habit);
    }
    reap_all();
    report();
    return 0;
}
