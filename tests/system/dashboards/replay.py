"""Replays every query of some dashboards against Anthill and against Prometheus, and compares the answers.

    replay.py NODE_EXPORTER_FULL.json

The two sample the same node at different moments. A value from Anthill therefore agrees if it is
among the values that Prometheus has around the same time, within a tolerance.
"""

import math
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack

from grafana import RATE_SECONDS, Dashboard, interpolate
from servers import REPOSITORY, Site

RANGE_SECONDS = 30
# The agent reads some values only every 5 s.
NEARBY_SECONDS = 6
TOLERANCE = 0.05
# A gauge can spike between one side's samples, so this share of a series' points may disagree.
OUTLIERS = 0.2

# The queries that are expected to differ, and why.
EXPECTED = {
    r"\bprocess_|node_scrape_collector_|node_textfile_": "they describe node_exporter's own process",
    r"node_memory_Zswap": "only Anthill has them, as node_exporter 1.9 does not read them",
    r"node_procs_(running|blocked)|node_udp_queues|node_disk_io_now": "they give a queue in one instant, which the samplers themselves change",
}


def is_among(value, others):
    finite = [other for other in others if math.isfinite(other)]
    if not math.isfinite(value):
        return any(str(other) == str(value) for other in others)
    if not finite:
        return False
    margin = TOLERANCE * max(map(abs, finite))
    return min(finite) - margin <= value <= max(finite) + margin


def difference(ours, theirs, start, end):
    """Describes the first series in which two answers disagree, if there is one."""
    for labels in sorted(ours.keys() | theirs.keys()):
        points = ours.get(labels, {})
        reference = theirs.get(labels, {})
        wrong = []
        compared = [at for at in range(start, end + 1) if at in points or at in reference]
        for at in compared:
            nearby = [value for then, value in reference.items() if abs(then - at) <= NEARBY_SECONDS]
            if at not in points or not is_among(points[at], nearby):
                wrong.append(at)
        if len(wrong) > OUTLIERS * len(compared):
            at = wrong[len(wrong) // 2]
            return f"{dict(labels)}: {len(wrong)} of {len(compared)} points, such as {points.get(at)} for Prometheus's {reference.get(at)}"
    return None


def replay(site, dashboard, start, end):
    """Yields each query with its outcome, and a description if the outcome is a difference."""
    variables = {"__rate_interval": f"{RATE_SECONDS}s", "__range": f"{RANGE_SECONDS}s"}
    for name, query in dashboard.variables():
        ours, theirs = (source.options(interpolate(query, variables), start, end) for source in (site.anthill, site.prometheus))
        assert ours and ours == theirs, f"{query} gives {ours}, and {theirs} in Prometheus"
        variables[name] = ours[0]
    for query, instant in dashboard.queries():
        filled = interpolate(query, variables)
        first = end if instant else start
        ours = site.anthill.series(filled, first, end, instant=instant)
        theirs = site.prometheus.series(filled, first - NEARBY_SECONDS, end + NEARBY_SECONDS)
        fault = difference(ours, theirs, first, end)
        reasons = [reason for pattern, reason in EXPECTED.items() if re.search(pattern, query)]
        if not fault:
            yield query, "agree" if ours else "are empty in both", None
        elif reasons:
            yield query, f"differ because {reasons[0]}", None
        else:
            yield query, "DIFFER", fault


def main(node_exporter_full):
    own = [Dashboard(path) for path in sorted(REPOSITORY.glob("packaging/grafana/*.json"))]
    failures = []
    with ExitStack() as cleanup:
        real = Site(cleanup, simulated_hardware=False)
        simulated = Site(cleanup, simulated_hardware=True)
        start = int(time.time()) + RATE_SECONDS + NEARBY_SECONDS
        end = start + RANGE_SECONDS
        time.sleep(end + NEARBY_SECONDS + 1 - time.time())
        with_data = set()
        for name, site, dashboards in [("this machine", real, [Dashboard(node_exporter_full), *own]), ("simulated hardware", simulated, own)]:
            for dashboard in dashboards:
                outcomes = list(replay(site, dashboard, start, end))
                print(f"{dashboard.title}, on {name}: {len(outcomes)} queries")
                for outcome, count in Counter(outcome for _, outcome, _ in outcomes).most_common():
                    print(f"    {count} {outcome}")
                failures += [f"{query}\n    on {name}, {fault}" for query, _, fault in outcomes if fault]
                with_data |= {query for query, outcome, _ in outcomes if outcome != "are empty in both"}
        # A misspelt metric would be empty on both sides, and so would seem to agree.
        failures += [f"{query}\n    has no data" for dashboard in own for query, _ in dashboard.queries() if query not in with_data]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
