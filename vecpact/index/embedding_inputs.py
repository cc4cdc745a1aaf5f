"""Extraction of a model's inputs from the payloads of points."""

from collections.abc import Sequence
from dataclasses import dataclass

from vecpact.contract.errors import InputError
from vecpact.index.handle import IndexHandle
from vecpact.index.media_payload import read_stored_media, restore_media
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point
from vecpact.index.state_repository import StateRepository
from vecpact.serving.embedder import Embedder
from vecpact.serving.media.types import Media


@dataclass(frozen=True)
class EmbeddingInputs:
    """The model inputs for a sequence of points.

    Attributes:
        contents: The text or media of each point.
        titles: The title of each point, or None if the points have no titles.
    """

    contents: Sequence[str | Media]
    titles: Sequence[str] | None = None


@dataclass(frozen=True)
class EmbeddablePoints:
    """The subset of some stored points that an embedder can embed again.

    Attributes:
        points: The embeddable points.
        inputs: The model inputs for `points`.
        failure_reasons: The distinct reasons why media could not be used, such as a missing or modified file.
    """

    points: list[Point]
    inputs: EmbeddingInputs
    failure_reasons: list[str]


def extract_embedding_inputs(
    states: StateRepository, points: Sequence[Point], document_chunks: Sequence[Point]
) -> EmbeddingInputs:
    """Return the model inputs for points that are about to be written, without reading the store.

    Args:
        states: The state repository of the index.
        points: The points to embed.
        document_chunks: All chunks of their documents, because the first chunk may hold the media data.
    """
    schema = states.state.schema
    contents = []
    titles = []
    for point, media in zip(points, restore_media(states, points, document_chunks), strict=True):
        content, title = _get_content_and_title(schema, point, media)
        contents.append(content)
        titles.append(title)
    return EmbeddingInputs(contents, titles)


def select_embeddable_points(handle: IndexHandle, embedder: Embedder, points: Sequence[Point]) -> EmbeddablePoints:
    """Select the stored points that `embedder` can embed again.

    Args:
        handle: The index that `points` were read from.
        embedder: The embedder, whether or not the index accepts its contract.
        points: Points with the payload fields in `PayloadSchema.text_fields`.

    Returns:
        The points that have a text, a title, or media that is unchanged and that `embedder` supports.
    """
    schema = handle.state.schema
    embeddable_points = []
    contents = []
    titles = []
    failure_reasons = []
    for point, media in zip(points, read_stored_media(handle, points), strict=True):
        if media is not None:
            try:
                embedder.check_media(media)
            except (InputError, OSError) as error:
                if str(error) not in failure_reasons:
                    failure_reasons.append(str(error))
                continue

        content, title = _get_content_and_title(schema, point, media)
        if content or title:
            embeddable_points.append(point)
            contents.append(content)
            titles.append(title)
    return EmbeddablePoints(embeddable_points, EmbeddingInputs(contents, titles), failure_reasons)


def _get_content_and_title(schema: PayloadSchema, point: Point, media: Media | None) -> tuple[str | Media, str]:
    if media is not None:
        return media, ""  # The title is part of the caption.
    return schema.get_text(point), schema.get_title(point)
