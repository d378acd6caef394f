#!/bin/sh
# tail keeps a line until it ends, and this one never does.
for megabytes in $(seq 16 16 256); do
    echo "Holding $megabytes MB" >&2
    head -c 16000000 /dev/zero
    sleep 1
done | tail -n 1 >/dev/null
