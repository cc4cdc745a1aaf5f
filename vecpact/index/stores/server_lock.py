"""The lock for state changes of a collection on a server."""

import os
import secrets
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from vecpact.contract.errors import AlreadyExistsError, NotFoundError, UnavailableError
from vecpact.index.stores.connection import ServerConnection
from vecpact.utils.http import call_with_retries

_HOLDER_KEY = "holder"


class CollectionLock:
    """A lock that all clients of a collection share.

    Qdrant has no locks, but only one client can create a collection with a certain name. So the lock is an empty
    collection, which stays until it is released or cleared with `vecpact unlock`.

    Args:
        connection: The server.
        collection_name: The collection to lock.
        is_alias: Whether `collection_name` is an alias. All aliases of a collection share its lock.
    """

    def __init__(self, connection: ServerConnection, collection_name: str, *, is_alias: bool) -> None:
        self._connection = connection
        self._collection_name = collection_name
        self._is_alias = is_alias
        self._held_lock_name: str | None = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the lock for the block.

        Raises:
            UnavailableError: If another client still holds the lock after several attempts.
        """
        lock_name = self._resolve_lock_name()
        holder = f"process {os.getpid()} on {socket.gethostname()} since {time.ctime()} ({secrets.token_hex(2)})"
        call_with_retries(lambda: self._acquire(lock_name, holder))

        self._held_lock_name = lock_name  # the alias may move before the lock is released
        try:
            yield
        finally:
            self.release()
            self._held_lock_name = None

    def release(self) -> bool:
        """Release the lock, whichever client holds it, and return whether it was held."""
        return self._connection.client.delete_collection(self._held_lock_name or self._resolve_lock_name())

    def _acquire(self, lock_name: str, holder: str) -> None:
        try:
            self._connection.client.create_vectorless_collection(lock_name, {_HOLDER_KEY: holder})
        except AlreadyExistsError:
            current_holder = self._read_holder(lock_name)
            if current_holder == holder:  # a retried request found the result of its own first attempt
                return
            location = self._connection.location
            raise UnavailableError(
                f"{location} is locked by {current_holder}. If that process has ended, clear the lock with: "
                f"vecpact unlock {shlex.quote(location)}"
            ) from None

    def _read_holder(self, lock_name: str) -> str | None:
        try:
            description = self._connection.reader.describe_collection(lock_name)
        except NotFoundError:
            return None
        metadata: dict[str, str] = description["config"].get("metadata") or {}
        return metadata.get(_HOLDER_KEY)

    def _resolve_lock_name(self) -> str:
        collection_name = self._collection_name
        if self._is_alias:
            collection_name = self._connection.reader.read_aliases().get(collection_name, collection_name)
        return f"{collection_name}__lock"
