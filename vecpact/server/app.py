"""Assembly of the FastAPI application from its models, routes and middleware."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from fastapi import APIRouter, FastAPI

from vecpact.contract.errors import NotFoundError
from vecpact.index.index import Index
from vecpact.server.access import check_server_access
from vecpact.server.embeddings import create_embeddings_router
from vecpact.server.errors import install_error_handlers
from vecpact.server.health import ReadinessProbe, create_health_router
from vecpact.server.index_routes import create_index_router
from vecpact.server.metrics import ServerMetrics, create_metrics_router
from vecpact.server.request_limits import RequestLimitMiddleware, RequestPolicy, RequestTracker
from vecpact.server.schemas import Truncation
from vecpact.server.served_models import start_model
from vecpact.serving.embedder import Embedder

DEFAULT_MAX_QUEUE = 4096


@contextmanager
def open_application(
    embedders: Mapping[str, Embedder],
    *,
    index_location: str | Path | None = None,
    api_key: str | None = None,
    max_queue: int = DEFAULT_MAX_QUEUE,
    truncation: Truncation = "NONE",
) -> Iterator[FastAPI]:
    """Verify the models, start their request queues, and open the index until the block ends.

    Args:
        embedders: The models, by the name to serve each under.
        index_location: An index to serve too, with the model of its active vector. It is created if it does not exist.
        api_key: The bearer token that clients must send. If None, only requests to a loopback name are accepted.
        max_queue: The number of waiting texts at which a queue rejects requests with status 429.
        truncation: What /v1/embeddings does with a text over the token limit if the request has no `truncate`.

    Yields:
        The application. Its `state.request_tracker` counts the requests in progress.

    Raises:
        ParityError: If a model does not reproduce its probes.
        ContractMismatch: If the index accepts none of the models.
    """
    metrics = ServerMetrics()
    # A dtype that failed its precision check may still search an index that was written in that dtype.
    should_check_precision = index_location is None

    with ExitStack() as stack:
        models = []
        for name, embedder in embedders.items():
            model = stack.enter_context(
                start_model(name, embedder, max_queue, metrics, should_check_precision=should_check_precision)
            )
            models.append(model)
        queued_embedders = [model.embedder for model in models]
        routers = [create_embeddings_router(models, metrics, default_truncation=truncation)]

        readiness_checks = [embedder.check_available for embedder in queued_embedders]
        if index_location is not None:
            index = stack.enter_context(_open_or_create_index(index_location, queued_embedders))
            routers.append(create_index_router(index, [embedder.contract for embedder in queued_embedders]))
            readiness_checks.append(index.store.check_available)

        policy = RequestPolicy(partial(check_server_access, api_key))
        yield create_api(routers, ReadinessProbe(readiness_checks), policy, metrics, RequestTracker())


def create_api(
    routers: Sequence[APIRouter],
    readiness: ReadinessProbe,
    policy: RequestPolicy,
    metrics: ServerMetrics,
    tracker: RequestTracker,
) -> FastAPI:
    """Return an application with `routers`, the health and metrics routes, the request limits and OpenAI's errors."""
    installed_versions = [distribution.version for distribution in distributions(name="vecpact")]
    app = FastAPI(
        title="vecpact",
        version=installed_versions[0] if installed_versions else "unknown",  # a Triton repository has only the code
        docs_url=None,  # Swagger UI and ReDoc would load scripts from third-party hosts
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for router in (*routers, create_health_router(readiness), create_metrics_router(metrics)):
        app.include_router(router)

    install_error_handlers(app)
    app.state.request_tracker = tracker
    app.add_middleware(RequestLimitMiddleware, policy=policy, metrics=metrics, tracker=tracker)
    return app


def _open_or_create_index(location: str | Path, embedders: Sequence[Embedder]) -> Index:
    try:
        return Index.open(location, embedders)
    except NotFoundError:
        return Index.create(location, embedders)
