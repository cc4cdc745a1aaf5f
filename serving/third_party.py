"""Creates embedders for third-party endpoints, whose contract comes from a bundle or from a contract file."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from vecpact.contract.dtypes import AUTO, Dtype
from vecpact.contract.errors import InputError, InvalidVector, ParityError, VecpactError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import ROLES, SHORT_TEXTS, Probe
from vecpact.contract.records import ProcessorRecord, PromptPolicy
from vecpact.contract.spec import EmbeddingSpec
from vecpact.serving.backends.openai_client import OpenAIClient
from vecpact.serving.backends.openai_compatible import InputFormat, OpenAICompatibleBackend
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.preprocessing import TextPreprocessor, find_special_token_ids
from vecpact.utils.json_files import read_json

RUNTIME_REVISION = "endpoint-openai-1"
_DEFAULT_MAX_TOKENS = 8192
_INPUT_FORMAT_BY_PROMPT_SIDE = {"client": InputFormat.PROMPTED_TEXT, "server": InputFormat.TEXT_AND_INPUT_TYPE}
_CONTRACT_FILE_ADVICE = 'It needs the seven contract fields, and "prompts": "client" or "server". See docs/serving.md.'


@dataclass(frozen=True)
class _ContractFile:
    contract: Contract
    input_format: InputFormat
    prompts: PromptPolicy
    max_tokens: int
    tokenizer_path: Path | None


def connect_like_bundle(client: OpenAIClient, bundle: Bundle, dtype: str, dim: int | None) -> Embedder:
    """Create an embedder that uses the first input format in which the endpoint reproduces the bundle's probes.

    Args:
        client: The connection to the endpoint.
        bundle: The model that the endpoint is expected to serve.
        dtype: The dtype that the endpoint computes in, or "auto" if it is unknown. It sets the probes' threshold.
        dim: The dimension to truncate the vectors to, or None.

    Raises:
        ParityError: If the endpoint reproduces the probes in no format.
        InputError: If the endpoint rejects every format.
    """
    client.select_model(bundle.name)
    spec = bundle.build_spec(RUNTIME_REVISION, Dtype.UNKNOWN if dtype == AUTO else dtype)
    preprocessor = bundle.load_preprocessor()

    errors: list[InputError | InvalidVector | ParityError] = []
    for input_format in InputFormat:
        backend = OpenAICompatibleBackend(client, spec, preprocessor, input_format, dim)
        embedder = _create_embedder(backend, dim, bundle.describe_precision_failure(dtype))
        if input_format is InputFormat.TOKEN_IDS and not _is_available(backend):
            continue
        try:
            embedder.verify_probes(embedder.spec.short_probes)
        except (InputError, InvalidVector, ParityError) as error:
            errors.append(error)
        else:
            backend.enforce_token_counts()
            return embedder

    mismatches = [error for error in errors if not isinstance(error, InputError)]
    if not mismatches:
        raise errors[0]
    cause = mismatches[0].cause if isinstance(mismatches[0], ParityError) else f"it {mismatches[0].cause}"
    raise ParityError(
        f"{client.url} does not behave like {bundle.name}: {cause}",
        "Check its model and its tokenizer. If its weights are quantized, declare that with "
        f"{format_parameter('dtype', 'int8')}, float8 or int4.",
    )


def connect_with_contract_file(client: OpenAIClient, path: Path, dim: int | None) -> Embedder:
    """Create an embedder under a declared contract. With no reference model, the first responses become its probes.

    Args:
        client: The connection to the endpoint.
        path: The contract file, whose format docs/serving.md describes.
        dim: The dimension to truncate the vectors to, or None.

    Raises:
        InputError: If the contract file or its tokenizer is invalid.
    """
    declared = _read_contract_file(path)
    preprocessor = _create_preprocessor(declared)
    client.select_model()

    spec_without_probes = EmbeddingSpec(declared.contract)
    initial_backend = OpenAICompatibleBackend(client, spec_without_probes, preprocessor, declared.input_format)
    probes = _record_probes(_create_embedder(initial_backend))

    spec = EmbeddingSpec(declared.contract, probes=probes)
    return _create_embedder(OpenAICompatibleBackend(client, spec, preprocessor, declared.input_format, dim), dim)


def _create_embedder(
    backend: OpenAICompatibleBackend, dim: int | None = None, precision_failure: str | None = None
) -> Embedder:
    return Embedder(
        backend.model_name,
        backend.spec,
        backend.preprocessor,
        backend,
        dimension=dim,
        url=backend.url,
        precision_failure=precision_failure,
    )


def _is_available(backend: OpenAICompatibleBackend) -> bool:
    """Send one request without retries, because a server that does not accept token ids may return any status."""
    try:
        backend.check_available()
    except VecpactError:
        return False
    return True


def _record_probes(embedder: Embedder) -> tuple[Probe, ...]:
    probes = []
    for role in ROLES:
        vectors = embedder.embed(SHORT_TEXTS, role).vectors
        for text, vector in zip(SHORT_TEXTS, vectors, strict=True):
            probes.append(Probe(text, role, token_ids=[], vector=vector, is_long=False))
    return tuple(probes)


def _read_contract_file(path: Path) -> _ContractFile:
    with read_json(path, None, _CONTRACT_FILE_ADVICE) as content:
        return _ContractFile(
            contract=Contract.from_json(content.get("contract", content)),
            input_format=_INPUT_FORMAT_BY_PROMPT_SIDE[content["prompts"]],
            prompts=PromptPolicy.from_prompts(content.get("query_prompt", ""), content.get("document_prompt", "")),
            max_tokens=int(content.get("max_tokens", _DEFAULT_MAX_TOKENS)),
            tokenizer_path=path.parent / content["tokenizer"] if "tokenizer" in content else None,
        )


def _create_preprocessor(declared: _ContractFile) -> TextPreprocessor:
    tokenizer = _load_tokenizer(declared.tokenizer_path) if declared.tokenizer_path else _create_byte_tokenizer()
    prefix_token_ids, suffix_token_ids = find_special_token_ids(tokenizer)
    processor = ProcessorRecord(declared.max_tokens, prefix_token_ids, suffix_token_ids)
    return TextPreprocessor(tokenizer, processor, declared.prompts, is_exact=False)


def _load_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises the base class
        raise InputError(f"{path} is not a valid tokenizer.json ({error}). Check the path.") from error


def _create_byte_tokenizer() -> Tokenizer:
    """Create a tokenizer with one token for each byte, whose count is an upper bound for any other tokenizer's."""
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer
