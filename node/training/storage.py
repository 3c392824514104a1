"""Forecasting how large a trainer's or a learner's folder will get, to tell the user in good time."""

import math
from dataclasses import dataclass

import torch

from ...swarm.broadcast.store import SHARD_SIZE, Blob, size_on_disk
from ...swarm.wire import KIB
from ..optim.checkpoint import KEPT_CHECKPOINTS, max_checkpoint_gap
from ..optim.optimizer import dithered_master
from ..optim.updater import Updater
from ..policy.patch import to_bits, write_patch
from ..recipe import Recipe
from ..records import Commit, CommitKind
from ..records.groups import SMALLEST_SAVING
from ..report.activity import Activity
from ..run.folder import LOG_DISK, Folder, Run
from ..run.resources import ResourceEstimate, format_size, free_disk

MEASURED_STEPS = 10
"""After so many steps at the full learning rate, their patches replace the estimate."""
REVIEW_EVERY = 50
"""The steps between two forecasts, unless a step is larger than was allowed for."""

# Safety factors: on the largest patch, batch and extra columns that were measured, and on the total.
_PATCH_MARGIN = 1.5
_BATCH_MARGIN = 1.25
_COLUMNS_MARGIN = 1.5
_TOTAL_MARGIN = 1.1

# The sample of the base model from which a patch's size is estimated.
_SAMPLED_SHARDS = 32
_SAMPLED_BYTES_PER_SHARD = 64 * KIB

# Sizes in a batch. A sampled token has its id twice, a logit, a log-probability and a trace.
TOKEN_BYTES = 20
_ROW_BYTES = 256
_GROUP_BYTES = 4 * KIB

# Sizes in an evaluation.
_ASSUMED_HELD_OUT_TASKS = 128
_CHARACTERS_PER_TOKEN = 6
_PROMPT_BYTES = 2 * KIB

_MIN_COMMIT_BYTES = 2 * KIB
_HASH_BYTES = 34
_PATCH_BYTES_PER_TENSOR = 256
_MAX_SNAPSHOTS = 3
"""Two snapshots are kept while a third is written."""
_DISK_PER_REPLICA_BYTE = 6
_LOCAL_WORKERS = "workers/*"


@dataclass(frozen=True)
class StepSize:
    """The most disk that one step is expected to take, in bytes."""

    patch: int
    batch: int
    commit: int
    extra_columns: int
    """What the rewards gave to `log_extra`, which is kept as long as the batch."""

    @property
    def rollouts(self) -> int:
        """The bytes of its batch and its extra columns."""
        return self.batch + self.extra_columns

    @property
    def records(self) -> int:
        """The bytes of its rows in the ledger, whose pages may be half empty, and of its line of metrics."""
        return 4 * self.commit

    def covers(self, commit: Commit) -> bool:
        """Return whether a committed step's patch and batch are within this size."""
        return _size(commit.patch) <= self.patch and _size(commit.batch) <= self.batch


