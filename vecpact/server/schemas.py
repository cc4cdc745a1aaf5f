"""The JSON bodies of requests. The docstrings of these classes appear in /openapi.json."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

MAX_INPUTS = 2048

Modality = Literal["text", "image", "audio", "video", "text_image", "text_audio", "text_video"]
Truncation = Literal["NONE", "START", "END"]  # the part that is removed from a text over the token limit

_INPUT_SCHEMA = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "maxItems": MAX_INPUTS}]}


class StrictModel(BaseModel):
    """A request body that accepts no unknown field and converts no value to another type."""

    model_config = ConfigDict(extra="forbid", strict=True)


class EmbeddingRequest(StrictModel):
    """Inputs to embed, in the format of OpenAI's and NVIDIA NIM's APIs. Each field is applied exactly or rejected."""

    # The route validates `input`, because pydantic's errors for a union would not tell the client what to change.
    input: Annotated[object, WithJsonSchema(_INPUT_SCHEMA)]
    model: str | None = None
    input_type: Literal["query", "passage", "document"] | None = None
    truncate: Truncation | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embedding_type: str | None = None
    modality: Modality | list[Modality] | None = None
    titles: list[str] | None = None
    user: str | None = None


class DocumentInput(StrictModel):
    """One document. For an image, audio or video document, `text` is a data URL, which may follow a caption."""

    id: str
    text: str
    title: str = ""
    metadata: dict[str, object] = Field(default_factory=dict)
    modality: Modality | None = None


class UpsertDocumentsRequest(StrictModel):
    """Documents to embed and store."""

    documents: list[DocumentInput] = Field(max_length=MAX_INPUTS)


class DeleteDocumentsRequest(StrictModel):
    """The ids of documents to remove."""

    ids: list[str] = Field(max_length=MAX_INPUTS)


class ContractFields(StrictModel):
    """The contract under which a client computed its vectors: its fingerprint, or all seven of its fields.

    With all seven fields, a mismatch error lists those that differ. A vector with a provenance tag needs neither.
    """

    fingerprint: str | None = None
    contract: dict[str, object] | None = None


class UpsertVectorsRequest(ContractFields):
    """Vectors that the client computed, each verified by its provenance tag, its text or the declared contract."""

    ids: list[str] = Field(max_length=MAX_INPUTS)
    vectors: list[Any] = Field(max_length=MAX_INPUTS)  # the index validates them, and reports the invalid row
    texts: list[str] | None = None
    metadata: list[dict[str, object]] | None = None


class SearchRequest(ContractFields):
    """A search with either a query, or a vector that has a provenance tag or a declared contract."""

    query: str | None = None
    modality: Modality | None = None
    vector: Any = None  # the index validates it
    k: int = 10
    where: dict[str, object] | None = None
