"""Prometheus metrics, and the route that exposes them."""

from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class ServerMetrics:
    """The metrics of one server, in a registry of its own so that several servers can run in one process."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.request_seconds = Histogram(
            "vecpact_request_seconds",
            "Seconds from the arrival of a request to the start of its response",
            ["route", "status"],
            registry=self.registry,
        )
        self.token_count = Counter(
            "vecpact_tokens", "Tokens embedded by /v1/embeddings", ["model"], registry=self.registry
        )
        self.truncated_count = Counter(
            "vecpact_truncated_texts", "Texts truncated by /v1/embeddings", ["model"], registry=self.registry
        )
        self.queue_length = Gauge(
            "vecpact_waiting_texts", "Texts waiting in the queue", ["model"], registry=self.registry
        )
        self.batch_size = Histogram(
            "vecpact_batch_texts", "Texts in one batch", ["model"], buckets=_BATCH_SIZE_BUCKETS, registry=self.registry
        )


def create_metrics_router(metrics: ServerMetrics) -> APIRouter:
    """Return the router for /metrics and /v1/metrics."""
    router = APIRouter()

    @router.get("/metrics")
    @router.get("/v1/metrics")
    async def get_metrics() -> Response:
        """Return the server's metrics in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
