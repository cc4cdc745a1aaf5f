"""Measures the CPU time and the memory of a `vecpact proxy` process, and the latency with and without it.

It reads /proc, so it runs only on Linux.
"""

import asyncio
import json
import os
import secrets
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from itertools import batched, cycle, islice
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import aiohttp
import grpc
import numpy as np
from harness import (
    MINILM,
    VECPACT_COMMAND,
    create_parser,
    find_free_port,
    format_median,
    log_progress,
    print_table,
    read_peak_megabytes,
    run_server,
    sample_texts,
)
from qdrant_client import QdrantClient, models
from qdrant_client import grpc as messages

import vecpact
from vecpact.contract.provenance import compute_text_ids, normalize_and_tag

BATCH_SIZE = 256
DOCUMENT_COUNT = 8 * BATCH_SIZE
SEARCHED_POINT_COUNT = 16  # the proxy's work does not depend on it, and Qdrant's should not dominate the latency
QUERY_COUNT = 500
HIT_COUNT = 10
CONCURRENT_CLIENT_COUNT = 16
CLIENT_VECTOR_NAME = "dense"
TIMEOUT_SECONDS = 300
PROTOCOLS = ("REST", "gRPC")

# The base load of the memory test, for each protocol. Half of the clients write, and the other half search.
BASE_CLIENT_COUNT = 4
BASE_WRITE_COUNT = 4
BASE_SEARCH_COUNT = 50


@dataclass(frozen=True)
class Server:
    """The proxy or Qdrant, with the name that the guarded vector has there."""

    url: str
    grpc_target: str
    vector_name: str


@dataclass(frozen=True)
class Inputs:
    written_collection: str
    searched_collection: str
    texts: list[str]
    document_vectors: list[list[float]]
    query_vectors: list[list[float]]


def build_rest_points(inputs, vector_name):
    return [
        {"id": point_id, "vector": {vector_name: vector}, "payload": {"text": text}}
        for point_id, (text, vector) in enumerate(zip(inputs.texts, inputs.document_vectors, strict=True))
    ]


class RestClient:
    """Sends bodies that were serialized in advance, so that a client library's own cost is not measured."""

    def __init__(self, session, server, inputs):
        self._session = session
        self._write_url = f"{server.url}/collections/{inputs.written_collection}/points?wait=true"
        self._search_url = f"{server.url}/collections/{inputs.searched_collection}/points/query"
        points = build_rest_points(inputs, server.vector_name)
        self.writes = [json.dumps({"points": batch}).encode() for batch in batched(points, BATCH_SIZE, strict=True)]
        self.searches = [
            json.dumps(
                {"query": vector, "using": server.vector_name, "limit": HIT_COUNT, "with_payload": True}
            ).encode()
            for vector in inputs.query_vectors
        ]

    async def send_write(self, body):
        return await self._send_request("PUT", self._write_url, body)

    async def send_search(self, body):
        return await self._send_request("POST", self._search_url, body)

    async def _send_request(self, method, url, body):
        """Return whether the request was served. An error ends the benchmark, unless overload caused it."""
        async with self._session.request(method, url, data=body) as response:
            content = await response.read()
        assert response.status in (200, 429, 503), content
        return response.status == 200


class GrpcClient:
    """Sends the same requests as `RestClient` over gRPC."""

    def __init__(self, channel, server, inputs):
        self._upsert = channel.unary_unary("/qdrant.Points/Upsert")
        self._query = channel.unary_unary("/qdrant.Points/Query")
        points = [
            messages.PointStruct(
                id={"num": point_id},
                vectors={"vectors": {"vectors": {server.vector_name: {"dense": {"data": vector}}}}},
                payload={"text": messages.Value(string_value=text)},
            )
            for point_id, (text, vector) in enumerate(zip(inputs.texts, inputs.document_vectors, strict=True))
        ]
        self.writes = [
            messages.UpsertPoints(
                collection_name=inputs.written_collection, points=batch, wait=True
            ).SerializeToString()
            for batch in batched(points, BATCH_SIZE, strict=True)
        ]
        self.searches = [
            messages.QueryPoints(
                collection_name=inputs.searched_collection,
                query={"nearest": {"dense": {"data": vector}}},
                using=server.vector_name,
                limit=HIT_COUNT,
                with_payload={"enable": True},
            ).SerializeToString()
            for vector in inputs.query_vectors
        ]

    async def send_write(self, body):
        return await self._send_request(self._upsert, body)

    async def send_search(self, body):
        return await self._send_request(self._query, body)

    async def _send_request(self, method, body):
        try:
            await method(body)
        except grpc.aio.AioRpcError as error:
            assert error.code() in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE), error.details()
            return False
        return True


