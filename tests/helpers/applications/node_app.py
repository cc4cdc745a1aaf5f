"""Controls the Node application in node_app.cjs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import override

from helpers.applications.base import SEARCH_LIMIT, ClientApplication, Match

_NODE_MODULES = Path(sys.prefix, "node/node_modules")


class NodeError(Exception):
    """An error in the Node process. The message starts with the HTTP status."""


def is_node_client_installed():
    return bool(shutil.which("node")) and (_NODE_MODULES / "@qdrant/js-client-rest").exists()


class NodeApplication(ClientApplication):
    def __init__(self, settings):
        node_settings = {
            "url": settings.url,
            "collection": settings.collection,
            "embeddingsUrl": settings.embeddings_url,
            "embeddingsKey": settings.embeddings_key,
            "documentModel": settings.document_model,
            "queryModel": settings.query_model,
            "dimension": settings.dimension,
            "apiKey": settings.api_key,
            "limit": SEARCH_LIMIT,
        }
        self._process = subprocess.Popen(
            ["node", Path(__file__).with_suffix(".cjs"), json.dumps(node_settings)],
            env=os.environ | {"NODE_PATH": str(_NODE_MODULES)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            self._call_method("openCollection")
        except NodeError:
            self.close()
            raise

    @override
    def write_notes(self, notes):
        self._call_method("writeNotes", notes)

    @override
    def search_notes(self, text, tenant):
        return _parse_matches(self._call_method("searchNotes", text, tenant))

    @override
    def delete_notes(self, note_ids):
        self._call_method("deleteNotes", note_ids)

    @override
    def list_texts(self):
        return self._call_method("listTexts")

    @override
    def upsert_in_batch(self, notes):
        self._call_method("upsertInBatch", notes)

    @override
    def update_vectors_in_batch(self, notes):
        self._call_method("updateVectorsInBatch", notes)

    @override
    def search_with_prefetches(self, texts):
        return _parse_matches(self._call_method("searchWithPrefetches", texts))

    @override
    def search_in_batch(self, texts):
        return list(map(_parse_matches, self._call_method("searchInBatch", texts)))

    @override
    def close(self):
        self._process.communicate()

    def _call_method(self, *call):
        print(json.dumps(call), file=self._process.stdin, flush=True)
        response = json.loads(self._process.stdout.readline())
        if "error" in response:
            raise NodeError(response["error"])
        return response["result"]


def _parse_matches(rows):
    return [Match(*row) for row in rows]
