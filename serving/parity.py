"""Measures how closely an embedder reproduces the reference vectors, however the texts are batched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vecpact.contract.dtypes import MIN_TOP_10_AGREEMENT, Dtype, get_min_cosine
from vecpact.contract.errors import ParityError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import ROLES, SHORT_TEXTS, Probe, Role
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import compute_row_cosines
from vecpact.serving.embedder import Embedder
from vecpact.serving.media.types import Media

MAX_BATCHED_PROBE_TOKENS = 640  # a longer probe takes seconds, so it is only run as a batch of one

# Manifests store the names of the test cases.
TOP_10_CASE = "top-10 agreement"  # the only case whose value is a fraction and not a cosine similarity
_SINGLE_TEXT_CASE = "alone"
_EQUAL_LENGTH_CASE = "equal-length batch"
_MIXED_LENGTH_CASE = "mixed batch"


@dataclass(frozen=True)
class ProbeResult:
    """The result of one probe in one test case.

    Attributes:
        case: The name of the test case.
        token_count: The length of the probe.
        cosine: The cosine similarity to the probe's reference vector.
    """

    case: str
    token_count: int
    cosine: float


@dataclass(frozen=True)
class ParityResult:
    """How closely one runtime and dtype reproduce the reference.

    Attributes:
        variant: The runtime and the dtype, as "runtime revision/dtype".
        cases: The lowest cosine similarity in each test case.
        probe_results: The individual measurements. It is empty for a result that was read from a manifest.
        notes: Remarks for the user, such as the checks that were not run.
        reference_dtype: The dtype that the reference vectors were computed in.
    """

    variant: str
    cases: dict[str, float]
    probe_results: list[ProbeResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reference_dtype: str = Dtype.FLOAT32

    @property
    def worst_cosine(self) -> float:
        """The lowest cosine similarity in any test case."""
        return min((value for case, value in self.cases.items() if case != TOP_10_CASE), default=1.0)

    @property
    def threshold(self) -> float:
        """The required cosine similarity: the lower of the thresholds of the variant's and the reference's dtypes."""
        dtype = self.variant.partition("/")[2]
        return min(get_min_cosine(dtype), get_min_cosine(self.reference_dtype))

    @property
    def passed(self) -> bool:
        """Whether every test case reaches its threshold."""
        return self.worst_cosine >= self.threshold and self.cases.get(TOP_10_CASE, 1) >= MIN_TOP_10_AGREEMENT

    def build_error(self) -> ParityError:
        """Build the error that describes a result that has not passed."""
        if self.worst_cosine >= self.threshold:
            agreement = self.cases[TOP_10_CASE]
            cause = f"its {TOP_10_CASE} with float32 is {agreement:.3f}, and the threshold is {MIN_TOP_10_AGREEMENT}"
        else:
            worst_cases = [case for case, value in self.cases.items() if value == self.worst_cosine]
            cause = (
                f"its lowest cosine similarity to the reference is {self.worst_cosine:.6f} ({worst_cases[0]}), and "
                f"the threshold is {self.threshold}"
            )
        return ParityError(f"{self.variant} fails parity: {cause}. Try another runtime or dtype.")

    def to_json(self) -> JsonObject:
        """Return the result as `vecpact verify --json` prints it."""
        return {
            "variant": self.variant,
            "cases": self.cases,
            "worst": self.worst_cosine,
            "gate": self.threshold,
            "passed": self.passed,
        }


def format_variant(contract: Contract) -> str:
    """Return the contract's runtime and dtype as "runtime revision/dtype"."""
    return f"{contract.runtime_revision}/{contract.dtype}"


def build_parity_table(results: Sequence[ParityResult]) -> list[list[object]]:
    """Return a table with a header row, one row for each variant and one column for each test case."""
    cases: list[str] = []
    for result in results:
        cases += [case for case in result.cases if case not in cases]

    rows: list[list[object]] = [["worst cosine", *cases, "gate", ""]]
    for result in results:
        values = [f"{result.cases[case]:.6f}" if case in result.cases else "-" for case in cases]
        rows.append([result.variant, *values, result.threshold, "ok" if result.passed else "FAILS"])
    return rows


