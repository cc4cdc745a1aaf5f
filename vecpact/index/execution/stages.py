"""A job as three stages, so that an executor can keep the model busy while the store is read and written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from vecpact.index.context import IndexContext
from vecpact.index.named_vector import NamedVector
from vecpact.index.resolver import EmbedderResolver


@dataclass(frozen=True)
class Stages[Item, Planned, Embedded, Result]:
    """The functions that process one work item, each taking the result of the one before.

    The functions and their arguments must be picklable, and it must be safe to process an item again.

    Attributes:
        plan: Reads the store to decide what must be embedded.
        embed: Runs the model. It gets only the resolver, because a Ray worker cannot open a directory index.
        write: Writes to the store.
        named_vectors: The vectors whose embedders the stages need.
    """

    plan: Callable[[IndexContext, Item], Planned]
    embed: Callable[[EmbedderResolver, Planned], Embedded]
    write: Callable[[IndexContext, Embedded], Result]
    named_vectors: list[NamedVector]


class Executor(Protocol):
    """Runs stages on a stream of work items."""

    def run[Item, Planned, Embedded, Result](
        self, stages: Stages[Item, Planned, Embedded, Result], context: IndexContext, items: Iterable[Item]
    ) -> Iterator[Result]:
        """Process `items` as the result is consumed, and yield the result of each write stage, in any order."""
        ...
