"""`rollswarm rollouts`: writing a run's rollouts, with their rewards, to a JSONL or Parquet file.

One step's batch is in memory at a time, and by invite, only one is on disk.
"""

import asyncio
import threading
from collections.abc import Callable, Container, Coroutine, Iterator
from concurrent.futures import CancelledError, wait
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...swarm.broadcast.store import Blob, MissingShard, ShardStore
from ...swarm.errors import BadMessage, SwarmError
from ...swarm.identity import Identity
from ..errors import NodeError, TransientError
from ..optim.objective import Objective
from ..records import Batch, Commit, CommitKind
from ..report.activity import Activity
from ..report.detokenize import Detokenizer
from ..report.table_file import check_table_path, write_rows
from ..run.extra_columns import read_extra_columns
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.state import ROLLED_BACK_TO
from .rollout_rows import Row, StepRows

if TYPE_CHECKING:
    from ..peer.node import Node

_POLL_SECONDS = 0.1
_MAX_NAMED_RANGES = 20


class Gap(StrEnum):
    """Why a step's rollouts could not be written."""

    PRUNED = "pruned"
    NOT_HELD = "not_held"


_GAP_TEXTS = {
    Gap.PRUNED: "have been pruned (training.keep_rollouts)",
    Gap.NOT_HELD: (
        "are missing or damaged. Only trainers and learners store rollouts, from when they joined, and "
        "--max-disk deletes the oldest"
    ),
}


@dataclass
class RolloutExport:
    """What an export of rollouts wrote, and what it could not."""

    rows: int = 0
    steps: list[int] = field(default_factory=list)
    """The steps that were written."""
    missing: dict[Gap, list[int]] = field(default_factory=dict)
    """The other steps that were asked for and trained, by why they were not written."""
    has_text: bool = True
    """False if the run's tokenizer cannot be read safely, so that each token was written as its id."""

    @property
    def warnings(self) -> list[str]:
        """A sentence on each thing that the file lacks."""
        sentences = [
            f"The rollouts of {describe_steps(steps)} {_GAP_TEXTS[gap]}."
            for gap, steps in self.missing.items()
        ]
        if not self.has_text:
            sentences.append("The run's tokenizer could not be loaded, so each token is shown as its id.")
        return sentences


async def export_rollouts(
    target: Folder | Invite, key: Identity | None, out: Path, steps: Container[int] | None, activity: Activity
) -> RolloutExport:
    """Write the rollouts of `steps` (None for all) to the new file `out`. Raises NodeError if it has none."""
    check_table_path(out)
    if isinstance(target, Folder):
        with target.current_run() as run:
            run.shards = ShardStore(run.shards.folder, read_only=True)
            with run.shards.reading():
                return await _Exporter(run, None, activity).write(out, steps)

    from ..peer.observer import PROGRESS_TIMEOUT, observe
    from .swarm_fetcher import SwarmFetcher

    async def export_from_swarm(node: "Node") -> RolloutExport:
        await node.discovery.changed.until(lambda: node.discovery.refresh_count)
        fetcher = SwarmFetcher(node, PROGRESS_TIMEOUT)
        return await _Exporter(node.run, fetcher.fetch, activity).write(out, steps)

    return await observe(target, key, activity, export_from_swarm)


