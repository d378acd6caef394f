#!/bin/sh
set -eu
checkpoint=checkpoint-$ANTHILL_JOB_ID
trap 'rm -f "$checkpoint"' EXIT
trap 'exit 143' TERM

for step in 1 2 3 4 5; do
    sleep 3
    echo "Saving checkpoint $step"
    dd if=/dev/urandom of="$checkpoint" bs=1M count=64 conv=fsync 2>/dev/null
done
