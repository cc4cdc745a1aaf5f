"""The complete checkpoint on torch in float32, which embeds media whichever runtime embeds the text."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import torch

from vecpact.contract.errors import InputError, VecpactError
from vecpact.contract.records import MediaSettings
from vecpact.serving.bundle import CHECKPOINT_DIRECTORY, REPAIR_ADVICE, Bundle
from vecpact.serving.integrity import PinnedFiles, check_hash
from vecpact.serving.media.decoding import decode_media
from vecpact.serving.media.types import MODALITIES, Media, MediaEmbedding
from vecpact.serving.modeling.checkpoint import get_transformer, load_sentence_transformer
from vecpact.serving.runtimes.base import Device
from vecpact.utils.forking import TORCH_FORK_GUARD

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer


class MultimodalModel:
    """A sentence-transformers model with its vision and audio encoders.

    Args:
        model: The model, on the device that it runs on.
        settings: How media are decoded and preprocessed.
    """

    def __init__(self, model: SentenceTransformer, settings: MediaSettings) -> None:
        self._model = model
        self._settings = settings
        self._lock = threading.Lock()  # one input uses every core, and hundreds of megabytes
        self._processing_options = {  # a span already fits the model, so the processor must not sample or truncate it
            "text": {"truncation": False},
            "image": {"max_soft_tokens": settings.image_tokens},
            "video": {"do_sample_frames": False},
        }

    @classmethod
    def load(cls, bundle: Bundle, device: Device) -> MultimodalModel:
        """Check the files of the bundle's checkpoint against their hashes, and load it onto `device`.

        Raises:
            InputError: If the bundle has no checkpoint, or a file is missing or damaged.
            VecpactError: If torch cannot use the device.
        """
        if device == Device.CUDA and not torch.cuda.is_available():
            raise VecpactError(
                f"torch {torch.__version__} cannot use the GPU. Install a build for this driver's CUDA version."
            )
        processor = bundle.records.processor
        if bundle.manifest.media is None or processor.media is None:
            raise InputError(f"{bundle.path} has no checkpoint for media. {REPAIR_ADVICE}")

        directory = bundle.path / CHECKPOINT_DIRECTORY
        hashes = {directory / name: sha256 for name, sha256 in bundle.manifest.media.file_hashes.items()}
        for path, expected_hash in hashes.items():
            check_hash(path, expected_hash, REPAIR_ADVICE)
        with PinnedFiles(hashes).verify_load():
            model = load_sentence_transformer(directory, processor.pooling, media=True)
        return cls(model.to(device.value), processor.media)

    def embed(self, media: Media) -> MediaEmbedding:
        """Embed one image or one span of a recording, at the model's full dimension.

        Raises:
            InputError: If the media cannot be decoded, or the caption contains one of the model's media tokens.
        """
        TORCH_FORK_GUARD.check()
        self._check_caption(media)

        with self._lock, torch.inference_mode():
            content: dict[str, object] = {"text": media.caption} if media.caption else {}
            content[media.modality] = decode_media(media, self._settings)
            features = self._model.preprocess([content], processing_kwargs=self._processing_options)

            device = self._model.device
            inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in features.items()}
            vector = self._model(inputs)["sentence_embedding"][0].cpu().numpy()
            return MediaEmbedding(vector, token_count=features["input_ids"].shape[1])

    def _check_caption(self, media: Media) -> None:
        processor = get_transformer(self._model).processor
        for modality in MODALITIES:
            token = getattr(processor, f"{modality}_token")
            if token in media.caption:
                raise InputError(f"the caption of {media.name} contains {token}, which the model reserves. Remove it.")
