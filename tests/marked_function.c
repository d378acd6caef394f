// Spends a fifth of its time computing in a function whose name the tests look for, until the file
// `go` exists.

#include <time.h>
#include <unistd.h>

static volatile double sink;

__attribute__((noinline)) void confidential_solver(void) {
    clock_t until = clock() + CLOCKS_PER_SEC / 50;
    while (clock() < until) {
        for (int i = 0; i < 100000; i++) sink += i;
    }
}

int main(void) {
    while (access("go", F_OK) != 0) {
        confidential_solver();
        usleep(80000);
    }
    return 0;
}
