"""Runs Parsl apps on a block of two nodes, cancels the block by shutting down, and submits a block that fails."""

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.executors.errors import BadStateException
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def share(whole, parts):
    import os

    return whole // parts, os.environ["SLURM_JOB_NUM_NODES"]


def config(**more):
    provider = SlurmProvider(nodes_per_block=2, launcher=SrunLauncher(), walltime="00:05:00", **more)
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    return parsl.Config(executors=[executor], strategy="none", strategy_period=1)


with parsl.load(config()):
    assert [share(12, parts).result() for parts in (2, 3)] == [(6, "2"), (4, "2")]
    assert isinstance(share(1, 0).exception(), ZeroDivisionError)
with parsl.load(config(worker_init="exit 3")):
    assert isinstance(share(1, 1).exception(), BadStateException)
