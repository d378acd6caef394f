#!/bin/sh
# mpi.sh RANKS FILE...   counts with one MPI job, and prints the summary
set -eu
[ $# -ge 2 ] || { echo "usage: $0 RANKS FILE..." >&2; exit 2; }
ranks=$1
shift
summary=$(mktemp summary.XXXXXX)
trap 'rm -f "$summary"' EXIT

job=$(anthill submit --name kmers-mpi --kind io --tasks "$ranks" --output "$summary" -- "${MPIRUN:-mpirun}" ./kmers_mpi "$@")
anthill wait "$job" >/dev/null || { cat "$summary" >&2; exit 1; }
cat "$summary"
