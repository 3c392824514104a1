"""Storing why episodes failed. An error may hold a secret, so it is in no batch, commit or message.

The errors stay in the folder of the trainer that played the episodes.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ...swarm.files import write_durably
from ...swarm.wire import derive
from ..records import Group

MAX_ERROR_CHARS = 500
MAX_STEP_ERRORS = 64
"""The most different errors that are kept of one step."""
MAX_STEPS = 256
"""The errors of this many steps are kept: the latest of those that had any."""
_KEY_BYTES = 8

_KEYS_BY_ERROR = TypeAdapter(dict[str, list[str]])


def episode_key(group: Group, index: int) -> str:
    """Identify a group's episode by its place and its tokens, since a recovery may reuse the place."""
    tokens = (segment.tokens for segment in group.rollouts[index].segments)
    return derive(group.slot.index, index, *tokens)[:_KEY_BYTES].hex()


class EpisodeErrorStore:
    """The episodes' errors in a run's folder, a file for each step. A failure to write them stops nothing."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "episode_errors"

    def save(self, step: int, errors: Mapping[str, str]) -> None:
        """Write the errors of `step`, which are given by `episode_key`, and delete the oldest steps'."""
        keys_by_error = defaultdict[str, list[str]](list)
        for key, error in errors.items():
            keys_by_error[error.encode(errors="replace").decode()].append(key)
        kept = dict(itertools.islice(keys_by_error.items(), MAX_STEP_ERRORS))
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            write_durably(self._folder / str(step), _KEYS_BY_ERROR.dump_json(kept), mode=0o600)
            steps = sorted(int(path.name) for path in self._folder.iterdir() if path.name.isdecimal())
            earlier_steps = [other for other in steps if other <= step]
            abandoned_steps = steps[len(earlier_steps) :]
            for dropped in (*earlier_steps[:-MAX_STEPS], *abandoned_steps):
                (self._folder / str(dropped)).unlink()

    def load(self, step: int) -> dict[str, str]:
        """Return the errors of `step` by `episode_key`, or none if its file is missing or damaged."""
        with suppress(OSError, ValidationError):
            stored = _KEYS_BY_ERROR.validate_json((self._folder / str(step)).read_bytes())
            return {key: error for error, keys in stored.items() for key in keys}
        return {}
