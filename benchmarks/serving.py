"""Times `vecpact serve`, Triton and Infinity under concurrent clients, and then overloads `vecpact serve`."""

import asyncio
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import numpy as np
from harness import (
    MINILM,
    ROOT,
    VECPACT_COMMAND,
    create_parser,
    export_bundle,
    format_median,
    get_default_dtype,
    install_peer,
    log_progress,
    print_table,
    read_peak_megabytes,
    run_server,
    sample_texts,
    time_vecpact,
)

sys.path.append(str(ROOT / "tests"))
from helpers.servers import run_triton_server

CLIENT_COUNT = 32
OVERLOAD_CLIENT_COUNT = 200


def build_request(url, body):
    """Convert the body of an embeddings request to the protocol of the server at `url`."""
    if not url.endswith("/infer"):
        return {"model": MINILM, "encoding_format": "base64", **body}
    text_input = {"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": [body["input"]]}
    return {"inputs": [text_input], "outputs": [{"name": "embeddings", "parameters": {"binary_data": True}}]}


async def send_requests(url, bodies, client_count):
    """Send requests from clients that each wait for a response. Returns the seconds, latencies in ms and statuses."""
    remaining_bodies = iter(bodies)
    latencies = []
    statuses = Counter()

    async def run_client(session):
        for body in remaining_bodies:
            request_start = time.perf_counter()
            async with session.post(url, json=build_request(url, body)) as response:
                await response.read()
            latencies.append(1000 * (time.perf_counter() - request_start))
            statuses[response.status] += 1

    start = time.perf_counter()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
    return time.perf_counter() - start, latencies, statuses


def measure_load(url, bodies):
    """Return the requests per second, and the median and 99th percentile of the latency."""
    seconds, latencies, statuses = asyncio.run(send_requests(url, bodies, CLIENT_COUNT))
    if statuses.keys() != {200}:
        raise SystemExit(f"{url} responded with the statuses {dict(statuses)}")
    return len(bodies) / seconds, *np.percentile(latencies, [50, 99])


def measure_overload(url, pid, queries):
    """Send the same excessive load three times. The server's peak memory must stop growing."""
    first_words = [query.split()[0] for query in queries]
    bodies = [{"input": list(islice(cycle(first_words), 1024))}] * 400
    for _ in range(3):
        _, _, statuses = asyncio.run(send_requests(url, bodies, OVERLOAD_CLIENT_COUNT))
        print(
            f"overload by {OVERLOAD_CLIENT_COUNT} clients: statuses {dict(statuses)}, "
            f"peak RSS {read_peak_megabytes(pid)} MB"
        )


def start_servers(stack, bundle, default_dtype):
    """Return the URL of each server by name, and the process id of `vecpact serve` in the default dtype."""
    work_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    urls = {}
    pids = {}
    for dtype in ("w8a8", default_dtype):
        command = [*VECPACT_COMMAND, "serve", bundle, "--dtype", dtype]
        base_url, pids[dtype] = stack.enter_context(run_server(command, "/v1"))
        urls[f"vecpact serve, {dtype}"] = f"{base_url}/embeddings"
        time_vecpact("triton", bundle, "-o", work_directory / dtype, "--dtype", dtype)
        triton_client = stack.enter_context(run_triton_server(work_directory / dtype))
        urls[f"Triton, {dtype}"] = f"{triton_client.base_url}models/embed/infer"

    infinity = [install_peer("infinity").with_name("infinity_emb"), "v2", "--model-id", MINILM, "--device", "cpu"]
    infinity += ["--no-bettertransformer", "--no-model-warmup", "--log-level", "error", "--dtype", default_dtype]
    for batch_size in ("8", "32"):
        base_url, _ = stack.enter_context(run_server([*infinity, "--batch-size", batch_size], ""))
        urls[f"Infinity, batch {batch_size}"] = f"{base_url}/embeddings"
    return urls, pids[default_dtype]


def main():
    options = create_parser(__doc__).parse_args()
    queries = sample_texts(options.data / "scifact/queries.jsonl", 1000)
    query_bodies = [{"input": query} for query in queries]
    long_texts = sample_texts(options.data / "scifact/corpus.jsonl", 128)
    long_bodies = [{"input": text, "truncate": "END"} for text in long_texts]
    bundle = export_bundle(MINILM, options.bundles)
    default_dtype = get_default_dtype(bundle)

    with ExitStack() as stack:
        urls, pid = start_servers(stack, bundle, default_dtype)
        for url in urls.values():
            measure_load(url, query_bodies[:64])  # warm-up

        results = defaultdict(list)
        for round_index in range(options.rounds):
            log_progress(f"Round {round_index + 1} of {options.rounds}")
            for name, url in urls.items():
                results[f"queries: {name}"].append(measure_load(url, query_bodies))
                results[f"long texts: {name}"].append(measure_load(url, long_bodies))

        rows = [[f"{CLIENT_COUNT} clients, one text per request", "texts/s", "p50, ms", "p99, ms"]]
        for name, rounds in sorted(results.items()):
            rows.append([name, *map(format_median, zip(*rounds, strict=True))])
        print_table(rows)
        measure_overload(urls[f"vecpact serve, {default_dtype}"], pid, queries)


if __name__ == "__main__":
    main()
