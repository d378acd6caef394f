/* A program for a container, which spends two thirds of its 3 s of CPU time in `relax_grid` and
 * the rest in `measure_error`. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define SPIN_UNTIL(seconds)                             \
    while (clock() < (seconds) * CLOCKS_PER_SEC)        \
        for (volatile int n = 0; n < 1000000; n++) {    \
        }

__attribute__((noinline)) void relax_grid(void) { SPIN_UNTIL(2) }

__attribute__((noinline)) void measure_error(void) { SPIN_UNTIL(3) }

int main(void) {
    relax_grid();
    measure_error();
    puts(access("/.singularity.d", F_OK) == 0 ? "in a container" : "on the host");
    return 0;
}
