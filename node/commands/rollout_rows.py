"""Turning a step's stored batch into the rows of `rollswarm rollouts`, one for each rollout.

docs/reference/outputs.md describes the columns.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..optim.objective import Objective
from ..records import Batch, Group, Offer, Rollout, Segment, split_turns, unpack_ids
from ..report.detokenize import Detokenizer
from ..run.extra_columns import ExtraColumns

Row = dict[str, Any]


@dataclass(frozen=True)
class StepRows:
    """A builder of the rows of one step."""

    step: int
    is_rolled_back: bool
    objective: Objective
    """The loss that the step was trained with, which decides its advantages."""
    detokenizer: Detokenizer
    stop_ids: Collection[int]

    def of_batch(self, batch: Batch, extra_columns: Sequence[ExtraColumns]) -> Iterator[Row]:
        """Yield a row for each rollout of `batch`. `extra_columns` has those of each of its groups."""
        for group, extra in zip(batch.groups, extra_columns, strict=True):
            is_left_out = group.replaced or group.slot.index in batch.left_out
            yield from self._of_group(group, is_left_out, extra)

    def _of_group(self, group: Group, is_left_out: bool, extra: ExtraColumns) -> Iterator[Row]:
        rollouts = [rollout.up_to_stop for rollout in group.rollouts]
        advantages_by_sample = {} if is_left_out else self.objective.advantages(rollouts)
        version = Offer.decode(group.offer.body).version if group.offer else group.slot.version
        for sample, (rollout, origins) in enumerate(zip(rollouts, group.origins(), strict=True)):
            advantages = [value * group.advantage_scale for value in advantages_by_sample.get(sample, ())]
            workers = [_worker_of(group, answer) for answer, _ in origins]
            segments = rollout.segments  # An episode that failed before its first turn has none.
            yield {
                "step": self.step,
                "group": group.slot.index,
                "sample": sample,
                "source": group.slot.source,
                "difficulty": group.slot.difficulty,
                "version": version,
                "worker": _item_at(workers, len(workers) - 1),
                "shared": group.offer is not None,
                "prompt": self.detokenizer.text(unpack_ids(segments[0].tokens)) if segments else "",
                "completion": self._decode_reply(segments[-1]) if segments else "",
                "tokens": len(rollout.sampled_ids),
                "truncated": not rollout.stopped,
                "reward": rollout.reward,
                **{f"rewards/{name}": _item_at(scores, sample) for name, scores in group.scores.items()},
                "advantage": _item_at(advantages, 0),
                "rolled_back": self.is_rolled_back,
                **self._episode_columns(rollout, workers, advantages),
                **{f"extra/{name}": _item_at(values, sample) for name, values in extra.items()},
            }

    def _episode_columns(self, rollout: Rollout, workers: list[str | None], advantages: list[float]) -> Row:
        """`advantages` has one for the whole rollout, one for each turn, or none if it is masked."""
        episode = rollout.episode
        if episode is None:
            return {}
        turns = []
        for turn, (whole_prompt, reply) in enumerate(split_turns(rollout)):
            given = rollout.segments[2 * turn]
            continues = turn > 0 and given.after is None
            turns.append(
                {
                    "prompt": self.detokenizer.text(unpack_ids(given.tokens if continues else whole_prompt)),
                    "continues": continues,
                    "completion": self._decode_reply(reply),
                    "worker": workers[turn],
                    "reward": _item_at(episode.turn_scores, turn),
                    "advantage": _item_at(advantages, turn if len(advantages) > 1 else 0),
                }
            )
        return {
            "ending": episode.ending.value if episode.ending else None,
            "tool_calls": episode.tool_calls,
            "tool_failures": episode.tool_failures,
            "turns": turns,
        }

    def _decode_reply(self, reply: Segment) -> str:
        """Decode a reply without the stop token that ended it."""
        ids = unpack_ids(reply.tokens)
        return self.detokenizer.text(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)


def _worker_of(group: Group, answer: int) -> str | None:
    """Return who signed one of a group's answers, or for a shared group, its offer."""
    return group.offer.signer if group.offer else _item_at(group.workers, answer)


def _item_at(values: Sequence[Any], index: int) -> Any:
    return values[index] if 0 <= index < len(values) else None
