"""Embedding of a file's records to a .npy file."""

import numpy as np

from vecpact.api.embed import create_text_sources, embed_to_file

from helpers.fake_embedder import FakeEmbedder
from helpers.tags import assert_tagged


def test_written_vectors_keep_their_tags(tmp_path):
    embedder = FakeEmbedder("model", 128)
    (tmp_path / "texts.txt").write_text("red fox\nblue sea\n")

    embed_to_file(embedder, create_text_sources(str(tmp_path / "texts.txt")), tmp_path / "out.npy", "query")

    assert_tagged(np.load(tmp_path / "out.npy"), embedder.contract, ["red fox", "blue sea"], "query")
