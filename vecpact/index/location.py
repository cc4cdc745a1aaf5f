"""Where an index is: a directory, the URL of a collection, or a collection behind the caller's own client."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import SplitResult, unquote

from vecpact.contract.errors import InputError, format_value
from vecpact.utils.http import parse_url

if TYPE_CHECKING:
    from qdrant_client import QdrantClient

_COLLECTION_NAME_PATTERN = re.compile(r"[^\x00-\x1f<>:\"/\\|?*#%]{1,249}")
_INVALID_URL_MESSAGE = (  # it does not repeat the URL, which may contain a key
    "the URL of an index must have the form http(s)://HOST:6333/COLLECTION, without a password or a query. Put an API "
    "key in QDRANT_API_KEY, and a gRPC port other than 6334 in QDRANT_GRPC_PORT."
)


class Collection(NamedTuple):
    """A Qdrant collection that is accessed through the caller's own client.

    It can be used wherever the location of an index is expected. vecpact never closes the client.

    Attributes:
        client: A synchronous Qdrant client.
        name: The name of the collection, or of an alias.
    """

    client: QdrantClient
    name: str


@dataclass(frozen=True)
class DirectoryLocation:
    """An index directory, which the embedded engine opens.

    Attributes:
        path: The directory, as the user named it.
    """

    path: Path


@dataclass(frozen=True)
class ServerUrl:
    """The URL of a collection on a Qdrant server.

    Attributes:
        url: The URL, as the user wrote it.
        root: The root of the server's REST API. It has a path if the server is behind a reverse proxy.
        collection_name: The name of the collection, or of an alias.
    """

    url: str
    root: SplitResult
    collection_name: str


type Location = str | Path | Collection  # a directory, http(s)://HOST:6333/COLLECTION, or a Collection


def is_directory_location(location: Location) -> bool:
    """Return whether `location` is a local path. The path need not exist."""
    return not isinstance(location, Collection) and "://" not in str(location)


def parse_location(location: Location) -> DirectoryLocation | ServerUrl | Collection:
    """Determine which kind of location a user has named, without accessing it.

    Raises:
        InputError: If `location` is a URL that cannot name a collection.
    """
    if isinstance(location, Collection):
        return location
    if is_directory_location(location):
        return DirectoryLocation(Path(str(location)))
    return _parse_server_url(str(location))


def check_collection_name(name: str) -> str:
    """Return `name`, or raise InputError if it is not valid for a collection or an alias."""
    if not isinstance(name, str) or not _COLLECTION_NAME_PATTERN.fullmatch(name) or not name.strip("."):
        raise InputError(f"{format_value(name)} is not a valid collection name; use letters, digits, - and _")
    return name


def _parse_server_url(url: str) -> ServerUrl:
    parts = parse_url(url, ("http", "https"), _INVALID_URL_MESSAGE)
    path_prefix, _, name = parts.path.rstrip("/").rpartition("/")
    if not name or parts.fragment:
        raise InputError(_INVALID_URL_MESSAGE)

    root = parts._replace(path=path_prefix.removesuffix("/collections"))
    return ServerUrl(url, root, check_collection_name(unquote(name)))
