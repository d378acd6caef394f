/* Counts the k-mers, the substrings of K bases, in a part of some FASTA files. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define K 9
#define KMERS (1 << 2 * K)
#define SHOWN 10

static const char BASES[] = "ACGT";
static uint64_t counts[KMERS];

static void require(int holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(1);
    }
}

/* A sequence belongs to the part in which its header begins, so no sequence is split or counted twice. */
static void count_part(const char *path, long part, long parts) {
    static char buffer[1 << 20];
    int code[256] = {0};
    for (int base = 0; base < 4; base++) code[(int)BASES[base]] = code[BASES[base] | 32] = base + 1;
    struct stat about;
    FILE *file = fopen(path, "r");
    require(file && fstat(fileno(file), &about) == 0, path);
    setvbuf(file, buffer, _IOFBF, sizeof buffer);
    off_t from = about.st_size * part / parts, to = about.st_size * (part + 1) / parts;
    require(fseeko(file, from > 0 ? from - 1 : 0, SEEK_SET) == 0, path);

    int last = from > 0 ? getc_unlocked(file) : '\n', is_ours = 0, in_header = 0;
    uint32_t kmer = 0;
    for (off_t at = from, length = 0, c; (c = getc_unlocked(file)) != EOF; at++, last = c) {
        if (c == '>' && last == '\n') {
            if (at >= to) break;
            is_ours = in_header = 1;
            length = 0;
        } else if (c == '\n' || c == '\r') {
            in_header = 0;
        } else if (is_ours && !in_header) {
            length = code[c] ? length + 1 : 0;
            kmer = (kmer << 2 | ((code[c] - 1) & 3)) & (KMERS - 1);
            if (length >= K) counts[kmer]++;
        }
    }
    require(!ferror(file), path);
    /* This data is read only once, so do not let it push other files out of the page cache. */
    posix_fadvise(fileno(file), from, to - from, POSIX_FADV_DONTNEED);
    fclose(file);
}

/* Prints the totals, a checksum of the whole table, and the most common k-mers, whose counts it
 * resets to zero. */
static void print_summary(void) {
    uint64_t total = 0, distinct = 0, checksum = 0;
    for (int kmer = 0; kmer < KMERS; kmer++) {
        total += counts[kmer];
        distinct += counts[kmer] > 0;
        checksum = checksum * 1099511628211u + counts[kmer];
    }
    printf("total %" PRIu64 "\ndistinct %" PRIu64 "\nchecksum %016" PRIx64 "\n", total, distinct, checksum);
    for (int place = 0; place < SHOWN; place++) {
        int best = 0;
        for (int kmer = 0; kmer < KMERS; kmer++)
            if (counts[kmer] > counts[best]) best = kmer;
        for (int shift = 2 * K - 2; shift >= 0; shift -= 2) putchar(BASES[best >> shift & 3]);
        printf(" %" PRIu64 "\n", counts[best]);
        counts[best] = 0;
    }
}
