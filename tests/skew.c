/* A library for LD_PRELOAD that puts a program's wall clock ahead by SECONDS plus 0.1 s. If
 * UNTIL_FILE is defined, the clock is set right once a file of that name exists. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef SECONDS
#define SECONDS 0
#endif

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (syscall(SYS_clock_gettime, clock, now) != 0) return -1;
#ifdef UNTIL_FILE
    int earlier_errno = errno;
    int is_set = access(UNTIL_FILE, F_OK) == 0;
    errno = earlier_errno;
    if (is_set) return 0;
#endif
    if (clock == CLOCK_REALTIME) {
        long nanoseconds = now->tv_nsec + 100000000;
        now->tv_sec += SECONDS + nanoseconds / 1000000000;
        now->tv_nsec = nanoseconds % 1000000000;
    }
    return 0;
}
