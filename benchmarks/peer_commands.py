"""The script that a careful user would write with a peer and qdrant-client in place of each vecpact command.

It runs in the peer's environment. Usage: peer_commands.py PEER MODEL_DIRECTORY JOB LOCATION [ARGUMENT]
"""

import json
import sys
from pathlib import Path

import numpy as np
from contenders import LOADERS

DIMENSION = 384
LONG_TEXT_CHARACTERS = 500


class PeerModel:
    def __init__(self, peer, model_directory):
        self._peer = peer
        model = {
            "name": model_directory,
            "onnx": "Xenova/all-MiniLM-L6-v2",
            "dimension": DIMENSION,
            "max_tokens": 256,
            "prompts": {"query": "", "document": ""},
        }
        self._embed = LOADERS[peer](model)

    def embed_query(self, text):
        return self._embed([text], "query", 1)[0]

    def embed_records(self, records):
        """Embed the records sorted by length, at the peer's best batch size."""
        texts = [f"{record.get('title', '')} {record['text']}".strip() for record in records]
        lengths = list(map(len, texts))
        batch_size = 16
        if np.mean(lengths) > LONG_TEXT_CHARACTERS:
            batch_size = 1 if self._peer == "FastEmbed" else 4
        order = np.argsort(lengths)
        sorted_vectors = np.array(self._embed([texts[index] for index in order], "document", batch_size))
        return sorted_vectors[np.argsort(order)]


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def evaluate_model(model, directory):
    import pytrec_eval

    qrels = {}
    for line in (directory / "qrels/test.tsv").read_text().splitlines()[1:]:
        query_id, document_id, grade = line.split()
        qrels.setdefault(query_id, {})[document_id] = int(grade)
    corpus = read_records(directory / "corpus.jsonl")
    queries = [query for query in read_records(directory / "queries.jsonl") if query["_id"] in qrels]

    rankings = {}
    for query, scores in zip(queries, model.embed_records(queries) @ model.embed_records(corpus).T, strict=True):
        rankings[query["_id"]] = {corpus[index]["_id"]: float(scores[index]) for index in np.argsort(-scores)[:100]}
    results = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(rankings).values()
    print(json.dumps({"metrics": {"ndcg@10": np.mean([result["ndcg_cut_10"] for result in results])}}))


def upload_records(client, collection, model, records):
    from qdrant_client import models

    client.create_collection(collection, models.VectorParams(size=DIMENSION, distance="Cosine"))
    vectors = model.embed_records(records)
    client.upload_collection(collection, vectors, records, range(len(records)), batch_size=1024, wait=True)


def run_index_job(model, job, location, argument=None):
    from qdrant_client import QdrantClient

    url, _, collection = location.rpartition("/")
    if "://" in url:
        client = QdrantClient(url, prefer_grpc=True, check_compatibility=False)
    else:
        client = QdrantClient(path=location)

    if job == "search":
        print(client.query_points(collection, model.embed_query(argument)).points)
    elif job == "ingest":
        upload_records(client, collection, model, read_records(argument))
    else:
        points, _ = client.scroll(collection, limit=10**6)
        upload_records(client, f"{collection}-new", model, [point.payload for point in points])
    client.close()


def main():
    peer, model_directory, job, *arguments = sys.argv[1:]
    model = PeerModel(peer, model_directory)
    if job == "eval":
        evaluate_model(model, Path(arguments[0]))
    else:
        run_index_job(model, job, *arguments)


if __name__ == "__main__":
    main()
