"""Runs the commands and programs of each documentation page in order, with tiny models in place of real ones."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import pytest
from langchain_qdrant import QdrantVectorStore
from openai import OpenAI
from qdrant_client import QdrantClient, models

import vecpact
from vecpact.cli import main

from helpers import chat_server, sample_media, servers, stores, tiny_models
from helpers.applications.node_app import is_node_client_installed
from helpers.fake_qdrant import run_fake_qdrant
from helpers.proxy import run_proxy
from helpers.qdrant_upstream import needs_binary, run_qdrant_binary

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROXY_PAGE = ROOT / "docs/proxy.md"
API_KEY = "admin-key"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
GEMMA = "google/embeddinggemma-2"

# These commands are only parsed, because they never end or need Triton, Ray, a GPU or a benchmark's data.
PARSE_ONLY_PATTERN = re.compile(r"^vecpact (serve|proxy)|triton\+|--ray |^vecpact engine e5$|DATA/")

TINY_MODEL_SUBSTITUTIONS = {
    "=384": f"={tiny_models.DIMENSION}",
    "--dim 256": "--dim 16",
    "dim=256": "dim=16",
    "--chunk-tokens 128": "--chunk-tokens 32",
    "cutover kb": "cutover kb --max-drop 1",
    'queries="beir"': 'queries="beir", max_drop=1',
}


def read_code_blocks(page):
    """Return the language and the code of each shell, Python or JavaScript block."""
    return re.findall(r"^```(sh|python|js)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def extract_commands(shell_code):
    """Return the vecpact commands, without their comments and without the prefix of torchrun or Docker Compose."""
    lines = [
        re.sub(r"^torchrun .* -m |^docker compose run --rm |\s+#\s.*", "", line) for line in shell_code.splitlines()
    ]
    return [line for line in lines if line.startswith("vecpact ")]


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def create_model_link(name, target):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(target)


def write_beir_directory(directory, relevant_id):
    write_lines(f"{directory}/queries.jsonl", [json.dumps({"_id": "q", "text": "flour"})])
    write_lines(f"{directory}/qrels/test.tsv", [f"q\t{relevant_id}\t1"])


def write_media_inputs():
    tiny_models.save_multimodal_checkpoint(Path(GEMMA))
    write_lines(f"{GEMMA}/README.md", [f"base_model: {GEMMA}"])
    shutil.copytree(ROOT / "examples/handbook", "notes")
    Path("photos").mkdir()
    sample_media.make_image().save("photos/cat.jpg")
    Path("meetings").mkdir()
    sample_media.write_recording(Path("meetings/a.wav"), sample_media.make_chirp(1))


def write_tuning_inputs(embedder):
    texts = [f"{tiny_models.make_text(12, number)} {number}" for number in range(40)]
    write_lines("pairs.csv", ["query,positive", *(f"{text[-20:]},{text}" for text in texts)])
    vecpact.prep("pairs.csv", embedder, "data")
    for number in range(12):
        write_lines(f"handbook/{number}.md", random.Random(number).choices(tiny_models.WORDS, k=100))


@pytest.fixture
def docs_workspace(cli, page, bundle, other_bundle, embedder):
    """Creates the models and files that the page refers to, in the test's working directory."""
    create_model_link(MINILM, bundle)
    create_model_link("MODEL", bundle)
    create_model_link(E5, other_bundle if page.stem == "migration" else other_bundle.with_name("model"))
    shutil.copytree(ROOT / "examples/handbook", "handbook")
    shutil.copytree(ROOT / "examples/handbook", "examples/handbook")
    write_beir_directory("beir", "handbook/oven.md")
    write_beir_directory("scifact", "examples/handbook/oven.md")

    if page.stem in ("README", "contract", "migration"):
        cli("ingest", "kb", "handbook", "--model", bundle, "--runtime", "openvino", "--chunk-tokens", 48)
    elif page.stem in ("runtimes", "serving"):
        shutil.copytree(bundle, "e5")
    elif page.stem == "tuning":
        write_tuning_inputs(embedder)
    elif page.stem == "media":
        write_media_inputs()


@contextmanager
def run_example_proxy(qdrant, embedders):
    """Run the proxy that the examples expect at localhost:7333, and yield the substitutions for its ports."""
    with run_proxy(qdrant.url, embedders, qdrant_grpc_port=qdrant.grpc_port) as proxy:
        yield {"http://localhost:7333": proxy.url, "grpc_port=7334": f"grpc_port={proxy.grpc_port}"}


@contextmanager
def run_page_server(page, embedder):
    """Yield the URL of the server that the page expects at localhost:8000."""
    if page.stem == "tuning":
        with chat_server.run_chat_server() as url:
            yield url
    else:
        with servers.run_vecpact_server({"e5": embedder}) as client:
            yield client.url.rstrip("/")


def build_substitutions(page, make_location, server_url):
    """Map the page's sizes, URLs and collection names to those of the test."""
    substitutions = {
        **TINY_MODEL_SUBSTITUTIONS,
        "http://localhost:8000/v1": server_url,
        "http://localhost:6333/": f"{stores.URL}/{make_location.collection('')}",
        "kb-live": make_location.collection("live"),
    }
    if page.stem in ("guard", "migration"):
        for name in ("notes", "docs"):
            substitutions[f'"{name}",'] = f'"{make_location.collection(name)}",'
    return substitutions


