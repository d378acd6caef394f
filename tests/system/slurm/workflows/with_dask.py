"""Runs work in a Dask worker's job, cancels that job by scaling down, and submits a worker that cannot start."""

import subprocess
import time

from dask.distributed import Client
from dask_jobqueue import SLURMCluster


def until_listed(state):
    while state not in subprocess.check_output(["sacct", "-nX", "-o", "state"], text=True):
        time.sleep(0.2)


def cluster(**more):
    return SLURMCluster(
        cores=2,
        processes=1,
        memory="1GB",
        queue="default",
        account="default",
        walltime="00:05:00",
        log_directory="logs",
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
        **more,
    )


if __name__ == "__main__":
    with cluster() as working, Client(working) as client:
        working.scale(jobs=1)
        assert client.submit(sum, client.map(abs, range(-50, 50))).result() == 2500
        assert isinstance(client.submit(divmod, 1, 0).exception(), ZeroDivisionError)
    until_listed("CANCELLED")
    with cluster(job_script_prologue=["exit 3"]) as broken:
        broken.scale(jobs=1)
        until_listed("FAILED")
