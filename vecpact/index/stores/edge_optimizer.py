"""Runs the engine's optimizer in a child process, because its binding holds the GIL for the entire HNSW build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from vecpact.contract.errors import VecpactError, format_value
from vecpact.index.stores.edge_files import SEGMENTS_DIRECTORY, copy_sparse_file

_OPTIMIZER_PROGRAM = """
import sys, qdrant_edge
shard = qdrant_edge.EdgeShard.load(sys.argv[1])
shard.optimize()
shard.flush()
shard.close()
"""


def write_optimized_copy(points_directory: Path, output_directory: Path) -> None:
    """Write an optimized copy of a flushed shard, which stays readable but must not be written to meanwhile.

    Raises:
        VecpactError: If the child process fails.
    """
    _clone_shard(points_directory, output_directory)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _OPTIMIZER_PROGRAM, str(output_directory)]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        last_error_line = result.stderr.strip().rpartition("\n")[2]
        cause = last_error_line or f"exit status {result.returncode}"
        raise VecpactError(
            f"building the search index of {points_directory.parent} failed ({format_value(cause, 300)}). All writes "
            "are stored, and searches work without it. Check that there is enough free disk space and memory."
        )


def _clone_shard(points_directory: Path, output_directory: Path) -> None:
    """Copy a shard, with hard links for its segments. The optimizer only adds segments and unlinks replaced ones."""

    def list_ignored_names(parent: str, _names: list[str]) -> list[str]:
        return [SEGMENTS_DIRECTORY] if Path(parent) == points_directory else []

    shutil.copytree(
        points_directory,
        output_directory,
        ignore=list_ignored_names,
        copy_function=copy_sparse_file,
        dirs_exist_ok=True,
    )
    shutil.copytree(
        points_directory / SEGMENTS_DIRECTORY, output_directory / SEGMENTS_DIRECTORY, copy_function=_link_or_copy
    )


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        copy_sparse_file(source, target)
