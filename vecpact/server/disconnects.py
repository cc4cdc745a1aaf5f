"""Cancellation of a request whose client has disconnected."""

import asyncio
from collections.abc import Callable
from types import TracebackType

from starlette.types import Receive

_WATCH_DELAY_SECONDS = 0.05  # most requests end before that, and save the cost of a second task


class DisconnectWatcher:
    """An asynchronous context manager that cancels its block, without an error, if the client disconnects.

    Args:
        receive: The ASGI function of a request whose body has been read.
        should_cancel: Is called after a disconnect. If it returns False, the block continues.
    """

    def __init__(self, receive: Receive, should_cancel: Callable[[], bool]) -> None:
        self._receive = receive
        self._should_cancel = should_cancel
        self._cancel_scope = asyncio.timeout(None)
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def __aenter__(self) -> None:
        await self._cancel_scope.__aenter__()
        self._watcher = asyncio.get_running_loop().call_later(_WATCH_DELAY_SECONDS, self._start_task)

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None  # it refers to this object, so the request would stay in memory until a collection
        try:
            await self._cancel_scope.__aexit__(error_type, error, traceback)
        except TimeoutError:  # the scope raises it only for its own cancellation
            return True
        return False

    def _start_task(self) -> None:
        self._watcher = asyncio.create_task(self._cancel_on_disconnect())

    async def _cancel_on_disconnect(self) -> None:
        await self._receive()  # after the body, the only possible message is the disconnect
        if self._should_cancel():
            self._cancel_scope.reschedule(0)
