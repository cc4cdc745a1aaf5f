"""A backend for vecpact's own server, which states its contract and sends a fingerprint with each response."""

from collections.abc import Sequence
from typing import override

from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import Role
from vecpact.contract.vectors import validate_and_normalize
from vecpact.serving.backends.openai_client import INPUT_TYPE_BY_ROLE, OpenAIClient
from vecpact.serving.backends.remote import RemoteBackend, RemoteResponse, parse_server_description
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TokenizedText
from vecpact.utils.http import call_model_with_retries


class VecpactServerBackend(RemoteBackend):
    """A model that `vecpact serve` serves.

    Args:
        client: The connection to the server.
        description: The result of `fetch_description`.
    """

    media_unavailable_reason = None
    max_media_bytes = 5 * 2**20  # as base64, this fits the server's limit for a request body

    def __init__(self, client: OpenAIClient, description: JsonObject) -> None:
        client.model_name = str(description.get("model", ""))
        spec, preprocessor = parse_server_description(client.url, description, client.get_json("tokenizer"))
        super().__init__(client.url, client.model_name, spec, preprocessor)
        self._client = client

    @override
    def send_request(self, texts: Sequence[TokenizedText], role: Role) -> RemoteResponse:
        titles = [text.title for text in texts]
        options = {
            "input_type": INPUT_TYPE_BY_ROLE[role],
            "truncate": "START" if self.preprocessor.truncates_left else "END",
            "encoding_format": "base64",
            "modality": "text",
            "titles": titles if any(titles) else None,
        }
        response = self._client.create_embeddings([text.text for text in texts], options)
        return RemoteResponse(response.rows, self._check_fingerprint(response.body.get("fingerprint")))

    @override
    def embed_media(self, span: Media) -> MediaEmbedding:
        modality = f"text_{span.modality}" if span.caption else span.modality
        options = {"modality": modality, "encoding_format": "base64"}
        response = call_model_with_retries(lambda: self._client.create_embeddings([span.to_input()], options))

        self._check_fingerprint(response.body.get("fingerprint"))
        vectors = validate_and_normalize(response.rows, self.spec.contract.dimension, [span.name])
        return MediaEmbedding(vectors[0], response.body["usage"]["prompt_tokens"])

    @override
    def close(self) -> None:
        self._client.close()


def fetch_description(client: OpenAIClient) -> JsonObject | None:
    """Return the server's description of its model and contract, or None if it is not a vecpact server."""
    body = client.get_json("contract")
    return body if isinstance(body, dict) and "fingerprint" in body else None
