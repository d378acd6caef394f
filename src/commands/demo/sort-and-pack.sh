#!/bin/sh
# Runs three phases twice: the first writes to disk, the second needs memory, and the third needs CPU.
set -eu
data=numbers-$ANTHILL_JOB_ID
trap 'rm -f "$data" "$data.sorted" "$data.gz"' EXIT
trap 'exit 143' TERM

for round in 1 2; do
    echo "Round $round: generating"
    awk 'BEGIN { for (i = 0; i < 7000000; i++) printf "%.9f\n", rand() }' >"$data"
    echo "Round $round: sorting"
    LC_ALL=C sort -n -S 600M "$data" >"$data.sorted"
    echo "Round $round: compressing"
    gzip -4 <"$data.sorted" >"$data.gz"
    wc -c "$data.sorted" "$data.gz"
done
