"""Runs a command, waits for all of its descendants, and prints their CPU time as `cpu SECONDS`.

If $UNTIL is set, the command is stopped when that file appears.
"""
import ctypes
import os
import resource
import signal
import sys
import threading
import time

PR_SET_CHILD_SUBREAPER = 36

ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
command = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
is_stopped = False


def stop_when_told():
    global is_stopped
    while not os.path.exists(os.environ["UNTIL"]):
        time.sleep(0.2)
    is_stopped = True
    os.kill(command, signal.SIGTERM)


if "UNTIL" in os.environ:
    threading.Thread(target=stop_when_told, daemon=True).start()
while True:
    try:
        pid, status = os.wait()
    except ChildProcessError:
        break
    if pid == command:
        exit_code = os.waitstatus_to_exitcode(status)
usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
print("cpu", sum(usage.ru_utime + usage.ru_stime for usage in usages), flush=True)
sys.exit(0 if is_stopped else exit_code)
