"""Which rollouts a run needs: a pure function of its manifest and its ledger."""

from collections.abc import Sequence

from ...swarm.wire import derive
from ..recipe import Sampling
from ..records import Job, Row, Slot, pack_ids
from ..run.chain import RunState


def open_steps(state: RunState) -> range:
    """The uncommitted steps whose version exists, and so can be generated now."""
    training = state.recipe.training
    last = state.step if state.paused else min(state.step + 1 + training.max_lag, training.steps)
    return range(state.step + 1, last + 1)


def plan(state: RunState, step: int) -> list[Slot]:
    """The slots of an uncommitted step. No key, worker or run id goes in: the seed decides."""
    return [_slot(state, step, index) for index in range(state.recipe.training.groups_per_step)]


def refill(state: RunState, flat: Slot) -> Slot | None:
    """The slot that replaces one whose group is flat, unless it has had all its refills.

    Each slot has spares of its own. So no trainer waits for another's scores, and the tasks of the next
    step, which workers may be on already, do not hang on this one's.
    """
    index = flat.index + state.recipe.training.groups_per_step
    return _slot(state, flat.step, index) if index < tasks_per_step(state) else None


def tasks_per_step(state: RunState) -> int:
    """Spares that go unused are passed over."""
    return state.recipe.training.groups_per_step * (1 + state.recipe.training.refills)


def _slot(state: RunState, step: int, index: int) -> Slot:
    training = state.recipe.training
    return Slot(
        step=step,
        index=index,
        task=state.source.drawn + (step - state.step - 1) * tasks_per_step(state) + index,
        nonce=derive("slot", training.seed, step, index),
        version=state.version_for(step),
    )


def job_for(
    slot: Slot, prompt: Sequence[int], sampling: Sampling, stop_ids: tuple[int, ...], turn: int = 0
) -> Job:
    ids = pack_ids(prompt)
    return Job(
        nonce=derive("turn", slot.nonce, turn),
        temperature=sampling.temperature,
        stop_ids=stop_ids,
        rows=tuple(
            Row(prompt=ids, sample=each, limit=sampling.max_tokens) for each in range(sampling.group_size)
        ),
    )
