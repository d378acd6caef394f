#!/usr/bin/env python3
"""A framework that gathers offers on several nodes, and runs one MPICH program across them.

    export ANTHILL_TOKEN=$(anthill token)
    anthill ca >anthill-ca.pem
    SSL_CERT_FILE=anthill-ca.pem examples/mpi_framework.py https://collector:7070 --nodes 2 -- ./ring

mpiexec runs here, and says which helper to start on each node. Each helper is a task. The program
and this folder must be on every node, and the nodes must be able to reach this machine by name.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse
from typing import Any

Json = dict[str, Any]
UNDER_WAY = ("TASK_STAGING", "TASK_RUNNING")


class Connection:
    """One subscription to the scheduler API."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url.rstrip("/") + "/api/v1/scheduler"
        self.headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        self.stream = self.post({"type": "SUBSCRIBE", "subscribe": {"framework_info": {"name": "mpi"}}})
        self.headers["Mesos-Stream-Id"] = self.stream.headers["Mesos-Stream-Id"]
        self.events = self.read()
        self.id = next(self.events)["subscribed"]["framework_id"]

    def post(self, call: Json) -> HTTPResponse:
        request = urllib.request.Request(self.url, json.dumps(call).encode(), self.headers)
        try:
            response: HTTPResponse = urllib.request.urlopen(request)
        except urllib.error.HTTPError as refusal:
            if refusal.code != 307:
                sys.exit(f"{call['type']} was refused: {refusal.read().decode()}")
            self.url = refusal.headers["Location"]
            return self.post(call)
        return response

    def call(self, kind: str, **fields: Any) -> None:
        self.post({"type": kind.upper(), "framework_id": self.id, kind: fields}).close()

    def read(self) -> Iterator[Json]:
        while length := self.stream.readline():
            event = json.loads(self.stream.read(int(length)))
            if event["type"] == "ERROR":
                sys.exit(event["error"]["message"])
            yield event
        sys.exit("the collector hung up")


def gather(connection: Connection, nodes: int, needs: dict[str, int]) -> list[Json]:
    """Keeps one large enough offer from each node, until it has offers from enough nodes."""
    kept: dict[str, Json] = {}
    while len(kept) < nodes:
        event = next(connection.events)
        if event["type"] == "RESCIND":
            kept = {node: offer for node, offer in kept.items() if offer["id"] != event["rescind"]["offer_id"]}
        for offer in event.get("offers", {}).get("offers", []):
            node = offer["agent_id"]["value"]
            has = {part["name"]: part["scalar"]["value"] for part in offer["resources"]}
            if len(kept) < nodes and node not in kept and all(has[name] >= needs[name] for name in needs):
                kept[node] = offer
            else:
                connection.call("decline", offer_ids=[offer["id"]])
    connection.call("suppress")
    return list(kept.values())


def launch(connection: Connection, offer: Json, command: str, needs: dict[str, int]) -> None:
    task = {
        "name": "mpi",
        "task_id": offer["agent_id"],
        "agent_id": offer["agent_id"],
        "resources": [{"name": name, "type": "SCALAR", "scalar": {"value": needs[name]}} for name in needs],
        "command": {"value": command},
    }
    connection.call("accept", offer_ids=[offer["id"]], operations=[{"type": "LAUNCH", "launch": {"task_infos": [task]}}])


def follow(connection: Connection, tasks: int) -> bool:
    """Waits for all the tasks to finish, or one to fail."""
    finished: set[str] = set()
    while len(finished) < tasks:
        event = next(connection.events)
        for offer in event.get("offers", {}).get("offers", []):
            connection.call("decline", offer_ids=[offer["id"]])
        if not (status := event.get("update", {}).get("status")):
            continue
        if "uuid" in status:
            connection.call("acknowledge", task_id=status["task_id"], agent_id=status["agent_id"], uuid=status["uuid"])
        if status["state"] == "TASK_FINISHED":
            finished.add(status["task_id"]["value"])
        elif status["state"] not in UNDER_WAY:
            print(f"{status['task_id']['value']}: {status['state']}: {status['message']}", file=sys.stderr)
            return False
    return True


def run(connection: Connection, options: argparse.Namespace) -> int:
    needs = {"cpus": options.ranks, "mem": options.mem}
    offers = gather(connection, options.nodes, needs)
    hosts = ",".join(f"{offer['hostname']}:{options.ranks}" for offer in offers)
    words = [options.mpiexec, "-launcher", "manual", "-hosts", hosts, "-n", str(options.nodes * options.ranks)]
    mpiexec = subprocess.Popen(words + options.command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    assert mpiexec.stdout
    try:
        for offer in offers:
            if not (line := mpiexec.stdout.readline()).startswith("HYDRA_LAUNCH: "):
                sys.exit(f"{options.mpiexec} is not MPICH's, or has failed")
            launch(connection, offer, line.removeprefix("HYDRA_LAUNCH: "), needs)
        output = (line for line in mpiexec.stdout if line != "HYDRA_LAUNCH_END\n")
        threading.Thread(target=sys.stdout.writelines, args=[output]).start()
        return mpiexec.wait() if follow(connection, len(offers)) else 1
    finally:
        mpiexec.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="any collector's")
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=1, help="on each node")
    parser.add_argument("--mem", type=int, default=512, help="MiB on each node")
    parser.add_argument("--mpiexec", default="mpiexec.hydra")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    token = os.environ.pop("ANTHILL_TOKEN", "") or sys.exit("Set ANTHILL_TOKEN to what `anthill token` prints.")
    connection = Connection(options.url, token)
    try:
        return run(connection, options)
    finally:
        connection.call("teardown")


if __name__ == "__main__":
    sys.exit(main())
