"""A search for groups: which ones it matches, and their order."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ...swarm.identity import check_peer_id
from ..recipe import SINGLE_SOURCE
from ..records import Commit
from .schema import GroupRow

REWARD_TOLERANCE = 1e-6
"""How far a mean may miss a bound, relative to its group's largest reward. This covers float32's rounding."""

_SHORT_ID_CHARS = 6
"""How much of a peer's id the pages show. Less than that is in many ids by chance, or in all."""

GroupOrder = Literal["newest", "reward", "-reward"]


@dataclass(frozen=True, kw_only=True)
class GroupSearch:
    """What a viewer asks for. A filter that is None lets every group through."""

    step: int | None = None
    """The step to search, in place of the recent ones."""
    peer: str | None = None
    """Any part of the id or the name of a worker of any turn."""
    source: str | None = None
    least: float | None = None
    """The lowest mean reward."""
    most: float | None = None
    """The highest mean reward."""
    sort: GroupOrder = "newest"


class GroupMatcher:
    """The filters of one search."""

    def __init__(self, search: GroupSearch, names: Mapping[str, str]) -> None:
        """`names` has the peers' names, by id."""
        self._search = search
        peer = (search.peer or "").strip()
        self._id_part = peer.removeprefix("…") or peer  # A short id is shown with an ellipsis.
        self._named_peers = _find_by_name(peer, names)
        is_whole_name = any(_is_same_name(names[named], peer) for named in self._named_peers)
        self._searches_ids = not is_whole_name or len(self._id_part) >= _SHORT_ID_CHARS

    def matches(self, row: GroupRow) -> bool:
        """Return whether a group passes every filter."""
        has_source = not self._search.source or self._search.source == row.source
        return has_source and self._has_worker(row.workers) and self._has_reward(row)

    def may_match(self, commit: Commit) -> bool:
        """Return whether a step may have groups of the worker and the source, without reading its batch."""
        source = self._search.source
        # A run's only source may have no metrics of its own.
        has_source = not source or source == SINGLE_SOURCE or f"sources/{source}/groups" in commit.metrics
        return has_source and self._has_worker(entry.peer for entry in commit.contributions if entry.accepted)

    def _has_worker(self, workers: Iterable[str]) -> bool:
        if not self._id_part:
            return True
        return any(
            worker in self._named_peers or (self._searches_ids and self._id_part in worker)
            for worker in workers
        )

    def _has_reward(self, row: GroupRow) -> bool:
        least, most = self._search.least, self._search.most
        if least is None and most is None:
            return True
        if row.reward is None:
            return False
        slack = REWARD_TOLERANCE * max(abs(reward or 0) for reward in row.rewards)
        is_high_enough = least is None or row.reward >= least - slack
        is_low_enough = most is None or row.reward <= most + slack
        return is_high_enough and is_low_enough


def sort_groups(rows: list[GroupRow], order: GroupOrder) -> list[GroupRow]:
    """Sort rows that come newest first. Those without a reward go last in either direction."""
    if order == "newest":
        return rows
    sign = -1 if order == "-reward" else 1
    return sorted(rows, key=lambda row: math.inf if row.reward is None else sign * row.reward)


def _find_by_name(text: str, names: Mapping[str, str]) -> set[str]:
    """Return the peers that have this name, or else those that have it in theirs, in any letter case."""
    with suppress(ValueError):
        check_peer_id(text)
        return set()  # Anyone may take another's id as a name.
    partly = {peer for peer, name in names.items() if text.casefold() in name.casefold()}
    return {peer for peer in partly if _is_same_name(names[peer], text)} or partly


def _is_same_name(name: str, text: str) -> bool:
    return name.strip().casefold() == text.casefold()
