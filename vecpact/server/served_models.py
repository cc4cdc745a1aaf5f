"""The models that a server runs, each behind a request queue."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus

from vecpact.contract.errors import format_value
from vecpact.contract.probes import Role
from vecpact.server.errors import ApiError
from vecpact.server.metrics import ServerMetrics
from vecpact.serving.backends.scheduler import SchedulerBackend
from vecpact.serving.embedder import Embedder
from vecpact.serving.parity import verify_parity

logger = logging.getLogger("vecpact")

# NIM's clients can append one of these to a model's name instead of sending input_type.
_ROLE_BY_NAME_SUFFIX: dict[str, Role] = {"query": "query", "passage": "document"}


@dataclass(frozen=True)
class ServedModel:
    """A model whose texts are batched across requests.

    Attributes:
        name: The name under which the server lists it.
        embedder: The embedder, with `scheduler` as its backend.
        scheduler: The request queue.
    """

    name: str
    embedder: Embedder
    scheduler: SchedulerBackend


@dataclass(frozen=True)
class ModelSelection:
    """What the `model` field of a request selects.

    Attributes:
        model: The model.
        role: The role that the suffix of the name specifies, if any.
        dimension: The dimension for a request without `dimensions`, or None for the model's own.
    """

    model: ServedModel
    role: Role | None = None
    dimension: int | None = None


@contextmanager
def start_model(
    name: str, embedder: Embedder, max_queue: int, metrics: ServerMetrics, *, should_check_precision: bool
) -> Iterator[ServedModel]:
    """Verify a model on all of its probes, and run its request queue until the block ends.

    Args:
        name: The name to serve it under.
        embedder: The model. It is not closed.
        max_queue: The number of waiting texts at which the queue rejects requests.
        metrics: Receives the queue's length and batch sizes.
        should_check_precision: Whether to refuse a dtype that failed the export's precision check.

    Raises:
        ParityError: If the model fails one of these checks.
    """
    logger.info("Checking parity of %s", name)
    if should_check_precision:
        embedder.check_precision()
    verify_parity(embedder)

    observe_batch_size = metrics.batch_size.labels(name).observe
    scheduler = SchedulerBackend(embedder.backend, embedder.contract.dimension, max_queue, observe_batch_size)
    with closing(scheduler):
        # A runtime prepares for bulk batches on first use, and no request should wait for that.
        embedder.backend.embed_batch(embedder.preprocessor.tokenize(["a"], "query"), "query")
        metrics.queue_length.labels(name).set_function(scheduler.count_waiting)
        yield ServedModel(name, embedder.with_backend(scheduler), scheduler)


def select_model(models: Sequence[ServedModel], name: str | None) -> ModelSelection:
    """Find the model that a request names.

    Args:
        models: The server's models.
        name: A served name or an embedder's own name, optionally followed by "-query" or "-passage". It is optional
            if there is only one model.

    Raises:
        ApiError: With status 404, if no model has that name.
    """
    if not name and len(models) == 1:
        return ModelSelection(models[0])
    if model := _find_model(models, name):
        return ModelSelection(model)

    base_name, role = split_role_suffix(name or "")
    model = _find_model(models, base_name)
    if model is None:
        served_names = ", ".join(served_model.name for served_model in models)
        raise ApiError(
            f"model is {format_value(name)}, but this server has {served_names}. Set model to one of these names.",
            param="model",
            status=HTTPStatus.NOT_FOUND,
            code="model_not_found",
        )
    return ModelSelection(model, role)


def split_role_suffix(name: str) -> tuple[str, Role | None]:
    """Return `name` without a suffix "-query" or "-passage", and the role that this suffix specifies, if any."""
    base_name, separator, suffix = name.rpartition("-")
    if separator and suffix in _ROLE_BY_NAME_SUFFIX:
        return base_name, _ROLE_BY_NAME_SUFFIX[suffix]
    return name, None


def _find_model(models: Sequence[ServedModel], name: str | None) -> ServedModel | None:
    for model in models:
        if name in (model.name, model.embedder.name):
            return model
    return None
