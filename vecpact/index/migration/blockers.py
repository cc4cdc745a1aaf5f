"""Checks for conditions that prevent a migration from completing. Each blocker is a message for the user."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vecpact.contract.errors import VecpactError, format_value
from vecpact.index.context import IndexContext
from vecpact.index.embedding_inputs import select_embeddable_points
from vecpact.index.filters import Filter, all_of, none_of
from vecpact.index.migration.pending import build_pending_filter, find_source_vector
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.payload_keys import DOCUMENT_ID
from vecpact.index.points import Point
from vecpact.index.state import IndexState
from vecpact.index.stores.base import Store
from vecpact.serving.embedder import Embedder
from vecpact.serving.vocabulary import has_letters
from vecpact.utils.progress import create_progress_bar

_MAX_EXAMPLE_IDS = 3
_MAX_LISTED_FILES = 10
_MEDIA_PAGE_SIZE = 64


@dataclass
class _PointTally:
    """A count of points, and the document ids of the first few."""

    count: int = 0
    example_ids: list[str] = field(default_factory=list)

    def add_points(self, schema: PayloadSchema, points: Iterable[Point]) -> None:
        for point in points:
            self.count += 1
            if len(self.example_ids) < _MAX_EXAMPLE_IDS:
                self.example_ids.append(schema.get_document_id(point))


def find_blockers(
    context: IndexContext,
    state: IndexState,
    named_vector: NamedVector,
    embedder: Embedder | None,
    progress: bool = False,
) -> list[str]:
    """Find the reasons why some pending points cannot be given `named_vector`.

    Args:
        context: The index.
        state: The index's state with both vectors. It may be the state of a migration that has not started.
        named_vector: The vector to backfill.
        embedder: The vector's embedder. If it is None, texts are not checked against a token limit or a vocabulary.
        progress: Show a progress bar while the texts are checked.

    Returns:
        One message for each kind of blocker.
    """
    store = context.store
    pending_filter = build_pending_filter(state, named_vector)
    is_derived = find_source_vector(state, named_vector) is not None

    blockers = []
    try:
        store.check_migratable()
    except VecpactError as error:
        blockers.append(str(error))

    # An application's point has no write token, so even a derived vector needs a text for its conditional write.
    if not (is_derived and state.schema.is_managed):
        blockers += _find_empty_point_blockers(store, state.schema, pending_filter)
    if not is_derived and named_vector.spec.media_settings is None:
        blockers += _find_media_blockers(store, state.schema, pending_filter)
    if not is_derived and embedder is not None:
        blockers += _find_text_blockers(context, state.schema, pending_filter, embedder, progress)
    return blockers


def find_unreadable_media(
    context: IndexContext, state: IndexState, named_vector: NamedVector, embedder: Embedder | None
) -> list[str]:
    """Read the media file of each pending point, and return a message for each one that is missing or has changed.

    These files block a cutover but not the start of a migration, because the other points can still be backfilled.
    """
    if embedder is None or named_vector.spec.media_settings is None or find_source_vector(state, named_vector):
        return []

    media_filter = all_of(build_pending_filter(state, named_vector), state.schema.media_filter)
    all_reasons: list[str] = []
    for page in context.store.iter_pages(media_filter, state.schema.text_fields, page_size=_MEDIA_PAGE_SIZE):
        all_reasons += select_embeddable_points(context.handle, embedder, page).failure_reasons

    reasons = list(dict.fromkeys(all_reasons))
    if len(reasons) > _MAX_LISTED_FILES:
        return [*reasons[:_MAX_LISTED_FILES], f"and {len(reasons) - _MAX_LISTED_FILES} more files"]
    return reasons


def find_over_limit_points(context: IndexContext, embedder: Embedder, points: list[Point]) -> list[Point]:
    """Return the chunks that exceed the embedder's token limit.

    A chunked index guarantees that the model sees all of each chunk. An index without chunking allows truncation.
    """
    state = context.state
    if state.chunk_tokens is None:
        return []

    schema = state.schema
    text_points = [point for point in points if not schema.get_media(point)]
    texts = [schema.get_text(point) for point in text_points]
    titles = [context.resolver.get_chunker(embedder).truncate_title(schema.get_title(point)) for point in text_points]
    tokenized_texts = embedder.preprocessor.tokenize(texts, "document", titles)
    return [point for point, tokenized in zip(text_points, tokenized_texts, strict=True) if tokenized.is_truncated]


def find_out_of_vocabulary_points(schema: PayloadSchema, embedder: Embedder, points: list[Point]) -> list[Point]:
    """Return the points whose words the embedder's vocabulary cannot represent."""
    text_points = [point for point in points if not schema.get_media(point) and has_letters(schema.get_text(point))]
    texts = [schema.get_text(point) for point in text_points]
    return [text_points[position] for position in embedder.preprocessor.find_unknown_texts(texts)]


def _find_empty_point_blockers(store: Store, schema: PayloadSchema, pending_filter: Filter) -> list[str]:
    empty_filter = all_of(pending_filter, none_of(schema.content_filter))
    empty_count = store.count_points(empty_filter)
    if not empty_count:
        return []

    examples = store.scroll_page(empty_filter, [DOCUMENT_ID], (), _MAX_EXAMPLE_IDS).points
    example_ids = [schema.get_document_id(point) for point in examples]
    return [
        f"{empty_count} points have no text, such as {format_value(example_ids, 200)}. "
        "Store their text, or delete them."
    ]


def _find_media_blockers(store: Store, schema: PayloadSchema, pending_filter: Filter) -> list[str]:
    media_count = store.count_points(all_of(pending_filter, schema.media_filter))
    if not media_count:
        return []
    return [
        f"{media_count} points are images, audio or video, but this model embeds only text. Choose a multimodal model."
    ]


def _find_text_blockers(
    context: IndexContext, schema: PayloadSchema, pending_filter: Filter, embedder: Embedder, progress: bool
) -> list[str]:
    """Return a blocker for chunks over the embedder's token limit, and one for texts outside its vocabulary."""
    over_limit = _PointTally()
    out_of_vocabulary = _PointTally()
    with create_progress_bar(progress, "Checking texts", None, " points") as progress_bar:
        for page in context.store.iter_pages(pending_filter, schema.text_fields):
            over_limit.add_points(schema, find_over_limit_points(context, embedder, page))
            out_of_vocabulary.add_points(schema, find_out_of_vocabulary_points(schema, embedder, page))
            progress_bar.update(len(page))

    blockers = []
    if over_limit.count:
        blockers.append(
            f"{over_limit.count} chunks are over the model's limit of {embedder.preprocessor.max_tokens} tokens, as in "
            f"{format_value(over_limit.example_ids, 200)}. Chunk the documents again for this model with "
            "`vecpact copy INDEX NEW_INDEX --model MODEL`."
        )
    if out_of_vocabulary.count:
        blockers.append(
            f"{out_of_vocabulary.count} texts are mostly outside the model's vocabulary, as in "
            f"{format_value(out_of_vocabulary.example_ids, 200)}. Choose a model that supports their script, or delete "
            "them."
        )
    return blockers
