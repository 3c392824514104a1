"""A run's sources as one. Most runs have just the one."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ...swarm.wire import derive
from ..recipe import LONE
from ..records import Slot
from .task import Source, Task


class Mix(Source):
    def __init__(self, parts: dict[str, Source], close: Callable[[], None]) -> None:
        self.parts = parts
        self.close = close
        """Ends the process, if any, in which the owner's code makes tasks."""
        digests, sizes = [each.digest for each in parts.values()], [each.size for each in parts.values()]
        self.digest = derive(*parts, *digests) if digests[1:] else digests[0]
        self.size = None if None in sizes else sum(filter(None, sizes))
        self.held_out = [_of(name, task) for name, part in parts.items() for task in part.held_out]
        self.listed = self

    def __iter__(self) -> Iterator[Task]:
        return (_of(name, task) for name, part in self.parts.items() for task in part.listed)

    def at(self, place: int, difficulty: int | None = None) -> Task:
        """From each source in turn. A step's own tasks are those of its slots."""
        place, which = divmod(place, len(self.parts))
        name = next(itertools.islice(self.parts, which, None))
        return _of(name, self.parts[name].at(place, difficulty))

    def for_slot(self, slot: Slot) -> Task:
        return _of(slot.source, self.parts[slot.source].at(slot.task, slot.difficulty))


def _of(source: str, task: Task) -> Task:
    return task if source == LONE else replace(task, source=source, origin=f"{source}: {task.origin}")
