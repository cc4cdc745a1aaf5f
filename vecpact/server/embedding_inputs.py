"""Validation and tokenization of the inputs of an embedding request."""

from dataclasses import dataclass, replace

from vecpact.contract.errors import format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import Role
from vecpact.contract.provenance import TagIds, compute_text_ids
from vecpact.server.errors import ApiError
from vecpact.server.schemas import MAX_INPUTS, EmbeddingRequest, Modality, Truncation
from vecpact.server.served_models import ModelSelection
from vecpact.serving.embedder import Embedder
from vecpact.serving.media.types import DATA_URL, Media
from vecpact.serving.preprocessing import TextPreprocessor, TokenizedText, encode_text

_ROLE_BY_INPUT_TYPE: dict[str, Role] = {"query": "query", "passage": "document", "document": "document"}


@dataclass(frozen=True)
class RequestInputs:
    """The validated content of an embedding request.

    Attributes:
        texts: All input strings, including the data URLs of media.
        media_by_index: The inputs that are media, by their index in `texts`.
        titles: The title of each input, or None.
        role: Selects the prompt of the texts.
        truncation: What to do with a text over the token limit.
        contract: The model's contract in the requested dimension.
    """

    texts: list[str]
    media_by_index: dict[int, Media]
    titles: list[str] | None
    role: Role
    truncation: Truncation
    contract: Contract


@dataclass(frozen=True)
class TokenizedInputs:
    """The inputs of a request, ready for the model.

    Attributes:
        texts: The inputs that are not media.
        text_ids: The id for the provenance tag of each input, media included.
        contract: The contract of the response. It differs from the model's if a text was truncated on the other side.
    """

    texts: list[TokenizedText]
    text_ids: TagIds
    contract: Contract


def parse_inputs(request: EmbeddingRequest, selection: ModelSelection, default_truncation: Truncation) -> RequestInputs:
    """Validate a request for the model that it names.

    Args:
        request: The request body.
        selection: What the request's `model` selects.
        default_truncation: Applies if the request has no `truncate`.

    Raises:
        ApiError: If a field cannot be applied exactly.
        InputError: If a text or a data URL is invalid.
    """
    embedder = selection.model.embedder
    texts = _parse_texts(request)
    media_by_index = _parse_all_media(request, texts, embedder)
    has_text_input = len(media_by_index) < len(texts)
    is_role_required = has_text_input and embedder.preprocessor.has_role_prompts
    return RequestInputs(
        texts=texts,
        media_by_index=media_by_index,
        titles=request.titles,
        role=_select_role(request, selection.role, is_required=is_role_required),
        truncation=request.truncate or default_truncation,
        contract=_select_contract(request, embedder.contract, selection.dimension),
    )


def parse_media(text: str, modality: Modality | None, embedder: Embedder) -> Media | None:
    """Return the media in an input string, or None if it is text.

    Without a modality, the input is media if it consists of only a data URL and the model embeds media.
    """
    if modality == "text":
        return None
    if modality is None and not (embedder.spec.media_settings and DATA_URL.fullmatch(text)):
        return None

    media = Media.from_input(text, (modality or "").removeprefix("text_"))
    if media.caption and modality == media.modality:
        raise ApiError(
            f"the input has text before its data URL. Remove the text, or set modality to text_{modality}.",
            param="modality",
        )
    return media


def tokenize_inputs(inputs: RequestInputs, preprocessor: TextPreprocessor) -> TokenizedInputs:
    """Tokenize the inputs that are not media, and truncate them on the side that the request specifies.

    Raises:
        ApiError: If a text exceeds the token limit and the request does not allow truncation.
    """
    texts = [None if index in inputs.media_by_index else text for index, text in enumerate(inputs.texts)]
    # An empty string stands in for each media input, so that the texts stay aligned with the titles.
    tokenized_texts = preprocessor.tokenize([text or "" for text in texts], inputs.role, inputs.titles)

    truncated_indices = [index for index, tokenized in enumerate(tokenized_texts) if tokenized.is_truncated]
    if truncated_indices and inputs.truncation == "NONE":
        raise ApiError(
            f"input[{truncated_indices[0]}] exceeds this model's limit of {preprocessor.max_tokens} tokens. Split it, "
            "or set truncate to END or START. A client that cannot set it needs a server with --truncate END.",
            param="input",
            code="context_length_exceeded",
        )

    contract = inputs.contract
    if truncated_indices and (inputs.truncation == "START") != preprocessor.truncates_left:
        # These are not the vectors that the model's contract gives for these texts.
        flipped_preprocessor, contract = preprocessor.flip_truncation_side(contract)
        for index in truncated_indices:
            tokenized_texts[index] = _tokenize_again(tokenized_texts[index], inputs.role, flipped_preprocessor)

    return TokenizedInputs(
        texts=[tokenized for index, tokenized in enumerate(tokenized_texts) if index not in inputs.media_by_index],
        text_ids=compute_text_ids(texts, inputs.titles),
        contract=contract,
    )


