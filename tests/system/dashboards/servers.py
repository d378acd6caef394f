"""Runs a local cluster with jobs, and a Prometheus that scrapes it and, optionally, a node_exporter."""

import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from grafana import DataSource

REPOSITORY = Path(__file__).resolve().parents[3]
NODE = "node-1"
# Each job keeps a small and steady share of a CPU busy, and writes a little.
JOB = """
import os, time
held = b"x" * 30_000_000
with open(f"written-{os.getpid()}", "wb", buffering=0) as file:
    while True:
        until = time.process_time() + 0.01
        while time.process_time() < until:
            sum(range(10_000))
        file.write(held[:20_000])
        time.sleep(0.1)
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def eventually(what, holds):
    deadline = time.monotonic() + 120
    while True:
        try:
            if holds():
                return
        except (OSError, AssertionError):
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() <= deadline, f"gave up waiting until {what}"
        time.sleep(0.5)


class Site:
    """Anthill and Prometheus, measuring the same node. `cleanup` is an ExitStack that stops them."""

    def __init__(self, cleanup, *, simulated_hardware):
        self.cleanup = cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=os.environ["ANTHILL_TEST_DIR"])))
        self.environment = os.environ | {"ANTHILL_DIR": str(self.folder / "cluster")}
        if simulated_hardware:
            self.simulate_hardware()
        cleanup.callback(self.run, "down")
        self.run("up", "--detach", "--port", "0", "--cpus", "4", *(["--gpus", "3"] if simulated_hardware else []))
        gpus = ["--gpus", "2"] if simulated_hardware else []
        self.run("submit", "--name", "first", *gpus, "--", "python3", "-c", JOB)
        self.run("submit", "--name", "second", "--", "python3", "-c", JOB)
        self.run("submit", "--name", "waiting", "--cpus", "4", "--", "true")

        address = json.loads(self.run("status", "--json"))["collectors"][0]["address"]
        self.anthill = DataSource(f"http://{address}/prometheus", self.run("token"))
        targets = [self.anthill_target(address)] + ([] if simulated_hardware else [self.start_node_exporter()])
        (self.folder / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": targets}))
        self.prometheus = DataSource(f"http://{self.start_server('prometheus', '--config.file=prometheus.yml', '--storage.tsdb.path=tsdb')}")
        eventually("Prometheus has scraped both jobs", lambda: len(self.current("anthill_job_memory_used_bytes")) == 2)
        eventually("Prometheus has scraped each target", lambda: len(self.current("up == 1")) == len(targets))

    def current(self, query):
        return self.prometheus.series(query, None, time.time(), instant=True)

    def run(self, *arguments):
        command = [os.environ["ANTHILL_TEST_BINARY"], *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True).strip()

    def start_server(self, *command):
        address = free_address()
        process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=self.folder, stderr=subprocess.DEVNULL)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return address

    def start_node_exporter(self):
        # These are the mounts that Anthill leaves out. Debian's build would also leave out /mnt, /media and all of /run.
        excluded = "^/(dev|proc|sys|run/(containerd|credentials|docker|k3s|user)/.+|var/lib/(containerd|containers/storage|docker|kubelet)/.+)($|/)"
        address = self.start_server("prometheus-node-exporter", f"--collector.filesystem.mount-points-exclude={excluded}")
        return {"job_name": "node", "static_configs": [{"targets": [address], "labels": {"instance": NODE, "node": NODE}}]}

    def anthill_target(self, address):
        """Prometheus gets only the anthill_* series from Anthill, so that its node_* series are independent."""
        return {
            "job_name": "anthill",
            "authorization": {"credentials": self.anthill.token},
            "static_configs": [{"targets": [address]}],
            "metric_relabel_configs": [
                {"action": "keep", "source_labels": ["__name__"], "regex": "anthill_.*"},
                {"action": "labeldrop", "regex": "instance|job"},
            ],
        }

    def simulate_hardware(self):
        """Gives the node GPUs, InfiniBand, energy counters, NFS and Lustre, so that their panels have data."""
        root = self.folder / "root"
        lustre = root / "proc/fs/lustre/llite/scratch-ffff0000"
        lustre.mkdir(parents=True)
        (lustre / "stats").write_text("".join(f"{name}_bytes 2 samples [bytes] 1 4095 4096\n" for name in ["read", "write"]))
        archive = Path(os.environ["ANTHILL_TEST_DATA"], "node-trees/node_exporter.tar.gz")
        subprocess.run(["tar", "-C", root, "-xf", archive], check=True)
        (root / "proc/self").symlink_to("10")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", self.folder / "libnvidia-ml.so.1", REPOSITORY / "tests/nvml.c"], check=True)
        self.environment |= {"ANTHILL_HARDWARE_ROOT": str(root), "LD_LIBRARY_PATH": str(self.folder), "NVML_PID_FILE": str(self.folder / "pid")}
