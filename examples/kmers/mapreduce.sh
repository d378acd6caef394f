#!/bin/sh
# mapreduce.sh PARTS AT_ONCE FILE...   counts with an array of map jobs and a reduce job, and prints the summary
set -eu
[ $# -ge 3 ] || { echo "usage: $0 PARTS AT_ONCE FILE..." >&2; exit 2; }
parts=$1 at_once=$2
shift 2
out=$(mktemp -d counts.XXXXXX)
trap 'rm -rf "$out"' EXIT

# shellcheck disable=SC2016
map=$(anthill submit --name kmers-map --kind io --array "0-$((parts - 1))%$at_once" --output "$out/%j.log" -- \
    sh -c 'parts=$1; shift; exec ./kmers map "$ANTHILL_ARRAY_INDEX" "$parts" "$0/$ANTHILL_ARRAY_INDEX.part" "$@"' \
    "$out" "$parts" "$@")
# shellcheck disable=SC2016
reduce=$(anthill submit --name kmers-reduce --after "$map" --near "$map" --output "$out/summary" -- \
    sh -c 'exec ./kmers reduce "$0"/*.part' "$out")
anthill wait "$reduce" >/dev/null || { cat "$out"/*.log >&2; exit 1; }
cat "$out/summary"