def _tokenize_again(tokenized: TokenizedText, role: Role, preprocessor: TextPreprocessor) -> TokenizedText:
    """Truncate with `preprocessor` both the token ids and the text, which is what a remote backend sends."""
    text = preprocessor.truncate_text(tokenized.text, role, tokenized.title, keep_end=preprocessor.truncates_left)
    return preprocessor.tokenize([tokenized.text], role, [tokenized.title])[0]._replace(text=text)


def _parse_texts(request: EmbeddingRequest) -> list[str]:
    texts = [request.input] if isinstance(request.input, str) else request.input
    if not isinstance(texts, list) or not 1 <= len(texts) <= MAX_INPUTS:
        actual = f"has {len(texts)} texts" if isinstance(texts, list) else f"is {format_value(texts)}"
        raise ApiError(f"input {actual}. Send a string, or a list of 1 to {MAX_INPUTS} strings.", param="input")

    titles = [""] * len(texts) if request.titles is None else request.titles
    if len(titles) != len(texts):
        raise ApiError(
            f"titles has {len(titles)} items, but input has {len(texts)}. Send one title per text, or omit titles.",
            param="titles",
        )

    for index, (text, title) in enumerate(zip(texts, titles, strict=True)):
        if type(text) in (int, list):
            raise ApiError(
                "input contains token ids, which may come from another model's tokenizer. Send text instead; in "
                "LangChain, pass check_embedding_ctx_length=False.",
                param="input",
            )
        encoded_text = encode_text(text, f"input[{index}]")
        encoded_title = encode_text(title, f"titles[{index}]")
        if not encoded_text and not encoded_title:
            raise ApiError(f"input[{index}] is empty. Remove it from the request.", param="input")
    return texts


def _parse_all_media(request: EmbeddingRequest, texts: list[str], embedder: Embedder) -> dict[int, Media]:
    modalities = request.modality if isinstance(request.modality, list) else [request.modality] * len(texts)
    if len(modalities) != len(texts):
        raise ApiError(
            f"modality has {len(modalities)} items, but input has {len(texts)}. Send one modality for each input.",
            param="modality",
        )

    media_by_index = {}
    for index, (text, modality) in enumerate(zip(texts, modalities, strict=True)):
        if media := parse_media(text, modality, embedder):
            media_by_index[index] = media

    if request.titles and any(request.titles[index] for index in media_by_index):
        raise ApiError("a media input cannot have a title. Put that text before its data URL instead.", param="titles")
    return media_by_index


def _select_role(request: EmbeddingRequest, suffix_role: Role | None, *, is_required: bool) -> Role:
    role = _ROLE_BY_INPUT_TYPE[request.input_type] if request.input_type else suffix_role
    if suffix_role is not None and role != suffix_role:
        raise ApiError(
            "input_type and the suffix of the model's name disagree. Remove one of them.", param="input_type"
        )
    if role is None and is_required:
        raise ApiError(
            "this model embeds queries and documents differently. Set input_type to query or passage, or append -query "
            "or -passage to the model's name.",
            param="input_type",
        )
    if role == "query" and request.titles is not None:
        raise ApiError("a query cannot have a title. Remove titles, or embed the inputs as passages.", param="titles")
    return role or "document"


def _select_contract(request: EmbeddingRequest, model_contract: Contract, default_dimension: int | None) -> Contract:
    """Return the contract of the vectors that the request asks for."""
    if request.embedding_type not in (None, "float"):
        raise ApiError(
            "the contract covers only float vectors. Remove embedding_type, and let Qdrant quantize the vectors.",
            param="embedding_type",
        )

    dimension = request.dimensions or default_dimension or model_contract.dimension
    if dimension > model_contract.dimension:
        raise ApiError(
            f"dimensions is {dimension}, but this model supports at most {model_contract.dimension}", param="dimensions"
        )
    if dimension == model_contract.dimension:
        return model_contract  # it has already computed its fingerprint
    return replace(model_contract, dimension=dimension)
