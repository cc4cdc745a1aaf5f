"""Thread-safe access to the embedded engine's shard, with its errors translated."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import qdrant_edge

from vecpact.contract.errors import NotFoundError, VecpactError
from vecpact.data.index_marker import STATE_FILE
from vecpact.index.stores.edge_files import POINTS_DIRECTORY
from vecpact.utils.forking import ForkGuard

ENGINE_FORK_GUARD = ForkGuard("the embedded Qdrant engine")


class ReloadableShard:
    """The shard of an index directory, which can be closed and loaded again while other threads use it.

    Attributes:
        lock: Held while the shard is used, and by a caller that replaces it. Calls to the engine hold the GIL, so this
            costs no concurrency.
    """

    def __init__(self, index_directory: Path) -> None:
        self.lock = threading.RLock()
        self._index_directory = index_directory
        self._shard: qdrant_edge.EdgeShard | None = None

    @property
    def is_loaded(self) -> bool:
        """Whether the shard can be used."""
        return self._shard is not None

    def load(self, points_directory: Path, config: qdrant_edge.EdgeConfig | None = None) -> None:
        """Load the shard from the engine's directory. `config` overrides the stored configuration."""
        with translate_engine_errors(self._index_directory):
            self._shard = qdrant_edge.EdgeShard.load(str(points_directory), config)

    def close(self) -> None:
        """Flush and close the shard, if it is loaded."""
        shard = self._shard
        self._shard = None
        if shard is not None:
            with translate_engine_errors(self._index_directory):
                shard.flush()
                shard.close()

    @contextmanager
    def use(self) -> Iterator[qdrant_edge.EdgeShard]:
        """Yield the engine's shard, which is not replaced until the block ends.

        Raises:
            VecpactError: If the shard is closed, this process is a forked child, or the engine fails in the block.
        """
        ENGINE_FORK_GUARD.check()
        with self.lock, translate_engine_errors(self._index_directory):
            if self._shard is None:
                raise VecpactError(f"the index at {self._index_directory} is closed; open it again")
            yield self._shard

    def read_info(self) -> qdrant_edge.ShardInfo:
        """Return the shard's counts and payload indexes."""
        with self.use() as shard:
            return shard.info()


@contextmanager
def translate_engine_errors(index_directory: Path) -> Iterator[None]:
    """Convert an error of the engine in the block to a VecpactError, or to NotFoundError for a missing point."""
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # the engine never raises a subclass
            raise
        if str(error).startswith("No point with id"):
            raise NotFoundError(str(error)) from error
        first_line = str(error).partition("\n")[0]
        raise VecpactError(
            f"Qdrant failed on {index_directory}: {first_line}. Check that the disk has free space, and that "
            f"{STATE_FILE} and {POINTS_DIRECTORY}/ are complete and belong together."
        ) from error