class StorageForecast:
    """Tells the user a bound on the folder's size at the run's end, and a new one once that is wrong."""

    def __init__(
        self, folder: Folder, run: Run, updater: Updater, activity: Activity, cap: int | None
    ) -> None:
        self._folder = folder
        self._run = run
        self._updater = updater
        self._activity = activity
        self._cap = cap
        self._needs = ResourceEstimate.of(run.manifest.model)
        self._announced_bytes = 0
        self._basis: tuple[int, Recipe, StepSize] | None = None
        """The step of the last forecast, and what it assumed."""

    def review(self) -> None:
        """Forecast again, and tell the user if the bound has changed. It walks the folder, which is slow."""
        state = self._run.state
        size = self._step_size()
        self._basis = state.step, state.recipe, size
        held = self._folder.size(beside=self._folder.path / "mirrors")
        own = held - self._updater.checkpoints.size_in_use() + self._bytes_to_come(size)
        workers = self._local_workers_bytes(size)
        cap = self._cap or math.inf
        total = _rounded_up(min(own * _TOTAL_MARGIN, cap) + workers * _TOTAL_MARGIN)
        was_too_low = min(own, cap) + workers > self._announced_bytes
        was_far_too_high = total < self._announced_bytes / 2
        if was_too_low or was_far_too_high:
            self._announce(total, held, size, is_capped=own > cap)

    def is_due(self) -> bool:
        """Return whether to `review`: at launch, after an amendment or a large step, and now and then."""
        state = self._run.state
        if state.step >= state.recipe.training.steps:
            return False
        if self._basis is None:
            return True
        step, recipe, size = self._basis
        if state.recipe != recipe:
            return True
        if state.step <= max(step, 0):
            return False
        is_newly_measured = step < recipe.training.warmup_steps + MEASURED_STEPS <= state.step
        has_larger_columns = self._updater.extra_columns.size(state.step) > size.extra_columns
        is_larger = has_larger_columns or not size.covers(self._run.ledger.commit_of(state.step))
        return is_newly_measured or is_larger or state.step >= step + REVIEW_EVERY

    def _step_size(self) -> StepSize:
        """Bound a step's size by the recent steps, and by estimates too until enough are measured."""
        recipe = self._run.state.recipe
        commits = self._run.ledger.recent(MEASURED_STEPS, CommitKind.TRAIN)
        batch_sizes = [_largest_batch_like(recipe, commit) for commit in commits if commit.batch]
        if len(batch_sizes) < MEASURED_STEPS:
            batch_sizes.append(_estimated_batch(recipe))
        batch = max(batch_sizes)

        patch = int(_PATCH_MARGIN * max((_size(commit.patch) for commit in commits), default=0))
        if not self._are_representative(commits):
            patch = max(patch, self._estimated_patch())
        patch = min(patch, self._densest_patch)

        hashes = (patch + batch) // SHARD_SIZE * _HASH_BYTES  # A commit names each shard.
        commit = max([_MIN_COMMIT_BYTES + hashes, *(len(commit.encode()) for commit in commits)])
        columns = max((self._updater.extra_columns.size(commit.step) for commit in commits), default=0)
        return StepSize(size_on_disk(patch), size_on_disk(batch), commit, int(_COLUMNS_MARGIN * columns))

    def _are_representative(self, commits: list[Commit]) -> bool:
        """Return whether these are enough steps, with a gradient, at no lower a rate than the next step's."""
        run = self._run
        training = run.state.recipe.training
        if len(commits) < MEASURED_STEPS or commits[0].step <= training.warmup_steps:
            return False
        earlier_rate = run.ledger.recipe_at(commits[0].height).training.learning_rate_at(commits[0].step)
        next_rate = training.learning_rate_at(min(run.state.step + 1, training.steps))
        return earlier_rate >= next_rate and any(commit.has_gradient for commit in commits)

    @property
    def _densest_patch(self) -> int:
        """The size of a patch in which every value changes at random."""
        return self._needs.version * 9 // 8 + _PATCH_BYTES_PER_TENSOR * self._updater.tensor_count

    def _estimated_patch(self) -> int:
        """Estimate a patch's size from a sample of the base model, each value moved by the learning rate.

        AdamW's first step moves them so far, and later ones less.
        """
        run = self._run
        weights = run.manifest.model.weights
        if self._needs.adapter:
            return self._densest_patch
        stride = math.ceil(len(weights.shards) / _SAMPLED_SHARDS)
        sample = bytearray().join(
            (run.shards.get(shard) or b"")[:_SAMPLED_BYTES_PER_SHARD] for shard in weights.shards[::stride]
        )
        if not sample:
            return self._densest_patch
        values = torch.frombuffer(sample, dtype=torch.bfloat16)
        signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        moved = dithered_master(values, 0, "sample") + run.state.recipe.training.learning_rate * signs
        encoded = sum(map(len, write_patch([(to_bits(values), to_bits(moved))])))
        return encoded * weights.size // len(sample) + _PATCH_BYTES_PER_TENSOR * self._updater.tensor_count

    def _bytes_to_come(self, size: StepSize) -> int:
        """Return the most that the rest of the run adds to a folder that has no checkpoints."""
        run = self._run
        recipe = run.state.recipe
        training = recipe.training
        step = max(run.state.step, 0)
        # A trainer that has just joined has the past still to fetch.
        start = self._updater.last_checkpoint(step) if self._updater.step is None else step
        steps_left = training.steps - start

        gap = max_checkpoint_gap(training)
        max_batches = max(training.keep_rollouts, gap) + gap
        new_batches = min(steps_left, max_batches - min(start, training.keep_rollouts))
        history_bytes = steps_left * (size.patch + size.records) + new_batches * size.rollouts

        checkpoints = len(self._updater.checkpoints.steps()) + steps_left // training.checkpoint_every + 2
        checkpoint_bytes = min(checkpoints, KEPT_CHECKPOINTS + 1) * self._needs.checkpoint

        snapshots = training.steps // training.snapshot_every - run.snapshots.step // training.snapshot_every
        # Each holds its own version, the best version so far, and a merged patch.
        bytes_per_snapshot = 2 * size_on_disk(self._needs.version) + size_on_disk(self._densest_patch)
        snapshot_bytes = min(snapshots, _MAX_SNAPSHOTS) * bytes_per_snapshot
        return history_bytes + checkpoint_bytes + snapshot_bytes + _evaluation_bytes(recipe, steps_left)

    def _local_workers_bytes(self, size: StepSize) -> int:
        """Return the most that the local workers store: each a ledger, a log, and shards up to its limit."""
        training = self._run.state.recipe.training
        snapshots = min(training.steps // training.snapshot_every, _MAX_SNAPSHOTS) * self._needs.version
        all_shards = self._run.manifest.model.total_bytes + snapshots + training.steps * size.patch
        shards = min(self._needs.shards, all_shards)
        workers = len(list(self._folder.path.glob(_LOCAL_WORKERS)))
        return workers * (shards + LOG_DISK + training.steps * size.records)

    def _announce(self, total: int, held: int, size: StepSize, is_capped: bool) -> None:
        """Tell the user the bound `total`, and warn if the disk lacks room for what is not yet `held`."""
        is_correction = self._announced_bytes > 0
        self._announced_bytes = total
        path = self._folder.path
        state = self._run.state
        training = state.recipe.training
        opening = f"Corrected at step {max(state.step, 0)}: the run" if is_correction else "The run"
        text = f"{opening} will store up to {format_size(total)} in {path} by step {training.steps:,}"
        if any(path.glob(_LOCAL_WORKERS)):
            text += ", with its local workers"
        if is_capped:
            text += ". This node drops its oldest patches and rollouts to stay within --max-disk."
        else:
            text += (
                f". It keeps every patch (up to {format_size(size.patch)} a step), two checkpoints of "
                f"{format_size(self._needs.checkpoint)}, and rollouts (up to "
                f"{format_size(size.rollouts)} a step)."
            )
        if training.steps > training.keep_rollouts and not is_correction:
            text += (
                f" Rollouts are deleted after {training.keep_rollouts:,} steps, and can then not be audited: "
                "training.keep_rollouts sets that."
            )
        share = state.recipe.share
        if share is not None and not is_correction and self._cap is None:
            replicas = _DISK_PER_REPLICA_BYTE * share.hold_bytes(self._run.manifest.model.total_bytes)
            text += (
                f" Copies of other learners' models may take {format_size(replicas)} more: see share.hold_gb."
            )
        self._activity.note(text)
        free = free_disk(path)
        if total - held > free:
            cap = "a lower --max-disk" if is_capped else "--max-disk"
            self._activity.warn(
                f"The disk may not hold that: {format_size(total - held)} is still to come, and "
                f"{format_size(free)} is free. Make room, move the folder to a larger disk, lower "
                f"training.steps, or start again with {cap}, which drops the oldest patches and rollouts."
            )


def _size(blob: Blob | None) -> int:
    return blob.size if blob else 0


def _largest_batch_like(recipe: Recipe, commit: Commit) -> int:
    """Return the size of a step's batch, had it resampled all that it may and every rollout hit its limit."""
    sampling = recipe.sampling
    max_groups = recipe.training.groups_per_step * (1 + recipe.training.refills)
    growth = max(max_groups / max(commit.metrics.get("groups", max_groups), 1), 1)
    max_tokens = max_groups * sampling.group_size * sampling.max_tokens
    unused_tokens = max_tokens - growth * commit.metrics.get("tokens", 0)
    return int(_BATCH_MARGIN * growth * _size(commit.batch) + TOKEN_BYTES * max(unused_tokens, 0))


def _estimated_batch(recipe: Recipe) -> int:
    """Estimate the largest batch of single turns from the recipe. Long prompts show only once measured."""
    sampling = recipe.sampling
    max_groups = recipe.training.groups_per_step * (1 + recipe.training.refills)
    group_bytes = _GROUP_BYTES + sampling.group_size * (_ROW_BYTES + TOKEN_BYTES * sampling.max_tokens)
    return SMALLEST_SAVING + max_groups * group_bytes


def _evaluation_bytes(recipe: Recipe, steps: int) -> int:
    count = 2  # The first step and the last.
    if recipe.eval.every:
        count += steps // recipe.eval.every
    tasks = _ASSUMED_HELD_OUT_TASKS if recipe.eval.tasks is None else recipe.eval.tasks
    return count * size_on_disk(tasks * (_PROMPT_BYTES + _CHARACTERS_PER_TOKEN * recipe.sampling.max_tokens))


def _rounded_up(size: float) -> int:
    """Round up to a size that `format_size` shows exactly, with at most one decimal."""
    exponent = int(math.log10(size))
    unit_exponent = 3 * (exponent // 3)
    last_digit = 10 ** max(unit_exponent - 1, exponent - 2)
    return math.ceil(size / last_digit) * last_digit
