"""Making the next version from a gradient, and keeping the policy and the optimizer in step with the ledger.

A training step is `Updater.compute_gradient`, then `apply_gradient`, and `advance` or `move_to` once it is
committed. A trainer computes a one-pass gradient a group at a time instead: see `new_one_pass_gradient`.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

import numpy as np
import torch
from torch import Tensor

from ...swarm.broadcast.store import Blob, MissingShard
from ...swarm.errors import BadMessage
from ...swarm.wire import derive
from ..config.user_code import LoadedCode
from ..errors import NodeError
from ..inference.engine import ProgressCallback
from ..policy.patch import encode_update, read_patch
from ..policy.versions import Versions
from ..recipe import Recipe
from ..records import Batch, Commit, CommitKind, Group
from ..run.extra_columns import ExtraColumnStore
from ..run.folder import Run
from ..run.state import RunState
from .backend import Backend
from .checkpoint import MAX_CHECKPOINT_GAP, BadCheckpoint, Checkpoints, is_checkpoint_due, load_newest
from .custom_loss import CustomLoss
from .gradient import Gradient, MicroBatchConfig, compute_gradient, with_repeatable_logprobs
from .objective import Objective
from .one_pass import OnePassGradient
from .optimizer import Optimizer, PolicyOptimizer
from .progress import require_progress

_MOMENTUM_LACKS = "The weights are correct, but the optimizer's momentum lacks"


@dataclass(frozen=True)
class UncommittedUpdate:
    """A step that the optimizer has taken, and that is on disk, ready to be proposed, but not committed."""

    step: int
    round: bytes
    patch: Blob
    batch: Blob
    policy_hash: bytes
    gradient_norm: float | None


class Updater:
    """The owner of a trainer's policy and optimizer. It keeps the optimizer at the ledger's last step.

    The policy holds whichever version was last needed, so get it with `versions.checkout`.

    The policy can always follow, by patches. The optimizer needs each step's gradient, so a trainer that
    misses one has a policy and no optimizer. It can still take part, and gets the optimizer back by a
    `replay`, or by a handover from a peer.

    Methods run on the model thread, except for those of a handover. With `has_separate_optimizer`, another
    thread may run `apply_gradient`, `advance` and `save_checkpoint`, which then do not touch the policy.
    """

    def __init__(
        self,
        run: Run,
        backend: Backend,
        loss_function: Callable[[], LoadedCode | None],
        warn: Callable[[str], None],
    ) -> None:
        """`loss_function` returns our copy of the run's custom loss, which an amendment may replace."""
        self.versions = Versions(backend.policy, run)
        self.between_packs: Callable[[], None] = lambda: None
        """Called while a gradient is computed. It may verify answers meanwhile, under any version."""
        self.packer = backend.new_packer()
        self.has_separate_optimizer = backend.has_separate_optimizer
        self.step: int | None = None
        """The committed step of the last `advance` or `move_to`."""
        self.missing_pieces: set[int] = set()
        """The pieces of the optimizer that a peer has yet to hand over."""
        self.checkpoints = Checkpoints(run.path / "checkpoints")
        self.extra_columns = ExtraColumnStore(run, warn)
        """What the rewards gave to `log_extra`. A step's columns are deleted with its batch."""
        self._loss_function = loss_function
        self._run = run
        self._backend = backend
        self._timed = backend.policy.timers.measure
        self._reference = backend.new_reference(run, self.packer)
        self._warn = warn
        self._optimizer: PolicyOptimizer | None = None
        self._optimizer_step: int | None = None
        """The committed step that the optimizer is at, if any."""
        self._uncommitted: UncommittedUpdate | None = None
        self._commit_tag = b""
        """Identifies the commit of `step`, so that a handover never mixes the pieces of two steps."""
        self._pruned_step = 0
        """The batches up to this step have been deleted."""
        self._save_seconds = 0.0
        """How long the last checkpoint took. The first that is due is saved, and so timed."""
        self._turn = threading.RLock()
        """Held by the thread that is stepping, saving or rebuilding the optimizer."""
        self._lock = threading.Lock()
        """Keeps a handover, which runs on other threads, from seeing the optimizer in the midst of a step."""

    @property
    def has_optimizer(self) -> bool:
        """Whether we hold the whole optimizer, at the policy's step."""
        return self.is_optimizer_in_sync and not self.missing_pieces

    @property
    def is_optimizer_in_sync(self) -> bool:
        """Whether the optimizer, or as much of it as we hold, has kept up with the policy."""
        return self.step is not None and self._optimizer_step == self.step

    @property
    def has_uncommitted_update(self) -> bool:
        """Whether a step has been applied and not yet found in the ledger, so the optimizer may be ahead."""
        return self._uncommitted is not None

    @property
    def tensor_count(self) -> int:
        """The number of tensors that are trained."""
        return len(self.packer.policy.tensors)

    @property
    def _loaded_optimizer(self) -> PolicyOptimizer:
        assert self._optimizer is not None, "the first move to a step loads an optimizer"
        return self._optimizer

    # A training step

    def compute_gradient(self, step: int, batch: Batch, progress: ProgressCallback) -> Gradient:
        """Compute a batch's gradient: at the version that sampled it, or else at the one before `step`.

        It uses the recipe of `step`, which for a committed step need not be the current one.
        """
        recipe = self._recipe_of(step)
        if recipe.trains_in_one_pass:
            one_pass = self.new_one_pass_gradient(step)
            groups = [group for group in batch.groups if group.slot.index not in batch.left_out]
            for done, group in enumerate(groups):
                one_pass.add(group, lambda *_, done=done: progress(done, len(groups)))
            return self.take_gradient(one_pass)
        objective = self._objective_of(step)
        self._drop_unfinished_gradient()
        policy = self.versions.checkout(step - 1)
        micro_batching = MicroBatchConfig.from_recipe(recipe, policy.device)
        with self._timed("learning"):
            gradient = compute_gradient(
                self.packer,
                batch.trained_groups,
                objective,
                self._reference.packer,
                progress,
                micro_batching,
                partial(self._pause_between_packs, step),
            )
        return self._with_known_norm(gradient)

    def new_one_pass_gradient(self, step: int) -> OnePassGradient:
        """Start on gradients under the recipe of `step`, to which the caller adds one group at a time."""
        config = MicroBatchConfig.from_recipe(self._recipe_of(step), self.packer.policy.device)
        objective = self._objective_of(step)
        self._drop_unfinished_gradient()
        return OnePassGradient(
            self.packer,
            self.versions.checkout,
            objective,
            self._reference.packer,
            config,
            partial(self._pause_between_packs, step),
        )

    def with_repeatable_logprobs(self, group: Group) -> Group:
        """Prepare a scored group of episodes for importance ratios, if its step's gradient has any."""
        step = group.slot.step
        if self._recipe_of(step).trains_in_one_pass or not group.slot.lag:
            return group
        self.versions.checkout(group.slot.version)
        with self._timed("learning"):
            return with_repeatable_logprobs(self.packer, group, self._objective_of(step))

    def _pause_between_packs(self, step: int) -> None:
        if step <= self._run.state.step:  # A replay's version may be many patches away from any answer's.
            return
        held = self.versions.held
        self.between_packs()
        if held is not None:
            self.versions.checkout(held)

    def take_gradient(self, one_pass: OnePassGradient) -> Gradient:
        """Return the gradient of the groups that have been added to `one_pass`."""
        return self._with_known_norm(one_pass.take())

    def apply_gradient(
        self, state: RunState, round_id: bytes, batch: Batch, gradient: Gradient
    ) -> UncommittedUpdate:
        """Take the optimizer step after `state`, and store its patch and its batch.

        The policy is not changed. It gets to the new version by that patch, like any other peer's.
        """
        with self._turn:
            assert self.has_optimizer and self.step == state.step, "only a whole optimizer leads"
            require_progress(self._run, batch, gradient, self._warn)
            policy = self.packer.policy
            step = state.step + 1
            old_bits = self._published_bits(state.step)
            with self._lock:
                self._optimizer_step = None
            with self._timed("patching"):
                new_bits = map(policy.published_bits, self._step_optimizer(gradient, state.recipe, step))
                # `zip` reads each tensor's old bits before its master moves.
                patch, policy_hash = encode_update(zip(old_bits, new_bits, strict=True), policy.new_hasher())
                patch_blob = self._run.shards.write(patch)
                batch_blob = self._run.shards.write([batch.encode_compactly()])
            self._uncommitted = UncommittedUpdate(
                step, round_id, patch_blob, batch_blob, policy_hash, gradient.norm
            )
            return self._uncommitted

    def advance(self, step: int, gradients: dict[bytes, Gradient]) -> bool:
        """Take the optimizer to the next committed step without the policy, and return whether it could.

        `gradients` holds the summed gradient of each round that we took part in, by the round's id.
        """
        if not self.has_separate_optimizer or self.step != step - 1:
            return False
        commit = self._run.ledger.commit_of(step)
        with self._turn, self._lock:
            if self._uncommitted is not None and self._uncommitted.round == commit.round:
                self._resolve_uncommitted(step)
            elif self.has_optimizer and commit.round in gradients:
                self._follow_patch(gradients[commit.round], commit)
            if self._optimizer_step != step:
                return False
            self.step = step
            self._commit_tag = _tag_of(commit)
            return True

    def move_to(self, step: int, gradients: dict[bytes, Gradient]) -> None:
        """Move the policy to the committed `step`, and the optimizer too if it can follow.

        `gradients` is as in `advance`.
        """
        with self._turn:
            if self.step is None:
                self._restore(step)
            commit = self._run.ledger.commit_of(step) if step else None
            with self._lock:
                self._resolve_uncommitted(step)
                if self.step is not None and self._optimizer_step == step:  # We made its hash ourselves.
                    self.versions.checkout(step)
                else:
                    self.versions.checkout_verified(step)
                is_rollback = commit is not None and commit.kind is CommitKind.ROLLBACK
                if is_rollback and (self._optimizer_step != step or self.missing_pieces):
                    self._reset_optimizer(step)
                if commit and commit.round in gradients and self._optimizer_step == step - 1:
                    self._follow(gradients[commit.round], step)
                self.step = step
                self._commit_tag = _tag_of(commit)

    def forget(self) -> None:
        """Forget which step everything is at, because the ledger has been rewound."""
        with self._turn:
            self.step = None
            self._optimizer_step = None
            self._uncommitted = None
            self.versions.forget()

    def _resolve_uncommitted(self, step: int) -> None:
        """Keep our update if the ledger, which has reached `step`, committed it. Otherwise it is lost."""
        update = self._uncommitted
        if update is None:
            return
        self._uncommitted = None
        if update.step <= step and self._run.ledger.commit_of(update.step).round == update.round:
            self._optimizer_step = update.step

    def _follow(self, gradient: Gradient, step: int) -> None:
        """Take the optimizer through a committed step that the policy has taken already."""
        with self._timed("optimizing"):
            self._loaded_optimizer.follow(gradient, self._recipe_of(step).training, step)
        self._optimizer_step = step

    def _follow_patch(self, gradient: Gradient, commit: Commit) -> None:
        """Take the optimizer through a committed step by its patch. It stays behind if that is missing."""
        optimizer = self._loaded_optimizer
        assert isinstance(optimizer, Optimizer) and commit.patch is not None
        policy = self.packer.policy
        sizes = [tensor.numel() * policy.precision.itemsize // 2 for tensor in policy.tensors.values()]
        try:
            deltas = read_patch(list(self._run.shards.stream(commit.patch)), sizes)
        except MissingShard:
            return
        hasher = policy.new_hasher()

        def committed_tensors() -> Iterator[Tensor]:
            for bits, delta in zip(optimizer.published_bits(), deltas, strict=True):
                hasher.update(delta.added_to(bits).numpy().data)
                yield bits.view(policy.precision)

        self._optimizer_step = None
        with self._timed("optimizing"):
            optimizer.follow_to(
                committed_tensors(), gradient, self._recipe_of(commit.step).training, commit.step
            )
        if hasher.digest() == commit.policy_hash:
            self._optimizer_step = commit.step

    def _published_bits(self, version: int) -> Iterator[Tensor]:
        """Yield each tensor's bits in `version`, which is the optimizer's."""
        if isinstance(self._optimizer, Optimizer):
            return self._optimizer.published_bits()
        policy = self.versions.checkout(version)
        return map(policy.published_bits, policy.tensors.values())

    def _step_optimizer(self, gradient: Gradient, recipe: Recipe, step: int) -> Iterator[Tensor]:
        """Yield each tensor's new master, and time the work between them."""
        with self._timed("optimizing"):
            masters = self._loaded_optimizer.step(gradient, recipe.training, step)
        while True:
            with self._timed("optimizing"):
                master = next(masters, None)
            if master is None:
                return
            yield master

    def _objective_of(self, step: int) -> Objective:
        recipe = self._recipe_of(step)
        if self._lacks_loss_function(recipe):
            raise NodeError(
                f"Step {step} needs the loss function {recipe.loss_function}, and this trainer's differs. "
                "Get the owner's copy of the file."
            )
        function = self._loss_function() if recipe.loss_function else None
        custom = None if function is None else CustomLoss(function)
        objective = Objective(recipe.loss, recipe.sampling.max_tokens, custom)
        if not objective.needs_reference:
            self._reference.release()
        return objective

    def _drop_unfinished_gradient(self) -> None:
        self.packer.free_memory()
        self.packer.zero_gradient()

    def _with_known_norm(self, gradient: Gradient) -> Gradient:
        return replace(gradient, sum_norm=self._backend.known_norm(gradient.sums))

    def _recipe_of(self, step: int) -> Recipe:
        if step > self._run.state.step:
            return self._run.state.recipe
        ledger = self._run.ledger
        return ledger.recipe_at(ledger.commit_of(step).height)

    def _lacks_loss_function(self, recipe: Recipe) -> bool:
        """Return whether the recipe names a custom loss other than our copy."""
        if recipe.loss_function is None:
            return False
        ours = self._loss_function()
        return ours is None or recipe.loss_function.digest not in (ours.digest, ours.digest_without_helpers)

    # Saving checkpoints

    def is_checkpoint_due(self, step: int, longest_gap: int = MAX_CHECKPOINT_GAP) -> bool:
        """Return whether a checkpoint of the committed `step` is worth its cost."""
        training = self._run.state.recipe.training
        last_saved = self.last_checkpoint(step)
        return is_checkpoint_due(
            training, step, last_saved, self._save_seconds, self._replay_seconds, longest_gap
        )

    def save_checkpoint(self) -> None:
        """Save the optimizer if we hold all of it, and delete the batches that no replay needs."""
        with self._turn:
            if not (self.has_optimizer and self.step):
                return
            started = monotonic()
            try:
                with self._timed("saving"):
                    self._loaded_optimizer.save(self.checkpoints, self.step)
                self._save_seconds = monotonic() - started
            except BadCheckpoint as error:
                self._warn(f"{error} Nothing is lost, but a resume will replay more steps.")
            self._prune_batches(self.step)

    def _replay_seconds(self, step: int) -> float:
        """Estimate a step's replay, in which one trainer repeats the passes of all that made the step."""
        commit = self._run.ledger.commit_of(step)
        passes = commit.metrics.get("time/learning", 0.0) * max(len(commit.members), 1)
        return passes + commit.metrics.get("time/optimizing", 0.0)

    def _prune_batches(self, step: int) -> None:
        """Delete the batches older than `keep_rollouts` steps that neither checkpoint needs for a replay."""
        run = self._run
        saved = self.checkpoints.steps()
        older_checkpoint = saved[-1] if len(saved) > 1 else 0
        last_pruned = min(step - run.state.recipe.training.keep_rollouts, older_checkpoint)
        while self._pruned_step < last_pruned:
            batch = run.ledger.commit_of(self._pruned_step + 1).batch
            if batch is not None and run.shards.discard([batch]) is None:
                return
            self._pruned_step += 1
            self.extra_columns.discard(self._pruned_step)

    # Getting the optimizer back from a checkpoint and a replay

    def optimizer_origin(self, step: int) -> int:
        """Return the step at which the optimizer of `step` was fresh: 0, or the last rollback before it."""
        ledger = self._run.ledger
        fresh_at = self._run.state.rolled_back
        while fresh_at > step:
            fresh_at = ledger.state_before(ledger.commit_of(fresh_at).height).rolled_back
        return fresh_at

    def last_checkpoint(self, step: int) -> int:
        """Find where a replay up to `step` would start. A rollback is as good as a checkpoint."""
        saved = [saved_step for saved_step in self.checkpoints.steps() if saved_step <= step]
        return max([*saved, self.optimizer_origin(max(step, 0))])

    def replay(self, progress: ProgressCallback) -> int:
        """Rebuild the optimizer from a checkpoint and the batches since, and return the step it began at.

        A step whose batch or patch is lost is passed over with a warning.
        """
        with self._turn:
            return self._replay(progress)

    def _replay(self, progress: ProgressCallback) -> int:
        last = self.step or 0
        start = self._replay_start(last)
        lost_steps: dict[str, list[int]] = {"rollouts": [], "weights": []}
        for step in range(start + 1, last + 1):
            progress(step - start - 1, last - start)
            commit = self._run.ledger.commit_of(step)
            gradient = Gradient({}, 0)
            try:
                gradient = self._recompute_gradient(commit)
                self.versions.checkout(step)
            except MissingShard as error:
                if error.blob in self._run.manifest.model.blobs:  # Any peer can give the base model back.
                    raise
                lost_steps["rollouts" if error.blob == commit.batch else "weights"].append(step)
                if step < last:  # Following a later step makes the master weights match the policy again.
                    continue
                self.versions.checkout(last)
            self._follow(gradient, step)
        for what, steps in lost_steps.items():
            if steps:
                self._warn_of_lost_steps(what, steps)
        self.versions.checkout_verified(last)
        return start

    def _replay_start(self, last: int) -> int:
        """Return the step from which to replay up to `last`, after loading a checkpoint if one is needed."""
        start = self._optimizer_step
        if start is None or self.missing_pieces or start < self.optimizer_origin(last):
            return self._restore(last)
        if any(start < step <= last for step, _ in self.checkpoints.list_set_aside()):
            return self._restore(last)  # One that was set aside may spare part of the replay.
        return start

    def _restore(self, last: int) -> int:
        """Load this history's newest checkpoint up to step `last`, or a fresh optimizer. Return its step."""
        with self._lock:
            self._optimizer_step = None
            self.missing_pieces = set()
        fresh_at = self.optimizer_origin(last)
        self._optimizer = None  # Two would not fit in memory.
        self.versions.load_base()
        if (step := load_newest(self.checkpoints, fresh_at, last, self._try_load, self._warn)) is not None:
            return step
        self._reset_optimizer(fresh_at)
        return fresh_at

    def _try_load(self, step: int) -> bool:
        """Load the checkpoint of `step`, and return whether its weights are the ledger's."""
        self._optimizer = None  # Two would not fit in memory.
        self._optimizer = self._backend.load_optimizer(self.checkpoints, step)
        self._optimizer.publish()
        if not self.versions.adopt_if_matching(step):
            return False
        self._optimizer_step = step
        return True

    def _reset_optimizer(self, step: int) -> None:
        """Start a fresh optimizer from the version of `step`."""
        self._optimizer_step = None
        self.missing_pieces = set()
        self._optimizer = None  # Two would not fit in memory.
        self.versions.checkout(step)
        self._optimizer = self._backend.new_optimizer(self._run.state.recipe.training.seed)
        self._optimizer_step = step

    def _recompute_gradient(self, commit: Commit) -> Gradient:
        assert commit.batch is not None, "trainers commit a batch with every step"
        recipe = self._recipe_of(commit.step)
        if self._lacks_loss_function(recipe):
            cause = f"Step {commit.step} used {recipe.loss_function}, which has since been changed."
            self._warn(f"{cause} {_MOMENTUM_LACKS} that step.")
            return Gradient({}, 0)
        batch = Batch.decode(self._run.shards.read(commit.batch))
        return self.compute_gradient(commit.step, batch, lambda *_: None)

    def _warn_of_lost_steps(self, what: str, steps: list[int]) -> None:
        if len(steps) == 1:
            which = f"step {steps[0]}"
            those = "that step"
        else:
            which = f"{len(steps)} steps, from {steps[0]} to {steps[-1]},"
            those = "those steps"
        cause = f"The {what} of {which} are damaged or missing here, and no peer gave them."
        self._warn(f"{cause} {_MOMENTUM_LACKS} {those}.")

    # Getting the optimizer from a peer, and giving it to one: see `handover`

    def expect_handover(self) -> None:
        """Mark every piece of an outdated optimizer as missing, and let it follow each step from here on."""
        with self._turn, self._lock:
            if self._optimizer_step != self.step:
                self.missing_pieces = set(range(len(self._loaded_optimizer.pieces)))
                self._optimizer_step = self.step

    def read_piece(self, piece: int) -> tuple[bytes, bytes] | None:
        """Return the tag of our step's commit and a piece of the optimizer, or None if we cannot give it."""
        with self._lock:
            if not self.has_optimizer or piece >= len(self._loaded_optimizer.pieces):
                return None
            optimizer = self._loaded_optimizer
            values = torch.cat([optimizer.read(span) for span in optimizer.pieces[piece]])
            return self._commit_tag, values.cpu().numpy().astype("<f4").tobytes()

    def write_piece(self, piece: int, commit_tag: bytes, data: bytes) -> bool:
        """Fill in a missing piece. Return False if it is of another step, and must be asked for again."""
        with self._lock:
            is_our_step = self._optimizer_step == self.step and commit_tag == self._commit_tag
            if piece not in self.missing_pieces or not is_our_step:
                return False
            optimizer = self._loaded_optimizer
            spans = optimizer.pieces[piece]
            sizes = [span.stop - span.start for span in spans]
            if len(data) != torch.float32.itemsize * sum(sizes):
                raise BadMessage("it sent a piece of the wrong size")
            values = torch.from_numpy(np.frombuffer(data, "<f4").astype(np.float32))
            for span, part in zip(spans, values.split(sizes), strict=True):
                optimizer.write(span, part)
            self.missing_pieces.discard(piece)
            return True


def _tag_of(commit: Commit | None) -> bytes:
    """Identify a commit by a hash of some of its values. Its encoding would change with any new field."""
    if commit is None:
        return derive(b"")
    return derive(commit.height, commit.parent, commit.round or b"", commit.policy_hash)
