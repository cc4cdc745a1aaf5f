"""Certificates, which allow an index to accept a second runtime or dtype of its model after it has been measured."""

from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from vecpact.contract.dtypes import get_min_cosine
from vecpact.contract.errors import InputError, ParityError, Refused, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.index.certificate import Certificate
from vecpact.index.handle import IndexHandle, open_handle
from vecpact.index.location import Location
from vecpact.index.matching import VectorBinding, to_embedder_list
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.index.stored_similarity import compare_sample
from vecpact.serving.embedder import Embedder
from vecpact.serving.parity import measure_parity

_SAMPLE_SIZE = 128


@dataclass(frozen=True)
class CertificateEntry:
    """A certificate of an index.

    Attributes:
        vector: The name of the vector that it applies to.
        certificate: The certified contract and its measurements.
    """

    vector: str
    certificate: Certificate

    def to_json(self) -> JsonObject:
        """Return the certified fingerprint, the vector's name and the certificate as one JSON object."""
        fingerprint = self.certificate.contract.fingerprint
        return {"fingerprint": fingerprint, "vector": self.vector} | self.certificate.to_json()


def certify(location: Location, embedder: Embedder) -> Certificate | None:
    """Measure the embedder's runtime and dtype, and certify them for each named vector that has the same model.

    The embedder is compared with the index's original probes and never with another certified contract, so that
    deviations cannot accumulate over a chain of certificates.

    Args:
        location: The location of the index.
        embedder: The index's model in another runtime or dtype.

    Returns:
        The certificate for the first such vector, or None if the embedder already has the index's contract.

    Raises:
        ContractMismatch: If the embedder differs from the index in more than its runtime and dtype.
        ParityError: If its vectors differ too much from the index's probes or stored vectors.
        Refused: If the index has nothing to compare with, or if the embedder's media runtime cannot be measured.
    """
    embedder = to_embedder_list(embedder)[0]
    embedder.check_precision()
    with closing(open_handle(location)) as handle:
        state = handle.state
        bindings = _match_vectors(state, embedder)
        if not bindings:
            advice = "Only a runtime or a dtype can be certified. For any other change, use `vecpact migrate`."
            raise state.active.spec.build_mismatch_error(embedder.spec, "the index", advice)

        certificates = {}  # by metadata key
        for named_vector, bound_embedder in bindings:
            if bound_embedder.contract != named_vector.contract:
                key = named_vector.get_certificate_key(bound_embedder.contract.fingerprint)
                certificates[key] = _measure_embedder(handle, named_vector, bound_embedder)
        if not certificates:
            return None

        handle.store.write_metadata({key: certificate.to_json() for key, certificate in certificates.items()})
        return next(iter(certificates.values()))


def list_certificates(state: IndexState) -> list[CertificateEntry]:
    """Return the certificates of all named vectors, those of the active vector first."""
    entries = []
    for named_vector in state.named_vectors:
        for certificate in named_vector.certificates.values():
            entries.append(CertificateEntry(named_vector.name, certificate))
    return entries


def revoke_certificate(location: Location, fingerprint_prefix: str) -> str:
    """Revoke a certificate, together with the copy that a vector of another dimension has inherited from it.

    Args:
        location: The location of the index.
        fingerprint_prefix: The certified fingerprint, or a unique prefix of it.

    Returns:
        The complete fingerprint.

    Raises:
        InputError: If the prefix is empty, or does not match exactly one certified fingerprint.
    """
    with closing(open_handle(location)) as handle:
        state = handle.state
        contracts = {entry.certificate.contract for entry in list_certificates(state)}
        matching_contracts = [contract for contract in contracts if contract.fingerprint.startswith(fingerprint_prefix)]
        if len(matching_contracts) != 1 or not fingerprint_prefix:
            raise InputError(
                f"{format_value(fingerprint_prefix)} is not a prefix of exactly one certified fingerprint. "
                "List the certificates with `vecpact certify INDEX --list`."
            )

        revoked_contract = matching_contracts[0]
        deleted_keys = []
        for named_vector in state.named_vectors:
            contract = replace(revoked_contract, dimension=named_vector.contract.dimension)
            deleted_keys.append(named_vector.get_certificate_key(contract.fingerprint))
        handle.store.write_metadata(dict.fromkeys(deleted_keys, None))
        return revoked_contract.fingerprint


def _match_vectors(state: IndexState, embedder: Embedder) -> list[VectorBinding]:
    """Pair the embedder with each vector of its model, truncating it for a vector that was derived from it."""
    bindings = []
    for named_vector in state.named_vectors:
        candidate = embedder
        if embedder.contract.dimension in named_vector.source_dimensions:
            candidate = embedder.truncate(named_vector.contract.dimension)
        if named_vector.contract.is_same_model(candidate.contract):
            bindings.append(VectorBinding(named_vector, candidate))
    return bindings


def _measure_embedder(handle: IndexHandle, named_vector: NamedVector, embedder: Embedder) -> Certificate:
    """Compare the embedder with the vector's probes and stored values, and return a certificate if it passes."""
    contract = embedder.contract
    threshold = min(get_min_cosine(contract.dtype), get_min_cosine(named_vector.contract.dtype))
    _require_measurable_media(named_vector, embedder)

    probe_cosine = measure_parity(embedder, named_vector.spec).worst_cosine if named_vector.spec.probes else None
    similarities = compare_sample(handle, embedder, named_vector.name, _SAMPLE_SIZE)
    if probe_cosine is None and similarities.worst_cosine is None:
        raise Refused(
            "the index has no probes and no texts to compare with. Open it once with its own embedder, which records "
            "the probes."
        )

    # Some stored vectors may have been written under a certificate that has a lower threshold.
    stored_threshold = min(threshold, handle.state.get_min_cosine(named_vector))
    _check_cosine(contract, "probes", probe_cosine, threshold)
    _check_cosine(contract, "stored vectors", similarities.worst_cosine, stored_threshold)
    return Certificate(
        contract=contract,
        min_cosine=threshold,
        probe_cosine=probe_cosine,
        stored_cosine=similarities.worst_cosine,
        sample_size=len(similarities.document_ids),
        date=datetime.now(UTC).date().isoformat(),
    )


def _require_measurable_media(named_vector: NamedVector, embedder: Embedder) -> None:
    media_runtime = embedder.contract.media_runtime_revision
    has_other_media_runtime = bool(media_runtime) and media_runtime != named_vector.contract.media_runtime_revision
    if has_other_media_runtime and embedder.media_unavailable_reason:
        raise Refused(
            "the embedder's media runtime differs from the index's, and cannot be measured on this host: "
            f"{embedder.media_unavailable_reason}"
        )


def _check_cosine(contract: Contract, reference_name: str, cosine: float | None, threshold: float) -> None:
    if cosine is not None and cosine < threshold:
        raise ParityError(
            f"{contract.runtime_revision} in {contract.dtype} was not certified: its lowest cosine similarity to the "
            f"index's {reference_name} is {cosine:.6f}, and the threshold is {threshold}. Use `vecpact audit` to look "
            "for faulty points, or `vecpact migrate` to embed all points again."
        )
