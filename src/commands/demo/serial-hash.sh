#!/bin/sh
echo "Hashing on one of $ANTHILL_CPUS CPUs for 20 seconds"
timeout 20 sha256sum /dev/zero
[ $? -eq 124 ]