def make_inputs(data_directory, contract):
    """Return SciFact's texts with random vectors, which have the tags that the model would give them."""
    rng = np.random.default_rng(0)

    def make_vectors(texts, role):
        vectors = rng.normal(size=(len(texts), contract.dimension)).astype(np.float32)
        return normalize_and_tag(vectors, contract, role, compute_text_ids(texts)).tolist()

    texts = sample_texts(data_directory / "scifact/corpus.jsonl", DOCUMENT_COUNT)
    queries = sample_texts(data_directory / "scifact/queries.jsonl", QUERY_COUNT)
    name = f"vecpact-bench-{secrets.token_hex(4)}"
    return Inputs(
        f"{name}-written", f"{name}-searched", texts, make_vectors(texts, "document"), make_vectors(queries, "query")
    )


@contextmanager
def create_collections(proxy_url, qdrant_url, inputs):
    """Create both collections through the proxy. Yields the name that their vector has in Qdrant."""
    vectors_config = {CLIENT_VECTOR_NAME: models.VectorParams(size=len(inputs.query_vectors[0]), distance="Cosine")}
    with ExitStack() as stack:
        proxy_client = stack.enter_context(closing(QdrantClient(proxy_url, timeout=TIMEOUT_SECONDS)))
        qdrant_client = stack.enter_context(closing(QdrantClient(qdrant_url, timeout=TIMEOUT_SECONDS)))
        for name in (inputs.written_collection, inputs.searched_collection):
            proxy_client.create_collection(name, vectors_config, hnsw_config=models.HnswConfigDiff(m=0))
            stack.callback(qdrant_client.delete_collection, name)

        points = islice(build_rest_points(inputs, CLIENT_VECTOR_NAME), SEARCHED_POINT_COUNT)
        proxy_client.upsert(inputs.searched_collection, [models.PointStruct(**point) for point in points])
        (vector_name,) = qdrant_client.get_collection(inputs.searched_collection).config.params.vectors
        yield vector_name


@asynccontextmanager
async def open_clients(server, inputs):
    """Yield a client for each protocol."""
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(connector=connector, headers={"content-type": "application/json"}) as session,
        grpc.aio.insecure_channel(server.grpc_target) as channel,
    ):
        yield {
            "REST": RestClient(session, server, inputs),
            "gRPC": GrpcClient(channel, server, inputs),
        }


def read_cpu_seconds(pid):
    """Return the user and system time of all threads of a process."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def send_requests(send, bodies, request_count, client_count):
    """Send requests from clients that each wait for a response. Returns the latencies of those that were served."""
    remaining_bodies = islice(cycle(bodies), request_count)
    latencies = []

    async def run_client():
        for body in remaining_bodies:
            start = time.perf_counter()
            if await send(body):
                latencies.append(time.perf_counter() - start)

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return latencies


async def measure_requests(pid, send, bodies, request_count, client_count):
    """Return the proxy's CPU seconds per request, and the median latency in milliseconds."""
    cpu_start = read_cpu_seconds(pid)
    latencies = await send_requests(send, bodies, request_count, client_count)
    assert len(latencies) == request_count, "the server was overloaded"
    return (read_cpu_seconds(pid) - cpu_start) / request_count, 1000 * median(latencies)


