"""The models of a proxy, and the threads in which requests wait for them."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from vecpact.contract.dtypes import get_base_dtype
from vecpact.contract.fingerprint import Contract
from vecpact.contract.parameters import format_parameter
from vecpact.index.matching import can_derive_vector
from vecpact.index.named_vector import NamedVector
from vecpact.serving.embedder import Embedder
from vecpact.serving.runtimes.registry import parse_runtime_name

# A thread mostly waits for the model's queue. Queries have threads of their own, so that bulk writes cannot block them.
_MAX_WRITE_THREADS = 8
_MAX_QUERY_THREADS = 32


# Loads a served model in the runtime and dtype of a named vector, or returns None if none fits. It may block.
type VariantLoader = Callable[[NamedVector], Embedder | None]


class ModelPool:
    """Selects the served model for a named vector. It never loads a bundle whose path a collection records.

    Args:
        embedders: The served models, in the operator's order.
        load_variant: Is called for a named vector that accepts none of them.
    """

    def __init__(self, embedders: Sequence[Embedder], load_variant: VariantLoader | None = None) -> None:
        self.embedders = list(embedders)
        self._load_variant = load_variant
        # By the served model, and the contract and the probe vectors that it was verified against.
        self._verified_embedders: dict[tuple[Embedder, Contract, bytes], Embedder] = {}
        self._write_executor = ThreadPoolExecutor(_MAX_WRITE_THREADS, "vecpact-proxy-write")
        self._query_executor = ThreadPoolExecutor(_MAX_QUERY_THREADS, "vecpact-proxy-query")

    def close(self) -> None:
        """Stop the threads after their current work. The embedders stay open."""
        self._write_executor.shutdown(wait=False, cancel_futures=True)
        self._query_executor.shutdown(wait=False, cancel_futures=True)

    async def run_write[T](self, action: Callable[[], T]) -> T:
        """Call `action`, which embeds documents, outside the event loop."""
        return await asyncio.wrap_future(self._write_executor.submit(action))

    async def run_query[T](self, action: Callable[[], T]) -> T:
        """Call `action`, which embeds queries, outside the event loop."""
        return await asyncio.wrap_future(self._query_executor.submit(action))

    def find_served_embedder(self, named_vector: NamedVector) -> Embedder | None:
        """Return the model whose vectors `named_vector` accepts, if necessary after truncation. No model runs."""
        for embedder in self.embedders:
            if embedder.contract in named_vector.accepted_contracts:
                return embedder
        for embedder in self.embedders:
            if can_derive_vector(embedder, named_vector):
                return embedder
        return None

    def find_embedder(self, named_vector: NamedVector) -> Embedder | None:
        """Return a verified embedder with the dimension of `named_vector`. The first call for it runs the model.

        Raises:
            ParityError: If the model does not reproduce the probes of `named_vector`.
        """
        served_embedder = self.find_served_embedder(named_vector)
        if served_embedder is None and self._load_variant is not None:
            served_embedder = self._load_variant(named_vector)
        if served_embedder is None:
            return None

        probes = named_vector.spec.short_probes
        key = (served_embedder, named_vector.contract, b"".join(probe.vector.tobytes() for probe in probes))
        if key not in self._verified_embedders:
            embedder = served_embedder
            if embedder.contract.dimension != named_vector.contract.dimension:
                embedder = embedder.truncate(named_vector.contract.dimension)
            embedder.verify_probes(probes, named_vector.get_probe_dtype(embedder.contract))
            self._verified_embedders[key] = embedder
        return self._verified_embedders[key]

    def describe_missing_model(self, named_vector: NamedVector) -> str:
        """Return the next step for the operator if no served model fits `named_vector`."""
        contract = named_vector.contract
        for embedder in self.embedders:
            if contract.is_same_model(replace(embedder.contract, dimension=contract.dimension)):
                runtime = format_parameter("runtime", parse_runtime_name(contract.runtime_revision) or "RUNTIME")
                dtype = format_parameter("dtype", get_base_dtype(contract.dtype).value)
                return (
                    f"The served model {embedder.name} differs only in its runtime or dtype. Start the proxy with "
                    f"{runtime} and {dtype}, or add its contract to the collection with `vecpact certify`."
                )
        return f"Start the proxy with {named_vector.model or 'that model'}."
