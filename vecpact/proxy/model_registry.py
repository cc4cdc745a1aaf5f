"""The models that a proxy serves, and their variants in the runtimes and dtypes that collections accept."""

import logging
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

from vecpact.contract.errors import VecpactError
from vecpact.contract.fingerprint import Contract
from vecpact.index.matching import can_derive_vector
from vecpact.index.named_vector import NamedVector
from vecpact.server.metrics import ServerMetrics
from vecpact.server.served_models import ServedModel, start_model
from vecpact.serving.embedder import Embedder
from vecpact.serving.loading import load_matching_contract, matches_options
from vecpact.serving.parity import format_variant
from vecpact.serving.runtimes.registry import is_supported, parse_runtime_name

logger = logging.getLogger("vecpact")


def is_same_source_model(first: Contract, second: Contract) -> bool:
    """Return whether two contracts differ at most in their runtime, dtype and dimension."""
    return first.is_same_model(replace(second, dimension=first.dimension))


class ModelRegistry:
    """Verifies models and runs their request queues.

    A proxy cannot read a collection before a caller supplies a key. So a model whose runtime or dtype is "auto" is
    loaded again when a request first needs it in another runtime or dtype that this host has.

    Args:
        embedders: The operator's models, by the name to serve each under. They are not closed.
        max_queue: The number of waiting texts at which a queue rejects requests.
        metrics: Receives the length and the batch sizes of each queue.

    Attributes:
        models: The operator's models, in their original order.

    Raises:
        ParityError: If a model does not reproduce its probes.
    """

    def __init__(self, embedders: Mapping[str, Embedder], max_queue: int, metrics: ServerMetrics) -> None:
        self._embedders = embedders
        self._max_queue = max_queue
        self._metrics = metrics
        self._variants: list[ServedModel] = []
        self._attempted_variants: set[tuple[str, str | None, str]] = set()  # served name, runtime and dtype
        self._lock = threading.Lock()

        with ExitStack() as stack:
            self.models = [self._start_model(stack, name, embedder) for name, embedder in embedders.items()]
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stop the queues after their waiting texts, and close the variants."""
        with self._lock:
            self._stack.close()

    def find_model(self, named_vector: NamedVector) -> ServedModel | None:
        """Return a loaded model whose vectors `named_vector` accepts, if necessary after truncation."""
        for model in (*self.models, *self._variants):
            if can_derive_vector(model.embedder, named_vector):
                return model
        return None

    def find_or_load_model(self, named_vector: NamedVector) -> ServedModel | None:
        """Return the result of `find_model`, after loading a variant if that helps. This blocks, and is thread-safe."""
        for contract in named_vector.accepted_contracts:
            if model := self.find_model(named_vector):
                return model
            for name, embedder in self._embedders.items():
                if is_same_source_model(embedder.contract, contract):
                    with self._lock:
                        self._load_variant(name, embedder, contract)
        return self.find_model(named_vector)

    def find_or_load_embedder(self, named_vector: NamedVector) -> Embedder | None:
        """Return the embedder of the model that `find_or_load_model` returns."""
        model = self.find_or_load_model(named_vector)
        return None if model is None else model.embedder

    def _load_variant(self, name: str, embedder: Embedder, contract: Contract) -> None:
        """Load `embedder` in the runtime and dtype of `contract`, unless that is impossible or has been attempted."""
        bundle = embedder.bundle
        options = embedder.reload_options
        if bundle is None or options is None or not matches_options(contract, options):
            return
        key = _get_variant_key(name, contract)
        is_known = key == _get_variant_key(name, embedder.contract) or key in self._attempted_variants
        if is_known or not is_supported(bundle, contract):
            return

        self._attempted_variants.add(key)
        variant_name = f"{name} ({format_variant(contract)})"
        logger.info("Loading %s, which a collection is pinned to", variant_name)
        try:
            variant = self._stack.enter_context(closing(load_matching_contract(bundle, [contract], options)))
            model = self._start_model(self._stack, variant_name, variant)  # each queue needs its own metric label
        except (VecpactError, OSError) as error:
            logger.warning("Cannot serve %s: %s", variant_name, error)
        else:
            self._variants.append(replace(model, name=name))

    def _start_model(self, stack: ExitStack, name: str, embedder: Embedder) -> ServedModel:
        # A dtype that failed its precision check may still search a collection that was written in that dtype.
        queue = start_model(name, embedder, self._max_queue, self._metrics, should_check_precision=False)
        return stack.enter_context(queue)


def _get_variant_key(name: str, contract: Contract) -> tuple[str, str | None, str]:
    return name, parse_runtime_name(contract.runtime_revision), contract.dtype