class _Exporter:
    """One pass over a run's steps. It reads and writes on a thread, and fetches on the event loop."""

    def __init__(
        self, run: Run, fetch: Callable[[Blob], Coroutine[Any, Any, None]] | None, activity: Activity
    ) -> None:
        """`fetch` gets a blob into the run's store, which is then a scratch folder. None means offline."""
        self._run = run
        self._fetch = fetch
        self._activity = activity
        self._last_step = run.state.step
        self._result = RolloutExport()
        self._loop = asyncio.get_running_loop()
        self._cancelled = threading.Event()

    async def write(self, out: Path, steps: Container[int] | None) -> RolloutExport:
        """Write the file. If cancelled, wait until the thread has removed its draft."""
        writing = self._loop.run_in_executor(None, write_rows, out, self._rows(steps))
        try:
            self._result.rows = await asyncio.shield(writing)
        finally:
            self._cancelled.set()
            await asyncio.gather(writing, return_exceptions=True)
        return self._result

    def _rows(self, steps: Container[int] | None) -> Iterator[Row]:
        run = self._run
        chosen = [step for step in range(1, self._last_step + 1) if steps is None or step in steps]
        current_spans = steps_behind_version(run, self._last_step)
        detokenizer = None
        progress = self._activity.doing("writing the rollouts", unit="%")
        for done, step in enumerate(chosen):
            self._raise_if_cancelled()
            progress(done, len(chosen))
            commit = run.ledger.commit_of(step)
            try:
                if (batch := self._load_batch(commit)) is None:
                    continue
                detokenizer = detokenizer or self._load_detokenizer()
                recipe = run.ledger.recipe_at(commit.height)
                builder = StepRows(
                    step=step,
                    is_rolled_back=not any(step in span for span in current_spans),
                    objective=Objective(recipe.loss, recipe.sampling.max_tokens),
                    detokenizer=detokenizer,
                    stop_ids=run.manifest.model.stop_ids,
                )
                yield from builder.of_batch(batch, read_extra_columns(run, step, batch.groups))
            except BadMessage as error:
                raise NodeError(
                    f"The rollouts of step {step} cannot be read: {error}. Ask for other steps."
                ) from None
            self._result.steps.append(step)
        if not self._result.steps:
            no_steps = f"None of those steps has rollouts. The run's last step is {max(self._last_step, 0)}."
            raise NodeError(f"Nothing was written. {' '.join(self._result.warnings) or no_steps}")

    def _load_batch(self, commit: Commit) -> Batch | None:
        """Return a commit's batch. None means that it has none, or that it has been noted as missing."""
        if commit.batch is None:
            return None
        try:
            return Batch.decode(self._read(commit.batch, f"the rollouts of step {commit.step}"))
        except MissingShard:
            last_prunable = self._last_step - self._run.state.recipe.training.keep_rollouts
            gap = Gap.PRUNED if commit.step <= last_prunable else Gap.NOT_HELD
            self._result.missing.setdefault(gap, []).append(commit.step)
            return None

    def _load_detokenizer(self) -> Detokenizer:
        detokenizer = Detokenizer.load(self._read(self._run.manifest.model.tokenizer, "the tokenizer"))
        self._result.has_text = detokenizer.has_tokenizer
        return detokenizer

    def _read(self, blob: Blob, what: str) -> bytes:
        """Return a blob's bytes. Raises MissingShard, or TransientError if peers do not answer."""
        shards = self._run.shards
        if self._fetch is None:
            return shards.read(blob)
        fetching = asyncio.run_coroutine_threadsafe(self._fetch(blob), self._loop)
        try:
            while not wait([fetching], _POLL_SECONDS).done:
                self._raise_if_cancelled()
            fetching.result()
            return shards.read(blob)
        except MissingShard:
            raise
        except SwarmError as error:
            raise TransientError(
                f"Nothing was written, since {what} could not be fetched: {error}. Try again, or name a "
                "trainer's folder."
            ) from None
        finally:
            fetching.cancel()
            shards.discard([blob])

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError


def steps_behind_version(run: Run, version: int) -> list[range]:
    """List the spans of steps whose training is in the weights of `version`. Rollbacks undid the others."""
    spans = []
    for rollback in reversed(run.ledger.recent(run.state.step, CommitKind.ROLLBACK)):
        if rollback.step <= version:
            spans.append(range(rollback.step + 1, version + 1))
            version = int(rollback.metrics[ROLLED_BACK_TO])
    return [*spans, range(1, version + 1)]


def describe_steps(steps: list[int]) -> str:
    """Name ascending steps briefly, as in "steps 1-3, 7"."""
    spans: list[tuple[int, int]] = []
    for step in steps:
        first = spans.pop()[0] if spans and spans[-1][1] == step - 1 else step
        spans.append((first, step))
    names = [str(first) if first == last else f"{first}-{last}" for first, last in spans[:_MAX_NAMED_RANGES]]
    if unnamed := sum(last - first + 1 for first, last in spans[_MAX_NAMED_RANGES:]):
        names.append(f"and {unnamed:,} more")
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(names)}"