def measure_parity(embedder: Embedder, spec: EmbeddingSpec | None = None) -> ParityResult:
    """Measure the text probes and the media probes of `spec`, or of the embedder. Each media probe takes seconds."""
    spec = spec or embedder.spec
    return add_media_cases(measure_text_parity(embedder, spec.probes), embedder, spec.media_probes)


def measure_text_parity(embedder: Embedder, probes: Sequence[Probe] | None = None) -> ParityResult:
    """Embed text probes individually, in batches of equal length, and in batches of mixed length.

    Args:
        embedder: The embedder to measure.
        probes: The reference. If it is None or empty, the embedder's own probes are used.

    Raises:
        ParityError: If the token ids differ from the reference. Inaccurate vectors only fail the result.
    """
    probes = probes or embedder.spec.probes
    embedder.verify_token_ids(probes)

    probe_results = []
    for role in ROLES:
        for case, batch in _iter_test_batches([probe for probe in probes if probe.role == role]):
            probe_results += _measure_batch(embedder, batch, role, case)

    cases: dict[str, float] = {}
    for result in probe_results:
        cases[result.case] = min(result.cosine, cases.get(result.case, result.cosine))
    return ParityResult(format_variant(embedder.contract), cases, probe_results, embedder.get_notes())


def add_media_cases(result: ParityResult, embedder: Embedder, probes: Sequence[Probe] | None = None) -> ParityResult:
    """Return `result` with a test case for each modality, or with a note that this host cannot run them.

    Args:
        result: The result to extend.
        embedder: The embedder to measure.
        probes: The media probes. If it is None or empty, the embedder's own are used.
    """
    probes = probes or embedder.spec.media_probes
    if not probes:
        return result
    if embedder.media_encoder is None or embedder.media_unavailable_reason:
        note = f"not run: the media probes, because {embedder.media_unavailable_reason}"
        return replace(result, notes=[*result.notes, note])

    cases = dict(result.cases)
    for probe in probes:
        vector = embedder.media_encoder.embed_probe(probe)
        modality = Media.from_input(probe.text).modality
        cases[modality] = float(compute_row_cosines(probe.vector[None], vector[None])[0])
    return replace(result, cases=cases)


def verify_parity(embedder: Embedder) -> None:
    """Prepare an embedder for serving: verify all text probes, including the long ones, and warm it up.

    Raises:
        ParityError: If a probe is not reproduced.
    """
    result = measure_text_parity(embedder)
    if not result.passed:
        raise result.build_error()
    warm_up(embedder)


def warm_up(embedder: Embedder) -> None:
    """Make the runtime load its graphs, which it does on first use, so that no request has to wait for that."""
    texts = embedder.preprocessor.tokenize(SHORT_TEXTS, "document")
    for low_latency in (True, False):
        embedder.backend.embed_batch(texts, "document", low_latency=low_latency)


def _iter_test_batches(probes: list[Probe]) -> Iterator[tuple[str, list[Probe]]]:
    """Yield each batch to measure, preceded by the name of its test case."""
    for probe in probes:
        yield _SINGLE_TEXT_CASE, [probe]
        if not probe.is_long:
            yield _EQUAL_LENGTH_CASE, [probe, probe]

    short_probes = [probe for probe in probes if not probe.is_long]
    if short_probes:
        yield _MIXED_LENGTH_CASE, short_probes

    long_probes = sorted((probe for probe in probes if probe.is_long), key=lambda probe: len(probe.token_ids))
    if long_probes:
        batchable_probes = [probe for probe in long_probes if len(probe.token_ids) <= MAX_BATCHED_PROBE_TOKENS]
        long_probe = batchable_probes[-1] if batchable_probes else long_probes[0]
        yield _EQUAL_LENGTH_CASE, [long_probe, long_probe]
        yield _MIXED_LENGTH_CASE, [short_probes[0], long_probe]


def _measure_batch(embedder: Embedder, probes: list[Probe], role: Role, case: str) -> list[ProbeResult]:
    texts = embedder.preprocessor.tokenize([probe.text for probe in probes], role)
    vectors = embedder.backend.embed_batch(texts, role, low_latency=True)
    cosines = compute_row_cosines(np.stack([probe.vector for probe in probes]), vectors).tolist()
    return [ProbeResult(case, len(text.token_ids), cosine) for text, cosine in zip(texts, cosines, strict=True)]
