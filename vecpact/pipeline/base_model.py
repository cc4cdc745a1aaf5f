"""The requirements on a model that is to be trained. This module imports none of the training libraries."""

from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.utils.dependencies import require_extra


def require_trainable_bundle(embedder: Embedder) -> Bundle:
    """Check that an embedder can be trained, and return the bundle that refers to its checkpoint.

    Raises:
        VecpactError: If the training libraries are not installed.
        InputError: If the embedder is an endpoint.
    """
    require_extra("train", "training", "torch", "sentence_transformers", "accelerate", "peft")
    if embedder.bundle is None:
        raise InputError(
            f"an endpoint cannot be trained. Pass the model's checkpoint as {format_parameter('embedder')}."
        )
    return embedder.bundle