def apply_substitutions(code, substitutions):
    for original, replacement in substitutions.items():
        code = code.replace(original, replacement)
    return code


def build_namespace(client, embedder, other_embedder):
    """Return the variables that the Python examples use without defining them."""
    return {
        "vecpact": vecpact,
        "PointStruct": models.PointStruct,
        "VectorParams": models.VectorParams,
        "QdrantClient": QdrantClient,
        "QdrantVectorStore": QdrantVectorStore,
        "OpenAI": OpenAI,
        "key": API_KEY,
        "client": client,
        "model": MINILM,
        "embedder": embedder,
        "old": embedder,
        "new": other_embedder,
        "location": "live",
        "mine": None,
        "text": "red fox",
        "texts": ["red fox"],
        "ids": [1],
        "vectors": vecpact.load(MINILM).embed(["red fox"]).vectors,
    }


def create_existing_indexes(page, make_location, embedder):
    """Create the collections and indexes that the page opens without creating them."""
    client = make_location.client
    if page.stem == "guard":
        name = make_location.collection("articles")
        client.create_collection(name, models.VectorParams(size=tiny_models.DIMENSION, distance="Cosine"))
        client.upload_collection(name, embedder.embed(["fox"]).vectors, [{"text": "fox"}], wait=True)
    elif page.stem == "migration":
        with vecpact.Index.create("live", embedder) as index:
            index.ingest(vecpact.Sources("handbook"))
        vecpact.Guard.create(client, make_location.collection("notes"), embedder)


def parse_command(line):
    arguments = shlex.split(line)[1:]
    command = main
    while isinstance(command, click.Group):
        command = command.commands[arguments.pop(0)]
    command.make_context("vecpact", arguments)


def run_command(cli, line, llm_url):
    arguments = shlex.split(line)[1:]
    if arguments[0] == "tune":
        # Several commands write to the same directory, and a tiny model may not improve.
        shutil.rmtree("tuned", ignore_errors=True)
        cli(*arguments, "--steps", 1, "--llm", llm_url, status=(0, 3))
    else:
        cli(*arguments)


def run_node_program(code):
    if is_node_client_installed():
        command = ["node", "--input-type=module", "--eval", code]
        subprocess.run(command, cwd=Path(sys.prefix, "node"), check=True, timeout=120)


def run_code_blocks(page, cli, substitutions, namespace, *, has_qdrant, llm_url=None):
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(apply_substitutions(code, substitutions), namespace)
        elif language == "js":
            run_node_program(apply_substitutions(code, substitutions))
        else:
            for line in extract_commands(code):
                if PARSE_ONLY_PATTERN.search(line) or (":6333" in line and not has_qdrant):
                    parse_command(line)
                else:
                    run_command(cli, apply_substitutions(line, substitutions), llm_url)


@stores.parametrize_stores("server" if stores.URL else "local")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page) and page != PROXY_PAGE], ids=lambda page: page.stem
)
def test_examples_run(page, docs_workspace, cli, make_location, embedder, other):
    with ExitStack() as stack:
        server_url = stack.enter_context(run_page_server(page, embedder))
        substitutions = build_substitutions(page, make_location, server_url)
        namespace = build_namespace(make_location.client, embedder, other)
        create_existing_indexes(page, make_location, embedder)
        if page.stem == "migration":
            stack.callback(lambda: namespace["index"].close())
        elif page.stem == "README":
            qdrant = stack.enter_context(run_fake_qdrant())
            substitutions |= stack.enter_context(run_example_proxy(qdrant, {E5: embedder}))

        run_code_blocks(page, cli, substitutions, namespace, has_qdrant=bool(stores.URL), llm_url=server_url)


@pytest.fixture(params=["fake", pytest.param("server", marks=needs_binary)])
def empty_qdrant(request, tmp_path_factory):
    """The address of a Qdrant of the test's own, in which the collection names of the examples are free."""
    if request.param == "fake":
        server = run_fake_qdrant()
    else:
        server = run_qdrant_binary(tmp_path_factory.mktemp("qdrant"), API_KEY)
    with server as address:
        yield address


@pytest.mark.usefixtures("make_location")  # it shortens the waits of a migration
def test_proxy_examples_run(cli, empty_qdrant, other_bundle, embedder, monkeypatch):
    monkeypatch.setenv("QDRANT_API_KEY", API_KEY)
    monkeypatch.delenv("QDRANT_GRPC_PORT", raising=False)  # it belongs to another server
    monkeypatch.setenv("HAYSTACK_TELEMETRY_ENABLED", "False")
    create_model_link(MINILM, other_bundle)
    write_beir_directory("beir", "1")
    write_lines("cert.pem", [])
    write_lines("key.pem", [])
    substitutions = {
        **TINY_MODEL_SUBSTITUTIONS,
        "http://localhost:6333": empty_qdrant.url,
        "\nhits = ": "\nhits = results[len(results)] = ",
    }
    results = {}

    with run_example_proxy(empty_qdrant, {E5: embedder}) as proxy_substitutions:
        namespace = {"key": API_KEY, "results": results}
        run_code_blocks(PROXY_PAGE, cli, substitutions | proxy_substitutions, namespace, has_qdrant=True)

    assert [len(hits) for hits in results.values()] == [1] * 5
    with vecpact.Index.open(f"{empty_qdrant.url}/notes") as index:
        assert index.contract.model_revision != embedder.contract.model_revision


def list_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, fragment in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if fragment:
            assert fragment in list_anchors(target)
