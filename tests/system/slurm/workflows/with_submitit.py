"""Uses submitit to run an array, a job on two nodes, and jobs that fail, are cancelled, or are preempted."""

import os
import time
from pathlib import Path

import submitit


def place():
    job = submitit.JobEnvironment()
    return job.global_rank, job.num_tasks, job.hostnames


def endless(mark):
    Path(mark).touch()
    time.sleep(600)


class Resumable(submitit.helpers.Checkpointable):
    def __call__(self):
        return os.environ.get("SLURM_RESTART_COUNT") or endless("resumable")


def until(holds):
    while not holds():
        time.sleep(0.1)


executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
executor.update_parameters(timeout_min=5, mem_gb=1, slurm_array_parallelism=2)
squares = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
broken = executor.submit(divmod, 1, 0)
cancelled = executor.submit(endless, "endless")
resumable = executor.submit(Resumable())
executor.update_parameters(nodes=2, tasks_per_node=1)
wide = executor.submit(place)

until(Path("endless").exists)
cancelled.cancel()
until(Path("resumable").exists)
resumable._interrupt()

assert [job.result() for job in squares] == [4, 9, 16]
assert wide.results() == [(rank, 2, ["node-1", "node-2"]) for rank in (0, 1)]
assert "ZeroDivisionError" in str(broken.exception())
assert resumable.result() == "1"
for job, state in [(squares[2], "COMPLETED"), (broken, "FAILED"), (cancelled, "CANCELLED")]:
    until(lambda job=job, state=state: job.get_info(mode="force").get("State") == state)
