"""Creates the store for a collection. The server modules are imported on demand, so a directory never loads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from vecpact.contract.errors import InputError
from vecpact.index.location import Collection, DirectoryLocation, Location, ServerUrl, parse_location

if TYPE_CHECKING:
    from vecpact.index.stores.server import ServerStore


class Closeable(Protocol):
    """Anything that holds files or connections."""

    def close(self) -> None:
        """Release them."""


@contextmanager
def close_on_error(resource: Closeable) -> Iterator[None]:
    """Close `resource` if the block raises, and leave it open otherwise."""
    try:
        yield
    except BaseException:
        resource.close()
        raise


def connect_server_store(
    location: Location, purpose: str = "this operation", *, follow_alias: bool = False
) -> ServerStore:
    """Connect to a collection, which need not exist or have a contract.

    Args:
        location: The collection's URL, or a `Collection`.
        purpose: What needs a server, for the error message.
        follow_alias: See `ServerStore`.

    Raises:
        InputError: If `location` is a directory or an invalid URL.
    """
    parsed_location = parse_location(location)
    if isinstance(parsed_location, DirectoryLocation):
        raise InputError(
            f"{purpose} needs a collection on a server, such as http://HOST:6333/NAME, but {location} is a local path"
        )
    return create_server_store(parsed_location, follow_alias=follow_alias)


def create_server_store(location: ServerUrl | Collection, *, follow_alias: bool = False) -> ServerStore:
    """Create the store for a parsed location. It does not create the collection."""
    from vecpact.index.stores.connection import ApplicationConnection, UrlConnection
    from vecpact.index.stores.server import ServerStore

    if isinstance(location, Collection):
        return ServerStore(ApplicationConnection(location), location.name, follow_alias=follow_alias)

    connection = UrlConnection(location)
    with close_on_error(connection):
        return ServerStore(connection, location.collection_name, follow_alias=follow_alias)
