"""Turning stored groups and ban evidence into text, with what verification measured on each token.

A public transcript shows nothing of a task but its prompt, so it cannot reveal the expected answer.
"""

import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, mean
from typing import Literal

from ..recipe import SINGLE_SOURCE, Accept, Verification
from ..records import (
    BYTES_PER_ID,
    Answer,
    BanEvidence,
    Batch,
    Completion,
    DiscardReason,
    Ending,
    Group,
    Lease,
    Offer,
    ProofTrace,
    Rollout,
    SignedAnswer,
    Slot,
    unpack_bfloat16,
    unpack_floats,
    unpack_ids,
)
from ..report.detokenize import Detokenizer
from ..run.episode_errors import episode_key
from ..run.extra_columns import ExtraColumns
from .schema import GroupRow, Move, Outcome, Sample, Token, Transcript, TurnRow

MAX_TOKENS = 1 << 15
"""The most tokens that one reply shows separately. Past its share, the rest of a completion is one piece."""
_PROMPT_PREVIEW_CHARS = 200
_LOOKAHEAD_TOKENS = 8
"""Extra tokens to decode, since the last one that is shown may hold only part of a character."""

# The significant digits that each stored format holds.
_BFLOAT16_DIGITS = 3
_FLOAT32_DIGITS = 7
_FLOAT64_DIGITS = 17

_NO_TRACE = ProofTrace(errors=b"", leads=b"")
_ERROR_ENDINGS = (Ending.TOOL_FAILED, Ending.ENVIRONMENT_FAILED, Ending.AGENT_FAILED)

_ProofAndTrace = tuple[bytes, ProofTrace]
"""The worker's proof of one completion, and what the verifier measured on it."""
_Origin = tuple[int, int]
"""One of a group's answers, and a row of it."""


def is_displayable(group: Group) -> bool:
    """Return whether a group has rollouts, and says who generated them."""
    return bool(group.rollouts and (group.turns or group.offer))


