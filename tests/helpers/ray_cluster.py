"""A Ray cluster of two nodes on loopback, each with one CPU and its own cache directory."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextmanager
def start_two_nodes():
    """Yield the cluster's address and the two cache directories. A driver needs LOOPBACK in its environment."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home_directory:
        # Without this file, the head node queries cloud metadata services to detect its provider.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        cache_directories = [Path(home_directory, "cache-0"), Path(home_directory, "cache-1")]
        environment = {**os.environ, **LOOPBACK, "HOME": home_directory, "RAY_TMPDIR": home_directory}
        command = [sys.executable, __file__, *cache_directories]
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as cluster_process:
            address = cluster_process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, cache_directories


def run_cluster(cache_directories):
    """Start one node for each cache directory, print the address, and shut down when stdin is closed."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for cache_directory in cache_directories:
        os.environ["VECPACT_CACHE"] = cache_directory
        cluster.add_node(num_cpus=1, include_dashboard=False, no_monitor=True)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    run_cluster(sys.argv[1:])
