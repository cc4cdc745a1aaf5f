"""Provenance tags: 128 bits in a vector's lowest mantissa bits that identify its contract, role and text.

To write a tag, the tag bits of the normalized float32 vector are cleared, and its bytes are hashed with BLAKE2b to 128
bits. The first 32 bits of the digest are stored as they are, and show that a tag is present. The next 48 are stored
XOR the source id, which is a hash of the fingerprint and the role. The last 48 are stored XOR the text id. So both ids
can be read from a vector without a model, and a vector that is derived from another one can inherit its text id.

Stored vectors contain this layout, so it must never change. A tag detects mistakes. It is not a signature: anyone
can compute one.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import ROLES, Role
from vecpact.contract.vectors import Vectors, compute_squared_norms, truncate_vectors, validate_and_normalize

TagIds = NDArray[np.uint64]  # one 48-bit id for each vector

MIN_TAGGED_DIMENSION = 16  # a shorter vector would need more than 8 bits of each value, and stays untagged
MEDIA_TEXT_ID = 0  # the text id of an image or a recording, whose vector is not computed from a text
_TAG_BITS = 128
_TAG_BYTES = 16
_ID_BYTES = 6
_MARKER = slice(0, 4)
_SOURCE_ID = slice(4, 10)
_TEXT_ID = slice(10, 16)
# Qdrant normalizes a vector again, which destroys its tag, unless its squared norm is within 1e-6 of 1.
_MAX_SQUARED_NORM_ERROR = 5e-7
_MAX_DITHER_ATTEMPTS = 512
_MAX_CACHED_SOURCE_IDS = 1024

# For a single vector with one tag bit in each value: the bytes that contain those bits, translation tables that
# clear and read them, and the bits of each possible digest byte with one bit in each byte.
_LOW_BYTES = slice(0, 4 * _TAG_BITS, 4)
_CLEAR_LOWEST_BIT = bytes(value & 0xFE for value in range(256))
_LOWEST_BIT_AS_DIGIT = b"01" * 128
_BITS_BY_BYTE = [
    bits.tobytes() for bits in np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
]


@dataclass(frozen=True)
class Tags:
    """The tags of some vectors. The ids of a vector without a tag are meaningless.

    Attributes:
        is_present: Whether each vector has a tag.
        source_ids: What computed each vector, to compare with `compute_source_id`.
        text_ids: What each vector was computed from, to compare with `compute_text_ids`.
    """

    is_present: NDArray[np.bool_]
    source_ids: TagIds
    text_ids: TagIds


@lru_cache(maxsize=_MAX_CACHED_SOURCE_IDS)
def compute_source_id(contract: Contract, role: Role) -> int:
    """Return the id that the tag of each vector of this contract and role contains."""
    return _hash_to_id(f"{contract.fingerprint} {role}".encode())


def compute_text_ids(texts: Sequence[str | None], titles: Sequence[str] | None = None) -> TagIds:
    """Return the id that the tag of each text's vector contains.

    Args:
        texts: The complete texts, without a prompt and before any truncation. None stands for a media input.
        titles: The title that was embedded with each text, or "" for a text without one.
    """
    text_ids = []
    for index, text in enumerate(texts):
        title = "" if titles is None else titles[index]
        text_ids.append(MEDIA_TEXT_ID if text is None else _compute_text_id(text, title))
    return np.array(text_ids, np.uint64)


def normalize_and_tag(vectors: Vectors, contract: Contract, role: Role, text_ids: TagIds) -> Vectors:
    """Validate, normalize and tag a model's output. Every vector that a model issues passes through this function.

    Args:
        vectors: One row for each input.
        contract: The contract under which the model computed the rows.
        role: The role in which it computed them.
        text_ids: The result of `compute_text_ids` for the inputs.

    Raises:
        InvalidVector: If a row does not have the contract's dimension, is not finite or is all zeros.
    """
    source_id = compute_source_id(contract, role)
    if vectors.shape == (1, contract.dimension) and contract.dimension >= _TAG_BITS:
        values = vectors[0].astype(np.float64)
        norm = math.sqrt(values.dot(values))
        if 0 < norm < math.inf:  # false for NaN
            return _tag_single_vector(values / norm, source_id, text_ids.item())
    return write_tags(validate_and_normalize(vectors, contract.dimension), source_id, text_ids)


def derive_vectors(vectors: Vectors, source_contracts: Sequence[Contract], dimension: int) -> Vectors:
    """Truncate vectors to `dimension` and normalize them. If they have it already, return them as they are.

    A row with a tag of one of `source_contracts` gets the tag of that contract in `dimension`, with the same role and
    text id. Any other row gets no tag, because nothing shows where it came from.

    Raises:
        InvalidVector: If a truncated row is not finite or is all zeros.
    """
    if vectors.shape[1] == dimension:
        return vectors

    derived = truncate_vectors(vectors, dimension)
    tags = read_tags(vectors)
    for contract in source_contracts:
        for role in ROLES:
            has_tag = tags.is_present & (tags.source_ids == compute_source_id(contract, role))
            if has_tag.any():
                source_id = compute_source_id(replace(contract, dimension=dimension), role)
                derived[has_tag] = write_tags(derived[has_tag], source_id, tags.text_ids[has_tag])
    return derived


def write_tags(vectors: Vectors, source_ids: int | TagIds, text_ids: TagIds) -> Vectors:
    """Return a normalized and tagged copy of validated vectors.

    From 128 dimensions on, a tag changes no value below 1 by more than 1e-7.

    Args:
        vectors: Of shape (count, dimension). Each row must be finite and have a norm near 1.
        source_ids: The result of `compute_source_id`, for all vectors or for each.
        text_ids: The result of `compute_text_ids`, or the text ids of the vectors that these were derived from.
    """
    normalized = (vectors / np.sqrt(compute_squared_norms(vectors))[:, None]).astype(np.float32)
    dimension = vectors.shape[1]
    if dimension < MIN_TAGGED_DIMENSION or not len(vectors):
        return normalized

    masks = np.zeros((len(vectors), _TAG_BYTES), np.uint8)
    masks[:, _SOURCE_ID] = _convert_ids_to_bytes(np.full(len(vectors), source_ids, np.uint64))
    masks[:, _TEXT_ID] = _convert_ids_to_bytes(text_ids)
    tagged = _insert_digests(normalized, masks)
    if dimension < _TAG_BITS:
        _restore_unit_norms(tagged, normalized, masks)
    return tagged


def read_tags(vectors: Vectors) -> Tags:
    """Read the tags of float32 vectors of shape (count, dimension). It takes a few microseconds for each."""
    count, dimension = vectors.shape
    if dimension < MIN_TAGGED_DIMENSION or not count:
        return Tags(np.zeros(count, np.bool_), np.zeros(count, np.uint64), np.zeros(count, np.uint64))

    words = np.array(vectors, "<f4", order="C").view("<u4")
    stored_bytes = _extract_tag_bytes(words)
    masks = stored_bytes ^ _hash_rows(words)
    return Tags(
        is_present=~masks[:, _MARKER].any(axis=1),
        source_ids=_convert_bytes_to_ids(masks[:, _SOURCE_ID]),
        text_ids=_convert_bytes_to_ids(masks[:, _TEXT_ID]),
    )


def read_single_source_id(vector: Vectors) -> int | None:
    """Return the source id of one valid, normalized and tagged float32 vector of at least 128 values, or else None.

    It avoids numpy's overhead per call, which would dominate the validation of a query.
    """
    if len(vector) < _TAG_BITS:
        return None
    values = vector.astype(np.float64)
    if not abs(values.dot(values) - 1) <= _MAX_SQUARED_NORM_ERROR:  # true for NaN
        return None

    data = bytearray(vector.astype("<f4", copy=False).tobytes())
    low_bytes = data[_LOW_BYTES]
    tag = int(low_bytes.translate(_LOWEST_BIT_AS_DIGIT)[::-1], 2)
    data[_LOW_BYTES] = low_bytes.translate(_CLEAR_LOWEST_BIT)
    mask = (tag ^ _hash_single_vector(data)).to_bytes(_TAG_BYTES, "little")
    return None if any(mask[_MARKER]) else int.from_bytes(mask[_SOURCE_ID], "little")


def _hash_single_vector(data: bytearray) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=_TAG_BYTES).digest(), "little")


def _compute_text_id(text: str, title: str) -> int:
    content = text.encode(errors="surrogatepass")
    if title:
        content += b"\xff" + title.encode(errors="surrogatepass")  # 0xFF never occurs in UTF-8
    return _hash_to_id(content)


def _hash_to_id(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=_ID_BYTES).digest(), "little")


def _tag_single_vector(normalized: NDArray[np.float64], source_id: int, text_id: int) -> Vectors:
    """Tag one vector of at least 128 values without numpy's overhead per call, which a query would notice."""
    data = bytearray(normalized.astype("<f4").tobytes())
    low_bytes = data[_LOW_BYTES].translate(_CLEAR_LOWEST_BIT)
    data[_LOW_BYTES] = low_bytes

    tag = _hash_single_vector(data) ^ (source_id << 8 * _SOURCE_ID.start) ^ (text_id << 8 * _TEXT_ID.start)
    tag_bits = b"".join([_BITS_BY_BYTE[byte] for byte in tag.to_bytes(_TAG_BYTES, "little")])
    data[_LOW_BYTES] = (int.from_bytes(low_bytes) | int.from_bytes(tag_bits)).to_bytes(_TAG_BITS)
    return np.ndarray((1, len(normalized)), "<f4", data)


