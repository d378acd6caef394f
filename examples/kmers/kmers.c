/* kmers generate FILE MEGABYTES SEED   writes random sequences
 * kmers map PART PARTS OUT FILE...     counts one part of each file into OUT; parts are numbered from 0
 * kmers reduce OUT...                  adds up the maps' counts, and prints a summary */
#include <unistd.h>

#include "count.h"

#define LINE 80
#define LINES_PER_SEQUENCE 100

static void generate(const char *path, double megabytes, uint64_t state) {
    FILE *file = fopen(path, "w");
    require(file != NULL, path);
    for (long line = 0; line * (LINE + 1) < megabytes * 1e6; line++) {
        if (line % LINES_PER_SEQUENCE == 0) fprintf(file, ">read%ld\n", line / LINES_PER_SEQUENCE);
        for (int column = 0; column < LINE; column++) {
            state = state * 6364136223846793005u + 1442695040888963407u;
            putc_unlocked(state >> 52 == 0 ? 'N' : BASES[state >> 40 & 3], file);
        }
        putc_unlocked('\n', file);
    }
    require(fflush(file) == 0 && fsync(fileno(file)) == 0, path);
    posix_fadvise(fileno(file), 0, 0, POSIX_FADV_DONTNEED);
}

static void add(const char *path) {
    static uint64_t more[KMERS];
    FILE *file = fopen(path, "r");
    require(file && fread(more, sizeof more, 1, file) == 1, path);
    for (int kmer = 0; kmer < KMERS; kmer++) counts[kmer] += more[kmer];
    fclose(file);
}

int main(int argc, char **argv) {
    if (argc == 5 && !strcmp(argv[1], "generate")) {
        generate(argv[2], atof(argv[3]), atol(argv[4]));
    } else if (argc > 5 && !strcmp(argv[1], "map") && atol(argv[3]) > 0) {
        for (int n = 5; n < argc; n++) count_part(argv[n], atol(argv[2]), atol(argv[3]));
        FILE *out = fopen(argv[4], "w");
        require(out && fwrite(counts, sizeof counts, 1, out) == 1 && fclose(out) == 0, argv[4]);
    } else if (argc > 2 && !strcmp(argv[1], "reduce")) {
        for (int n = 2; n < argc; n++) add(argv[n]);
        print_summary();
    } else {
        fputs("usage: kmers generate FILE MEGABYTES SEED | map PART PARTS OUT FILE... | reduce OUT...\n", stderr);
        return 2;
    }
    return 0;
}
