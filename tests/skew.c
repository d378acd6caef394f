/* A library for LD_PRELOAD that puts a program's wall clock ahead by SECONDS plus 0.1 s. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef SECONDS
#define SECONDS 0
#endif

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (syscall(SYS_clock_gettime, clock, now) != 0) return -1;
    if (clock == CLOCK_REALTIME) {
        long nanoseconds = now->tv_nsec + 100000000;
        now->tv_sec += SECONDS + nanoseconds / 1000000000;
        now->tv_nsec = nanoseconds % 1000000000;
    }
    return 0;
}
