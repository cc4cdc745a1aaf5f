"""Assertions on provenance tags."""

import numpy as np

from vecpact.contract.provenance import compute_source_id, compute_text_ids, read_tags


def assert_tagged(vectors, contract, texts, role="document", titles=None):
    """Assert that each vector has the tag of `contract`, `role` and its text. None is the text of a media input."""
    tags = read_tags(np.array(vectors, np.float32))
    assert tags.is_present.tolist() == [True] * len(texts)
    assert set(tags.source_ids.tolist()) == {compute_source_id(contract, role)}
    assert tags.text_ids.tolist() == compute_text_ids(texts, titles).tolist()


def assert_untagged(vectors):
    assert not read_tags(np.array(vectors, np.float32)).is_present.any()


def assert_chunks_tagged(chunks, contract):
    """Assert that each result of `stores.read_chunks` has the tag of `contract`, its text and its title."""
    assert chunks
    texts = [chunk.payload["text"] for chunk in chunks]
    titles = [chunk.payload["title"] for chunk in chunks]
    assert_tagged([chunk.vector for chunk in chunks], contract, texts, titles=titles)


def remove_tags(vectors):
    """Return the vectors as a client has them that rounds their values."""
    return np.float32(np.round(vectors, 5))
