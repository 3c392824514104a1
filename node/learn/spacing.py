"""When a checkpoint is worth what it costs. Every step is on disk anyway, so one only shortens a replay."""

from collections.abc import Callable

from ..recipe import Training

REPLAY_PER_SAVE = 20
"""A checkpoint waits until the replay that it spares would take so many times as long as saving it."""
CHEAP_SECONDS = 1.0
"""One that is saved as quickly as this never waits."""
LONGEST_GAP = 200
"""In steps. The batches since the older checkpoint stay on disk."""

_DEFAULT_EVERY = Training().checkpoint_every


def longest_gap(training: Training, limit: int = LONGEST_GAP) -> int:
    """Work out the most steps between two checkpoints. Any `checkpoint_every` but the default is exact."""
    every = training.checkpoint_every
    return limit - limit % every if every == _DEFAULT_EVERY else every


def is_checkpoint_due(
    training: Training,
    step: int,
    last_saved: int,
    save_seconds: float,
    replay_seconds: Callable[[int], float],
    limit: int = LONGEST_GAP,
) -> bool:
    """Decide whether to save after `step`. `replay_seconds` gives the time that replaying one step takes."""
    if step == training.steps:
        return True
    if step % training.checkpoint_every:
        return False
    cannot_wait = step + training.checkpoint_every - last_saved > longest_gap(training, limit)
    if cannot_wait or save_seconds <= CHEAP_SECONDS:
        return True
    return sum(map(replay_seconds, range(last_saved + 1, step + 1))) >= REPLAY_PER_SAVE * save_seconds
