/* kmers_mpi FILE...   each rank counts a part of each file, and rank 0 prints a summary */
#include <mpi.h>

#include "count.h"

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int n = 1; n < argc; n++) count_part(argv[n], rank, size);
    MPI_Reduce(rank == 0 ? MPI_IN_PLACE : counts, counts, KMERS, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) print_summary();
    MPI_Finalize();
    return 0;
}
