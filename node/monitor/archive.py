"""Finding a run's stored groups, ban evidence and evaluations for a dashboard, on disk or from peers."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from cachetools import LRUCache

from ...swarm.broadcast.store import Blob, MissingShard, size_on_disk
from ...swarm.errors import BadMessage, NotHeld, SwarmError
from ...swarm.wire import MIB
from ..errors import NodeError
from ..records import BanEvidence, Batch, Commit, CommitKind
from ..report.detokenize import Detokenizer
from ..run.episode_errors import EpisodeErrorStore
from ..run.extra_columns import read_extra_columns
from ..run.folder import Run
from ..run.resources import format_size
from ..run.state import BY_THE_OWNER
from .eval_history import build_held_out
from .group_search import GroupMatcher, GroupSearch, sort_groups
from .schema import GroupRow, Groups, HeldOut, Transcript, Transcripts
from .transcripts import Transcriber, build_group_rows, is_displayable

MAX_ROWS = 200
"""The most groups that a search of recent steps returns."""
MAX_STEP_ROWS = 2000
"""The most groups that a search of one step returns."""
MAX_SEARCHED_STEPS = 64
"""The most steps whose batches one search reads."""
MAX_LOOKBACK_STEPS = 512
"""How far back a search by worker or source looks for those steps."""
MAX_SEARCHED_BYTES = 64 * MIB
MAX_BLOB_BYTES = 128 * MIB
MAX_FETCHED_BYTES = 256 * MIB
"""The most disk space for blobs that were fetched only for the dashboard."""
MAX_CACHED_ROWS = 20_000
FETCH_TIMEOUT = 8.0
"""Seconds for which one request waits for peers. What has arrived by then is kept for the next request."""

T = TypeVar("T")


class Unavailable(NodeError):
    """Something cannot be shown. Its message is safe for the public view; other errors' may name a path."""


class _PeersDidNotAnswer(Unavailable):
    """Peers were busy or unreachable, so one of them may still hold the blob."""


