"""A synchronous view of an AsyncQdrantClient, for code that runs in a worker thread."""

import asyncio
import inspect
from collections.abc import Callable
from typing import cast

from qdrant_client import AsyncQdrantClient, QdrantClient


def is_async_client(client: object) -> bool:
    """Return whether the methods of a Qdrant client are coroutine functions."""
    return inspect.iscoroutinefunction(getattr(client, "get_collection", None))


class BlockingClient:
    """Runs the calls of a worker thread on the application's event loop, and blocks the thread until each returns.

    Attributes:
        init_options: The constructor arguments of the wrapped client, as a QdrantClient exposes them.
    """

    _event_loop: asyncio.AbstractEventLoop

    def __init__(self, client: AsyncQdrantClient) -> None:
        self._client = client
        self.init_options = client.init_options

    def to_qdrant_client(self) -> QdrantClient:
        """Return this object as a QdrantClient, whose methods it provides through `__getattr__`."""
        return cast(QdrantClient, self)

    async def run_in_thread[**Parameters, Result](
        self, function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Call `function` in a worker thread. Its calls to this client run on the current event loop."""
        self._event_loop = asyncio.get_running_loop()
        return await asyncio.to_thread(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., object]:
        method = getattr(self._client, name)

        def call_and_wait(*args: object, **kwargs: object) -> object:
            return asyncio.run_coroutine_threadsafe(method(*args, **kwargs), self._event_loop).result()

        return call_and_wait
