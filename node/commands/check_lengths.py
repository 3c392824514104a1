"""The advice of `rollswarm check` on `sampling.max_tokens`, from the lengths of the replies it sampled."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ..config.settings import Settings
from ..recipe import MAX_GROUP_TOKENS, MAX_SEQUENCE
from ..records import Rollout, unpack_ids
from ..tasks.prompts import Prompts
from ..tasks.scores import ScoredGroup
from ..tasks.task import Task

_TRUNCATED_SHARE = 0.1
"""From this share of truncated replies, the user is told to raise the limit."""
_LEAST_SUGGESTION = 64
_HEADROOM = 2
"""A lower limit is at least this many times the longest reply, since the sample is small and replies grow."""


@dataclass(frozen=True)
class ReplyLength:
    """The length of one completion, or of one turn of an episode."""

    tokens: int
    is_truncated: bool


@dataclass(frozen=True)
class LengthAdvice:
    """A better `sampling.max_tokens`, if there is one, and what to tell the user."""

    max_tokens: int | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def reply_lengths(
    rollouts: Iterable[Rollout], max_tokens: int, stop_ids: Collection[int]
) -> list[ReplyLength]:
    """Measure every reply of these rollouts, up to its stop string. The limit applies to each on its own."""
    lengths = []
    for rollout in rollouts:
        kept = rollout.up_to_stop
        for segment in kept.segments:
            if segment.behaviour_logprobs is None:
                continue
            ids = unpack_ids(segment.tokens)
            ends_rollout = kept.stopped and segment is kept.segments[-1]
            is_truncated = len(ids) >= max_tokens and ids[-1] not in stop_ids and not ends_rollout
            lengths.append(ReplyLength(len(ids), is_truncated))
    return lengths


def advise_on_lengths(
    lengths: Sequence[ReplyLength], settings: Settings, prompts: Prompts, tasks: Iterable[Task]
) -> LengthAdvice:
    """Suggest a limit that suits these replies, and that the run would accept with all of `tasks`."""
    if not lengths:  # Every agent failed before its first request.
        return LengthAdvice()
    limit = settings.sampling.max_tokens
    truncated_share = sum(length.is_truncated for length in lengths) / len(lengths)
    if truncated_share >= _TRUNCATED_SHARE:
        return _advise_raising(truncated_share, settings, prompts, tasks)
    longest = max(length.tokens for length in lengths)
    suggestion = max(_next_power_of_two(_HEADROOM * longest), _LEAST_SUGGESTION)
    if 2 * suggestion > limit:
        return LengthAdvice()
    note = (
        f"No completion took more than {longest:,} of the {limit:,} tokens that it may. With "
        f"sampling.max_tokens = {suggestion}, one that never ends holds up its step for less time. Keep the "
        "higher limit if the model is to learn longer answers."
    )
    return LengthAdvice(suggestion, notes=[note])


def advise_on_thinking(groups: Sequence[ScoredGroup], prompts: Prompts) -> str | None:
    """Suggest turning thinking off, if the template has it on by default and it takes most of the tokens."""
    total_tokens = thinking_tokens = 0
    for replies in (group.replies for group in groups):
        if not prompts.thinks_by_default(replies.task):
            continue
        for ids, answer in zip(replies.ids, replies.answers or (), strict=False):
            total_tokens += len(ids)
            if answer.text is None:
                thinking_tokens += len(ids)
            elif answer.tokens is not None:
                thinking_tokens += len(ids) - answer.tokens
    if 2 * thinking_tokens <= total_tokens:
        return None
    return (
        f"The model's chat template has it think by default, which took {thinking_tokens / total_tokens:.0%} "
        "of the tokens. For far shorter completions, set "
        "tasks.chat_template_kwargs = { enable_thinking = false }."
    )


def _advise_raising(
    truncated_share: float, settings: Settings, prompts: Prompts, tasks: Iterable[Task]
) -> LengthAdvice:
    sampling = settings.sampling
    wanted = _next_power_of_two(sampling.max_tokens * (4 if truncated_share >= 0.5 else 2))
    group_allows = min(MAX_GROUP_TOKENS // sampling.group_size, MAX_SEQUENCE - 1)
    suggestion = prompts.room_for_reply(tasks, min(max(wanted, _LEAST_SUGGESTION), group_allows))
    symptom = f"{truncated_share:.0%} of these completions were truncated at {sampling.max_tokens:,} tokens"
    if settings.loss.mask_truncated:
        symptom += ", and with loss.mask_truncated nothing is learned from them"
    if suggestion > sampling.max_tokens:
        remedy = (
            f"Unless the model is to learn brevity, try sampling.max_tokens = {suggestion} and check again. "
            "If they run on after their answer, set sampling.stop."
        )
        return LengthAdvice(suggestion, warnings=[f"{symptom}. {remedy}"])
    if MAX_GROUP_TOKENS // sampling.group_size <= sampling.max_tokens:
        remedy = "A higher sampling.max_tokens needs a smaller sampling.group_size."
    else:
        remedy = "The model's context has no room for more after the longest prompt, so ask for brevity."
    return LengthAdvice(warnings=[f"{symptom}. {remedy}"])


def _next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
