"""The layout of provenance tags, which is a stored format, and their effect on a vector."""

import hashlib
import json
import struct
from dataclasses import replace

import numpy as np
import orjson
import pytest

from vecpact import Contract, InvalidVector
from vecpact.contract.provenance import (
    MEDIA_TEXT_ID,
    compute_source_id,
    compute_text_ids,
    derive_vectors,
    normalize_and_tag,
    read_single_source_id,
    read_tags,
)
from vecpact.contract.vectors import validate_and_normalize

from helpers.tags import assert_tagged, assert_untagged

DIMENSIONS = [16, 17, 31, 32, 63, 64, 127, 128, 384, 4096]


def make_contract(dimension):
    return Contract("model", "processor", "runtime", "float32", dimension, "truncate-then-l2-v1", "prompts")


def make_vectors(count, dimension):
    return np.random.default_rng(dimension).normal(size=(count, dimension)).astype(np.float32)


def make_texts(count):
    return [f"text {index}" for index in range(count)]


def tag_vectors(vectors, role="document"):
    text_ids = compute_text_ids(make_texts(len(vectors)))
    return normalize_and_tag(vectors, make_contract(vectors.shape[1]), role, text_ids)


def read_reference_tag(vector):
    """Return the 16 bytes of a tag XOR the vector's digest, one bit at a time and without numpy."""
    bits_per_value = min(count for count in (1, 2, 4, 8) if count * len(vector) >= 128)
    words = [struct.unpack("<I", struct.pack("<f", value))[0] for value in vector]
    stored = bytearray(16)
    for position in range(128):
        word_index, bit_index = divmod(position, bits_per_value)
        if words[word_index] >> bit_index & 1:
            stored[position // 8] |= 1 << position % 8
            words[word_index] -= 1 << bit_index
    digest = hashlib.blake2b(struct.pack(f"<{len(words)}I", *words), digest_size=16).digest()
    return bytes(left ^ right for left, right in zip(stored, digest, strict=True))


def hash_to_six_bytes(content):
    return hashlib.blake2b(content, digest_size=6).digest()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dimension", DIMENSIONS)
def test_layout_matches_the_bit_level_reference(dimension, count):
    contract = make_contract(dimension)
    texts = ["Café 🦊", "", "text"][:count]
    titles = ["A title", "Only a title", ""][:count]
    contents = ["Café 🦊".encode() + b"\xffA title", b"\xffOnly a title", b"text"][:count]

    tagged = normalize_and_tag(make_vectors(count, dimension), contract, "query", compute_text_ids(texts, titles))

    source_id = hash_to_six_bytes(f"{contract.fingerprint} query".encode())
    expected = [bytes(4) + source_id + hash_to_six_bytes(content) for content in contents]
    assert [read_reference_tag(vector) for vector in tagged.tolist()] == expected
    assert_tagged(tagged, contract, texts, "query", titles)


def test_stored_vector_of_format_1_keeps_its_tag():
    stored_vector = np.frombuffer(
        bytes.fromhex(
            "60198cbe594065be614f32beecbafebd86d798bd6ac8cbbc6dc7cb3c56d6983d"
            "52bcfe3d154f323e0143653edd198c3e6c93a53e240cbf3ef386d83e87fcf13e"
        ),
        "<f4",
    )

    assert_tagged([stored_vector], make_contract(16), ["red fox"])
    assert compute_source_id(make_contract(16), "document") == 0xA2B63A393279
    assert compute_text_ids(["red fox", None]).tolist() == [0x7D2A79CCA90B, MEDIA_TEXT_ID]
    assert MEDIA_TEXT_ID == 0


@pytest.mark.parametrize("count", [1, 2])
def test_tagging_gives_the_recorded_bits(count):
    vectors = np.full((count, 256), 1 / 16, np.float32)  # exactly normalized, so no rounding is involved

    tagged = normalize_and_tag(vectors, make_contract(256), "document", compute_text_ids(["red fox"] * count))

    assert np.packbits(tagged[0].view("<u4")[:128] & 1).tobytes().hex() == "365032f25a96e189a90f25b53672e7bb"
    np.testing.assert_array_equal(tagged[0, 128:], 1 / 16)


@pytest.mark.parametrize("dimension", [128, 384, 4096])
def test_no_value_moves_by_more_than_1e_7(dimension):
    vectors = make_vectors(200, dimension)
    vectors[:100, 0] *= 30  # a dominant value has the largest rounding step
    exact = np.float64(vectors) / np.linalg.norm(np.float64(vectors), axis=1, keepdims=True)
    normalized = np.float32(exact)

    single_rows = [tag_vectors(vector[None])[0] for vector in vectors]

    assert np.abs(single_rows - exact).max() <= 1e-7
    assert np.abs(tag_vectors(normalized) - exact).max() <= 1e-7


@pytest.mark.parametrize("dimension", DIMENSIONS)
def test_tagged_vector_is_normalized_and_validation_keeps_its_bits(dimension):
    vectors = make_vectors(300, dimension)

    tagged = tag_vectors(vectors)

    np.testing.assert_allclose((np.float64(tagged) ** 2).sum(axis=1), 1, rtol=0, atol=5e-7)
    np.testing.assert_allclose(tagged, validate_and_normalize(vectors, dimension), rtol=1e-4)
    for client_form in (tagged, np.float64(tagged), np.asfortranarray(tagged), tagged.tolist()):
        assert validate_and_normalize(client_form, dimension).tobytes() == tagged.tobytes()


def test_tag_survives_json_even_in_the_subnormal_values_that_replace_zeros():
    vectors = make_vectors(20, 384)
    vectors[:, :64] = 0
    tagged = tag_vectors(vectors)

    for encoded in (json.dumps(tagged.tolist()), orjson.dumps(tagged, option=orjson.OPT_SERIALIZE_NUMPY)):
        assert_tagged(json.loads(encoded), make_contract(384), make_texts(20))


def test_change_to_any_value_removes_the_tag():
    changed = np.repeat(tag_vectors(make_vectors(1, 384)), 384, axis=0)
    changed.view(np.uint32)[np.diag_indices(384)] ^= 2

    assert_untagged(changed)
    assert_untagged(make_vectors(5000, 384))
    assert_untagged(np.float16(tag_vectors(make_vectors(20, 384))))


@pytest.mark.parametrize("dimension", [128, 384, 4096])
def test_single_vector_reader_agrees_with_the_batch_reader(dimension):
    vectors = make_vectors(50, dimension)
    source_id = compute_source_id(make_contract(dimension), "query")

    assert set(map(read_single_source_id, tag_vectors(vectors, "query"))) == {source_id}
    assert set(map(read_single_source_id, validate_and_normalize(vectors, dimension))) == {None}


def test_short_or_absent_vectors_are_only_normalized():
    vectors = make_vectors(3, 15)

    np.testing.assert_allclose(tag_vectors(vectors), validate_and_normalize(vectors, 15), atol=1e-7)
    assert_untagged(tag_vectors(vectors))
    assert tag_vectors(make_vectors(0, 384)).shape == (0, 384)
    assert read_tags(make_vectors(0, 384)).is_present.shape == (0,)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity"), (0, "all zeros")])
def test_invalid_model_output_gets_no_tag(count, value, cause):
    with pytest.raises(InvalidVector, match=cause):
        tag_vectors(np.full((count, 384), value, np.float32))


@pytest.mark.parametrize("role", ["query", "document"])
def test_derived_vector_inherits_only_a_tag_of_a_source_contract(role):
    contract = make_contract(384)
    vectors = make_vectors(3, 384)
    source_vectors = tag_vectors(vectors, role)
    source_vectors[1] = validate_and_normalize(vectors, 384)[1]
    source_vectors[2:] = normalize_and_tag(vectors[2:], replace(contract, dtype="int8"), role, compute_text_ids(["a"]))

    derived = derive_vectors(source_vectors, [contract], 128)

    np.testing.assert_allclose(derived, validate_and_normalize(vectors[:, :128], 128), atol=2e-7)
    assert_tagged(derived[:1], make_contract(128), make_texts(1), role)
    assert_untagged(derived[1:])
    assert derive_vectors(source_vectors, [contract], 384) is source_vectors
