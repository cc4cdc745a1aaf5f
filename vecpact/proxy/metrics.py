"""The Prometheus metrics of the guard."""

from collections.abc import Iterator
from typing import override

from prometheus_client.metrics_core import CounterMetricFamily
from prometheus_client.registry import Collector

from vecpact.proxy.context import GuardCounters


class GuardCollector(Collector):
    """Reads the guard's counters at each scrape, so that a request takes no lock to count."""

    def __init__(self, counters: GuardCounters) -> None:
        self._counters = counters

    @override
    def collect(self) -> Iterator[CounterMetricFamily]:
        counters = self._counters
        yield CounterMetricFamily(
            "vecpact_proxy_written_points", "Points whose guarded vector was accepted", counters.written_points
        )
        yield CounterMetricFamily(
            "vecpact_proxy_embedded_texts", "Texts embedded for writes and queries", counters.embedded_texts
        )

        refusals = CounterMetricFamily("vecpact_proxy_refusals", "Requests that failed in the guard", labels=["reason"])
        for reason, count in counters.refusals.items():
            refusals.add_metric([reason], count)
        yield refusals
