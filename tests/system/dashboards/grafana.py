"""Reads a dashboard's variables and queries, and sends them as Grafana's Prometheus data source does."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

STEP_SECONDS = 1
# A rate extrapolates over the gaps at its window's ends. With samples 5 s apart, the window must be
# this long for that to change a burst's rate by less than the replay's tolerance.
RATE_SECONDS = 120


@dataclass
class DataSource:
    url: str
    token: str = ""

    def ask(self, path, parameters, *, post):
        url = f"{self.url}/api/v1/{path}"
        form = urlencode(parameters)
        request = Request(url, form.encode()) if post else Request(f"{url}?{form}")
        request.add_header("Authorization", f"Bearer {self.token}")
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                return json.load(response)["data"]
        except HTTPError as error:
            raise AssertionError(f"{url} {parameters}: {error.code} {error.read().decode()}") from None

    def options(self, query, start, end):
        """Answers a variable's query, which has the form label_values(SELECTOR, LABEL)."""
        selector, label = re.fullmatch(r"label_values\((.*),\s*(\w+)\)", query).groups()
        return self.ask(f"label/{label}/values", {"match[]": selector, "start": start, "end": end}, post=False)

    def series(self, query, start, end, *, instant=False):
        """Maps each series' labels to a map from time to value."""
        if instant:
            result = self.ask("query", {"query": query, "time": end}, post=True)["result"]
        else:
            result = self.ask("query_range", {"query": query, "start": start, "end": end, "step": STEP_SECONDS}, post=True)["result"]
        return {
            tuple(sorted(one["metric"].items())): {time: float(value) for time, value in one.get("values") or [one["value"]]}
            for one in result
        }


class Dashboard:
    def __init__(self, path):
        self.model = json.loads(Path(path).read_text())
        self.title = self.model["title"]

    def variables(self):
        """Yields each variable that comes from a query, with that query."""
        for variable in self.model["templating"]["list"]:
            if variable["type"] == "query":
                query = variable["query"]
                yield variable["name"], query if isinstance(query, str) else query["query"]

    def queries(self):
        """Returns each distinct query, with whether it is an instant one."""
        panels = [inner for panel in self.model["panels"] for inner in [panel, *panel.get("panels", [])]]
        targets = [target for panel in panels for target in panel.get("targets", [])]
        return sorted({(target["expr"], bool(target.get("instant"))) for target in targets if target.get("expr")})


def interpolate(query, variables):
    return re.sub(r"\$\{?(\w+)\}?", lambda found: variables[found[1]], query)
