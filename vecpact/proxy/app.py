"""Assembly of the proxy's HTTP application: Qdrant's REST API, the embeddings API, health checks and metrics."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from vecpact.contract.errors import VecpactError
from vecpact.proxy.access import AccessChecker
from vecpact.proxy.embeddings import ModelResolver
from vecpact.proxy.errors import UpstreamError, format_error, get_http_status
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.metrics import GuardCollector
from vecpact.proxy.model_registry import ModelRegistry
from vecpact.proxy.options import DEFAULT_PROXY_OPTIONS, ProxyOptions
from vecpact.proxy.rest import responses as qdrant_responses
from vecpact.proxy.rest.handler import RestProxy
from vecpact.proxy.upstream import Upstream
from vecpact.server.app import DEFAULT_MAX_QUEUE, create_api
from vecpact.server.embeddings import create_embeddings_router
from vecpact.server.errors import ERROR_HEADERS_BY_STATUS, build_error_response
from vecpact.server.health import NOT_READY_MESSAGE, ReadinessProbe
from vecpact.server.metrics import ServerMetrics
from vecpact.server.request_limits import RequestLimitMiddleware, RequestPolicy, RequestTracker
from vecpact.server.schemas import Truncation
from vecpact.serving.embedder import Embedder
from vecpact.utils.http import is_authorization_status

# A forwarded request holds a connection to Qdrant, which takes far more memory than a small body.
MAX_RUNNING_REQUESTS = 1024

_API_PREFIX = "/v1/"
_OTHER_API_PATHS = ("/metrics", "/openapi.json")
_LIVENESS_PATH = "/livez"
_READINESS_PATH = "/readyz"


class ProxyApplication:
    """The ASGI application of a proxy. Its constructor verifies the models, and sends no request to Qdrant.

    Requests for Qdrant pass through the server's limits, but bypass FastAPI's router and middleware for speed.

    Args:
        upstream: The client for Qdrant. The caller closes it.
        embedders: The models, by the name to serve each under. They are not closed.
        options: The settings of the guard.
        truncation: What /v1/embeddings does with a text over the token limit if the request has no `truncate`.
        max_queue: The number of waiting texts at which a model's queue rejects requests with status 429.

    Attributes:
        gateway: The guard, which the gRPC server shares.
        tracker: Counts the requests in progress of both protocols.
        metrics: The metrics of both protocols.

    Raises:
        ParityError: If a model does not reproduce its probes.
    """

    def __init__(
        self,
        upstream: Upstream,
        embedders: Mapping[str, Embedder],
        options: ProxyOptions = DEFAULT_PROXY_OPTIONS,
        *,
        truncation: Truncation = "NONE",
        max_queue: int = DEFAULT_MAX_QUEUE,
    ) -> None:
        self.metrics = ServerMetrics()
        self.tracker = RequestTracker(options.max_body_bytes, MAX_RUNNING_REQUESTS)
        self._registry = ModelRegistry(embedders, max_queue, self.metrics)
        queued_embedders = [model.embedder for model in self._registry.models]
        self.gateway = Gateway(upstream, queued_embedders, options, load_variant=self._registry.find_or_load_embedder)
        self.metrics.registry.register(GuardCollector(self.gateway.counters))

        self._access = AccessChecker(upstream)
        model_checks = [embedder.check_available for embedder in queued_embedders]
        self._readiness = ReadinessProbe(model_checks, [upstream.check_available])
        self._api = self._create_api(truncation)
        policy = RequestPolicy(self._check_qdrant_access, _build_qdrant_error, options.max_body_bytes)
        self._qdrant_api = RequestLimitMiddleware(RestProxy(self.gateway), policy, self.metrics, self.tracker)

    def close(self) -> None:
        """Stop the threads of the guard and of the models' queues."""
        self.gateway.close()
        self._registry.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one HTTP request."""
        path = scope["path"]
        if path.startswith(_API_PREFIX) or path in _OTHER_API_PATHS:
            await self._api(scope, receive, send)
        elif path in (_LIVENESS_PATH, _READINESS_PATH):
            response = await self._build_health_response(path)
            await response(scope, receive, send)
        else:
            await self._qdrant_api(scope, receive, send)

    def _create_api(self, truncation: Truncation) -> FastAPI:
        resolver = ModelResolver(self.gateway, self._registry)
        router = create_embeddings_router(
            self._registry.models, self.metrics, default_truncation=truncation, resolve_model=resolver.resolve_model
        )
        return create_api([router], self._readiness, RequestPolicy(self._check_api_access), self.metrics, self.tracker)

    async def _build_health_response(self, path: str) -> Response:
        if path == _LIVENESS_PATH:
            return PlainTextResponse("live")
        if await self._readiness.is_ready():
            return PlainTextResponse("ready")
        return _build_qdrant_error(HTTPStatus.SERVICE_UNAVAILABLE, NOT_READY_MESSAGE)

    async def _check_api_access(self, scope: Scope) -> Response | None:
        try:
            await self._access.check_api_request(scope)
        except VecpactError as error:
            if isinstance(error, UpstreamError) and is_authorization_status(error.status):
                return build_error_response(
                    HTTPStatus.UNAUTHORIZED,
                    "the API key is missing or wrong. Send a Qdrant API key in the header Authorization: Bearer KEY.",
                    code="invalid_api_key",
                )
            return build_error_response(get_http_status(error), str(error))
        return None

    async def _check_qdrant_access(self, scope: Scope) -> Response | None:
        try:
            await self._access.check_qdrant_request(scope)
        except VecpactError as error:
            return qdrant_responses.build_error_response(self.gateway.report_error(error), format_error(error))
        return None


def _build_qdrant_error(status: int, message: str) -> Response:
    """Return an error of the server's limits in Qdrant's format."""
    response = qdrant_responses.build_error_response(status, f"vecpact: {message}")
    response.headers.update(ERROR_HEADERS_BY_STATUS.get(status, {}))
    return response
