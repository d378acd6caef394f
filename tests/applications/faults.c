/* A healthy OpenMP program, and programs with one planted fault each: faults NAME SECONDS. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))
#define CELLS 64

/* This is a macro so that the time belongs to the function that uses it. */
#define ITERATE(x, steps) for (long step = 0; step < (steps); step++) x = 3.9 * x * (1 - x)

static double cells[CELLS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

FUNCTION void relax_grid(void) {
#pragma omp parallel for schedule(static)
    for (int cell = 0; cell < CELLS; cell++) ITERATE(cells[cell], 1000000);
}

/* The fault: the second half of the cells, which one thread gets, has nearly all the work. */
FUNCTION void integrate_cells(void) {
#pragma omp parallel for schedule(static)
    for (int cell = 0; cell < CELLS; cell++) ITERATE(cells[cell], cell < CELLS / 2 ? 100000 : 1000000);
}

/* The fault: this runs on one thread, for over half of the job. */
FUNCTION void build_mesh(double until) {
    while (now() < until) ITERATE(cells[0], 1000000);
}

/* The fault: each record is a synchronous write of its own. */
FUNCTION void save_trajectory(double until) {
    char record[64] = {0};
    int fd = open("trajectory.dat", O_WRONLY | O_CREAT | O_DSYNC, 0600);
    while (now() < until)
        if (write(fd, record, sizeof record) < 0) exit(1);
    close(fd);
}

/* The fault: each sample is a small file of its own. */
FUNCTION void load_samples(double until) {
    char name[32], text[4096];
    for (int sample = 0; now() < until; sample++) {
        snprintf(name, sizeof name, "samples/%04d", sample % 5000);
        FILE *file = fopen(name, "r");
        if (!file || !fread(text, 1, sizeof text, file)) exit(1);
        fclose(file);
        ITERATE(cells[0], 2000);
    }
}

FUNCTION void advect(double until) {
    while (now() < until) ITERATE(cells[1], 1000000);
}

/* The fault: this takes ten times as long once the file `changed` exists. */
FUNCTION void apply_boundaries(double seconds) {
    double until = now() + seconds * (access("changed", F_OK) ? 1 : 10);
    while (now() < until) ITERATE(cells[2], 1000000);
}

int main(int argc, char **argv) {
    if (argc != 3) return 64;
    const char *name = argv[1];
    double seconds = atof(argv[2]), start = now(), end = start + seconds;
    for (int cell = 0; cell < CELLS; cell++) cells[cell] = 0.1 + cell / 100.0;

    if (!strcmp(name, "imbalance")) {
        while (now() < end) integrate_cells();
    } else if (!strcmp(name, "small-writes")) {
        save_trajectory(end);
    } else if (!strcmp(name, "many-files")) {
        load_samples(end);
    } else if (!strcmp(name, "regression")) {
        advect(start + 0.9 * seconds);
        apply_boundaries(0.1 * seconds);
    } else {
        if (!strcmp(name, "serial-phase")) build_mesh(start + 0.6 * seconds);
        while (now() < end) relax_grid();
    }
    printf("%f\n", cells[0] + cells[1] + cells[2]);
    return 0;
}
