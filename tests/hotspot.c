/* hotspot SECONDS [wait]: a program whose functions take known times, for the tests of what the
 * pages and the commands show. Every rank but rank 0 spends SECONDS in `refine`. With `wait`, the
 * program then sleeps in `await_go` until a file named `go` exists. */
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noinline, noclone)) void
/* A macro keeps the loop in the function that is being timed. */
#define SPIN(seconds, step)                                                      \
    for (clock_t until = clock() + (seconds) * CLOCKS_PER_SEC; clock() < until;) \
        for (volatile int n = 0; n < 1000000 * (step); n += (step)) {            \
        }

static volatile int calls;

FUNCTION relax(void) { SPIN(0.8, 1) }
FUNCTION refine(double seconds) { SPIN(seconds, 2) }
FUNCTION hostile(void) __asm__("\"</script><img src=x onerror=alert(1)>;x\"");
FUNCTION hostile(void) { SPIN(0.3, 3) }

FUNCTION solve(double seconds) {
    relax();
    hostile();
    refine(seconds);
    calls++;
}

FUNCTION save(void) {
    static char block[1 << 16];
    int file = open("result.dat", O_WRONLY | O_CREAT, 0600);
    for (int n = 0; n < 64; n++)
        if (write(file, block, sizeof block) < 0) exit(1);
}

FUNCTION await_go(void) {
    while (access("go", F_OK) != 0) usleep(200000);
}

int main(int argc, char **argv) {
    const char *rank = getenv("PMI_RANK");
    save();
    solve(rank && atoi(rank) > 0 ? atof(argv[1]) : 0);
    if (argc > 2) await_go();
    return 0;
}
