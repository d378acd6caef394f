/* Programs with known resource use, for the tests to run as jobs. Each process that no parent here
 * waits for prints "cpu SECONDS". That is the CPU time that the kernel reports for the process and
 * for the children that it reaped. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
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

static double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void *compute(void *until) {
    while (clock_seconds() < *(double *)until)
        for (volatile int n = 0; n < 100000; n++) {
        }
    return NULL;
}

static void compute_in_threads(int count, double seconds) {
    double until = clock_seconds() + seconds;
    pthread_t thread;
    while (--count > 0) require(pthread_create(&thread, NULL, compute, &until) == 0, "pthread_create");
    compute(&until);
}

static double thread_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec + used.tv_nsec / 1e9;
}

static void work_in_program(double seconds) {
    for (double until = thread_seconds() + seconds; thread_seconds() < until;)
        for (volatile int n = 0; n < 1000000; n++) {
        }
}

static void work_in_kernel(double seconds) {
    char *block = touch(1);
    int zeros = open("/dev/zero", O_RDONLY);
    for (double until = thread_seconds() + seconds; thread_seconds() < until;)
        require(read(zeros, block, MIB) == MIB, "read");
}

/* Uses enough CPU for the profiler to pick this thread, and then waits for sampling to begin. */
static void get_noticed(void) {
    work_in_program(0.01);
    rest(2);
}

static double second_phase_at;

static void *work_in_second_phase(void *seconds) {
    get_noticed();
    while (clock_seconds() < second_phase_at) rest(0.1);
    work_in_program(*(double *)seconds);
    return NULL;
}

/* First works in the kernel for twice `seconds`, while the profiler samples at its high rate. After
 * the profiler has lowered its rate, five threads each work in user space for `seconds`: this thread,
 * a thread and a process created before the rate changed, and a thread and a process created after. */
static void two_phases(double seconds) {
    pthread_t threads[2];
    second_phase_at = clock_seconds() + 24;
    for (int is_late = 0; is_late < 2; is_late++) {
        if (in_child()) {
            work_in_second_phase(&seconds);
            _exit(0);
        }
        require(pthread_create(&threads[is_late], NULL, work_in_second_phase, &seconds) == 0, "pthread_create");
        if (is_late) break;
        get_noticed();
        work_in_kernel(2 * seconds);
        while (clock_seconds() < second_phase_at - 2) rest(0.1);
    }
    work_in_second_phase(&seconds);
    for (int n = 0; n < 2; n++) pthread_join(threads[n], NULL);
}

static void write_in_small_pieces(double seconds) {
    char *block = touch(1);
    int file = open("pieces", O_WRONLY | O_CREAT | O_TRUNC | O_SYNC, 0600);
    for (double until = clock_seconds() + seconds; clock_seconds() < until;)
        require(write(file, block, 4096) == 4096, "write");
}

/* Adds a byte to a file ten times a second, until a file named `go` exists. */
static void tick(const char *name) {
    int file = open(name, O_WRONLY | O_CREAT | O_APPEND, 0644);
    for (; access("go", F_OK) != 0; rest(0.1)) require(write(file, ".", 1) == 1, name);
}

/* Spins until a file named `go` exists, and records each hundredth of a second in which it ran. */
static void note_running(const char *name) {
    int file = open(name, O_WRONLY | O_CREAT | O_APPEND, 0644);
    for (long last = 0; access("go", F_OK) != 0;) {
        long now = clock_seconds() * 100;
        if (now != last) dprintf(file, "%ld\n", last = now);
    }
}

/* Blocks one system call, as a container's seccomp rules do. */
static void forbid(unsigned call) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0, "prctl");
    require(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0, "seccomp");
}

int main(int argc, char **argv) {
    if (argc > 2 && (!strcmp(argv[1], "without-perf") || !strcmp(argv[1], "unsampled"))) {
        forbid(SYS_perf_event_open);
        if (!strcmp(argv[1], "unsampled")) forbid(SYS_ptrace);
        require(execv(argv[2], argv + 2) == 0, argv[2]);
    }
    require(argc == 3, "usage: workload HABIT AMOUNT, or workload without-perf|unsampled COMMAND...");
    const char *habit = argv[1];
    double amount = atof(argv[2]);

    if (!strcmp(habit, "spin")) {
        spin(amount);
    } else if (!strcmp(habit, "spin-twice")) {
        int is_child = in_child();
        spin(amount);
        if (is_child) _exit(0);
    } else if (!strcmp(habit, "tick")) {
        tick(argv[2]);
    } else if (!strcmp(habit, "note-running")) {
        note_running(argv[2]);
    } else if (!strcmp(habit, "threads")) {
        compute_in_threads(amount, 6);
    } else if (!strcmp(habit, "leak")) {
        for (double until = clock_seconds() + amount; clock_seconds() < until; spin(0.05)) touch(1);
    } else if (!strcmp(habit, "sync")) {
        write_in_small_pieces(amount);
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
        /* Wait until the interval between the supervisor's checks is longer than the spike. */
        rest(20);
        char *memory = touch(amount);
        rest(0.3);
        munmap(memory, amount * MIB);
        rest(1.2);
    } else if (!strcmp(habit, "blip")) {
        rest(1);
        munmap(touch(amount), amount * MIB);
        tick("ticks");
    } else if (!strcmp(habit, "two-phases")) {
        two_phases(amount);
    } else if (!strcmp(habit, "copy")) {
        /* Copies standard input to standard output, at `amount` MiB a second. */
        char *block = touch(1);
        rest(1);
        for (long count; (count = read(0, block, MIB)) > 0; rest(count / (amount * MIB)))
            require(write(1, block, count) == count, "write");
        rest(1);
        return 0;
    } else if (!strcmp(habit, "take-turns")) {
        for (int n = 0; n < 3; n++) {
            if (in_child()) {
                touch(amount);
                _exit(0);
            }
            reap_all();
        }
    } else if (!strcmp(habit, "share") || !strcmp(habit, "each-own")) {
        /* Four processes share the same pages (`share`), or each has its own (`each-own`). */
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
