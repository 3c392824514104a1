"""The file in which a node remembers its peers' self-reported names, so that absent peers keep theirs."""

import itertools
from collections.abc import Mapping
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from ...swarm.files import write_durably
from ..records import Name
from ..run.folder import Run
from ..run.protocol import Profile

MAX_NAMES = 10_000
"""The most names that a folder keeps for a run."""

_NAMES = TypeAdapter(dict[str, Name])


class PeerNames:
    """The last known name of each peer, as JSON. It is only a hint, so errors are ignored.

    A node and its dashboards may all update it. Each repeats what it knows, which repairs a lost update.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._path = run.path / "peer_names"
        self._names: Mapping[str, str] = {}
        self._file_version: tuple[int, int] | None = None

    def read(self) -> Mapping[str, str]:
        """Return the names by peer id. An empty one is that of a peer that has dropped its name."""
        with suppress(OSError, ValidationError):
            stat = self._path.stat()
            if (version := (stat.st_ino, stat.st_mtime_ns)) != self._file_version:
                self._names = _NAMES.validate_json(self._path.read_bytes())
                self._file_version = version
        return self._names

    def update(self, present: Mapping[str, Profile], absent: Mapping[str, str]) -> None:
        """Record the names of the `present` peers. Those of `absent` ones may be old, so only fill gaps."""
        known = self.read()
        names = {**known, **{peer: name for peer, name in absent.items() if peer not in known}}
        for peer, profile in present.items():
            has_dropped_name = peer in names and profile != Profile()  # An empty profile says nothing yet.
            if profile.name or has_dropped_name:
                names[peer] = profile.name or ""
        if len(names) > MAX_NAMES:
            names = self._most_credited(names)
        if names != known:
            self._names = names
            with suppress(OSError):
                write_durably(self._path, _NAMES.dump_json(names))

    def _most_credited(self, names: dict[str, str]) -> dict[str, str]:
        """Keep the names of the trainers and of the most accepted work, which new keys cannot push out."""
        credit = sorted(self._run.ledger.credit(), key=lambda contribution: -contribution.accepted)
        ranked = dict.fromkeys([*self._run.state.trainers, *(entry.peer for entry in credit), *names])
        named = ((peer, names[peer]) for peer in ranked if peer in names)
        return dict(itertools.islice(named, MAX_NAMES))
