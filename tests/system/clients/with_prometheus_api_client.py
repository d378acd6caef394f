"""Queries the Prometheus API at a URL, with a token, about the ten seconds from a Unix time."""

import sys
from datetime import UTC, datetime, timedelta

from prometheus_api_client import PrometheusApiClientException, PrometheusConnect

url, token, second = sys.argv[1:]
start = datetime.fromtimestamp(int(second), UTC)
end = start + timedelta(seconds=9)

for method in ["GET", "POST"]:
    client = PrometheusConnect(url, headers={"Authorization": f"Bearer {token}"}, method=method)
    assert {"up", "node_load1", "anthill_quorum"} <= set(client.all_metrics())
    assert client.get_label_values("instance") == ["node-1"]
    assert {"__name__", "instance", "mode"} <= set(client.get_label_names())

    [up] = client.get_current_metric_value("up", {"instance": "node-1"})
    assert up["value"][1] == "1"
    [total] = client.custom_query_range("sum by (job) (node_memory_MemTotal_bytes)", start, end, "3")
    assert (total["metric"], len(total["values"])) == ({"job": "node"}, 4)
    [samples] = client.get_metric_range_data("node_load1", start_time=start, end_time=end)
    assert all(start.timestamp() < at <= end.timestamp() for at, _ in samples["values"])

    try:
        client.custom_query("sum(")
    except PrometheusApiClientException as error:
        assert "bad_data" in str(error)
    else:
        raise AssertionError("a bad query was answered")