async def measure_workloads(pid, client, options):
    """Return the proxy's CPU microseconds per search or point, and the latency, for each workload."""
    figures = {}
    for client_count in (1, CONCURRENT_CLIENT_COUNT):
        seconds, latency = await measure_requests(
            pid, client.send_search, client.searches, options.searches, client_count
        )
        figures[f"search, concurrency {client_count}"] = (1e6 * seconds, latency)

    seconds, latency = await measure_requests(pid, client.send_write, client.writes, options.writes, 1)
    figures[f"write of {BATCH_SIZE} points"] = (1e6 * seconds / BATCH_SIZE, latency)
    return figures


async def measure_speed(pid, proxy_clients, direct_clients, options):
    for client in [*proxy_clients.values(), *direct_clients.values()]:  # warm-up
        await send_requests(client.send_write, client.writes, 2, 1)
        await send_requests(client.send_search, client.searches, 50, 1)

    rounds_by_name = defaultdict(list)
    for round_index in range(options.rounds):
        log_progress(f"Round {round_index + 1} of {options.rounds}")
        for protocol in PROTOCOLS:
            direct_figures = await measure_workloads(pid, direct_clients[protocol], options)
            proxy_figures = await measure_workloads(pid, proxy_clients[protocol], options)
            for workload, figures in proxy_figures.items():
                _, direct_latency = direct_figures[workload]
                rounds_by_name[f"{workload}, {protocol}"].append((*figures, direct_latency))

    rows = [["request", "proxy CPU per search or point, µs", "latency with the proxy, ms", "without it, ms"]]
    for name, rounds in sorted(rounds_by_name.items()):
        rows.append([name, *map(format_median, zip(*rounds, strict=True))])
    print_table(rows)


async def measure_memory(pid, clients):
    """Send writes and searches over both protocols at once: a base load, then ten times as much."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak, which loading the model may have set
    rows = [["requests", "clients", "failed with 429 or 503", "peak RSS, MB"], [0, 0, 0, read_peak_megabytes(pid)]]
    for request_factor, client_factor in [(1, 1), (10, 1), (10, 10), (10, 10)]:
        write_count = request_factor * BASE_WRITE_COUNT
        search_count = request_factor * BASE_SEARCH_COUNT
        client_count = client_factor * BASE_CLIENT_COUNT
        tasks = []
        for client in clients.values():
            tasks.append(send_requests(client.send_write, client.writes, write_count, client_count // 2))
            tasks.append(send_requests(client.send_search, client.searches, search_count, client_count // 2))

        served_count = sum(map(len, await asyncio.gather(*tasks)))
        request_count = len(clients) * (write_count + search_count)
        rows.append(
            [request_count, len(clients) * client_count, request_count - served_count, read_peak_megabytes(pid)]
        )
    print_table(rows)


async def run_benchmark(options):
    contract = vecpact.load(options.model).contract
    inputs = make_inputs(options.data, contract)
    grpc_port = find_free_port()
    command = [*VECPACT_COMMAND, "proxy", options.qdrant, "--model", options.model]
    command += ["--grpc-port", str(grpc_port), "--qdrant-grpc-port", str(options.qdrant_grpc_port)]

    async with AsyncExitStack() as stack:
        embeddings_url, pid = stack.enter_context(run_server(command, "/v1"))
        proxy = Server(embeddings_url.removesuffix("/v1"), f"127.0.0.1:{grpc_port}", CLIENT_VECTOR_NAME)
        vector_name = stack.enter_context(create_collections(proxy.url, options.qdrant, inputs))
        qdrant = Server(options.qdrant, f"{urlsplit(options.qdrant).hostname}:{options.qdrant_grpc_port}", vector_name)

        proxy_clients = await stack.enter_async_context(open_clients(proxy, inputs))
        direct_clients = await stack.enter_async_context(open_clients(qdrant, inputs))
        await measure_speed(pid, proxy_clients, direct_clients, options)
        await measure_memory(pid, proxy_clients)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--qdrant", required=True, help="URL of a Qdrant server, such as http://localhost:6333")
    parser.add_argument("--qdrant-grpc-port", type=int, default=6334)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--searches", type=int, default=600, help="number of searches in each measurement")
    parser.add_argument("--writes", type=int, default=24, help="number of bulk writes in each measurement")
    asyncio.run(run_benchmark(parser.parse_args()))


if __name__ == "__main__":
    main()
