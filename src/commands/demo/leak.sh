#!/bin/sh
# tail holds a line in memory until the line ends. This input has no newline, so tail keeps growing.
for megabytes in $(seq 16 16 256); do
    echo "Holding $megabytes MB" >&2
    head -c 16000000 /dev/zero
    sleep 1
done | tail -n 1 >/dev/null
