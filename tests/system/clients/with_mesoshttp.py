"""Runs 12 tasks and one that fails, and prints how each ended. Arguments: a token, and the collectors' URLs.

Each task records its start in the file `starts`, and runs until a file named `go` exists.
"""

import json
import os
import sys

from mesoshttp.client import MesosClient

client = MesosClient(sys.argv[2:], frameworkName="twelve", max_reconnect=60)
MesosClient.WAIT_TIME = 1
client.set_credentials("anyone", sys.argv[1])
client.set_failover_timeout(300)
waiting = [f"t{n}" for n in range(12)] + ["bad"]
launched, ends = [], {}


def on_subscribed(driver):
    driver.reconcile([{"task_id": {"value": name}} for name in launched if name not in ends])


def on_offers(offers):
    for offer in offers:
        if not waiting:
            offer.decline()
            continue
        name = waiting.pop(0)
        launched.append(name)
        script = f"cd {os.getcwd()}; echo {name} >>starts; until [ -e go ]; do sleep 0.2; done; test {name} != bad"
        resources = [{"name": part, "type": "SCALAR", "scalar": {"value": value}} for part, value in [("cpus", 1), ("mem", 64)]]
        offer.accept([{"name": name, "task_id": {"value": name}, "resources": resources, "command": {"value": script}}], {"filters": {"refuse_seconds": 0}})


def on_update(update):
    name, state = update["status"]["task_id"]["value"], update["status"]["state"]
    if state not in ("TASK_STAGING", "TASK_RUNNING"):
        ends.setdefault(name, state)
    if not waiting and len(ends) == len(launched):
        client.tearDown()


client.on(MesosClient.SUBSCRIBED, on_subscribed)
client.on(MesosClient.OFFERS, on_offers)
client.on(MesosClient.UPDATE, on_update)
client.register()
print(json.dumps(ends))
