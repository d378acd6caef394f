#!/bin/sh
echo "Hashing on one of $ANTHILL_CPUS CPUs for 20 seconds"
# The system's tools have no symbols, so Python makes a more readable flame graph.
if command -v python3 >/dev/null; then
    cat >mine.py <<'PYTHON'
import hashlib
import json
import time


def encode(block):
    return json.dumps(block, sort_keys=True).encode()


def digest(block):
    return hashlib.sha256(encode(block)).hexdigest()


def mine(previous):
    block = {"previous": previous, "nonce": 0, "payments": list(range(200))}
    while not digest(block).startswith("000"):
        block["nonce"] += 1
    return digest(block)


last = ""
until = time.monotonic() + 20
while time.monotonic() < until:
    last = mine(last)
print("The last block is", last)
PYTHON
    exec python3 mine.py
fi
timeout 20 sha256sum /dev/zero
[ $? -eq 124 ]