class Archive:
    """A reader of a run's stored rollouts, which fetches from peers what this node does not hold.

    Use it from one event loop. It reads and decodes on a thread of its own, one request at a time.
    """

    def __init__(self, run: Run, fetch: Callable[[Blob], Awaitable[None]] | None) -> None:
        """`fetch` gets a blob from peers, or raises SwarmError or TimeoutError. None means offline."""
        self._run = run
        self._fetch = fetch
        self._thread = ThreadPoolExecutor(1, "archive")
        self._detokenizer: Detokenizer | None = None
        self._rows = LRUCache[Blob, list[GroupRow]](MAX_CACHED_ROWS, getsizeof=lambda rows: len(rows) + 1)
        """The rows of each batch that was listed recently."""
        self._fetched: dict[Blob, None] = {}
        """The blobs that were fetched for the dashboard, oldest first."""

    async def groups(self, search: GroupSearch, names: Mapping[str, str]) -> Groups:
        """Search the groups of one step, or else those of recent steps. `names` has the peers' names."""
        deadline = time.monotonic() + FETCH_TIMEOUT
        matcher = GroupMatcher(search, names)
        try:
            commits, oldest_step = await self._in_thread(self._commits_to_search, search, matcher)
        except Unavailable as error:
            return Groups(groups=[], steps=[], note=str(error))
        detokenizer = await self._load_detokenizer(deadline)
        rows: list[GroupRow] = []
        searched_steps: list[int] = []
        errors: list[str] = []
        limit = MAX_ROWS if search.step is None else MAX_STEP_ROWS
        for commit in commits:
            if len(rows) >= limit and search.sort == "newest":
                oldest_step = commit.step + 1
                break
            try:
                rows += filter(matcher.matches, await self._load_rows(commit, detokenizer, deadline))
                searched_steps.append(commit.step)
            except Unavailable as error:
                errors.append(str(error))
                deadline = 0.0  # Peers that lack this batch will lack older ones, so stop asking them.
        notes = errors[:1]
        if len(errors) > 1:
            notes.append(f"In all, {len(errors):,} steps could not be searched.")
        if len(rows) > limit:
            which = {"newest": "first", "reward": "lowest", "-reward": "highest"}[search.sort]
            notes.append(f"These are the {which} {limit:,} of {len(rows):,} groups that were found.")
        if search.step is None and oldest_step > 1:
            notes.append(f"Steps before {oldest_step:,} were not searched. To search one, give its number.")
        if rows and not detokenizer.has_tokenizer:
            notes.append("The run's tokenizer could not be loaded, so tokens are shown as their ids.")
        shown = sort_groups(rows, search.sort)[:limit]
        return Groups(
            groups=shown,
            steps=searched_steps,
            note=" ".join(notes) or None,
            names={worker: names[worker] for row in shown for worker in row.workers if worker in names},
        )

    async def transcript(self, step: int, index: int, *, private: bool = False) -> Transcript:
        """Return one group of a step in full. Raises Unavailable if it does not exist or cannot be read.

        `private=True` adds what the public view must not show: episodes' errors, and `log_extra`'s columns.
        """
        deadline = time.monotonic() + FETCH_TIMEOUT
        commit = await self._in_thread(self._commit_with_batch, step)
        detokenizer = await self._load_detokenizer(deadline)

        def transcribe(batch: Batch) -> Transcript:
            errors = EpisodeErrorStore(self._run.path).load(step) if private else {}
            transcriber = replace(self._make_transcriber(commit, detokenizer), errors=errors)
            for group in batch.groups:
                if group.slot.index == index and is_displayable(group):
                    [columns] = read_extra_columns(self._run, step, [group]) if private else [{}]
                    return replace(transcriber, extra_columns=columns).transcribe_group(group)
            raise Unavailable(f"Step {step} has no group {index}.")

        return await self._read_batch(commit, transcribe, deadline)

    async def ban_evidence(self, peer: str) -> Transcripts:
        """Return the answers for which the trainers last banned `peer`, or a note on why there are none."""
        deadline = time.monotonic() + FETCH_TIMEOUT
        last_ban = await self._in_thread(self._run.ledger.last_ban_of, peer)
        if last_ban is None:
            if self._run.state.banned.get(peer) == BY_THE_OWNER:
                note = "The owner banned this peer, which needs no evidence."
            else:
                note = (
                    "Rejected groups are kept only as evidence against a peer, and no trainer has banned it."
                )
            return Transcripts(transcripts=[], note=note)
        commit, ban = last_ban
        detokenizer = await self._load_detokenizer(deadline)

        def transcribe(data: bytes) -> list[Transcript]:
            return self._make_transcriber(commit, detokenizer).transcribe_evidence(BanEvidence.decode(data))

        notes: list[str] = []
        if (reason := self._run.state.banned.get(peer)) in (None, BY_THE_OWNER):
            since = "lifted that ban" if reason is None else "banned it by an order"
            notes.append(f"The trainers banned it at step {commit.step:,}. The owner has since {since}.")
        try:
            transcripts = await self._read_blob(ban.evidence, "the evidence", transcribe, deadline)
        except Unavailable as error:
            transcripts = []
            notes.append(str(error))
        return Transcripts(transcripts=transcripts, note=" ".join(notes) or None, was_banned=True)

    async def held_out(self, task: int, first: int = 0, last: int | None = None) -> HeldOut:
        """Return one held-out task as successive versions answered it. The public view must not show this."""
        return await self._in_thread(build_held_out, self._run, task, first, last)

    def _commit_with_batch(self, step: int) -> Commit:
        """Return the commit of `step`. Raises Unavailable if there is none, or if it trained on no batch."""
        last_step = self._run.state.step
        if not 0 <= step <= last_step:
            raise Unavailable(f"The run has no step {step}; its last is {max(last_step, 0)}.")
        commit = self._run.ledger.commit_of(step)
        if commit.batch is None:
            what = "a rollback" if commit.kind is CommitKind.ROLLBACK else "the base model"
            raise Unavailable(f"Step {step} is {what}, and has no groups.")
        return commit

    def _commits_to_search(self, search: GroupSearch, matcher: GroupMatcher) -> tuple[list[Commit], int]:
        """Choose the commits whose batches a search reads, the newest first.

        Also returns the oldest step that the search covers. Those left out since then can have no match.
        """
        if search.step is not None:
            return [self._commit_with_batch(search.step)], search.step
        filters = [name for name, value in (("peer", search.peer), ("source", search.source)) if value]
        lookback = MAX_LOOKBACK_STEPS if filters else MAX_SEARCHED_STEPS
        state = self._run.state
        kept_steps = state.recipe.training.keep_rollouts
        # Another process may have written steps that our state lacks, whose groups could not be opened yet.
        recent = self._run.ledger.recent(min(lookback, kept_steps), CommitKind.TRAIN, up_to=state.height)
        recent = [commit for commit in recent if commit.batch]
        if not recent:
            raise Unavailable("No step has been trained yet.")
        chosen: list[Commit] = []
        bytes_left = MAX_SEARCHED_BYTES
        for commit in filter(matcher.may_match, reversed(recent)):
            if bytes_left <= 0 or len(chosen) == MAX_SEARCHED_STEPS:
                return chosen, commit.step + 1
            assert commit.batch is not None
            chosen.append(commit)
            bytes_left -= commit.batch.size
        oldest_step = recent[0].step
        if not chosen:
            raise Unavailable(
                f"No group of that {' and '.join(filters)} was trained on since step {oldest_step:,}."
            )
        return chosen, oldest_step

    def _make_transcriber(self, commit: Commit, detokenizer: Detokenizer) -> Transcriber:
        """Make a transcriber with the tolerances that applied when the commit's groups were verified."""
        recipe = self._run.ledger.recipe_at(commit.height)
        if commit.kind is CommitKind.TRAIN:  # Its groups were verified before it measured its own drift.
            drift = self._run.ledger.commit_of(max(commit.step - 1, 0)).drift
        else:
            drift = commit.drift
        verification = recipe.verification.widened(drift)
        return Transcriber(detokenizer, verification, recipe.share.accept if recipe.share else "verified")

    async def _load_detokenizer(self, deadline: float) -> Detokenizer:
        """Return the run's detokenizer, or while that cannot be loaded, one that shows token ids."""
        if self._detokenizer is None:
            with suppress(Unavailable):
                blob = self._run.manifest.model.tokenizer
                self._detokenizer = await self._read_blob(blob, "the tokenizer", Detokenizer.load, deadline)
        return self._detokenizer or Detokenizer()

    async def _load_rows(self, commit: Commit, detokenizer: Detokenizer, deadline: float) -> list[GroupRow]:
        """Return a row for each of a commit's groups. Rows that show only token ids are not cached."""
        assert commit.batch is not None
        rows = self._rows.get(commit.batch)
        if rows is None:
            rows = await self._read_batch(
                commit, lambda batch: build_group_rows(batch, detokenizer), deadline
            )
            if detokenizer is self._detokenizer and len(rows) < self._rows.maxsize:
                self._rows[commit.batch] = rows
        return rows

    async def _read_batch(self, commit: Commit, convert: Callable[[Batch], T], deadline: float) -> T:
        """Apply `convert` to a commit's batch. If the batch is missing and old, say that it was pruned."""
        assert commit.batch is not None
        state = self._run.state
        kept_steps = state.recipe.training.keep_rollouts

        def decode_and_convert(data: bytes) -> T:
            return convert(Batch.decode(data, MAX_BLOB_BYTES))

        try:
            what = f"the groups of step {commit.step}"
            return await self._read_blob(commit.batch, what, decode_and_convert, deadline)
        except Unavailable as error:
            if commit.step > state.step - kept_steps:
                raise
            text = (
                f"The groups of step {commit.step} have been pruned: "
                f"only those of the last {kept_steps:,} steps are kept (training.keep_rollouts)."
            )
            if isinstance(error, _PeersDidNotAnswer):
                text += " No peer answered in time, but one may still hold them."
            raise Unavailable(text) from None

    async def _read_blob(self, blob: Blob, what: str, convert: Callable[[bytes], T], deadline: float) -> T:
        """Apply `convert` to a blob's bytes, first fetching it if need be. `what` names it in errors."""
        shards = self._run.shards
        if blob.size > MAX_BLOB_BYTES:
            raise Unavailable(f"The dashboard cannot show {what}: {format_size(blob.size)} is too large.")
        no_peer_holds_it = False
        seconds_left = deadline - time.monotonic()
        if self._fetch and seconds_left > 0 and shards.missing(blob):
            await self._make_room(blob)
            try:
                await asyncio.wait_for(self._fetch(blob), seconds_left)
            except (SwarmError, TimeoutError) as error:
                no_peer_holds_it = isinstance(error, NotHeld)
        try:
            return await self._in_thread(lambda: convert(shards.read(blob)))
        except MissingShard:
            missing = f"This node does not hold {what}."
            if no_peer_holds_it:
                raise Unavailable(f"{missing} Nor do its peers.") from None
            if self._fetch:
                raise _PeersDidNotAnswer(f"{missing} No peer answered in time.") from None
            raise Unavailable(
                f"{missing} Open the dashboard on a trainer's folder, or on an invite."
            ) from None
        except BadMessage as error:
            raise Unavailable(f"This node cannot read {what}: {error}.") from None

    async def _make_room(self, incoming: Blob) -> None:
        """Delete the oldest blobs that we fetched, to stay within `MAX_FETCHED_BYTES`.

        This is safe, since a trainer that has to replay a step fetches its batch again.
        """
        if incoming != self._run.manifest.model.tokenizer:
            self._fetched[incoming] = None
        while sum(size_on_disk(blob.size) for blob in self._fetched) > MAX_FETCHED_BYTES:
            oldest = next(iter(self._fetched))
            if await self._in_thread(self._run.shards.discard, [oldest]) is None:
                return
            self._fetched.pop(oldest, None)

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