def build_group_rows(batch: Batch, detokenizer: Detokenizer) -> list[GroupRow]:
    """Summarize each group of a batch as a row for the list of groups."""

    def build_row(group: Group) -> GroupRow:
        rewards = [rollout.reward for rollout in group.rollouts]
        valid = [reward for reward in rewards if reward is not None]
        mean_reward = mean(valid) if valid else None  # Unlike `fmean`, it is exact and cannot overflow.
        last_ids = _prompt_ids(group)[-2 * _PROMPT_PREVIEW_CHARS :]
        return GroupRow(
            step=group.slot.step,
            index=group.slot.index,
            worker=group.worker,
            version=_policy_version(group),
            prompt=detokenizer.text(last_ids, special=False).strip()[-_PROMPT_PREVIEW_CHARS:],
            rewards=rewards,
            reward=_round_finite(mean_reward, _FLOAT64_DIGITS),
            use=_use_in_update(group, batch),
            is_shared=group.offer is not None,
            workers=list(dict.fromkeys(group.workers)),
            source=group.slot.source,
            difficulty=group.slot.difficulty,
            turns=max(len(rollout.segments) // 2 for rollout in group.rollouts)
            if group.has_episodes
            else None,
        )

    return [build_row(group) for group in batch.groups if is_displayable(group)]


@dataclass(frozen=True)
class Transcriber:
    """A builder of transcripts for the groups or the ban evidence of one commit."""

    detokenizer: Detokenizer
    verification: Verification
    """The verification settings that applied when the verdicts were given."""
    accept: Accept = "verified"
    errors: Mapping[str, str] = field(default_factory=dict)
    """The errors to show with the episodes that they ended, by `episode_key`."""
    extra_columns: ExtraColumns = field(default_factory=dict)
    """What the rewards gave to `log_extra` for the group that is transcribed."""

    def transcribe_group(self, group: Group) -> Transcript:
        """Build the transcript of a group from a committed batch."""
        # A shared group's proof is about the sender's tokens, so it cannot be shown beside ours.
        turns = () if group.offer else group.turns
        proofs = {
            (number, row): (completion.proof, _trace_at(turn, row))
            for number, turn in enumerate(turns)
            for row, completion in enumerate(Answer.decode(turn.answer.body).completions)
        }
        samples = [self._build_sample(group, *entry, proofs) for entry in enumerate(group.origins())]
        row_counts = Counter(number for number, _ in proofs)
        turn_rows = [
            TurnRow(
                turn=number,
                worker=turn.answer.signer,
                rollouts=row_counts[number],
                logit_error=turn.logit_error,
                least_lead=turn.least_lead,
            )
            for number, turn in enumerate(turns)
        ]
        return Transcript(
            step=group.slot.step,
            index=group.slot.index,
            worker=group.worker,
            version=_policy_version(group),
            source=_source_name(group.slot),
            difficulty=group.slot.difficulty,
            prompt=self.detokenizer.text(_prompt_ids(group)),
            samples=samples,
            turns=turn_rows if group.rollouts[0].episode else [],
            verdict="accepted" if turns or self.accept == "verified" else "unverified",
            is_shared=not turns,
            logit_error=max((turn.logit_error for turn in turns), default=None),
            least_lead=min((turn.least_lead for turn in turns), default=None),
            tolerances=self.verification.tolerances,
        )

    def transcribe_evidence(self, evidence: BanEvidence) -> list[Transcript]:
        """Build a transcript of each signed answer in the evidence for a ban."""
        answers = evidence.exhibits
        verdicts = itertools.chain(evidence.refusals, itertools.repeat(None))
        return [
            self._transcribe_answer(signed, verdict, MAX_TOKENS // len(answers))
            for signed, verdict in zip(answers, verdicts, strict=False)
        ]

    def _build_sample(
        self, group: Group, index: int, origins: Sequence[_Origin], proofs: Mapping[_Origin, _ProofAndTrace]
    ) -> Sample:
        rollout = group.rollouts[index]
        kept = rollout.up_to_stop
        tokens, moves = self._build_turns(kept, origins, proofs, MAX_TOKENS // len(group.rollouts))
        if moves and (prompt := unpack_ids(kept.segments[0].tokens)) != _prompt_ids(group):
            moves[0] = moves[0].model_copy(update={"given": self.detokenizer.text(prompt), "kept_tokens": 0})
        return Sample(
            index=index,
            text=_join_text(tokens),
            tokens=tokens,
            moves=moves if kept.episode else [],
            outcome=self._build_outcome(group, index),
            stopped=kept.stopped,
            reward=rollout.reward,
            scores={name: values[index] for name, values in group.scores.items() if index < len(values)},
            extra_columns={name: _as_text(values[index]) for name, values in self.extra_columns.items()},
        )

    def _build_outcome(self, group: Group, index: int) -> Outcome | None:
        if (episode := group.rollouts[index].episode) is None:
            return None
        return Outcome(
            ending=episode.ending,
            tool_calls=episode.tool_calls,
            tool_failures=episode.tool_failures,
            tool_timeouts=episode.tool_timeouts,
            error=self.errors.get(episode_key(group, index)) if episode.ending in _ERROR_ENDINGS else None,
        )

    def _build_turns(
        self,
        rollout: Rollout,
        origins: Sequence[_Origin],
        proofs: Mapping[_Origin, _ProofAndTrace],
        max_tokens: int,
    ) -> tuple[list[Token], list[Move]]:
        """Return a rollout's sampled tokens and its turns. `origins` says where each one's proof is."""
        tokens: list[Token] = []
        moves: list[Move] = []
        rewards = _turn_rewards(rollout)
        segments = rollout.segments  # What the model read and what it sampled, alternately.
        for turn, (read, sampled) in enumerate(zip(segments[::2], segments[1::2], strict=False)):
            proof, trace = proofs.get(origins[turn], (b"", _NO_TRACE))
            turn_tokens = self._build_tokens(
                Completion(tokens=sampled.tokens, proof=proof),
                trace,
                logprobs=sampled.behaviour_logprobs or b"",
                max_tokens=max(max_tokens - len(tokens), 0),
                is_ban_evidence=False,
            )
            observation = self.detokenizer.text(unpack_ids(read.tokens)) if turn else ""
            tokens += turn_tokens
            lease, _ = origins[turn]
            kept_tokens = read.after[1] if read.after else None
            moves.append(
                Move(
                    turn=turn,
                    given=observation,
                    tokens=len(turn_tokens),
                    lease=lease,
                    kept_tokens=kept_tokens,
                    reward=_round_finite(rewards.get(turn), _FLOAT64_DIGITS),
                )
            )
        return tokens, moves

    def _transcribe_answer(
        self, signed: SignedAnswer, rejection: DiscardReason | None, max_tokens: int
    ) -> Transcript:
        """Build the transcript of one answer in ban evidence, which may be malformed in any way."""
        job = signed.whole_job
        lease = Lease.decode(signed.lease.body).model_copy(update={"job": job})
        answer = Answer.decode(signed.answer.body)
        prompt, histories = self._split_common_prompt(lease)
        samples: list[Sample] = []
        for index, (row, completion) in enumerate(zip(job.rows, answer.completions, strict=False)):
            packed_ids = completion.tokens[: BYTES_PER_ID * row.limit]
            tokens = self._build_tokens(
                Completion(tokens=packed_ids, proof=completion.proof),
                _trace_at(signed, index),
                logprobs=b"",
                max_tokens=max_tokens // len(job.rows),
                is_ban_evidence=True,
            )
            ids = unpack_ids(packed_ids)
            moves = []
            if lease.turn:
                moves = [Move(turn=lease.turn, given=histories[index], tokens=len(tokens), lease=lease.turn)]
            samples.append(
                Sample(
                    index=index if job.may_continue else row.sample,
                    text=_join_text(tokens),
                    tokens=tokens,
                    moves=moves,
                    stopped=len(ids) > 0 and ids[-1] in job.stop_ids,
                    reward=None,
                    scores={},
                )
            )
        mean_errors = [fmean(unpack_bfloat16(trace.errors) or [0]) for trace in signed.traces]
        margins = [margin for trace in signed.traces for margin in unpack_bfloat16(trace.leads)]
        turn_row = TurnRow(
            turn=lease.turn,
            worker=lease.worker,
            rollouts=len(job.rows),
            logit_error=_round_finite(max(mean_errors, default=None), _BFLOAT16_DIGITS),
            least_lead=_round_finite(min(margins, default=None), _BFLOAT16_DIGITS),
        )
        return Transcript(
            step=lease.slot.step,
            index=lease.slot.index,
            worker=lease.worker,
            version=lease.slot.version,
            source=_source_name(lease.slot),
            difficulty=lease.slot.difficulty,
            prompt=prompt,
            samples=samples,
            turns=[turn_row] if lease.turn else [],
            verdict=rejection.value if rejection else "accepted",
            logit_error=turn_row.logit_error,
            least_lead=turn_row.least_lead,
            tolerances=self.verification.tolerances,
        )

    def _split_common_prompt(self, lease: Lease) -> tuple[str, list[str]]:
        """Return the lines that all of a lease's prompts begin with, and the rest of each prompt.

        A lease does not record where earlier turns begin, so this stands in for the task's own prompt.
        """
        rows = lease.job.rows if lease.turn else lease.job.rows[:1]
        prompts = [self.detokenizer.text(unpack_ids(row.prompt)) for row in rows]
        common_lines: list[str] = []
        for lines in zip(*(prompt.splitlines(keepends=True) for prompt in prompts), strict=False):
            if len(set(lines)) > 1:
                break
            common_lines.append(lines[0])
        common = "".join(common_lines)
        return common, [prompt.removeprefix(common) for prompt in prompts]

    def _build_tokens(
        self,
        completion: Completion,
        trace: ProofTrace,
        *,
        logprobs: bytes,
        max_tokens: int,
        is_ban_evidence: bool,
    ) -> list[Token]:
        """Pair each token of a completion with its measurements. Any past `max_tokens` become one piece."""
        ids = unpack_ids(completion.tokens)
        errors = unpack_bfloat16(trace.errors)
        max_error = self.verification.logit_error
        min_margin = -self.verification.margin
        # The tolerance applies to a completion's mean error, so single tokens count only if that is too high.
        # These comparisons are negated so that a NaN counts as outside the tolerance.
        has_high_mean_error = is_ban_evidence and not sum(errors) <= max_error * len(errors)

        def is_doubtful(error: float, margin: float) -> bool:
            return not margin >= min_margin or (has_high_mean_error and not error <= max_error)

        columns = [
            unpack_floats(completion.proof),
            errors,
            unpack_bfloat16(trace.leads),
            unpack_floats(logprobs),
        ]
        padded_columns = (itertools.chain(column, itertools.repeat(None)) for column in columns)
        pieces = self.detokenizer.pieces(ids[: max_tokens + _LOOKAHEAD_TOKENS])[:max_tokens]
        tokens = [
            Token(
                text=piece,
                logit=_round_finite(logit, _FLOAT32_DIGITS),
                logit_error=_round_finite(error, _BFLOAT16_DIGITS),
                lead=_round_finite(margin, _BFLOAT16_DIGITS),
                logprob=_round_finite(logprob, _FLOAT32_DIGITS),
                doubtful=is_doubtful(error or 0, margin or 0),
            )
            for piece, logit, error, margin, logprob in zip(pieces, *padded_columns, strict=False)
        ]
        if len(ids) > max_tokens:
            rest = self.detokenizer.text(ids)[sum(map(len, pieces)) :]
            tokens.append(
                Token(text=rest, logit=None, logit_error=None, lead=None, logprob=None, doubtful=False)
            )
        return tokens


def _use_in_update(group: Group, batch: Batch) -> Literal["learned", "flat", "replaced", "left_out"]:
    if group.slot.index in batch.left_out:
        return "left_out"
    if group.replaced:
        return "replaced"
    return "flat" if group.is_flat else "learned"


def _turn_rewards(rollout: Rollout) -> dict[int, float]:
    """Return an episode's rewards by turn. The turn on which its environment failed got none."""
    if (episode := rollout.episode) is None:
        return {}
    has_failed = episode.ending is Ending.ENVIRONMENT_FAILED
    return dict(enumerate(episode.turn_scores[:-1] if has_failed else episode.turn_scores))


def _trace_at(signed: SignedAnswer, index: int) -> ProofTrace:
    return signed.traces[index] if index < len(signed.traces) else _NO_TRACE


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _join_text(tokens: Sequence[Token]) -> str:
    return "".join(token.text for token in tokens)


def _source_name(slot: Slot) -> str | None:
    return None if slot.source == SINGLE_SOURCE else slot.source


def _policy_version(group: Group) -> int:
    """Return the version that generated a group. For a shared group, that is the sender's version."""
    return Offer.decode(group.offer.body).version if group.offer else group.slot.version


def _prompt_ids(group: Group) -> Sequence[int]:
    prompts = (rollout.segments[0].tokens for rollout in group.rollouts if rollout.segments)
    return unpack_ids(next(prompts, b""))


def _round_finite(value: float | None, digits: int) -> float | None:
    """Round to `digits` significant digits. NaN and infinities become None, since JSON has neither."""
    if value is None or not math.isfinite(value):
        return None
    return float(f"{value:.{digits}g}")
