"""Telling when a run needs a later release of rollswarm than this one.

A reader skips fields that it does not know. With a setting, it would then train or sample differently
without a word. So a release that adds a setting leaves it nil until it is used, and any other value tells
an earlier release to upgrade.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache

import msgpack

from ..errors import NodeError
from ..recipe import Recipe
from .folder import Run

WORKER_SECTIONS = ("sampling", "verification")
"""The parts of a recipe that decide what a worker computes."""
_MAX_NAMED = 4


def require_known_settings(run: Run, sections: Collection[str] | None = None) -> None:
    """Raise NodeError if the run now has a setting that this release lacks, in `sections` or anywhere."""
    source = run.state.amendment or run.signed_manifest
    require_known(source.body, "The run", "here", sections)


def require_known(body: bytes, what: str, where: str, sections: Collection[str] | None = None) -> None:
    """The same check, for the bytes of a manifest or an amendment that has been decoded without error."""
    names = [name for name in _unknown_settings(body) if sections is None or name.split(".")[0] in sections]
    if names:
        listed = ", ".join(name[:60] for name in names[:_MAX_NAMED])
        raise NodeError(
            f"{what} has settings from a later release of rollswarm ({listed}). Upgrade rollswarm {where}."
        )


@lru_cache(maxsize=4)
def _unknown_settings(body: bytes) -> tuple[str, ...]:
    written = msgpack.unpackb(body, use_list=False)["recipe"]
    return tuple(dict.fromkeys(_skipped(written, Recipe.model_validate(written).model_dump(), "")))


def _skipped(written: object, read: object, prefix: str) -> Iterator[str]:
    """Name each value of `written` that is set, and that `read` has no place for."""
    if isinstance(written, dict) and isinstance(read, dict):
        for name, value in written.items():
            if name in read:
                yield from _skipped(value, read[name], f"{prefix}{name}.")
            elif value is not None:
                yield f"{prefix}{name}"
    elif isinstance(written, tuple) and isinstance(read, tuple):
        for written_item, read_item in zip(written, read, strict=True):
            yield from _skipped(written_item, read_item, prefix)
