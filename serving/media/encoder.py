"""Checks media against the model's limits, splits recordings into spans, and verifies the media probes."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import InputError
from vecpact.contract.probes import Probe, check_vectors
from vecpact.contract.records import MediaSettings
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.base import EmbeddingBackend
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TextPreprocessor
from vecpact.utils.dependencies import require_extra

_MAX_CAPTION_TOKENS = 512
_MAX_CAPTION_CHARACTERS = 64 * _MAX_CAPTION_TOKENS  # a longer caption is refused without being tokenized
_MAX_IMAGE_BYTES = 256 * 2**20
_SPAN_TOLERANCE_SECONDS = 1e-3
_DECODER_SEMAPHORE = threading.Semaphore(2)  # a small file can decompress to hundreds of megabytes


class MediaEncoder:
    """Embeds images, audio and video on a backend.

    Args:
        backend: Runs the model.
        settings: The model's media preprocessing.
        probes: The model's media probes. Each is verified before an input of its modality is embedded.
        preprocessor: Counts the tokens of captions.
    """

    def __init__(
        self,
        backend: EmbeddingBackend,
        settings: MediaSettings,
        probes: Sequence[Probe],
        preprocessor: TextPreprocessor,
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._probes = probes
        self._preprocessor = preprocessor
        self._vector_by_probe_text: dict[str, Vectors] = {}

    def with_backend(self, backend: EmbeddingBackend) -> MediaEncoder:
        """Return an encoder on another backend of the same model. It shares this encoder's cached probe vectors."""
        encoder = copy.copy(self)
        encoder._backend = backend
        return encoder

    def check_media(self, media: Media) -> None:
        """Raise InputError for any problem with `media` that is detectable without decoding it."""
        if self._backend.media_unavailable_reason:
            raise InputError(f"{media.name} cannot be embedded here: {self._backend.media_unavailable_reason}.")

        max_bytes = self._backend.max_media_bytes
        if media.modality == "image":
            max_bytes = min(max_bytes, _MAX_IMAGE_BYTES)
        if media.get_size() > max_bytes:
            raise InputError(
                f"{media.name} exceeds the limit of {max_bytes // 2**20:,} MiB. Make the file smaller, or split it."
            )

        if media.caption and self._is_caption_too_long(media.caption):
            raise InputError(f"the caption of {media.name} has more than {_MAX_CAPTION_TOKENS} tokens. Shorten it.")

        max_seconds = self._settings.span_seconds
        if media.seconds and media.seconds[1] - media.seconds[0] > max_seconds + _SPAN_TOLERANCE_SECONDS:
            raise InputError(
                f"{media.name} is longer than the {max_seconds} s that one vector covers. Add it to an index, which "
                "splits it into spans."
            )

        if media.expected_sha256:
            media.compute_sha256()  # raises if the content has changed

    def split_media(self, media: Media) -> list[Media]:
        """Return the parts of `media` that get one vector each: an image, or the spans of a recording's tracks."""
        self.check_media(media)
        require_extra("media", "reading media", "av", "pillow_heif")
        from vecpact.serving.media.decoding import split_into_spans

        with _DECODER_SEMAPHORE:
            return [media] if media.seconds else split_into_spans(media, self._settings.span_seconds)

    def get_single_span(self, media: Media) -> Media:
        """Return `media` as one span. For a video, that is its video track without the audio.

        Raises:
            InputError: If the track is longer than one vector covers.
        """
        first_span, *other_spans = self.split_media(media)
        end_times = [span.seconds[1] for span in other_spans if span.modality == first_span.modality and span.seconds]
        if end_times:
            self.check_media(replace(first_span, seconds=(0, end_times[-1])))
        return first_span

    def embed_span(self, span: Media) -> MediaEmbedding:
        """Verify the probe of the span's modality, and embed one result of `split_media`."""
        self.verify_probes(self._probes, [span.modality])
        return self._backend.embed_media(span)

    def embed_probe(self, probe: Probe) -> Vectors:
        """Return the vector of a media probe. It takes seconds, so it is cached for all bundles and indexes."""
        if probe.text not in self._vector_by_probe_text:
            self._vector_by_probe_text[probe.text] = self._backend.embed_media(Media.from_input(probe.text)).vector
        return self._vector_by_probe_text[probe.text]

    def verify_probes(self, probes: Sequence[Probe], modalities: Collection[str]) -> None:
        """Raise ParityError unless the model reproduces those of `probes` that have one of `modalities`."""
        for probe in probes:
            if Media.from_input(probe.text).modality in modalities:
                check_vectors([probe], self.embed_probe(probe)[None], Dtype.FLOAT32)

    def _is_caption_too_long(self, caption: str) -> bool:
        if len(caption) > _MAX_CAPTION_CHARACTERS:
            return True
        return self._preprocessor.count_tokens([caption])[0] > _MAX_CAPTION_TOKENS