def _get_bits_per_value(dimension: int) -> int:
    """Return 1, 2, 4 or 8: the fewest bits in each of the leading values that add up to a tag."""
    bit_count = 1
    while bit_count * dimension < _TAG_BITS:
        bit_count *= 2
    return bit_count


def _extract_tag_bytes(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """Return the tag bits of each row as 16 bytes, and clear them in `words`."""
    bit_count = _get_bits_per_value(words.shape[1])
    tag_words = words[:, : _TAG_BITS // bit_count]
    low_bits = (tag_words & (2**bit_count - 1)).astype(np.uint8)
    tag_words ^= low_bits
    if bit_count > 1:
        low_bits = np.unpackbits(low_bits[:, :, None], axis=2, count=bit_count, bitorder="little")
    return np.packbits(low_bits.reshape(-1, _TAG_BITS), axis=1, bitorder="little")


def _insert_digests(vectors: Vectors, masks: NDArray[np.uint8]) -> Vectors:
    """Return a copy of `vectors` whose tag bits are the hash of their other bits, XOR `masks`."""
    bit_count = _get_bits_per_value(vectors.shape[1])
    words = np.array(vectors, "<f4", order="C").view("<u4")
    tag_words = words[:, : _TAG_BITS // bit_count]
    tag_words &= 2**32 - 2**bit_count

    low_bits = np.unpackbits(_hash_rows(words) ^ masks, axis=1, bitorder="little")
    if bit_count > 1:
        low_bits = np.packbits(low_bits.reshape(len(words), -1, bit_count), axis=2, bitorder="little")[:, :, 0]
    tag_words |= low_bits
    return words.view("<f4")


def _restore_unit_norms(tagged: Vectors, normalized: Vectors, masks: NDArray[np.uint8]) -> None:
    """Tag a short vector again with a little noise, for as long as its tag moves its norm too far from 1."""
    dimension = tagged.shape[1]
    noise_scale = 2.0 ** (_get_bits_per_value(dimension) - 23)  # about the relative size of the tag bits
    rng = np.random.default_rng(0)  # every row gets the same noise, so that its result does not depend on its batch
    rows = np.arange(len(tagged))
    for _ in range(_MAX_DITHER_ATTEMPTS):
        rows = rows[np.abs(compute_squared_norms(tagged[rows]) - 1) > _MAX_SQUARED_NORM_ERROR]
        if not len(rows):
            return
        factors = 1 + noise_scale * rng.uniform(-1, 1, dimension)
        tagged[rows] = _insert_digests((normalized[rows] * factors).astype(np.float32), masks[rows])


def _hash_rows(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    data = words.data.cast("B")
    row_bytes = words.shape[1] * words.itemsize
    digests = [
        hashlib.blake2b(data[start : start + row_bytes], digest_size=_TAG_BYTES).digest()
        for start in range(0, len(data), row_bytes)
    ]
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, _TAG_BYTES)


def _convert_ids_to_bytes(ids: TagIds) -> NDArray[np.uint8]:
    return np.ascontiguousarray(ids, "<u8").view(np.uint8).reshape(-1, 8)[:, :_ID_BYTES]


def _convert_bytes_to_ids(id_bytes: NDArray[np.uint8]) -> TagIds:
    padded = np.zeros((len(id_bytes), 8), np.uint8)
    padded[:, :_ID_BYTES] = id_bytes
    return padded.view("<u8")[:, 0]
