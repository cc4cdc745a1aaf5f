"""The encoder model on Triton's Python backend: padded token ids in, vectors out."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import triton_python_backend_utils as triton

from vecpact.contract.errors import InputError
from vecpact.contract.probes import ROLES, Role
from vecpact.serving.bundle import Bundle
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.loading import load_bundle
from vecpact.serving.parity import warm_up
from vecpact.serving.preprocessing import TokenizedText
from vecpact.serving.runtimes.base import OUTPUT_NAME
from vecpact.triton_models.identity import EncoderIdentity
from vecpact.triton_models.tensors import NamedArrays, build_response, convert_to_arrays, make_string_column


class EncoderModel:
    """Runs a bundle on one of vecpact's own runtimes.

    Args:
        directory: The model's version directory, which contains the bundle.
        parameters: The parameters of the model's config.
    """

    def __init__(self, directory: Path, parameters: Mapping[str, str]) -> None:
        options = LoadOptions(runtime=parameters["runtime"], dtype=parameters["dtype"])
        self._embedder = load_bundle(Bundle.open(directory), options)
        warm_up(self._embedder)

        contract = self._embedder.contract
        self._identity = EncoderIdentity(contract.text_runtime_revision, contract.dtype, contract.fingerprint)

    def execute(self, requests: Sequence[triton.InferenceRequest]) -> list[triton.InferenceResponse]:
        """Return one response for each request."""
        return [build_response(self._embed_batch(convert_to_arrays(request.inputs()))) for request in requests]

    def _embed_batch(self, batch: NamedArrays) -> NamedArrays:
        """Remove the padding of the front model's batch, so that the runtime can form batches of its own size."""
        texts = []
        for token_ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            texts.append(TokenizedText(token_ids[mask == 1].tolist()))

        vectors = self._embedder.embed_tokenized(texts, self._infer_role(batch))
        return {OUTPUT_NAME: vectors, "identity": make_string_column(self._identity.serialize(), len(texts))}

    def _infer_role(self, batch: NamedArrays) -> Role:
        """Return a role with the batch's prompt length. After tokenization, a role determines nothing else."""
        prompt_lengths = self._embedder.preprocessor.prompt_lengths
        if prompt_lengths is None:
            return ROLES[0]

        prompt_length = batch["prompt_length"].flat[0]
        for role in ROLES:
            if prompt_lengths[role] == prompt_length:
                return role
        raise InputError(f"prompt_length is {prompt_length}, but this model's prompt lengths are {prompt_lengths}")
